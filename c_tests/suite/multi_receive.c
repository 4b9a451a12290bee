/* One posted buffer that takes many messages. */
#include "test.h"

enum { MINIMUM = 256, TAG = 0x100 };

static void set_minimum(struct node *node, size_t minimum)
{
	OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
}

static void open_pair(struct node **nodes, uint64_t kind, bool selective)
{
	uint64_t caps = FI_MSG | FI_TAGGED | FI_MULTI_RECV;
	if (kind == FI_TAGGED)
		caps |= FI_TAGGED_MULTI_RECV;
	open_group(nodes, 2, &(struct node_spec){.caps = caps, .selective = selective});
	set_minimum(nodes[1], MINIMUM);
}

static char *post_buffer(struct node *node, uint64_t kind, size_t len, uint64_t flags)
{
	char *buffer = buffer_of(len);
	struct iovec segment = {buffer, len};
	struct fi_msg plain = {&segment, NULL, 1, FI_ADDR_UNSPEC, buffer, 0};
	struct fi_msg_tagged tagged = {&segment, NULL, 1, FI_ADDR_UNSPEC, TAG, 0xff, buffer, 0};
	POST(kind == FI_TAGGED ? fi_trecvmsg(node->ep, &tagged, FI_MULTI_RECV | flags) :
				 fi_recvmsg(node->ep, &plain, FI_MULTI_RECV | flags));
	return buffer;
}

static void send_numbered(struct node *node, uint64_t kind, size_t len, uint64_t number)
{
	char *sent = pattern_of(len, number);
	POST(kind == FI_TAGGED ? fi_tsenddata(node->ep, sent, len, NULL, number, 1, TAG + number % 256, node) :
				 fi_senddata(node->ep, sent, len, NULL, number, 1, node));
}

/* Takes the entries of one buffer up to its release, and gives how many messages it held. */
static size_t drain_buffer(struct node *node, uint64_t kind, char *buffer, size_t room, size_t len)
{
	for (size_t count = 1;; count++) {
		struct completion done = AWAIT(node, buffer);
		CHECK_EQ(done.flags & ~FI_MULTI_RECV, kind | FI_RECV | FI_REMOTE_CQ_DATA);
		CHECK_EQ(done.len, len);
		CHECK((char *)done.buf == buffer + done.data % (room / len) * len);
		CHECK_PATTERN(done.buf, len, done.data);
		if (kind == FI_TAGGED)
			CHECK_EQ(done.tag, TAG + done.data % 256);
		if (done.flags & FI_MULTI_RECV)
			return count;
	}
}

static void fill_buffers(uint64_t kind, bool messages_first)
{
	struct node *nodes[2];
	open_pair(nodes, kind, false);
	for (size_t len = MINIMUM; len <= MIB; len *= 8) {
		size_t room = 4 * len + MINIMUM - 1;
		note("%zu bytes", len);
		for (int i = 0; i < 8; i++)
			send_numbered(nodes[0], kind, len, i);
		if (messages_first)
			TRANSFER(nodes[0], nodes[1], 1);
		char *first = post_buffer(nodes[1], kind, room, 0);
		char *second = post_buffer(nodes[1], kind, room, 0);
		CHECK_EQ(drain_buffer(nodes[1], kind, first, room, len), 4);
		CHECK_EQ(drain_buffer(nodes[1], kind, second, room, len), 4);
		for (int i = 0; i < 8; i++)
			AWAIT(nodes[0], nodes[0]);
	}
}

TEST(the_last_entry_releases_the_buffer, .quick = true)
{
	fill_buffers(FI_MSG, false);
}

TEST(waiting_messages_fill_new_buffers)
{
	fill_buffers(FI_MSG, true);
}

TEST(the_last_tagged_entry_releases_the_buffer)
{
	fill_buffers(FI_TAGGED, false);
}

TEST(waiting_tagged_messages_fill_new_buffers, .quick = true)
{
	fill_buffers(FI_TAGGED, true);
}

TEST(a_tagged_buffer_takes_only_its_tags)
{
	struct node *nodes[2];
	open_pair(nodes, FI_TAGGED, false);
	post_buffer(nodes[1], FI_TAGGED, 4096, 0);
	SEND(nodes[0], 1, 8, 2 * TAG);
	AWAIT_ARRIVAL(nodes[1], 2 * TAG);
	CHECK_QUIET(nodes[1]);
}

