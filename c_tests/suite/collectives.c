/* Address sets, joining, and every collective operation. */
#include "test.h"

#include <rdma/fi_collective.h>
#include <rdma/fi_ext.h>

enum { MOST = 9 };
#define CAPS (FI_MSG | FI_TAGGED | FI_COLLECTIVE)

struct member {
	struct node *node;
	struct fid_eq *eq;
	struct fid_mc *mc;
	fi_addr_t group;
	uint32_t *in, *out;
};

static struct member open_member(enum fi_progress progress)
{
	struct member member = {
		.node = OPEN_NODE(.caps = CAPS, .disabled = true, .progress = progress)};
	struct fi_eq_attr attr = {.wait_obj = FI_WAIT_UNSPEC};
	OK(fi_eq_open(member.node->fabric, &attr, &member.eq, NULL));
	close_with_node(member.node, &member.eq->fid);
	OK(fi_ep_bind(member.node->ep, &member.eq->fid, 0));
	OK(fi_enable(member.node->ep));
	return member;
}

#define EACH(name) for (struct member *name = all; name < all + size; name++)

/* Member i has the address i in every vector. */
static void open_members(struct member *all, size_t size)
{
	EACH(m)
		*m = open_member(FI_PROGRESS_MANUAL);
	EACH(m)
		EACH(other)
			other->node->addr = insert_name(m->node, name_of(other->node));
}

static struct fid_av_set *set_of(struct node *node, fi_addr_t start, fi_addr_t end, uint64_t stride)
{
	struct fi_av_set_attr attr = {.start_addr = start, .end_addr = end, .stride = stride};
	struct fid_av_set *set;
	OK(fi_av_set(node->av, &attr, &set, NULL));
	return set;
}

static struct fid_av_set *everyone(struct node *node, uint64_t flags)
{
	struct fi_av_set_attr attr = {.start_addr = FI_ADDR_NOTAVAIL, .end_addr = FI_ADDR_NOTAVAIL,
				      .flags = FI_UNIVERSE | flags};
	struct fid_av_set *set;
	OK(fi_av_set(node->av, &attr, &set, NULL));
	return set;
}

/* Closes the set, which the group does not need. */
static void start_join(struct member *member, struct fid_av_set *set)
{
	fi_addr_t parent;
	OK(fi_av_set_addr(set, &parent));
	OK(fi_join_collective(member->node->ep, parent, set, 0, &member->mc, member));
	OK(fi_close(&set->fid));
}

static void finish_join(struct member *member)
{
	struct fi_eq_entry entry;
	uint32_t event;
	RETURNS(RETRY(fi_eq_read(member->eq, &event, &entry, sizeof entry, 0)), sizeof entry);
	CHECK(event == FI_JOIN_COMPLETE && entry.fid == &member->mc->fid && entry.context == member);
	member->group = fi_mc_addr(member->mc);
}

static void open_and_join(struct member *all, size_t size)
{
	open_members(all, size);
	EACH(m)
		start_join(m, everyone(m->node, 0));
	EACH(m)
		finish_join(m);
}

static void leave(struct member *all, size_t size)
{
	EACH(m)
		OK(fi_close(&m->mc->fid));
}

static ssize_t post(struct member *m, enum fi_collective_op coll, size_t count, fi_addr_t root)
{
#define OPERANDS m->node->ep, m->in, count, NULL, m->out, NULL, m->group
	switch (coll) {
	case FI_BARRIER: return fi_barrier(m->node->ep, m->group, m);
	case FI_BROADCAST:
		return fi_broadcast(m->node->ep, m->out, count, NULL, m->group, root, FI_UINT32, 0, m);
	case FI_ALLTOALL: return fi_alltoall(OPERANDS, FI_UINT32, 0, m);
	case FI_ALLREDUCE: return fi_allreduce(OPERANDS, FI_UINT32, FI_SUM, 0, m);
	case FI_ALLGATHER: return fi_allgather(OPERANDS, FI_UINT32, 0, m);
	case FI_REDUCE_SCATTER: return fi_reduce_scatter(OPERANDS, FI_UINT32, FI_SUM, 0, m);
	case FI_REDUCE: return fi_reduce(OPERANDS, root, FI_UINT32, FI_SUM, 0, m);
	case FI_SCATTER: return fi_scatter(OPERANDS, root, FI_UINT32, 0, m);
	default: return fi_gather(OPERANDS, root, FI_UINT32, 0, m);
	}
}

