/* The descriptors and ports of connected endpoints. */
#include "../../faults/support.h"
#include "connection.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#define USES_SOCKETS ONLY_ON(IP_PROVIDERS, "it looks at sockets")

static struct end connect_to(struct listener listener, struct end *server, struct node_spec spec)
{
	struct end client = open_end(NULL, spec);
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	*server = accept_next(listener, spec);
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	return client;
}

/* An endpoint that shares all the objects of `like`. */
static struct fid_ep *open_like(struct end like, struct fi_info *info)
{
	struct fid_ep *ep;
	OK(fi_endpoint(like.node->domain, info, &ep, NULL));
	OK(fi_ep_bind(ep, &like.eq->fid, 0));
	OK(fi_ep_bind(ep, &like.node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
	return ep;
}

TEST(each_end_takes_one_descriptor_even_under_a_sleeper, USES_SOCKETS)
{
	enum { COUNT = 50 };
	struct listener listener = open_listener();
	struct end server, client = connect_to(listener, &server, (struct node_spec){.wait = FI_WAIT_FD});
	struct fid_ep *callers[COUNT], *answerers[COUNT];
	struct fi_cq_tagged_entry entry;
	size_t before = open_descriptors();
	for (int i = 0; i < COUNT; i++) {
		callers[i] = open_like(client, client.node->info);
		OK(fi_connect(callers[i], listener.name.bytes, NULL, 0));
		struct fi_info *request = AWAIT_EVENT(listener.eq, FI_CONNREQ).info;
		OK(fi_accept(answerers[i] = open_like(server, request), NULL, 0));
		fi_freeinfo(request);
		AWAIT_EVENT(server.eq, FI_CONNECTED);
		AWAIT_EVENT(client.eq, FI_CONNECTED);
	}
	RETURNS(fi_cq_sread(server.node->rx_cq, &entry, 1, NULL, 20), -FI_EAGAIN);
	/* The flusher may have started. */
	WAIT_UNTIL(open_descriptors() <= before + 2 * COUNT + 1);

	struct fid *queue = &server.node->rx_cq->fid;
	struct pollfd waiting = {.events = POLLIN};
	char byte;
	OK(fi_control(queue, FI_GETWAIT, &waiting.fd));
	for (int i = 0; i < COUNT; i++) {
		OK(fi_recv(answerers[i], &byte, 1, NULL, 0, &byte));
		WAIT_UNTIL(!fi_trywait(server.node->fabric, &queue, 1) && !poll(&waiting, 1, 0));
		OK(fi_inject(callers[i], "x", 1, 0));
		CHECK_EQ(poll(&waiting, 1, 1000 * scaled(PROMPTLY)), 1);
		AWAIT(server.node, &byte);
	}
	for (int i = 0; i < COUNT; i++) {
		OK(fi_close(&callers[i]->fid));
		OK(fi_close(&answerers[i]->fid));
	}
	close_listener(listener);
}

TEST(a_port_range_binds_only_listeners, USES_SOCKETS)
{
	require_isolation();
	setenv("FI_TCP_PORT_LOW_RANGE", "7000", 1);
	setenv("FI_TCP_PORT_HIGH_RANGE", "7001", 1);
	struct listener listener = open_listener();
	struct end server;
	CHECK_EQ(ntohs(((struct sockaddr_in *)listener.name.bytes)->sin_port), 7000);
	for (int i = 0; i < 5; i++)
		connect_to(listener, &server, (struct node_spec){0});
	close_listener(listener);
}

static int socket_of(struct end end)
{
	int fd = -1;
	OK(fi_control(&end.ep->fid, FI_GET_FD, &fd));
	return fd;
}

TEST(the_socket_is_the_programs_to_tune_from_the_start, ONLY_ON("tcp", "a local hybrid connection has no such socket"))
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	int calling = socket_of(client);
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	struct end server = OPEN_END(next_request(listener));
	int answering = socket_of(server);
	OK(fi_accept(server.ep, NULL, 0));
	AWAIT_EVENT(server.eq, FI_CONNECTED);
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	CHECK_EQ(socket_of(client), calling);
	CHECK_EQ(socket_of(server), answering);

	struct sockaddr_in own, seen;
	SYSTEM(getsockname(calling, (void *)&own, &(socklen_t){sizeof own}));
	SYSTEM(getpeername(answering, (void *)&seen, &(socklen_t){sizeof seen}));
	CHECK_EQ(own.sin_port, seen.sin_port);
	RETURNS(fi_control(&OPEN_NODE()->ep->fid, FI_GET_FD, &calling), -FI_ENOSYS);
	close_listener(listener);
}
