/* The stand-in HSA runtime: the same device behind AMD's interface, compiled with AMD's headers.
 * An agent's handle is its place in the list, where the CPU comes first. Each agent has one pool of
 * global memory, and before it one of another segment. */
#include <hsa/hsa_ext_amd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

enum { CPU = 1, FIRST_GPU, MOST_GPUS = 8, GROUP_POOL = 0x100, MOST_NOTES = 512 };
enum { TO_DEVICE, TO_HOST, BETWEEN_DEVICES, DIRECTIONS };

static int gpu_count;
static struct gpu {
	CUcontext context;
	CUstream queues[DIRECTIONS];
} gpus[MOST_GPUS];

/* What HSA knows of an allocation and CUDA does not. */
static struct note {
	unsigned allowed_gpus;
	hsa_amd_deallocation_callback_t on_free;
	void *data;
} notes[MOST_NOTES];

struct signal {
	hsa_signal_value_t value;
	/* Of the copy that will lower it. */
	CUevent event;
};

static bool begin(const char *function, void *caller)
{
	struct call call = standin_enter(function, NEEDS_NO_INIT, caller);
	standin_leave(&call);
	return standin_is_serving_library = call.by_library;
}

static void end(bool *by_library)
{
	(void)by_library;
	standin_is_serving_library = false;
	for (CUcontext popped; standin_context();)
		cuCtxPopCurrent_v2(&popped);
}

#define BEGIN bool by_library __attribute__((cleanup(end))) = begin(__func__, __builtin_return_address(0))
#define ENTER_HSA \
	BEGIN; \
	if (!gpu_count) \
		return HSA_STATUS_ERROR_NOT_INITIALIZED

static hsa_status_t status_of(CUresult result)
{
	return !result				  ? HSA_STATUS_SUCCESS :
	       result == CUDA_ERROR_INVALID_VALUE ? HSA_STATUS_ERROR_INVALID_ARGUMENT :
						    HSA_STATUS_ERROR;
}

/* Makes a GPU's context current until the entry point returns. */
static struct gpu *use(uint64_t agent)
{
	if (agent < FIRST_GPU || agent >= (uint64_t)FIRST_GPU + gpu_count)
		standin_misuse("agent %lu is no GPU", agent);
	cuCtxPushCurrent_v2(gpus[agent - FIRST_GPU].context);
	return &gpus[agent - FIRST_GPU];
}

/* A copy of it, whose kind is UNUSED if the range is in none. */
static struct allocation find(const void *start, size_t size)
{
	standin_lock();
	struct allocation *a = standin_find((CUdeviceptr)start, size), copy = a ? *a : (struct allocation){0};
	standin_unlock();
	return copy;
}

static struct note *note_of(const struct allocation *a)
{
	return &notes[a->pages / SLOT % MOST_NOTES];
}

static uint64_t owner_of(const struct allocation *a)
{
	return a->kind == PINNED ? CPU : FIRST_GPU + a->device;
}

