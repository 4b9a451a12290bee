/* Unexpected messages have one bound for the endpoint. Past it senders wait, and nothing is dropped. */
#include "support.h"

#include <sys/resource.h>

enum { LEN = 8192 };

/* Sends that wait for delivery, until one is held up. Gives how many were delivered. */
static size_t deliver_until_held(struct node *from, fi_addr_t to, char *sent, uint64_t tag, size_t most)
{
	struct completion done;
	for (size_t count = 0; count < most; count++) {
		POST(tagged_send(from, to, sent, LEN, tag, FI_DELIVERY_COMPLETE));
		for (double end = now() + scaled(0.3); !take_completion(from, sent, &done); drive())
			if (now() > end)
				return count;
		OK(done.err);
	}
	return most;
}

/* Fills the receiver's bound with messages of tag 1, and leaves one more waiting. */
static size_t fill(struct node *from, struct node *to, char *sent)
{
	TRANSFER(from, to, 8);
	for (size_t count = 0;; count++) {
		struct completion done;
		CHECK(count < 200);
		/* An inject's flag keeps the payload travelling with its header. */
		POST(tagged_send(from, to->addr, sent, 4000, 1, FI_INJECT | FI_DELIVERY_COMPLETE));
		for (double end = now() + scaled(0.3); !take_completion(from, sent, &done); drive())
			if (now() > end)
				return count + 1;
		OK(done.err);
	}
}

TEST(a_million_small_sends_may_come_before_their_receives, .seconds = 180)
{
#ifdef __SANITIZE_ADDRESS__
	/* A million would take the sanitizer minutes. */
	enum { COUNT = 100 * 1000, BATCH = 1000 };
#else
	enum { COUNT = 1000 * 1000, BATCH = 1000 };
#endif
	static uint64_t numbers[BATCH];
	OPEN_PAIR(a, b);
	for (uint64_t i = 0; i < COUNT; i++)
		POST(fi_tinject(a->ep, &i, sizeof i, b->addr, 1));
	TRANSFER(a, b, 8);
	for (uint64_t first = 0; first < COUNT; first += BATCH) {
		for (int i = 0; i < BATCH; i++)
			POST(fi_trecv(b->ep, &numbers[i], 8, NULL, FI_ADDR_UNSPEC, 1, 0, b));
		for (int i = 0; i < BATCH; i++) {
			AWAIT(b, b);
			CHECK_EQ(numbers[i], first + i);
		}
	}
}

TEST(more_than_65536_larger_sends_may_wait_for_their_receives, .seconds = 90)
{
	enum { COUNT = 70000, SIZE = 2048 };
	OPEN_PAIR(a, b);
	char *sent = pattern_of(SIZE, 1), *received = buffer_of(SIZE);
	for (int i = 0; i < COUNT; i++)
		POST(fi_tsend(a->ep, sent, SIZE, NULL, b->addr, 1, sent));
	POST(fi_tinject(a->ep, "", 0, b->addr, 2));
	AWAIT_ARRIVAL(b, 2);
	for (int i = 0; i < COUNT; i++)
		POST(fi_trecv(b->ep, received, SIZE, NULL, FI_ADDR_UNSPEC, 1, 0, received));
	for (int i = 0; i < COUNT; i++) {
		AWAIT(a, sent);
		CHECK_EQ(AWAIT(b, received).len, SIZE);
	}
	CHECK_PATTERN(received, SIZE, 1);
}

TEST(the_bound_holds_for_all_peers_together_and_says_so, .seconds = 90)
{
	enum { SENDERS = 12, EACH = 400, SIZE = 4000 };
	struct node *nodes[SENDERS + 1];
	setenv("FI_UNEXPECTED_LIMIT", "2M", 1);
	setenv("FI_STATS", "1", 1);
	capture_stderr();
	open_group(nodes, SENDERS + 1, &(struct node_spec){.caps = FI_TAGGED | FI_DIRECTED_RECV});
	struct node *server = nodes[SENDERS];
	char *sent = buffer_of(SIZE), *received = buffer_of(SIZE);
	for (uint64_t i = 0; i < SENDERS * EACH; i++) {
		fill_pattern(sent, SIZE, i);
		if (provider_is("verbs") && i == SENDERS * 50)
			break;
		POST(fi_tinject(nodes[i % SENDERS]->ep, sent, SIZE, server->addr, 1));
	}
	drive_for(0.1);
	/* The last sender first, although the others' messages fill the bound. */
	for (int sender = SENDERS; sender--;)
		for (uint64_t i = 0; i < (provider_is("verbs") ? 50 : EACH); i++) {
			POST(tagged_receive(server, nodes[sender]->addr, received, SIZE, 1, 0));
			AWAIT(server, received);
			CHECK_PATTERN(received, SIZE, i * SENDERS + sender);
		}
	close_node(server);
	const char *log = captured_stderr(), *peak = strstr(log, "unexpected peak");
	size_t bytes = 0;
	CHECK_CONTAINS(log, "fill FI_UNEXPECTED_LIMIT");
	CHECK(peak && sscanf(peak, "unexpected peak: messages %*u, bytes %zu", &bytes) == 1);
	CHECK(bytes > MIB && bytes <= 2 * MIB);
}

