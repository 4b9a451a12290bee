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
	}
}

static long context_changes(void)
{
	return calls_of("cuCtxSetFlags") + calls_of("cuDevicePrimaryCtxSetFlags_v2") + calls_of("cuMemHostAlloc");
}

/* These calls take locks that another thread's kernel launch may hold. */
TEST(a_context_is_prepared_as_the_domain_opens, .once = true)
{
	CUcontext own;
	struct memory memories[2] = {allocate(VIRTUAL, MIB)};
	struct node *nodes[2];
	open_group(nodes, 1, &(struct node_spec){WITH_GPU});
	CU(cuCtxCreate_v2(&own, 0, 0));
	memories[1] = allocate_in(own, DEVICE, MIB);
	open_group(nodes + 1, 1, &(struct node_spec){WITH_GPU});
	long changes = context_changes();
	for (int i = 0; i < 2; i++) {
		OK(try_register(nodes[i], &memories[i], 0));
		close_with_node(nodes[i], &memories[i].mr->fid);
		struct memory host = registered(nodes[i], HOST, MIB);
		MOVE(nodes[i], &memories[i], nodes[i], &host, MIB);
	}
	CHECK_RECORD(calls_of("cuCtxSetFlags") == 1 && context_changes() == changes);
}

TEST(pins_are_made_when_needed_and_shared, .once = true)
{
	enum { REGIONS = 10000 };
	need_standin();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = allocate(DEVICE, MIB), to = registered(b, HOST, MIB);
	for (int i = 0; i < REGIONS; i++) {
		OK(try_register(a, &from, 0));
		close_with_node(a, &from.mr->fid);
		if (i < REGIONS - 100)
			CHECK_EQ(standin_pinned_bytes(), 0);
		else
			MOVE(a, &from, b, &to, 8);
	}
	CHECK(calls_of("gdr_pin_buffer") == 1 && calls_of("gdr_copy_from_mapping") == 100);
	close_node(a);
	CHECK_EQ(standin_pinned_bytes(), 0);
}

TEST(pins_stay_within_their_budget, .once = true)
{
	need_standin();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory whole = registered(a, DEVICE, 100 * MIB), from = whole, to = registered(b, HOST, KIB);
	for (; from.bytes < whole.bytes + whole.len; from.bytes += 2 * MIB)
		MOVE(a, &from, b, &to, 8);
	CHECK(standin_pinned_bytes() > 0 && standin_pinned_bytes() <= 64 << 20);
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
	long before = forbidden_calls();
	OK(try_register(a, &from, FI_HMEM_HOST_ALLOC));
	MOVE(a, &from, b, &to, MIB);
	CHECK_RECORD(forbidden_calls() == before && calls_of("gdr_pin_buffer") == 0);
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
}

/* As the NCCL plugin registers: whole pages, and an offset into them. */
TEST(a_dmabuf_region)
{
	if (!device_caps().dmabuf)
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

	long before = forbidden_calls();
	struct memory from = registered(a, DEVICE, MIB), to = registered(b, DEVICE, MIB);
	MOVE(a, &from, b, &to, 8);
	MOVE(a, &from, b, &to, MIB);
	CHECK_RECORD(forbidden_calls() == before && calls_of("gdr_pin_buffer") == 0);

	const int results[][2] = {{-FI_EFAULT, FI_EFAULT}, {7, FI_EIO}};
	for (size_t i = 0; i < COUNT_OF(results); i++) {
		own_result = results[i][0];
		post_move(a, &from, b, &to, 8);
		AWAIT_ERROR(b, &to, results[i][1]);
		AWAIT(a, &from);
	}
}
