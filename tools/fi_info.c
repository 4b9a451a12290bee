/* Shows what fi_getinfo finds, why it finds nothing, and the settings in force. */

#define _GNU_SOURCE
#include <getopt.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define API_VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)

enum { NAME_SIZE = 64, INFO_TEXT_SIZE = 16384, ENUM_LIMIT = 64, OPTION_VERSION = 256,
       OPTION_PROTOCOLS };

static const char usage[] =
	"Usage: fi_info [OPTION]...\n"
	"  -s, --src_addr=ADDR      local name or address\n"
	"  -n, --node=NAME          remote name or address\n"
	"  -P, --port=PORT          port number\n"
	"  -c, --caps=CAP1|CAP2..   capabilities, such as 'FI_MSG|FI_RMA'\n"
	"  -m, --mode=MOD1|MOD2..   modes that the program supports (default: all)\n"
	"  -t, --ep_type=TYPE       FI_EP_RDM, FI_EP_MSG or FI_EP_DGRAM\n"
	"  -a, --addr_format=FMT    FI_SOCKADDR_IN, FI_SOCKADDR_IN6, FI_ADDR_STR...\n"
	"  -p, --provider=NAME      only this provider\n"
	"  -d, --domain=NAME        only this domain\n"
	"  -f, --fabric=NAME        only this fabric\n"
	"  -i, --info=TEXT          every attribute of the entries that contain TEXT\n"
	"  -v, --verbose            every attribute\n"
	"  -l, --list               list the providers\n"
	"  -e, --env                list the settings, with each value in force and its origin\n"
	"  -g, --getenv=TEXT        the same, for the names that contain TEXT\n"
	"      --protocols          print the protocol that each link takes at each size\n"
	"      --version            print the version\n"
	"  -h, --help               print this help\n";

static const struct option long_options[] = {
	{"src_addr", required_argument, NULL, 's'},
	{"node", required_argument, NULL, 'n'},
	{"port", required_argument, NULL, 'P'},
	{"caps", required_argument, NULL, 'c'},
	{"mode", required_argument, NULL, 'm'},
	{"ep_type", required_argument, NULL, 't'},
	{"addr_format", required_argument, NULL, 'a'},
	{"provider", required_argument, NULL, 'p'},
	{"domain", required_argument, NULL, 'd'},
	{"fabric", required_argument, NULL, 'f'},
	{"info", required_argument, NULL, 'i'},
	{"verbose", no_argument, NULL, 'v'},
	{"list", no_argument, NULL, 'l'},
	{"env", no_argument, NULL, 'e'},
	{"getenv", required_argument, NULL, 'g'},
	{"protocols", no_argument, NULL, OPTION_PROTOCOLS},
	{"version", no_argument, NULL, OPTION_VERSION},
	{"help", no_argument, NULL, 'h'},
	{0},
};

struct query {
	struct fi_info *hints;
	const char *source, *node, *port;
	/* Set to show entries in full, or to show settings: those that contain this text. */
	const char *entry_text, *setting_text;
	bool list;
};

static int warnings_only(const struct fi_provider *provider, enum fi_log_level level,
			 enum fi_log_subsys subsystem, uint64_t flags)
{
	(void)provider, (void)subsystem, (void)flags;
	return level == FI_LOG_WARN;
}

static void print_warning(const struct fi_provider *provider, enum fi_log_level level,
			  enum fi_log_subsys subsystem, const char *function, int line,
			  const char *text)
{
	(void)level, (void)subsystem, (void)function, (void)line;
	bool is_core = !provider || !strcmp(provider->name, "core");
	fprintf(stderr, "%s: %s", is_core ? "fi_info" : provider->name, text);
}

/* Warnings carry the reasons for refusals. A user who has set up logging gets them there. */
static void show_warnings(void)
{
	static struct fi_ops_log ops = {.enabled = warnings_only, .log = print_warning};
	static struct fid_logging logger = {.ops = &ops};
	char *level;
	if (fi_param_get_str(NULL, "log_level", &level))
		fi_import_log(API_VERSION, 0, &logger);
}

