/* The stand-in is strict where the other cases rely on it. */
#include "gpu.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

TEST(the_host_cannot_touch_device_memory, .once = true)
{
	int status;
	pid_t child = fork();
	SYSTEM(child);
	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){0});
		_exit(*(volatile char *)allocate(DEVICE, KIB).bytes);
	}
	SYSTEM(waitpid(child, &status, 0));
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

TEST(a_context_must_be_current, .once = true)
{
	CUdeviceptr pointer;
	CHECK_EQ(cuMemAlloc_v2(&pointer, KIB), CUDA_ERROR_NOT_INITIALIZED);
	primary_context(0);
	CHECK_EQ(cuMemAlloc_v2(&pointer, KIB), CUDA_ERROR_INVALID_CONTEXT);
}

TEST(virtual_memory_refuses_sync_memops, .once = true)
{
	struct memory memory = allocate(VIRTUAL, KIB);
	CU(cuCtxPushCurrent_v2(memory.context));
	CHECK_EQ(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
				       (CUdeviceptr)memory.bytes),
		 CUDA_ERROR_NOT_SUPPORTED);
}

TEST(copies_land_late, .once = true)
{
	need_standin();
	struct memory from = allocate(PINNED, KIB), to = allocate(DEVICE, KIB);
	CUdeviceptr device = (CUdeviceptr)to.bytes;
	CUstream stream;
	char byte;
	from.bytes[0] = 1;
	CU(cuCtxPushCurrent_v2(to.context));
	CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	CU(cuMemcpyHtoDAsync_v2(device, from.bytes, 1, stream));
	CHECK_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
	get_bytes(&to, 0, &byte, 1);
	CHECK_EQ(byte, 0);
	WAIT_UNTIL(cuStreamQuery(stream) == CUDA_SUCCESS);

	CU(cuMemcpyHtoD_v2(device, "\2", 1));
	standin_peek(&byte, device, 1);
	CHECK_EQ(byte, 1);
}
