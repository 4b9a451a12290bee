/* Registration: its flags, SYNC_MEMOPS, and the program's own copy functions. */
#include "gpu.h"

static bool syncs_memops(const struct memory *memory)
{
	unsigned value = 0;
	CU(cuPointerGetAttributes(1, (int[]){CU_POINTER_ATTRIBUTE_SYNC_MEMOPS}, (void *[]){&value},
				  (CUdeviceptr)memory->bytes));
	return value;
}

/* cuMemcpyHtoD may return before its data has landed, unless the library has seen to it. */
TEST(a_send_follows_the_programs_own_copy)
{
	OPEN_PAIR(a, b, WITH_GPU);
	for (enum kind kind = DEVICE; kind <= VIRTUAL; kind++) {
		struct memory from = registered(a, kind, KIB), to = registered(b, HOST, KIB);
		CU(cuCtxPushCurrent_v2(from.context));
		CU(cuMemcpyHtoD_v2((CUdeviceptr)from.bytes, pattern_of(KIB, kind), KIB));
		post_move(a, &from, b, &to, KIB);
		AWAIT(b, &to);
		AWAIT(a, &from);
		CHECK_MEMORY(&to, KIB, kind);
		CHECK_RECORD(calls_of("cuCtxSetFlags") == (kind == VIRTUAL));
	}
}

TEST(sync_memops_follows_the_setting, .once = true)
{
	OPEN_PAIR(a, b, WITH_GPU);
	OK(set_flag(&a->domain->fid, FI_OPT_CUDA_SYNC_MEMOPS, false));
	struct memory from = registered(a, DEVICE, 4 * MIB), to = registered(b, DEVICE, 4 * MIB);
	MOVE(a, &from, b, &to, 8);
	CHECK(!syncs_memops(&from) && syncs_memops(&to));
	OK(set_flag(&a->ep->fid, FI_OPT_CUDA_SYNC_MEMOPS, true));
	MOVE(a, &from, b, &to, 8);
	CHECK(syncs_memops(&from));
}

TEST(host_allocations_need_no_cuda_call, .once = true)
{
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = allocate(PINNED, MIB), to = registered(b, HOST, MIB);
	OK(try_register(a, &from, FI_HMEM_HOST_ALLOC));
	MOVE(a, &from, b, &to, MIB);
	CHECK_RECORD(forbidden_calls() == 0 && calls_of("gdr_pin_buffer") == 0);
	OK(fi_close(&from.mr->fid));
}

TEST(what_cannot_be_registered, .once = true)
{
	struct node *node = OPEN_NODE(WITH_GPU);
	struct memory memory = allocate(DEVICE, 4 * MIB), unknown = allocate(HOST, KIB), beyond = memory;
	struct iovec range = {memory.bytes, KIB};
	struct fi_mr_attr attr = {.mr_iov = &range, .iov_count = 1, .iface = FI_HMEM_ZE};
	struct fid_mr *mr;
	unknown.kind = DEVICE;
	beyond.len++;

	OK(fi_param_set(NULL, "log_level", "warn"));
	capture_stderr();
	RETURNS(fi_mr_regattr(node->domain, &attr, 0, &mr), -FI_ENOSYS);
	RETURNS(try_register(node, &unknown, 0), -FI_EINVAL);
	RETURNS(try_register(node, &beyond, 0), -FI_EINVAL);
	RETURNS(try_register(node, &memory, FI_HMEM_HOST_ALLOC | FI_HMEM_DEVICE_ONLY), -FI_EBADFLAGS);
	RETURNS(try_register(OPEN_NODE(), &memory, 0), -FI_ENOSYS);
	const char *log = captured_stderr();
	CHECK_CONTAINS(log, "FI_HMEM_ZE is not supported");
	CHECK_CONTAINS(log, "is not CUDA memory");
	CHECK_CONTAINS(log, "past the end of its allocation");
	CHECK_CONTAINS(log, "opened without FI_HMEM");

	OK(try_register(node, &memory, FI_HMEM_DEVICE_ONLY));
	RETURNS(fi_recv(node->ep, memory.bytes + 1, memory.len, memory.desc, FI_ADDR_UNSPEC, NULL),
		-FI_EINVAL);
	release(&memory);
	CHECK_RECORD(calls_of("gdr_unpin_buffer") == 1);
}

