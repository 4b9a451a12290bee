/* How device memory reaches an RDMA device. These need doubles/gpu_nic.c: make test-verbs. */
#include "gpu.h"

#define VERBS .providers = "verbs"

enum { LEN = 128 * KIB, OFFSET = 1000 };

extern __attribute__((weak)) long gpu_nic_dmabufs, gpu_nic_peer_memory;

/* Moves device memory by a message, a write and a read, with one option of both domains off. */
static void move_without(int option, long dmabufs, long peer_memory)
{
	if (!&gpu_nic_dmabufs)
		skip("needs gpu_nic.so in LD_PRELOAD");
	OPEN_PAIR(a, b, WITH_GPU);
	for (struct node *node = a; node; node = node == a ? b : NULL)
		OK(option == FI_OPT_FI_HMEM_P2P ? set_p2p(&node->domain->fid, FI_HMEM_P2P_DISABLED) :
						  set_flag(&node->domain->fid, option, false));
	struct memory near = registered(a, DEVICE, 2 * LEN), far = registered(b, DEVICE, 2 * LEN);
	char *seen = buffer_of(LEN);
	long before = forbidden_calls();

	MOVE(a, &near, b, &far, LEN);
	put_pattern(&near, LEN, 2);
	POST(fi_write(a->ep, near.bytes, LEN, near.desc, b->addr, far.address + OFFSET, far.key, a));
	AWAIT(a, a);
	POST(fi_read(a->ep, near.bytes + LEN, LEN, near.desc, b->addr, far.address + OFFSET, far.key, a));
	AWAIT(a, a);
	get_bytes(&far, OFFSET, seen, LEN);
	CHECK_PATTERN(seen, LEN, 2);
	get_bytes(&near, LEN, seen, LEN);
	CHECK_PATTERN(seen, LEN, 2);

	CHECK_EQ(gpu_nic_dmabufs, dmabufs);
	CHECK_EQ(gpu_nic_peer_memory, peer_memory);
	CHECK_EQ(forbidden_calls() == before, dmabufs > 0);
}

TEST(dmabuf_serves_a_ban_on_cuda_calls, VERBS)
{
	move_without(FI_OPT_CUDA_API_PERMITTED, 6, 0);
}

/* The guest has no peer-memory module, so each initiator's attempt fails and the data is staged. */
TEST(without_dmabuf_peer_memory_is_tried_and_then_a_copy, VERBS)
{
	move_without(FI_OPT_HMEM_DMABUF, 0, 3);
}

TEST(without_peer_to_peer_the_card_gets_no_device_memory, VERBS)
{
	move_without(FI_OPT_FI_HMEM_P2P, 0, 0);
}