static uint32_t input_of(size_t rank, size_t at)
{
	return (at + 1) * 2654435761u + rank * rank * 40503u;
}

/* Where the operation defines no output, the buffer keeps the member's input. */
static uint32_t output_of(enum fi_collective_op coll, size_t rank, size_t size, size_t root,
			  size_t count, size_t at)
{
	bool fills_all = coll == FI_ALLTOALL || coll == FI_ALLGATHER || coll == FI_GATHER;
	bool root_only = coll == FI_REDUCE || coll == FI_GATHER;
	if (coll == FI_BARRIER || at >= (fills_all ? size : 1) * count || (root_only && rank != root))
		return input_of(rank, at);
	if (fills_all)
		return input_of(at / count, (coll == FI_ALLTOALL ? rank * count : 0) + at % count);
	at += coll == FI_SCATTER || coll == FI_REDUCE_SCATTER ? rank * count : 0;
	if (coll == FI_BROADCAST || coll == FI_SCATTER)
		return input_of(root, at);
	uint32_t sum = 0;
	for (size_t other = 0; other < size; other++)
		sum += input_of(other, at);
	return sum;
}

/* `all` lists the members by rank. */
static void check(struct member *all, size_t size, enum fi_collective_op coll, size_t count,
		  size_t root, bool in_place)
{
	size_t room = size * count + 1;
	note("collective %d, %zu members, count %zu, root %zu", coll, size, count, root);
	EACH(m) {
		m->out = calloc(room, 4);
		m->in = in_place ? m->out : calloc(room, 4);
		for (size_t at = 0; at < room; at++)
			m->in[at] = m->out[at] = input_of(m - all, at);
		POST(post(m, coll, count, all[root].node->addr));
	}
	EACH(m) {
		CHECK_EQ(AWAIT(m->node, m).flags, FI_COLLECTIVE);
		for (size_t at = 0; at < room; at++) {
			CHECK_EQ(m->out[at], output_of(coll, m - all, size, root, count, at));
			CHECK(in_place || m->in[at] == input_of(m - all, at));
		}
		free(in_place ? NULL : m->in);
		free(m->out);
	}
}

static void check_all(struct member *all, size_t size, size_t count, size_t root, bool in_place)
{
	for (enum fi_collective_op coll = FI_BARRIER; coll <= FI_GATHER; coll++)
		check(all, size, coll, count, root, in_place);
}

TEST(every_operation_for_any_size_and_root)
{
	static const size_t sizes[] = {1, 2, 3, 6, MOST};
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		struct member all[MOST];
		open_and_join(all, sizes[i]);
		for (size_t root = 0; root < sizes[i]; root++)
			check_all(all, sizes[i], root % 4, root, false);
		leave(all, sizes[i]);
		close_all_nodes();
	}
}

TEST(large_arrays_and_shared_buffers, .quick = true)
{
	struct member all[3];
	open_and_join(all, 3);
	check_all(all, 3, 40001, 2, false);
	check_all(all, 3, 5000, 1, true);
	check_all(all, 3, 3, 1, true);
	leave(all, 3);
}

