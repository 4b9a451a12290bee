/* A small send does not wait for a receiver that is computing, and then needs nothing of its sender. */
#include "support.h"

#define HAS_OVERFLOW ONLY_ON("hybrid tcp shm", "an RDMA card takes no more than its peer has granted")

enum { LEN = 4000 };

static void inject_numbered(struct node *from, fi_addr_t to, uint64_t first, uint64_t count)
{
	static char sent[LEN];
	for (uint64_t tag = first; tag < first + count; tag++) {
		fill_pattern(sent, LEN, tag);
		POST(fi_tinject(from->ep, sent, tag % 3 ? LEN : 8, to, tag));
	}
}

static void receive_numbered(struct node *node, uint64_t first, uint64_t count)
{
	static char received[LEN];
	for (uint64_t tag = first; tag < first + count; tag++) {
		POST(fi_trecv(node->ep, received, LEN, NULL, FI_ADDR_UNSPEC, 0, ~0ull, received));
		struct completion done = AWAIT(node, received);
		CHECK_EQ(done.tag, tag);
		CHECK_PATTERN(received, done.len, tag);
	}
}

TEST(thousands_of_injects_arrive_in_order_with_no_call_by_their_sender, HAS_OVERFLOW)
{
	enum { COUNT = 4000 };
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	/* The second round finds the overflow used before. */
	for (uint64_t first = 0; first < 2 * COUNT; first += COUNT) {
		a->paused = false, b->paused = true;
		inject_numbered(a, b->addr, first, COUNT);
		a->paused = true, b->paused = false;
		receive_numbered(b, first, COUNT);
	}
	a->paused = false;
	TRANSFER(a, b, MIB);
}

TEST(a_sender_that_never_polls_keeps_nothing_for_a_peer_that_has_accepted, HAS_OVERFLOW)
{
	enum { COUNT = 20000 };
	OPEN_PAIR(a, b);
	a->paused = true;
	size_t before = resident_bytes();
	for (uint64_t tag = 0; tag < COUNT; tag++) {
		inject_numbered(a, b->addr, tag, 1);
		receive_numbered(b, tag, 1);
	}
	CHECK(resident_bytes() < before + COUNT * LEN / 4);
}

TEST(injects_do_not_wait_behind_a_reply, HAS_OVERFLOW)
{
	enum { COUNT = 3000 };
	OPEN_PAIR(a, b);
	char *sent = pattern_of(8, 1);
	TRANSFER(a, b, 8);
	b->paused = true;
	inject_numbered(a, b->addr, 0, COUNT);
	OK(tagged_send(b, a->addr, sent, 8, 1, FI_TRANSMIT_COMPLETE));
	RECEIVE(a, 8, 1);
	inject_numbered(a, b->addr, COUNT, 100);
	a->paused = true, b->paused = false;
	receive_numbered(b, 0, COUNT + 100);
	AWAIT(b, sent);
}

TEST(injects_do_not_wait_behind_a_send_that_is_stuck, HAS_OVERFLOW)
{
	enum { LARGER = 8000, STUCK = 1000, COUNT = 300 };
	OPEN_PAIR(a, b);
	char *sent = pattern_of(LARGER, 1), *received = buffer_of(LARGER);
	TRANSFER(a, b, 8);
	b->paused = true;
	for (int i = 0; i < STUCK; i++)
		POST(tagged_send(a, b->addr, sent, LARGER, 1 << 20, 0));
	inject_numbered(a, b->addr, 0, COUNT);
	b->paused = false;
	for (int i = 0; i < STUCK; i++) {
		POST(fi_trecv(b->ep, received, LARGER, NULL, FI_ADDR_UNSPEC, 0, ~0ull, received));
		CHECK_EQ(AWAIT(b, received).len, LARGER);
		AWAIT(a, sent);
	}
	receive_numbered(b, 0, COUNT);
}

TEST(small_sends_to_a_local_peer_complete_while_it_computes, TESTS_SHM)
{
	enum { COUNT = 500 };
	OPEN_PAIR(a, b, .wait = FI_WAIT_UNSPEC);
	struct fi_cq_tagged_entry entry;
	char *sent = pattern_of(LEN, 1);
	TRANSFER(a, b, 8);
	for (int i = 0; i < COUNT; i++) {
		OK(tagged_send(a, b->addr, sent, LEN, 1, 0));
		RETURNS(fi_cq_sread(a->tx_cq, &entry, 1, NULL, 1000 * scaled(PROMPTLY)), 1);
	}
	close_node(a);
	for (int i = 0; i < COUNT; i++)
		RECEIVE(b, LEN, 1);
}

