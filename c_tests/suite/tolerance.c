/* Arguments and orders of calls that programs use because libfabric's providers let them. */
#include "endpoints/connection.h"

#include <rdma/fi_collective.h>

TEST(flags_of_the_other_side_and_capabilities_are_ignored, .quick = true)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	uint64_t idle = FI_COMMIT_COMPLETE | FI_SOURCE | FI_HMEM | FI_RMA_EVENT;
	FOR_SOME_SIZES(len) {
		char *sent = pattern_of(len, 1), *received = buffer_of(len);
		struct region target = new_region(b, len, REMOTE_ACCESS);
		POST(tagged_receive(b, FI_ADDR_UNSPEC, received, len, 1, idle | FI_INJECT | FI_FENCE));
		POST(tagged_send(a, b->addr, sent, len, 1, idle | FI_MULTI_RECV));
		CHECK_EQ(AWAIT(a, sent).flags, FI_TAGGED | FI_SEND);
		CHECK_EQ(AWAIT(b, received).flags, FI_TAGGED | FI_RECV);
		CHECK_PATTERN(received, len, 1);
		POST(rma_write(a, b->addr, sent, len, target.address, target.key, idle));
		AWAIT(a, sent);
		CHECK_PATTERN(target.bytes, len, 1);
	}
}

TEST(a_peek_that_claims_and_discards_drops_the_message)
{
	OPEN_PAIR(a, b);
	struct fi_context context;
	SEND(a, b->addr, 8, 1);
	AWAIT_ARRIVAL(b, 1);
	CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, FI_CLAIM | FI_DISCARD, &context).len, 8);
	CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 1, 0, FI_CLAIM, &context).err, FI_ENOMSG);
}

TEST(a_receive_without_a_buffer_has_no_room)
{
	OPEN_PAIR(a, b);
	POST(fi_recv(b->ep, NULL, 64, NULL, FI_ADDR_UNSPEC, a));
	POST(fi_recv(b->ep, NULL, 64, NULL, FI_ADDR_UNSPEC, b));
	POST(fi_inject(a->ep, NULL, 0, b->addr));
	POST(fi_inject(a->ep, "message", 8, b->addr));
	CHECK_EQ(AWAIT(b, a).len, 0);
	CHECK_EQ(AWAIT_ERROR(b, b, FI_ETRUNC).olen, 8);
}

TEST(a_receive_may_claim_any_length)
{
	OPEN_PAIR(a, b);
	FOR_SOME_SIZES(len) {
		char *received = buffer_of(len);
		POST(fi_trecv(b->ep, received, SIZE_MAX, NULL, FI_ADDR_UNSPEC, 1, 0, received));
		SEND(a, b->addr, len, 1);
		CHECK_EQ(AWAIT(b, received).len, len);
		CHECK_PATTERN(received, len, 1);
	}
}

TEST(the_shorter_side_sets_the_length_of_an_access, .quick = true)
{
	OPEN_PAIR(a, b, .caps = FI_RMA);
	FOR_SOME_SIZES(len) {
		struct region target = new_region(b, 3 * len, REMOTE_ACCESS);
		struct fi_rma_iov remote[] = {{target.address, 2 * len, target.key},
					      {target.address + 2 * len, len, target.key}};
		struct iovec local = {pattern_of(len, 1), len};
		struct fi_msg_rma access = {&local, NULL, 1, b->addr, remote, 2, a, 0};
		POST(fi_writemsg(a->ep, &access, 0));
		AWAIT(a, a);
		CHECK_PATTERN(target.bytes, len, 1);
		CHECK_FILLED(target.bytes + len, 2 * len, 0);

		char *read = local.iov_base = memset(buffer_of(2 * len), 7, 2 * len);
		POST(fi_readmsg(a->ep, &access, 0));
		AWAIT(a, a);
		CHECK_PATTERN(read, len, 1);
		CHECK_FILLED(read + len, len, 7);

		local = (struct iovec){memset(read, 7, 2 * len), 2 * len};
		remote[0].len = len;
		access.rma_iov_count = 1;
		POST(fi_readmsg(a->ep, &access, 0));
		AWAIT(a, a);
		CHECK_PATTERN(read, len, 1);
		CHECK_FILLED(read + len, len, 7);
	}
}

TEST(an_atomic_s_target_and_result_may_have_room_to_spare)
{
	OPEN_PAIR(a, b, .caps = FI_ATOMIC);
	struct region target = new_region(b, 16, REMOTE_ACCESS);
	uint64_t *words = (uint64_t *)target.bytes, addend = 2, result[] = {7, 7};
	words[0] = words[1] = 40;
	struct fi_msg_atomic sum = {&(struct fi_ioc){&addend, 1}, NULL, 1, b->addr,
				    &(struct fi_rma_ioc){target.address, 2, target.key}, 1,
				    FI_UINT64, FI_SUM, a, 0};
	POST(fi_fetch_atomicmsg(a->ep, &sum, &(struct fi_ioc){result, 2}, NULL, 1, 0));
	AWAIT(a, a);
	CHECK(words[0] == 42 && words[1] == 40 && result[0] == 40 && result[1] == 7);
}

TEST(a_counter_can_be_bound_late_or_for_nothing)
{
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	struct fid_cntr *sends = bind_counter(a, FI_SEND), *receives = bind_counter(b, FI_RECV);
	struct fid_cntr *idle = bind_counter(a, 0);
	TRANSFER(a, b, 8);
	TRANSFER(a, b, MIB);
	CHECK(fi_cntr_read(sends) == 2 && fi_cntr_read(receives) == 2 && fi_cntr_read(idle) == 0);
}

