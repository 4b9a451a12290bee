/* What every test case includes. docs/testing.md shows how to write one. */
#pragma once

#include <errno.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "check.h"
#include "node.h"
#include "peer.h"
#include "post.h"

struct test_case {
	const char *file, *function;
	void (*run)(void);
	/* The only providers that it applies to, separated by spaces. NULL means all. */
	const char *providers;
	/* Why it does not apply to the others. */
	const char *because;
	/* It does not depend on the provider, or names its own: run it with the first only. */
	bool once;
	/* It belongs to the subset that `--quick` runs. */
	bool quick;
	/* It runs only when its whole name is given. */
	bool on_request;
	/* Its time limit before scaling; 0 means 30. */
	int seconds;
};

#define IP_PROVIDERS "hybrid tcp"
#define SHM_PROVIDERS "hybrid shm"
#define NETWORK_PROVIDERS IP_PROVIDERS " verbs"

#define ONLY_ON(names, reason) .providers = names, .because = reason
#define TESTS_SHM ONLY_ON(SHM_PROVIDERS, "it tests the shm link")
#define TESTS_TCP ONLY_ON(IP_PROVIDERS, "it tests the tcp link")
#define DIALS_SOCKETS ONLY_ON("hybrid tcp shm", "it dials sockets; verbs.c has callers by rdma_cm")
#define MAKES_NETWORKS(names) ONLY_ON(names, "an RDMA device stays in the first network namespace")

void test_register(const struct test_case *test);

/* TEST(name) { ... } or TEST(name, .quick = true) { ... } defines the case FILE.name. */
#define TEST(name, ...) \
	static void test_##name(void); \
	__attribute__((constructor)) static void register_##name(void) \
	{ \
		static const struct test_case test = { \
			.file = __FILE__, .function = #name, .run = test_##name, __VA_ARGS__}; \
		test_register(&test); \
	} \
	static void test_##name(void)
