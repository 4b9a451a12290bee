#include "connection.h"

#include <poll.h>
#include <pthread.h>
#include <rdma/fi_trigger.h>
#include <sys/socket.h>

#define CONNECTED(name, ...) TEST(name, .providers = NETWORK_PROVIDERS, __VA_ARGS__)

static struct name peer_of(struct end end)
{
	struct name name = {.len = sizeof name.bytes};
	OK(fi_getpeer(end.ep, name.bytes, &name.len));
	return name;
}

static bool is_same(struct name one, struct name other)
{
	return one.len == other.len && !memcmp(one.bytes, other.bytes, one.len);
}

static void close_endpoint(struct end end)
{
	OK(fi_close(&end.ep->fid));
	end.node->ep = NULL;
}

CONNECTED(data_and_names_travel_with_the_request_and_its_answer, .quick = true)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	size_t most = 0, len = sizeof most;
	OK(fi_getopt(&listener.pep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &most, &len));
	CHECK_EQ(most, CONNECTION_DATA);
	most = 0;
	OK(fi_getopt(&client.ep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &most, &len));
	CHECK_EQ(most, CONNECTION_DATA);

	OK(fi_connect(client.ep, listener.name.bytes, pattern_of(most + 9, 1), most + 9));
	struct event request = AWAIT_EVENT(listener.eq, FI_CONNREQ);
	CHECK(request.fid == &listener.pep->fid);
	CHECK_EQ(request.len, most);
	CHECK_PATTERN(request.data, most, 1);
	CHECK_EQ(request.info->ep_attr->type, FI_EP_MSG);
	CHECK_EQ(request.info->handle->fclass, FI_CLASS_CONNREQ);
	CHECK(!memcmp(request.info->dest_addr, name_of(client.node).bytes, request.info->dest_addrlen));

	struct end server = OPEN_END(request.info->handle);
	OK(fi_accept(server.ep, pattern_of(17, 2), 17));
	CHECK_EQ(AWAIT_EVENT(server.eq, FI_CONNECTED).len, 0);
	struct event answer = AWAIT_EVENT(client.eq, FI_CONNECTED);
	CHECK_EQ(answer.len, 17);
	CHECK_PATTERN(answer.data, 17, 2);
	CHECK(is_same(peer_of(client), listener.name));
	CHECK(is_same(name_of(server.node), listener.name));
	CHECK(is_same(peer_of(server), name_of(client.node)));
	RETURNS(fi_reject(listener.pep, request.info->handle, NULL, 0), -FI_EINVAL);
	fi_freeinfo(request.info);
	close_listener(listener);
}

CONNECTED(every_kind_of_transfer_ignores_the_address, .quick = true)
{
	CONNECT(client, server, .caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC);
	struct node *a = client.node, *b = server.node;
	struct region region = new_region(b, 2 * MIB, REMOTE_ACCESS);
	FOR_SOME_SIZES(len) {
		check_transfer(HERE, a, FI_ADDR_UNSPEC, b, len);
		check_transfer(HERE, b, 12345, a, len);
		char *written = pattern_of(len, len), *read = buffer_of(len);
		POST(rma_write(a, 7, written, len, region.address, region.key, FI_COMPLETION));
		AWAIT(a, written);
		POST(rma_read(a, 0, read, len, region.address, region.key, FI_COMPLETION));
		AWAIT(a, read);
		CHECK_PATTERN(read, len, len);
	}
	uint64_t add = 5, before, *target = (uint64_t *)region.bytes;
	*target = 37;
	POST(fi_fetch_atomic(a->ep, &add, 1, NULL, &before, NULL, 99, region.address, region.key,
			     FI_UINT64, FI_SUM, &before));
	AWAIT(a, &before);
	CHECK(before == 37 && *target == 42);
}

CONNECTED(a_receive_triggers_a_send)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL, .caps = FI_TAGGED | FI_TRIGGER);
	struct fi_triggered_context trigger = {
		.event_type = FI_TRIGGER_THRESHOLD,
		.trigger.threshold = {bind_counter(client.node, FI_RECV), 1}};
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	struct end server = accept_next(listener, (struct node_spec){0});
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	OK(fi_tsendmsg(client.ep, &(struct fi_msg_tagged){.tag = 9, .context = &trigger}, FI_TRIGGER));
	CHECK_QUIET(client.node);
	TRANSFER(server.node, client.node, 8);
	AWAIT(client.node, &trigger);
	RECEIVE(server.node, 0, 9);
	close_listener(listener);
}

