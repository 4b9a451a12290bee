/* The fast path remembers where recent addresses lead, in 64 places. */
#include "test.h"

TEST(a_busy_index_that_is_reused_reaches_its_new_owner)
{
	struct node *a = OPEN_NODE(), *old = OPEN_NODE(), *new = OPEN_NODE();
	fi_addr_t index = insert_name(a, name_of(old));
	for (int tag = 0; tag < 4; tag++) {
		SEND(a, index, 8, tag);
		RECEIVE(old, 8, tag);
	}
	OK(fi_av_remove(a->av, &index, 1, 0));
	CHECK_EQ(insert_name(a, name_of(new)), index);
	SEND(a, index, 8, 9);
	RECEIVE(new, 8, 9);
}

TEST(addresses_that_share_a_place_keep_their_own_peers)
{
	struct node_spec spec = {.caps = FI_TAGGED | FI_DIRECTED_RECV};
	struct node *a = open_node(&spec), *first = open_node(&spec), *last = open_node(&spec);
	fi_addr_t to_first = insert_name(a, name_of(first));
	for (int i = 1; i < 64; i++)
		insert_name(a, name_of(OPEN_NODE(.domain_of = a)));
	fi_addr_t to_last = insert_name(a, name_of(last));
	CHECK_EQ(to_last, to_first + 64);
	for (int tag = 0; tag < 8; tag++) {
		SEND(a, tag & 2 ? to_last : to_first, 8, tag);
		RECEIVE(tag & 2 ? last : first, 8, tag);
	}
}
