/* Who may send to whom, and what the receiver learns of the sender. */
#include "test.h"

#include <arpa/inet.h>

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

TEST(a_directed_receive_takes_only_its_sender, .quick = true)
{
	struct node *nodes[3];
	open_group(nodes, 3, &(struct node_spec){.caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV});
	char *from_1 = buffer_of(8), *from_2 = buffer_of(8);
	POST(fi_recv(nodes[0]->ep, from_2, 8, NULL, 2, from_2));
	POST(fi_inject(nodes[1]->ep, pattern_of(8, 1), 8, 0));
	TRANSFER(nodes[1], nodes[0], 1);
	CHECK_QUIET(nodes[0]);
	POST(fi_inject(nodes[2]->ep, pattern_of(8, 2), 8, 0));
	POST(fi_recv(nodes[0]->ep, from_1, 8, NULL, 1, from_1));
	AWAIT(nodes[0], from_1);
	AWAIT(nodes[0], from_2);
	CHECK_PATTERN(from_1, 8, 1);
	CHECK_PATTERN(from_2, 8, 2);
}

TEST(the_narrower_capabilities_direct_tagged_receives_too)
{
	uint64_t kinds[] = {FI_TAGGED_DIRECTED_RECV, FI_EXACT_DIRECTED_RECV};
	for (size_t i = 0; i < COUNT_OF(kinds); i++) {
		OPEN_PAIR(a, b, .caps = FI_TAGGED | kinds[i]);
		char *from_a = buffer_of(8), *from_b = buffer_of(8);
		POST(tagged_receive(b, b->addr, from_b, 8, 1, 0));
		POST(tagged_receive(b, a->addr, from_a, 8, 1, 0));
		SEND(a, b->addr, 8, 1);
		AWAIT(b, from_a);
		CHECK_FILLED(from_b, 8, 0);
	}
}

TEST(the_source_is_ignored_without_directed_receive)
{
	OPEN_PAIR(a, b);
	char *received = buffer_of(8);
	POST(fi_trecv(b->ep, received, 8, NULL, b->addr, 1, 0, received));
	POST(fi_trecv(b->ep, received, 8, NULL, 12345, 2, 0, received));
	SEND(a, b->addr, 8, 1);
	SEND(a, b->addr, 8, 2);
	CHECK_EQ(AWAIT(b, received).tag, 1);
	CHECK_EQ(AWAIT(b, received).tag, 2);
}

static struct completion deliver(struct node *from, fi_addr_t to, struct node *receiver,
				 fi_addr_t directed, size_t len)
{
	char *sent = pattern_of(len, 1), *received = buffer_of(len);
	POST(tagged_receive(receiver, directed, received, len, 1, 0));
	POST(tagged_send(from, to, sent, len, 1, 0));
	AWAIT(from, sent);
	struct completion done = AWAIT_END(receiver, received);
	CHECK_PATTERN(received, len, 1);
	return done;
}

TEST(completions_name_their_source)
{
	struct node *nodes[3];
	open_group(nodes, 3, &(struct node_spec){.caps = FI_TAGGED | FI_SOURCE});
	FOR_SOME_SIZES(len)
		for (fi_addr_t sender = 0; sender < 3; sender++)
			CHECK_EQ(deliver(nodes[sender], 1, nodes[1], FI_ADDR_UNSPEC, len).source, sender);
}

TEST(an_unknown_sender_is_heard_and_can_be_answered, .quick = true)
{
	struct node_spec spec = {.caps = FI_TAGGED | FI_SOURCE | FI_DIRECTED_RECV};
	struct node *client = open_node(&spec), *server = open_node(&spec);
	fi_addr_t to_server = insert_name(client, name_of(server));
	FOR_SOME_SIZES(len)
		CHECK_EQ(deliver(client, to_server, server, FI_ADDR_UNSPEC, len).source,
			 FI_ADDR_NOTAVAIL);
	fi_addr_t to_client = insert_name(server, name_of(client));
	CHECK_EQ(deliver(client, to_server, server, FI_ADDR_UNSPEC, 8).source, to_client);
	CHECK_EQ(deliver(server, to_client, client, to_server, 8).source, to_server);
}

