/* The stand-in libcuda: allocations, their attributes, IPC and dmabuf. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

enum { MAX_ALLOCATIONS = 512 };
/* cuMemAlloc promises an alignment of 256 bytes, not of a page. */
#define MISALIGNMENT 256
#define VIRTUAL_GRANULARITY (2ul << 20)

static struct allocation allocations[MAX_ALLOCATIONS];
static CUdeviceptr arena;

struct ipc_handle {
	pid_t process;
	int file;
	CUdeviceptr start;
	size_t size;
	unsigned long long id;
};

#define EACH(a) for (struct allocation *a = allocations; a < allocations + MAX_ALLOCATIONS; a++)

static size_t round_up(size_t size, size_t unit)
{
	return (size + unit - 1) / unit * unit;
}

static void *reserve(CUdeviceptr address, size_t size)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
	void *pages = mmap((void *)address, size, PROT_NONE, flags, -1, 0);
	if (pages == MAP_FAILED)
		standin_misuse("no address space");
	return pages;
}

/* `file` holds the contents, or is -1 for fresh memory. */
static CUresult allocate(struct allocation **result, enum memory_kind kind, size_t size, int file)
{
	static unsigned long long last_id;
	size_t offset = kind == DEVICE || kind == IMPORTED ? MISALIGNMENT : 0;
	struct allocation *a = allocations;

	if (!size)
		return CUDA_ERROR_INVALID_VALUE;
	while (a < allocations + MAX_ALLOCATIONS && a->kind != UNUSED)
		a++;
	if (a == allocations + MAX_ALLOCATIONS || size > SLOT - offset)
		return CUDA_ERROR_OUT_OF_MEMORY;
	if (!arena)
		arena = round_up((size_t)reserve(0, (MAX_ALLOCATIONS + 1) * SLOT), SLOT);
	*a = (struct allocation){
		.kind = kind,
		.size = size,
		.pages = arena + (a - allocations) * SLOT,
		.pages_size = round_up(offset + size, GPU_PAGE),
		.file = file < 0 ? memfd_create("standin", MFD_CLOEXEC) : file,
		.id = ++last_id,
		.context = kind == RESERVED ? NULL : standin_context(),
		.accessible = kind != RESERVED,
	};
	a->start = a->pages + offset;
	a->device = a->context ? a->context->device : 0;
	if (ftruncate(a->file, a->pages_size))
		standin_misuse("no memory file");
	int access = PROT_READ | PROT_WRITE;
	a->bytes = mmap(NULL, a->pages_size, access, MAP_SHARED, a->file, 0);
	if (kind == MANAGED || kind == PINNED)
		mmap((void *)a->pages, a->pages_size, access, MAP_SHARED | MAP_FIXED, a->file, 0);
	*result = a;
	return CUDA_SUCCESS;
}

static CUresult allocate_at(CUdeviceptr *pointer, enum memory_kind kind, size_t size)
{
	struct allocation *a;
	CUresult result = allocate(&a, kind, size, -1);
	if (!result)
		*pointer = a->start;
	return result;
}

static CUresult release(CUdeviceptr pointer, enum memory_kind kind)
{
	struct allocation *a = standin_find(pointer, 1);
	if (!a || a->start != pointer || a->kind != kind)
		return CUDA_ERROR_INVALID_VALUE;
	reserve(a->pages, a->pages_size);
	munmap(a->bytes, a->pages_size);
	close(a->file);
	a->kind = UNUSED;
	return CUDA_SUCCESS;
}

struct allocation *standin_find_pages(CUdeviceptr start, size_t size)
{
	if (!arena || start < arena || (start - arena) / SLOT >= MAX_ALLOCATIONS)
		return NULL;
	struct allocation *a = &allocations[(start - arena) / SLOT];
	return a->kind != UNUSED && size <= SLOT && start + size <= a->pages + a->pages_size ? a : NULL;
}

struct allocation *standin_find(CUdeviceptr start, size_t size)
{
	struct allocation *a = standin_find_pages(start, size);
	return a && start >= a->start && start + size <= a->start + a->size ? a : NULL;
}