/* Letter case and the FI_ prefix do not matter. */
static bool is_named(const char *word, const void *value, enum fi_type type)
{
	char name[NAME_SIZE];
	fi_tostr_r(name, sizeof name, value, type);
	return !strncmp(name, "FI_", 3) && (!strcasecmp(word, name) || !strcasecmp(word, name + 3));
}

static _Noreturn void refuse(const char *what, const char *word)
{
	fprintf(stderr, "fi_info: unknown %s '%s'\n", what, word);
	exit(EXIT_FAILURE);
}

static uint32_t parse_value(const char *word, enum fi_type type, const char *what)
{
	for (uint32_t value = 0; value < ENUM_LIMIT; value++)
		if (is_named(word, &value, type))
			return value;
	refuse(what, word);
}

static uint64_t parse_flags(char *list, enum fi_type type, const char *what)
{
	uint64_t flags = 0;
	for (char *word = strtok(list, "|, "); word; word = strtok(NULL, "|, ")) {
		uint64_t flag = 1;
		while (flag && !is_named(word, &flag, type))
			flag <<= 1;
		if (type == FI_TYPE_CAPS && !strcasecmp(word, "FI_ATOMICS"))
			flag = FI_ATOMICS;
		if (!flag)
			refuse(what, word);
		flags |= flag;
	}
	return flags;
}

static void replace(char **field, const char *text)
{
	free(*field);
	*field = strdup(text);
}

static void print_version(const char *program)
{
	uint32_t api = fi_version();
	const char *library = fi_tostr("1", FI_TYPE_VERSION);
	printf("%s: %s\nlibfabric: %s\n", program, library, library);
	printf("libfabric api: %u.%u\n", FI_MAJOR(api), FI_MINOR(api));
	puts("Weft: " WEFT_VERSION);
}

/* `Calls` in src/capi/inspector.rs. */
struct inspector {
	struct fid fid;
	char *(*protocols)(void);
	void *describe_other;
	const char *(*library_of)(const char *provider);
};

/* NULL if the library is not Weft. */
static const struct inspector *inspector(void)
{
	static struct fid *fid;
	if (!fid && fi_open(API_VERSION, "weft-inspector", NULL, 0, 0, &fid, NULL))
		return NULL;
	return (struct inspector *)fid;
}

static int print_protocols(void)
{
	const char *table = inspector() ? inspector()->protocols() : NULL;
	fputs(table ? table : "fi_info: the library has no table of protocols\n", table ? stdout : stderr);
	return table ? EXIT_SUCCESS : EXIT_FAILURE;
}

static void parse_arguments(int argc, char **argv, struct query *query)
{
	struct fi_info *hints = query->hints;
	int option;
	while ((option = getopt_long(argc, argv, "s:n:P:c:m:t:a:p:d:f:i:vleg:h", long_options,
				     NULL)) != -1) {
		switch (option) {
		case 's': query->source = optarg; break;
		case 'n': query->node = optarg; break;
		case 'P': query->port = optarg; break;
		case 'c': hints->caps |= parse_flags(optarg, FI_TYPE_CAPS, "capability"); break;
		case 'm': hints->mode = parse_flags(optarg, FI_TYPE_MODE, "mode"); break;
		case 't':
			hints->ep_attr->type = parse_value(optarg, FI_TYPE_EP_TYPE, "endpoint type");
			break;
		case 'a':
			hints->addr_format = parse_value(optarg, FI_TYPE_ADDR_FORMAT, "address format");
			break;
		case 'p': replace(&hints->fabric_attr->prov_name, optarg); break;
		case 'd': replace(&hints->domain_attr->name, optarg); break;
		case 'f': replace(&hints->fabric_attr->name, optarg); break;
		case 'i': query->entry_text = optarg; break;
		case 'v': query->entry_text = query->entry_text ? query->entry_text : ""; break;
		case 'l': query->list = true; break;
		case 'e': query->setting_text = ""; break;
		case 'g': query->setting_text = optarg; break;
		case OPTION_PROTOCOLS: exit(print_protocols());
		case OPTION_VERSION: print_version(argv[0]); exit(EXIT_SUCCESS);
		case 'h': fputs(usage, stdout); exit(EXIT_SUCCESS);
		default: fputs(usage, stderr); exit(EXIT_FAILURE);
		}
	}
	if (optind < argc)
		refuse("argument", argv[optind]);
}

