#include "connection.h"

enum { MEMBERS = 3 };

/* Members of one shared receive context, each with a queue of its own, and two senders. */
struct group {
	struct node *owner, *members[MEMBERS], *sender, *other_sender;
	struct fid_ep *srx;
	fi_addr_t sender_addr, other_addr;
};

static struct fid_ep *open_srx(struct node *owner)
{
	struct fid_ep *srx;
	OK(fi_srx_context(owner->domain, owner->info->rx_attr, &srx, NULL));
	close_with_node(owner, &srx->fid);
	return srx;
}

static void ask_for_sharing(struct fi_info *hints)
{
	hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
}

static struct group open_sharing(uint64_t caps, enum fi_progress progress)
{
	struct group group = {.sender = OPEN_NODE(), .other_sender = OPEN_NODE()};
	struct node_spec spec = {.caps = FI_MSG | FI_TAGGED | caps, .disabled = true,
				 .progress = progress, .edit_hints = ask_for_sharing};
	spec.domain_of = group.owner = open_node(&spec);
	group.srx = open_srx(group.owner);
	for (int i = 0; i < MEMBERS; i++) {
		struct node *member = group.members[i] = open_node(&spec);
		OK(fi_close(&member->ep->fid));
		OK(fi_endpoint(member->domain, member->info, &member->ep, NULL));
		OK(fi_ep_bind(member->ep, &group.owner->av->fid, 0));
		OK(fi_ep_bind(member->ep, &member->rx_cq->fid, FI_TRANSMIT | FI_RECV));
		OK(fi_ep_bind(member->ep, &group.srx->fid, 0));
		OK(fi_enable(member->ep));
		CHECK_EQ(insert_name(group.sender, name_of(member)), i);
		CHECK_EQ(insert_name(group.other_sender, name_of(member)), i);
	}
	group.sender_addr = insert_name(group.owner, name_of(group.sender));
	group.other_addr = insert_name(group.owner, name_of(group.other_sender));
	return group;
}

#define OPEN_SHARING(caps) open_sharing(caps, FI_PROGRESS_MANUAL)

/* Returns once the message is at its member. */
static void deliver(struct node *from, fi_addr_t to, size_t len, uint64_t tag, uint64_t seed)
{
	char *bytes = pattern_of(len, seed);
	POST(tagged_send(from, to, bytes, len, tag, FI_COMPLETION | FI_TRANSMIT_COMPLETE));
	AWAIT(from, bytes);
}

TEST(a_buffer_completes_on_the_queue_of_the_member_that_fills_it, .quick = true)
{
	struct group group = OPEN_SHARING(0);
	int turn = 0;
	FOR_SOME_SIZES(len) {
		for (int expected = 0; expected < 2; expected++, turn = (turn + 1) % MEMBERS) {
			char *sent = pattern_of(len, turn), *received = buffer_of(len);
			if (expected)
				POST(fi_recv(group.srx, received, len, NULL, 0, received));
			POST(fi_send(group.sender->ep, sent, len, NULL, turn, sent));
			if (!expected) {
				CHECK_QUIET(group.members[turn]);
				POST(fi_recv(group.srx, received, len, NULL, 0, received));
			}
			CHECK_EQ(AWAIT(group.members[turn], received).len, len);
			CHECK_PATTERN(received, len, turn);
			AWAIT(group.sender, sent);
		}
	}
}

TEST(tags_and_sources_choose_among_all_members)
{
	struct group group = OPEN_SHARING(FI_DIRECTED_RECV | FI_SOURCE);
	char early[8], first[8], second[8];
	POST(fi_trecv(group.srx, early, 8, NULL, group.other_addr, 5, 0, early));
	deliver(group.sender, 0, 8, 4, 10);
	deliver(group.sender, 1, 8, 5, 11);
	deliver(group.sender, 1, 8, 5, 12);
	deliver(group.other_sender, 2, 8, 5, 13);
	CHECK_EQ(AWAIT(group.members[2], early).source, group.other_addr);
	CHECK_PATTERN(early, 8, 13);
	POST(fi_trecv(group.srx, first, 8, NULL, group.sender_addr, 5, 0, first));
	POST(fi_trecv(group.srx, second, 8, NULL, FI_ADDR_UNSPEC, 5, 0, second));
	AWAIT(group.members[1], first);
	AWAIT(group.members[1], second);
	CHECK_PATTERN(first, 8, 11);
	CHECK_PATTERN(second, 8, 12);
}