hsa_status_t hsa_init(void)
{
	BEGIN;
	int count;
	if (cuInit(0) || cuDeviceGetCount(&count))
		return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
	standin_is_serving_library = false;
	for (; gpu_count < count; gpu_count++) {
		cuDevicePrimaryCtxRetain(&gpus[gpu_count].context, gpu_count);
		cuCtxPushCurrent_v2(gpus[gpu_count].context);
		for (int direction = 0; direction < DIRECTIONS; direction++)
			cuStreamCreate(&gpus[gpu_count].queues[direction], CU_STREAM_NON_BLOCKING);
	}
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value)
{
	ENTER_HSA;
	if (attribute != HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	*(bool *)value = true;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data)
{
	hsa_status_t status = gpu_count ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_NOT_INITIALIZED;
	for (int agent = CPU; agent < FIRST_GPU + gpu_count && !status; agent++)
		status = visit((hsa_agent_t){agent}, data);
	return status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value)
{
	ENTER_HSA;
	if (attribute != HSA_AGENT_INFO_DEVICE)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	*(hsa_device_type_t *)value = agent.handle == CPU ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent,
						hsa_status_t (*visit)(hsa_amd_memory_pool_t, void *),
						void *data)
{
	hsa_status_t status = visit((hsa_amd_memory_pool_t){agent.handle | GROUP_POOL}, data);
	return status ? status : visit((hsa_amd_memory_pool_t){agent.handle}, data);
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool,
					  hsa_amd_memory_pool_info_t attribute, void *value)
{
	ENTER_HSA;
	bool is_global = !(pool.handle & GROUP_POOL);
	switch (attribute) {
	case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
		*(hsa_amd_segment_t *)value = is_global ? HSA_AMD_SEGMENT_GLOBAL : HSA_AMD_SEGMENT_GROUP;
		return HSA_STATUS_SUCCESS;
	case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
		*(uint32_t *)value = (pool.handle & ~GROUP_POOL) == CPU ?
					     HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED :
					     HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
		return HSA_STATUS_SUCCESS;
	case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED:
		*(bool *)value = is_global;
		return HSA_STATUS_SUCCESS;
	default:
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	}
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags,
					  void **pointer)
{
	ENTER_HSA;
	if (flags || pool.handle & GROUP_POOL)
		return HSA_STATUS_ERROR_INVALID_ALLOCATION;
	use(pool.handle == CPU ? FIRST_GPU : pool.handle);
	return status_of(pool.handle == CPU ? cuMemHostAlloc(pointer, size, 0) :
					      cuMemAlloc_v2((CUdeviceptr *)pointer, size));
}

hsa_status_t hsa_amd_memory_pool_free(void *pointer)
{
	ENTER_HSA;
	struct allocation a = find(pointer, 1);
	struct note note = *note_of(&a);
	*note_of(&a) = (struct note){0};
	if (note.on_free)
		note.on_free(pointer, note.data);
	use(FIRST_GPU + a.device);
	return status_of(a.kind == PINNED ? cuMemFreeHost(pointer) : cuMemFree_v2((CUdeviceptr)pointer));
}

hsa_status_t hsa_amd_register_deallocation_callback(void *pointer,
						    hsa_amd_deallocation_callback_t callback, void *data)
{
	ENTER_HSA;
	struct allocation a = find(pointer, 1);
	if (a.kind != DEVICE || a.start != (CUdeviceptr)pointer)
		return HSA_STATUS_ERROR_INVALID_ALLOCATION;
	note_of(&a)->on_free = callback;
	note_of(&a)->data = data;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t *agents,
					 const uint32_t *flags, const void *pointer)
{
	ENTER_HSA;
	struct allocation a = find(pointer, 1);
	if (!count || flags || a.kind == UNUSED)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	note_of(&a)->allowed_gpus = 0;
	while (count--)
		note_of(&a)->allowed_gpus |= 1u << (use(agents[count].handle) - gpus);
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_pointer_info(const void *pointer, hsa_amd_pointer_info_t *info,
				  void *(*allocate)(size_t), uint32_t *count, hsa_agent_t **agents)
{
	ENTER_HSA;
	if (allocate || count || agents || info->size > sizeof(*info))
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	CUresult result = cuPointerGetAttributes(0, NULL, NULL, (CUdeviceptr)pointer);
	struct allocation a = find(pointer, 1);
	hsa_amd_pointer_info_t all = {
		.size = info->size,
		.type = a.kind == UNUSED   ? HSA_EXT_POINTER_TYPE_UNKNOWN :
			a.kind == IMPORTED ? HSA_EXT_POINTER_TYPE_IPC :
					     HSA_EXT_POINTER_TYPE_HSA,
		.agentBaseAddress = (void *)a.start,
		.sizeInBytes = a.size,
		.agentOwner = {a.kind == DEVICE && getenv("STANDIN_HIDES_OWNERS") ? 0 : owner_of(&a)},
	};
	memcpy(info, &all, all.size);
	return status_of(result);
}

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t count, const hsa_agent_t *consumers,
			       hsa_signal_t *made)
{
	ENTER_HSA;
	if (count || consumers)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	struct signal *signal = calloc(1, sizeof(*signal));
	signal->value = value;
	made->handle = (uintptr_t)signal;
	return HSA_STATUS_SUCCESS;
}

void hsa_signal_store_screlease(hsa_signal_t handle, hsa_signal_value_t value)
{
	BEGIN;
	struct signal *signal = (struct signal *)handle.handle;
	if (signal->event)
		standin_misuse("a signal was set while a copy had it");
	signal->value = value;
}

hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t handle)
{
	BEGIN;
	struct signal *signal = (struct signal *)handle.handle;
	CUevent event = __atomic_load_n(&signal->event, __ATOMIC_SEQ_CST);
	CUresult result = event ? cuEventQuery(event) : CUDA_ERROR_NOT_READY;
	standin_lock();
	if (result != CUDA_ERROR_NOT_READY && signal->event == event) {
		signal->value = result ? -1 : signal->value - 1;
		signal->event = NULL;
	}
	hsa_signal_value_t value = signal->value;
	standin_unlock();
	return value;
}

