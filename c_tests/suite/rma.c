/* Remote reads and writes, and the checks that guard them. */
#include "test.h"

#define DATA 0x8899aabbccddeeff

enum { OFFSET = 13, GUARD = 64 };

#define OPEN_RMA_PAIR(a, b) OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA, .edit_hints = default_to_delivery)

static void write_and_read(struct node *a, struct node *b, size_t len, bool vector)
{
	char *written = malloc(len + 1), *read = calloc(len + GUARD, 1);
	struct region region = register_region(b, calloc(OFFSET + len + GUARD, 1),
					       OFFSET + len + GUARD, REMOTE_ACCESS);
	struct iovec from[] = {{written, len / 3}, {NULL, 0}, {written + len / 3, len - len / 3}};
	struct iovec into[] = {{read, len / 2}, {read + len / 2, len - len / 2}};
	uint64_t address = region.address + OFFSET;
	fill_pattern(written, len, len);

	POST(vector ? fi_writev(a->ep, from, NULL, 3, b->addr, address, region.key, written) :
		      fi_write(a->ep, written, len, NULL, b->addr, address, region.key, written));
	CHECK_EQ(AWAIT(a, written).flags, FI_RMA | FI_WRITE);
	CHECK_FILLED(region.bytes, OFFSET, 0);
	CHECK_PATTERN(region.bytes + OFFSET, len, len);
	CHECK_FILLED(region.bytes + OFFSET + len, GUARD, 0);

	POST(vector ? fi_readv(a->ep, into, NULL, 2, b->addr, address, region.key, read) :
		      fi_read(a->ep, read, len, NULL, b->addr, address, region.key, read));
	CHECK_EQ(AWAIT(a, read).flags, FI_RMA | FI_READ);
	CHECK_PATTERN(read, len, len);
	CHECK_FILLED(read + len, GUARD, 0);
	OK(fi_close(&region.mr->fid));
	free(region.bytes);
	free(written);
	free(read);
}

TEST(at_every_size)
{
	OPEN_RMA_PAIR(a, b);
	FOR_EACH_SIZE(len) {
		write_and_read(a, b, len, false);
		write_and_read(b, a, len, true);
	}
}

TEST(to_a_peer_and_to_itself, .quick = true)
{
	OPEN_RMA_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		write_and_read(a, b, len, true);
		write_and_read(a, a, len, false);
	}
}

TEST(remote_segments_may_lie_in_different_regions)
{
	OPEN_RMA_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		struct region first = new_region(b, len, REMOTE_ACCESS), second = new_region(b, len, REMOTE_ACCESS);
		char *written = pattern_of(len, 1), *read = buffer_of(len);
		struct fi_rma_iov remote[] = {{second.address + 1, len / 2, second.key},
					      {first.address + len / 2, len / 4, first.key},
					      {first.address, len / 4, first.key}};
		struct iovec from[] = {{written, 3}, {written + 3, len - 3}}, into = {read, len};
		struct fi_msg_rma write = {from, NULL, 2, b->addr, remote, 3, written, 0};
		struct fi_msg_rma read_back = {&into, NULL, 1, b->addr, remote, 3, read, 0};
		POST(fi_writemsg(a->ep, &write, FI_DELIVERY_COMPLETE));
		AWAIT(a, written);
		CHECK_PATTERN(second.bytes + 1, len / 2, 1);
		CHECK(!memcmp(first.bytes + len / 2, written + len / 2, len / 4));
		CHECK(!memcmp(first.bytes, written + len / 4 * 3, len / 4));
		CHECK_FILLED(first.bytes + len / 4, len / 4, 0);
		POST(fi_readmsg(a->ep, &read_back, 0));
		AWAIT(a, read);
		CHECK_PATTERN(read, len, 1);
	}
}

static void check_announced(struct node *target, struct region region, size_t len, uint64_t seed)
{
	struct completion seen = AWAIT(target, NULL);
	CHECK_EQ(seen.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
	CHECK_EQ(seen.data, DATA);
	CHECK_EQ(seen.len, len);
	CHECK_PATTERN(region.bytes, len, seed);
}

TEST(remote_data_announces_a_finished_write, .quick = true)
{
	OPEN_RMA_PAIR(a, b);
	struct region region = new_region(b, 2 * MIB, FI_REMOTE_WRITE);
	/* The announcement must not use up a receive. */
	POST(fi_trecv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, ~0ull, b));
	FOR_SOME_SIZES(len) {
		char *written = pattern_of(len, len);
		POST(fi_writedata(a->ep, written, len, NULL, DATA, b->addr, region.address, region.key, a));
		check_announced(b, region, len, len);
		AWAIT(a, a);
	}
	POST(fi_writedata(a->ep, NULL, 0, NULL, DATA, b->addr, region.address, region.key, a));
	check_announced(b, region, 0, 0);
	AWAIT(a, a);
}

