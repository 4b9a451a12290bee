/* Plain and tagged messages, in every call form and at every size. */
#include "test.h"

enum form { PLAIN, VECTOR, MESSAGE, WITH_DATA, MESSAGE_WITH_DATA, INJECT, INJECT_WITH_DATA };
enum timing { RECEIVE_FIRST, SEND_FIRST };
enum { GUARD = 64, SEGMENTS = 4 };

#define TAG 0xfedcba9876543210
#define DATA 0x8899aabbccddeeff

/* Uneven segments, one of them empty, which differ between the two sides. */
static void split(struct iovec segments[SEGMENTS], char *bytes, size_t len, size_t divisor)
{
	size_t cuts[SEGMENTS + 1] = {0, len / divisor, len / divisor, len - len / 5, len};
	for (int i = 0; i < SEGMENTS; i++)
		segments[i] = (struct iovec){bytes + cuts[i], cuts[i + 1] - cuts[i]};
}

static ssize_t send_in_form(struct fid_ep *ep, uint64_t kind, enum form form, char *bytes,
			    size_t len, fi_addr_t to)
{
	struct iovec iov[SEGMENTS];
	bool tagged = kind == FI_TAGGED;
	uint64_t flags = FI_COMPLETION | (form == MESSAGE_WITH_DATA ? FI_REMOTE_CQ_DATA : 0);
	split(iov, bytes, len, 3);
	struct fi_msg plain = {iov, NULL, SEGMENTS, to, bytes, DATA};
	struct fi_msg_tagged with_tag = {iov, NULL, SEGMENTS, to, TAG, 0, bytes, DATA};
	switch (form) {
	case PLAIN:
		return tagged ? fi_tsend(ep, bytes, len, NULL, to, TAG, bytes) :
				fi_send(ep, bytes, len, NULL, to, bytes);
	case VECTOR:
		return tagged ? fi_tsendv(ep, iov, NULL, SEGMENTS, to, TAG, bytes) :
				fi_sendv(ep, iov, NULL, SEGMENTS, to, bytes);
	case WITH_DATA:
		return tagged ? fi_tsenddata(ep, bytes, len, NULL, DATA, to, TAG, bytes) :
				fi_senddata(ep, bytes, len, NULL, DATA, to, bytes);
	case INJECT:
		return tagged ? fi_tinject(ep, bytes, len, to, TAG) : fi_inject(ep, bytes, len, to);
	case INJECT_WITH_DATA:
		return tagged ? fi_tinjectdata(ep, bytes, len, DATA, to, TAG) :
				fi_injectdata(ep, bytes, len, DATA, to);
	default:
		return tagged ? fi_tsendmsg(ep, &with_tag, flags) : fi_sendmsg(ep, &plain, flags);
	}
}

static ssize_t receive_in_form(struct fid_ep *ep, uint64_t kind, enum form form, char *bytes,
			       size_t len)
{
	struct iovec iov[SEGMENTS];
	bool tagged = kind == FI_TAGGED;
	split(iov, bytes, len, 7);
	struct fi_msg plain = {iov, NULL, SEGMENTS, FI_ADDR_UNSPEC, bytes, 0};
	struct fi_msg_tagged with_tag = {iov, NULL, SEGMENTS, FI_ADDR_UNSPEC, TAG, 0, bytes, 0};
	switch (form) {
	case PLAIN:
		return tagged ? fi_trecv(ep, bytes, len, NULL, FI_ADDR_UNSPEC, TAG, 0, bytes) :
				fi_recv(ep, bytes, len, NULL, FI_ADDR_UNSPEC, bytes);
	case VECTOR:
		return tagged ? fi_trecvv(ep, iov, NULL, SEGMENTS, FI_ADDR_UNSPEC, TAG, 0, bytes) :
				fi_recvv(ep, iov, NULL, SEGMENTS, FI_ADDR_UNSPEC, bytes);
	default:
		return tagged ? fi_trecvmsg(ep, &with_tag, FI_COMPLETION) :
				fi_recvmsg(ep, &plain, FI_COMPLETION);
	}
}

static void exchange(struct node *a, struct node *b, uint64_t kind, enum form send_form,
		     enum form receive_form, enum timing timing, size_t len)
{
	bool injected = send_form == INJECT || send_form == INJECT_WITH_DATA;
	bool has_data = send_form == WITH_DATA || send_form == MESSAGE_WITH_DATA ||
			send_form == INJECT_WITH_DATA;
	if (injected && len > a->info->tx_attr->inject_size)
		return;
	/* Odd addresses, and room to spare that must stay untouched. */
	char *source = malloc(len + 1), *target = calloc(len + 2 * GUARD + 3, 1);
	char *sent = source + 1, *received = target + GUARD + 3;
	note("%zu bytes, sent in form %d, received in form %d", len, send_form, receive_form);
	fill_pattern(sent, len, len);

