/* Collectives send, receive and combine parts of the same device buffers at once. */
#include "gpu.h"

#include <rdma/fi_collective.h>

enum { SIZE = 3, MOST = 100000 };

struct member {
	struct node *node;
	struct fid_eq *eq;
	struct fid_mc *group;
	struct memory in, out;
};

#define EACH(name) for (struct member *name = all; name < all + SIZE; name++)

static void open_and_join(struct member *all)
{
	EACH(m) {
		m->node = OPEN_NODE(.caps = GPU_CAPS | FI_COLLECTIVE, .edit_hints = accept_device_regions,
				    .disabled = true);
		OK(fi_eq_open(m->node->fabric, &(struct fi_eq_attr){0}, &m->eq, NULL));
		close_with_node(m->node, &m->eq->fid);
		OK(fi_ep_bind(m->node->ep, &m->eq->fid, 0));
		OK(fi_enable(m->node->ep));
		m->in = registered(m->node, DEVICE, MOST * sizeof(uint32_t));
		m->out = registered(m->node, DEVICE, MOST * sizeof(uint32_t));
	}
	EACH(m) {
		struct fi_av_set_attr everyone = {.end_addr = SIZE - 1, .stride = 1};
		struct fid_av_set *set;
		fi_addr_t parent;
		EACH(other)
			insert_name(m->node, name_of(other->node));
		OK(fi_av_set(m->node->av, &everyone, &set, NULL));
		OK(fi_av_set_addr(set, &parent));
		OK(fi_join_collective(m->node->ep, parent, set, 0, &m->group, NULL));
		OK(fi_close(&set->fid));
	}
	EACH(m) {
		struct fi_eq_entry entry;
		uint32_t event;
		RETURNS(RETRY(fi_eq_read(m->eq, &event, &entry, sizeof entry, 0)), sizeof entry);
	}
}

TEST(allreduce)
{
	struct member all[SIZE];
	uint32_t *values = buffer_of(MOST * sizeof *values);
	open_and_join(all);
	for (uint32_t count = 10; count <= MOST; count *= 100) {
		note("%u values", count);
		EACH(m) {
			for (uint32_t i = 0; i < count; i++)
				values[i] = (count + i) << (m - all);
			put_bytes(&m->in, 0, values, count * sizeof *values);
			POST(fi_allreduce(m->node->ep, m->in.bytes, count, m->in.desc, m->out.bytes,
					  m->out.desc, fi_mc_addr(m->group), FI_UINT32, FI_SUM, 0, m));
		}
		EACH(m) {
			AWAIT(m->node, m);
			get_bytes(&m->out, 0, values, count * sizeof *values);
			for (uint32_t i = 0; i < count; i++)
				CHECK_EQ(values[i], (count + i) * ((1 << SIZE) - 1));
		}
	}
	EACH(m)
		OK(fi_close(&m->group->fid));
}
