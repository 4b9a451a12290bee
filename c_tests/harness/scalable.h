/* A scalable endpoint. Each context stands in for the endpoint of a node, whose queue it uses. */
#pragma once

#include "test.h"

enum { CONTEXTS = 3, CONTEXT_BITS = 2 };

struct scalable {
	struct node *owner, *tx[CONTEXTS], *rx[CONTEXTS];
	struct fid_ep *sep;
	struct fid_av *av;
};

/* For the endpoints that are opened from now on: a shard for each context. */
#define USE_SHARDS() setenv("FI_SEP_SHARDS", "16", 1)

/* Defines a case that runs as it is, and NAME_in_shards. */
#define BOTH_WAYS(name, ...) \
	static void name(void); \
	TEST(name, __VA_ARGS__) { name(); } \
	TEST(name##_in_shards, __VA_ARGS__) { USE_SHARDS(), name(); } \
	static void name(void)

/* The spec's `caps` are added to the usual ones, and its `before_enable` gets the scalable endpoint. */
struct scalable open_scalable(struct node_spec spec);
#define OPEN_SCALABLE(...) open_scalable((struct node_spec){__VA_ARGS__})
void open_context(struct scalable *own, struct node *node, int index, uint64_t side);
void close_context(struct node *node);

struct name name_of_scalable(struct scalable *own);
fi_addr_t insert_in_scalable(struct scalable *own, struct name name);
/* Gives each receive context of `to` its address at `from`. */
void introduce(struct scalable *from, struct scalable *to);
/* Two that know each other, both at address 0. */
#define OPEN_SCALABLE_PAIR(a, b, ...) \
	struct scalable a = OPEN_SCALABLE(__VA_ARGS__), b = OPEN_SCALABLE(__VA_ARGS__); \
	introduce(&b, &a); \
	introduce(&a, &b)
/* From every transmit context to every receive context. */
void transfer_between_all(struct scalable *from, struct scalable *to, size_t len);