TEST(injected_writes_free_their_buffer_and_add_no_entry)
{
	OPEN_RMA_PAIR(a, b);
	size_t most = a->info->tx_attr->inject_size;
	struct region region = new_region(b, 2 * most, FI_REMOTE_WRITE);
	char *written = buffer_of(most);
	FOR_EACH_SIZE(len) {
		if (len > most)
			break;
		fill_pattern(written, len, 2 * len);
		POST(fi_inject_write(a->ep, written, len, b->addr, region.address + most, region.key));
		fill_pattern(written, len, len);
		POST(fi_inject_writedata(a->ep, written, len, DATA, b->addr, region.address, region.key));
		memset(written, 0, len);
		check_announced(b, region, len, len);
		CHECK_PATTERN(region.bytes + most, len, 2 * len);
	}
}

/* The access fails with text that says why, moves no byte, and harms nothing after it. */
static void check_refused(struct node *a, struct node *b, bool write, size_t len, uint64_t address,
			  uint64_t key, int err)
{
	char *local = malloc(len);
	memset(local, 0xaa, len);
	POST((write ? rma_write : rma_read)(a, b->addr, local, len, address, key,
					    write ? FI_DELIVERY_COMPLETE : 0));
	struct completion done = AWAIT_ERROR(a, local, err);
	CHECK_EQ(done.flags, FI_RMA | (write ? FI_WRITE : FI_READ));
	CHECK(*done.text);
	CHECK_FILLED(local, len, 0xaa);
	TRANSFER(a, b, 8);
	free(local);
}

TEST(a_wrong_or_closed_key_is_refused, .quick = true)
{
	OPEN_RMA_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		struct region region = register_region(b, buffer_of(len), len, REMOTE_ACCESS);
		check_refused(a, b, true, len, region.address, region.key + 1, FI_ENOKEY);
		check_refused(a, b, false, len, region.address, region.key ^ 1ull << 40, FI_ENOKEY);
		CHECK_FILLED(region.bytes, len, 0);
		POST(fi_write(a->ep, pattern_of(len, 1), len, NULL, b->addr, region.address, region.key, a));
		AWAIT(a, a);
		OK(fi_close(&region.mr->fid));
		check_refused(a, b, true, len, region.address, region.key, FI_ENOKEY);
		check_refused(a, b, false, len, region.address, region.key, FI_ENOKEY);
		CHECK_PATTERN(region.bytes, len, 1);
	}
}

TEST(access_outside_the_region_is_refused)
{
	OPEN_RMA_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		char *memory = buffer_of(3 * len);
		struct region region = register_region(b, memory + len, len, REMOTE_ACCESS);
		for (int write = 0; write < 2; write++) {
			check_refused(a, b, write, len, region.address + 1, region.key, FI_EACCES);
			check_refused(a, b, write, len, region.address - 1, region.key, FI_EACCES);
			check_refused(a, b, write, len + 1, region.address, region.key, FI_EACCES);
			check_refused(a, b, write, 1, region.address + len, region.key, FI_EACCES);
			check_refused(a, b, write, len, UINT64_MAX - len / 2, region.key, FI_EACCES);
		}
		CHECK_FILLED(memory, 3 * len, 0);
		OK(fi_close(&region.mr->fid));
	}
}

TEST(access_without_the_right_is_refused)
{
	OPEN_RMA_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		struct region readable = new_region(b, len, FI_REMOTE_READ);
		struct region writable = new_region(b, len, FI_REMOTE_WRITE);
		struct region local = new_region(b, len, FI_SEND | FI_RECV | FI_READ | FI_WRITE);
		check_refused(a, b, true, len, readable.address, readable.key, FI_EACCES);
		check_refused(a, b, false, len, writable.address, writable.key, FI_EACCES);
		check_refused(a, b, true, len, local.address, local.key, FI_ENOKEY);
		check_refused(a, b, false, len, local.address, local.key, FI_ENOKEY);
		CHECK_FILLED(readable.bytes, len, 0);
		CHECK_FILLED(local.bytes, len, 0);
	}
}

TEST(one_bad_segment_refuses_the_whole_write)
{
	OPEN_RMA_PAIR(a, b);
	struct region region = new_region(b, 16, REMOTE_ACCESS);
	struct iovec from = {pattern_of(16, 1), 16};
	struct fi_rma_iov remote[] = {{region.address, 8, region.key}, {region.address + 9, 8, region.key}};
	struct fi_msg_rma write = {&from, NULL, 1, b->addr, remote, 2, a, DATA};
	POST(fi_writemsg(a->ep, &write, FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA));
	AWAIT_ERROR(a, a, FI_EACCES);
	CHECK_FILLED(region.bytes, 16, 0);
	CHECK_QUIET(b);
}

TEST(a_key_of_another_domain_is_refused)
{
	OPEN_RMA_PAIR(a, b);
	struct region own = new_region(a, 8, REMOTE_ACCESS);
	check_refused(a, b, true, 8, own.address, own.key, FI_ENOKEY);
	CHECK_FILLED(own.bytes, 8, 0);
}