static void check_reach(const struct allocation *a, hsa_agent_t agent, const struct gpu *gpu)
{
	if (a->kind == UNUSED)
		standin_misuse("a copy was given memory that HSA does not know");
	if ((a->kind == PINNED) != (agent.handle == CPU))
		standin_misuse("a copy names an agent of the wrong kind");
	if (a->kind == PINNED || a->device != gpu - gpus)
		if (!(note_of(a)->allowed_gpus & 1u << (gpu - gpus)))
			standin_misuse("a copy's GPU has not been allowed access");
}

hsa_status_t hsa_amd_memory_async_copy(void *to, hsa_agent_t to_agent, const void *from,
				       hsa_agent_t from_agent, size_t size, uint32_t count,
				       const hsa_signal_t *after, hsa_signal_t completion)
{
	ENTER_HSA;
	struct signal *signal = (struct signal *)completion.handle;
	struct allocation target = find(to, size), source = find(from, size);
	struct gpu *gpu = use(to_agent.handle == CPU ? from_agent.handle : to_agent.handle);
	int direction = to_agent.handle == CPU ? TO_HOST : from_agent.handle == CPU ? TO_DEVICE : BETWEEN_DEVICES;
	CUstream queue = gpu->queues[direction];
	CUevent event;

	if (count || after || signal->event || signal->value != 1)
		standin_misuse("a copy needs a signal of its own, set to 1");
	check_reach(&target, to_agent, gpu);
	check_reach(&source, from_agent, gpu);
	CUresult result = direction == TO_HOST	 ? cuMemcpyDtoHAsync_v2(to, (CUdeviceptr)from, size, queue) :
			  direction == TO_DEVICE ? cuMemcpyHtoDAsync_v2((CUdeviceptr)to, from, size, queue) :
			  cuMemcpyDtoDAsync_v2((CUdeviceptr)to, (CUdeviceptr)from, size, queue);
	if (!result) {
		cuEventCreate(&event, 0);
		cuEventRecord(event, queue);
		__atomic_store_n(&signal->event, event, __ATOMIC_SEQ_CST);
	}
	return status_of(result);
}

hsa_status_t hsa_memory_copy(void *to, const void *from, size_t size)
{
	ENTER_HSA;
	struct allocation target = find(to, size);
	bool writes = target.kind == DEVICE;
	use(FIRST_GPU + (writes ? target.device : find(from, size).device));
	CUresult result = writes ? cuMemcpyHtoD_v2((CUdeviceptr)to, from, size) :
				   cuMemcpyDtoH_v2(to, (CUdeviceptr)from, size);
	return status_of(result ? result : cuCtxSynchronize());
}

hsa_status_t hsa_amd_ipc_memory_create(void *pointer, size_t size, hsa_amd_ipc_memory_t *handle)
{
	ENTER_HSA;
	struct allocation a = find(pointer, size);
	CUipcMemHandle wider;
	if (a.kind != DEVICE || a.size != size)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	use(owner_of(&a));
	CUresult result = cuIpcGetMemHandle(&wider, a.start);
	memcpy(handle, &wider, sizeof(*handle));
	return status_of(result);
}

hsa_status_t hsa_amd_ipc_memory_attach(const hsa_amd_ipc_memory_t *handle, size_t size, uint32_t count,
				       const hsa_agent_t *agents, void **pointer)
{
	ENTER_HSA;
	CUipcMemHandle wider = {0};
	memcpy(&wider, handle, sizeof(*handle));
	if (count != 1)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	use(agents->handle);
	CUresult result = cuIpcOpenMemHandle_v2((CUdeviceptr *)pointer, wider, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
	if (!result && find(*pointer, 1).size != size)
		standin_misuse("an import must give the allocation's full length");
	return status_of(result);
}

hsa_status_t hsa_amd_ipc_memory_detach(void *pointer)
{
	ENTER_HSA;
	use(FIRST_GPU + find(pointer, 1).device);
	return status_of(cuIpcCloseMemHandle((CUdeviceptr)pointer));
}

hsa_status_t hsa_amd_portable_export_dmabuf(const void *pointer, size_t size, int *file, uint64_t *offset)
{
	ENTER_HSA;
	struct allocation a = find(pointer, size);
	if (a.kind != DEVICE)
		return HSA_STATUS_ERROR_INVALID_ALLOCATION;
	use(owner_of(&a));
	*offset = (CUdeviceptr)pointer - a.pages;
	return status_of(cuMemGetHandleForAddressRange(file, a.pages, a.pages_size,
						       CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
}

hsa_status_t hsa_amd_portable_close_dmabuf(int file)
{
	ENTER_HSA;
	return close(file) ? HSA_STATUS_ERROR_RESOURCE_FREE : HSA_STATUS_SUCCESS;
}
