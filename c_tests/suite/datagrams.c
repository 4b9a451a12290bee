/* The udp provider. */
#include "test.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/fi_trigger.h>

static void plain(struct fi_info *hints)
{
	hints->ep_attr->type = FI_EP_DGRAM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = 0;
	hints->domain_attr->cq_data_size = 0;
}

static void with_data(struct fi_info *hints)
{
	plain(hints);
	hints->domain_attr->cq_data_size = 8;
}

#define AT(address) .provider = "udp", .host = address
#define UDP AT("127.0.0.1"), .caps = FI_MSG | FI_SOURCE, .edit_hints = plain

static void check_sizes(const char *host, void (*edit)(struct fi_info *))
{
	OPEN_PAIR(a, b, AT(host), .caps = FI_MSG | FI_SOURCE, .edit_hints = edit);
	size_t most = a->info->ep_attr->max_msg_size, sizes[] = {0, 1, 100, most};
	char *in = buffer_of(most + 1);
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		size_t len = sizes[i];
		char *out = pattern_of(len + 1, i);
		struct iovec from[] = {{out, len / 3}, {out + len / 3, len - len / 3}};
		struct iovec to[] = {{in, len / 2}, {in + len / 2, most + 1 - len / 2}};
		POST(fi_sendv(a->ep, from, NULL, 2, b->addr, out));
		CHECK_EQ(AWAIT(a, out).flags, FI_MSG | FI_SEND);
		POST(fi_recvv(b->ep, to, NULL, 2, FI_ADDR_UNSPEC, in));
		struct completion done = AWAIT(b, in);
		CHECK(done.flags == (FI_MSG | FI_RECV) && done.len == len && done.source == a->addr);
		CHECK_PATTERN(in, len, i);
	}
	RETURNS(fi_send(a->ep, in, most + 1, NULL, b->addr, NULL), -FI_EMSGSIZE);
}

TEST(every_size_arrives_whole, .once = true, .quick = true)
{
	check_sizes("127.0.0.1", plain);
	check_sizes("127.0.0.1", with_data);
	check_sizes("::1", plain);
}

TEST(the_trace_has_their_calls, .once = true)
{
	setenv("FI_HOOK", "trace", 1);
	capture_stderr();
	check_sizes("127.0.0.1", plain);
	CHECK_CONTAINS(captured_stderr(), "fi_sendv count=2 dest_addr=1 context=");
}

TEST(a_plain_socket_is_a_peer, .once = true)
{
	struct node *node = OPEN_NODE(AT("127.0.0.1"), .caps = FI_MSG | FI_SOURCE | FI_SOURCE_ERR,
				      .edit_hints = plain);
	CHECK_EQ(node->info->ep_attr->protocol, FI_PROTO_UDP);
	struct name name = name_of(node), other = {.len = sizeof(struct sockaddr_in)};
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	char text[8] = "";
	SYSTEM(connect(fd, (struct sockaddr *)name.bytes, name.len));
	SYSTEM(getsockname(fd, (struct sockaddr *)other.bytes, &(socklen_t){other.len}));
	SYSTEM(send(fd, "ping", 4, 0));
	POST(fi_recv(node->ep, text, sizeof text, NULL, FI_ADDR_UNSPEC, text));
	CHECK_EQ(AWAIT_ERROR(node, text, FI_EADDRNOTAVAIL).len, 4);
	CHECK(strcmp(text, "ping") == 0);
	fi_addr_t peer = insert_name(node, other);
	POST(fi_inject(node->ep, "pong", 4, peer));
	CHECK(recv(fd, text, sizeof text, 0) == 4 && strcmp(text, "pong") == 0);
	RETURNS(fi_injectdata(node->ep, "x", 1, 7, peer), -FI_EOPNOTSUPP);
	close(fd);
}

TEST(remote_data_arrives_and_strangers_are_ignored, .once = true)
{
	OPEN_PAIR(a, b, AT("127.0.0.1"), .caps = FI_MSG, .edit_hints = with_data);
	struct node *stranger = OPEN_NODE(UDP);
	char byte;
	POST(fi_recv(b->ep, &byte, 1, NULL, FI_ADDR_UNSPEC, &byte));
	POST(fi_inject(stranger->ep, pattern_of(40, 1), 40, insert_name(stranger, name_of(b))));
	POST(fi_injectdata(a->ep, "x", 1, 0xfedcba9876543210, b->addr));
	struct completion done = AWAIT(b, &byte);
	CHECK(done.flags & FI_REMOTE_CQ_DATA && done.data == 0xfedcba9876543210 && byte == 'x');
}

