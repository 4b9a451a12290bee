/* Over tcp, the start of a lone rendezvous does not wait for the receiver's answer. */
#include "test.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#define HAS_HEADS ONLY_ON("tcp", "only a stream between hosts has a head")

enum { LEN = 3 * MIB, SEED = 1 };

static size_t head = 512 * KIB;
static bool is_far;

/* It takes the place of libc's, for the library too. */
int getsockopt(int fd, int level, int name, void *value, socklen_t *len)
{
	int outcome = syscall(SYS_getsockopt, fd, level, name, value, len);
	if (is_far && !outcome && level == IPPROTO_TCP && name == TCP_INFO)
		((struct tcp_info *)value)->tcpi_min_rtt = 2000;
	return outcome;
}

static void move_far_apart(void)
{
	is_far = true;
	head = 1536 * KIB;
}

/* Returns once the head has arrived, as a write behind it has. */
static char *announce(struct node *a, struct node *b, struct region marker)
{
	char *sent = pattern_of(LEN, SEED);
	POST(tagged_send(a, b->addr, sent, LEN, 1, 0));
	POST(rma_write(a, b->addr, &marker, 1, marker.address, marker.key, 0));
	AWAIT(a, &marker);
	return sent;
}

static void land_with_no_call_by_the_sender(void)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	struct region marker = new_region(b, 1, REMOTE_ACCESS);
	char *received = buffer_of(LEN);
	TRANSFER(a, b, 8);
	for (int i = 0; i < 20; i++) {
		char *sent = announce(a, b, marker);
		a->paused = true;
		POST(tagged_receive(b, FI_ADDR_UNSPEC, memset(received, 0, LEN), LEN, 1, 0));
		CHECK_QUIET(b);
		CHECK(!memcmp(received, sent, head));
		CHECK_FILLED(received + head, LEN - head, 0);
		a->paused = false;
		AWAIT(b, received);
		AWAIT(a, sent);
		CHECK_PATTERN(received, LEN, SEED);
	}
}

TEST(it_lands_with_no_call_by_the_sender_and_its_credit_comes_back, HAS_HEADS)
{
	land_with_no_call_by_the_sender();
}

TEST(a_distant_peer_gets_a_longer_one, HAS_HEADS)
{
	move_far_apart();
	land_with_no_call_by_the_sender();
}

TEST(and_all_of_a_message_that_half_the_credit_covers, HAS_HEADS)
{
	move_far_apart();
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	for (size_t len = MIB; len < 2 * MIB; len += 300 * KIB) {
		SEND(a, b->addr, len, len);
		RECEIVE(b, len, len);
		TRANSFER(b, a, 8);
	}
}

static void receive_every_size_at_every_moment(void)
{
	const size_t rooms[] = {0, 1, head - 1, head, head + 1, LEN - 1, LEN, LEN + 1};
	for (size_t i = 0; i < 3 * COUNT_OF(rooms); i++) {
		OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
		size_t room = rooms[i / 3], len = room < LEN ? room : LEN;
		char *received = buffer_of(room + 1), *sent = pattern_of(LEN, SEED);
		note("%zu bytes, moment %zu", room, i % 3);
		TRANSFER(a, b, 8);
		if (i % 3 == 1) {
			POST(tagged_send(a, b->addr, sent, LEN, 1, 0));
			CHECK_EQ(AWAIT_ARRIVAL(b, 1).len, LEN);
		} else if (i % 3 == 2) {
			sent = announce(a, b, new_region(b, 1, REMOTE_ACCESS));
		}
		POST(tagged_receive(b, FI_ADDR_UNSPEC, received, room, 1, 0));
		if (i % 3 == 0)
			POST(tagged_send(a, b->addr, sent, LEN, 1, 0));
		struct completion done = AWAIT_END(b, received);
		CHECK(done.err == (room < LEN ? FI_ETRUNC : 0) && done.len == len);
		CHECK(!memcmp(received, sent, len) && !received[len]);
		AWAIT(a, sent);
		TRANSFER(a, b, LEN);
		close_all_nodes();
	}
}

TEST(a_receive_of_any_size_takes_it_before_during_or_after_its_arrival, HAS_HEADS)
{
	receive_every_size_at_every_moment();
}

TEST(and_gets_it_again_if_there_was_no_memory_to_keep_it, HAS_HEADS)
{
	setenv("FI_UNEXPECTED_LIMIT", "1M", 1);
	receive_every_size_at_every_moment();
}

TEST(so_it_does_a_longer_one, HAS_HEADS)
{
	move_far_apart();
	receive_every_size_at_every_moment();
	setenv("FI_UNEXPECTED_LIMIT", "1M", 1);
	receive_every_size_at_every_moment();
}

TEST(it_can_be_discarded_and_goes_with_its_sender, HAS_HEADS)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	struct region marker = new_region(b, 1, REMOTE_ACCESS);
	TRANSFER(a, b, 8);
	char *sent = announce(a, b, marker);
	CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, FI_DISCARD, &marker).len, LEN);
	AWAIT(a, sent);
	announce(a, b, marker);
	close_node(a);
	WAIT_UNTIL(peek(b, FI_ADDR_UNSPEC, 1, 0, 0, &marker).err == FI_ENOMSG);
}

TEST(those_of_many_senders_leave_the_room_to_the_messages_behind_them, HAS_HEADS)
{
	enum { SENDERS = 10 };
	struct node *nodes[SENDERS + 1];
	setenv("FI_UNEXPECTED_LIMIT", "5M", 1);
	open_group(nodes, COUNT_OF(nodes), &(struct node_spec){0});
	struct node *receiver = nodes[SENDERS];
	for (int i = 0; i < SENDERS; i++)
		TRANSFER(nodes[i], receiver, 8);
	for (int i = 0; i < SENDERS; i++) {
		POST(tagged_send(nodes[i], receiver->addr, pattern_of(LEN, i), LEN, i, 0));
		POST(fi_tinject(nodes[i]->ep, pattern_of(8, SENDERS), 8, receiver->addr, SENDERS));
	}
	for (int i = 0; i < SENDERS; i++)
		RECEIVE(receiver, 8, SENDERS);
	for (int i = 0; i < SENDERS; i++) {
		RECEIVE(receiver, LEN, i);
		AWAIT(nodes[i], ANY_CONTEXT);
	}
}

TEST(a_socket_with_no_room_gets_none, HAS_HEADS)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	struct region marker = new_region(b, 1, REMOTE_ACCESS);
	char *received = buffer_of(LEN);
	TRANSFER(a, b, 8);
	for (int fd = 3; fd < 64; fd++)
		setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){128 * KIB}, sizeof(int));
	/* It uses up the room that the link had seen. */
	TRANSFER(a, b, 4 * LEN);
	char *sent = announce(a, b, marker);
	a->paused = true;
	POST(tagged_receive(b, FI_ADDR_UNSPEC, received, LEN, 1, 0));
	CHECK_QUIET(b);
	CHECK_FILLED(received, LEN, 0);
	a->paused = false;
	AWAIT(b, received);
	AWAIT(a, sent);
}
