/* The cases' own use of CUDA. */
#include "gpu.h"

#define VIRTUAL_GRANULARITY (2 * MIB)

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
	void *host = NULL;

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
	return zeroed(memory);
}

struct memory allocate_on(int device, enum kind kind, size_t len)
{
	return allocate_in(primary_context(device), kind, len);
}

void free_on_device(struct memory *memory)
{
	CU(cuCtxPushCurrent_v2(memory->context));
	CU(cuMemFree_v2((CUdeviceptr)memory->bytes));
	CU(cuCtxPopCurrent_v2(&memory->context));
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

int export_dmabuf(const struct memory *memory, uint64_t *offset)
{
	CUcontext context;
	int file;
	*offset = (uintptr_t)memory->bytes % getpagesize();
	size_t pages = (*offset + memory->len + getpagesize() - 1) / getpagesize();
	CU(cuCtxPushCurrent_v2(memory->context));
	CU(cuMemGetHandleForAddressRange(&file, (CUdeviceptr)memory->bytes - *offset, pages * getpagesize(),
					 CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
	CU(cuCtxPopCurrent_v2(&context));
	return file;
}
