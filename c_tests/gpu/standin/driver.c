/* The stand-in libcuda: the record of calls, the kernel that holds the device, and contexts. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

enum { MAX_DEVICES = 8, MAX_FUNCTIONS = 96, MAX_DEPTH = 8 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct record {
	const char *function;
	long calls;
	CUresult next_failure;
} records[MAX_FUNCTIONS];
static long all_calls, forbidden_calls;
long standin_pinned, standin_torn;
__thread bool standin_is_serving_library;
static struct {
	CUdeviceptr word;
	uint32_t value;
	int blocked;
} kernel;

/* A forked child cannot use its parent's driver. */
static pid_t initialised_by;
static int device_count;
static CUcontext primaries[MAX_DEVICES];
static unsigned primary_flags[MAX_DEVICES];
static __thread CUcontext stack[MAX_DEPTH];
static __thread int depth;

void standin_lock(void)
{
	pthread_mutex_lock(&lock);
}

void standin_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

void standin_pause(void)
{
	standin_unlock();
	usleep(200);
	standin_lock();
}

void standin_misuse(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	fputs("stand-in driver: ", stderr);
	vfprintf(stderr, format, arguments);
	fputc('\n', stderr);
	va_end(arguments);
	abort();
}

static struct record *record_of(const char *function)
{
	for (struct record *record = records; record < records + MAX_FUNCTIONS; record++) {
		if (!record->function)
			record->function = strdup(function);
		if (!strcmp(record->function, function))
			return record;
	}
	standin_misuse("the record has no room for %s", function);
}

static bool kernel_is_running(void)
{
	if (kernel.word && !memcmp(standin_bytes(kernel.word, 4), &kernel.value, 4))
		kernel.word = 0;
	return kernel.word;
}

bool standin_is_library(void *caller)
{
	Dl_info object;
	return dladdr(caller, &object) && strstr(object.dli_fname, "libfabric.so");
}

struct call standin_enter(const char *function, int class, void *caller)
{
	struct call call = { .by_library = standin_is_serving_library || standin_is_library(caller) };

	standin_lock();
	if (call.by_library) {
		struct record *record = record_of(function);
		record->calls++;
		all_calls += !standin_is_serving_library;
		forbidden_calls += !!(class & FORBIDDEN);
		call.result = record->next_failure;
		record->next_failure = CUDA_SUCCESS;
	}
	if (!(class & NEEDS_NO_INIT) && initialised_by != getpid())
		call.result = CUDA_ERROR_NOT_INITIALIZED;
	else if ((class & NEEDS_CONTEXT) && !standin_context())
		call.result = CUDA_ERROR_INVALID_CONTEXT;
	else if ((class & NEEDS_CONTEXT) && standin_context()->destroyed)
		call.result = CUDA_ERROR_CONTEXT_IS_DESTROYED;
	while ((class & FORBIDDEN) && kernel_is_running()) {
		kernel.blocked++;
		standin_pause();
		kernel.blocked--;
	}
	return call;
}

void standin_leave(struct call *call)
{
	(void)call;
	standin_unlock();
}

long standin_calls(const char *function)
{
	RECORD(NEEDS_NO_INIT);
	return record_of(function)->calls;
}

long standin_all_calls(void)
{
	RECORD(NEEDS_NO_INIT);
	return all_calls;
}

long standin_pinned_bytes(void)
{
	RECORD(NEEDS_NO_INIT);
	return standin_pinned;
}

long standin_torn_lines(void)
{
	RECORD(NEEDS_NO_INIT);
	return standin_torn;
}

long standin_forbidden_calls(void)
{
	RECORD(NEEDS_NO_INIT);
	return forbidden_calls;
}

void standin_fail_next(const char *function, CUresult result)
{
	RECORD(NEEDS_NO_INIT);
	record_of(function)->next_failure = result;
}

void standin_hold_device(CUdeviceptr word, uint32_t value)
{
	RECORD(NEEDS_NO_INIT);
	kernel.word = word;
	kernel.value = value;
}

void standin_kill_kernel(void)
{
	standin_hold_device(0, 0);
}

