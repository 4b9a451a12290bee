/* For the cases that scripts/suites/verbs runs one at a time, with doubles/rdma_core.c preloaded. */
#pragma once

#include "../doubles/rdma_core.h"
#include "support.h"

#include <dlfcn.h>
#include <sys/mman.h>

#define ALONE .providers = "verbs", .on_request = true

enum { LARGE = 256 * KIB };

static inline struct rdma_core *the_double(void)
{
	struct rdma_core *found = dlsym(RTLD_DEFAULT, "rdma_core");
	CHECK(found);
	return found;
}

/* The least that goes by RDMA. */
enum { LEAST = 64 * KIB + 1 };

static inline char *count_in(int kind, size_t len)
{
	char *pages = mmap(NULL, len, PROT_READ | PROT_WRITE, kind | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	CHECK(pages != MAP_FAILED);
	*the_double() = (struct rdma_core){.counted = pages, .counted_len = len};
	return pages;
}

static inline void send_between(struct node *a, char *from, struct node *b, char *to)
{
	to[LEAST - 1] = ~++from[LEAST - 1];
	POST(tagged_receive(b, FI_ADDR_UNSPEC, to, LEAST, 1, 0));
	POST(tagged_send(a, b->addr, from, LEAST, 1, 0));
	AWAIT(b, to);
	AWAIT(a, from);
	CHECK_EQ(to[LEAST - 1], from[LEAST - 1]);
}
