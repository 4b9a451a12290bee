#include "gpu.h"

#define VIRTUAL_GRANULARITY (2 * MIB)

void accept_device_regions(struct fi_info *hints)
{
	hints->domain_attr->mr_mode |= FI_MR_HMEM;
}

CUcontext primary_context(CUdevice device)
{
	CUcontext context;
	int count;
	CU(cuInit(0));
	CU(cuDeviceGetCount(&count));
	if (device >= count)
		skip("needs another GPU");
	CU(cuDevicePrimaryCtxRetain(&context, device));
	return context;
}

static CUdeviceptr allocate_virtual(CUdevice device, size_t len)
{
	CUmemLocation location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
	CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location};
	CUmemAccessDesc access = {location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
	CUmemGenericAllocationHandle handle;
	CUdeviceptr pointer;
	int has_rdma;

	CU(cuDeviceGetAttribute(&has_rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, device));
	properties.allocFlags.gpuDirectRDMACapable = has_rdma;
	len = (len + VIRTUAL_GRANULARITY - 1) / VIRTUAL_GRANULARITY * VIRTUAL_GRANULARITY;
	CU(cuMemAddressReserve(&pointer, len, 0, 0, 0));
	CU(cuMemCreate(&handle, len, &properties, 0));
	CU(cuMemMap(pointer, len, 0, handle, 0));
	CU(cuMemSetAccess(pointer, len, &access, 1));
	CU(cuMemRelease(handle));
	return pointer;
}

struct memory allocate_in(CUcontext context, enum kind kind, size_t len)
{
	struct memory memory = {.kind = kind, .len = len, .context = context};
	CUdeviceptr pointer = 0;
	void *host = NULL, *zeros = calloc(len, 1);

	CU(cuCtxPushCurrent_v2(context));
	CU(cuCtxGetDevice(&memory.device));
	switch (kind) {
	case HOST: host = buffer_of(len); break;
	case PINNED: CU(cuMemHostAlloc(&host, len, 0)); break;
	case DEVICE: CU(cuMemAlloc_v2(&pointer, len)); break;
	case VIRTUAL: pointer = allocate_virtual(memory.device, len); break;
	case MANAGED: CU(cuMemAllocManaged(&pointer, len, CU_MEM_ATTACH_GLOBAL)); break;
	}
	CU(cuCtxPopCurrent_v2(&context));
	memory.bytes = host ? host : (char *)pointer;
	put_bytes(&memory, 0, zeros, len);
	free(zeros);
	return memory;
}

struct memory allocate(enum kind kind, size_t len)
{
	return allocate_in(primary_context(0), kind, len);
}

void release(struct memory *memory)
{
	OK(fi_close(&memory->mr->fid));
	CU(cuCtxPushCurrent_v2(memory->context));
	CU(cuMemFree_v2((CUdeviceptr)memory->bytes));
	CU(cuCtxPopCurrent_v2(&memory->context));
}

int try_register(struct node *node, struct memory *memory, uint64_t flags)
{
	static uint64_t next_key = 0x6770;
	struct iovec range = {memory->bytes, memory->len};
	struct fi_mr_attr attr = {
		.mr_iov = &range,
		.iov_count = 1,
		.access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
		.requested_key = next_key++,
		.iface = memory->kind == HOST ? FI_HMEM_SYSTEM : FI_HMEM_CUDA,
		.device.cuda = memory->device,
	};
	int result = fi_mr_regattr(node->domain, &attr, flags, &memory->mr);
	if (result)
		return result;
	memory->desc = fi_mr_desc(memory->mr);
	memory->key = fi_mr_key(memory->mr);
	if (node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
		memory->address = (uintptr_t)memory->bytes;
	return 0;
}

struct memory registered(struct node *node, enum kind kind, size_t len)
{
	struct memory memory = allocate(kind, len);
	OK(try_register(node, &memory, 0));
	close_with_node(node, &memory.mr->fid);
	return memory;
}

void put_bytes(const struct memory *memory, size_t offset, const void *bytes, size_t len)
{
	CUcontext context;
	if (memory->kind <= PINNED) {
		memcpy(memory->bytes + offset, bytes, len);
		return;
	}
	CU(cuCtxPushCurrent_v2(memory->context));
	CU(cuMemcpyHtoD_v2((CUdeviceptr)memory->bytes + offset, bytes, len));
	CU(cuCtxSynchronize());
	CU(cuCtxPopCurrent_v2(&context));
}

void get_bytes(const struct memory *memory, size_t offset, void *bytes, size_t len)
{
	CUcontext context;
	if (memory->kind <= PINNED) {
		memcpy(bytes, memory->bytes + offset, len);
		return;
	}
	CU(cuCtxPushCurrent_v2(memory->context));
	CU(cuMemcpyDtoH_v2(bytes, (CUdeviceptr)memory->bytes + offset, len));
	CU(cuCtxPopCurrent_v2(&context));
}

void put_pattern(const struct memory *memory, size_t len, uint64_t seed)
{
	char *pattern = malloc(len + 1);
	fill_pattern(pattern, len, seed);
	put_bytes(memory, 0, pattern, len);
	free(pattern);
}

void check_memory(const char *where, const struct memory *memory, size_t len, uint64_t seed)
{
	char *bytes = malloc(len + 1);
	get_bytes(memory, 0, bytes, len);
	check_pattern(where, bytes, len, seed);
	free(bytes);
}

void post_move(struct node *a, struct memory *from, struct node *b, struct memory *to, size_t len)
{
	POST(fi_trecv(b->ep, to->bytes, to->len, to->desc, FI_ADDR_UNSPEC, 1, 0, to));
	POST(fi_tsend(a->ep, from->bytes, len, from->desc, b->addr, 1, from));
}

void move(const char *where, struct node *a, struct memory *from, struct node *b, struct memory *to,
	  size_t len)
{
	static uint64_t seed;
	put_pattern(from, len, ++seed);
	post_move(a, from, b, to, len);
	check_equal(where, "the length", await_at(where, b, to, 0).len, len);
	check_memory(where, to, len, seed);
	await_at(where, a, from, 0);
}

static int level_of(struct fid *object)
{
	return object->fclass == FI_CLASS_DOMAIN ? FI_OPT_DOMAIN : FI_OPT_ENDPOINT;
}

int set_flag(struct fid *object, int option, bool value)
{
	return fi_setopt(object, level_of(object), option, &value, sizeof value);
}

int set_p2p(struct fid *object, int value)
{
	return fi_setopt(object, level_of(object), FI_OPT_FI_HMEM_P2P, &value, sizeof value);
}

struct fid_hmem *open_hmem(void)
{
	struct fid *fid;
	OK(fi_open(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), "hmem", NULL, 0, 0, &fid, NULL));
	return container_of(fid, struct fid_hmem, fid);
}

struct fi_hmem_caps cuda_caps(void)
{
	struct fi_hmem_caps caps = {.size = sizeof caps};
	struct fid_hmem *hmem = open_hmem();
	OK(fi_hmem_query(hmem, FI_HMEM_CUDA, &caps));
	OK(fi_close(&hmem->fid));
	return caps;
}

void need_standin(void)
{
	if (!standin_calls)
		skip("needs the stand-in driver");
}

void need_gdrcopy(void)
{
	if (!cuda_caps().mapped_copy)
		skip("needs GDRCopy");
}

long calls_of(const char *function)
{
	return standin_calls ? standin_calls(function) : 0;
}

long forbidden_calls(void)
{
	return standin_calls ? standin_forbidden_calls() : 0;
}
