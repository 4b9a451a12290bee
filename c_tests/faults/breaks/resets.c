/* A connection that is reset goes on, and the program sees nothing of it. */
#include "scalable.h"
#include "traffic.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#define RESETS_SOCKETS ONLY_ON("tcp", "it resets sockets")

static uint64_t chance = 1;
static int resets, most_resets;

static size_t list_connections(int *found, size_t room)
{
	size_t count = 0;
	for (int fd = 3; fd < 128 && count < room; fd++) {
		struct sockaddr_in other;
		if (!getpeername(fd, (void *)&other, &(socklen_t){sizeof other}) && other.sin_family == AF_INET)
			found[count++] = fd;
	}
	return count;
}

static void reset(int fd)
{
	SYSTEM(connect(fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr)));
	resets++;
}

static void reset_all(void)
{
	int found[32];
	for (size_t count = list_connections(found, COUNT_OF(found)); count--;)
		reset(found[count]);
}

/* Some come before the last has been got over, and hit sockets that are only joining. */
static void reset_at_random(void)
{
	static uint64_t calm_until;
	int found[32];
	bool is_due = resets < most_resets && traffic_completions >= calm_until && !random_below(&chance, 4);
	size_t count = is_due ? list_connections(found, COUNT_OF(found)) : 0;
	if (count) {
		reset(found[random_below(&chance, count)]);
		calm_until = traffic_completions + random_below(&chance, 4);
	}
}

static void soak(int count, size_t largest)
{
	struct traffic sides[2];
	OPEN_PAIR(a, b, .caps = TRAFFIC_CAPS);
	start_both(sides, a, b->addr, b, largest);
	sides[0].disturb = sides[1].disturb = reset_at_random;
	for (most_resets = count; resets < count;)
		run_round(sides, 2);
	run_round(sides, 2);
}

TEST(a_thousand_at_random_lose_and_repeat_nothing, RESETS_SOCKETS, .seconds = 120)
{
	soak(1000, 600 * KIB);
}

TEST(nor_do_they_among_several_streams, RESETS_SOCKETS, .seconds = 120)
{
	setenv("FI_TCP_STREAMS", "3", 1);
	soak(200, MIB);
}

enum { LENT_ROUNDS = 100, LENT_AT_ONCE = 4, LENT_SIZE = MIB };

static void receive_and_reset(struct peer parent, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE();
	char *bytes = buffer_of(LENT_AT_ONCE * LENT_SIZE);
	meet(parent, node);
	for (int round = 0; round < LENT_ROUNDS; round++) {
		for (int i = 0; i < LENT_AT_ONCE; i++)
			POST(tagged_receive(node, FI_ADDR_UNSPEC, bytes + i * LENT_SIZE, LENT_SIZE, 1, 0));
		WAIT_UNTIL(*(volatile char *)(bytes + 1));
		reset_all();
		for (int i = 0; i < LENT_AT_ONCE; i++)
			AWAIT(node, bytes + i * LENT_SIZE);
		CHECK_FILLED(bytes, LENT_AT_ONCE * LENT_SIZE, 7);
		memset(bytes, 0, LENT_AT_ONCE * LENT_SIZE);
	}
	barrier(parent);
}

/* A splice that has sent something returns that count, and the socket's error is gone for good. */
TEST(nor_do_those_that_come_while_the_sender_lends_its_pages, RESETS_SOCKETS, .seconds = 60)
{
	struct peer peer = start_peer(receive_and_reset, NULL);
	struct node *node = OPEN_NODE();
	fi_addr_t to = meet(peer, node);
	char *bytes = memset(buffer_of(LENT_SIZE), 7, LENT_SIZE);
	for (int round = 0; round < LENT_ROUNDS; round++) {
		for (int i = 0; i < LENT_AT_ONCE; i++)
			POST(tagged_send(node, to, bytes, LENT_SIZE, 1, 0));
		for (int i = 0; i < LENT_AT_ONCE; i++)
			AWAIT(node, bytes);
	}
	barrier(peer);
	join_peer(peer);
}

TEST(nor_with_a_job_secret, RESETS_SOCKETS, .quick = true)
{
	setenv("FI_TCP_SECRET", "a long random one", 1);
	soak(30, 64 * KIB);
}

TEST(nor_between_the_shards_of_scalable_endpoints, RESETS_SOCKETS)
{
	setenv("FI_TCP_SECRET", "a long random one", 1);
	setenv("FI_TCP_STREAMS", "2", 1);
	USE_SHARDS();
	OPEN_SCALABLE_PAIR(a, b);
	char *sent = pattern_of(MIB, 1), *received = buffer_of(MIB);
	for (int i = 0; i < 4 * CONTEXTS * CONTEXTS; i++) {
		struct node *tx = a.tx[i / CONTEXTS % CONTEXTS], *rx = b.rx[i % CONTEXTS];
		TRANSFER(tx, rx, 8);
		POST(tagged_receive(rx, FI_ADDR_UNSPEC, memset(received, 0, MIB), MIB, 1, 0));
		POST(tagged_send(tx, rx->addr, sent, MIB, 1, 0));
		drive();
		reset_all();
		AWAIT(tx, sent);
		AWAIT(rx, received);
		CHECK_PATTERN(received, MIB, 1);
	}
}

