/* Prints docs/features.md from what fi_getinfo reports. scripts/suites/features runs it. */

#include <rdma/fabric.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define API_VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)

enum { MOST_COLUMNS = 32 };

/* The first entry for each provider and endpoint type. */
static const struct fi_info *columns[MOST_COLUMNS];
static size_t column_count;

#define EACH_COLUMN(info) \
	for (const struct fi_info **at_ = columns, *info; \
	     at_ < columns + column_count && (info = *at_); at_++)

static bool is_listed(const struct fi_info *entry)
{
	EACH_COLUMN(info)
		if (info->ep_attr->type == entry->ep_attr->type &&
		    !strcmp(info->fabric_attr->prov_name, entry->fabric_attr->prov_name))
			return true;
	return false;
}

/* Some capabilities are reported only to a program that asks for them. */
static bool grants(const struct fi_info *column, uint64_t capability)
{
	struct fi_info *hints = fi_dupinfo(column), *list;
	hints->caps |= capability;
	bool granted = !fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &list) && list->caps & capability;
	fi_freeinfo(list);
	fi_freeinfo(hints);
	return granted;
}

static void print_capability(uint64_t capability)
{
	bool anywhere = false;
	EACH_COLUMN(info)
		anywhere |= grants(info, capability);
	if (!anywhere)
		return;
	printf("| `%s` |", fi_tostr(&capability, FI_TYPE_CAPS));
	EACH_COLUMN(info)
		printf(" %s |", info->caps & capability ? "yes" : grants(info, capability) ? "on request" : "-");
	putchar('\n');
}

static void print_size(size_t size)
{
	if (size >= SIZE_MAX / 2)
		printf(" no limit |");
	else
		printf(" %zu |", size);
}

#define PRINT_SIZES(attr, field) \
	do { \
		printf("| `" #attr "." #field "` |"); \
		EACH_COLUMN(info) \
			print_size(info->attr->field); \
		putchar('\n'); \
	} while (0)

int main(void)
{
	struct fi_info *list;
	if (fi_getinfo(API_VERSION, NULL, NULL, 0, NULL, &list))
		return EXIT_FAILURE;
	for (const struct fi_info *info = list; info && column_count < MOST_COLUMNS; info = info->next)
		if (!is_listed(info))
			columns[column_count++] = info;

	puts("# Features by provider\n\n"
	     "What `fi_getinfo` reports for each provider and endpoint type. \"On request\" means that the\n"
	     "capability appears only when the hints ask for it. The `verbs` provider and `FI_HMEM` depend\n"
	     "on the machine's devices and are left out: run `fi_info -p verbs -v` or `fi_info -c FI_HMEM`.\n\n"
	     "`scripts/suites/features --update` writes this page, and `make test` checks it.\n");
	printf("| |");
	EACH_COLUMN(info)
		printf(" %s %s |", info->fabric_attr->prov_name,
		       fi_tostr(&info->ep_attr->type, FI_TYPE_EP_TYPE) + strlen("FI_EP_"));
	printf("\n|---|");
	EACH_COLUMN(info)
		printf("---|");
	putchar('\n');

	for (uint64_t capability = 1; capability; capability <<= 1)
		print_capability(capability);
	PRINT_SIZES(ep_attr, max_msg_size);
	PRINT_SIZES(ep_attr, max_order_raw_size);
	PRINT_SIZES(ep_attr, max_order_war_size);
	PRINT_SIZES(ep_attr, max_order_waw_size);
	PRINT_SIZES(tx_attr, inject_size);
	PRINT_SIZES(tx_attr, iov_limit);
	PRINT_SIZES(tx_attr, rma_iov_limit);
	PRINT_SIZES(domain_attr, cq_data_size);
	PRINT_SIZES(domain_attr, mr_key_size);
	PRINT_SIZES(domain_attr, max_ep_tx_ctx);
	PRINT_SIZES(domain_attr, max_ep_rx_ctx);
	PRINT_SIZES(domain_attr, max_ep_stx_ctx);
	PRINT_SIZES(domain_attr, max_ep_srx_ctx);
	fi_freeinfo(list);
	return EXIT_SUCCESS;
}