TEST(receives_can_be_posted_before_connecting_or_accepting_enables, .providers = NETWORK_PROVIDERS)
{
	struct listener listener = open_listener();
	struct end client = OPEN_END(NULL);
	char *answer = buffer_of(8), *question = buffer_of(8);
	OK(fi_recv(client.ep, answer, 8, NULL, 0, &client));
	OK(fi_cancel(&client.ep->fid, &client));
	AWAIT_ERROR(client.node, &client, FI_ECANCELED);
	OK(fi_recv(client.ep, answer, 8, NULL, 0, answer));
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	struct end server = OPEN_END(next_request(listener));
	OK(fi_recv(server.ep, question, 8, NULL, 0, question));
	OK(fi_accept(server.ep, NULL, 0));
	AWAIT_EVENT(server.eq, FI_CONNECTED);
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	POST(fi_inject(client.ep, pattern_of(8, 1), 8, 0));
	POST(fi_inject(server.ep, pattern_of(8, 2), 8, 0));
	AWAIT(server.node, question);
	AWAIT(client.node, answer);
	CHECK_PATTERN(question, 8, 1);
	CHECK_PATTERN(answer, 8, 2);
	close_listener(listener);
}

static void ask_for_a_connection(struct fi_info *hints)
{
	hints->ep_attr->type = FI_EP_MSG;
}

TEST(a_connection_is_reported_to_the_domain_s_event_queue, .providers = NETWORK_PROVIDERS)
{
	struct listener listener = open_listener();
	struct node *client =
		OPEN_NODE(.edit_hints = ask_for_a_connection, .host = local_host(), .disabled = true);
	struct fid_eq *events;
	OK(fi_eq_open(client->fabric, &(struct fi_eq_attr){0}, &events, NULL));
	OK(fi_domain_bind(client->domain, &events->fid, 0));
	OK(fi_connect(client->ep, listener.name.bytes, NULL, 0));
	accept_next(listener, (struct node_spec){0});
	CHECK(AWAIT_EVENT(events, FI_CONNECTED).fid == &client->ep->fid);
	close_listener(listener);

	/* The domain holds the queue, and the queue holds the fabric. */
	struct fid_domain *domain = client->domain;
	struct fid_fabric *fabric = client->fabric;
	client->owns_domain = false;
	close_node(client);
	OK(fi_close(&domain->fid));
	OK(fi_close(&events->fid));
	OK(fi_close(&fabric->fid));
}

TEST(hints_that_ask_for_no_more_than_is_offered_are_met)
{
	struct fi_info *hints = hints_for(&(struct node_spec){0}), *info;
	hints->ep_attr->max_msg_size = SIZE_MAX;
	hints->ep_attr->max_order_war_size = MIB;
	hints->tx_attr->op_flags = FI_COMMIT_COMPLETE;
	hints->domain_attr->mr_key_size = 16;
	hints->domain_attr->max_ep_srx_ctx = 8192;
	OK(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info));
	CHECK(info->domain_attr->mr_key_size == 8 && info->domain_attr->max_ep_srx_ctx == 8192);
	fi_freeinfo(info);
	hints->tx_attr->msg_order = FI_ORDER_RMA_WAR;
	RETURNS(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info), -FI_ENODATA);
	fi_freeinfo(hints);
}

TEST(connected_endpoints_go_by_libfabric_s_name_for_their_protocol, TESTS_TCP)
{
	struct fi_info *hints = hints_for(&(struct node_spec){0}), *info;
	hints->ep_attr->type = FI_EP_UNSPEC;
	hints->ep_attr->protocol = FI_PROTO_SOCK_TCP;
	OK(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info));
	CHECK(info->ep_attr->type == FI_EP_MSG && info->ep_attr->protocol == FI_PROTO_SOCK_TCP);
	fi_freeinfo(info);
	fi_freeinfo(hints);
}

TEST(any_event_queue_can_be_written_and_read_without_the_kind, .once = true)
{
	struct node *node = OPEN_NODE();
	struct fid_eq *events;
	char text[4];
	OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){0}, &events, NULL));
	close_with_node(node, &events->fid);
	RETURNS(fi_eq_write(events, FI_NOTIFY, "abc", 4, 0), 4);
	RETURNS(fi_eq_read(events, NULL, text, sizeof text, 0), 4);
	CHECK(!strcmp(text, "abc"));
}

TEST(the_offset_of_a_registration_is_ignored, .once = true)
{
	OPEN_PAIR(a, b, .caps = FI_RMA);
	char *memory = buffer_of(16);
	struct fid_mr *region;
	OK(fi_mr_reg(b->domain, memory, 16, REMOTE_ACCESS, 8, 1, 0, &region, NULL));
	close_with_node(b, &region->fid);
	POST(fi_write(a->ep, pattern_of(8, 1), 8, NULL, b->addr, 8, fi_mr_key(region), a));
	AWAIT(a, a);
	CHECK_FILLED(memory, 8, 0);
	CHECK_PATTERN(memory + 8, 8, 1);
}

TEST(a_collective_that_only_moves_data_can_be_queried_without_a_type, .once = true)
{
	struct node *node = OPEN_NODE(.caps = FI_MSG | FI_COLLECTIVE);
	struct fi_collective_attr attr = {.op = FI_NOOP, .datatype = FI_VOID};
	OK(fi_query_collective(node->domain, FI_BROADCAST, &attr, 0));
	attr.op = FI_SUM;
	RETURNS(fi_query_collective(node->domain, FI_ALLREDUCE, &attr, 0), -FI_EOPNOTSUPP);
}