TEST(nor_while_the_receiver_has_no_room, RESETS_SOCKETS)
{
	enum { COUNT = 400, SIZE = 100 };
	setenv("FI_UNEXPECTED_LIMIT", "8k", 1);
	OPEN_PAIR(a, b);
	char *received = buffer_of(SIZE);
	TRANSFER(a, b, 8);
	for (uint64_t tag = 0; tag < COUNT; tag++)
		SEND(a, b->addr, SIZE, tag);
	for (uint64_t tag = 0; tag < COUNT; tag++) {
		if (tag % 50 == 0) {
			reset_all();
			drive_for(tag % 100 ? 0 : scaled(0.01));
		}
		POST(fi_trecv(b->ep, received, SIZE, NULL, FI_ADDR_UNSPEC, 0, ~0ull, received));
		CHECK_EQ(AWAIT(b, received).tag, tag);
		CHECK_PATTERN(received, SIZE, tag);
	}
	TRANSFER(a, b, 8);
}

/* It passes one connection at a time, and resets it after `budget` more bytes in one direction. */
static struct {
	int listener, ends[2], direction;
	struct name target;
	size_t budget;
} relay = {.ends = {-1, -1}, .budget = SIZE_MAX};

static void cut_relay(void)
{
	for (int i = 0; i < 2; i++) {
		reset(relay.ends[i]);
		close(relay.ends[i]);
		relay.ends[i] = -1;
	}
}