	if (timing == RECEIVE_FIRST)
		POST(receive_in_form(b->ep, kind, receive_form, received, len + GUARD));
	POST(send_in_form(a->ep, kind, send_form, sent, len, b->addr));
	if (injected)
		memset(sent, 0, len);
	if (timing == SEND_FIRST) {
		/* Messages keep their order, so this one has arrived once the next has. */
		TRANSFER(a, b, 1);
		POST(receive_in_form(b->ep, kind, receive_form, received, len + GUARD));
	}
	if (!injected) {
		CHECK_EQ(AWAIT(a, sent).flags, kind | FI_SEND);
		memset(sent, 0, len);
	}

	struct completion done = AWAIT(b, received);
	CHECK_EQ(done.flags, kind | FI_RECV | (has_data ? FI_REMOTE_CQ_DATA : 0));
	CHECK_EQ(done.len, len);
	if (has_data)
		CHECK_EQ(done.data, DATA);
	if (kind == FI_TAGGED)
		CHECK_EQ(done.tag, TAG);
	CHECK_PATTERN(received, len, len);
	CHECK_FILLED(target, GUARD + 3, 0);
	CHECK_FILLED(received + len, GUARD, 0);
	free(source);
	free(target);
}

static void every_form(uint64_t kind, enum timing timing)
{
	OPEN_PAIR(a, b);
	FOR_EACH_SIZE(len)
		for (enum form sent = PLAIN; sent <= INJECT_WITH_DATA; sent++)
			for (enum form received = PLAIN; received <= MESSAGE; received++)
				if (len < MIB || sent % 3 == received || sent + received == 1)
					exchange(a, b, kind, sent, received, timing, len);
}

TEST(plain_to_a_waiting_receive)
{
	every_form(FI_MSG, RECEIVE_FIRST);
}

TEST(plain_before_its_receive)
{
	every_form(FI_MSG, SEND_FIRST);
}

TEST(tagged_to_a_waiting_receive)
{
	every_form(FI_TAGGED, RECEIVE_FIRST);
}

TEST(tagged_before_its_receive)
{
	every_form(FI_TAGGED, SEND_FIRST);
}

TEST(each_protocol_in_both_directions, .quick = true)
{
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		exchange(a, b, FI_TAGGED, VECTOR, PLAIN, RECEIVE_FIRST, len);
		exchange(b, a, FI_MSG, WITH_DATA, VECTOR, SEND_FIRST, len);
	}
}

TEST(to_itself, .quick = true)
{
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		exchange(a, a, FI_TAGGED, VECTOR, PLAIN, RECEIVE_FIRST, len);
		exchange(b, b, FI_MSG, PLAIN, VECTOR, SEND_FIRST, len);
		exchange(b, b, FI_TAGGED, INJECT_WITH_DATA, MESSAGE, SEND_FIRST, len);
	}
}

TEST(empty_messages_need_no_buffer, .quick = true)
{
	int sent, received;
	OPEN_PAIR(a, b);
	POST(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &received));
	POST(fi_sendv(a->ep, NULL, NULL, 0, b->addr, &sent));
	AWAIT(a, &sent);
	CHECK_EQ(AWAIT(b, &received).len, 0);
	POST(fi_trecvv(b->ep, NULL, NULL, 0, FI_ADDR_UNSPEC, 1, 0, &received));
	POST(fi_tinjectdata(a->ep, NULL, 0, 0, b->addr, 1));
	CHECK(AWAIT(b, &received).flags & FI_REMOTE_CQ_DATA);
}

/* The segments lie in memory in the opposite order, so they cannot be taken for one buffer. */
TEST(segments_need_not_be_adjacent)
{
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		size_t quarter = len / 4;
		char *sent = buffer_of(len), *received = buffer_of(len), *whole = pattern_of(len, 1);
		struct iovec from[4], into[2] = {{received + quarter, len - quarter}, {received, quarter}};
		for (int i = 0; i < 4; i++) {
			from[i] = (struct iovec){sent + (3 - i) * quarter, quarter};
			memcpy(from[i].iov_base, whole + i * quarter, quarter);
		}
		POST(fi_recvv(b->ep, into, NULL, 2, FI_ADDR_UNSPEC, received));
		POST(fi_sendv(a->ep, from, NULL, 4, b->addr, sent));
		/* The caller's lists are free as soon as the calls return. */
		explicit_bzero(from, sizeof from);
		explicit_bzero(into, sizeof into);
		AWAIT(a, sent);
		AWAIT(b, received);
		CHECK(!memcmp(received + quarter, whole, len - quarter));
		CHECK(!memcmp(received, whole + len - quarter, quarter));
	}
}

TEST(the_inject_flag_frees_the_buffer_and_still_completes)
{
	OPEN_PAIR(a, b);
	size_t len = a->info->tx_attr->inject_size;
	char *sent = buffer_of(len);
	for (uint64_t tag = 0; tag < 300; tag++) {
		fill_pattern(sent, len, tag);
		POST(tagged_send(a, b->addr, sent, len, tag, FI_INJECT | FI_COMPLETION));
		memset(sent, 0, len);
	}
	for (uint64_t tag = 0; tag < 300; tag++) {
		RECEIVE(b, len, tag);
		AWAIT(a, sent);
	}
}

