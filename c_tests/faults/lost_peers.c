/* A peer that dies fails its own operations, promptly and by name, and nobody else's. */
#include "support.h"

#define CAPS (FI_TAGGED | FI_RMA | FI_DIRECTED_RECV)
#define PLAIN ((struct node_spec){0})

TEST(waiting_sends_fail_and_a_bystander_is_unharmed, .quick = true)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct remote victim = start_remote(node, PLAIN, echo_once);
	struct remote bystander = start_remote(node, PLAIN, echo_once);
	char *sent = buffer_of(16 * MIB + 8), *from_bystander = buffer_of(8);
	echo(node, victim.addr);
	POST(tagged_receive(node, bystander.addr, from_bystander, 8, 2, 0));
	for (int i = 0; i < 8; i++)
		POST(tagged_send(node, victim.addr, sent + i, 16 * MIB, 2, i == 6 ? FI_FENCE : 0));
	drive_for(0.05);
	kill_peer(victim.peer);
	for (int i = 0; i < 8; i++) {
		struct completion done = AWAIT_FAILURE(node, sent + i, victim.name);
		CHECK(means_peer_is_gone(done.err));
		CHECK_EQ(done.flags, FI_TAGGED | FI_SEND);
	}
	CHECK(means_peer_is_gone(refused_send(node, victim.addr).err));
	echo(node, bystander.addr);
	CHECK_QUIET(node);
	dismiss_remote(bystander);
}

TEST(directed_receives_fail_and_open_ones_stay, .quick = true)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct remote victim = start_remote(node, PLAIN, echo_once);
	char *directed = buffer_of(8), *open = buffer_of(8);
	echo(node, victim.addr);
	POST(tagged_receive(node, victim.addr, directed, 8, 1, 0));
	POST(tagged_receive(node, FI_ADDR_UNSPEC, open, 8, 1, 0));
	kill_peer(victim.peer);
	CHECK_EQ(AWAIT_FAILURE(node, directed, victim.name).err, FI_ECONNRESET);
	SEND(node, insert_name(node, name_of(node)), 8, 1);
	AWAIT(node, open);
}

static void compute(struct node *node, struct peer parent)
{
	(void)parent;
	node->paused = true;
}

TEST(a_peer_killed_before_it_answers_the_connection, .quick = true)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct remote victim = start_remote(node, PLAIN, compute);
	char *small = buffer_of(8), *large = buffer_of(MIB), *read = buffer_of(8);
	POST(tagged_send(node, victim.addr, small, 8, 1, FI_DELIVERY_COMPLETE));
	POST(tagged_send(node, victim.addr, large, MIB, 1, 0));
	POST(rma_read(node, victim.addr, read, 8, victim.region.address, victim.region.key, 0));
	CHECK_QUIET(node);
	kill_peer(victim.peer);
	AWAIT_FAILURE(node, small, victim.name);
	AWAIT_FAILURE(node, large, victim.name);
	AWAIT_FAILURE(node, read, victim.name);
}

TEST(an_address_where_nobody_listens, .quick = true)
{
	setenv("FI_CONNECT_TIMEOUT", "1", 1);
	struct node *node = OPEN_NODE(), *gone = OPEN_NODE();
	fi_addr_t addr = insert_name(node, name_of(gone));
	close_node(gone);
	for (int attempt = 0; attempt < 3; attempt++)
		CHECK_EQ(refused_send(node, addr).err, FI_ECONNREFUSED);
}

TEST(a_peer_that_closes_fails_what_it_had_not_taken)
{
	OPEN_PAIR(a, b);
	struct name name = name_of(b);
	char *sent = buffer_of(8 * MIB);
	POST(tagged_send(a, b->addr, sent, 8 * MIB, 1, 0));
	AWAIT_ARRIVAL(b, 1);
	close_node(b);
	CHECK(means_peer_is_gone(AWAIT_FAILURE(a, sent, name).err));
}

enum { STREAMED = 4 * MIB };

static void send_until_killed(struct node *node, struct peer parent)
{
	char *sent = pattern_of(STREAMED, 1);
	SEND(node, 0, 8, 2);
	barrier(parent);
	for (;;) {
		POST(tagged_send(node, 0, sent, STREAMED, 1, 0));
		AWAIT(node, sent);
	}
}

