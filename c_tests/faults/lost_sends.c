/* A send that completed arrives, or the next operation to that peer fails. */
#include "support.h"

#include <netinet/in.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>

static void echo_and_compute(struct node *node, struct peer parent)
{
	echo_once(node, parent);
	node->paused = true;
	barrier(parent);
}

static struct remote lose_a_send(struct node *node)
{
	struct remote victim = start_remote(node, (struct node_spec){0}, echo_and_compute);
	echo(node, victim.addr);
	barrier(victim.peer);
	SEND(node, victim.addr, 8, 5);
	drive_for(0.02);
	kill_peer(victim.peer);
	drive_for(scaled(0.1));
	return victim;
}

static void lose_sends_with_a_peer(bool inject)
{
	struct node *node = OPEN_NODE();
	struct remote victim = lose_a_send(node);
	char *sent = buffer_of(8);
	struct remote successor = start_remote(node, (struct node_spec){.name = &victim.name}, echo_once);
	if (inject) {
		RETURNS(fi_tinject(node->ep, sent, 8, victim.addr, 5), -FI_ECONNRESET);
	} else {
		OK(tagged_send(node, victim.addr, sent, 8, 5, 0));
		CHECK_CONTAINS(AWAIT_FAILURE(node, sent, victim.name).text, "sends that had completed may be lost");
	}
	echo(node, victim.addr);
	dismiss_remote(successor);
}

TEST(the_next_send_fails_although_the_peer_is_back, .quick = true)
{
	lose_sends_with_a_peer(false);
}

TEST(so_does_the_next_inject)
{
	lose_sends_with_a_peer(true);
}

static void ask_once(struct node *node, struct peer parent)
{
	(void)parent;
	SEND(node, 0, 8, 6);
	RECEIVE(node, 8, 7);
}

TEST(a_successor_that_calls_is_answered_and_the_user_hears_of_the_loss)
{
	struct node *node = OPEN_NODE();
	struct remote victim = lose_a_send(node);
	capture_stderr();
	struct remote successor = start_remote(node, (struct node_spec){.name = &victim.name}, ask_once);
	RECEIVE(node, 8, 6);
	SEND(node, victim.addr, 8, 7);
	CHECK_CONTAINS(captured_stderr(), "sends that had completed may be lost");
	dismiss_remote(successor);
}

TEST(the_next_send_fails_after_a_close_that_left_sends_unread)
{
	OPEN_PAIR(a, b);
	struct name name = name_of(b);
	fi_addr_t to = b->addr;
	TRANSFER(a, b, 8);
	b->paused = true;
	SEND(a, to, 8, 5);
	drive_for(scaled(0.02));
	close_node(b);
	drive_for(scaled(0.1));
	b = OPEN_NODE(.name = &name);
	CHECK_EQ(refused_send(a, to).err, FI_ECONNRESET);
	check_transfer(HERE, a, to, b, 8);
}

/* Resets this process's connections to a port, as a firewall would. */
static void reset_connections_to(struct name name)
{
	int count = 0;
	for (int fd = 3; fd < 256; fd++) {
		struct sockaddr_in other, *wanted = (void *)name.bytes;
		socklen_t len = sizeof other;
		if (!getpeername(fd, (void *)&other, &len) && other.sin_family == AF_INET && other.sin_port == wanted->sin_port)
			count += !connect(fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr));
	}
	CHECK(count);
}

TEST(a_reset_that_is_not_resumed_is_reported_although_the_peer_has_called_again,
     ONLY_ON("tcp", "it resets a socket"))
{
	setenv("FI_TCP_RESUME", "0", 1);
	OPEN_PAIR(a, b);
	char *sent = pattern_of(4000, 1), *first = pattern_of(8, 2);
	TRANSFER(a, b, 8);
	b->paused = true;
	for (int i = 0; i < 300; i++)
		POST(fi_tinject(a->ep, sent, 4000, b->addr, 1));
	reset_connections_to(name_of(b));
	b->paused = false;
	drive_for(scaled(0.1));
	do
		POST(tagged_send(b, a->addr, first, 8, 2, FI_DELIVERY_COMPLETE));
	while (AWAIT_END(b, first).err);
	RECEIVE(a, 8, 2);
	CHECK(refused_send(a, b->addr).err);
	TRANSFER(a, b, 8);
}

TEST(a_new_connection_does_not_overtake_what_the_old_one_left, ONLY_ON("tcp", "it resets a socket"))
{
	enum { COUNT = 100, SIZE = 100 };
	setenv("FI_TCP_RESUME", "0", 1);
	setenv("FI_UNEXPECTED_LIMIT", "8k", 1);
	OPEN_PAIR(a, b);
	char *sent = buffer_of(SIZE), *received = buffer_of(SIZE);
	TRANSFER(a, b, 8);
	for (uint64_t tag = 0; tag < COUNT; tag++)
		SEND(a, b->addr, SIZE, tag);
	drive_for(scaled(0.05));
	reset_connections_to(name_of(b));
	refused_send(a, b->addr);
	POST(tagged_send(a, b->addr, sent, SIZE, COUNT, 0));
	drive_for(scaled(0.05));
	for (uint64_t tag = 0; tag <= COUNT; tag++) {
		POST(fi_trecv(b->ep, received, SIZE, NULL, FI_ADDR_UNSPEC, 0, ~0ull, received));
		CHECK_EQ(AWAIT(b, received).tag, tag);
	}
	AWAIT(a, sent);
}

TEST(a_send_that_the_peer_has_no_descriptor_for_does_not_complete, DIALS_SOCKETS)
{
	OPEN_PAIR(a, b);
	char *sent = buffer_of(8);
	b->paused = true;
	OK(tagged_send(a, b->addr, sent, 8, 1, 0));
	CHECK_QUIET(a);
	size_t usual = limit_descriptors(first_free_descriptor());
	b->paused = false;
	CHECK_CONTAINS(AWAIT_ERROR(a, sent, FI_ECONNREFUSED).text, "ulimit -n");
	limit_descriptors(usual);
	TRANSFER(a, b, 8);
}

TEST(no_connection_has_a_time_limit_unless_one_is_asked_for, ONLY_ON("tcp", "it reads socket options"))
{
	OPEN_PAIR(a, b);
	int connections = 0;
	TRANSFER(a, b, 8);
	for (int fd = 3; fd < 256; fd++) {
		struct sockaddr_in other;
		int is_on = 1;
		socklen_t len = sizeof other, size = sizeof is_on;
		if (getpeername(fd, (void *)&other, &len) || other.sin_family != AF_INET)
			continue;
		SYSTEM(getsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &is_on, &size));
		CHECK(!is_on);
		connections++;
	}
	CHECK_EQ(connections, 2);
}

static void ignore(int signal)
{
	(void)signal;
}

TEST(signals_that_restart_nothing_disturb_no_transfer, .seconds = 60)
{
	timer_t timer;
	OPEN_PAIR(a, b);
	SYSTEM(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
	SYSTEM(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}, &timer));
	long period = scaled(1) * (provider_is("verbs") ? 5000000 : 50000);
	SYSTEM(timer_settime(timer, 0, &(struct itimerspec){{0, period}, {0, period}}, NULL));
	for (int round = 0; round < (provider_is("verbs") ? 2 : 30); round++)
		TRANSFER(a, b, 4 * MIB);
	SYSTEM(timer_delete(timer));
}