/* Once fi_close has succeeded, the memory is the program's again. */
TEST(closing_a_region_stops_a_write_in_progress)
{
	OPEN_RMA_PAIR(a, b);
	size_t len = 32 * MIB;
	char *written = pattern_of(len, 1), *memory = buffer_of(len);
	TRANSFER(a, b, 8);
	for (int rounds = 0; rounds < 5; rounds++) {
		struct region region = register_region(b, memory, len, REMOTE_ACCESS);
		POST(fi_write(a->ep, written, len, NULL, b->addr, region.address, region.key, a));
		for (int i = 0; i < rounds; i++)
			drive();
		int closed;
		WAIT_UNTIL((closed = fi_close(&region.mr->fid)) != -FI_EBUSY);
		OK(closed);
		bool arrived = !memcmp(memory, written, len);
		memset(memory, 0, len);
		CHECK(AWAIT_END(a, a).err || arrived);
		TRANSFER(a, b, 8);
		CHECK_FILLED(memory, len, 0);
	}
}

static void ask_for_order(struct fi_info *hints)
{
	hints->tx_attr->msg_order |= FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW | FI_ORDER_RMA_WAR | FI_ORDER_SAW;
	hints->rx_attr->msg_order = hints->tx_attr->msg_order;
}

TEST(reads_writes_and_sends_keep_their_order)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA, .edit_hints = ask_for_order);
	struct fi_ep_attr *limits = a->info->ep_attr;
	FOR_SOME_SIZES(len) {
		struct region region = new_region(b, len, REMOTE_ACCESS);
		char *read = buffer_of(len), *last = pattern_of(8, 3);
		size_t read_len = len < limits->max_order_war_size ? len : limits->max_order_war_size;
		uint64_t tail = region.address + len - 8;
		CHECK(len <= limits->max_order_waw_size && len <= limits->max_order_raw_size);

		POST(fi_write(a->ep, pattern_of(len, 1), len, NULL, b->addr, region.address, region.key, a));
		POST(fi_read(a->ep, read, read_len, NULL, b->addr, region.address, region.key, a));
		POST(fi_write(a->ep, pattern_of(len, 2), len, NULL, b->addr, region.address, region.key, a));
		POST(fi_write(a->ep, last, 8, NULL, b->addr, tail, region.key, a));
		POST(tagged_send(a, b->addr, last, 8, 3, 0));
		RECEIVE(b, 8, 3);
		CHECK_PATTERN(region.bytes, len - 8, 2);
		CHECK_PATTERN(region.bytes + len - 8, 8, 3);
		for (int i = 0; i < 5; i++)
			AWAIT(a, ANY_CONTEXT);
		CHECK_PATTERN(read, read_len, 1);
	}
}

static void serve_while_asleep(struct peer parent, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE(.caps = FI_RMA, .progress = FI_PROGRESS_AUTO);
	struct region region = new_region(node, 2 * MIB, REMOTE_ACCESS);
	node->paused = true;
	meet(parent, node);
	TELL(parent, region);
	barrier(parent);
	CHECK_PATTERN(region.bytes, 2 * MIB, 2 * MIB);
}

TEST(automatic_progress_serves_a_target_that_makes_no_call, .quick = true)
{
	struct peer peer = start_peer(serve_while_asleep, NULL);
	struct node *node = OPEN_NODE(.caps = FI_RMA, .edit_hints = default_to_delivery);
	fi_addr_t target = meet(peer, node);
	struct region region;
	HEAR(peer, region);
	FOR_SOME_SIZES(len) {
		char *read = buffer_of(len);
		POST(fi_write(node->ep, pattern_of(len, len), len, NULL, target, region.address,
			      region.key, node));
		AWAIT(node, node);
		POST(rma_read(node, target, read, len, region.address, region.key, 0));
		AWAIT(node, read);
		CHECK_PATTERN(read, len, len);
	}
	barrier(peer);
	join_peer(peer);
}

TEST(many_reads_and_writes_cross_at_once)
{
	enum { COUNT = 200, LEN = 100000 };
	struct node *nodes[2];
	struct region regions[2];
	char *read[2], *written = pattern_of(COUNT * LEN, 1);
	open_group(nodes, 2, &(struct node_spec){.caps = FI_RMA, .edit_hints = default_to_delivery});
	for (int side = 0; side < 2; side++) {
		regions[side] = new_region(nodes[!side], 2 * COUNT * LEN, REMOTE_ACCESS);
		fill_pattern(regions[side].bytes, COUNT * LEN, 2);
		read[side] = buffer_of(COUNT * LEN);
	}
	for (size_t i = 0; i < 2 * COUNT; i++) {
		size_t side = i % 2, offset = i / 2 * LEN;
		uint64_t address = regions[side].address + offset, key = regions[side].key;
		POST(fi_read(nodes[side]->ep, read[side] + offset, LEN, NULL, !side, address, key, NULL));
		POST(fi_write(nodes[side]->ep, written + offset, LEN, NULL, !side, address + COUNT * LEN,
			      key, NULL));
	}
	for (int side = 0; side < 2; side++) {
		for (int i = 0; i < 2 * COUNT; i++)
			AWAIT(nodes[side], NULL);
		CHECK_PATTERN(read[side], COUNT * LEN, 2);
		CHECK_PATTERN(regions[side].bytes + COUNT * LEN, COUNT * LEN, 1);
	}
}
