/* A long-lived endpoint outlasts whatever connects to it, and sleeps when nothing does. */
#include "support.h"

#include <poll.h>
#include <sys/socket.h>

TEST(stray_connections_are_dropped, DIALS_SOCKETS, .quick = true)
{
	static const char *const greetings[] = {"x", "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "WEFX"};
	OPEN_PAIR(a, b);
	/* The first large message opens the pipe that the endpoint then keeps. */
	TRANSFER(a, b, 8 * MIB);
	size_t descriptors = open_descriptors();
	for (int i = 0; i < 12; i++) {
		int stray = i % 2 || provider_is("shm") ? dial_link(b) : dial_port(name_of(b));
		const char *greeting = greetings[i % COUNT_OF(greetings)];
		if (i < 4) {
			close(stray);
			continue;
		}
		SYSTEM(send(stray, greeting, strlen(greeting), MSG_NOSIGNAL));
		await_hang_up(stray);
	}
	TRANSFER(a, b, MIB);
	WAIT_WITHIN(PROMPTLY, open_descriptors() <= descriptors + 1);
}

static void hold_half_open(struct peer parent, void *server)
{
	(void)server;
	barrier(parent);
	barrier(parent);
}

/* Opens connections that never finish their greeting, and hands them to another process so that
 * they do not count against this one's limit. */
static struct peer hold_silent_connections(struct node *server, int count)
{
	int sockets[count];
	server->paused = true;
	for (int i = 0; i < count; i++) {
		sockets[i] = dial_link(server);
		if (i % 2 && provider_is("tcp"))
			SYSTEM(send(sockets[i], "WE", 2, 0));
	}
	struct peer holder = start_peer(hold_half_open, NULL);
	barrier(holder);
	for (int i = 0; i < count; i++)
		close(sockets[i]);
	server->paused = false;
	return holder;
}

static void knock_until_heard(struct node *node, struct peer parent)
{
	char *knock = pattern_of(8, 1);
	barrier(parent);
	for (double since = 0;; sleep_for(0.05)) {
		ssize_t result = RETRY(tagged_send(node, 0, knock, 8, 1, FI_DELIVERY_COMPLETE));
		if (!result && !AWAIT_END(node, knock).err)
			break;
		keep_waiting(HERE, "the server to accept", &since, WAIT_SECONDS);
	}
}

TEST(half_open_connections_keep_nobody_out, DIALS_SOCKETS)
{
	struct node *server = OPEN_NODE();
	struct remote client = start_remote(server, (struct node_spec){0}, knock_until_heard);
	struct peer holder = hold_silent_connections(server, 100);
	/* Fewer descriptors than there are silent callers. */
	limit_descriptors(open_descriptors() + 30);
	drive_for(0.1);
	barrier(client.peer);
	RECEIVE(server, 8, 1);
	dismiss_remote(client);
	barrier(holder);
	join_peer(holder);
}

static void be_turned_away(struct node *node, struct peer parent)
{
	barrier(parent);
	if (provider_is("verbs")) {
		/* A queue pair takes no descriptor, so there is no need to refuse. */
		POST(tagged_send(node, 0, node, 0, 2, FI_DELIVERY_COMPLETE));
		AWAIT(node, node);
	} else {
		struct completion refusal = refused_send(node, 0);
		CHECK(means_peer_is_gone(refusal.err));
		CHECK_CONTAINS(refusal.text, "descriptors");
	}
	barrier(parent);
	knock_until_heard(node, parent);
}

TEST(out_of_descriptors_a_server_says_so_and_carries_on)
{
	struct node *server = OPEN_NODE();
	struct remote old = start_remote(server, (struct node_spec){0}, echo_once);
	struct remote new = start_remote(server, (struct node_spec){0}, be_turned_away);
	char *read = buffer_of(8);
	POST(tagged_send(server, old.addr, read, 8, 5, FI_DELIVERY_COMPLETE));
	AWAIT(server, read);

	size_t usual = limit_descriptors(100);
	while (dup(STDOUT_FILENO) >= 0)
		;
	barrier(new.peer);
	barrier(new.peer);
	echo(server, old.addr);
	limit_descriptors(usual);
	barrier(new.peer);
	RECEIVE(server, 8, 1);
	dismiss_remote(new);
	dismiss_remote(old);
}

TEST(thousands_of_clients_come_and_go, .seconds = 120)
{
	struct node *server = OPEN_NODE();
	size_t descriptors = 0, resident = 0;
	for (int i = 0; i < 2000; i++) {
		struct node *client = OPEN_NODE(.domain_of = server);
		check_transfer(HERE, client, insert_name(client, name_of(server)), server, 100);
		fi_addr_t back = insert_name(server, name_of(client));
		check_transfer(HERE, server, back, client, i % 50 ? 100 : MIB);
		OK(fi_av_remove(server->av, &back, 1, 0));
		close_node(client);
		if (i == 500) {
			drive_for(0.05);
			descriptors = open_descriptors();
			resident = resident_bytes();
		}
	}
	WAIT_WITHIN(PROMPTLY, open_descriptors() <= descriptors + 1);
	CHECK(resident_bytes() < resident + 4 * MIB);
}

#define UNROUTED_ADDRESS "10.98.0.2"

static void call_from_behind_a_firewall(struct peer parent, void *argument)
{
	(void)argument;
	move_to_far_host(parent);
	run_command("ip address add " UNROUTED_ADDRESS "/32 dev cable");
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA, .host = UNROUTED_ADDRESS);
	struct region region = new_region(node, MIB, REMOTE_ACCESS);
	fill_pattern(region.bytes, MIB, 1);
	SEND(node, meet(parent, node), 8, 1);
	TELL(parent, region);
	echo_once(node, parent);
	barrier(parent);
}