static void kill_senders_mid_message(void)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	char *received = buffer_of(STREAMED);
	for (int rounds = 0; rounds < 40; rounds += 1 + rounds / 2) {
		struct remote victim = start_remote(node, PLAIN, send_until_killed);
		RECEIVE(node, 8, 2);
		barrier(victim.peer);
		AWAIT_ARRIVAL(node, 1);
		memset(received, 0, STREAMED);
		POST(tagged_receive(node, victim.addr, received, STREAMED, 1, 0));
		for (int i = 0; i < rounds; i++)
			drive();
		kill_peer(victim.peer);
		struct completion done;
		WAIT_WITHIN(PROMPTLY, take_completion(node, received, &done));
		if (done.err)
			CHECK(means_peer_is_gone(done.err));
		else
			CHECK_PATTERN(received, STREAMED, 1);
		/* The next message may have been announced, and can never be completed. */
		CHECK(means_peer_is_gone(refused_send(node, victim.addr).err));
		while (!peek(node, FI_ADDR_UNSPEC, 1, 0, FI_DISCARD, node).err)
			;
	}
}

TEST(a_sender_killed_mid_message)
{
	kill_senders_mid_message();
}

TEST(a_sender_killed_mid_message_without_cross_process_copy, TESTS_SHM)
{
	setenv("FI_SHM_DISABLE_CMA", "1", 1);
	kill_senders_mid_message();
}

static void announce_two(struct node *node, struct peer parent)
{
	for (uint64_t tag = 1; tag <= 2; tag++)
		POST(tagged_send(node, 0, pattern_of(8 * MIB, tag), 8 * MIB, tag, 0));
	(void)parent;
}

TEST(a_message_claimed_from_a_dead_sender_fails)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct remote victim = start_remote(node, PLAIN, announce_two);
	struct fi_context claim;
	struct iovec into = {buffer_of(8 * MIB), 8 * MIB};
	AWAIT_ARRIVAL(node, 2);
	OK(peek(node, victim.addr, 1, 0, FI_CLAIM, &claim).err);
	kill_peer(victim.peer);
	refused_send(node, victim.addr);
	POST(fi_trecvmsg(node->ep, &(struct fi_msg_tagged){&into, NULL, 1, .context = &claim}, FI_CLAIM));
	AWAIT_FAILURE(node, &claim, victim.name);
}

TEST(a_target_killed_mid_read_and_write)
{
	enum { LEN = 2 * MIB, COUNT = REMOTE_REGION_SIZE / LEN };
	struct node *node = OPEN_NODE(.caps = CAPS);
	char *local = buffer_of(REMOTE_REGION_SIZE);
	for (int finished = 0; finished < 4; finished++) {
		struct remote victim = start_remote(node, PLAIN, echo_once);
		int failures = 0;
		echo(node, victim.addr);
		for (size_t i = 0; i < COUNT; i++) {
			if (i == COUNT - 1) {
				for (int j = 0; j < finished; j++)
					AWAIT(node, ANY_CONTEXT);
				stop_peer(victim.peer);
			}
			POST((i % 2 ? rma_write : rma_read)(node, victim.addr, local + i * LEN, LEN,
							    victim.region.address + i * LEN, victim.region.key,
							    i % 2 ? FI_DELIVERY_COMPLETE : 0));
		}
		kill_peer(victim.peer);
		for (int i = finished; i < COUNT; i++) {
			struct completion done;
			WAIT_WITHIN(PROMPTLY, take_completion(node, ANY_CONTEXT, &done));
			CHECK(!done.err || means_peer_is_gone(done.err));
			failures += !!done.err;
		}
		CHECK(failures);
	}
}

static void read_and_write_until_killed(struct node *node, struct peer parent)
{
	struct region target;
	char *local = pattern_of(2 * STREAMED, 1);
	HEAR(parent, target);
	for (;;) {
		POST(rma_write(node, 0, local, STREAMED, target.address, target.key, 0));
		POST(rma_read(node, 0, local + STREAMED, STREAMED, target.address, target.key, 0));
		AWAIT(node, local);
		AWAIT(node, local + STREAMED);
	}
}

TEST(an_initiator_killed_mid_read_and_write_leaves_the_region_free)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	for (int round = 0; round < 5; round++) {
		struct region region = register_region(node, buffer_of(STREAMED), STREAMED, REMOTE_ACCESS);
		struct remote victim = start_remote(node, PLAIN, read_and_write_until_killed);
		TELL(victim.peer, region);
		WAIT_UNTIL(*(volatile char *)region.bytes);
		drive_for(round * 0.003);
		kill_peer(victim.peer);
		WAIT_WITHIN(PROMPTLY, !fi_close(&region.mr->fid));
		CHECK_QUIET(node);
	}
}

static void send_last_words(struct node *node, struct peer parent)
{
	for (uint64_t tag = 0; tag < 20; tag++) {
		char *sent = pattern_of(100, tag);
		POST(tagged_send(node, 0, sent, 100, tag, FI_TRANSMIT_COMPLETE));
		AWAIT(node, sent);
	}
	barrier(parent);
}