TEST(set_operations_decide_the_members_and_their_ranks)
{
	struct member world[7];
	open_members(world, 7);
	for (int i = 0; i < 7; i++) {
		struct node *node = world[i].node;
		struct fid_av_set *set = set_of(node, 1, 6, 2), *even = set_of(node, 0, 6, 2);
		struct fid_av_set *low = set_of(node, 0, 5, 1);
		struct fid_av_set *three = set_of(node, FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL, 0);
		OK(fi_av_set_insert(three, 3));
		OK(fi_av_set_union(set, even));     /* 1 3 5 0 2 4 6 */
		OK(fi_av_set_union(set, set));
		OK(fi_av_set_intersect(set, low));  /* 1 3 5 0 2 4 */
		OK(fi_av_set_diff(set, three));     /* 1 5 0 2 4 */
		OK(fi_av_set_remove(set, 0));
		OK(fi_av_set_insert(set, 0));       /* 1 5 2 4 0 */
		RETURNS(fi_av_set_insert(set, 5), -FI_EINVAL);
		RETURNS(fi_av_set_insert(set, 7), -FI_EINVAL);
		RETURNS(fi_av_set_remove(set, 3), -FI_EINVAL);
		OK(fi_close(&even->fid));
		OK(fi_close(&low->fid));
		OK(fi_close(&three->fid));
		start_join(&world[i], set);
	}
	for (int i = 0; i < 7; i++)
		finish_join(&world[i]);
	struct member ranked[] = {world[1], world[5], world[2], world[4], world[0]};
	check_all(ranked, 5, 2, 1, false);
	RETURNS(post(&world[3], FI_BARRIER, 0, 0), -FI_EINVAL);
	leave(world, 7);
}

TEST(joins_and_barriers_wait_for_the_last_member)
{
	struct member all[3];
	struct fi_eq_entry entry;
	uint32_t event;
	open_members(all, 3);
	start_join(&all[0], everyone(all[0].node, 0));
	start_join(&all[1], everyone(all[1].node, 0));
	drive_for(0.05);
	RETURNS(fi_eq_read(all[0].eq, &event, &entry, sizeof entry, 0), -FI_EAGAIN);
	RETURNS(fi_barrier(all[0].node->ep, fi_mc_addr(all[0].mc), NULL), -FI_EOPBADSTATE);
	start_join(&all[2], everyone(all[2].node, 0));
	for (int i = 0; i < 3; i++)
		finish_join(&all[i]);
	for (int i = 0; i < 3; i++) {
		CHECK_QUIET(all[0].node);
		CHECK_QUIET(all[1].node);
		POST(fi_barrier2(all[i].node->ep, all[i].group, FI_COMPLETION, &all[i]));
	}
	for (int i = 0; i < 3; i++)
		AWAIT(all[i].node, &all[i]);
	leave(all, 3);
}

TEST(groups_with_the_same_members_and_plain_messages_keep_apart)
{
	enum { DEPTH = 20 };
	struct member first[2], second[2];
	double in[2][2][DEPTH], out[2][2][DEPTH];
	char stray;
	open_members(first, 2);
	POST(fi_trecv(first[0].node->ep, &stray, 1, NULL, FI_ADDR_UNSPEC, 0, ~0ull, &stray));
	for (int rank = 0; rank < 2; rank++) {
		second[rank] = first[rank];
		start_join(&first[rank], everyone(first[rank].node, 0));
		start_join(&second[rank], everyone(first[rank].node, 0));
	}
	for (int rank = 0; rank < 2; rank++) {
		finish_join(&first[rank]);
		finish_join(&second[rank]);
	}
	/* The two ranks take the groups in opposite orders. */
	for (int rank = 0; rank < 2; rank++)
		for (int turn = 0; turn < 2 * DEPTH; turn++) {
			int group = rank ^ turn / DEPTH, i = turn % DEPTH;
			struct member *m = &(group ? second : first)[rank];
			in[rank][group][i] = rank ? 0.5 : group * 100 + i;
			POST(fi_allreduce(m->node->ep, &in[rank][group][i], 1, NULL, &out[rank][group][i],
					  NULL, m->group, FI_DOUBLE, FI_PROD, FI_INJECT,
					  &out[rank][group][i]));
			in[rank][group][i] = -1;
		}
	for (int i = 0; i < 4 * DEPTH; i++) {
		int rank = i % 2, group = i / 2 % 2;
		AWAIT(first[rank].node, &out[rank][group][i / 4]);
		CHECK(out[rank][group][i / 4] == (group * 100 + i / 4) * 0.5);
	}
	CHECK_QUIET(first[0].node);
	leave(first, 2);
	leave(second, 2);
}

