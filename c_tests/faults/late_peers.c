/* A peer that was never heard from has time to start, and one that is busy is waited for. */
#include "support.h"

static struct name unused_name(void)
{
	struct node *gone = OPEN_NODE();
	struct name name = name_of(gone);
	close_node(gone);
	return name;
}

TEST(operations_wait_for_a_peer_that_is_yet_to_start, .quick = true)
{
	struct node *node = OPEN_NODE();
	struct name name = unused_name();
	fi_addr_t to = insert_name(node, name);
	char *small = pattern_of(8, 1), *large = pattern_of(MIB, 2), *cancelled = buffer_of(8);
	OK(tagged_send(node, to, small, 8, 1, 0));
	OK(tagged_send(node, to, cancelled, 8, 9, 0));
	OK(tagged_send(node, to, large, MIB, 2, 0));
	drive_for(0.3);
	CHECK_QUIET(node);
	OK(fi_cancel(&node->ep->fid, cancelled));
	AWAIT_ERROR(node, cancelled, FI_ECANCELED);
	struct node *late = OPEN_NODE(.name = &name);
	RECEIVE(late, 8, 1);
	RECEIVE(late, MIB, 2);
	AWAIT(node, small);
	AWAIT(node, large);
	CHECK_EQ(peek(late, FI_ADDR_UNSPEC, 9, 0, 0, late).err, FI_ENOMSG);
}

TEST(a_late_peer_that_speaks_first_gets_what_was_waiting)
{
	struct node *node = OPEN_NODE();
	struct name name = unused_name();
	char *sent = pattern_of(8, 1);
	OK(tagged_send(node, insert_name(node, name), sent, 8, 1, 0));
	node->paused = true;
	struct node *late = OPEN_NODE(.name = &name);
	char *first = pattern_of(8, 2);
	POST(tagged_send(late, insert_name(late, name_of(node)), first, 8, 2, 0));
	node->paused = false;
	RECEIVE(node, 8, 2);
	RECEIVE(late, 8, 1);
	AWAIT(node, sent);
	AWAIT(late, first);
}

static void start_late(struct peer parent, void *name)
{
	sleep_for(0.4);
	RECEIVE(OPEN_NODE(.name = name), 8, 1);
	barrier(parent);
}

TEST(a_sleeping_sender_goes_on_dialling)
{
	struct name name = unused_name();
	struct peer late = start_peer(start_late, &name);
	struct node *node = OPEN_NODE(.wait = FI_WAIT_UNSPEC);
	struct fi_cq_tagged_entry entry;
	OK(tagged_send(node, insert_name(node, name), pattern_of(8, 1), 8, 1, 0));
	RETURNS(fi_cq_sread(node->tx_cq, &entry, 1, NULL, 1000 * scaled(PROMPTLY)), 1);
	barrier(late);
	join_peer(late);
}

TEST(the_time_is_a_setting_and_is_given_once)
{
	setenv("FI_CONNECT_TIMEOUT", "1", 1);
	struct node *node = OPEN_NODE();
	fi_addr_t to = insert_name(node, unused_name());
	double start = now();
	CHECK_EQ(refused_send(node, to).err, FI_ECONNREFUSED);
	CHECK(now() - start >= 1);
	/* An inject is told to retry while the peer has time, and is then refused for good. */
	if (!provider_is("verbs"))
		RETURNS(fi_tinject(node->ep, "", 0, to, 1), -FI_ECONNREFUSED);
}

static void start_late_on_far_host(struct peer parent, void *argument)
{
	(void)argument;
	move_to_far_host(parent);
	run_command("ip address flush dev cable");
	barrier(parent);
	barrier(parent);
	run_command("ip address add " FAR_HOST "/24 dev cable");
	barrier(parent);
	struct node *node = OPEN_NODE(.host = FAR_HOST, .service = "7000");
	char *received = buffer_of(100);
	for (uint64_t tag = 0; tag < 3; tag++) {
		POST(fi_trecv(node->ep, received, 100, NULL, FI_ADDR_UNSPEC, 0, ~0ull, received));
		CHECK_EQ(AWAIT(node, received).tag, tag);
		CHECK_PATTERN(received, 100, tag);
	}
	barrier(parent);
}

