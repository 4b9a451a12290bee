/* Programs built on older headers have shorter structures. Each one here ends at a guard page. */

#include "config.h"

#include <dlfcn.h>
#include <stddef.h>
#include <sys/mman.h>

#define DOMAIN_UP_TO(field) offsetof(struct fi_domain_attr, field)
#define WHOLE(type) sizeof(struct type)

static const struct layout {
	const char *version;
	size_t info, tx, ep, domain, fabric;
} layouts[] = {
	{"FABRIC_1.0", offsetof(struct fi_info, nic), offsetof(struct fi_tx_attr, tclass),
	 offsetof(struct fi_ep_attr, auth_key_size), DOMAIN_UP_TO(cntr_cnt),
	 offsetof(struct fi_fabric_attr, api_version)},
	{"FABRIC_1.1", offsetof(struct fi_info, nic), offsetof(struct fi_tx_attr, tclass),
	 WHOLE(fi_ep_attr), DOMAIN_UP_TO(tclass), WHOLE(fi_fabric_attr)},
	{"FABRIC_1.2", WHOLE(fi_info), offsetof(struct fi_tx_attr, tclass), WHOLE(fi_ep_attr),
	 DOMAIN_UP_TO(tclass), WHOLE(fi_fabric_attr)},
	{"FABRIC_1.3", WHOLE(fi_info), WHOLE(fi_tx_attr), WHOLE(fi_ep_attr),
	 DOMAIN_UP_TO(max_ep_auth_key), WHOLE(fi_fabric_attr)},
	{"FABRIC_1.7", WHOLE(fi_info), WHOLE(fi_tx_attr), WHOLE(fi_ep_attr),
	 DOMAIN_UP_TO(max_group_id), WHOLE(fi_fabric_attr)},
	{"FABRIC_1.8", WHOLE(fi_info), WHOLE(fi_tx_attr), WHOLE(fi_ep_attr),
	 DOMAIN_UP_TO(max_cntr_value), WHOLE(fi_fabric_attr)},
	{"FABRIC_1.9", WHOLE(fi_info), WHOLE(fi_tx_attr), WHOLE(fi_ep_attr), WHOLE(fi_domain_attr),
	 WHOLE(fi_fabric_attr)},
};

/* The padding that the compiler would have added is filled with junk. */
static void *before_guard(size_t size)
{
	size_t page = (size_t)getpagesize(), padded = (size + 7) & ~(size_t)7;
	char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	SYSTEM(mprotect(pages + page, page, PROT_NONE));
	memset(pages + page - (padded - size), 0xff, padded - size);
	return pages + page - padded;
}

#define VERSIONED(name, layout) ((__typeof__(name) *)dlvsym(RTLD_DEFAULT, #name, (layout)->version))

TEST(every_version_reads_only_its_own_fields, .once = true, .quick = true)
{
	for (const struct layout *old = layouts; old < layouts + COUNT_OF(layouts); old++) {
		note("%s", old->version);
		struct fi_info *hints = before_guard(old->info), *list;
		hints->tx_attr = before_guard(old->tx);
		hints->ep_attr = before_guard(old->ep);
		hints->domain_attr = before_guard(old->domain);
		hints->fabric_attr = before_guard(old->fabric);
		hints->ep_attr->type = FI_EP_RDM;
		hints->fabric_attr->prov_name = "tcp";
		hints->domain_attr->threading = FI_THREAD_DOMAIN;

		OK(VERSIONED(fi_getinfo, old)(FI_VERSION(1, 4), NULL, NULL, 0, hints, &list));
		CHECK_TEXT(list->fabric_attr->prov_name, "tcp");
		CHECK_EQ(list->domain_attr->threading, FI_THREAD_DOMAIN);
		CHECK_EQ(list->domain_attr->mr_mode, FI_MR_SCALABLE);

		/* Another library in the process may be newer, and read the copy whole. */
		struct fi_info *copy = VERSIONED(fi_dupinfo, old)(hints);
		CHECK_TEXT(copy->fabric_attr->prov_name, "tcp");
		CHECK(!copy->rx_attr && !copy->nic && !copy->domain_attr->max_err_cntr_value);
		fi_freeinfo(copy);
		VERSIONED(fi_freeinfo, old)(list);
	}
}

TEST(a_copy_shares_nothing_with_its_original, .once = true, .quick = true)
{
	struct fi_info *hints = rdm_hints("tcp"), *list;
	hints->ep_attr->auth_key = (uint8_t *)strdup("key");
	hints->ep_attr->auth_key_size = 4;
	OK(fi_getinfo(API_VERSION, "127.0.0.1", "7", 0, hints, &list));
	fi_freeinfo(hints);
	struct fi_info *copy = fi_dupinfo(list);
	char *expected = fi_tostr_r(buffer_of(8 * KIB), 8 * KIB, list, FI_TYPE_INFO);
	fi_freeinfo(list);
	CHECK_TEXT(fi_tostr(copy, FI_TYPE_INFO), expected);
	CHECK_TEXT((char *)copy->ep_attr->auth_key, "key");
	CHECK(!copy->next);
	fi_freeinfo(copy);
}