static void *wait_for_shutdown(void *eq)
{
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	RETURNS(fi_eq_sread(eq, &kind, &entry, sizeof entry, -1, 0), sizeof entry);
	CHECK_EQ(kind, FI_SHUTDOWN);
	return NULL;
}

CONNECTED(one_thread_waits_for_events_while_another_moves_data)
{
	CONNECT(client, server, .caps = FI_TAGGED | FI_RMA);
	struct region region = new_region(server.node, 8, REMOTE_ACCESS);
	pthread_t threads[2];
	OK(pthread_create(&threads[0], NULL, wait_for_shutdown, client.eq));
	OK(pthread_create(&threads[1], NULL, wait_for_shutdown, server.eq));
	for (size_t len = 1; len < 100 * KIB; len += 997)
		TRANSFER(client.node, server.node, len);
	POST(fi_inject_write(client.ep, "goodbye", 8, 0, region.address, region.key));
	OK(fi_shutdown(client.ep, 0));
	OK(pthread_join(threads[0], NULL));
	OK(pthread_join(threads[1], NULL));
	CHECK(!strcmp(region.bytes, "goodbye"));
}

CONNECTED(a_receive_with_no_buffer_has_no_room)
{
	CONNECT(client, server);
	OK(fi_recv(server.ep, NULL, 64, NULL, 0, &client));
	OK(fi_recv(server.ep, NULL, 64, NULL, 0, &server));
	POST(fi_inject(client.ep, NULL, 0, 0));
	POST(fi_inject(client.ep, "x", 1, 0));
	AWAIT(server.node, &client);
	AWAIT_ERROR(server.node, &server, FI_ETRUNC);
}

static void forbid_shared_memory(struct node *node)
{
	OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &(bool){false},
		     sizeof(bool)));
}

static const char *counters_after_a_transfer(struct node_spec client_spec)
{
	struct listener listener = open_listener();
	struct end client = open_end(NULL, client_spec);
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	struct end server = accept_next(listener, (struct node_spec){0});
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	TRANSFER(server.node, client.node, 100);
	close_listener(listener);
	capture_stderr();
	close_all_nodes();
	return captured_stderr();
}

TEST(local_peers_use_shared_memory_if_both_may, ONLY_ON("hybrid", "it chooses between links"))
{
	setenv("FI_STATS", "1", 1);
	const char *text = counters_after_a_transfer((struct node_spec){0});
	CHECK(strstr(text, "link shm") && !strstr(text, "link tcp"));
	text = counters_after_a_transfer((struct node_spec){.before_enable = forbid_shared_memory});
	CHECK(strstr(text, "link tcp") && !strstr(text, "link shm"));
}

static int listening_sockets(void)
{
	int count = 0;
	for (int fd = 0; fd < 1024; fd++) {
		int listens, family;
		count += !getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof(int)}) &&
			 !getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof(int)}) &&
			 listens && family != AF_UNIX;
	}
	return count;
}

CONNECTED(only_the_passive_endpoint_listens)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	struct end server = OPEN_END(next_request(listener));
	CHECK_EQ(listening_sockets(), 1);
	close_listener(listener);
	CHECK_EQ(listening_sockets(), 0);
	OK(fi_accept(server.ep, NULL, 0));
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	TRANSFER(client.node, server.node, 100);
}

CONNECTED(a_rejection_carries_data, .quick = true)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	char buffer[8];
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	OK(fi_recv(client.ep, buffer, sizeof buffer, NULL, 0, buffer));
	OK(fi_reject(listener.pep, next_request(listener), pattern_of(CONNECTION_DATA, 3),
		     CONNECTION_DATA));
	struct fi_eq_err_entry error = AWAIT_EVENT_ERROR(client.eq, FI_ECONNREFUSED);
	CHECK(error.fid == &client.ep->fid);
	CHECK_EQ(error.err_data_size, CONNECTION_DATA);
	CHECK_PATTERN(error.err_data, CONNECTION_DATA, 3);
	CHECK_CONTAINS(fi_eq_strerror(client.eq, error.prov_errno, error.err_data, NULL, 0), "rejected");
	AWAIT_ERROR(client.node, buffer, FI_ECONNREFUSED);
	RETURNS(fi_connect(client.ep, listener.name.bytes, NULL, 0), -FI_EOPBADSTATE);
	close_listener(listener);
}