TEST(a_hinted_join_enables_what_is_wanted_and_the_set_allows)
{
	struct member all[2];
	size_t size = 2;
	open_members(all, size);
	EACH(m) {
		struct fid_av_set *set = everyone(m->node, FI_ALLREDUCE_SET | FI_GATHER_SET);
		uint64_t wanted = FI_ALLREDUCE_SET | FI_BARRIER_SET, unknown = 1;
		RETURNS(fi_join_collective_hinted(m->node->ep, FI_ADDR_NOTAVAIL, set, 0, &unknown,
						  &m->mc, m), -FI_EBADFLAGS);
		OK(fi_join_collective_hinted(m->node->ep, FI_ADDR_NOTAVAIL, set, 0, &wanted, &m->mc, m));
		CHECK_EQ(wanted, FI_ALLREDUCE_SET);
		OK(fi_close(&set->fid));
	}
	EACH(m)
		finish_join(m);
	check(all, size, FI_ALLREDUCE, 4, 0, false);
	RETURNS(post(all, FI_BARRIER, 0, 0), -FI_EOPNOTSUPP);
	RETURNS(post(all, FI_GATHER, 0, 0), -FI_EOPNOTSUPP);
	leave(all, size);
}

TEST(the_query_says_what_each_collective_takes)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct fi_collective_attr attr;
#define QUERY(coll, type, operator) \
	fi_query_collective(node->domain, coll, \
			    (attr = (struct fi_collective_attr){.op = operator, .datatype = type}, &attr), 0)
	OK(QUERY(FI_BARRIER, FI_VOID, FI_NOOP));
	OK(QUERY(FI_ALLGATHER, FI_INT8, FI_NOOP));
	OK(QUERY(FI_REDUCE, FI_LONG_DOUBLE, FI_MAX));
	CHECK_EQ(attr.datatype_attr.size, sizeof(long double));
	CHECK(attr.datatype_attr.count >= MIB && attr.max_members >= MIB);
	RETURNS(QUERY(FI_ALLREDUCE, FI_DOUBLE, FI_BXOR), -FI_EOPNOTSUPP);
	RETURNS(QUERY(FI_ALLREDUCE, FI_INT32, FI_DIFF), -FI_EOPNOTSUPP);
	RETURNS(QUERY(FI_BROADCAST, FI_VOID + 1, FI_NOOP), -FI_EOPNOTSUPP);
	RETURNS(QUERY(FI_GATHER + 1, FI_INT8, FI_NOOP), -FI_EOPNOTSUPP);
}

TEST(bad_calls_are_refused)
{
	struct member all[2];
	uint32_t word = 0;
	open_and_join(all, 2);
	struct member *m = all;
	RETURNS(post(m, FI_ALLREDUCE, 1, 0), -FI_EINVAL);
	m->in = m->out = &word;
	RETURNS(post(m, FI_REDUCE, 1, 2), -FI_EINVAL);
	RETURNS(post(m, FI_ALLGATHER, SIZE_MAX / 4, 0), -FI_EMSGSIZE);
	RETURNS(fi_barrier(m->node->ep, m->group + 1, NULL), -FI_EINVAL);
	RETURNS(fi_barrier2(m->node->ep, m->group, FI_PEEK, NULL), -FI_EBADFLAGS);
	RETURNS(fi_close(&m->node->ep->fid), -FI_EBUSY);
	leave(all, 2);
	RETURNS(post(m, FI_BARRIER, 0, 0), -FI_EINVAL);

	struct node *without_eq = OPEN_NODE(.caps = CAPS);
	struct fid_av_set *set = everyone(without_eq, 0);
	RETURNS(fi_join_collective(without_eq->ep, 0, set, 0, &m->mc, NULL), -FI_ENOEQ);
	RETURNS(fi_join_collective(m->node->ep, 0, set, 0, &m->mc, NULL), -FI_EINVAL);
	OK(fi_close(&set->fid));
}

TEST(members_that_disagree_on_the_count_all_get_an_error)
{
	struct member all[4];
	size_t size = 4;
	open_and_join(all, size);
	EACH(m) {
		m->in = m->out = buffer_of(8);
		POST(post(m, FI_ALLREDUCE, m == all ? 2 : 1, 0));
	}
	EACH(m)
		AWAIT_ERROR(m->node, m, FI_EMSGSIZE);
	check_all(all, size, 1, 0, false);
	leave(all, size);
}

enum { SURVIVORS = 5 };