TEST(a_held_message_is_found_by_a_peek_and_by_a_receive, .quick = true)
{
	struct node *nodes[3];
	setenv("FI_UNEXPECTED_LIMIT", "64k", 1);
	open_group(nodes, 3, &(struct node_spec){0});
	struct node *server = nodes[0], *filler = nodes[1], *late = nodes[2];
	char *sent = pattern_of(4000, 1), *other = buffer_of(4000);
	size_t count = fill(filler, server, sent);
	for (uint64_t tag = 2; tag <= 3; tag++) {
		fill_pattern(other, 4000, tag);
		POST(tagged_send(late, server->addr, other, 4000, tag, FI_INJECT | FI_DELIVERY_COMPLETE));
		CHECK_QUIET(late);
		if (tag == 2)
			CHECK_EQ(AWAIT_ARRIVAL(server, tag).len, 4000);
		RECEIVE(server, 4000, tag);
		AWAIT(late, other);
	}
	while (count--)
		RECEIVE(server, 4000, 1);
	AWAIT(filler, sent);
}

TEST(a_peer_that_closes_while_it_is_held_fails_our_sends_and_loses_nothing, .quick = true)
{
	setenv("FI_UNEXPECTED_LIMIT", "64k", 1);
	OPEN_PAIR(server, client);
	struct name name = name_of(client);
	fi_addr_t client_address = client->addr;
	char *sent = pattern_of(4000, 1), *unmatched = buffer_of(2 * MIB);
	size_t count = fill(client, server, sent);
	for (int i = 0; i < 3; i++, count++)
		POST(fi_tinject(client->ep, sent, 4000, server->addr, 1));
	close_node(client);
	drive_for(scaled(0.05));
	POST(tagged_send(server, client_address, unmatched, 2 * MIB, 5, 0));
	AWAIT_FAILURE(server, unmatched, name);
	while (count--)
		RECEIVE(server, 4000, 1);
}

TEST(a_matched_message_and_answers_get_past_held_ones)
{
	setenv("FI_UNEXPECTED_LIMIT", "64k", 1);
	setenv("FI_SHM_DISABLE_CMA", "1", 1);
	OPEN_PAIR(server, client, .caps = FI_TAGGED | FI_RMA);
	struct region region = new_region(client, 8, REMOTE_ACCESS);
	char *sent = pattern_of(4000, 1), *large = pattern_of(2 * MIB, 2), read[8];
	TRANSFER(client, server, 8);
	POST(tagged_send(client, server->addr, large, 2 * MIB, 2, 0));
	size_t count = fill(client, server, sent);
	RECEIVE(server, 2 * MIB, 2);
	AWAIT(client, large);
	POST(fi_tinject(client->ep, sent, 4000, server->addr, 1));
	drive_for(0.02);
	POST(rma_read(server, client->addr, read, 8, region.address, region.key, 0));
	AWAIT(server, read);
	for (count++; count--;)
		RECEIVE(server, 4000, 1);
	AWAIT(client, sent);
}

/* Clients send and close, until one is held up. Every message that was delivered can be received. */
static void gather_late(const char *limit)
{
	enum { EACH = 8, MOST_CLIENTS = 40 };
	size_t delivered[MOST_CLIENTS], clients = 0;
	char *sent = buffer_of(LEN);
	setenv(limit, "1M", 1);
	struct node *server = OPEN_NODE();
	do {
		CHECK(clients < MOST_CLIENTS);
		struct node *client = OPEN_NODE(.domain_of = server);
		fill_pattern(sent, LEN, clients);
		delivered[clients] = deliver_until_held(client, insert_name(client, name_of(server)), sent, clients, EACH);
		close_node(client);
		drive_for(0.02);
	} while (delivered[clients++] == EACH);
	CHECK(clients > 6);
	while (clients--)
		while (delivered[clients]--)
			RECEIVE(server, LEN, clients);
}

