/* Counters bound to an endpoint count each operation once, and nothing internal. */
#include "test.h"

enum { SENT, RECEIVED, READ, WRITTEN, REMOTELY_READ, REMOTELY_WRITTEN, KINDS };

static struct fid_cntr *counters[2][KINDS];

static void bind_counters(struct node *node)
{
	static const uint64_t flags[KINDS] = {FI_SEND,	FI_RECV,	FI_READ,
					      FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE};
	static size_t side;
	for (int kind = 0; kind < KINDS; kind++)
		counters[side][kind] = bind_counter(node, flags[kind]);
	side++;
}

#define OPEN_COUNTED_PAIR(a, b) \
	OPEN_PAIR(a, b, .caps = FI_MSG | FI_TAGGED | FI_RMA | FI_RMA_EVENT, .selective = true, \
		  .before_enable = bind_counters)

static void await_counts(const uint64_t expected[2][KINDS])
{
	for (int pass = 0; pass < 2; pass++) {
		for (int i = 0; i < 2 * KINDS; i++) {
			note("side %d, counter %d", i / KINDS, i % KINDS);
			struct fid_cntr *counter = counters[i / KINDS][i % KINDS];
			WAIT_UNTIL(fi_cntr_read(counter) >= expected[i / KINDS][i % KINDS]);
			CHECK_EQ(fi_cntr_read(counter), expected[i / KINDS][i % KINDS]);
		}
		drive_for(0.01);
	}
}

TEST(messages, .quick = true)
{
	OPEN_COUNTED_PAIR(a, b);
	uint64_t count = 0;
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, 1), *received = buffer_of(len);
		POST(fi_recv(b->ep, received, len, NULL, FI_ADDR_UNSPEC, NULL));
		POST(fi_send(a->ep, sent, len, NULL, b->addr, NULL));
		WAIT_UNTIL(fi_cntr_read(counters[1][RECEIVED]) > count);
		CHECK_PATTERN(received, len, 1);
		POST(fi_tinject(a->ep, sent, 8, b->addr, 1));
		POST(fi_trecv(b->ep, received, len, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		TRANSFER(a, b, len);
		count += 3;
		await_counts((const uint64_t[2][KINDS]){{[SENT] = count}, {[RECEIVED] = count}});
	}
}

TEST(reads_and_writes, .quick = true)
{
	OPEN_COUNTED_PAIR(a, b);
	struct region region = new_region(b, 2 * MIB, FI_REMOTE_READ | FI_REMOTE_WRITE);
	uint64_t count = 0;
	FOR_SOME_SIZES(len) {
		char *written = pattern_of(len, len), *read = buffer_of(len);
		POST(fi_inject_write(a->ep, written, 8, b->addr, region.address, region.key));
		POST(rma_write(a, b->addr, written, len, region.address, region.key,
			       FI_DELIVERY_COMPLETE));
		WAIT_UNTIL(fi_cntr_read(counters[0][WRITTEN]) >= 2 * count + 2);
		CHECK_PATTERN(region.bytes, len, len);
		POST(rma_read(a, b->addr, read, len, region.address, region.key, 0));
		WAIT_UNTIL(fi_cntr_read(counters[0][READ]) > count);
		CHECK_PATTERN(read, len, len);
		count++;
		await_counts((const uint64_t[2][KINDS]){
			{[READ] = count, [WRITTEN] = 2 * count},
			{[REMOTELY_READ] = count, [REMOTELY_WRITTEN] = 2 * count}});
	}
}

TEST(failures_count_as_errors_only)
{
	OPEN_COUNTED_PAIR(a, b);
	char *buffer = pattern_of(16, 1);
	POST(rma_write(a, b->addr, buffer, 8, 0, 404, FI_DELIVERY_COMPLETE));
	CHECK(AWAIT_END(a, buffer).err);
	POST(rma_read(a, b->addr, buffer, 8, 0, 404, 0));
	CHECK(AWAIT_END(a, buffer).err);
	POST(fi_inject(a->ep, buffer, 16, b->addr));
	POST(fi_recv(b->ep, buffer, 8, NULL, FI_ADDR_UNSPEC, buffer));
	AWAIT_ERROR(b, buffer, FI_ETRUNC);
	await_counts((const uint64_t[2][KINDS]){{[SENT] = 1}, {0}});
	CHECK_EQ(fi_cntr_readerr(counters[0][WRITTEN]), 1);
	CHECK_EQ(fi_cntr_readerr(counters[0][READ]), 1);
	CHECK_EQ(fi_cntr_readerr(counters[0][SENT]), 0);
	CHECK_EQ(fi_cntr_readerr(counters[1][RECEIVED]), 1);
}

TEST(a_counter_alone_makes_progress)
{
	OPEN_COUNTED_PAIR(a, b);
	char *received = buffer_of(MIB);
	a->paused = b->paused = true;
	OK(fi_recv(b->ep, received, MIB, NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_send(a->ep, pattern_of(MIB, 1), MIB, NULL, b->addr, NULL));
	WAIT_UNTIL(fi_cntr_read(counters[0][SENT]) + fi_cntr_read(counters[1][RECEIVED]) == 2);
	CHECK_PATTERN(received, MIB, 1);
}
