/* A slow peer is waited for; an unreachable host is not. */
#include "support.h"

enum { BACKLOG = 3000, LEN = 4000 };

static void take_backlog(struct node *node, struct peer parent)
{
	node->paused = true;
	barrier(parent);
	node->paused = false;
	/* All at once: past the credit each is a round trip, which is slow on a busy machine. */
	char *slots = buffer_of(BACKLOG * LEN);
	for (int i = 0; i < BACKLOG; i++)
		POST(fi_trecv(node->ep, slots + i * LEN, LEN, NULL, FI_ADDR_UNSPEC, 1, 0, node));
	for (int i = 0; i < BACKLOG; i++)
		CHECK_EQ(AWAIT(node, node).len, LEN);
	for (int i = 0; i < BACKLOG; i++)
		CHECK_PATTERN(slots + i * LEN, LEN, 1);
}

/* Enough to fill every buffer on the way, so that tcp sees a closed window for the whole time. */
static void outlast_a_stop(bool connected)
{
	setenv("FI_TCP_KEEPALIVE", "1", 1);
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA);
	struct remote slow = start_remote(node, (struct node_spec){0}, take_backlog);
	char *sent = pattern_of(LEN, 1), *read = buffer_of(8);
	if (connected) {
		barrier(slow.peer);
		POST(rma_read(node, slow.addr, read, 8, slow.region.address, slow.region.key, 0));
		AWAIT(node, read);
	}
	stop_peer(slow.peer);
	for (int i = 0; i < BACKLOG; i++)
		POST(tagged_send(node, slow.addr, sent, LEN, 1, FI_DELIVERY_COMPLETE));
	drive_for(3.5);
	CHECK_QUIET(node);
	resume_peer(slow.peer);
	if (!connected)
		barrier(slow.peer);
	for (int i = 0; i < BACKLOG; i++)
		AWAIT(node, sent);
	dismiss_remote(slow);
}

TEST(a_stopped_peer_is_not_declared_dead)
{
	outlast_a_stop(true);
}

TEST(a_peer_that_is_slow_to_answer_the_connection_is_not_declared_dead)
{
	outlast_a_stop(false);
}

static void echo_twice(struct node *node, struct peer parent)
{
	echo_once(node, parent);
	echo_once(node, parent);
}

TEST(a_deadline_fails_a_stopped_peer_but_not_a_live_one)
{
	setenv("FI_PEER_TIMEOUT", "1", 1);
	struct node *node = OPEN_NODE(.wait = FI_WAIT_UNSPEC);
	struct remote stopped = start_remote(node, (struct node_spec){0}, echo_twice);
	struct remote live = start_remote(node, (struct node_spec){0}, NULL);
	char *to_stopped = buffer_of(8), *to_live = buffer_of(8);
	struct fi_cq_tagged_entry entry;
	echo(node, stopped.addr);
	stop_peer(stopped.peer);
	/* The live one never posts this receive, and that is its right. */
	POST(tagged_send(node, live.addr, to_live, 8, 1, FI_MATCH_COMPLETE));
	POST(tagged_send(node, stopped.addr, to_stopped, 8, 1, FI_DELIVERY_COMPLETE));
	double start = now();
	RETURNS(fi_cq_sread(node->tx_cq, &entry, 1, NULL, 1000 * scaled(PROMPTLY)), -FI_EAVAIL);
	CHECK(now() - start > 0.9);
	CHECK_EQ(AWAIT_FAILURE(node, to_stopped, stopped.name).err, FI_ETIMEDOUT);
	drive_for(1.5);
	CHECK_QUIET(node);

	resume_peer(stopped.peer);
	echo(node, stopped.addr);
	dismiss_remote(stopped);
	close_node(node);
	dismiss_remote(live);
}

static void live_on_far_host(struct peer parent, void *argument)
{
	(void)argument;
	move_to_far_host(parent);
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_DIRECTED_RECV, .host = FAR_HOST);
	struct name name = name_of(node);
	POST(tagged_receive(node, meet(parent, node), node, 0, 2, 0));
	TELL(parent, name);
	echo_once(node, parent);
	barrier(parent);
	/* Without its address, the host drops what arrives and answers nothing. */
	run_command("ip address flush dev cable");
	barrier(parent);
	CHECK(AWAIT_END(node, node).err);
	barrier(parent);
	run_command("ip address add " FAR_HOST "/24 dev cable");
	barrier(parent);
	echo_once(node, parent);
	barrier(parent);
}

static void find_partition(bool sending)
{
	require_isolation();
	setenv("FI_TCP_KEEPALIVE", "2", 1);
	struct peer peer = start_peer(live_on_far_host, NULL);
	connect_far_host(peer);
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_DIRECTED_RECV, .host = NEAR_HOST);
	fi_addr_t far = meet(peer, node);
	struct name name;
	char *buffer = buffer_of(8);
	HEAR(peer, name);
	echo(node, far);
	drive_for(0.3);
	barrier(peer);
	barrier(peer);

	POST((sending ? tagged_send : tagged_receive)(node, far, buffer, 8, 1,
						      sending ? FI_DELIVERY_COMPLETE : 0));
	int err = AWAIT_FAILURE(node, buffer, name).err;
	CHECK(err == FI_ETIMEDOUT || err == FI_EHOSTUNREACH);
	barrier(peer);
	barrier(peer);
	run_command("ip neighbour flush dev cable");
	echo(node, far);
	barrier(peer);
	join_peer(peer);
}

TEST(a_partition_fails_a_waiting_receive_and_can_heal, MAKES_NETWORKS(IP_PROVIDERS))
{
	find_partition(false);
}

TEST(a_partition_fails_a_send_in_flight_and_can_heal, MAKES_NETWORKS(IP_PROVIDERS))
{
	find_partition(true);
}