/* As the NCCL plugin registers: whole pages, and an offset into them. */
TEST(a_dmabuf_region)
{
	if (!cuda_caps().dmabuf)
		skip("needs dmabuf");
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, HOST, MIB), to = allocate(VIRTUAL, 2 * MIB);
	struct fi_mr_dmabuf dmabuf = {.offset = 100, .len = MIB, .base_addr = to.bytes};
	struct fi_mr_attr attr = {.dmabuf = &dmabuf, .iov_count = 1, .access = FI_RECV, .iface = FI_HMEM_CUDA};
	CU(cuCtxPushCurrent_v2(to.context));
	CU(cuMemGetHandleForAddressRange(&dmabuf.fd, (CUdeviceptr)to.bytes, to.len,
					 CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
	OK(fi_mr_regattr(b->domain, &attr, FI_MR_DMABUF, &to.mr));
	close_with_node(b, &to.mr->fid);
	to.bytes += dmabuf.offset;
	to.len = dmabuf.len;
	to.desc = fi_mr_desc(to.mr);
	MOVE(a, &from, b, &to, MIB);

	dmabuf.base_addr = NULL;
	RETURNS(fi_mr_regattr(b->domain, &attr, FI_MR_DMABUF, &to.mr), -FI_EOPNOTSUPP);
	close(dmabuf.fd);
}

static ssize_t own_result;

static struct memory place_of(enum fi_hmem_iface iface, uint64_t device, const struct iovec *ranges,
			      size_t count)
{
	CHECK(iface == FI_HMEM_CUDA && device == 0 && count == 1);
	return (struct memory){.kind = DEVICE, .bytes = ranges->iov_base, .context = primary_context(0)};
}

static ssize_t own_read(void *to, size_t len, enum fi_hmem_iface iface, uint64_t device,
			const struct iovec *ranges, size_t count, uint64_t offset)
{
	struct memory from = place_of(iface, device, ranges, count);
	get_bytes(&from, offset, to, len);
	return len;
}

static ssize_t own_write(enum fi_hmem_iface iface, uint64_t device, const struct iovec *ranges,
			 size_t count, uint64_t offset, const void *from, size_t len)
{
	struct memory to = place_of(iface, device, ranges, count);
	put_bytes(&to, offset, from, len);
	return own_result ? own_result : (ssize_t)len;
}

TEST(the_programs_own_copy_functions_replace_ours)
{
	struct fi_hmem_override_ops copies = {sizeof copies, own_read, NULL};
	OPEN_PAIR(a, b, WITH_GPU);
	RETURNS(fi_set_ops(&a->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &copies, NULL), -FI_EINVAL);
	RETURNS(fi_set_ops(&a->domain->fid, "other", 0, &copies, NULL), -FI_ENOSYS);
	copies.copy_to_hmem_iov = own_write;
	OK(fi_set_ops(&a->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &copies, NULL));
	OK(fi_set_ops(&b->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &copies, NULL));
	OK(set_flag(&b->domain->fid, FI_OPT_HMEM_DEV_REG_COPY, false));
	OK(set_flag(&b->domain->fid, FI_OPT_CUDA_API_PERMITTED, false));

	struct memory from = registered(a, DEVICE, MIB), to = registered(b, DEVICE, MIB);
	MOVE(a, &from, b, &to, 8);
	MOVE(a, &from, b, &to, MIB);
	CHECK_RECORD(forbidden_calls() == 0 && calls_of("gdr_pin_buffer") == 0);

	const int results[][2] = {{-FI_EFAULT, FI_EFAULT}, {7, FI_EIO}};
	for (size_t i = 0; i < COUNT_OF(results); i++) {
		own_result = results[i][0];
		post_move(a, &from, b, &to, 8);
		AWAIT_ERROR(b, &to, results[i][1]);
		AWAIT(a, &from);
	}
}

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