CONNECTED(no_request_is_left_unanswered, .quick = true)
{
	struct listener listener = open_listener();
	struct end dropped = OPEN_END(NULL), read = OPEN_END(NULL), unread = OPEN_END(NULL),
		   late = OPEN_END(NULL);
	struct fi_eq_cm_entry entry;
	uint32_t kind;

	OK(fi_connect(dropped.ep, listener.name.bytes, NULL, 0));
	close_endpoint(OPEN_END(next_request(listener)));
	AWAIT_EVENT_ERROR(dropped.eq, FI_ECONNREFUSED);

	OK(fi_connect(read.ep, listener.name.bytes, NULL, 0));
	next_request(listener);
	OK(fi_connect(unread.ep, listener.name.bytes, NULL, 0));
	WAIT_UNTIL(fi_eq_read(listener.eq, &kind, &entry, sizeof entry, FI_PEEK) > 0);
	close_listener(listener);
	AWAIT_EVENT_ERROR(read.eq, FI_ECONNREFUSED);
	AWAIT_EVENT_ERROR(unread.eq, FI_ECONNREFUSED);

	OK(fi_connect(late.ep, listener.name.bytes, NULL, 0));
	CHECK_EQ(AWAIT_EVENT_ERROR(late.eq, FI_ECONNREFUSED).err_data_size, 0);
}

CONNECTED(the_backlog_limits_unanswered_requests)
{
	struct listener listener = open_listener();
	struct end first = OPEN_END(NULL), second = OPEN_END(NULL), third = OPEN_END(NULL);
	RETURNS(fi_control(&listener.pep->fid, FI_BACKLOG, &(int){-1}), -FI_EINVAL);
	OK(fi_control(&listener.pep->fid, FI_BACKLOG, &(int){1}));
	OK(fi_connect(first.ep, listener.name.bytes, NULL, 0));
	fid_t request = next_request(listener);
	OK(fi_connect(second.ep, listener.name.bytes, NULL, 0));
	CHECK_NO_EVENT(listener.eq);
	AWAIT_EVENT_ERROR(second.eq, FI_ECONNREFUSED);
	OK(fi_reject(listener.pep, request, NULL, 0));
	OK(fi_connect(third.ep, listener.name.bytes, NULL, 0));
	accept_next(listener, (struct node_spec){0});
	AWAIT_EVENT(third.eq, FI_CONNECTED);
	close_listener(listener);
}

CONNECTED(calls_out_of_turn_are_refused)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	struct name name = {.len = sizeof name.bytes};
	OK(fi_ep_bind(client.ep, &client.node->av->fid, 0));
	OK(fi_enable(client.ep));
	RETURNS(fi_inject(client.ep, "x", 1, 0), -FI_ENOTCONN);
	RETURNS(fi_shutdown(client.ep, 0), -FI_ENOTCONN);
	RETURNS(fi_getpeer(client.ep, name.bytes, &name.len), -FI_ENOTCONN);
	RETURNS(fi_accept(client.ep, NULL, 0), -FI_EINVAL);
	RETURNS(fi_connect(client.ep, NULL, NULL, 0), -FI_EINVAL);
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	RETURNS(fi_connect(client.ep, listener.name.bytes, NULL, 0), -FI_EALREADY);
	RETURNS(fi_inject(client.ep, "x", 1, 0), -FI_ENOTCONN);
	accept_next(listener, (struct node_spec){0});
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	RETURNS(fi_connect(client.ep, listener.name.bytes, NULL, 0), -FI_EISCONN);
	RETURNS(fi_setname(&listener.pep->fid, listener.name.bytes, listener.name.len),
		-FI_EOPBADSTATE);
	RETURNS(fi_connect(OPEN_NODE()->ep, listener.name.bytes, NULL, 0), -FI_ENOSYS);
	close_listener(listener);
}

CONNECTED(calling_an_unconnected_endpoint_fails)
{
	struct node *unconnected = OPEN_NODE(.host = local_host());
	struct end client = OPEN_END(NULL);
	OK(fi_connect(client.ep, name_of(unconnected).bytes, NULL, 0));
	/* The request goes to a TCP port, and a verbs endpoint's port is none. */
	AWAIT_EVENT_ERROR(client.eq, provider_is("verbs") ? FI_ECONNREFUSED : FI_ECONNRESET);
}

