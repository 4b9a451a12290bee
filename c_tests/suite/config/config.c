#include "config.h"

#include <sys/mman.h>

void check_text(const char *where, const char *got, const char *expected)
{
	if (!got || strcmp(got, expected))
		fail_at(where, "got \"%s\", expected \"%s\"", got ? got : "(null)", expected);
}

struct fi_info *rdm_hints(const char *name)
{
	struct fi_info *hints = fi_allocinfo();
	hints->ep_attr->type = FI_EP_RDM;
	hints->fabric_attr->prov_name = name ? strdup(name) : NULL;
	return hints;
}

const char *answers(const char *node, uint64_t flags, struct fi_info *hints, bool domains)
{
	struct fi_info *list;
	int status = fi_getinfo(FI_VERSION(2, 0), node, NULL, flags, hints, &list);
	CHECK(status == (list ? 0 : -FI_ENODATA));
	char *text = buffer_of(KIB), *word = buffer_of(KIB);
	text[0] = ' ';
	for (struct fi_info *info = list; info; info = info->next) {
		snprintf(word, KIB, " %s ", domains ? info->domain_attr->name : info->fabric_attr->prov_name);
		if (!strstr(text, word))
			strcat(text, word + 1);
	}
	text[strlen(text) - 1] = '\0';
	fi_freeinfo(list);
	fi_freeinfo(hints);
	return text + 1;
}

const struct fi_param *listed(const char *name)
{
	static struct fi_param *params;
	int count;
	fi_freeparams(params);
	OK(fi_getparams(&params, &count));
	CHECK(!params[count].name);
	for (int i = 0; i < count; i++)
		if (!strcmp(params[i].name, name))
			return &params[i];
	FAIL("fi_getparams does not list %s", name);
}

const char *file_holding(const char *text)
{
	int fd = memfd_create("text", 0);
	SYSTEM(write(fd, text, strlen(text)));
	char *path = buffer_of(KIB);
	sprintf(path, "/proc/self/fd/%d", fd);
	return path;
}
