/* The shards of a scalable endpoint have their own connections, and are still one peer. */
#include "scalable.h"
#include "support.h"

#include <poll.h>
#include <rdma/fi_ext.h>

#define HAS_SHARDS ONLY_ON("hybrid tcp shm", "it has only one shard")

static void send_from_every_context(struct peer parent, void *argument)
{
	(void)argument;
	struct scalable own = OPEN_SCALABLE();
	struct name name = name_of_scalable(&own);
	TELL(parent, name);
	HEAR(parent, name);
	fi_addr_t to = fi_rx_addr(insert_in_scalable(&own, name), 1, CONTEXT_BITS);
	for (int i = 1; i < CONTEXTS; i++)
		SEND(own.tx[i], to, 8, i);
	barrier(parent);
	pause();
}

/* Gives the peer's name. Its address is 0. */
static struct name hear_from_every_context(struct peer peer, struct scalable *own)
{
	struct name theirs, name = name_of_scalable(own);
	HEAR(peer, theirs);
	TELL(peer, name);
	insert_in_scalable(own, theirs);
	for (int i = 1; i < CONTEXTS; i++)
		RECEIVE(own->rx[1], 8, i);
	barrier(peer);
	return theirs;
}

TEST(a_receive_that_names_a_dead_peer_fails_whichever_context_it_had_used)
{
	USE_SHARDS();
	struct peer peer = start_peer(send_from_every_context, NULL);
	struct scalable own = OPEN_SCALABLE(.caps = FI_DIRECTED_RECV);
	struct name theirs = hear_from_every_context(peer, &own);
	fi_addr_t from = 0;
	char bytes[8];
	POST(tagged_receive(own.rx[1], from, bytes, 8, 7, 0));
	kill_peer(peer);
	AWAIT_FAILURE(own.rx[1], bytes, theirs);
	POST(tagged_receive(own.rx[1], from, bytes, 8, 7, 0));
	AWAIT_FAILURE(own.rx[1], bytes, theirs);
	CHECK(means_peer_is_gone(refused_send(own.tx[1], fi_rx_addr(from, 0, CONTEXT_BITS)).err));
}

TEST(and_so_it_does_when_the_last_connection_to_end_was_only_being_made, HAS_SHARDS)
{
	USE_SHARDS();
	struct peer peer = start_peer(send_from_every_context, NULL);
	struct scalable own = OPEN_SCALABLE(.caps = FI_DIRECTED_RECV);
	struct name theirs = hear_from_every_context(peer, &own);
	fi_addr_t from = 0;
	char bytes[8], sent[8] = "";
	POST(tagged_receive(own.rx[1], from, bytes, 8, 7, 0));
	stop_peer(peer);
	POST(tagged_send(own.tx[1], from, sent, 8, 1, 0));
	kill_peer(peer);
	AWAIT_FAILURE(own.tx[1], sent, theirs);
	AWAIT_FAILURE(own.rx[1], bytes, theirs);
}

static int descriptor_of(struct node *node)
{
	int fd;
	OK(fi_control(&node->rx_cq->fid, FI_GETWAIT, &fd));
	WAIT_UNTIL(!fi_trywait(node->fabric, &(struct fid *){&node->rx_cq->fid}, 1));
	return fd;
}

TEST(a_sleeper_on_one_context_hears_a_caller_although_the_others_are_left_alone, ONLY_ON("tcp", "it has one port"))
{
	USE_SHARDS();
	struct peer peer = start_peer(send_from_every_context, NULL);
	struct scalable own = OPEN_SCALABLE(.wait = FI_WAIT_FD);
	struct name theirs, name = name_of_scalable(&own);
	struct fi_cq_tagged_entry entry;
	char bytes[CONTEXTS][8];
	HEAR(peer, theirs);
	for (int i = 1; i < CONTEXTS; i++)
		POST(tagged_receive(own.rx[1], FI_ADDR_UNSPEC, bytes[i], 8, i, 0));
	descriptor_of(own.rx[0]);
	descriptor_of(own.rx[2]);
	struct pollfd sleeper = {descriptor_of(own.rx[1]), POLLIN, 0};
	TELL(peer, name);
	for (int left = CONTEXTS - 1; left; left -= fi_cq_read(own.rx[1]->rx_cq, &entry, 1) == 1)
		if (!fi_trywait(own.owner->fabric, &(struct fid *){&own.rx[1]->rx_cq->fid}, 1))
			RETURNS(poll(&sleeper, 1, 1000 * scaled(PROMPTLY)), 1);
	barrier(peer);
	kill_peer(peer);
}

