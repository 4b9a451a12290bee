/* A cancelled operation ends exactly once, one way or the other. */
#include "test.h"

TEST(an_unmatched_receive_ends_cancelled, .quick = true)
{
	OPEN_PAIR(a, b, .caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV, .selective = true);
	char *plain = buffer_of(8), *tagged = buffer_of(8), *wild = buffer_of(8);
	POST(fi_recv(b->ep, plain, 8, NULL, FI_ADDR_UNSPEC, plain));
	POST(fi_trecv(b->ep, tagged, 8, NULL, a->addr, 1, 0, tagged));
	POST(fi_trecv(b->ep, wild, 8, NULL, FI_ADDR_UNSPEC, 0, ~0ull, wild));
	OK(fi_cancel(&b->ep->fid, tagged));
	CHECK_EQ(AWAIT_ERROR(b, tagged, FI_ECANCELED).flags, FI_TAGGED | FI_RECV);
	OK(fi_cancel(&b->ep->fid, wild));
	AWAIT_ERROR(b, wild, FI_ECANCELED);
	OK(fi_cancel(&b->ep->fid, plain));
	CHECK_EQ(AWAIT_ERROR(b, plain, FI_ECANCELED).flags, FI_MSG | FI_RECV);

	POST(fi_inject(a->ep, pattern_of(8, 1), 8, b->addr));
	POST(fi_tinject(a->ep, pattern_of(8, 1), 8, b->addr, 1));
	AWAIT_ARRIVAL(b, 1);
	CHECK_FILLED(plain, 8, 0);
	CHECK_FILLED(tagged, 8, 0);
	CHECK_FILLED(wild, 8, 0);
}

TEST(the_receives_around_a_cancelled_one_keep_their_order)
{
	char buffers[5][8];
	OPEN_PAIR(a, b);
	for (int i = 0; i < 5; i++)
		POST(tagged_receive(b, FI_ADDR_UNSPEC, buffers[i], 8, 1, 0));
	for (int i = 0; i < 5; i += 2) {
		OK(fi_cancel(&b->ep->fid, buffers[i]));
		AWAIT_ERROR(b, buffers[i], FI_ECANCELED);
	}
	for (int i = 1; i < 5; i += 2) {
		POST(fi_tinject(a->ep, pattern_of(8, i), 8, b->addr, 1));
		AWAIT(b, buffers[i]);
		CHECK_PATTERN(buffers[i], 8, i);
	}
}

TEST(one_call_cancels_one_of_the_operations_that_share_a_context)
{
	char buffer[8];
	struct node *node = OPEN_NODE();
	POST(tagged_receive(node, FI_ADDR_UNSPEC, buffer, 8, 1, 0));
	POST(tagged_receive(node, FI_ADDR_UNSPEC, buffer, 8, 2, 0));
	for (int i = 0; i < 2; i++) {
		OK(fi_cancel(&node->ep->fid, buffer));
		AWAIT_ERROR(node, buffer, FI_ECANCELED);
		CHECK_QUIET(node);
	}
}

TEST(cancelling_what_has_finished_adds_no_entry)
{
	char buffer[8];
	OPEN_PAIR(a, b);
	POST(tagged_receive(b, FI_ADDR_UNSPEC, buffer, 8, 1, 0));
	SEND(a, b->addr, 8, 1);
	AWAIT(b, buffer);
	ssize_t result = fi_cancel(&b->ep->fid, buffer);
	CHECK(result == 0 || result == -FI_ENOENT);
	CHECK_QUIET(b);
}

TEST(a_send_that_has_not_left_is_cancelled_and_never_arrives)
{
	enum { COUNT = 5000, LEN = 4096 };
	char *sent = pattern_of(COUNT + LEN, 1), *received = buffer_of(LEN);
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	/* More than the link holds, to a receiver that is not reading. */
	b->paused = true;
	for (int i = 0; i < COUNT; i++)
		OK(tagged_send(a, b->addr, sent + i, LEN, i, i == COUNT - 2 ? FI_FENCE : 0));
	OK(fi_cancel(&a->ep->fid, sent + COUNT - 1));
	CHECK_EQ(AWAIT_ERROR(a, sent + COUNT - 1, FI_ECANCELED).flags, FI_TAGGED | FI_SEND);

	b->paused = false;
	for (int i = 0; i < COUNT - 1; i++) {
		POST(tagged_receive(b, FI_ADDR_UNSPEC, received, LEN, i, 0));
		AWAIT(b, received);
		CHECK(!memcmp(received, sent + i, LEN));
		AWAIT(a, sent + i);
	}
	TRANSFER(a, b, 8);
	CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 0, ~0ull, 0, received).err, FI_ENOMSG);
}

