/* Reads and writes end while a local target computes, with the checks and the order that it would keep. */
#include "support.h"

#include <pthread.h>

#define CAPS .caps = FI_TAGGED | FI_RMA | FI_ATOMIC

static void write_and_read(struct node *node, fi_addr_t to, struct region region, size_t len)
{
	write_then_read(node, to, region, len, len);
}

/* Drives for long enough that the operation would have ended if its initiator could end it. */
static void check_waits(struct node *node)
{
	drive_for(0.03);
	CHECK_QUIET(node);
}

TEST(every_size_ends_once_with_no_call_by_the_target, TESTS_SHM, .quick = true)
{
	OPEN_PAIR(a, b, CAPS);
	struct region region = new_region(b, 9 * MIB, REMOTE_ACCESS);
	TRANSFER(a, b, 8);
	for (size_t len = 1; len <= 9 * MIB; len = len * 5 + 3) {
		note("%zu bytes", len);
		b->paused = true;
		write_and_read(a, b->addr, region, len);
		CHECK_PATTERN(region.bytes, len, len);
		memset(region.bytes, 0, len);
		b->paused = false;
		TRANSFER(a, b, 100 * KIB);
		CHECK_FILLED(region.bytes, len, 0);
	}
}

TEST(thousands_of_injected_writes_land_in_order, TESTS_SHM)
{
	OPEN_PAIR(a, b, CAPS);
	struct region region = new_region(b, 8, REMOTE_ACCESS);
	uint64_t last;
	TRANSFER(a, b, 8);
	b->paused = true;
	for (uint64_t value = 1; value <= 5000; value++)
		POST(fi_inject_write(a->ep, &value, 8, b->addr, region.address, region.key));
	POST(rma_read(a, b->addr, &last, 8, region.address, region.key, 0));
	AWAIT(a, &last);
	CHECK_EQ(last, 5000);
}

TEST(an_initiator_that_sleeps_ends_them_too, TESTS_SHM)
{
	OPEN_PAIR(a, b, CAPS, .wait = FI_WAIT_FD);
	struct region region = new_region(b, 8, REMOTE_ACCESS);
	struct fi_cq_tagged_entry entry;
	TRANSFER(a, b, 8);
	OK(rma_write(a, b->addr, pattern_of(8, 1), 8, region.address, region.key, 0));
	RETURNS(fi_cq_sread(a->tx_cq, &entry, 1, NULL, 1000 * scaled(PROMPTLY)), 1);
	CHECK_PATTERN(region.bytes, 8, 1);
}

static void *sleep_for_an_entry(void *queue)
{
	struct fi_cq_tagged_entry entry;
	RETURNS(fi_cq_sread(queue, &entry, 1, NULL, -1), 1);
	return NULL;
}

TEST(a_thread_that_was_asleep_before_they_were_posted_ends_them, TESTS_SHM)
{
	OPEN_PAIR(a, b, CAPS, .wait = FI_WAIT_FD, .threading = FI_THREAD_SAFE);
	struct region region = new_region(b, MIB, REMOTE_ACCESS);
	TRANSFER(a, b, 8);
	for (size_t len = 8; len <= MIB; len *= 128) {
		pthread_t sleeper;
		OK(pthread_create(&sleeper, NULL, sleep_for_an_entry, a->tx_cq));
		sleep_for(0.1);
		OK(rma_write(a, b->addr, pattern_of(len, len), len, region.address, region.key, 0));
		OK(pthread_join(sleeper, NULL));
		CHECK_PATTERN(region.bytes, len, len);
		TRANSFER(a, b, 8);
	}
}

TEST(a_read_that_the_target_leaves_half_done_ends_and_gets_nothing_later, TESTS_SHM)
{
	OPEN_PAIR(a, b, CAPS);
	struct region region = new_region(b, 8 * MIB, REMOTE_ACCESS);
	char *read = buffer_of(8 * MIB);
	fill_pattern(region.bytes, 8 * MIB, 1);
	TRANSFER(a, b, 8);
	OK(rma_read(a, b->addr, read, 8 * MIB, region.address, region.key, 0));
	RETURNS(fi_cq_read(b->rx_cq, NULL, 0), -FI_EAGAIN);
	b->paused = true;
	AWAIT(a, read);
	CHECK_PATTERN(read, 8 * MIB, 1);
	memset(read, 0, 8 * MIB);
	/* The first rendezvous has the read's id, and the same ticket. */
	char *sent = pattern_of(MIB, 2), *received = buffer_of(MIB);
	POST(tagged_receive(b, FI_ADDR_UNSPEC, received, MIB, 2, 0));
	POST(tagged_send(a, b->addr, sent, MIB, 2, 0));
	b->paused = false;
	AWAIT(b, received);
	AWAIT(a, sent);
	write_and_read(a, b->addr, region, MIB);
	CHECK_FILLED(read, 8 * MIB, 0);
}

