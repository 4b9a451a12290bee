/* State that the stand-in's files share. One lock covers all of it. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#define STANDIN_EXPORT
#include "standin.h"

#define GPU_PAGE (64ul << 10)
/* Every allocation has a slot of its own, so that a new one gets the address of a freed one. */
#define SLOT (256ul << 20)

struct CUctx_st {
	unsigned long long id;
	CUdevice device;
	unsigned flags;
	bool destroyed;
	CUstream default_stream;
};

enum memory_kind { UNUSED, DEVICE, MANAGED, PINNED, RESERVED, VIRTUAL, IMPORTED };

struct allocation {
	enum memory_kind kind;
	CUdeviceptr start;
	size_t size;
	/* Whole GPU pages around [start, start + size), which the host cannot touch unless they are
	 * managed or pinned; `bytes` is a second view of them, from `file`. */
	CUdeviceptr pages;
	size_t pages_size;
	char *bytes;
	int file;
	unsigned long long id;
	CUcontext context;
	CUdevice device;
	bool sync_memops;
	bool accessible;
	struct {
		pid_t process;
		CUdeviceptr start;
		unsigned long long id;
		int opens;
	} origin;
};

enum call_class {
	ALLOWED = 0,
	/* May wait for a kernel, so a ban forbids it. */
	FORBIDDEN = 1,
	NEEDS_CONTEXT = 2,
	NEEDS_NO_INIT = 4,
};

struct call {
	CUresult result;
	bool by_library;
};

/* Set while this thread serves a call that the library made to another interface. */
extern __thread bool standin_is_serving_library;
extern long standin_pinned, standin_torn;

bool standin_is_library(void *caller);
struct call standin_enter(const char *function, int class, void *caller);
void standin_leave(struct call *call);
void standin_lock(void);
void standin_unlock(void);
/* Lets other threads in for a moment. */
void standin_pause(void);
__attribute__((noreturn, format(printf, 1, 2))) void standin_misuse(const char *format, ...);

/* Starts an entry point: records the call, and holds the lock until it returns. */
#define RECORD(class)                                                  \
	struct call call __attribute__((cleanup(standin_leave))) =     \
		standin_enter(__func__, class, __builtin_return_address(0))
#define ENTER(class)                                                   \
	RECORD(class);                                                 \
	if (call.result)                                               \
		return call.result

CUcontext standin_context(void);
/* The allocation that holds all of a range, or NULL. */
struct allocation *standin_find(CUdeviceptr start, size_t size);
/* The same for a range of whole GPU pages. */
struct allocation *standin_find_pages(CUdeviceptr start, size_t size);
/* Where the stand-in itself reaches a range. */
char *standin_bytes(CUdeviceptr start, size_t size);
/* Waits for all the work of a context's default stream. */
void standin_drain(CUcontext context);
/* Lands the copies of that stream that no kernel holds back. */
void standin_land_copies(CUcontext context);
