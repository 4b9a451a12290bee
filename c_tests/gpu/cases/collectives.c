/* Collectives on device memory. */
#include "gpu.h"

#include <rdma/fi_collective.h>

enum { MEMBERS = 3 };

static void bind_event_queue(struct node *node)
{
	struct fid_eq *eq;
	OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){0}, &eq, NULL));
	OK(fi_ep_bind(node->ep, &eq->fid, 0));
	close_with_node(node, &eq->fid);
}

static void allreduce_in_place(bool in_steps)
{
	static const size_t counts[] = {5, 50001, MIB / 4 - 1};
	struct node *nodes[MEMBERS];
	struct fid_mc *groups[MEMBERS];
	struct memory memories[MEMBERS];
	uint32_t *words = buffer_of(MIB);
	open_group(nodes, MEMBERS, &(struct node_spec){.caps = GPU_CAPS | FI_COLLECTIVE,
		   .edit_hints = accept_device_regions, .before_enable = bind_event_queue});
	for (int i = 0; i < MEMBERS; i++) {
		struct fid_av_set *set;
		OK(fi_av_set(nodes[i]->av, &(struct fi_av_set_attr){.flags = FI_UNIVERSE}, &set, NULL));
		OK(fi_join_collective(nodes[i]->ep, FI_ADDR_NOTAVAIL, set, 0, &groups[i], NULL));
		OK(fi_close(&set->fid));
		memories[i] = registered(nodes[i], DEVICE, MIB);
	}
	if (in_steps)
		standin_stall_copies(true);
	for (const size_t *count = counts; count < counts + COUNT_OF(counts); count++) {
		for (int i = 0; i < MEMBERS; i++) {
			struct memory *m = &memories[i];
			for (size_t at = 0; at < *count; at++)
				words[at] = at << i;
			put_bytes(m, 0, words, 4 * *count);
			/* The call is refused until the join has ended. */
			WAIT_UNTIL(fi_allreduce(nodes[i]->ep, m->bytes, *count, m->desc, m->bytes, m->desc,
						fi_mc_addr(groups[i]), FI_UINT32, FI_SUM, 0, m) == 0);
		}
		for (int i = 0; i < MEMBERS; i++) {
			in_steps ? await_in_steps(nodes[i], &memories[i]) : AWAIT(nodes[i], &memories[i]);
			get_bytes(&memories[i], 0, words, 4 * *count);
			for (size_t at = 0; at < *count; at++)
				CHECK_EQ(words[at], 7 * at);
		}
	}
	for (int i = 0; i < MEMBERS; i++)
		OK(fi_close(&groups[i]->fid));
}

TEST(an_allreduce_works_in_place_on_a_device)
{
	allreduce_in_place(false);
}

TEST(a_collective_waits_for_no_copy)
{
	stage_everything();
	allreduce_in_place(true);
}
