/* The stand-in libcuda: streams, events and copies.
 *
 * Work lands as late as the documentation allows: a copy reads and writes its memory only when
 * somebody waits for it, and the first polls say that it is not ready. */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { POLLS_BEFORE_LANDING = 2 };

struct work {
	struct work *next;
	enum { COPY, WAIT } kind;
	CUdeviceptr to, from;
	/* In place of `from`: pageable memory, which the driver copies before the call returns. */
	void *staged;
	size_t size;
	uint32_t value;
};

struct CUstream_st {
	CUstream older;
	CUcontext context;
	struct work *first, *last;
	unsigned long queued, done;
	int polls;
};

struct CUevent_st {
	CUcontext context;
	CUstream stream;
	unsigned long position;
};

static CUstream newest_stream;
static long deepest_queue;
static bool copies_are_stalled;

static CUstream new_stream(CUcontext context)
{
	CUstream stream = calloc(1, sizeof(*stream));
	*stream = (struct CUstream_st){ .older = newest_stream, .context = context };
	return newest_stream = stream;
}

static CUstream default_stream(CUcontext context)
{
	if (!context->default_stream)
		context->default_stream = new_stream(context);
	return context->default_stream;
}

/* 0, 1 and 2 name the default stream: plain, legacy and per thread. */
static CUstream resolve(struct call *call, CUstream stream)
{
	if ((uintptr_t)stream > 2)
		return stream;
	if (call->by_library)
		standin_misuse("the library used the default stream");
	return default_stream(standin_context());
}

static void enqueue(CUstream stream, struct work work)
{
	struct work *item = malloc(sizeof(*item));
	*item = work;
	*(stream->first ? &stream->last->next : &stream->first) = item;
	stream->last = item;
	stream->queued++;
}

/* Runs the stream up to a position. False if a kernel holds it. */
static bool advance(CUstream stream, unsigned long position)
{
	while (stream->done < position) {
		struct work *work = stream->first;
		char *to = standin_bytes(work->to, work->size);
		if (work->kind == WAIT && memcmp(to, &work->value, work->size))
			return false;
		if (work->kind == COPY)
			memmove(to, work->staged ? work->staged : standin_bytes(work->from, work->size),
				work->size);
		stream->first = work->next;
		stream->done++;
		free(work->staged);
		free(work);
	}
	return true;
}

static CUresult poll_stream(CUstream stream, unsigned long position)
{
	if (stream->done >= position)
		return CUDA_SUCCESS;
	if (copies_are_stalled || stream->polls++ < POLLS_BEFORE_LANDING)
		return CUDA_ERROR_NOT_READY;
	stream->polls = 0;
	return advance(stream, position) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

void standin_land_copies(CUcontext context)
{
	advance(default_stream(context), default_stream(context)->queued);
}

void standin_drain(CUcontext context)
{
	while (!advance(default_stream(context), default_stream(context)->queued))
		standin_pause();
}

void standin_stall_copies(bool is_stalled)
{
	RECORD(NEEDS_NO_INIT);
	copies_are_stalled = is_stalled;
}

void standin_end_copies(void)
{
	RECORD(NEEDS_NO_INIT);
	for (CUstream stream = newest_stream; stream; stream = stream->older)
		advance(stream, stream->queued);
}

long standin_deepest_queue(void)
{
	RECORD(NEEDS_NO_INIT);
	return deepest_queue;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	if (flags != CU_STREAM_NON_BLOCKING)
		standin_misuse("this stream would wait for the default stream");
	*stream = new_stream(standin_context());
	return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
	ENTER(NEEDS_CONTEXT);
	stream = resolve(&call, stream);
	return poll_stream(stream, stream->queued);
}

CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr word, uint32_t value, unsigned flags)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	if (flags != CU_STREAM_WAIT_VALUE_EQ || word % 4 || !standin_find(word, 4))
		return CUDA_ERROR_INVALID_VALUE;
	enqueue(resolve(&call, stream),
		(struct work){ .kind = WAIT, .to = word, .size = 4, .value = value });
	return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	(void)flags;
	*event = calloc(1, sizeof(**event));
	(*event)->context = standin_context();
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	stream = resolve(&call, stream);
	if (event->context != stream->context)
		return CUDA_ERROR_INVALID_HANDLE;
	event->stream = stream;
	event->position = stream->queued;
	return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
	ENTER(ALLOWED);
	if (event->context->destroyed)
		standin_misuse("an event outlived its context");
	return event->stream ? poll_stream(event->stream, event->position) : CUDA_SUCCESS;
}

static bool is_on_device(CUdeviceptr start, size_t size)
{
	struct allocation *a = standin_find(start, size);
	/* Virtual-memory allocations are open only to the devices that were given access. */
	return a && a->kind != PINNED && a->accessible &&
	       (a->kind != VIRTUAL || a->device == standin_context()->device);
}

/* A copy with pageable memory would succeed, but neither asynchronously nor fast. */
static CUdeviceptr pinned(const void *start, size_t size)
{
	struct allocation *a = standin_find((CUdeviceptr)start, size);
	if (!a || a->kind != PINNED)
		standin_misuse("an asynchronous copy was given pageable memory");
	return (CUdeviceptr)start;
}

static CUresult start_copy(struct call *call, CUdeviceptr to, CUdeviceptr from, size_t size,
			   CUstream stream)
{
	stream = resolve(call, stream);
	if (stream->context != standin_context())
		return CUDA_ERROR_INVALID_HANDLE;
	enqueue(stream, (struct work){ .kind = COPY, .to = to, .from = from, .size = size });
	if ((long)(stream->queued - stream->done) > deepest_queue)
		deepest_queue = stream->queued - stream->done;
	return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	if (!is_on_device(to, size))
		return CUDA_ERROR_INVALID_VALUE;
	return start_copy(&call, to, pinned(from, size), size, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	if (!is_on_device(from, size))
		return CUDA_ERROR_INVALID_VALUE;
	return start_copy(&call, pinned(to, size), from, size, stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	if (!is_on_device(to, size) || !is_on_device(from, size))
		return CUDA_ERROR_INVALID_VALUE;
	return start_copy(&call, to, from, size, stream);
}

/* Returns before the data has landed, unless SYNC_MEMOPS is set on the memory or its context. */
CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	CUstream stream = resolve(&call, NULL);
	if (!is_on_device(to, size))
		return CUDA_ERROR_INVALID_VALUE;
	standin_drain(stream->context);
	void *staged = memcpy(malloc(size), from, size);
	enqueue(stream, (struct work){ .kind = COPY, .to = to, .staged = staged, .size = size });
	if (standin_find(to, size)->sync_memops || (stream->context->flags & CU_CTX_SYNC_MEMOPS))
		standin_drain(stream->context);
	return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
	ENTER(FORBIDDEN | NEEDS_CONTEXT);
	CUstream stream = resolve(&call, NULL);
	if (!is_on_device(from, size))
		return CUDA_ERROR_INVALID_VALUE;
	standin_drain(stream->context);
	memcpy(to, standin_bytes(from, size), size);
	return CUDA_SUCCESS;
}