TEST(delivered_messages_outlive_their_senders_at_the_bound)
{
	gather_late("FI_UNEXPECTED_LIMIT");
}

TEST(the_orphan_limit_holds_senders_back_too)
{
	gather_late("FI_ORPHAN_LIMIT");
}

static void inject_many(struct node *node, struct peer parent)
{
	char *sent = pattern_of(4000, 1);
	size_t count;
	HEAR(parent, count);
	while (count--)
		POST(fi_tinject(node->ep, sent, 4000, 0, 1));
	SEND(node, 0, 8, 2);
}

TEST(the_memory_goes_back_once_the_messages_are_received, .seconds = 90)
{
	struct node *node = OPEN_NODE();
	struct remote sender = start_remote(node, (struct node_spec){0}, inject_many);
	size_t count = provider_is("verbs") ? 10000 : 25000, before = resident_bytes();
	char *received = buffer_of(4000);
	TELL(sender.peer, count);
	RECEIVE(node, 8, 2);
	CHECK(resident_bytes() > before + count * 4000);
	for (size_t i = 0; i < count; i++) {
		POST(tagged_receive(node, FI_ADDR_UNSPEC, received, 4000, 1, 0));
		AWAIT(node, received);
	}
	dismiss_remote(sender);
	CHECK(resident_bytes() < before + 16 * MIB);
}

/* The sanitizer reserves terabytes of address space. */
#ifndef __SANITIZE_ADDRESS__
TEST(a_receiver_that_runs_out_of_address_space_holds_senders_back, .seconds = 90)
{
	struct node *node = OPEN_NODE();
	struct remote sender = start_remote(node, (struct node_spec){0}, inject_many);
	size_t count = 30000;
	char *received = buffer_of(4000);
	rlim_t limit = mapped_bytes() + 96 * MIB;
	capture_stderr();
	SYSTEM(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}));
	TELL(sender.peer, count);
	for (size_t seen = 0; seen + MIB < resident_bytes(); drive_for(scaled(0.5)))
		seen = resident_bytes();
	CHECK_CONTAINS(captured_stderr(), "fill the memory that this process may have");
	while (count--) {
		POST(tagged_receive(node, FI_ADDR_UNSPEC, received, 4000, 1, 0));
		AWAIT(node, received);
	}
	CHECK_PATTERN(received, 4000, 1);
	RECEIVE(node, 8, 2);
	dismiss_remote(sender);
}

static void leave_backlog(struct node *node, struct peer parent)
{
	char *sent = buffer_of(4000);
	size_t count;
	SEND(node, 0, 8, 2);
	HEAR(parent, count);
	for (size_t i = 0; i < count; i++) {
		fill_pattern(sent, 4000, i);
		POST(fi_tinject(node->ep, sent, 4000, 0, 1));
	}
	barrier(parent);
}

TEST(a_peers_backlog_is_read_with_no_room_to_map_it, ONLY_ON("hybrid shm", "only shm maps a backlog"))
{
	enum { COUNT = 5000 };
	struct node *node = OPEN_NODE();
	struct remote sender = start_remote(node, (struct node_spec){0}, leave_backlog);
	char *received = buffer_of(4000);
	RECEIVE(node, 8, 2);
	for (size_t i = 0; i < COUNT; i++)
		POST(tagged_receive(node, FI_ADDR_UNSPEC, received, 4000, 1, 0));
	node->paused = true;
	size_t count = COUNT;
	TELL(sender.peer, count);
	barrier(sender.peer);
	rlim_t limit = mapped_bytes() + 8 * MIB;
	SYSTEM(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}));
	node->paused = false;
	for (size_t i = 0; i < COUNT; i++)
		AWAIT(node, received);
	CHECK_PATTERN(received, 4000, COUNT - 1);
	dismiss_remote(sender);
}

static void be_refused(struct node *node, struct peer parent)
{
	barrier(parent);
	CHECK_EQ(refused_send(node, 0).err, FI_ECONNREFUSED);
	barrier(parent);
}

TEST(a_new_peer_does_not_get_the_last_of_the_address_space, ONLY_ON("shm", "it has no other link"))
{
	struct node *node = OPEN_NODE();
	struct remote caller = start_remote(node, (struct node_spec){0}, be_refused);
	rlim_t limit = mapped_bytes() + 8 * MIB;
	SYSTEM(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}));
	barrier(caller.peer);
	barrier(caller.peer);
	dismiss_remote(caller);
}
#endif