TEST(what_a_peer_sent_before_it_died_can_still_be_received)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct remote victim = start_remote(node, PLAIN, send_last_words);
	char *received = buffer_of(100);
	barrier(victim.peer);
	kill_peer(victim.peer);
	refused_send(node, victim.addr);
	for (uint64_t tag = 0; tag < 20; tag++) {
		POST(tagged_receive(node, victim.addr, received, 100, tag, 0));
		AWAIT(node, received);
		CHECK_PATTERN(received, 100, tag);
	}
}

static void speak_first(struct node *node, struct peer parent)
{
	SEND(node, 0, 8, 1);
	echo_once(node, parent);
}

TEST(the_same_address_works_after_a_restart, .quick = true)
{
	struct node *node = OPEN_NODE(.caps = CAPS | FI_SOURCE);
	struct remote first = start_remote(node, PLAIN, echo_once), remote = first;
	char *received = buffer_of(8);
	echo(node, first.addr);
	for (int restart = 0; restart < 6; restart++) {
		bool noticed = restart % 2, it_speaks_first = restart / 2 % 2;
		note("restart %d", restart);
		kill_peer(remote.peer);
		if (noticed)
			refused_send(node, first.addr);
		node->paused = true;
		remote = start_remote(node, (struct node_spec){.name = &first.name},
				      it_speaks_first ? speak_first : echo_once);
		node->paused = false;
		CHECK(!memcmp(remote.name.bytes, first.name.bytes, first.name.len));
		if (it_speaks_first) {
			POST(tagged_receive(node, FI_ADDR_UNSPEC, received, 8, 1, 0));
			CHECK_EQ(AWAIT(node, received).source, first.addr);
		} else {
			/* A send to the old process may fail; this gives the library time to see it go. */
			drive_for(scaled(0.05));
		}
		echo(node, first.addr);
	}
	dismiss_remote(remote);
}

static void die_soon(struct node *node, struct peer parent)
{
	echo_once(node, parent);
	barrier(parent);
	sleep_for(0.2);
	_exit(EXIT_SUCCESS);
}

TEST(a_death_wakes_a_sleeping_reader)
{
	struct node *node = OPEN_NODE(.caps = CAPS, .wait = FI_WAIT_UNSPEC);
	struct remote victim = start_remote(node, PLAIN, die_soon);
	struct fi_cq_tagged_entry entry;
	echo(node, victim.addr);
	POST(tagged_receive(node, victim.addr, &entry, 0, 1, 0));
	node->unread = true;
	barrier(victim.peer);
	double start = now();
	RETURNS(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 2000 * scaled(PROMPTLY)), -FI_EAVAIL);
	CHECK(now() - start < scaled(PROMPTLY));
	node->unread = false;
	AWAIT_FAILURE(node, &entry, victim.name);
	join_peer(victim.peer);
}

TEST(a_late_answer_of_the_old_peer_does_not_evict_the_new_one, TESTS_SHM)
{
	struct node *nodes[3];
	open_group(nodes, 3, &(struct node_spec){0});
	struct node *server = nodes[0], *old = nodes[1], *other = nodes[2];
	struct name name = name_of(old);
	char byte = 0, *sent = buffer_of(8), *received = buffer_of(8);
	server->paused = true;
	OK(fi_tinject(server->ep, &byte, 1, old->addr, 9));
	/* This call makes the server look at its listener before it reads the old peer's answer. */
	OK(fi_tinject(other->ep, &byte, 1, server->addr, 9));
	AWAIT_ARRIVAL(old, 9);
	close_node(old);

	struct node *new = OPEN_NODE(.name = &name);
	fi_addr_t to = insert_name(new, name_of(server));
	POST(tagged_send(new, to, sent, 8, 1, FI_COMPLETION | FI_MATCH_COMPLETE));
	server->paused = false;
	AWAIT_ARRIVAL(server, 1);
	CHECK_QUIET(new);
	POST(tagged_receive(server, FI_ADDR_UNSPEC, received, 8, 1, FI_COMPLETION));
	AWAIT(server, received);
	AWAIT(new, sent);
}

TEST(a_lost_peer_is_named_once_although_nothing_fails)
{
	unsetenv("FI_LOG_LEVEL");
	struct node *node = OPEN_NODE();
	struct remote gone = start_remote(node, (struct node_spec){0}, echo_once);
	struct remote done = start_remote(node, (struct node_spec){0}, echo_once);
	echo(node, gone.addr);
	echo(node, done.addr);
	char name[KIB];
	fi_av_straddr(node->av, gone.name.bytes, name, &(size_t){sizeof name});
	capture_stderr();
	dismiss_remote(done);
	kill_peer(gone.peer);
	drive_for(scaled(0.5));
	for (int i = 0; i < 3; i++)
		refused_send(node, gone.addr);
	const char *told = captured_stderr();
	CHECK_CONTAINS(told, "lost the peer");
	CHECK_CONTAINS(told, name);
	CHECK(strchr(told, '\n') == strrchr(told, '\n'));
}
