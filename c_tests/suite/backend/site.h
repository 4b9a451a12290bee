/* Made-up hosts with a vendor's card, whose libfabric is c_tests/doubles/site_libfabric.c. */
#pragma once

#include "../config/config.h"

/* Gives this case a sysfs with one more device of this class, under this kernel driver. */
void add_card(const char *class, const char *name, const char *driver);
/* Two EFA cards, named as udev does, and the site's library. */
void make_efa_host(void);
void use_site_library(void);
bool is_loaded(const char *path);
size_t count_of_text(const char *text, const char *part);

/* A provider's answer with FI_HMEM, and a fabric and a domain for it. */
struct site {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
};

struct site open_site(const char *provider);
void close_site(struct site *site);
