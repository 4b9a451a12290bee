/* Which address an endpoint listens at and calls from, and who a caller is taken to be. */
#include "support.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

static struct sockaddr_in ipv4(const char *host, int port)
{
	return (struct sockaddr_in){AF_INET, htons(port), {inet_addr(host)}, {0}};
}

static fi_addr_t insert_ipv4(struct node *node, const char *host, int port)
{
	struct name name = {.len = sizeof(struct sockaddr_in)};
	*(struct sockaddr_in *)name.bytes = ipv4(host, port);
	return insert_name(node, name);
}

static int socket_at(const char *host, int port)
{
	struct sockaddr_in address = ipv4(host, port);
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	SYSTEM(bind(fd, (void *)&address, sizeof address));
	return fd;
}

TEST(a_call_comes_from_the_endpoints_own_address, MAKES_NETWORKS(IP_PROVIDERS))
{
	require_isolation();
	run_command("ip link add one type veth peer name two && ip address add 10.97.0.1/24 dev one && "
		    "ip address add 10.97.0.2/24 dev two && ip link set one up && ip link set two up");
	int listener = socket_at("10.97.0.1", 7000);
	SYSTEM(listen(listener, 1));
	setenv("FI_TCP_IFACE", "two", 1);
	setenv("FI_LINGER", "0", 1);
	struct node *node = OPEN_NODE(.addr_format = FI_SOCKADDR_IN);
	OK(tagged_send(node, insert_ipv4(node, "10.97.0.1", 7000), buffer_of(8), 8, 1, 0));
	struct sockaddr_in from;
	WAIT_UNTIL(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0));
	SYSTEM(accept(listener, (void *)&from, &(socklen_t){sizeof from}));
	CHECK_EQ(from.sin_addr.s_addr, inet_addr("10.97.0.2"));
}

TEST(a_wildcard_serves_every_address_and_has_a_name_to_dial, MAKES_NETWORKS(IP_PROVIDERS))
{
	require_isolation();
	run_command("ip link add one type veth peer name two && ip address add 10.97.0.1/24 dev one && "
		    "ip link set one up && ip link set two up");
	struct node *server = OPEN_NODE(.caps = FI_TAGGED | FI_SOURCE, .host = "0.0.0.0", .service = "7000");
	struct name name = name_of(server);
	CHECK(((struct sockaddr_in *)name.bytes)->sin_addr.s_addr != INADDR_ANY);
	const char *hosts[] = {"127.0.0.1", "10.97.0.1"};
	for (size_t i = 0; i < COUNT_OF(hosts); i++) {
		struct node *client = OPEN_NODE(.caps = FI_TAGGED | FI_DIRECTED_RECV, .host = hosts[i]);
		fi_addr_t known = insert_ipv4(client, hosts[i], 7000);
		char *received = buffer_of(8);
		/* The server speaks first, and is known by the address that the client has for it. */
		POST(tagged_receive(client, known, received, 8, 1, 0));
		SEND(server, insert_name(server, name_of(client)), 8, 1);
		AWAIT(client, received);
		check_transfer(HERE, client, known, server, 8);
	}
}

static void answer_on_a_link(struct peer parent, void *argument)
{
	(void)argument;
	move_to_far_host(parent);
	run_command("ip address add fe80::2/64 dev cable nodad");
	struct node *node = OPEN_NODE(.host = "fe80::2%cable", .addr_format = FI_SOCKADDR_IN6);
	struct name name = name_of(node);
	/* As on a host whose interfaces have other numbers. */
	((struct sockaddr_in6 *)name.bytes)->sin6_scope_id += 40;
	TELL(parent, name);
	HEAR(parent, name);
	RECEIVE(node, 8, 1);
	SEND(node, insert_name(node, name), 8, 2);
	barrier(parent);
}

TEST(a_link_local_name_is_read_with_our_own_interface, MAKES_NETWORKS(IP_PROVIDERS))
{
	require_isolation();
	struct peer peer = start_peer(answer_on_a_link, NULL);
	connect_far_host(peer);
	run_command("ip address add fe80::1/64 dev cable nodad");
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_SOURCE | FI_DIRECTED_RECV, .host = "fe80::1%cable",
				      .addr_format = FI_SOCKADDR_IN6);
	struct name name, own = name_of(node);
	char *received = buffer_of(8);
	HEAR(peer, name);
	TELL(peer, own);
	fi_addr_t far = insert_name(node, name);
	POST(tagged_receive(node, far, received, 8, 2, 0));
	SEND(node, far, 8, 1);
	CHECK_EQ(AWAIT(node, received).source, far);
	barrier(peer);
	join_peer(peer);
}

/* A client on a host of its own, which reaches the server's port through a relay. */
struct twin {
	const char *private_host, *public_host;
	int number;
};

