/* Device-to-device copies between local processes. */
#include "gpu.h"

#define LEN (4 * MIB)

struct order {
	/* A fresh allocation of this kind, or the last one again for HOST. */
	enum kind kind;
	size_t offset, len;
	bool frees_last;
};

/* Sends the pattern whose seed is the length, as told, until it is told a length of 0. */
static void sender(struct peer parent, void *p2p)
{
	struct node *node = OPEN_NODE(WITH_GPU);
	fi_addr_t to = meet(parent, node);
	struct memory memory = {0};
	if (p2p)
		OK(set_p2p(&node->ep->fid, *(int *)p2p));
	for (struct order order; HEAR(parent, order), order.len;) {
		if (order.frees_last)
			release(&memory);
		else if (order.kind != HOST && memory.mr)
			OK(fi_close(&memory.mr->fid));
		if (order.kind != HOST) {
			memory = allocate(order.kind, LEN);
			OK(try_register(node, &memory, 0));
		}
		char *pattern = malloc(order.len);
		fill_pattern(pattern, order.len, order.len);
		put_bytes(&memory, order.offset, pattern, order.len);
		free(pattern);
		POST(fi_send(node->ep, memory.bytes + order.offset, order.len, memory.desc, to, NULL));
		AWAIT(node, NULL);
	}
	OK(fi_close(&memory.mr->fid));
}

struct receiver {
	struct peer peer;
	struct node *node;
};

static struct receiver start_sender(int *p2p)
{
	struct receiver receiver = {start_peer(sender, p2p), OPEN_NODE(WITH_GPU)};
	meet(receiver.peer, receiver.node);
	return receiver;
}

static void receive(struct receiver receiver, struct memory *to, struct order order)
{
	TELL(receiver.peer, order);
	POST(fi_recv(receiver.node->ep, to->bytes, to->len, to->desc, FI_ADDR_UNSPEC, to));
	CHECK_EQ(AWAIT(receiver.node, to).len, order.len);
	CHECK_MEMORY(to, order.len, order.len);
}

static void stop_sender(struct receiver receiver)
{
	struct order last = {0};
	TELL(receiver.peer, last);
	join_peer(receiver.peer);
}

#define OPENED calls_of("cuIpcOpenMemHandle_v2")
#define CLOSED calls_of("cuIpcCloseMemHandle")
#define COPIED calls_of("cuMemcpyDtoDAsync_v2")

TEST(the_cache_survives_free_and_reallocation, .providers = SHM_PROVIDERS)
{
	struct receiver receiver = start_sender(NULL);
	struct memory to = registered(receiver.node, DEVICE, LEN);
	receive(receiver, &to, (struct order){DEVICE, .len = LEN});
	receive(receiver, &to, (struct order){HOST, .offset = 1001, .len = MIB});
	CHECK_RECORD(OPENED == 1 && COPIED == 2);
	receive(receiver, &to, (struct order){DEVICE, .len = LEN - 1, .frees_last = true});
	CHECK_RECORD(OPENED == 2 && CLOSED == 1 && COPIED == 3);
	CHECK_RECORD(calls_of("cuMemcpyHtoDAsync_v2") == 0);
	stop_sender(receiver);
	close_node(receiver.node);
	CHECK_RECORD(CLOSED == 2);
}

TEST(the_cache_is_bounded, .providers = "shm")
{
	struct receiver receiver = start_sender(NULL);
	struct memory to = registered(receiver.node, DEVICE, LEN);
	for (int i = 0; i < 70; i++)
		receive(receiver, &to, (struct order){DEVICE, .len = 256 * KIB + i});
	CHECK_RECORD(OPENED == 70 && CLOSED == 6);
	stop_sender(receiver);
}