TEST(a_message_that_came_before_its_sender_was_known_matches_a_directed_receive)
{
	struct node_spec spec = {.caps = FI_TAGGED | FI_SOURCE | FI_DIRECTED_RECV};
	struct node *client = open_node(&spec), *server = open_node(&spec);
	char *received = buffer_of(8);
	SEND(client, insert_name(client, name_of(server)), 8, 1);
	AWAIT_ARRIVAL(server, 1);
	fi_addr_t to_client = insert_name(server, name_of(client));
	POST(tagged_receive(server, to_client, received, 8, 1, 0));
	CHECK_EQ(AWAIT(server, received).source, to_client);
	CHECK_PATTERN(received, 8, 1);
}

TEST(source_errors_carry_an_address_that_can_be_inserted)
{
	struct node_spec spec = {.caps = FI_TAGGED | FI_SOURCE | FI_SOURCE_ERR};
	struct node *client = open_node(&spec), *server = open_node(&spec);
	struct name name = {0}, expected = name_of(client);
	struct fi_cq_err_entry error = {.err_data = name.bytes, .err_data_size = sizeof name.bytes};
	char *received = buffer_of(8);
	fi_addr_t to_server = insert_name(client, name_of(server));

	server->unread = true;
	POST(tagged_receive(server, FI_ADDR_UNSPEC, received, 8, 1, 0));
	SEND(client, to_server, 8, 1);
	RETURNS(RETRY(fi_cq_readerr(server->rx_cq, &error, 0)), 1);
	server->unread = false;
	CHECK_EQ(error.err, FI_EADDRNOTAVAIL);
	CHECK(error.op_context == received);
	CHECK_EQ(error.len, 8);
	CHECK_PATTERN(received, 8, 1);
	CHECK_EQ(error.err_data_size, expected.len);
	CHECK(!memcmp(name.bytes, expected.bytes, expected.len));

	fi_addr_t to_client = insert_name(server, name);
	struct completion done = deliver(client, to_server, server, FI_ADDR_UNSPEC, 8);
	CHECK_EQ(done.err, 0);
	CHECK_EQ(done.source, to_client);
}

TEST(an_index_that_is_reused_reaches_its_new_owner)
{
	struct node_spec spec = {.caps = FI_TAGGED | FI_SOURCE | FI_DIRECTED_RECV};
	struct node *a = open_node(&spec), *old = open_node(&spec), *new = open_node(&spec);
	fi_addr_t to_old = insert_name(a, name_of(old));
	fi_addr_t old_to_a = insert_name(old, name_of(a)), new_to_a = insert_name(new, name_of(a));
	CHECK_EQ(deliver(a, to_old, old, old_to_a, 8).err, 0);
	CHECK_EQ(deliver(old, old_to_a, a, to_old, 8).source, to_old);

	OK(fi_av_remove(a->av, &to_old, 1, 0));
	RETURNS(fi_tinject(a->ep, "", 1, to_old, 1), -FI_EINVAL);
	fi_addr_t to_new = insert_name(a, name_of(new));
	CHECK_EQ(deliver(a, to_new, new, new_to_a, 8).err, 0);
	CHECK_EQ(deliver(old, old_to_a, a, FI_ADDR_UNSPEC, 8).source, FI_ADDR_NOTAVAIL);
	CHECK_EQ(deliver(new, new_to_a, a, to_new, 8).source, to_new);
}

