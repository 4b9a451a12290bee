/* The calls that take flags, for one buffer, which is also the context. None of them retries. */
#pragma once

#include "node.h"

ssize_t tagged_send(struct node *node, fi_addr_t to, void *buf, size_t len, uint64_t tag,
		    uint64_t flags);
ssize_t tagged_receive(struct node *node, fi_addr_t from, void *buf, size_t len, uint64_t tag,
		       uint64_t flags);
ssize_t rma_write(struct node *node, fi_addr_t to, void *buf, size_t len, uint64_t address,
		  uint64_t key, uint64_t flags);
ssize_t rma_read(struct node *node, fi_addr_t from, void *buf, size_t len, uint64_t address,
		 uint64_t key, uint64_t flags);

/* Peeks once, adding these flags to FI_PEEK. A miss is FI_ENOMSG in the result. */
struct completion peek(struct node *node, fi_addr_t from, uint64_t tag, uint64_t ignore,
		       uint64_t flags, void *context);
/* Waits until a message with this tag is waiting for a receive. */
struct completion await_arrival(const char *where, struct node *node, uint64_t tag);
#define AWAIT_ARRIVAL(node, tag) await_arrival(HERE, node, tag)

/* Sizes on both sides of every point where the protocol changes. */
#define FOR_EACH_SIZE(len) \
	for (size_t index_ = 0, len; (len = test_size(index_)) != SIZE_MAX; index_++)
/* One size for each protocol. */
#define FOR_SOME_SIZES(len) \
	for (size_t len = 8; len <= 2 * MIB && (note("%zu bytes", len), true); len *= 8)
size_t test_size(size_t index);

#define REMOTE_ACCESS (FI_REMOTE_READ | FI_REMOTE_WRITE)
/* For a node_spec's edit_hints: calls that take no flags wait for delivery. */
void default_to_delivery(struct fi_info *hints);