TEST(a_send_that_the_receiver_knows_of_completes_as_usual)
{
	OPEN_PAIR(a, b);
	char *sent = pattern_of(MIB, 1);
	POST(tagged_send(a, b->addr, sent, MIB, 1, 0));
	AWAIT_ARRIVAL(b, 1);
	OK(fi_cancel(&a->ep->fid, sent));
	RECEIVE(b, MIB, 1);
	AWAIT(a, sent);
}

/* At whatever point the call comes, the message is delivered whole or waits for the next receive. */
TEST(cancelling_a_receive_in_progress_loses_nothing)
{
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	FOR_SOME_SIZES(len)
		for (int rounds = 0; rounds < 6; rounds++) {
			char *sent = pattern_of(len, 1), *received = buffer_of(len);
			POST(tagged_receive(b, FI_ADDR_UNSPEC, received, len, 1, 0));
			POST(tagged_send(a, b->addr, sent, len, 1, 0));
			for (int i = 0; i < rounds; i++)
				drive();
			fi_cancel(&b->ep->fid, received);
			struct completion done = AWAIT_END(b, received);
			if (done.err) {
				CHECK_EQ(done.err, FI_ECANCELED);
				RECEIVE(b, len, 1);
			} else {
				CHECK_PATTERN(received, len, 1);
			}
			AWAIT(a, sent);
		}
}

static void announce_and_idle(struct peer parent, void *unused)
{
	(void)unused;
	/* Or its RDMA device would hand the message over while it is stopped. */
	if (provider_is("verbs"))
		limit_locked_memory(MIB);
	struct node *node = OPEN_NODE();
	fi_addr_t addr = meet(parent, node);
	SEND(node, addr, 8, 1);
	POST(tagged_send(node, addr, buffer_of(MIB), MIB, 2, 0));
	barrier(parent);
	pause();
}

/* Mercury ignores any other error of an operation that it has cancelled, and waits for ever. */
TEST(what_fails_after_a_late_cancel_ends_cancelled)
{
	setenv("FI_SHM_DISABLE_CMA", "1", 1);
	struct peer peer = start_peer(announce_and_idle, NULL);
	struct node *node = OPEN_NODE();
	fi_addr_t addr = meet(peer, node);
	char *sent = buffer_of(MIB), *received = buffer_of(MIB), *uncancelled = buffer_of(MIB);
	RECEIVE(node, 8, 1);
	AWAIT_ARRIVAL(node, 2);
	barrier(peer);
	stop_peer(peer);
	POST(tagged_receive(node, FI_ADDR_UNSPEC, received, MIB, 2, 0));
	POST(tagged_send(node, addr, sent, MIB, 3, 0));
	POST(tagged_send(node, addr, uncancelled, MIB, 3, 0));
	OK(fi_cancel(&node->ep->fid, received));
	OK(fi_cancel(&node->ep->fid, sent));
	CHECK_QUIET(node);
	kill_peer(peer);
	AWAIT_ERROR(node, received, FI_ECANCELED);
	AWAIT_ERROR(node, sent, FI_ECANCELED);
	AWAIT_ERROR(node, uncancelled, FI_ECONNRESET);
}

TEST(an_unread_failure_ends_cancelled_unless_it_holds_a_message)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	char *truncated = buffer_of(8), *refused = buffer_of(8);
	TRANSFER(a, b, 8);
	a->unread = true;
	POST(tagged_receive(a, FI_ADDR_UNSPEC, truncated, 8, 1, 0));
	POST(rma_read(a, b->addr, refused, 8, 0, 404, 0));
	/* This message follows the refusal, so both failures wait in the queue once it is delivered. */
	drive_for(scaled(0.01));
	char *sent = buffer_of(16);
	POST(tagged_send(b, a->addr, sent, 16, 1, FI_MATCH_COMPLETE));
	AWAIT(b, sent);
	OK(fi_cancel(&a->ep->fid, truncated));
	OK(fi_cancel(&a->ep->fid, refused));
	a->unread = false;
	AWAIT_ERROR(a, truncated, FI_ETRUNC);
	AWAIT_ERROR(a, refused, FI_ECANCELED);
}
