/* No unread event names an object that has been closed. */
#include "place.h"

static void check_only_event(struct fid_eq *queue, uint32_t expected, struct fid *subject)
{
	struct fi_eq_entry entry;
	uint32_t kind;
	RETURNS(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), sizeof entry);
	CHECK(kind == expected && entry.fid == subject);
	RETURNS(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), -FI_EAGAIN);
}

TEST(closing_a_region_takes_back_its_event_and_no_other, .once = true)
{
	struct place place = OPEN_PLACE(.version = FI_VERSION(1, 9), .caps = FI_RMA);
	struct fid_eq *queue = OPEN(eq, place.fabric);
	struct fid_mr *closed, *kept;
	OK(fi_domain_bind(place.domain, &queue->fid, FI_REG_MR));
	OK(fi_mr_reg(place.domain, &place, 1, FI_SEND, 0, 1, 0, &closed, NULL));
	OK(fi_mr_reg(place.domain, &place, 1, FI_SEND, 0, 2, 0, &kept, NULL));
	CLOSE(closed);
	check_only_event(queue, FI_MR_COMPLETE, &kept->fid);
	CLOSE(kept);
	CLOSE(place.domain);
	CLOSE(queue);
	CLOSE(place.fabric);
	fi_freeinfo(place.info);
}

TEST(closing_a_vector_takes_back_its_events_and_errors_and_no_others, .once = true)
{
	struct node *node = OPEN_NODE();
	struct fid_eq *queue = OPEN(eq, node->fabric);
	struct fid_av *closed = OPEN(av, node->domain, .flags = FI_EVENT);
	struct fid_av *kept = OPEN(av, node->domain, .flags = FI_EVENT);
	struct name good = name_of(node), bad = {0};
	OK(fi_av_bind(closed, &queue->fid, 0));
	OK(fi_av_bind(kept, &queue->fid, 0));
	OK(fi_av_insert(closed, bad.bytes, 1, NULL, 0, NULL));
	OK(fi_av_insert(kept, good.bytes, 1, NULL, 0, NULL));
	OK(fi_av_insert(closed, good.bytes, 1, NULL, 0, NULL));
	CLOSE(closed);
	check_only_event(queue, FI_AV_COMPLETE, &kept->fid);
	CLOSE(kept);
	CLOSE(queue);
}
