/* Programs built on libfabric's next headers: FABRIC_1.10, API 2.7, and FI_XPU. */

#include "config.h"

#include <dlfcn.h>

#define NEXT(name) ((__typeof__(name) *)dlvsym(RTLD_DEFAULT, #name, "FABRIC_1.10"))
/* The field or slot that those headers add at the end of a structure. */
#define ADDED(type, structure) (*(type *)((structure) + 1))

typedef int (*added_slot)(void *, uint64_t, void *);

static int ask(__typeof__(fi_getinfo) *getinfo, uint32_t version, struct fi_info *hints)
{
	struct fi_info *list;
	int status = getinfo(version, NULL, NULL, 0, hints, &list);
	for (struct fi_info *info = list; info; info = info->next)
		CHECK(!ADDED(void *, info->ep_attr) && !ADDED(size_t, info->domain_attr));
	NEXT(fi_freeinfo)(list);
	return status;
}

TEST(bit_44_keeps_its_meaning_only_for_old_programs, .once = true, .quick = true)
{
	struct fi_info *hints = NEXT(fi_dupinfo)(NULL);
	OK(ask(NEXT(fi_getinfo), FI_VERSION(2, 6), hints));
	OK(ask(NEXT(fi_getinfo), FI_VERSION(2, 7), hints));
	hints->caps = FI_MSG | FI_TRIGGER | FI_XPU_TRIGGER;
	OK(ask(fi_getinfo, FI_VERSION(2, 6), hints));
	RETURNS(ask(fi_getinfo, FI_VERSION(2, 7), hints), -FI_ENODATA);
	RETURNS(ask(NEXT(fi_getinfo), FI_VERSION(2, 6), hints), -FI_ENODATA);
	RETURNS(ask(NEXT(fi_getinfo), FI_VERSION(1, 18), hints), -FI_ENODATA);
	NEXT(fi_freeinfo)(hints);
}

TEST(the_added_fields_are_copied_and_refused, .once = true, .quick = true)
{
	for (int field = 0; field < 2; field++) {
		struct fi_info *hints = NEXT(fi_dupinfo)(NULL);
		ADDED(void *, hints->ep_attr) = field ? hints : NULL;
		ADDED(size_t, hints->domain_attr) = !field;
		struct fi_info *copy = NEXT(fi_dupinfo)(hints);
		CHECK(ADDED(void *, copy->ep_attr) == (field ? hints : NULL));
		CHECK_EQ(ADDED(size_t, copy->domain_attr), !field);
		RETURNS(ask(NEXT(fi_getinfo), FI_VERSION(2, 6), copy), -FI_ENODATA);
		NEXT(fi_freeinfo)(copy);
		NEXT(fi_freeinfo)(hints);
	}
}

TEST(the_added_slots_refuse)
{
	struct node *node = OPEN_NODE(.version = FI_VERSION(2, 7));
	struct fid_cq *queue;
	struct fid_cntr *counter;
	OK(fi_cq_open(node->domain, &(struct fi_cq_attr){0}, &queue, NULL));
	OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){0}, &counter, NULL));
	RETURNS(ADDED(added_slot, node->ep->ops)(node->ep, 0, NULL), -FI_ENOSYS);
	RETURNS(ADDED(added_slot, node->domain->ops)(node->domain, 0, NULL), -FI_ENOSYS);
	RETURNS(ADDED(added_slot, queue->ops)(queue, 0, NULL), -FI_ENOSYS);
	RETURNS(ADDED(added_slot, counter->ops)(counter, 0, NULL), -FI_ENOSYS);
	/* The caller of this one looks at the size. */
	CHECK_EQ(node->av->ops->size, sizeof *node->av->ops);
	OK(fi_close(&counter->fid));
	OK(fi_close(&queue->fid));
}