TEST(other_memory_goes_through_the_host, .providers = SHM_PROVIDERS)
{
	struct receiver receiver = start_sender(NULL);
	struct memory to = registered(receiver.node, DEVICE, LEN);
	struct memory managed = registered(receiver.node, MANAGED, LEN);
	struct memory host = registered(receiver.node, HOST, LEN);
	receive(receiver, &to, (struct order){MANAGED, .len = LEN});
	if (ON_CUDA)
		receive(receiver, &to, (struct order){VIRTUAL, .len = LEN - 1});
	receive(receiver, &managed, (struct order){DEVICE, .len = LEN - 2});
	receive(receiver, &host, (struct order){HOST, .len = LEN - 3});
	OK(set_p2p(&receiver.node->ep->fid, FI_HMEM_P2P_DISABLED));
	receive(receiver, &to, (struct order){HOST, .len = LEN - 4});
	CHECK_RECORD(OPENED == 0 && COPIED == 0);
	stop_sender(receiver);
}

TEST(the_sender_can_forbid_it, .providers = SHM_PROVIDERS)
{
	struct receiver receiver = start_sender(&(int){FI_HMEM_P2P_DISABLED});
	struct memory to = registered(receiver.node, DEVICE, LEN);
	receive(receiver, &to, (struct order){DEVICE, .len = LEN});
	CHECK_RECORD(OPENED == 0);
	stop_sender(receiver);
}

TEST(a_handle_that_does_not_open_means_staging, .providers = SHM_PROVIDERS)
{
	need_standin();
	struct receiver receiver = start_sender(NULL);
	struct memory to = registered(receiver.node, DEVICE, LEN);
	standin_fail_next("cuIpcOpenMemHandle_v2", CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
	receive(receiver, &to, (struct order){DEVICE, .len = LEN});
	CHECK(OPENED == 1 && COPIED == 0);
	stop_sender(receiver);
}

#if ON_CUDA
TEST(a_context_may_end_before_the_endpoint, .providers = "shm")
{
	struct receiver receiver = start_sender(NULL);
	for (int round = 0; round < 2; round++) {
		CUcontext own;
		CU(cuCtxCreate_v2(&own, 0, 0));
		struct memory to = allocate_in(own, DEVICE, LEN);
		OK(try_register(receiver.node, &to, 0));
		receive(receiver, &to, (struct order){round ? HOST : DEVICE, .len = LEN - round});
		release(&to);
		CU(cuCtxDestroy_v2(own));
	}
	CHECK_RECORD(COPIED == 2);
	stop_sender(receiver);
}
#endif

TEST(required_copies_even_small_messages_between_devices, .providers = SHM_PROVIDERS)
{
	struct receiver receiver = start_sender(&(int){FI_HMEM_P2P_REQUIRED});
	OK(set_p2p(&receiver.node->ep->fid, FI_HMEM_P2P_REQUIRED));
	struct memory to = registered(receiver.node, DEVICE, LEN);
	receive(receiver, &to, (struct order){DEVICE, .len = 8});
	receive(receiver, &to, (struct order){HOST, .len = LEN});
	CHECK_RECORD(COPIED == 2);
	stop_sender(receiver);
}

TEST(required_fails_what_would_cross_the_host, .providers = SHM_PROVIDERS)
{
	OPEN_PAIR(a, b, WITH_GPU);
	OK(set_p2p(&b->ep->fid, FI_HMEM_P2P_REQUIRED));
	struct memory from = registered(a, HOST, LEN), to = registered(b, DEVICE, LEN);
	struct memory local = registered(b, DEVICE, LEN), far = registered(a, DEVICE, LEN);
	POST(fi_write(b->ep, local.bytes, 8, local.desc, a->addr, far.address, far.key, NULL));
	AWAIT(b, NULL);
	POST(fi_write(b->ep, local.bytes, 8, local.desc, a->addr, from.address, from.key, NULL));
	AWAIT_ERROR(b, NULL, FI_EPERM);
	post_move(a, &from, b, &to, LEN);
	CHECK_CONTAINS(AWAIT_ERROR(b, &to, FI_EPERM).text, "FI_OPT_FI_HMEM_P2P=required, set on the endpoint");
	AWAIT_END(a, &from);
}

/* Has a buffer written, then read, and checks the first and fills it for the second. */
static void target(struct peer parent, void *kind)
{
	struct node *node = OPEN_NODE(WITH_GPU);
	meet(parent, node);
	struct memory memory = registered(node, *(enum kind *)kind, LEN);
	TELL(parent, memory);
	struct completion written = AWAIT(node, NULL);
	CHECK(written.data == 42 && written.len == LEN);
	CHECK_MEMORY(&memory, LEN, 1);
	put_pattern(&memory, LEN, 2);
	barrier(parent);
	barrier(parent);
	CHECK_RECORD(OPENED == (memory.kind != MANAGED) && COPIED == 2 * OPENED);
}

static void initiator(struct peer parent, void *kind)
{
	struct peer peer = start_peer(target, kind);
	struct node *node = OPEN_NODE(WITH_GPU);
	fi_addr_t to = meet(peer, node);
	struct memory far, local = registered(node, DEVICE, LEN);
	(void)parent;
	HEAR(peer, far);
	put_pattern(&local, LEN, 1);
	POST(fi_writedata(node->ep, local.bytes, LEN, local.desc, 42, to, far.address, far.key, NULL));
	AWAIT(node, NULL);
	barrier(peer);
	POST(fi_read(node->ep, local.bytes, LEN, local.desc, to, far.address, far.key, NULL));
	AWAIT(node, NULL);
	CHECK_MEMORY(&local, LEN, 2);
	POST(fi_read(node->ep, local.bytes, LEN, local.desc, to, far.address, far.key + 1, NULL));
	AWAIT_ERROR(node, NULL, FI_ENOKEY);
	barrier(peer);
	join_peer(peer);
}

TEST(remote_writes_and_reads, .providers = SHM_PROVIDERS)
{
	for (enum kind kind = DEVICE; kind <= MANAGED; kind++)
		join_peer(start_peer(initiator, &kind));
}

/* Whether the target takes the first write or declines it, the second lands after it. */
TEST(a_later_write_does_not_overtake, .providers = SHM_PROVIDERS)
{
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, LEN);
	put_pattern(&from, LEN, 1);
	for (enum kind kind = DEVICE; kind <= MANAGED; kind++) {
		struct memory to = registered(b, kind, LEN);
		char *later = pattern_of(KIB, 2);
		POST(fi_write(a->ep, from.bytes, LEN, from.desc, b->addr, to.address, to.key, &from));
		POST(fi_write(a->ep, later, KIB, NULL, b->addr, to.address, to.key, later));
		AWAIT(a, &from);
		AWAIT(a, later);
		CHECK_MEMORY(&to, KIB, 2);
	}
	CHECK_RECORD(COPIED == MANAGED - DEVICE);
}