TEST(truncation_cancellation_selective_completion_and_counters, .once = true)
{
	struct node *node = OPEN_NODE(UDP, .selective = true, .disabled = true);
	struct fid_cntr *counter = bind_counter(node, FI_SEND | FI_RECV);
	char *out = pattern_of(20, 1), *in = buffer_of(20);
	RETURNS(fi_recv(node->ep, in, 8, NULL, FI_ADDR_UNSPEC, in), -FI_EOPBADSTATE);
	OK(fi_enable(node->ep));
	fi_addr_t self = insert_name(node, name_of(node));
	POST(fi_recv(node->ep, in, 20, NULL, FI_ADDR_UNSPEC, out));
	POST(fi_recv(node->ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
	OK(fi_cancel(&node->ep->fid, out));
	AWAIT_ERROR(node, out, FI_ECANCELED);
	POST(fi_send(node->ep, out, 20, NULL, self, NULL));
	struct completion done = AWAIT_ERROR(node, in, FI_ETRUNC);
	CHECK(done.len == 8 && done.olen == 12);
	CHECK_PATTERN(in, 8, 1);
	CHECK_FILLED(in + 8, 12, 0);
	POST(fi_recv(node->ep, in, 20, NULL, FI_ADDR_UNSPEC, NULL));
	POST(fi_sendmsg(node->ep, &(struct fi_msg){.addr = self, .context = out}, FI_COMPLETION));
	AWAIT(node, out);
	WAIT_UNTIL(fi_cntr_read(counter) == 3);
	CHECK_EQ(fi_cntr_readerr(counter), 2);
	RETURNS(fi_send(node->ep, out, 1, NULL, self + 1, NULL), -FI_EINVAL);
	RETURNS(fi_tsend(node->ep, out, 1, NULL, self, 0, NULL), -FI_ENOSYS);
	RETURNS(fi_sendmsg(node->ep, &(struct fi_msg){0}, FI_DELIVERY_COMPLETE), -FI_EBADFLAGS);
}

TEST(the_descriptor_is_readable_only_when_a_receive_can_end, .once = true)
{
	OPEN_PAIR(a, b, UDP, .wait = FI_WAIT_FD);
	struct pollfd waiting = {.events = POLLIN};
	struct fid *queue = &b->rx_cq->fid;
	struct fi_cq_tagged_entry entry;
	char byte;
	OK(fi_control(queue, FI_GETWAIT, &waiting.fd));
	POST(fi_inject(a->ep, "x", 1, b->addr));
	OK(fi_trywait(b->fabric, &queue, 1));
	CHECK_EQ(poll(&waiting, 1, 20), 0);
	for (int round = 0; round < 2; round++) {
		POST(fi_recv(b->ep, &byte, 1, NULL, FI_ADDR_UNSPEC, &byte));
		if (round) {
			OK(fi_trywait(b->fabric, &queue, 1));
			POST(fi_inject(a->ep, "y", 1, b->addr));
		}
		CHECK_EQ(poll(&waiting, 1, 1000 * WAIT_SECONDS), 1);
		RETURNS(fi_cq_sread(b->rx_cq, &entry, 1, NULL, 1000 * WAIT_SECONDS), 1);
		CHECK_EQ(byte, "xy"[round]);
	}
}

TEST(automatic_progress_needs_no_call, .once = true)
{
	OPEN_PAIR(a, b, UDP, .progress = FI_PROGRESS_AUTO);
	volatile char byte = 0;
	b->paused = true;
	drive_for(0.01);
	POST(fi_recv(b->ep, (char *)&byte, 1, NULL, FI_ADDR_UNSPEC, b));
	POST(fi_inject(a->ep, "x", 1, b->addr));
	WAIT_UNTIL(byte == 'x');
	b->paused = false;
	AWAIT(b, b);
}

static void sharing(struct fi_info *hints)
{
	plain(hints);
	hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
}

TEST(endpoints_share_contexts, .once = true)
{
#define SHARING AT("127.0.0.1"), .caps = FI_MSG, .edit_hints = sharing, .disabled = true
	struct node *first = OPEN_NODE(SHARING), *nodes[] = {first, OPEN_NODE(SHARING, .domain_of = first)};
	struct fid_stx *stx;
	struct fid_ep *srx;
	char bytes[3];
	OK(fi_stx_context(first->domain, first->info->tx_attr, &stx, NULL));
	OK(fi_srx_context(first->domain, first->info->rx_attr, &srx, NULL));
	close_with_node(first, &stx->fid);
	close_with_node(first, &srx->fid);
	for (int i = 0; i < 3; i++)
		POST(fi_recv(srx, &bytes[i], 1, NULL, FI_ADDR_UNSPEC, &bytes[i]));
	for (int i = 0; i < 2; i++) {
		OK(fi_ep_bind(nodes[i]->ep, &stx->fid, 0));
		OK(fi_ep_bind(nodes[i]->ep, &srx->fid, 0));
		OK(fi_enable(nodes[i]->ep));
		POST(fi_inject(first->ep, "xy" + i, 1, insert_name(first, name_of(nodes[i]))));
		AWAIT(nodes[i], &bytes[i]);
		CHECK_EQ(bytes[i], "xy"[i]);
	}
	RETURNS(fi_close(&srx->fid), -FI_EBUSY);
	RETURNS(fi_close(&stx->fid), -FI_EBUSY);
	OK(fi_cancel(&srx->fid, &bytes[2]));
	AWAIT_ERROR(first, &bytes[2], FI_ECANCELED);

	POST(fi_recv(srx, bytes, 1, NULL, FI_ADDR_UNSPEC, bytes));
	OK(fi_close(&first->ep->fid));
	first->ep = NULL;
	OK(fi_cancel(&srx->fid, bytes));
	AWAIT_ERROR(nodes[1], bytes, FI_ECANCELED);
}

TEST(deferred_work_is_refused, .once = true)
{
	struct node *node = OPEN_NODE(UDP);
	RETURNS(fi_control(&node->domain->fid, FI_QUEUE_WORK, &(struct fi_deferred_work){0}),
		-FI_ENOSYS);
}

TEST(an_endpoint_at_a_wildcard_receives_on_every_address, .once = true)
{
	struct node *server = OPEN_NODE(AT("0.0.0.0"), .caps = FI_MSG, .edit_hints = plain);
	struct node *client = OPEN_NODE(UDP);
	struct name names[] = {name_of(server), name_of(server)};
	memcpy(names[1].bytes + offsetof(struct sockaddr_in, sin_addr), (char[]){127, 0, 0, 2}, 4);
	for (size_t i = 0; i < COUNT_OF(names); i++) {
		char *in = buffer_of(8);
		fi_addr_t to = insert_name(client, names[i]);
		POST(fi_recv(server->ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
		POST(fi_inject(client->ep, pattern_of(8, i), 8, to));
		AWAIT(server, in);
		CHECK_PATTERN(in, 8, i);
	}
}
