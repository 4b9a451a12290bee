/* A message that is longer than its receive. */
#include "test.h"

static void truncate_to(struct node *a, struct node *b, size_t len, size_t room, bool waiting)
{
	char *sent = malloc(len), *received = calloc(len, 1);
	note("%zu bytes into %zu", len, room);
	fill_pattern(sent, len, 1);
	POST(fi_tsenddata(a->ep, sent, len, NULL, 99, b->addr, 0x1234, sent));
	if (waiting)
		AWAIT_ARRIVAL(b, 0x1234);
	POST(fi_trecv(b->ep, received, room, NULL, FI_ADDR_UNSPEC, 0x1200, 0xff, received));

	struct completion done = AWAIT_ERROR(b, received, FI_ETRUNC);
	CHECK_EQ(done.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
	CHECK_EQ(done.len, room);
	CHECK_EQ(done.olen, len - room);
	CHECK_EQ(done.tag, 0x1234);
	CHECK_EQ(done.data, 99);
	CHECK_PATTERN(received, room, 1);
	CHECK_FILLED(received + room, len - room, 0);
	AWAIT(a, sent);
	TRANSFER(a, b, 100);
	free(sent);
	free(received);
}

static void at_every_size(bool waiting)
{
	OPEN_PAIR(a, b);
	FOR_EACH_SIZE(len) {
		size_t rooms[] = {0, 1, len / 2, len - 1};
		for (size_t i = 0; i < COUNT_OF(rooms); i++)
			if (rooms[i] < len)
				truncate_to(a, b, len, rooms[i], waiting);
	}
}

TEST(into_a_waiting_receive)
{
	at_every_size(false);
}

TEST(of_a_waiting_message)
{
	at_every_size(true);
}

TEST(of_a_plain_message_into_segments_is_reported_even_when_completions_are_off, .quick = true)
{
	OPEN_PAIR(a, b, .selective = true);
	FOR_SOME_SIZES(len) {
		char *received = buffer_of(len);
		struct iovec into[] = {{received, 3}, {received + 3, len / 2 - 3}};
		POST(fi_recvv(b->ep, into, NULL, 2, FI_ADDR_UNSPEC, received));
		POST(fi_send(a->ep, pattern_of(len, 1), len, NULL, b->addr, NULL));
		CHECK_EQ(AWAIT_ERROR(b, received, FI_ETRUNC).flags, FI_MSG | FI_RECV);
		CHECK_PATTERN(received, len / 2, 1);
		CHECK_FILLED(received + len / 2, len / 2, 0);
	}
}