TEST(closing_a_context_delivers_its_unwatched_sends_to_another_shard, ONLY_ON("tcp shm", "one link is enough"))
{
	enum { COUNT = 500, SIZE = 6 * KIB };
	USE_SHARDS();
	struct scalable own = OPEN_SCALABLE();
	introduce(&own, &own);
	TRANSFER(own.tx[0], own.rx[1], 8);
	close_context(own.tx[0]);
	OK(fi_tx_context(own.sep, 0, NULL, &own.tx[0]->ep, NULL));
	OK(fi_ep_bind(own.tx[0]->ep, &own.tx[0]->tx_cq->fid, FI_TRANSMIT | FI_SELECTIVE_COMPLETION));
	OK(fi_enable(own.tx[0]->ep));
	char *sent = pattern_of(SIZE, 1);
	for (int i = 0; i < COUNT; i++)
		OK(tagged_send(own.tx[0], own.rx[1]->addr, sent, SIZE, 1, 0));
	close_context(own.tx[0]);
	for (int i = 0; i < COUNT; i++)
		RECEIVE(own.rx[1], SIZE, 1);
}

TEST(a_context_that_the_peer_lacks_is_refused_and_the_others_go_on, HAS_SHARDS)
{
	USE_SHARDS();
	OPEN_SCALABLE_PAIR(a, b, .caps = FI_DIRECTED_RECV);
	char bytes[8];
	TRANSFER(a.tx[1], b.rx[1], 8);
	POST(tagged_receive(a.rx[1], 0, bytes, 8, 7, 0));
	CHECK_CONTAINS(refused_send(a.tx[1], fi_rx_addr(0, CONTEXTS, CONTEXT_BITS)).text, "receive context");
	SEND(b.tx[0], a.rx[1]->addr, 8, 7);
	AWAIT(a.rx[1], bytes);
	transfer_between_all(&a, &b, 8);
}

TEST(peers_that_divide_their_contexts_differently_are_told, ONLY_ON("tcp", "it has one link"))
{
	USE_SHARDS();
	struct scalable a = OPEN_SCALABLE();
	setenv("FI_SEP_SHARDS", "1", 1);
	setenv("FI_LOG_LEVEL", "warn", 1);
	struct scalable b = OPEN_SCALABLE();
	introduce(&a, &b);
	introduce(&b, &a);
	CHECK_CONTAINS(refused_send(a.tx[0], b.rx[1]->addr).text, "FI_SEP_SHARDS");
	capture_stderr();
	refused_send(b.tx[1], a.rx[1]->addr);
	CHECK_CONTAINS(captured_stderr(), "FI_SEP_SHARDS");
}

static void without_shm(struct node *whole)
{
	OK(fi_setopt(&whole->ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &(bool){false},
		     sizeof(bool)));
}

TEST(an_option_reaches_every_shard, ONLY_ON("hybrid", "it has a choice of links"))
{
	USE_SHARDS();
	setenv("FI_STATS", "1", 1);
	OPEN_SCALABLE_PAIR(a, b, .before_enable = without_shm);
	transfer_between_all(&a, &b, 8);
	capture_stderr();
	close_all_nodes();
	const char *counters = captured_stderr();
	CHECK_CONTAINS(counters, "shard 2: link tcp: connections 3");
	CHECK(!strstr(counters, "link shm"));
}

TEST(removing_an_address_ends_the_connections_to_all_its_shards, HAS_SHARDS)
{
	USE_SHARDS();
	OPEN_SCALABLE_PAIR(a, b);
	transfer_between_all(&a, &b, 8);
	size_t connected = open_descriptors();
	OK(fi_av_remove(a.av, &(fi_addr_t){0}, 1, 0));
	WAIT_UNTIL(open_descriptors() <= connected - 2 * CONTEXTS * CONTEXTS);
	introduce(&a, &b);
	transfer_between_all(&a, &b, 8);
}
