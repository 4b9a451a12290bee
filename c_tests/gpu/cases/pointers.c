/* How device memory is recognised: by a region, by a part of one, or by asking the driver. */
#include "gpu.h"

#include <sys/mman.h>

#define WITHOUT_DESCRIPTORS .caps = GPU_CAPS

/* Once the region is closed the memory may be freed, with which no copy may be in flight. */
TEST(closing_a_region_ends_a_peers_transfer)
{
	need_standin();
	const size_t len = 32 * MIB;
	OPEN_PAIR(a, b, WITH_GPU);
	char *host = buffer_of(len);
	for (int reads = 0; reads < 2; reads++) {
		struct memory far = allocate(DEVICE, len);
		OK(try_register(b, &far, 0));
		POST(reads ? fi_read(a->ep, host, len, NULL, b->addr, far.address, far.key, NULL) :
			     fi_write(a->ep, host, len, NULL, b->addr, far.address, far.key, NULL));
		WAIT_UNTIL(calls_of(reads ? "cuMemcpyDtoHAsync_v2" : "cuMemcpyHtoDAsync_v2") >= 2);
		release(&far);
		AWAIT_ERROR(a, NULL, FI_ENOKEY);
	}
	CHECK(standin_deepest_queue() >= 2);
}

TEST(a_part_of_a_device_region_is_device_memory, .once = true)
{
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, HOST, MIB), whole = registered(b, DEVICE, MIB), part = whole;
	struct iovec range = {part.bytes += KIB, part.len = 64 * KIB};
	struct fi_mr_attr attr = {.mr_iov = &range, .iov_count = 1, .access = FI_RECV, .base_mr = whole.mr};
	OK(fi_mr_regattr(b->domain, &attr, 0, &part.mr));
	close_with_node(b, &part.mr->fid);
	part.desc = fi_mr_desc(part.mr);
	MOVE(a, &from, b, &part, part.len);
}

TEST(closing_a_part_awaits_a_write_that_began_in_another)
{
	enum { LEN = 512 };
	stage_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory whole = registered(b, DEVICE, 2 * LEN);
	struct fid_mr *parts[2];
	struct fi_rma_iov remote[2];
	for (size_t i = 0; i < 2; i++) {
		struct iovec range = {whole.bytes + i * LEN, LEN};
		struct fi_mr_attr attr = {.mr_iov = &range, .iov_count = 1, .access = REMOTE_ACCESS,
					  .requested_key = 7000 + i, .base_mr = whole.mr};
		OK(fi_mr_regattr(b->domain, &attr, 0, &parts[i]));
		remote[i] = (struct fi_rma_iov){whole.address ? whole.address + i * LEN : 0, LEN, fi_mr_key(parts[i])};
	}
	TRANSFER(a, b, 8);
	struct fi_msg_rma write = {.msg_iov = &(struct iovec){pattern_of(2 * LEN, 1), 2 * LEN}, .iov_count = 1,
				   .addr = b->addr, .rma_iov = remote, .rma_iov_count = 2, .context = a};
	long before = calls_of(TO_DEVICE);
	standin_stall_copies(true);
	POST(fi_writemsg(a->ep, &write, FI_COMPLETION));
	WAIT_UNTIL(calls_of(TO_DEVICE) > before);
	standin_stall_copies(false);
	OK(fi_close(&parts[1]->fid));
	CHECK_MEMORY(&whole, 2 * LEN, 1);
	AWAIT_END(a, a);
	OK(fi_close(&parts[0]->fid));
}

/* As NCCL's plugin registers. */
TEST(a_region_may_end_with_the_page_that_its_allocation_ends_in)
{
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, MIB), to = allocate(DEVICE, 100 * KIB + 8), pages = to;
	pages.len += -(uintptr_t)(to.bytes + to.len) % getpagesize() + getpagesize();
	if (standin_calls)
		RETURNS(try_register(b, &pages, 0), -FI_EINVAL);
	pages.len -= getpagesize();
	OK(try_register(b, &pages, 0));
	to.desc = pages.desc;
	MOVE(a, &from, b, &to, 8);
	MOVE(a, &from, b, &to, to.len);
	release(&pages);
}

TEST(no_operation_needs_a_descriptor)
{
	OPEN_PAIR(a, b, WITHOUT_DESCRIPTORS);
	struct memory near = allocate(DEVICE, MIB), to = allocate(DEVICE, MIB), far = registered(b, DEVICE, MIB);
	uint64_t word = 5;
	CHECK(!(a->info->domain_attr->mr_mode & FI_MR_HMEM));
	for (size_t len = 8; len <= MIB; len *= 32) {
		note("%zu bytes", len);
		MOVE(a, &near, b, &to, len);
		put_pattern(&near, len, 1);
		POST(fi_write(a->ep, near.bytes, len, NULL, b->addr, far.address, far.key, a));
		AWAIT(a, a);
		POST(fi_read(a->ep, to.bytes, len, NULL, b->addr, far.address, far.key, a));
		AWAIT(a, a);
		CHECK_MEMORY(&to, len, 1);
	}
	put_bytes(&near, 0, &word, 8);
	POST(fi_inject_write(a->ep, near.bytes, 8, b->addr, far.address, far.key));
	POST(fi_inject_atomic(a->ep, near.bytes, 1, b->addr, far.address, far.key, FI_UINT64, FI_SUM));
	POST(fi_fetch_atomic(a->ep, near.bytes, 1, NULL, to.bytes, NULL, b->addr, far.address, far.key,
			     FI_UINT64, FI_SUM, a));
	AWAIT(a, a);
	get_bytes(&to, 0, &word, 8);
	CHECK_EQ(word, 10);
}

TEST(a_new_allocation_at_an_old_address_is_not_the_old_one)
{
	OPEN_PAIR(a, b, WITHOUT_DESCRIPTORS);
	struct memory to = allocate(DEVICE, MIB);
	for (int round = 0; round < 3; round++) {
		struct memory from = allocate(DEVICE, MIB);
		MOVE(a, &from, b, &to, 8);
		MOVE(a, &from, b, &to, MIB);
		free_on_device(&from);
	}
}

TEST(the_heap_the_stack_and_host_regions_cost_no_call)
{
	need_standin();
	OPEN_PAIR(a, b, WITHOUT_DESCRIPTORS);
	char on_stack[64];
	struct memory stack = {.bytes = on_stack, .len = 64}, heap = {.bytes = malloc(64), .len = 64};
	struct memory mapped = {.bytes = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
				.len = MIB};
	MOVE(a, &mapped, b, &heap, 64);
	OK(try_register(a, &mapped, 0));
	long before = standin_all_calls();
	MOVE(a, &stack, b, &heap, 64);
	MOVE(a, &mapped, b, &stack, 64);
	CHECK_EQ(standin_all_calls(), before);
	OK(fi_close(&mapped.mr->fid));
	free(heap.bytes);
}

/* NVSHMEM and LCI ask for a version whose fi_mr_attr had no such field. */
TEST(iface_is_read_at_any_version, .once = true)
{
	OPEN_PAIR(a, b, WITH_GPU, .version = FI_VERSION(1, 6));
	struct memory from = registered(a, DEVICE, MIB), to = registered(b, DEVICE, MIB);
	struct fi_mr_attr attr = {.mr_iov = &(struct iovec){from.bytes, 8}, .iov_count = 1, .iface = FI_HMEM_ZE};
	MOVE(a, &from, b, &to, MIB);
	RETURNS(fi_mr_regattr(a->domain, &attr, 0, &from.mr), -FI_ENOSYS);
}