/* After fi_close the program may use its buffers for anything. */
TEST(a_closed_endpoints_memory_is_left_alone, .providers = SHM_PROVIDERS)
{
	struct node *nodes[3];
	open_group(nodes, 3, &(struct node_spec){WITH_GPU});
	struct node *reader = nodes[0], *sender = nodes[1], *other = nodes[2];
	struct memory into = registered(reader, DEVICE, LEN), from = registered(sender, DEVICE, LEN);
	struct memory far = registered(other, DEVICE, LEN);
	TRANSFER(reader, other, 8);
	TRANSFER(sender, other, 8);
	put_pattern(&into, LEN, 1);
	OK(fi_param_set(NULL, "linger", "10"));

	POST(fi_recv(other->ep, far.bytes, LEN, far.desc, FI_ADDR_UNSPEC, &far));
	POST(fi_send(sender->ep, from.bytes, LEN, from.desc, other->addr, NULL));
	POST(fi_read(reader->ep, into.bytes, LEN, into.desc, other->addr, far.address, far.key, NULL));
	close_node(sender);
	close_node(reader);
	CHECK(AWAIT_END(other, &far).err);
	CHECK_QUIET(other);
	CHECK_MEMORY(&into, LEN, 1);
	CHECK_RECORD(COPIED == 0);
}
