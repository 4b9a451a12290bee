/* What the GPU cases share. No context is current between these calls, so the library has to find
 * its own. A driver does not survive fork: start peers before the first of them. */
#pragma once

#include "../standin/standin.h"
#include "test.h"

#include <rdma/fi_ext.h>

#define CU(call) check_equal(HERE, #call, (call), CUDA_SUCCESS)
#define GPU_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_HMEM)
/* OPEN_PAIR(a, b, WITH_GPU) */
#define WITH_GPU .caps = GPU_CAPS, .edit_hints = accept_device_regions
void accept_device_regions(struct fi_info *hints);

enum kind { HOST, PINNED, DEVICE, VIRTUAL, MANAGED };

struct memory {
	enum kind kind;
	char *bytes;
	size_t len;
	CUcontext context;
	CUdevice device;
	/* Set by try_register. */
	struct fid_mr *mr;
	void *desc;
	uint64_t address, key;
};

CUcontext primary_context(CUdevice device);
/* Zeroed. */
struct memory allocate_in(CUcontext context, enum kind kind, size_t len);
struct memory allocate(enum kind kind, size_t len);
/* Closes its region, and frees DEVICE memory. */
void release(struct memory *memory);
int try_register(struct node *node, struct memory *memory, uint64_t flags);
/* Allocated and registered; the region is closed with the node. */
struct memory registered(struct node *node, enum kind kind, size_t len);

/* Both return when the data has landed. */
void put_bytes(const struct memory *memory, size_t offset, const void *bytes, size_t len);
void get_bytes(const struct memory *memory, size_t offset, void *bytes, size_t len);
void put_pattern(const struct memory *memory, size_t len, uint64_t seed);
void check_memory(const char *where, const struct memory *memory, size_t len, uint64_t seed);
#define CHECK_MEMORY(memory, len, seed) check_memory(HERE, memory, len, seed)

/* Posts a tagged message between two nodes of a group. The contexts are `from` and `to`. */
void post_move(struct node *a, struct memory *from, struct node *b, struct memory *to, size_t len);
/* The same with a fresh pattern, waited for and checked. */
void move(const char *where, struct node *a, struct memory *from, struct node *b, struct memory *to,
	  size_t len);
#define MOVE(a, from, b, to, len) move(HERE, a, from, b, to, len)

int set_flag(struct fid *object, int option, bool value);
int set_p2p(struct fid *object, int value);
struct fid_hmem *open_hmem(void);
struct fi_hmem_caps cuda_caps(void);

void need_standin(void);
void need_gdrcopy(void);
/* These check the stand-in's record, and nothing on a real driver. */
long calls_of(const char *function);
long forbidden_calls(void);
#define CHECK_RECORD(condition) (standin_calls ? CHECK(condition) : (void)0)
