#include "test.h"

ssize_t tagged_send(struct node *node, fi_addr_t to, void *buf, size_t len, uint64_t tag,
		    uint64_t flags)
{
	struct iovec segment = {buf, len};
	struct fi_msg_tagged message = {&segment, NULL, 1, to, tag, 0, buf, 0};
	return fi_tsendmsg(node->ep, &message, flags);
}

ssize_t tagged_receive(struct node *node, fi_addr_t from, void *buf, size_t len, uint64_t tag,
		       uint64_t flags)
{
	struct iovec segment = {buf, len};
	struct fi_msg_tagged message = {&segment, NULL, 1, from, tag, 0, buf, 0};
	return fi_trecvmsg(node->ep, &message, flags);
}

ssize_t rma_write(struct node *node, fi_addr_t to, void *buf, size_t len, uint64_t address,
		  uint64_t key, uint64_t flags)
{
	struct iovec local = {buf, len};
	struct fi_rma_iov remote = {address, len, key};
	return fi_writemsg(node->ep, &(struct fi_msg_rma){&local, NULL, 1, to, &remote, 1, buf, 0}, flags);
}

ssize_t rma_read(struct node *node, fi_addr_t from, void *buf, size_t len, uint64_t address,
		 uint64_t key, uint64_t flags)
{
	struct iovec local = {buf, len};
	struct fi_rma_iov remote = {address, len, key};
	return fi_readmsg(node->ep, &(struct fi_msg_rma){&local, NULL, 1, from, &remote, 1, buf, 0}, flags);
}

struct completion peek(struct node *node, fi_addr_t from, uint64_t tag, uint64_t ignore,
		       uint64_t flags, void *context)
{
	struct fi_msg_tagged message = {.addr = from, .tag = tag, .ignore = ignore, .context = context};
	POST(fi_trecvmsg(node->ep, &message, FI_PEEK | FI_COMPLETION | flags));
	struct completion found = AWAIT_END(node, context);
	CHECK(!found.err || found.err == FI_ENOMSG);
	return found;
}

struct completion await_arrival(const char *where, struct node *node, uint64_t tag)
{
	struct fi_context context;
	struct completion found;
	for (double since = 0; (found = peek(node, FI_ADDR_UNSPEC, tag, 0, 0, &context)).err;)
		keep_waiting(where, "a message to arrive", &since, WAIT_SECONDS);
	return found;
}

size_t test_size(size_t index)
{
	static const size_t sizes[] = {
		0, 1, 7, 8, 9, 24, 25, 31, 32, 33, 40, 41, 63, 64, 65, 1000,
		4095, 4096, 4097, 8191, 8192, 8193, 16383, 16384, 16385, 32768, 32769,
		65535, 65536, 65537, 262143, 262144, 262145, MIB, 5 * MIB + 3,
	};
	if (index == COUNT_OF(sizes))
		return SIZE_MAX;
	note("%zu bytes", sizes[index]);
	return sizes[index];
}

void default_to_delivery(struct fi_info *hints)
{
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
}