TEST(a_write_that_the_target_leaves_half_done_ends, TESTS_SHM)
{
	OPEN_PAIR(a, b, CAPS);
	struct region region = new_region(b, 200 * KIB, REMOTE_ACCESS);
	char *written = pattern_of(200 * KIB, 1);
	TRANSFER(a, b, 8);
	drive();
	OK(rma_write(a, b->addr, written, 200 * KIB, region.address, region.key, 0));
	/* After a pause, a poll takes only the first frame. */
	RETURNS(fi_cq_read(b->rx_cq, NULL, 0), -FI_EAGAIN);
	b->paused = true;
	AWAIT(a, written);
	CHECK_PATTERN(region.bytes, 200 * KIB, 1);
	memset(region.bytes, 0, 200 * KIB);
	b->paused = false;
	TRANSFER(a, b, 100 * KIB);
	CHECK_FILLED(region.bytes, 200 * KIB, 0);
}

TEST(what_the_target_would_refuse_touches_nothing, TESTS_SHM)
{
	OPEN_PAIR(a, b, CAPS);
	char *bytes = buffer_of(64), *written = pattern_of(16, 1);
	struct region open = register_region(b, bytes, 16, REMOTE_ACCESS);
	struct region read_only = register_region(b, bytes + 16, 16, FI_REMOTE_READ);
	struct region closed = register_region(b, bytes + 32, 16, REMOTE_ACCESS);
	struct region other = new_region(b, 16, REMOTE_ACCESS);
	const struct { uint64_t address, key; int err; } refused[] = {
		{closed.address, closed.key, FI_ENOKEY},
		{open.address + 1, open.key, FI_EACCES},
		{read_only.address, read_only.key, FI_EACCES},
	};
	TRANSFER(a, b, 8);
	b->paused = true;
	write_and_read(a, b->addr, closed, 16);
	OK(fi_close(&closed.mr->fid));
	memset(bytes, 0, 64);
	for (size_t i = 0; i < COUNT_OF(refused); i++) {
		b->paused = true;
		write_and_read(a, b->addr, other, 16);
		POST(rma_write(a, b->addr, written, 16, refused[i].address, refused[i].key, 0));
		drive_for(0.03);
		b->paused = false;
		AWAIT_ERROR(a, written, refused[i].err);
		CHECK_FILLED(bytes, 64, 0);
	}
	OK(fi_close(&open.mr->fid));
	OK(fi_close(&read_only.mr->fid));
}

TEST(no_write_overtakes_an_atomic_or_a_message, TESTS_SHM)
{
	OPEN_PAIR(a, b, CAPS);
	struct region region = new_region(b, 8, REMOTE_ACCESS);
	uint64_t one = 1, written = 7, *target = (uint64_t *)region.bytes;
	TRANSFER(a, b, 8);
	for (int is_message = 0; is_message < 2; is_message++) {
		b->paused = true;
		write_and_read(a, b->addr, region, 8);
		*target = 0;
		if (is_message)
			POST(fi_tinject(a->ep, &one, 8, b->addr, 1));
		else
			POST(fi_inject_atomic(a->ep, &one, 1, b->addr, region.address, region.key, FI_UINT64, FI_SUM));
		POST(rma_write(a, b->addr, &written, 8, region.address, region.key, 0));
		check_waits(a);
		CHECK_EQ(*target, 0);
		b->paused = false;
		AWAIT(a, &written);
		CHECK_EQ(*target, 7);
	}
}

static void promise_no_order(struct node *node)
{
	node->info->tx_attr->msg_order = 0;
	OK(fi_close(&node->ep->fid));
	OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
	OK(fi_ep_bind(node->ep, &node->av->fid, 0));
	OK(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
}

TEST(with_no_order_only_a_fence_keeps_a_write_behind_a_send, TESTS_SHM)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA | FI_FENCE, .before_enable = promise_no_order);
	struct region region = new_region(b, 8, REMOTE_ACCESS);
	char *sent = pattern_of(MIB, 1), *fenced = buffer_of(8);
	TRANSFER(a, b, 8);
	b->paused = true;
	POST(tagged_send(a, b->addr, sent, MIB, 1, 0));
	write_and_read(a, b->addr, region, 8);
	POST(rma_write(a, b->addr, fenced, 8, region.address, region.key, FI_FENCE));
	check_waits(a);
	CHECK_PATTERN(region.bytes, 8, 8);
	b->paused = false;
	RECEIVE(b, MIB, 1);
	AWAIT(a, sent);
	AWAIT(a, fenced);
}

