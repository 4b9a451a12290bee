/* Looking at a waiting message, claiming it, and discarding it. */
#include "test.h"

static ssize_t take_claimed(struct node *node, void *buf, size_t len, void *claim, uint64_t flags)
{
	struct iovec segment = {buf, len};
	struct fi_msg_tagged message = {&segment, NULL, buf != NULL, FI_ADDR_UNSPEC, 0, 0, claim, 0};
	return fi_trecvmsg(node->ep, &message, FI_CLAIM | FI_COMPLETION | flags);
}

TEST(a_miss_is_an_error_entry_and_leaves_nothing_posted)
{
	struct fi_context context;
	OPEN_PAIR(a, b);
	CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, 0, &context).err, FI_ENOMSG);
	CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, FI_CLAIM, &context).err, FI_ENOMSG);
	CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, FI_DISCARD, &context).err, FI_ENOMSG);
	SEND(a, b->addr, 8, 1);
	RECEIVE(b, 8, 1);
}

TEST(a_hit_describes_the_message_and_leaves_it, .quick = true)
{
	struct fi_context context;
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_SOURCE | FI_DIRECTED_RECV);
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, 0x1234);
		POST(fi_tsenddata(a->ep, sent, len, NULL, 99, b->addr, 0x1234, sent));
		AWAIT_ARRIVAL(b, 0x1234);
		CHECK_EQ(peek(b, b->addr, 0x1234, 0, 0, &context).err, FI_ENOMSG);
		CHECK_EQ(peek(b, a->addr, 0x1200, 0xf, 0, &context).err, FI_ENOMSG);
		struct completion found = peek(b, a->addr, 0x1200, 0xff, 0, &context);
		CHECK_EQ(found.err, 0);
		CHECK_EQ(found.len, len);
		CHECK_EQ(found.tag, 0x1234);
		CHECK_EQ(found.data, 99);
		CHECK_EQ(found.source, a->addr);
		CHECK_EQ(found.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
		RECEIVE(b, len, 0x1234);
		AWAIT(a, sent);
	}
}

TEST(a_claimed_message_is_kept_for_its_claimer, .quick = true)
{
	struct fi_context claim, other;
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		char *first = pattern_of(len, 7), *second = pattern_of(len, 1), *received = buffer_of(len);
		POST(fi_tsenddata(a->ep, first, len, NULL, 99, b->addr, 1, first));
		AWAIT_ARRIVAL(b, 1);
		CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, FI_CLAIM, &claim).len, len);
		CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, 0, &other).err, FI_ENOMSG);
		POST(tagged_send(a, b->addr, second, len, 1, 0));
		RECEIVE(b, len, 1);

		POST(take_claimed(b, received, len, &claim, 0));
		struct completion done = AWAIT(b, &claim);
		CHECK_EQ(done.len, len);
		CHECK_EQ(done.tag, 1);
		CHECK_EQ(done.data, 99);
		CHECK_PATTERN(received, len, 7);
		AWAIT(a, first);
		AWAIT(a, second);
	}
}

TEST(claims_can_be_taken_in_any_order)
{
	enum { COUNT = 50 };
	struct fi_context claims[COUNT];
	char received[8];
	OPEN_PAIR(a, b);
	for (int i = 0; i < COUNT; i++) {
		POST(fi_tinject(a->ep, pattern_of(8, i), 8, b->addr, 1));
		WAIT_UNTIL(!peek(b, FI_ADDR_UNSPEC, 1, 0, FI_CLAIM, &claims[i]).err);
	}
	for (int i = 0, next = 0; i < COUNT; i++, next = (next + 7) % COUNT) {
		POST(take_claimed(b, received, 8, &claims[next], 0));
		AWAIT(b, &claims[next]);
		CHECK_PATTERN(received, 8, next);
	}
}

TEST(a_claimed_message_can_be_truncated)
{
	struct fi_context claim;
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, 1), *received = buffer_of(len);
		POST(tagged_send(a, b->addr, sent, len, 1, 0));
		WAIT_UNTIL(!peek(b, FI_ADDR_UNSPEC, 1, 0, FI_CLAIM, &claim).err);
		POST(take_claimed(b, received, len - 3, &claim, 0));
		CHECK_EQ(AWAIT_ERROR(b, &claim, FI_ETRUNC).olen, 3);
		CHECK_PATTERN(received, len - 3, 1);
		CHECK_FILLED(received + len - 3, 3, 0);
		AWAIT(a, sent);
	}
}

TEST(a_discarded_message_is_gone_and_its_send_completes, .quick = true)
{
	struct fi_context context;
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len)
		for (int claimed = 0; claimed < 2; claimed++) {
			char *sent = pattern_of(len, 7);
			POST(tagged_send(a, b->addr, sent, len, 1, FI_MATCH_COMPLETE));
			AWAIT_ARRIVAL(b, 1);
			OK(peek(b, FI_ADDR_UNSPEC, 1, 0, claimed ? FI_CLAIM : FI_DISCARD, &context).err);
			if (claimed) {
				POST(take_claimed(b, NULL, 0, &context, FI_DISCARD));
				AWAIT(b, &context);
			}
			AWAIT(a, sent);
			CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, 0, &context).err, FI_ENOMSG);
			TRANSFER(a, b, len);
		}
}

TEST(taking_what_was_never_claimed_is_refused)
{
	struct fi_context claim = {0};
	char received[8];
	OPEN_PAIR(a, b);
	RETURNS(take_claimed(b, received, 8, &claim, 0), -FI_EINVAL);
	RETURNS(take_claimed(b, received, 8, NULL, 0), -FI_EINVAL);
	SEND(a, b->addr, 8, 1);
	WAIT_UNTIL(!peek(b, FI_ADDR_UNSPEC, 1, 0, FI_CLAIM, &claim).err);
	POST(take_claimed(b, received, 8, &claim, 0));
	AWAIT(b, &claim);
	RETURNS(take_claimed(b, received, 8, &claim, 0), -FI_EINVAL);
}