char *standin_bytes(CUdeviceptr start, size_t size)
{
	struct allocation *a = standin_find(start, size);
	if (!a)
		standin_misuse("%zu bytes at %#llx are in use but not allocated", size, start);
	return a->bytes + (start - a->pages);
}

void standin_peek(void *to, CUdeviceptr from, size_t size)
{
	RECORD(ALLOWED);
	memcpy(to, standin_bytes(from, size), size);
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t size)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	return allocate_at(pointer, DEVICE, size);
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	return flags ? allocate_at(pointer, MANAGED, size) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree_v2(CUdeviceptr pointer)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	struct allocation *a = standin_find(pointer, 1);
	if (a && a->context)
		standin_drain(a->context);
	return release(pointer, a && a->kind == MANAGED ? MANAGED : DEVICE);
}

/* Allocating and freeing page-locked memory may wait for the device, so here they always do. */
CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	CUdeviceptr start = 0;
	(void)flags;
	standin_drain(standin_context());
	CUresult result = allocate_at(&start, PINNED, size);
	*pointer = (void *)start;
	return result;
}

CUresult cuMemFreeHost(void *pointer)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	standin_drain(standin_context());
	return release((CUdeviceptr)pointer, PINNED);
}

/* The virtual-memory calls support one mapping that fills its reservation. */
CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr hint,
			     unsigned long long flags)
{
	ENTER(FORBIDDEN);
	if (size % VIRTUAL_GRANULARITY || alignment > SLOT || hint || flags)
		return CUDA_ERROR_INVALID_VALUE;
	return allocate_at(pointer, RESERVED, size);
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size)
{
	ENTER(FORBIDDEN);
	return standin_find(pointer, size) ? release(pointer, RESERVED) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *properties, unsigned long long flags)
{
	ENTER(FORBIDDEN);
	if (size % VIRTUAL_GRANULARITY || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED || flags)
		return CUDA_ERROR_INVALID_VALUE;
	*handle = properties->location.id + 1;
	return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	ENTER(FORBIDDEN);
	return handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static struct allocation *whole(CUdeviceptr pointer, size_t size, enum memory_kind kind)
{
	struct allocation *a = standin_find(pointer, size);
	return a && a->size == size && a->kind == kind ? a : NULL;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset,
		  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	ENTER(FORBIDDEN);
	struct allocation *a = whole(pointer, size, RESERVED);
	if (!a || offset || flags)
		return CUDA_ERROR_INVALID_VALUE;
	a->kind = VIRTUAL;
	a->device = handle - 1;
	return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size)
{
	ENTER(FORBIDDEN);
	struct allocation *a = whole(pointer, size, VIRTUAL);
	if (!a)
		return CUDA_ERROR_INVALID_VALUE;
	a->kind = RESERVED;
	a->accessible = false;
	return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc *access,
			size_t count)
{
	ENTER(FORBIDDEN);
	struct allocation *a = whole(pointer, size, VIRTUAL);
	if (!a || count != 1 || access->location.id != a->device)
		return CUDA_ERROR_INVALID_VALUE;
	a->accessible = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, int *attributes, void **values, CUdeviceptr pointer)
{
	ENTER(FORBIDDEN);
	/* An unknown pointer is no error: its attributes are zero. */
	static const struct allocation unknown;
	const struct allocation *a = standin_find(pointer, 1);
	if (!a || a->kind == RESERVED)
		a = &unknown;
	for (unsigned i = 0; i < count; i++) {
		switch (attributes[i]) {
		case CU_POINTER_ATTRIBUTE_CONTEXT:
			*(CUcontext *)values[i] = a->context;
			break;
		case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
			*(unsigned *)values[i] = a->kind == UNUSED ? 0 :
						 a->kind == PINNED ? CU_MEMORYTYPE_HOST :
								     CU_MEMORYTYPE_DEVICE;
			break;
		case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
			*(unsigned *)values[i] = a->sync_memops;
			break;
		case CU_POINTER_ATTRIBUTE_BUFFER_ID:
			*(unsigned long long *)values[i] = a->id;
			break;
		case CU_POINTER_ATTRIBUTE_IS_MANAGED:
			*(unsigned *)values[i] = a->kind == MANAGED;
			break;
		case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
			*(int *)values[i] = a->device;
			break;
		case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
			*(bool *)values[i] = a->kind == DEVICE;
			break;
		case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
			*(CUdeviceptr *)values[i] = a->start;
			break;
		case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
			*(size_t *)values[i] = a->size;
			break;
		default:
			return CUDA_ERROR_INVALID_VALUE;
		}
	}
	return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, int attribute, CUdeviceptr pointer)
{
	ENTER(FORBIDDEN);
	struct allocation *a = standin_find(pointer, 1);
	if (!a || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
		return CUDA_ERROR_INVALID_VALUE;
	if (!a->context)
		return CUDA_ERROR_NOT_SUPPORTED;
	a->sync_memops = *(const unsigned *)value;
	standin_land_copies(a->context);
	return CUDA_SUCCESS;
}

static int reopen(pid_t process, int file)
{
	char path[64];
	snprintf(path, sizeof(path), "/proc/%d/fd/%d", process, file);
	return open(path, O_RDWR | O_CLOEXEC);
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr pointer, size_t size, int type,
				       unsigned long long flags)
{
	ENTER(NEEDS_CONTEXT);
	struct allocation *a = standin_find_pages(pointer, size);
	if (!a || (a->kind != DEVICE && a->kind != VIRTUAL) || (pointer | size) % getpagesize() ||
	    type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags)
		return CUDA_ERROR_INVALID_VALUE;
	/* The file holds the whole allocation, so its position says where the range starts. */
	int file = reopen(getpid(), a->file);
	lseek(file, pointer - a->pages, SEEK_SET);
	*(int *)handle = file;
	return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer)
{
	ENTER(NEEDS_CONTEXT);
	struct allocation *a = standin_find(pointer, 1);
	if (!a || a->kind != DEVICE || a->start != pointer)
		return CUDA_ERROR_INVALID_VALUE;
	struct ipc_handle contents = { getpid(), a->file, a->start, a->size, a->id };
	memset(handle, 0, sizeof(*handle));
	memcpy(handle, &contents, sizeof(contents));
	return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	struct ipc_handle from;
	memcpy(&from, &handle, sizeof(from));
	if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
		return CUDA_ERROR_INVALID_VALUE;
	if (from.process == getpid())
		return CUDA_ERROR_INVALID_CONTEXT;
	EACH(a) {
		if (a->kind != IMPORTED || a->origin.process != from.process ||
		    a->origin.start != from.start || a->context->destroyed ||
		    a->device != standin_context()->device)
			continue;
		/* One context of a device may open a handle, and freed memory must be closed first. */
		if (a->context != standin_context() || a->origin.id != from.id)
			return CUDA_ERROR_ALREADY_MAPPED;
		a->origin.opens++;
		*pointer = a->start;
		return CUDA_SUCCESS;
	}

	int file = reopen(from.process, from.file);
	if (file < 0)
		return CUDA_ERROR_INVALID_HANDLE;
	struct allocation *a;
	CUresult result = allocate(&a, IMPORTED, from.size, file);
	if (result) {
		close(file);
		return result;
	}
	a->origin.process = from.process;
	a->origin.start = from.start;
	a->origin.id = from.id;
	a->origin.opens = 1;
	*pointer = a->start;
	return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer)
{
	ENTER(NEEDS_CONTEXT);
	struct allocation *a = standin_find(pointer, 1);
	if (!a || a->kind != IMPORTED || a->context != standin_context())
		return CUDA_ERROR_INVALID_VALUE;
	return --a->origin.opens ? CUDA_SUCCESS : release(pointer, IMPORTED);
}

void *standin_bus_address(CUdeviceptr address)
{
	struct allocation *a = standin_find(address, 1);
	return a && (a->kind == DEVICE || a->kind == VIRTUAL) ? a->bytes + (address - a->pages) : NULL;
}
