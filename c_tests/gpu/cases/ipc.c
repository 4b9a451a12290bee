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
	post_move(a, &from, b, &to, LEN);
	CHECK_CONTAINS(AWAIT_ERROR(b, &to, FI_EPERM).text, "FI_OPT_FI_HMEM_P2P=required, set on the endpoint");
	AWAIT_END(a, &from);
}