/* The program reuses the buffer when it sees the flag, so no copy may still be under way. */
TEST(the_release_waits_for_a_slow_earlier_message)
{
	struct node *nodes[2];
	open_pair(nodes, FI_MSG, false);
	char *buffer = post_buffer(nodes[1], FI_MSG, 4 * MIB + MINIMUM + 4, 0);
	send_numbered(nodes[0], FI_MSG, 4 * MIB, 1);
	send_numbered(nodes[0], FI_MSG, 8, 2);
	CHECK(!(AWAIT(nodes[1], buffer).flags & FI_MULTI_RECV));
	CHECK(AWAIT(nodes[1], buffer).flags & FI_MULTI_RECV);
	CHECK_PATTERN(buffer, 4 * MIB, 1);
	CHECK_PATTERN(buffer + 4 * MIB, 8, 2);
	AWAIT(nodes[0], nodes[0]);
	AWAIT(nodes[0], nodes[0]);
}

TEST(a_message_that_does_not_fit_the_rest_goes_whole_to_the_next_buffer)
{
	struct node *nodes[2];
	open_pair(nodes, FI_MSG, false);
	char *first = post_buffer(nodes[1], FI_MSG, 1024, 0);
	char *second = post_buffer(nodes[1], FI_MSG, 4096, 0);
	send_numbered(nodes[0], FI_MSG, 512, 1);
	CHECK_EQ(AWAIT(nodes[1], first).flags & FI_MULTI_RECV, 0);
	send_numbered(nodes[0], FI_MSG, 600, 2);

	/* MPICH needs such an entry to lack FI_RECV, and Mercury needs its buf to be NULL. */
	struct completion release = AWAIT(nodes[1], first);
	CHECK_EQ(release.flags, FI_MULTI_RECV);
	CHECK(!release.buf);
	CHECK(AWAIT(nodes[1], second).buf == second);
	CHECK_PATTERN(second, 600, 2);
	AWAIT(nodes[0], nodes[0]);
	AWAIT(nodes[0], nodes[0]);
}

TEST(a_message_longer_than_the_whole_buffer_is_truncated_and_releases_it)
{
	struct node *nodes[2];
	open_pair(nodes, FI_MSG, false);
	char *buffer = post_buffer(nodes[1], FI_MSG, 1024, 0);
	send_numbered(nodes[0], FI_MSG, 2000, 1);
	struct completion done = AWAIT_ERROR(nodes[1], buffer, FI_ETRUNC);
	CHECK(done.flags & FI_MULTI_RECV);
	CHECK_EQ(done.olen, 2000 - 1024);
	CHECK_PATTERN(buffer, 1024, 1);
	AWAIT(nodes[0], nodes[0]);
}

TEST(the_release_is_reported_when_completions_are_off)
{
	struct node *nodes[2];
	open_pair(nodes, FI_MSG, true);
	char *buffer = post_buffer(nodes[1], FI_MSG, 2 * MINIMUM, 0);
	send_numbered(nodes[0], FI_MSG, MINIMUM, 1);
	TRANSFER(nodes[0], nodes[1], 1);
	CHECK_QUIET(nodes[1]);
	send_numbered(nodes[0], FI_MSG, MINIMUM, 2);
	CHECK(AWAIT(nodes[1], buffer).flags & FI_MULTI_RECV);
	CHECK_PATTERN(buffer + MINIMUM, MINIMUM, 2);
}

TEST(cancelling_releases_the_buffer)
{
	struct node *nodes[2];
	open_pair(nodes, FI_MSG, false);
	char *buffer = post_buffer(nodes[1], FI_MSG, 4096, 0);
	send_numbered(nodes[0], FI_MSG, 8, 1);
	AWAIT(nodes[1], buffer);
	AWAIT(nodes[0], nodes[0]);
	OK(fi_cancel(&nodes[1]->ep->fid, buffer));
	CHECK(AWAIT_ERROR(nodes[1], buffer, FI_ECANCELED).flags & FI_MULTI_RECV);
}

static void set_minimum_early(struct node *node)
{
	set_minimum(node, 1000);
}

/* Mercury sets it before fi_enable, and MPICH after. */
TEST(the_minimum_can_be_set_before_and_after_enabling)
{
	struct node *node = OPEN_NODE(.caps = FI_MSG | FI_MULTI_RECV, .before_enable = set_minimum_early);
	size_t minimum, len = sizeof minimum;
	OK(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &len));
	CHECK_EQ(minimum, 1000);
	set_minimum(node, 16384);
	OK(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &len));
	CHECK_EQ(minimum, 16384);
}