int standin_blocked_calls(void)
{
	RECORD(NEEDS_NO_INIT);
	return kernel.blocked;
}

CUresult cuInit(unsigned flags)
{
	ENTER(NEEDS_NO_INIT);
	const char *devices = getenv("STANDIN_DEVICES");
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (initialised_by && initialised_by != getpid())
		return CUDA_ERROR_NOT_INITIALIZED;
	device_count = devices ? atoi(devices) : 2;
	if (device_count < 1 || device_count > MAX_DEVICES)
		return CUDA_ERROR_NO_DEVICE;
	initialised_by = getpid();
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
	ENTER(ALLOWED);
	*count = device_count;
	return CUDA_SUCCESS;
}

static bool is_device(CUdevice device)
{
	return device >= 0 && device < device_count;
}

CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device)
{
	ENTER(ALLOWED);
	if (!is_device(device))
		return CUDA_ERROR_INVALID_DEVICE;
	switch (attribute) {
	case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
	case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
	case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
	case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
		*value = 1;
		return CUDA_SUCCESS;
	default:
		return CUDA_ERROR_INVALID_VALUE;
	}
}

CUcontext standin_context(void)
{
	return depth ? stack[depth - 1] : NULL;
}

static CUcontext new_context(CUdevice device, unsigned flags)
{
	static unsigned long long last_id;
	CUcontext context = calloc(1, sizeof(*context));
	*context = (struct CUctx_st){ .id = ++last_id, .device = device, .flags = flags };
	return context;
}

static CUresult push(CUcontext context)
{
	if (!context)
		return CUDA_ERROR_INVALID_VALUE;
	if (context->destroyed)
		standin_misuse("a destroyed context was made current");
	if (depth == MAX_DEPTH)
		standin_misuse("contexts are pushed and not popped");
	stack[depth++] = context;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	/* Only the first call allocates. */
	ENTER(is_device(device) && primaries[device] ? ALLOWED : FORBIDDEN);
	if (!is_device(device))
		return CUDA_ERROR_INVALID_DEVICE;
	if (!primaries[device])
		primaries[device] = new_context(device, primary_flags[device]);
	*context = primaries[device];
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
	ENTER(ALLOWED);
	if (!is_device(device))
		return CUDA_ERROR_INVALID_DEVICE;
	*active = primaries[device] != NULL;
	*flags = *active ? primaries[device]->flags : primary_flags[device];
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags)
{
	ENTER(FORBIDDEN);
	if (!is_device(device))
		return CUDA_ERROR_INVALID_DEVICE;
	*(primaries[device] ? &primaries[device]->flags : &primary_flags[device]) = flags;
	return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
	ENTER(FORBIDDEN);
	if (!is_device(device))
		return CUDA_ERROR_INVALID_DEVICE;
	*context = new_context(device, flags);
	return push(*context);
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
	ENTER(ALLOWED);
	depth -= standin_context() == context;
	context->destroyed = true;
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
	ENTER(ALLOWED);
	return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
	ENTER(ALLOWED);
	if (!depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	if (context)
		*context = standin_context();
	depth--;
	return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
	ENTER(ALLOWED);
	if (call.by_library)
		standin_misuse("the library replaced the program's current context");
	depth -= depth > 0;
	return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
	ENTER(ALLOWED);
	*context = standin_context();
	return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
	ENTER(NEEDS_CONTEXT);
	*device = standin_context()->device;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
	ENTER(NEEDS_CONTEXT);
	*flags = standin_context()->flags;
	return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	if (call.by_library)
		standin_misuse("the library waited for the whole context");
	standin_drain(standin_context());
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(int *mode)
{
	ENTER(ALLOWED);
	static __thread int current;
	int previous = current;
	current = *mode;
	*mode = previous;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
	ENTER(context ? ALLOWED : NEEDS_CONTEXT);
	context = context ? context : standin_context();
	if (context->destroyed)
		return CUDA_ERROR_CONTEXT_IS_DESTROYED;
	*id = context->id;
	return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	standin_context()->flags = flags;
	return CUDA_SUCCESS;
}
