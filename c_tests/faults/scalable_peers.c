/* The shards of a scalable endpoint have their own connections, and are still one peer. */
#include "scalable.h"
#include "support.h"

#include <rdma/fi_ext.h>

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

TEST(a_receive_that_names_a_dead_peer_fails_whichever_context_it_had_used)
{
	struct peer peer = start_peer(send_from_every_context, NULL);
	struct scalable own = OPEN_SCALABLE(.caps = FI_DIRECTED_RECV);
	struct name theirs, name = name_of_scalable(&own);
	char bytes[8];
	HEAR(peer, theirs);
	TELL(peer, name);
	fi_addr_t from = insert_in_scalable(&own, theirs);
	for (int i = 1; i < CONTEXTS; i++)
		RECEIVE(own.rx[1], 8, i);
	barrier(peer);
	POST(tagged_receive(own.rx[1], from, bytes, 8, 7, 0));
	kill_peer(peer);
	AWAIT_FAILURE(own.rx[1], bytes, theirs);
	POST(tagged_receive(own.rx[1], from, bytes, 8, 7, 0));
	AWAIT_FAILURE(own.rx[1], bytes, theirs);
	CHECK(means_peer_is_gone(refused_send(own.tx[1], fi_rx_addr(from, 0, CONTEXT_BITS)).err));
}

#define HAS_SHARDS ONLY_ON("hybrid tcp shm", "it has only one shard")

TEST(a_context_that_the_peer_lacks_is_refused_and_the_others_go_on, HAS_SHARDS)
{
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
	OPEN_SCALABLE_PAIR(a, b);
	transfer_between_all(&a, &b, 8);
	size_t connected = open_descriptors();
	OK(fi_av_remove(a.av, &(fi_addr_t){0}, 1, 0));
	WAIT_UNTIL(open_descriptors() <= connected - 2 * CONTEXTS * CONTEXTS);
	introduce(&a, &b);
	transfer_between_all(&a, &b, 8);
}
