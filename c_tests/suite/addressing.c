/* Who may send to whom, and what the receiver learns of the sender. */
#include "test.h"

static void answer(struct peer parent, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE();
	fi_addr_t other = meet(parent, node);
	RECEIVE(node, MIB, 1);
	SEND(node, other, 8, 2);
	barrier(parent);
}

TEST(two_processes_exchange_messages, .quick = true)
{
	struct peer peer = start_peer(answer, NULL);
	struct node *node = OPEN_NODE();
	SEND(node, meet(peer, node), MIB, 1);
	RECEIVE(node, 8, 2);
	barrier(peer);
	join_peer(peer);
}

TEST(two_endpoints_in_one_process_exchange_messages)
{
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	TRANSFER(b, a, MIB);
}