TEST(a_client_that_cannot_be_dialled_is_answered_on_its_own_connection, MAKES_NETWORKS(IP_PROVIDERS))
{
	require_isolation();
	struct peer client = start_peer(call_from_behind_a_firewall, NULL);
	connect_far_host(client);
	struct node *server = OPEN_NODE(.caps = FI_TAGGED | FI_RMA, .host = NEAR_HOST);
	fi_addr_t back = meet(client, server);
	struct region region;
	char *read = buffer_of(MIB);
	RECEIVE(server, 8, 1);
	HEAR(client, region);
	echo(server, back);
	POST(rma_read(server, back, read, MIB, region.address, region.key, 0));
	AWAIT(server, read);
	CHECK_PATTERN(read, MIB, 1);
	barrier(client);
	join_peer(client);
	refused_send(server, back);
}

static void speak_after_a_second(struct node *node, struct peer parent)
{
	barrier(parent);
	sleep_for(1);
	SEND(node, 0, MIB, 1);
}

static void wait_on_descriptor(struct node *node, struct fi_cq_tagged_entry *entry)
{
	struct pollfd readable = {.events = POLLIN};
	OK(fi_control(&node->rx_cq->fid, FI_GETWAIT, &readable.fd));
	while (fi_cq_read(node->rx_cq, entry, 1) != 1)
		if (!fi_trywait(node->fabric, &(struct fid *){&node->rx_cq->fid}, 1))
			CHECK_EQ(poll(&readable, 1, 1000 * scaled(PROMPTLY)), 1);
}

static void wait_in_library(struct node *node, struct fi_cq_tagged_entry *entry)
{
	RETURNS(fi_cq_sread(node->rx_cq, entry, 1, NULL, 1000 * scaled(PROMPTLY)), 1);
}

static void sleep_until_spoken_to(struct node_spec spec, bool connected,
				  void (*wait)(struct node *node, struct fi_cq_tagged_entry *entry))
{
	struct node *node = open_node(&spec);
	struct remote remote = start_remote(node, (struct node_spec){0}, speak_after_a_second);
	struct fi_cq_tagged_entry entry;
	char *received = buffer_of(MIB);
	if (connected) {
		POST(tagged_send(node, remote.addr, received, 8, 5, FI_DELIVERY_COMPLETE));
		AWAIT(node, received);
	}
	POST(tagged_receive(node, FI_ADDR_UNSPEC, received, MIB, 1, 0));
	barrier(remote.peer);
	double before = processor_seconds();
	wait(node, &entry);
	CHECK(processor_seconds() - before < scaled(0.1));
	CHECK_PATTERN(received, MIB, 1);
	dismiss_remote(remote);
}

TEST(waiting_on_the_descriptor_takes_no_processor_time)
{
	sleep_until_spoken_to((struct node_spec){.wait = FI_WAIT_FD}, true, wait_on_descriptor);
}

TEST(the_descriptor_wakes_for_a_new_connection)
{
	sleep_until_spoken_to((struct node_spec){.wait = FI_WAIT_FD}, false, wait_on_descriptor);
}

TEST(a_blocking_read_and_the_progress_thread_take_no_processor_time)
{
	sleep_until_spoken_to((struct node_spec){.wait = FI_WAIT_UNSPEC, .progress = FI_PROGRESS_AUTO},
			      true, wait_in_library);
}

static void drain_when_told(struct node *node, struct peer parent)
{
	barrier(parent);
	node->paused = true;
	barrier(parent);
	barrier(parent);
	node->paused = false;
	for (int i = 0; i < 3000; i++)
		RECEIVE(node, 4096, 1);
}

/* Returns once nothing has woken it for half a second. */
static void fall_sound_asleep(struct node *node)
{
	struct pollfd readable = {.events = POLLIN};
	OK(fi_control(&node->tx_cq->fid, FI_GETWAIT, &readable.fd));
	for (int looks = 0; looks < 1000; looks++) {
		RETURNS(fi_cq_read(node->tx_cq, NULL, 0), -FI_EAGAIN);
		if (!fi_trywait(node->fabric, &(struct fid *){&node->tx_cq->fid}, 1) && !poll(&readable, 1, 500))
			return;
	}
	FAIL("it keeps waking");
}

TEST(a_stalled_sender_sleeps_and_is_woken_by_space)
{
	struct node *node = OPEN_NODE(.wait = FI_WAIT_FD, .selective = true);
	struct remote remote = start_remote(node, (struct node_spec){0}, drain_when_told);
	struct fi_cq_tagged_entry entry;
	char *sent = pattern_of(4096, 1);
	/* So that it is the lack of space that stalls it, not a connection that is yet to be made. */
	POST(tagged_send(node, remote.addr, sent, 0, 2, FI_COMPLETION | FI_DELIVERY_COMPLETE));
	AWAIT(node, sent);
	barrier(remote.peer);
	barrier(remote.peer);
	for (int i = 1; i <= 3000; i++)
		POST(tagged_send(node, remote.addr, sent, 4096, 1,
				 i < 3000 ? 0 : FI_COMPLETION | FI_MATCH_COMPLETE));
	double before = processor_seconds();
	fall_sound_asleep(node);
	node->paused = true;
	barrier(remote.peer);
	wait_on_descriptor(node, &entry);
	/* An emulated RDMA device bills its own work to the sender. */
	CHECK(processor_seconds() - before < scaled(0.5) || provider_is("verbs"));
	node->paused = false;
	dismiss_remote(remote);
}
