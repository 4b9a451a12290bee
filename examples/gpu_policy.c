/* Two libraries in one process, each with its own GPU policy. docs/gpu.md explains the rules.
 * Like MPI, one passes bare device pointers and lets the library call CUDA. Like NCCL, the other
 * has kernels that wait for its messages, so it registers its memory and bans those calls.
 *
 *     cc gpu_policy.c $(pkg-config --cflags --libs libfabric) -l:libcuda.so.1
 */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* From cuda.h, so that this builds without the toolkit. */
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(char **pointer, size_t size);
int cuMemcpyHtoD_v2(char *to, const void *from, size_t size);
int cuMemcpyDtoH_v2(void *to, const char *from, size_t size);

#define VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
#define MUST(call) must(#call, (call))
enum { LEN = 256 << 10 };

struct library {
	const char *name;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct fid_mr *mr;
	fi_addr_t self;
	char *device_memory;
};

static void must(const char *call, long result)
{
	if (!result)
		return;
	fprintf(stderr, "%s: %s\n", call, result < 0 ? fi_strerror((int)-result) : "failed");
	exit(EXIT_FAILURE);
}

static struct library open_library(const char *name, bool permits_cuda)
{
	struct library it = {.name = name};
	struct fi_info *info, *hints = fi_allocinfo();
	hints->caps = FI_MSG | FI_HMEM;
	hints->ep_attr->type = FI_EP_RDM;
	MUST(fi_getinfo(VERSION, NULL, NULL, 0, hints, &info));
	MUST(fi_fabric(info->fabric_attr, &it.fabric, NULL));
	MUST(fi_domain(it.fabric, info, &it.domain, NULL));

	/* Set on the domain, the policy covers memory registration as well as transfers. */
	int answer = fi_setopt(&it.domain->fid, FI_OPT_DOMAIN, FI_OPT_CUDA_API_PERMITTED,
			       &permits_cuda, sizeof permits_cuda);
	if (answer == -FI_EOPNOTSUPP) {
		printf("%s: without GDRCopy, device memory cannot move under a ban\n", name);
		exit(EXIT_SUCCESS);
	}
	MUST(answer);

	char address[FI_NAME_MAX];
	size_t address_len = sizeof address;
	MUST(fi_av_open(it.domain, &(struct fi_av_attr){0}, &it.av, NULL));
	MUST(fi_cq_open(it.domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &it.cq, NULL));
	MUST(fi_endpoint(it.domain, info, &it.ep, NULL));
	MUST(fi_ep_bind(it.ep, &it.av->fid, 0));
	MUST(fi_ep_bind(it.ep, &it.cq->fid, FI_TRANSMIT | FI_RECV));
	MUST(fi_enable(it.ep));
	MUST(fi_getname(&it.ep->fid, address, &address_len));
	MUST(fi_av_insert(it.av, address, 1, &it.self, 0, NULL) != 1);

	MUST(cuMemAlloc_v2(&it.device_memory, 2 * LEN));
	fi_freeinfo(hints);
	fi_freeinfo(info);
	return it;
}

/* Under a ban the driver cannot be asked, so only a region says that memory is a device's. */
static void register_memory(struct library *it)
{
	struct iovec range = {it->device_memory, 2 * LEN};
	struct fi_mr_attr attr = {
		.mr_iov = &range, .iov_count = 1, .access = FI_SEND | FI_RECV, .iface = FI_HMEM_CUDA};
	MUST(fi_mr_regattr(it->domain, &attr, FI_HMEM_DEVICE_ONLY, &it->mr));
}

/* Sends the first half of the device memory to the second. */
static void exchange(struct library *it)
{
	static char sent[LEN], received[LEN], round;
	void *desc = it->mr ? fi_mr_desc(it->mr) : NULL;
	struct fi_cq_entry entry;
	ssize_t result;
	bool permitted;

	memset(sent, ++round, LEN);
	MUST(cuMemcpyHtoD_v2(it->device_memory, sent, LEN));
	/* Under a ban the library cannot set SYNC_MEMOPS, so the program orders its own copies. */
	MUST(cuCtxSynchronize());
	MUST(fi_recv(it->ep, it->device_memory + LEN, LEN, desc, FI_ADDR_UNSPEC, NULL));
	while ((result = fi_send(it->ep, it->device_memory, LEN, desc, it->self, NULL)) == -FI_EAGAIN)
		fi_cq_read(it->cq, NULL, 0);
	MUST(result);
	for (int done = 0; done < 2; done += result == 1) {
		result = fi_cq_read(it->cq, &entry, 1);
		MUST(result == 1 || result == -FI_EAGAIN ? 0 : result);
	}
	MUST(cuMemcpyDtoH_v2(received, it->device_memory + LEN, LEN));
	MUST(memcmp(sent, received, LEN) != 0);

	MUST(fi_get_val(&it->ep->fid, FI_OPT_CUDA_API_PERMITTED, &permitted));
	printf("%s moved %d bytes, with CUDA calls %s\n", it->name, LEN, permitted ? "allowed" : "banned");
}

static void close_library(struct library *it)
{
	struct fid *objects[] = {&it->ep->fid, &it->mr->fid,     &it->cq->fid,
				 &it->av->fid, &it->domain->fid, &it->fabric->fid};
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
		MUST(fi_close(objects[i]));
}

int main(void)
{
	void *context;
	MUST(cuInit(0));
	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	MUST(cuCtxSetCurrent(context));

	struct library mpi = open_library("MPI", true);
	exchange(&mpi);
	struct library nccl = open_library("NCCL", false);
	register_memory(&nccl);
	exchange(&nccl);
	exchange(&mpi);

	/* Any library can ban the calls for the whole process, open domains included. */
	register_memory(&mpi);
	MUST(fi_param_set(NULL, "hmem_cuda_api_permitted", "0"));
	exchange(&mpi);

	close_library(&nccl);
	close_library(&mpi);
	return EXIT_SUCCESS;
}