static void relay(int near, int far)
{
	struct pollfd ends[] = {{near, POLLIN, 0}, {far, POLLIN, 0}};
	char bytes[4096];
	while (poll(ends, 2, -1) > 0)
		for (int i = 0; i < 2; i++) {
			ssize_t len = ends[i].revents ? read(ends[i].fd, bytes, sizeof bytes) : 0;
			if (ends[i].revents && (len <= 0 || send(ends[!i].fd, bytes, len, MSG_NOSIGNAL) != len))
				return;
		}
}

static void be_relay(struct peer parent, void *argument)
{
	(void)parent;
	int *sockets = argument;
	relay(accept(sockets[0], NULL, NULL), sockets[1]);
}

static void be_twin(struct peer parent, void *argument)
{
	struct twin *twin = argument;
	struct sockaddr_in server = ipv4("127.0.0.1", 7000);
	int sockets[2] = {-1, socket_at(twin->public_host, 0)};
	SYSTEM(connect(sockets[1], (void *)&server, sizeof server));
	SYSTEM(unshare(CLONE_NEWNET));
	run_command("ip link set lo up && ip address replace %s/32 dev lo", twin->private_host);
	SYSTEM(listen(sockets[0] = socket_at(twin->private_host, 7000), 1));
	struct peer relaying = start_peer(be_relay, sockets);
	struct node *node = OPEN_NODE(.host = twin->private_host, .service = "7100");
	SEND(node, insert_ipv4(node, twin->private_host, 7000), 8, twin->number);
	char *received = buffer_of(8);
	POST(fi_trecv(node->ep, received, 8, NULL, FI_ADDR_UNSPEC, 0, ~0ull, received));
	CHECK_EQ(AWAIT(node, received).tag, twin->number);
	barrier(parent);
	CHECK_QUIET(node);
	close_node(node);
	join_peer(relaying);
}

/* Gives the address that FI_SOURCE_ERR reports for the twin's first message. */
static fi_addr_t hear_from(struct node *server, struct twin *twin)
{
	struct name name = {0};
	struct fi_cq_err_entry entry = {.err_data = name.bytes, .err_data_size = sizeof name.bytes};
	char received[8];
	POST(tagged_receive(server, FI_ADDR_UNSPEC, received, 8, twin->number, 0));
	server->unread = true;
	WAIT_UNTIL(fi_cq_readerr(server->rx_cq, &entry, 0) == 1);
	server->unread = false;
	CHECK_EQ(entry.err, FI_EADDRNOTAVAIL);
	name.len = entry.err_data_size;
	return insert_name(server, name);
}

static void answer_twins(const char *second_public_host)
{
	require_isolation();
	struct node *server = OPEN_NODE(.caps = FI_TAGGED | FI_SOURCE | FI_SOURCE_ERR, .host = "127.0.0.1", .service = "7000");
	/* It has the address that both twins state, and must get nothing of theirs. */
	struct node *resident = OPEN_NODE(.host = "127.0.0.1", .service = "7100");
	fi_addr_t local = insert_name(server, name_of(resident)), back[2];
	struct twin twins[] = {{"127.0.0.1", "127.0.0.11", 0}, {"127.0.0.1", second_public_host, 1}};
	struct peer peers[2];
	for (int i = 0; i < 2; i++) {
		peers[i] = start_peer(be_twin, &twins[i]);
		back[i] = hear_from(server, &twins[i]);
	}
	CHECK(back[0] != back[1]);
	check_transfer(HERE, server, local, resident, 8);
	for (int i = 0; i < 2; i++)
		SEND(server, back[i], 8, i);
	for (int i = 0; i < 2; i++) {
		barrier(peers[i]);
		join_peer(peers[i]);
	}
	CHECK_EQ(peek(resident, FI_ADDR_UNSPEC, 0, ~0ull, 0, resident).err, FI_ENOMSG);
}

TEST(clients_with_one_private_address_get_their_own_replies, MAKES_NETWORKS(IP_PROVIDERS))
{
	answer_twins("127.0.0.12");
}

TEST(so_do_clients_with_one_public_address_too, MAKES_NETWORKS(IP_PROVIDERS))
{
	answer_twins("127.0.0.11");
}

TEST(a_translated_client_is_known_by_the_address_that_it_states_too, MAKES_NETWORKS(IP_PROVIDERS))
{
	require_isolation();
	struct node *server = OPEN_NODE(.caps = FI_TAGGED | FI_DIRECTED_RECV, .host = "127.0.0.1", .service = "7000");
	struct twin twin = {"10.96.0.5", "127.0.0.11", 3};
	struct peer peer = start_peer(be_twin, &twin);
	char *received = buffer_of(8);
	AWAIT_ARRIVAL(server, 3);
	fi_addr_t stated = insert_ipv4(server, twin.private_host, 7100);
	POST(tagged_receive(server, stated, received, 8, 3, 0));
	AWAIT(server, received);
	SEND(server, stated, 8, 3);
	barrier(peer);
	join_peer(peer);
}
