/* What the GPU cases share. Those in this folder are built for each vendor.
 *
 * No context is current between these calls, so the library has to find its own.
 * A driver does not survive fork: start peers before the first of them. */
#pragma once

#include "../standin/standin.h"
#include "test.h"

#include <rdma/fi_ext.h>

#define CU(call) check_equal(HERE, #call, (call), CUDA_SUCCESS)
#define GPU_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_HMEM)
/* OPEN_PAIR(a, b, WITH_GPU) */
#define WITH_GPU .caps = GPU_CAPS, .edit_hints = accept_device_regions
void accept_device_regions(struct fi_info *hints);

#define ALL_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | REMOTE_ACCESS)

#if ON_CUDA
enum kind { HOST, PINNED, DEVICE, VIRTUAL, MANAGED };
#define IFACE FI_HMEM_CUDA
#define VENDOR "CUDA"
#define OPT_API FI_OPT_CUDA_API_PERMITTED
#define OPT_DMABUF FI_OPT_HMEM_DMABUF
#else
enum kind { HOST, PINNED, DEVICE, MANAGED, VIRTUAL = DEVICE };
#define IFACE FI_HMEM_ROCR
#define VENDOR "ROCR"
#define OPT_API FI_OPT_ROCR_API_PERMITTED
#define OPT_DMABUF FI_OPT_ROCR_DMABUF
#endif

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

/* These two are CUDA's. */
CUcontext primary_context(CUdevice device);
struct memory allocate_in(CUcontext context, enum kind kind, size_t len);
/* All give zeroed memory. */
struct memory allocate_on(int device, enum kind kind, size_t len);
struct memory allocate(enum kind kind, size_t len);
struct memory zeroed(struct memory memory);
void free_on_device(struct memory *memory);
/* A descriptor, in which the memory starts at *offset. */
int export_dmabuf(const struct memory *memory, uint64_t *offset);
/* Closes its region, and frees DEVICE memory. */
void release(struct memory *memory);
int try_register(struct node *node, struct memory *memory, uint64_t flags);
int register_as(struct node *node, struct memory *memory, uint64_t access, uint64_t key, uint64_t flags);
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
struct fi_hmem_caps device_caps(void);

void need_standin(void);
void need_gdrcopy(void);
/* For a case whose endpoint bans calls with only GDRCopy to serve it. */
void accept_bans_without_rdma(void);
/* From doubles/gpu_nic.c. */
void need_double(void);
extern __attribute__((weak)) long gpu_nic_dmabufs, gpu_nic_peer_memory;
extern __attribute__((weak)) bool gpu_nic_has_peer_memory;
extern __attribute__((weak)) ino_t gpu_nic_holds_writes_to;
/* These check the stand-in's record, and nothing on a real driver. */
long calls_of(const char *function);
long forbidden_calls(void);
#define CHECK_RECORD(condition) (standin_calls ? CHECK(condition) : (void)0)

#define TO_DEVICE "cuMemcpyHtoDAsync_v2"
#define TO_HOST "cuMemcpyDtoHAsync_v2"
/* Leaves the stand-in's asynchronous copies as the only path. */
void stage_everything(void);
/* AWAIT while copies are stalled. They end only between calls, so one that waited would hang. */
struct completion await_in_steps(struct node *node, void *context);