TEST(peek_claim_and_cancel)
{
	struct group group = OPEN_SHARING(0);
	char buffer[8];
	struct iovec iov = {buffer, sizeof buffer};
	struct fi_msg_tagged search = {.msg_iov = &iov, .iov_count = 1, .tag = 3, .context = buffer};
	POST(fi_trecvmsg(group.srx, &search, FI_PEEK));
	AWAIT_ERROR(group.members[0], buffer, FI_ENOMSG);
	deliver(group.sender, 2, 8, 3, 1);
	POST(fi_trecvmsg(group.srx, &search, FI_PEEK | FI_CLAIM));
	CHECK_EQ(AWAIT(group.members[2], buffer).len, 8);
	POST(fi_trecvmsg(group.srx, &search, FI_CLAIM));
	AWAIT(group.members[2], buffer);
	CHECK_PATTERN(buffer, 8, 1);

	POST(fi_trecvmsg(group.srx, &search, 0));
	close_node(group.members[0]);
	OK(fi_cancel(&group.srx->fid, buffer));
	AWAIT_ERROR(group.members[1], buffer, FI_ECANCELED);
}

TEST(a_multi_receive_buffer_is_released_once)
{
	struct group group = OPEN_SHARING(FI_TAGGED_MULTI_RECV);
	char *buffer = buffer_of(MEMBERS * 100 + 10);
	OK(fi_setopt(&group.srx->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){11},
		     sizeof(size_t)));
	deliver(group.sender, 0, 100, 1, 0);
	deliver(group.sender, 1, 100, 1, 1);
	struct iovec iov = {buffer, MEMBERS * 100 + 10};
	struct fi_msg_tagged many = {.msg_iov = &iov, .iov_count = 1, .tag = 1, .context = buffer};
	POST(fi_trecvmsg(group.srx, &many, FI_MULTI_RECV));
	deliver(group.sender, 2, 100, 1, 2);
	for (int i = 0; i < MEMBERS; i++) {
		struct completion part = AWAIT(group.members[i], buffer);
		CHECK(part.buf == buffer + i * 100);
		CHECK_PATTERN(part.buf, 100, i);
		CHECK_EQ(!!(part.flags & FI_MULTI_RECV), i == MEMBERS - 1);
	}
}

TEST(order_holds_while_a_thread_receives_and_the_program_posts)
{
	enum { EACH = 2000 };
	struct group group = open_sharing(0, FI_PROGRESS_AUTO);
	int *received = buffer_of(EACH * sizeof(int)), next[MEMBERS] = {0};
	for (int i = 0; i < EACH; i++) {
		POST(fi_inject(group.sender->ep, &i, sizeof i, i % MEMBERS));
		if (i % 2)
			for (int slot = i - 1; slot <= i; slot++)
				POST(fi_recv(group.srx, &received[slot], sizeof(int), NULL, 0, NULL));
	}
	for (int i = 0; i < EACH; i++)
		AWAIT(group.members[i % MEMBERS], NULL);
	for (int i = 0; i < EACH; i++)
		CHECK_EQ(received[i] / MEMBERS, next[received[i] % MEMBERS]++);
}

static void send_and_wait(struct peer parent, void *name)
{
	struct node *node = OPEN_NODE();
	struct name own = name_of(node);
	SEND(node, insert_name(node, *(struct name *)name), 8, 1);
	TELL(parent, own);
	pause();
}

TEST(a_lost_peer_fails_the_shared_receives_that_name_it)
{
	struct group group = OPEN_SHARING(FI_DIRECTED_RECV);
	struct name name = name_of(group.members[1]);
	struct peer peer = start_peer(send_and_wait, &name);
	char greeting[8], never[8];
	HEAR(peer, name);
	fi_addr_t addr = insert_name(group.owner, name);
	POST(fi_trecv(group.srx, greeting, 8, NULL, addr, 1, 0, greeting));
	POST(fi_trecv(group.srx, never, 8, NULL, addr, 2, 0, never));
	AWAIT(group.members[1], greeting);
	kill_peer(peer);
	AWAIT_ERROR(group.members[0], never, FI_ECONNRESET);
}

