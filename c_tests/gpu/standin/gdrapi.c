/* The stand-in libgdrapi. It shares the record and the allocations of the stand-in libcuda, and
 * never waits for a kernel. Failures are positive errno values, as in GDRCopy. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

typedef struct {
	unsigned long h;
} gdr_mh_t;

struct pin {
	CUdeviceptr start;
	size_t size;
	int file;
	off_t offset;
	char *mapping;
};

enum { BAR_SIZE = 256 << 20, LINE = 128 };

static int session;

void *gdr_open(void)
{
	RECORD(NEEDS_NO_INIT);
	return getenv("STANDIN_NO_GDRCOPY") ? NULL : &session;
}

int gdr_pin_buffer(void *gdr, unsigned long start, size_t size, uint64_t token, uint32_t space,
		   gdr_mh_t *handle)
{
	ENTER(NEEDS_NO_INIT);
	struct allocation *a = standin_find_pages(start, size);
	if (gdr != &session || token || space || start % GPU_PAGE || !size || !a ||
	    (a->kind != DEVICE && a->kind != VIRTUAL))
		return EINVAL;
	if (standin_pinned + size > BAR_SIZE)
		return ENOMEM;
	standin_pinned += size;
	struct pin *pin = malloc(sizeof(*pin));
	*pin = (struct pin){ start, size, dup(a->file), start - a->pages, NULL };
	handle->h = (unsigned long)pin;
	return 0;
}

int gdr_unpin_buffer(void *gdr, gdr_mh_t handle)
{
	ENTER(NEEDS_NO_INIT);
	struct pin *pin = (struct pin *)handle.h;
	if (gdr != &session || pin->mapping)
		standin_misuse("gdr_unmap must come before gdr_unpin_buffer");
	standin_pinned -= pin->size;
	close(pin->file);
	free(pin);
	return 0;
}

int gdr_map(void *gdr, gdr_mh_t handle, void **mapping, size_t size)
{
	ENTER(NEEDS_NO_INIT);
	struct pin *pin = (struct pin *)handle.h;
	if (gdr != &session || pin->mapping || size != pin->size)
		return EINVAL;
	pin->mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, pin->file, pin->offset);
	*mapping = pin->mapping;
	return 0;
}

int gdr_unmap(void *gdr, gdr_mh_t handle, void *mapping, size_t size)
{
	ENTER(NEEDS_NO_INIT);
	struct pin *pin = (struct pin *)handle.h;
	if (gdr != &session || mapping != pin->mapping || size != pin->size)
		standin_misuse("gdr_unmap was given another mapping");
	munmap(mapping, size);
	pin->mapping = NULL;
	return 0;
}

static void check_mapped(gdr_mh_t handle, const char *start, size_t size)
{
	struct pin *pin = (struct pin *)handle.h;
	if (!pin->mapping || start < pin->mapping || start + size > pin->mapping + pin->size)
		standin_misuse("a copy leaves its mapping");
}

int gdr_copy_to_mapping(gdr_mh_t handle, void *to, const void *from, size_t size)
{
	ENTER(NEEDS_NO_INIT);
	check_mapped(handle, to, size);
	standin_torn += ((uintptr_t)to + size) % LINE != 0;
	memcpy(to, from, size);
	return 0;
}

int gdr_copy_from_mapping(gdr_mh_t handle, void *to, const void *from, size_t size)
{
	ENTER(NEEDS_NO_INIT);
	check_mapped(handle, from, size);
	memcpy(to, from, size);
	return 0;
}
