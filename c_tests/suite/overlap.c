/* When a long message needs only one of the two sides: between local peers, always. */
#include "test.h"

TEST(a_medium_send_completes_without_the_receiver, TESTS_SHM)
{
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	/* Often enough for the trials that choose the kind of store, and for chunks to be lent again. */
	for (size_t len = 24 * KIB + 1; len <= 128 * KIB; len += 2 * KIB + 1) {
		note("%zu bytes", len);
		char *sent = pattern_of(len, 1);
		b->paused = true;
		POST(tagged_send(a, b->addr, sent, len, 1, 0));
		AWAIT(a, sent);
		memset(sent, 0, len);
		b->paused = false;
		RECEIVE(b, len, 1);
	}
}

static void send_all(struct node *a, struct node *b, int count, size_t len)
{
	for (int i = 0; i < count; i++)
		OK(tagged_send(a, b->addr, pattern_of(len, i), len, i, 0));
}

TEST(a_burst_beyond_the_shared_buffers_arrives_without_the_sender, TESTS_SHM)
{
	enum { COUNT = 24 };
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	for (size_t len = 24 * KIB; len <= 264 * KIB; len += len < 128 * KIB ? 12 * KIB : 31 * KIB) {
		note("%zu bytes", len);
		send_all(a, b, COUNT, len);
		a->paused = true;
		for (int i = 0; i < COUNT; i++)
			RECEIVE(b, len, i);
		a->paused = false;
		for (int i = 0; i < COUNT; i++)
			AWAIT(a, ANY_CONTEXT);
	}
}

TEST(a_sender_may_compute_during_some_long_messages_and_poll_during_others, TESTS_SHM)
{
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	for (uint64_t round = 0; round < 24; round++) {
		size_t len = MIB - 8 + round % 5 * 4;
		char *sent = pattern_of(len, round);
		OK(tagged_send(a, b->addr, sent, len, round, 0));
		a->paused = round % 4 != 3;
		RECEIVE(b, len, round);
		a->paused = false;
		AWAIT(a, sent);
	}
}

TEST(the_end_of_a_burst_of_medium_messages_leaves_without_the_sender, ONLY_ON("tcp", "others hold nothing back"))
{
	enum { COUNT = 6 };
	char *sent[COUNT];
	OPEN_PAIR(a, b);
	for (int i = 0; i < 4; i++)
		TRANSFER(a, b, 2 * MIB);
	for (size_t len = 8 * KIB + 1; len <= 80 * KIB; len += 7 * KIB + 3) {
		note("%zu bytes", len);
		for (int i = 0; i < COUNT; i++)
			sent[i] = pattern_of(len, i);
		for (int i = 0; i < COUNT; i++)
			OK(tagged_send(a, b->addr, sent[i], len, i, i % 2 ? FI_MORE : 0));
		a->paused = true;
		for (int i = 0; i < COUNT; i++)
			RECEIVE(b, len, i);
		a->paused = false;
		for (int i = 0; i < COUNT; i++)
			AWAIT(a, sent[i]);
	}
}

TEST(unmatched_medium_messages_leave_credit_for_a_small_one, TESTS_SHM)
{
	enum { COUNT = 40 };
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	for (int i = 0; i < COUNT; i++) {
		OK(tagged_send(a, b->addr, pattern_of(128 * KIB, i), 128 * KIB, i, 0));
		AWAIT_ARRIVAL(b, i);
	}
	SEND(a, b->addr, 8 * KIB, COUNT);
	RECEIVE(b, 8 * KIB, COUNT);
	for (int i = 0; i < COUNT; i++)
		RECEIVE(b, 128 * KIB, i);
	for (int i = 0; i < COUNT; i++)
		AWAIT(a, ANY_CONTEXT);
}

TEST(a_lone_long_send_completes_before_its_match_while_credit_lasts, ONLY_ON("tcp", "others pull it"))
{
	enum { SPARED = 3, COUNT = 7, LEN = 512 * KIB };
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	/* With the 8 bytes above, one more would pass half the credit. */
	for (int i = 0; i < SPARED; i++)
		SEND(a, b->addr, LEN, i);
	for (int i = SPARED; i < COUNT; i++) {
		OK(tagged_send(a, b->addr, pattern_of(LEN, i), LEN, i, 0));
		AWAIT_ARRIVAL(b, i);
	}
	CHECK_QUIET(a);
	for (int i = 0; i < COUNT; i++)
		RECEIVE(b, LEN, i);
	for (int i = SPARED; i < COUNT; i++)
		AWAIT(a, ANY_CONTEXT);
}