CONNECTED(an_endpoint_takes_over_a_passive_endpoints_address)
{
	struct listener listener = open_listener();
	struct fid_pep *holder;
	struct name name = {.len = sizeof name.bytes};
	OK(fi_passive_ep(listener.fabric, listener.info, &holder, NULL));
	OK(fi_getname(&holder->fid, name.bytes, &name.len));
	struct end client = OPEN_END(&holder->fid);
	OK(fi_close(&holder->fid));
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	CHECK(is_same(peer_of(accept_next(listener, (struct node_spec){0})), name));
	close_listener(listener);
}

CONNECTED(shutdown_delivers_what_was_injected_and_cancels_the_rest, .quick = true)
{
	enum { LARGE = 8 * MIB };
	CONNECT(client, server);
	char ours[8], theirs[8], kept[8], *unmatched = buffer_of(LARGE);
	OK(fi_recv(client.ep, ours, sizeof ours, NULL, 0, ours));
	OK(fi_recv(server.ep, theirs, sizeof theirs, NULL, 0, theirs));
	POST(fi_tinject(client.ep, "goodbye", 8, 0, 1));
	POST(fi_tsend(client.ep, unmatched, LARGE, NULL, 0, 2, unmatched));
	OK(fi_shutdown(client.ep, 0));
	AWAIT_ERROR(client.node, ours, FI_ECANCELED);
	AWAIT_ERROR(client.node, unmatched, FI_ECANCELED);
	CHECK(AWAIT_EVENT(client.eq, FI_SHUTDOWN).fid == &client.ep->fid);
	CHECK(AWAIT_EVENT(server.eq, FI_SHUTDOWN).fid == &server.ep->fid);
	AWAIT_ERROR(server.node, theirs, FI_ECANCELED);

	OK(fi_trecv(server.ep, kept, sizeof kept, NULL, 0, 1, 0, kept));
	AWAIT(server.node, kept);
	CHECK(!strcmp(kept, "goodbye"));
	OK(fi_trecv(server.ep, kept, sizeof kept, NULL, 0, 1, 0, kept));
	AWAIT_ERROR(server.node, kept, FI_ECANCELED);
	for (struct end *end = (struct end[]){client, server, {0}}; end->ep; end++) {
		RETURNS(fi_inject(end->ep, "x", 1, 0), -FI_ENOTCONN);
		OK(fi_shutdown(end->ep, 0));
		CHECK_NO_EVENT(end->eq);
	}
}

CONNECTED(a_server_may_send_and_close_before_the_client_looks)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	char buffer[8];
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	OK(fi_recv(client.ep, buffer, sizeof buffer, NULL, 0, buffer));
	struct end server = OPEN_END(next_request(listener));
	OK(fi_accept(server.ep, "hello", 6));
	/* fi_cm allows no send before this event, which stays unread. Only verbs has to wait for it. */
	if (provider_is("verbs"))
		WAIT_UNTIL(fi_eq_read(server.eq, &kind, &entry, sizeof entry, FI_PEEK) > 0);
	OK(fi_inject(server.ep, "goodbye", 8, 0));
	close_endpoint(server);
	CHECK_NO_EVENT(server.eq);
	CHECK(!strcmp(AWAIT_EVENT(client.eq, FI_CONNECTED).data, "hello"));
	AWAIT_EVENT(client.eq, FI_SHUTDOWN);
	AWAIT(client.node, buffer);
	CHECK(!strcmp(buffer, "goodbye"));
	close_listener(listener);
}

/* Else a server with one event queue could get the client's next request where it awaits this. */
CONNECTED(the_client_is_never_connected_before_the_server)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	struct end server = OPEN_END(next_request(listener));
	OK(fi_accept(server.ep, NULL, 0));
	server.node->paused = true;
	for (double since = 0; fi_eq_read(server.eq, &kind, &entry, sizeof entry, 0) < 0;) {
		keep_waiting(HERE, "the server's event", &since, WAIT_SECONDS);
		CHECK_NO_EVENT(client.eq);
	}
	CHECK_EQ(kind, FI_CONNECTED);
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	close_listener(listener);
}

CONNECTED(accepting_a_caller_that_has_gone_fails)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	struct end server = OPEN_END(next_request(listener));
	close_endpoint(client);
	OK(fi_accept(server.ep, NULL, 0));
	AWAIT_EVENT_ERROR(server.eq, FI_ECONNRESET);
	close_listener(listener);
}