static void inject_and_exit(struct peer parent, void *closes)
{
	struct node *node = OPEN_NODE();
	fi_addr_t to = meet(parent, node);
	SEND(node, to, 8, 1);
	barrier(parent);
	inject_numbered(node, to, 0, 3500);
	/* It cannot leave, and is never finished. The injects behind it must leave all the same. */
	OK(tagged_send(node, to, buffer_of(8000), 8000, 9, 0));
	inject_numbered(node, to, 3500, 500);
	if (closes)
		close_node(node);
	barrier(parent);
	forget_all_nodes();
	exit(EXIT_SUCCESS);
}

TEST(injects_outlast_their_senders_close_and_exit, HAS_OVERFLOW, .seconds = 60)
{
	for (uintptr_t closes = 0; closes < 2; closes++) {
		struct peer sender = start_peer(inject_and_exit, (void *)closes);
		struct node *node = OPEN_NODE();
		meet(sender, node);
		RECEIVE(node, 8, 1);
		node->paused = true;
		barrier(sender);
		barrier(sender);
		/* On tcp, longer than FI_LINGER's default. */
		sleep_for(provider_is("tcp") && !closes ? 5.5 : 0.1);
		node->paused = false;
		receive_numbered(node, 0, 4000);
		join_peer(sender);
		close_node(node);
	}
}

static void inject_first_and_exit(struct peer parent, void *count)
{
	struct node *node = OPEN_NODE();
	inject_numbered(node, meet(parent, node), 0, (size_t)count);
	barrier(parent);
	forget_all_nodes();
	exit(EXIT_SUCCESS);
}

TEST(so_do_those_to_a_peer_that_has_yet_to_accept, ONLY_ON("tcp", "only a socket needs its sender"), .seconds = 60)
{
	enum { COUNT = 3 };
	setenv("FI_TCP_SECRET", "no frame leaves before the peer has answered", 1);
	struct peer sender = start_peer(inject_first_and_exit, (void *)COUNT);
	struct node *node = OPEN_NODE();
	node->paused = true;
	meet(sender, node);
	barrier(sender);
	sleep_for(5.5);
	node->paused = false;
	receive_numbered(node, 0, COUNT);
	join_peer(sender);
}

/* After a message whose pages were lent, sends until one does not complete, closes and ends at once. */
static void leave_early(struct peer parent, void *len)
{
	struct node *node = OPEN_NODE();
	fi_addr_t to = meet(parent, node);
	struct completion done;
	char *sent = pattern_of((size_t)len, 2);
	size_t count = 0;
	SEND(node, to, 8 * MIB, 1);
	barrier(parent);
	for (bool is_done = true; is_done && count < 200000; count += is_done) {
		OK(tagged_send(node, to, sent, (size_t)len, 2, 0));
		for (double end = now() + 0.1; !(is_done = take_completion(node, sent, &done)) && now() < end;)
			drive();
	}
	close_node(node);
	TELL(parent, count);
	_exit(EXIT_SUCCESS);
}

TEST(every_completed_send_arrives_after_its_sender_has_ended, .seconds = 90)
{
	setenv("FI_LINGER", "100", 1);
	struct node *node = OPEN_NODE();
	for (size_t len = 200; len < 200 * KIB; len *= 25) {
		struct peer sender = start_peer(leave_early, (void *)len);
		char *received = buffer_of(len);
		size_t count;
		note("%zu bytes", len);
		meet(sender, node);
		RECEIVE(node, 8 * MIB, 1);
		node->paused = true;
		barrier(sender);
		HEAR(sender, count);
		join_peer(sender);
		sleep_for(provider_is("tcp") ? 2.1 : 0);
		node->paused = false;
		while (count--) {
			POST(tagged_receive(node, FI_ADDR_UNSPEC, received, len, 2, 0));
			CHECK_EQ(AWAIT(node, received).len, len);
		}
		/* The send that had not completed may have left too. */
		drive_for(0.05);
		peek(node, FI_ADDR_UNSPEC, 2, 0, FI_DISCARD, node);
	}
}

TEST(a_peek_does_not_take_in_messages_before_it_searches, .quick = true)
{
	OPEN_PAIR(a, b);
	struct fi_context context;
	struct fi_cq_err_entry entry = {0};
	TRANSFER(a, b, 8);
	b->paused = true;
	POST(fi_tinject(a->ep, "", 0, b->addr, 7));
	drive_for(0.05);
	/* Reading one entry that is there already makes no progress, so these peeks are its only calls. */
	for (int misses = 0;; misses++) {
		OK(fi_trecvmsg(b->ep, &(struct fi_msg_tagged){.addr = FI_ADDR_UNSPEC, .tag = 7, .context = &context}, FI_PEEK | FI_DISCARD));
		if (fi_cq_read(b->rx_cq, &entry, 1) == 1) {
			CHECK(misses > 0);
			return;
		}
		RETURNS(fi_cq_readerr(b->rx_cq, &entry, 0), 1);
		CHECK_EQ(entry.err, FI_ENOMSG);
		CHECK(misses < 1000000);
	}
}