static void inject_to_nobody(struct peer parent, void *closes)
{
	move_to_far_host(parent);
	struct node *node = OPEN_NODE(.host = FAR_HOST);
	fi_addr_t to;
	RETURNS(fi_av_insertsvc(node->av, NEAR_HOST, "7000", &to, 0, NULL), 1);
	/* The refusal comes only once the near host has answered ARP, which it does a second later. */
	barrier(parent);
	OK(fi_tinject(node->ep, "", 0, to, 1));
	barrier(parent);
	if (closes)
		close_node(node);
	forget_all_nodes();
	exit(EXIT_SUCCESS);
}

static void lose_an_inject_to_nobody(bool closes)
{
	require_isolation();
	setenv("FI_LINGER", "2000", 1);
	capture_stderr();
	struct peer sender = start_peer(inject_to_nobody, (void *)closes);
	connect_far_host(sender);
	run_command("ip address flush to " NEAR_HOST);
	barrier(sender);
	barrier(sender);
	run_command("ip address add " NEAR_HOST "/24 dev cable");
	join_peer(sender);
	CHECK_CONTAINS(captured_stderr(), " are lost");
}

TEST(a_close_says_that_an_inject_found_nobody, MAKES_NETWORKS("tcp"))
{
	lose_an_inject_to_nobody(true);
}

TEST(so_does_an_exit, MAKES_NETWORKS("tcp"))
{
	lose_an_inject_to_nobody(false);
}

TEST(what_was_written_before_a_refusal_came_is_sent_again, MAKES_NETWORKS(IP_PROVIDERS))
{
	require_isolation();
	struct peer late = start_peer(start_late_on_far_host, NULL);
	connect_far_host(late);
	struct node *node = OPEN_NODE(.host = NEAR_HOST);
	fi_addr_t to;
	char *injected = buffer_of(100), *sent = pattern_of(100, 1);
	RETURNS(fi_av_insertsvc(node->av, FAR_HOST, "7000", &to, 0, NULL), 1);
	/* The host refuses only once it has an address, and the sends have been written by then. */
	barrier(late);
	for (uint64_t tag = 0; tag < 3; tag++) {
		fill_pattern(injected, 100, tag);
		OK(tag == 1 ? tagged_send(node, to, sent, 100, tag, 0) : fi_tinject(node->ep, injected, 100, to, tag));
	}
	memset(injected, 0, 100);
	barrier(late);
	drive_for(1.5);
	CHECK_QUIET(node);
	barrier(late);
	AWAIT(node, sent);
	barrier(late);
	join_peer(late);
}

TEST(a_full_backlog_refuses_nobody, MAKES_NETWORKS("hybrid tcp shm"), .seconds = 60)
{
	enum { CALLERS = 6 };
	struct node *nodes[CALLERS + 1];
	require_isolation();
	run_command("echo 2 > /proc/sys/net/core/somaxconn");
	open_group(nodes, CALLERS + 1, &(struct node_spec){0});
	struct node *server = nodes[CALLERS];
	char *sent = pattern_of(8, 1);
	server->paused = true;
	for (int i = 0; i < CALLERS; i++)
		OK(tagged_send(nodes[i], server->addr, sent, 8, 1, 0));
	drive_for(0.3);
	server->paused = false;
	for (int i = 0; i < CALLERS; i++)
		RECEIVE(server, 8, 1);
	for (int i = 0; i < CALLERS; i++)
		AWAIT(nodes[i], sent);
}

TEST(a_caller_that_is_given_the_port_it_dials_does_not_hear_itself, MAKES_NETWORKS(IP_PROVIDERS))
{
	require_isolation();
	setenv("FI_CONNECT_TIMEOUT", "0", 1);
	struct node *node = OPEN_NODE(.host = "127.0.0.1", .service = "7000");
	fi_addr_t to;
	run_command("echo 40000 40000 > /proc/sys/net/ipv4/ip_local_port_range");
	RETURNS(fi_av_insertsvc(node->av, "127.0.0.1", "40000", &to, 0, NULL), 1);
	for (int attempt = 0; attempt < 3; attempt++)
		CHECK_EQ(refused_send(node, to).err, FI_ECONNREFUSED);
	CHECK_EQ(peek(node, FI_ADDR_UNSPEC, 0, ~0ull, 0, node).err, FI_ENOMSG);
	/* Nor is the port left taken. */
	OPEN_NODE(.host = "127.0.0.1", .service = "40000");
}