static struct fid_cntr *remote_writes;

static void count_remote_writes(struct node *node)
{
	remote_writes = bind_counter(node, FI_REMOTE_WRITE);
}

TEST(a_target_that_counts_writes_misses_none, TESTS_SHM)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA | FI_RMA_EVENT, .before_enable = count_remote_writes);
	struct region region = new_region(b, 8, REMOTE_ACCESS);
	TRANSFER(a, b, 8);
	b->paused = true;
	POST(rma_write(a, b->addr, a, 8, region.address, region.key, 0));
	check_waits(a);
	b->paused = false;
	AWAIT(a, a);
	CHECK_EQ(fi_cntr_read(remote_writes), 1);
}

static void write_until_refused(struct peer parent, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE(CAPS);
	fi_addr_t target = meet(parent, node);
	char *written = memset(buffer_of(MIB), 1, MIB);
	struct region region;
	SEND(node, target, 8, 1);
	for (;;) {
		HEAR(parent, region);
		for (size_t len = 8, err = 0; !err; len = len < MIB / 2 ? len * 16 : 8) {
			POST(rma_write(node, target, written, len, region.address, region.key, 0));
			err = AWAIT_END(node, written).err;
		}
	}
}

TEST(a_closed_region_takes_no_more_from_an_initiator_in_full_flow, TESTS_SHM)
{
	struct peer peer = start_peer(write_until_refused, NULL);
	struct node *node = OPEN_NODE(CAPS);
	volatile char *bytes = buffer_of(MIB);
	uint64_t seed = 1;
	meet(peer, node);
	RECEIVE(node, 8, 1);
	for (int round = 0; round < 40; round++) {
		struct region region = register_region(node, (char *)bytes, MIB, REMOTE_ACCESS);
		TELL(peer, region);
		WAIT_UNTIL(bytes[0]);
		sleep_for(0.001 + random_below(&seed, 1000) * 1e-6);
		OK(fi_close(&region.mr->fid));
		memset((char *)bytes, 0, MIB);
		sleep_for(0.001);
		CHECK_FILLED((char *)bytes, MIB, 0);
	}
	kill_peer(peer);
}

/* The flag must never be ahead of the data, whichever side moves either. */
static void write_data_and_flags(struct peer parent, void *argument)
{
	(void)argument;
	enum { LEN = 96 * KIB };
	struct node *node = OPEN_NODE(CAPS);
	fi_addr_t target = meet(parent, node);
	char *data = buffer_of(LEN);
	struct region region;
	SEND(node, target, 8, 1);
	HEAR(parent, region);
	for (unsigned char round = 1;; round++) {
		memset(data, round, LEN);
		POST(rma_write(node, target, data, LEN, region.address + 1, region.key, 0));
		POST(rma_write(node, target, &round, 1, region.address, region.key, 0));
		AWAIT(node, data);
		AWAIT(node, &round);
	}
}

TEST(writes_keep_their_order_while_the_target_comes_and_goes, TESTS_SHM)
{
	struct peer peer = start_peer(write_data_and_flags, NULL);
	struct node *node = OPEN_NODE(CAPS);
	struct region region = new_region(node, 1 + 96 * KIB, REMOTE_ACCESS);
	volatile unsigned char *bytes = (unsigned char *)region.bytes;
	uint64_t seed = 1;
	meet(peer, node);
	RECEIVE(node, 8, 1);
	TELL(peer, region);
	WAIT_UNTIL(bytes[0]);
	for (double end = now() + 0.3; now() < end;) {
		for (double back = now() + random_below(&seed, 80) * 1e-6; now() < back;)
			;
		fi_cq_read(node->rx_cq, NULL, 0);
		double before = now();
		unsigned char flag = __atomic_load_n(bytes, __ATOMIC_ACQUIRE), data = bytes[96 * KIB];
		/* Data may be ahead by the few rounds that fit between the two reads, and never behind. */
		CHECK(data != (unsigned char)(flag - 1) || now() - before > 500e-6);
	}
	kill_peer(peer);
}

TEST(a_killed_initiator_does_not_hold_up_a_close, TESTS_SHM)
{
	struct peer peer = start_peer(write_until_refused, NULL);
	struct node *node = OPEN_NODE(CAPS);
	struct region region = register_region(node, buffer_of(MIB), MIB, REMOTE_ACCESS);
	meet(peer, node);
	RECEIVE(node, 8, 1);
	TELL(peer, region);
	WAIT_UNTIL(*(volatile char *)region.bytes);
	node->paused = true;
	sleep_for(0.02);
	kill_peer(peer);
	double start = now();
	OK(fi_close(&region.mr->fid));
	CHECK(now() - start < scaled(PROMPTLY));
}