static int print_settings(const char *part)
{
	static const char *const types[] = {
		[FI_PARAM_STRING] = "String",
		[FI_PARAM_INT] = "Integer",
		[FI_PARAM_BOOL] = "Boolean (0/1, on/off, true/false, yes/no)",
		[FI_PARAM_SIZE_T] = "size_t",
	};
	struct fi_param *params;
	int count, status = fi_getparams(&params, &count);
	if (status)
		return status;
	for (const struct fi_param *param = params; param < params + count; param++) {
		if (!strcasestr(param->name, part))
			continue;
		printf("# %s: %s\n", param->name, types[param->type]);
		for (const char *line = param->help_string; *line; line += *line == '\n') {
			int length = (int)strcspn(line, "\n");
			printf("# %.*s\n", length, line);
			line += length;
		}
		if (param->value) {
			const char *quote = strpbrk(param->value, " ;#") ? "\"" : "";
			printf("%s=%s%s%s\n", param->name, quote, param->value, quote);
		}
		putchar('\n');
	}
	fi_freeparams(params);
	return 0;
}

static void print_entry(const struct fi_info *info, const struct query *query)
{
	const struct fi_fabric_attr *fabric = info->fabric_attr;
	uint32_t version = fabric->prov_version;
	if (query->list) {
		printf("%s:\n    version: %u.%u\n", fabric->prov_name, FI_MAJOR(version), FI_MINOR(version));
	} else if (query->entry_text) {
		static char text[INFO_TEXT_SIZE];
		if (!strcasestr(fi_tostr_r(text, sizeof text, info, FI_TYPE_INFO), query->entry_text))
			return;
		printf("---\n%s", text);
	} else {
		printf("provider: %s\n", fabric->prov_name);
		printf("    fabric: %s\n", fabric->name);
		printf("    domain: %s\n", info->domain_attr->name);
		printf("    version: %u.%u\n", FI_MAJOR(version), FI_MINOR(version));
		printf("    type: %s\n", fi_tostr(&info->ep_attr->type, FI_TYPE_EP_TYPE));
		printf("    protocol: %s\n", fi_tostr(&info->ep_attr->protocol, FI_TYPE_PROTOCOL));
	}
	const char *library = inspector() ? inspector()->library_of(fabric->prov_name) : NULL;
	if (library)
		printf("    library: %s\n", library);
}

/* One call takes only one name, so with both ends given the source goes into the hints first. */
static int hint_source(const struct query *query)
{
	struct fi_info *found, *hints = query->hints;
	int status = fi_getinfo(API_VERSION, query->source, NULL, FI_SOURCE, hints, &found);
	if (status)
		return status;
	hints->addr_format = found->addr_format;
	hints->src_addrlen = found->src_addrlen;
	hints->src_addr = found->src_addr;
	found->src_addr = NULL;
	fi_freeinfo(found);
	return 0;
}

static int print_entries(const struct query *query)
{
	bool is_local = query->source && !query->node;
	const char *node = is_local ? query->source : query->node;
	uint64_t flags = query->list ? FI_PROV_ATTR_ONLY : is_local ? FI_SOURCE : 0;
	struct fi_info *list = NULL;
	int status = query->source && query->node ? hint_source(query) : 0;
	if (!status)
		status = fi_getinfo(API_VERSION, node, query->port, flags, query->hints, &list);
	for (const struct fi_info *info = list; info; info = info->next)
		print_entry(info, query);
	fi_freeinfo(list);
	return status;
}

int main(int argc, char **argv)
{
	struct query query = {.hints = fi_allocinfo()};
	if (!query.hints)
		return FI_ENOMEM;
	query.hints->mode = query.hints->domain_attr->mode = ~0ull;
	query.hints->domain_attr->mr_mode = ~(FI_MR_BASIC | FI_MR_SCALABLE);
	parse_arguments(argc, argv, &query);
	show_warnings();

	int status = query.setting_text ? print_settings(query.setting_text) : print_entries(&query);
	if (status)
		fprintf(stderr, "%s: %d (%s)\n", query.setting_text ? "fi_getparams" : "fi_getinfo", status,
			fi_strerror(-status));
	fi_freeinfo(query.hints);
	return -status;
}
