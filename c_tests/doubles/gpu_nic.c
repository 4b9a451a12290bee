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
#include <sys/stat.h>
#include <unistd.h>

/* Registrations by dmabuf, and by an address that the processor cannot reach. */
long gpu_nic_dmabufs, gpu_nic_peer_memory;
/* Until a case sets it, the second kind fail. */
bool gpu_nic_has_peer_memory;
/* The inode of a dmabuf. What the card writes to it stays on the way, where only the card sees it. */
ino_t gpu_nic_holds_writes_to;

static void *(*register_at)(void *domain, void *start, size_t len, uint64_t address, int access);

static char *view_of(int fd, const struct stat *file)
{
	static char *held;
	int access = PROT_READ | PROT_WRITE;
	if (file->st_ino != gpu_nic_holds_writes_to)
		return mmap(NULL, file->st_size, access, MAP_SHARED, fd, 0);
	return held ? held : (held = mmap(NULL, file->st_size, access, MAP_PRIVATE, fd, 0));
}

static void *register_dmabuf(void *domain, uint64_t offset, size_t len, uint64_t address, int fd,
			     int access)
{
	struct stat file;
	char *bytes = fstat(fd, &file) ? MAP_FAILED : view_of(fd, &file);
	if (bytes == MAP_FAILED)
		return NULL;
	gpu_nic_dmabufs++;
	return register_at(domain, bytes + lseek(fd, 0, SEEK_CUR) + offset, len, address, access);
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