static void connect_and_wait(struct peer parent, void *name)
{
	struct end client = OPEN_END(NULL);
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	sleep_for(0.05);
	OK(fi_connect(client.ep, name, NULL, 0));
	RETURNS(fi_eq_sread(client.eq, &kind, &entry, sizeof entry, -1, 0), sizeof entry);
	CHECK_EQ(kind, FI_CONNECTED);
	barrier(parent);
	pause();
}

static void sleep_on_descriptor(struct fid_fabric *fabric, struct fid_eq *eq)
{
	struct pollfd wanted = {.events = POLLIN};
	OK(fi_control(&eq->fid, FI_GETWAIT, &wanted.fd));
	while (fi_trywait(fabric, &(fid_t){&eq->fid}, 1) == 0)
		CHECK_EQ(poll(&wanted, 1, (int)scaled(10000)), 1);
}

CONNECTED(sleepers_hear_of_a_request_and_of_a_dead_peer)
{
	struct listener listener = open_listener();
	struct peer peer = start_peer(connect_and_wait, listener.name.bytes);
	sleep_on_descriptor(listener.fabric, listener.eq);
	struct end server = accept_next(listener, (struct node_spec){0});
	char buffer[8];
	OK(fi_recv(server.ep, buffer, sizeof buffer, NULL, 0, buffer));
	barrier(peer);
	server.node->paused = true;
	OK(RETRY(fi_trywait(server.node->fabric, &(fid_t){&server.eq->fid}, 1)));
	kill_peer(peer);
	sleep_on_descriptor(server.node->fabric, server.eq);
	AWAIT_EVENT(server.eq, FI_SHUTDOWN);
	server.node->paused = false;
	AWAIT_ERROR(server.node, buffer, FI_ECONNRESET);
	close_listener(listener);
}

CONNECTED(a_request_needs_the_job_secret)
{
	setenv("FI_TCP_SECRET", "right", 1);
	CONNECT(client, server);
	TRANSFER(client.node, server.node, 100);
	TRANSFER(server.node, client.node, MIB);

	struct listener listener = open_listener();
	setenv("FI_TCP_SECRET", "wrong", 1);
	struct end stranger = OPEN_END(NULL);
	OK(fi_connect(stranger.ep, listener.name.bytes, NULL, 0));
	CHECK_NO_EVENT(listener.eq);
	struct fi_eq_err_entry error = AWAIT_EVENT_ERROR(stranger.eq, FI_EKEYREJECTED);
	CHECK_CONTAINS(error.err_data, "job secrets");
	CHECK_NO_EVENT(listener.eq);
	close_listener(listener);
}

CONNECTED(automatic_progress_serves_a_target_that_makes_no_calls)
{
	CONNECT(client, server, .caps = FI_MSG | FI_RMA, .progress = FI_PROGRESS_AUTO);
	struct region region = new_region(server.node, MIB, REMOTE_ACCESS);
	char *written = pattern_of(MIB, 4);
	server.node->paused = true;
	POST(rma_write(client.node, 0, written, MIB, region.address, region.key, FI_COMPLETION));
	AWAIT(client.node, written);
	CHECK_PATTERN(region.bytes, MIB, 4);
}

CONNECTED(closing_a_passive_endpoint_leaves_the_programs_own_events_alone, .once = true)
{
	struct listener listener = open_listener();
	struct fi_eq_attr attr = {.flags = FI_WRITE};
	struct fid_eq *eq;
	struct fid_pep *pep;
	uint32_t kind;
	listener.info->src_addrlen = 0;
	OK(fi_eq_open(listener.fabric, &attr, &eq, NULL));
	OK(fi_passive_ep(listener.fabric, listener.info, &pep, NULL));
	OK(fi_pep_bind(pep, &eq->fid, 0));
	struct fi_eq_entry written = {.fid = &pep->fid, .context = &attr}, read;
	RETURNS(fi_eq_write(eq, FI_SHUTDOWN, &written, sizeof written, 0), sizeof written);
	OK(fi_close(&pep->fid));
	RETURNS(fi_eq_read(eq, &kind, &read, sizeof read, 0), sizeof read);
	CHECK(kind == FI_SHUTDOWN && read.context == &attr);
	OK(fi_close(&eq->fid));
	close_listener(listener);
}