TEST(misuse_is_refused)
{
	struct group group = OPEN_SHARING(0);
	struct node *apart = OPEN_NODE(.domain_of = group.owner, .disabled = true);
	RETURNS(fi_close(&group.srx->fid), -FI_EBUSY);
	RETURNS(fi_inject(group.srx, "x", 1, 0), -FI_EOPNOTSUPP);
	RETURNS(fi_ep_bind(OPEN_NODE(.disabled = true)->ep, &group.srx->fid, 0), -FI_EDOMAIN);
	OK(fi_ep_bind(apart->ep, &group.srx->fid, 0));
	RETURNS(fi_ep_bind(apart->ep, &group.srx->fid, 0), -FI_EINVAL);
	/* It has an address vector of its own. */
	RETURNS(fi_enable(apart->ep), -FI_EINVAL);
}

static struct fid_stx *stx;
static struct fid_ep *srx;

static void bind_contexts(struct node *node)
{
	OK(fi_ep_bind(node->ep, &stx->fid, 0));
	if (srx)
		OK(fi_ep_bind(node->ep, &srx->fid, 0));
}

static struct node *open_owner(void)
{
	struct node *owner = OPEN_NODE(.edit_hints = ask_for_sharing);
	OK(fi_stx_context(owner->domain, owner->info->tx_attr, &stx, NULL));
	close_with_node(owner, &stx->fid);
	return owner;
}

TEST(endpoints_that_share_a_transmit_context_keep_their_own_queues, .quick = true)
{
	struct node *owner = open_owner();
	OPEN_PAIR(a, b, .domain_of = owner, .edit_hints = ask_for_sharing,
		  .before_enable = bind_contexts);
	TRANSFER(a, b, 100);
	TRANSFER(b, a, MIB);
	RETURNS(fi_close(&stx->fid), -FI_EBUSY);
}

TEST(an_unused_transmit_context_may_outlast_its_domain)
{
	struct node *node = OPEN_NODE();
	struct fid_domain *domain;
	OK(fi_domain(node->fabric, node->info, &domain, NULL));
	OK(fi_stx_context(domain, NULL, &stx, NULL));
	OK(fi_close(&domain->fid));
	OK(fi_close(&stx->fid));
}

TEST(connections_share_buffers_that_outlive_them, .providers = NETWORK_PROVIDERS, .quick = true)
{
	struct node *owner = open_owner();
	struct listener listener = open_listener();
	struct end clients[MEMBERS], servers[MEMBERS];
	char *buffers[MEMBERS];
	srx = open_srx(owner);
	for (int i = 0; i < MEMBERS; i++) {
		buffers[i] = buffer_of(MIB);
		POST(fi_trecv(srx, buffers[i], MIB, NULL, 0, 0, -1, buffers[i]));
	}
	for (int i = 0; i < MEMBERS; i++) {
		clients[i] = OPEN_END(NULL);
		OK(fi_connect(clients[i].ep, listener.name.bytes, NULL, 0));
		servers[i] = accept_next(listener, (struct node_spec){.domain_of = owner,
								      .before_enable = bind_contexts});
		AWAIT_EVENT(clients[i].eq, FI_CONNECTED);
	}
	for (int i = 0; i < MEMBERS; i++) {
		SEND(clients[i].node, 0, MIB >> 8 * i, i);
		CHECK_EQ(AWAIT(servers[i].node, buffers[i]).tag, i);
		CHECK_PATTERN(buffers[i], MIB >> 8 * i, i);
		close_node(clients[i].node);
		AWAIT_EVENT(servers[i].eq, FI_SHUTDOWN);
		close_node(servers[i].node);
	}
	close_listener(listener);
}

TEST(the_queue_of_a_member_may_be_bound_to_the_context_too)
{
	struct group group = OPEN_SHARING(0);
	char *received = buffer_of(8);
	OK(fi_ep_bind(group.srx, &group.members[0]->rx_cq->fid, FI_RECV));
	POST(fi_trecv(group.srx, received, 8, NULL, FI_ADDR_UNSPEC, 1, 0, received));
	SEND(group.sender, 0, 8, 1);
	AWAIT(group.members[0], received);
	CHECK_PATTERN(received, 8, 1);
}
