/* When an operation completes, and where that is reported. */
#include "test.h"

TEST(a_small_send_completes_without_the_receiver, .quick = true)
{
	OPEN_PAIR(a, b);
	char *sent = pattern_of(64, 1);
	TRANSFER(a, b, 8);
	b->paused = true;
	POST(tagged_send(a, b->addr, sent, 64, 1, FI_INJECT_COMPLETE));
	AWAIT(a, sent);
	memset(sent, 0, 64);
	SEND(a, b->addr, 64, 2);
	b->paused = false;
	RECEIVE(b, 64, 1);
	RECEIVE(b, 64, 2);
}

TEST(after_transmit_completion_the_message_needs_nothing_of_the_sender)
{
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, 1), *received = buffer_of(len);
		POST(tagged_receive(b, FI_ADDR_UNSPEC, received, len, 1, 0));
		POST(tagged_send(a, b->addr, sent, len, 1, FI_TRANSMIT_COMPLETE));
		AWAIT(a, sent);
		a->paused = true;
		memset(sent, 0, len);
		AWAIT(b, received);
		CHECK_PATTERN(received, len, 1);
		a->paused = false;
	}
}

TEST(delivery_completion_waits_until_the_bytes_are_in_place, .quick = true)
{
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, 1), *received = buffer_of(len);
		struct completion done;
		POST(tagged_receive(b, FI_ADDR_UNSPEC, received, len, 1, 0));
		b->paused = true;
		POST(tagged_send(a, b->addr, sent, len, 1, FI_DELIVERY_COMPLETE));
		CHECK_QUIET(a);
		/* The receiver never runs between the sender's completion and the check. */
		WAIT_UNTIL(take_completion(a, sent, &done) || (fi_cq_read(b->rx_cq, NULL, 0), false));
		CHECK_EQ(done.err, 0);
		CHECK_PATTERN(received, len, 1);
		b->paused = false;
		AWAIT(b, received);
	}
}

/* MPICH asks for it on every send, and MPI programs send small messages before receiving. */
TEST(delivery_completion_of_a_small_message_needs_no_receive)
{
	OPEN_PAIR(a, b);
	char *sent = pattern_of(64, 1);
	POST(tagged_send(a, b->addr, sent, 64, 1, FI_DELIVERY_COMPLETE));
	AWAIT(a, sent);
	RECEIVE(b, 64, 1);
}

TEST(match_completion_waits_for_the_receive, .quick = true)
{
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, 1);
		POST(tagged_send(a, b->addr, sent, len, 1, FI_MATCH_COMPLETE));
		AWAIT_ARRIVAL(b, 1);
		CHECK_QUIET(a);
		RECEIVE(b, len, 1);
		AWAIT(a, sent);
	}
}

TEST(calls_without_flags_take_the_endpoints_level)
{
	OPEN_PAIR(a, b, .edit_hints = default_to_delivery);
	char *sent = pattern_of(8, 1);
	TRANSFER(a, b, 8);
	b->paused = true;
	POST(fi_tsend(a->ep, sent, 8, NULL, b->addr, 1, sent));
	CHECK_QUIET(a);
	b->paused = false;
	AWAIT(a, sent);
	RECEIVE(b, 8, 1);
}

TEST(selective_queues_report_only_what_asks, .quick = true)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA, .selective = true);
	struct region region = new_region(b, 2 * MIB, REMOTE_ACCESS);
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, len), *received = buffer_of(len), *read = buffer_of(len);
		POST(fi_trecv(b->ep, received, len, NULL, FI_ADDR_UNSPEC, 1, 0, received));
		POST(fi_tsend(a->ep, sent, len, NULL, b->addr, 1, sent));
		POST(rma_write(a, b->addr, sent, len, region.address, region.key, FI_DELIVERY_COMPLETE));
		WAIT_UNTIL(!memcmp(received, sent, len) && !memcmp(region.bytes, sent, len));
		POST(fi_read(a->ep, read, len, NULL, b->addr, region.address, region.key, read));
		WAIT_UNTIL(!memcmp(read, sent, len));
		TRANSFER(a, b, len);
		CHECK_QUIET(a);
		CHECK_QUIET(b);
	}
}

static void default_to_completion(struct fi_info *hints)
{
	hints->tx_attr->op_flags = hints->rx_attr->op_flags = FI_COMPLETION;
}

TEST(flags_given_to_a_call_replace_the_endpoints)
{
	OPEN_PAIR(a, b, .selective = true, .edit_hints = default_to_completion);
	char *received = buffer_of(8);
	POST(tagged_receive(b, FI_ADDR_UNSPEC, received, 8, 1, 0));
	POST(tagged_send(a, b->addr, pattern_of(8, 1), 8, 1, 0));
	POST(fi_tinject(a->ep, pattern_of(8, 2), 8, b->addr, 2));
	SEND(a, b->addr, 8, 3);
	RECEIVE(b, 8, 2);
	RECEIVE(b, 8, 3);
	CHECK_PATTERN(received, 8, 1);
}