TEST(endpoints_of_one_domain_keep_their_messages_apart)
{
	struct node *sender = OPEN_NODE(), *first = OPEN_NODE(), *second = OPEN_NODE(.domain_of = first);
	char *received = buffer_of(8);
	insert_name(first, name_of(sender));
	insert_name(second, name_of(sender));
	SEND(sender, insert_name(sender, name_of(first)), 8, 1);
	AWAIT_ARRIVAL(first, 1);
	POST(tagged_receive(second, FI_ADDR_UNSPEC, received, 8, 1, 0));
	CHECK_QUIET(second);
	RECEIVE(first, 8, 1);
}

TEST(every_pair_of_a_group_connects_at_once)
{
	enum { COUNT = 12 };
	struct node *nodes[COUNT];
	open_group(nodes, COUNT, &(struct node_spec){0});
	for (size_t from = 0; from < COUNT; from++)
		for (size_t to = 0; to < COUNT; to++)
			POST(tagged_send(nodes[from], to, pattern_of(20000, from), 20000, from, 0));
	for (size_t from = 0; from < COUNT; from++)
		for (size_t to = 0; to < COUNT; to++)
			RECEIVE(nodes[to], 20000, from);
	for (size_t from = 0; from < COUNT; from++)
		for (size_t to = 0; to < COUNT; to++)
			AWAIT(nodes[from], ANY_CONTEXT);
}

TEST(ipv6, .providers = NETWORK_PROVIDERS, .quick = true)
{
	struct sockaddr_in6 address;
	const char *host = provider_is("verbs") ? "2001:db8::1" : "::1";
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_SOURCE, .addr_format = FI_SOCKADDR_IN6, .host = host);
	struct name name = name_of(a);
	CHECK_EQ(name.len, sizeof address);
	memcpy(&address, name.bytes, sizeof address);
	CHECK(address.sin6_family == AF_INET6 && address.sin6_port);
	CHECK(!strcmp(inet_ntop(AF_INET6, &address.sin6_addr, buffer_of(64), 64), host));
	CHECK_EQ(deliver(a, b->addr, b, FI_ADDR_UNSPEC, 8).source, a->addr);
	CHECK_EQ(deliver(b, a->addr, a, FI_ADDR_UNSPEC, MIB).source, b->addr);
}

TEST(a_loopback_machine_serves_remote_communication, ONLY_ON(IP_PROVIDERS, "no RDMA device serves loopback"))
{
	struct sockaddr_in address;
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_LOCAL_COMM | FI_REMOTE_COMM);
	memcpy(&address, name_of(a).bytes, sizeof address);
	CHECK_EQ(ntohl(address.sin_addr.s_addr), INADDR_LOOPBACK);
	TRANSFER(a, b, 8);
}

TEST(hybrid_and_tcp_endpoints_reach_each_other, ONLY_ON("hybrid", "it names its providers"))
{
	struct node *hybrid = OPEN_NODE(), *tcp = OPEN_NODE(.provider = "tcp");
	struct node *other_tcp = OPEN_NODE(.provider = "tcp");
	hybrid->addr = insert_name(tcp, name_of(hybrid));
	other_tcp->addr = insert_name(hybrid, name_of(other_tcp));
	TRANSFER(tcp, hybrid, MIB);
	TRANSFER(hybrid, other_tcp, MIB);
}

TEST(a_receive_reports_the_user_id_of_its_sender)
{
	struct node_spec spec = {.caps = FI_TAGGED | FI_SOURCE | FI_AV_USER_ID};
	struct node *a = open_node(&spec), *b = open_node(&spec);
	fi_addr_t addr = 0x1d1d1d;
	char received[8];
	RETURNS(fi_av_insert(b->av, name_of(a).bytes, 1, &addr, FI_AV_USER_ID, NULL), 1);
	POST(tagged_receive(b, FI_ADDR_UNSPEC, received, 8, 1, 0));
	SEND(a, insert_name(a, name_of(b)), 8, 1);
	CHECK_EQ(AWAIT(b, received).source, 0x1d1d1d);
}