TEST(a_burst_marked_more_arrives_whole)
{
	OPEN_PAIR(a, b);
	for (uint64_t tag = 0; tag < 100; tag++)
		POST(tagged_send(a, b->addr, pattern_of(16, tag), 16, tag, tag < 99 ? FI_MORE : 0));
	for (uint64_t tag = 0; tag < 100; tag++) {
		RECEIVE(b, 16, tag);
		AWAIT(a, ANY_CONTEXT);
	}
}

TEST(plain_and_tagged_messages_never_match_each_other)
{
	OPEN_PAIR(a, b);
	char *plain = buffer_of(8), *tagged = buffer_of(8);
	POST(fi_trecv(b->ep, tagged, 8, NULL, FI_ADDR_UNSPEC, 0, ~0ull, tagged));
	POST(fi_inject(a->ep, pattern_of(8, 1), 8, b->addr));
	CHECK_QUIET(b);
	POST(fi_tinject(a->ep, pattern_of(8, 2), 8, b->addr, 0));
	POST(fi_tinject(a->ep, pattern_of(8, 0), 8, b->addr, 0));
	POST(fi_recv(b->ep, plain, 8, NULL, FI_ADDR_UNSPEC, plain));
	AWAIT(b, tagged);
	AWAIT(b, plain);
	CHECK_PATTERN(plain, 8, 1);
	CHECK_PATTERN(tagged, 8, 2);
	POST(fi_recv(b->ep, plain, 8, NULL, FI_ADDR_UNSPEC, plain));
	CHECK_QUIET(b);
	RECEIVE(b, 8, 0);
}

static size_t mixed_size(uint64_t index)
{
	return random_below(&index, (size_t)1 << random_below(&index, 20)) + 1;
}

static void send_mixed(struct node *node, fi_addr_t to, size_t count)
{
	for (size_t i = 0; i < count; i++)
		POST(fi_send(node->ep, pattern_of(mixed_size(i), i), mixed_size(i), NULL, to, node));
}

static void receive_mixed(struct node *node, size_t count)
{
	char **buffers = buffer_of(count * sizeof *buffers);
	for (size_t i = 0; i < count; i++) {
		buffers[i] = buffer_of(mixed_size(i));
		POST(fi_recv(node->ep, buffers[i], mixed_size(i), NULL, FI_ADDR_UNSPEC, buffers[i]));
	}
	for (size_t i = 0; i < count; i++) {
		note("message %zu", i);
		CHECK_EQ(AWAIT(node, buffers[i]).len, mixed_size(i));
		CHECK_PATTERN(buffers[i], mixed_size(i), i);
	}
}

static void await_sends(struct node *node, size_t count)
{
	while (count--)
		AWAIT(node, node);
}

/* Both sides connect at once, and must still end up with one order. */
TEST(crossed_first_sends_keep_their_order)
{
	for (int round = 0; round < 10; round++) {
		OPEN_PAIR(a, b);
		send_mixed(a, b->addr, 40);
		for (int step = 0; step < round / 2; step++)
			fi_cq_read((round % 2 ? a : b)->tx_cq, NULL, 0);
		send_mixed(b, a->addr, 40);
		receive_mixed(a, 40);
		receive_mixed(b, 40);
		await_sends(a, 40);
		await_sends(b, 40);
		close_node(a);
		close_node(b);
	}
}

static void stream_both_ways(struct peer other, void *argument)
{
	enum { COUNT = 1000 };
	struct node *node = open_node(argument);
	send_mixed(node, meet(other, node), COUNT);
	receive_mixed(node, COUNT);
	await_sends(node, COUNT);
	barrier(other);
}

static void stream_between_processes(struct node_spec spec)
{
	struct peer peer = start_peer(stream_both_ways, &spec);
	stream_both_ways(peer, &spec);
	join_peer(peer);
}

TEST(mixed_sizes_keep_their_order_between_processes)
{
	stream_between_processes((struct node_spec){0});
}

TEST(mixed_sizes_keep_their_order_under_automatic_progress)
{
	stream_between_processes((struct node_spec){.progress = FI_PROGRESS_AUTO});
}

TEST(mixed_sizes_keep_their_order_without_cross_process_copy, TESTS_SHM)
{
	setenv("FI_SHM_DISABLE_CMA", "1", 1);
	stream_between_processes((struct node_spec){0});
}

/* Lengths must not pass through 32 bits, nor through one system call's limit. */
TEST(a_message_of_more_than_four_gibibytes, .seconds = 120, .on_request = true)
{
	size_t len = 4096 * MIB + 4096;
	OPEN_PAIR(a, b);
	char *sent = buffer_of(len), *received = buffer_of(len);
	struct completion done;
	for (size_t offset = 0; offset < len; offset += 64 * MIB)
		fill_pattern(sent + offset, 4096, offset);
	POST(fi_recv(b->ep, received, len, NULL, FI_ADDR_UNSPEC, received));
	POST(fi_send(a->ep, sent, len, NULL, b->addr, sent));
	WAIT_WITHIN(100, take_completion(b, received, &done));
	CHECK_EQ(done.err, 0);
	CHECK_EQ(done.len, len);
	AWAIT(a, sent);
	CHECK(!memcmp(sent, received, len));
}