TEST(the_default_flags_can_be_changed)
{
	OPEN_PAIR(a, b, .selective = true);
	uint64_t transmit = FI_TRANSMIT | FI_COMPLETION, receive = FI_RECV | FI_COMPLETION;
	OK(fi_control(&a->ep->fid, FI_SETOPSFLAG, &transmit));
	OK(fi_control(&b->ep->fid, FI_SETOPSFLAG, &receive));
	SEND(a, b->addr, 8, 1);
	RECEIVE(b, 8, 1);
	transmit = FI_TRANSMIT, receive = FI_RECV;
	OK(fi_control(&a->ep->fid, FI_GETOPSFLAG, &transmit));
	OK(fi_control(&a->ep->fid, FI_GETOPSFLAG, &receive));
	CHECK(transmit & FI_COMPLETION);
	CHECK(!(receive & FI_COMPLETION));
}

TEST(separate_queues_get_their_own_entries, .quick = true)
{
	OPEN_PAIR(a, b, .separate_queues = true);
	struct fi_cq_tagged_entry entry;
	a->unread = b->unread = true;
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, 1), *received = buffer_of(len);
		POST(tagged_receive(b, FI_ADDR_UNSPEC, received, len, 1, 0));
		POST(tagged_send(a, b->addr, sent, len, 1, 0));
		RETURNS(RETRY(fi_cq_read(a->tx_cq, &entry, 1)), 1);
		CHECK(entry.op_context == sent);
		RETURNS(RETRY(fi_cq_read(b->rx_cq, &entry, 1)), 1);
		CHECK(entry.op_context == received);
		RETURNS(fi_cq_read(a->rx_cq, &entry, 1), -FI_EAGAIN);
		RETURNS(fi_cq_read(b->tx_cq, &entry, 1), -FI_EAGAIN);
	}
}

TEST(reading_either_queue_moves_both_directions)
{
	OPEN_PAIR(a, b, .separate_queues = true);
	char *sent = pattern_of(MIB, 1), *received = buffer_of(MIB);
	a->paused = b->paused = true;
	OK(tagged_receive(b, FI_ADDR_UNSPEC, received, MIB, 1, 0));
	OK(tagged_send(a, b->addr, sent, MIB, 1, 0));
	WAIT_UNTIL((fi_cq_read(a->rx_cq, NULL, 0), fi_cq_read(b->tx_cq, NULL, 0),
		    !memcmp(sent, received, MIB)));
	a->paused = b->paused = false;
	AWAIT(a, sent);
	AWAIT(b, received);
}

TEST(a_fence_holds_later_operations_until_earlier_ones_complete, .quick = true)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_FENCE);
	char *first = pattern_of(8, 1), *fenced = pattern_of(8, 2), *after = pattern_of(8, 3);
	POST(tagged_send(a, b->addr, first, 8, 1, FI_MATCH_COMPLETE));
	POST(tagged_send(a, b->addr, fenced, 8, 2, FI_FENCE));
	POST(tagged_send(a, b->addr, after, 8, 3, 0));
	AWAIT_ARRIVAL(b, 1);
	CHECK_QUIET(a);
	CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 2, 1, 0, b).err, FI_ENOMSG);
	/* Other peers do not wait. */
	TRANSFER(a, a, 8);
	for (uint64_t tag = 1; tag <= 3; tag++)
		RECEIVE(b, 8, tag);
	CHECK(AWAIT(a, ANY_CONTEXT).context == first);
	AWAIT(a, fenced);
	AWAIT(a, after);
}

TEST(a_fenced_message_follows_a_large_write)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA | FI_FENCE);
	struct region region = new_region(b, 8 * MIB, REMOTE_ACCESS);
	char *written = pattern_of(8 * MIB, 1), *flag = pattern_of(8, 2);
	POST(rma_write(a, b->addr, written, 8 * MIB, region.address, region.key, 0));
	POST(tagged_send(a, b->addr, flag, 8, 2, FI_FENCE));
	RECEIVE(b, 8, 2);
	CHECK_PATTERN(region.bytes, 8 * MIB, 1);
	AWAIT(a, written);
	AWAIT(a, flag);
}

TEST(a_fenced_write_does_not_disturb_a_large_read)
{
	OPEN_PAIR(a, b, .caps = FI_RMA | FI_FENCE);
	struct region region = new_region(b, 8 * MIB, REMOTE_ACCESS);
	char *read = buffer_of(8 * MIB), *written = pattern_of(8, 2);
	fill_pattern(region.bytes, 8 * MIB, 1);
	POST(rma_read(a, b->addr, read, 8 * MIB, region.address, region.key, 0));
	POST(rma_write(a, b->addr, written, 8, region.address + 8 * MIB - 8, region.key,
		       FI_FENCE | FI_DELIVERY_COMPLETE));
	AWAIT(a, read);
	AWAIT(a, written);
	CHECK_PATTERN(read, 8 * MIB, 1);
	CHECK_PATTERN(region.bytes + 8 * MIB - 8, 8, 2);
}