static void run_relay(void)
{
	if (relay.ends[0] < 0 && (relay.ends[0] = accept(relay.listener, NULL, NULL)) >= 0) {
		relay.ends[1] = dial_port(relay.target);
		for (int i = 0; i < 2; i++)
			SYSTEM(setsockopt(relay.ends[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
	}
	for (int from = 0; from < 2 && relay.ends[0] >= 0; from++) {
		char bytes[4096];
		bool counts = from == relay.direction;
		size_t most = counts && relay.budget < sizeof bytes ? relay.budget : sizeof bytes;
		ssize_t len = recv(relay.ends[from], bytes, most, MSG_DONTWAIT);
		bool has_ended = len < 0 ? errno != EAGAIN : send(relay.ends[!from], bytes, len, MSG_NOSIGNAL) <= 0;
		if (counts && len > 0 && !(relay.budget -= len))
			relay.budget = SIZE_MAX, has_ended = true;
		if (has_ended)
			cut_relay();
	}
}

static struct name open_relay(struct name target)
{
	struct name own = target;
	((struct sockaddr_in *)own.bytes)->sin_port = 0;
	relay.target = target;
	relay.listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	SYSTEM(bind(relay.listener, (void *)own.bytes, own.len));
	SYSTEM(listen(relay.listener, 8));
	SYSTEM(getsockname(relay.listener, (void *)own.bytes, &(socklen_t){own.len}));
	return own;
}

/* The relay has acknowledged what it drops, so the kernel's word is worth nothing here. */
TEST(a_cut_after_any_byte_of_an_exchange_loses_nothing, RESETS_SOCKETS, .seconds = 120)
{
	struct node *a = OPEN_NODE(.caps = TRAFFIC_CAPS, .host = "127.0.0.1");
	struct node *b = OPEN_NODE(.caps = TRAFFIC_CAPS, .host = "127.0.0.1");
	struct traffic sides[2] = {start_traffic(a, insert_name(a, open_relay(name_of(b))), 32),
				   start_traffic(b, insert_name(b, name_of(a)), 32)};
	sides[0].theirs = sides[1].own;
	sides[1].theirs = sides[0].own;
	sides[0].disturb = sides[1].disturb = run_relay;
	run_round(sides, 2);
	for (relay.direction = 0; relay.direction < 2; relay.direction++)
		for (size_t at = 1, is_within = true; is_within; at++) {
			note("byte %zu in direction %d", at, relay.direction);
			relay.budget = at;
			sides[0].sizes = 1;
			run_round(sides, 2);
			is_within = resets;
			CHECK(is_within || at > 100);
			resets = 0;
		}
	cut_relay();
	close(relay.listener);
}

/* It has all of a real joiner's hello, and lacks only the key. */
TEST(a_recorded_call_does_not_take_the_connection_over, RESETS_SOCKETS)
{
	enum { HELLO_SIZE = 192, PREFIX_SIZE = 28 };
	char said[2 * HELLO_SIZE + PREFIX_SIZE], *sent = pattern_of(8, 1), *received = buffer_of(8);
	struct node *a = OPEN_NODE(.host = "127.0.0.1"), *b = OPEN_NODE(.host = "127.0.0.1");
	struct completion entry;
	fi_addr_t to = insert_name(a, open_relay(name_of(b)));
	POST(tagged_send(a, to, sent, 8, 1, FI_DELIVERY_COMPLETE));
	WAIT_UNTIL((run_relay(), take_completion(a, sent, &entry)));
	RECEIVE(b, 8, 1);
	cut_relay();
	WAIT_UNTIL((relay.ends[0] = accept(relay.listener, NULL, NULL)) >= 0);
	relay.ends[1] = dial_port(relay.target);
	WAIT_UNTIL(recv(relay.ends[0], said, HELLO_SIZE, MSG_PEEK | MSG_DONTWAIT) == HELLO_SIZE);
	run_relay();
	WAIT_UNTIL(recv(relay.ends[1], said + HELLO_SIZE, 1, MSG_PEEK | MSG_DONTWAIT) == 1);
	run_relay();
	WAIT_UNTIL(recv(relay.ends[0], said + HELLO_SIZE, HELLO_SIZE + PREFIX_SIZE,
			MSG_PEEK | MSG_DONTWAIT) == HELLO_SIZE + PREFIX_SIZE);
	int stranger = dial_port(relay.target);
	CHECK_EQ(send(stranger, said, sizeof said, 0), sizeof said);
	CHECK(await_hang_up(stranger) <= HELLO_SIZE);
	POST(tagged_receive(b, FI_ADDR_UNSPEC, received, 8, 1, 0));
	POST(tagged_send(a, to, sent, 8, 1, 0));
	WAIT_UNTIL((run_relay(), take_completion(b, received, &entry)));
	CHECK_PATTERN(received, 8, 1);
	AWAIT(a, sent);
	close_node(b);
	cut_relay();
	close(relay.listener);
}

static void receive_and_answer(struct peer parent, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE(.wait = FI_WAIT_UNSPEC);
	fi_addr_t to = meet(parent, node);
	struct fi_cq_tagged_entry entry;
	char *received = buffer_of(8);
	RECEIVE(node, 8, 1);
	SEND(node, to, 8, 1);
	POST(tagged_receive(node, FI_ADDR_UNSPEC, received, 8, 2, 0));
	RETURNS(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 1000 * scaled(WAIT_SECONDS)), 1);
	CHECK_PATTERN(received, 8, 2);
}

TEST(a_close_first_delivers_what_a_reset_held_up_to_a_sleeping_peer, RESETS_SOCKETS)
{
	struct peer peer = start_peer(receive_and_answer, NULL);
	struct node *node = OPEN_NODE();
	fi_addr_t to = meet(peer, node);
	SEND(node, to, 8, 1);
	RECEIVE(node, 8, 1);
	reset_all();
	OK(fi_tinject(node->ep, pattern_of(8, 2), 8, to, 2));
	close_node(node);
	join_peer(peer);
}

static void reset_and_close(struct peer other, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE();
	fi_addr_t to = meet(other, node);
	if (other.is_parent)
		RECEIVE(node, 8, 1);
	SEND(node, to, 8, 1);
	if (!other.is_parent)
		RECEIVE(node, 8, 1);
	node->paused = true;
	barrier(other);
	if (!other.is_parent)
		reset_all();
	barrier(other);
	capture_stderr();
	close_node(node);
	CHECK(!*captured_stderr());
}

TEST(two_that_close_after_a_reset_do_not_wait_for_each_other, RESETS_SOCKETS)
{
	struct peer peer = start_peer(reset_and_close, NULL);
	reset_and_close(peer, NULL);
	join_peer(peer);
}

static void exit_while_broken(struct node *node, struct peer parent)
{
	SEND(node, 0, 8, 1);
	barrier(parent);
	SEND(node, 0, 8, 2);
	reset_all();
	drive_for(scaled(0.05));
	exit(0);
}

TEST(an_exit_before_it_is_resumed_is_an_alert, RESETS_SOCKETS)
{
	struct node *node = OPEN_NODE();
	capture_stderr();
	struct remote remote = start_remote(node, (struct node_spec){0}, exit_while_broken);
	RECEIVE(node, 8, 1);
	node->paused = true;
	barrier(remote.peer);
	join_peer(remote.peer);
	CHECK_CONTAINS(captured_stderr(), "exiting while a connection is broken");
}

TEST(what_is_kept_for_resending_is_given_back, RESETS_SOCKETS)
{
	OPEN_PAIR(a, b, .caps = FI_RMA | FI_TAGGED);
	struct region region = new_region(b, MIB, REMOTE_ACCESS);
	char *written = pattern_of(MIB, 1);
	size_t before = 0;
	for (int i = 0; i < 200; i++) {
		POST(rma_write(a, b->addr, written, MIB, region.address, region.key, 0));
		AWAIT(a, written);
		if (i == 10)
			before = resident_bytes();
	}
	CHECK(resident_bytes() < before + 8 * MIB);
}