static void join_and_idle(struct peer parent, void *argument)
{
	struct member member = open_member(FI_PROGRESS_AUTO);
	struct name name = name_of(member.node), other;
	(void)argument;
	TELL(parent, name);
	for (int i = 0; i < SURVIVORS; i++) {
		HEAR(parent, other);
		insert_name(member.node, other);
	}
	insert_name(member.node, name);
	start_join(&member, everyone(member.node, 0));
	for (;;)
		pause();
}

TEST(a_dead_member_fails_the_operation_at_every_other)
{
	struct peer victim = start_peer(join_and_idle, NULL);
	struct member all[SURVIVORS];
	size_t size = SURVIVORS;
	struct name name;
	HEAR(victim, name);
	open_members(all, size);
	EACH(m) {
		struct name own = name_of(m->node);
		TELL(victim, own);
		insert_name(m->node, name);
		start_join(m, everyone(m->node, 0));
	}
	EACH(m)
		finish_join(m);
	kill_peer(victim);
	for (enum fi_collective_op coll = FI_BARRIER; coll <= FI_REDUCE_SCATTER; coll++) {
		note("collective %d", coll);
		EACH(m) {
			m->in = m->out = buffer_of(4 * (SURVIVORS + 1));
			POST(post(m, coll, 1, SURVIVORS));
		}
		EACH(m)
			CHECK(AWAIT_END(m->node, m).err != 0);
	}
	leave(all, size);
}

TEST(a_member_that_closes_fails_operations_and_joins)
{
	struct member all[3];
	struct fi_eq_err_entry error = {0};
	size_t size = 2;
	open_and_join(all, 3);
	EACH(m)
		POST(post(m, FI_BARRIER, 0, 0));
	leave(&all[2], 1);
	close_node(all[2].node);
	EACH(m)
		CHECK(AWAIT_END(m->node, m).err != 0);
	leave(all, size);
	EACH(m)
		start_join(m, everyone(m->node, 0));
	EACH(m) {
		RETURNS(RETRY(fi_eq_readerr(m->eq, &error, 0)), sizeof error);
		CHECK(error.err != 0 && error.fid == &m->mc->fid && error.context == m);
		error = (struct fi_eq_err_entry){0};
	}
	leave(all, size);
}

TEST(reading_only_the_event_queue_completes_a_join)
{
	struct member all[3];
	size_t size = 3;
	uint32_t event;
	struct fi_eq_entry entry;
	open_members(all, size);
	EACH(m) {
		m->node->paused = true;
		start_join(m, everyone(m->node, 0));
	}
	for (ssize_t joined = 0; joined < 3; sleep_for(0.001))
		EACH(m)
			joined += fi_eq_read(m->eq, &event, &entry, sizeof entry, 0) > 0;
	leave(all, size);
}

/* A root does not wait for its receivers, so it can use up their room for unexpected messages. */
TEST(a_root_that_runs_far_ahead_is_held_back_and_resumes, ONLY_ON("shm", "its 70,000 rounds test the engine, so the quickest link serves"))
{
	enum { ROUNDS = 70000 };
	struct member all[2];
	size_t size = 2;
	open_and_join(all, size);
	EACH(m) {
		uint32_t *words = m == all ? pattern_of(4 * ROUNDS, 1) : buffer_of(4 * ROUNDS);
		for (m->out = words; m->out < words + ROUNDS; m->out++)
			POST(post(m, FI_BROADCAST, 1, 0));
		m->out = words;
		drive_for(0.2);
	}
	EACH(m)
		for (int i = 0; i < ROUNDS; i++)
			AWAIT(m->node, m);
	CHECK_PATTERN(all[1].out, 4 * ROUNDS, 1);
	leave(all, size);
}

TEST(no_event_names_a_closed_group, .once = true)
{
	struct member only;
	struct fi_eq_entry entry;
	uint32_t event;
	open_members(&only, 1);
	start_join(&only, everyone(only.node, 0));
	RETURNS(RETRY(fi_eq_read(only.eq, &event, &entry, sizeof entry, FI_PEEK)), sizeof entry);
	OK(fi_close(&only.mc->fid));
	RETURNS(fi_eq_read(only.eq, &event, &entry, sizeof entry, 0), -FI_EAGAIN);
}
