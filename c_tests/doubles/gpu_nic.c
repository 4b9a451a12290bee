/* Preloaded, this gives a software RDMA device what a real one has for GPU memory: it registers a
 * dmabuf, which for the stand-in driver is a plain file, by mapping it, and on request peer memory
 * too. The library finds libibverbs' functions with dlsym, so that is what is replaced. */
#include "../gpu/standin/standin.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Registrations by dmabuf, and by an address that the processor cannot reach. */
long gpu_nic_dmabufs, gpu_nic_peer_memory;
/* Until a case sets it, the second kind fail. */
bool gpu_nic_has_peer_memory;

static void *(*register_at)(void *domain, void *start, size_t len, uint64_t address, int access);

static void *register_dmabuf(void *domain, uint64_t offset, size_t len, uint64_t address, int fd,
			     int access)
{
	char *file = mmap(NULL, offset + len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	gpu_nic_dmabufs += file != MAP_FAILED;
	return file == MAP_FAILED ? NULL : register_at(domain, file + offset, len, address, access);
}

static void *register_address(void *domain, void *start, size_t len, int access)
{
	void *on_bus = standin_bus_address((uintptr_t)start);
	gpu_nic_peer_memory += !!on_bus;
	return register_at(domain, on_bus && gpu_nic_has_peer_memory ? on_bus : start, len,
			   (uintptr_t)start, access);
}

void *dlsym(void *library, const char *name)
{
	void *(*find)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
	if (!strcmp(name, "ibv_reg_mr")) {
		register_at = find(library, "ibv_reg_mr_iova");
		return register_address;
	}
	return strcmp(name, "ibv_reg_dmabuf_mr") ? find(library, name) : register_dmabuf;
}
