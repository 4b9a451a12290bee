#include "site.h"

#include <dlfcn.h>
#include <sys/mount.h>

void add_card(const char *class, const char *name, const char *driver)
{
	static bool is_mounted;
	char command[KIB];
	require_own_mounts();
	if (!is_mounted)
		SYSTEM(mount("none", "/sys/class", "tmpfs", 0, NULL));
	is_mounted = true;
	/* rdma-core finds a real device without sysfs. */
	setenv("FI_VERBS_IFACE", "none", 1);
	snprintf(command, sizeof command,
		 "d=/sys/class/%s/%s/device; mkdir -p $d && ln -s ../drivers/%s $d/driver", class, name,
		 driver);
	CHECK_EQ(system(command), 0);
}

void use_site_library(void)
{
	setenv("FI_BACKEND", built_file("site_libfabric.so"), 1);
}

void make_efa_host(void)
{
	add_card("infiniband", "rdmap16s27", "efa");
	add_card("infiniband", "rdmap32s27", "efa");
	use_site_library();
}

bool is_loaded(const char *path)
{
	return dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
}

size_t count_of_text(const char *text, const char *part)
{
	const char *found = strstr(text, part);
	return found ? 1 + count_of_text(found + 1, part) : 0;
}

struct site open_site(const char *provider)
{
	struct site site;
	struct fi_info *hints = rdm_hints(provider);
	hints->caps = FI_TAGGED | FI_HMEM;
	OK(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &site.info));
	fi_freeinfo(hints);
	OK(fi_fabric(site.info->fabric_attr, &site.fabric, NULL));
	OK(fi_domain(site.fabric, site.info, &site.domain, NULL));
	return site;
}

void close_site(struct site *site)
{
	OK(fi_close(&site->domain->fid));
	OK(fi_close(&site->fabric->fid));
	fi_freeinfo(site->info);
}
