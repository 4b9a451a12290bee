/* The inject size and the largest size that each kind of operation has of its own. */
#include "test.h"

static size_t size_of(struct node *node, int option)
{
	size_t size = 0, len = sizeof size;
	OK(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, option, &size, &len));
	return size;
}

TEST(each_size_may_be_lowered_alone_and_never_raised)
{
	const int options[] = {FI_OPT_MAX_MSG_SIZE,    FI_OPT_MAX_TAGGED_SIZE,
			       FI_OPT_MAX_RMA_SIZE,    FI_OPT_MAX_ATOMIC_SIZE,
			       FI_OPT_INJECT_MSG_SIZE, FI_OPT_INJECT_TAGGED_SIZE,
			       FI_OPT_INJECT_RMA_SIZE, FI_OPT_INJECT_ATOMIC_SIZE};
	struct node *node = OPEN_NODE(.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC, .disabled = true);
	CHECK_EQ(size_of(node, FI_OPT_MAX_MSG_SIZE), node->info->ep_attr->max_msg_size);
	CHECK_EQ(size_of(node, FI_OPT_INJECT_MSG_SIZE), node->info->tx_attr->inject_size);
	for (size_t i = 0; i < COUNT_OF(options); i++) {
		size_t larger = size_of(node, options[i]) + 1, smaller = 64 + i;
		RETURNS(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, options[i], &larger, sizeof larger),
			-FI_EINVAL);
		OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, options[i], &smaller, sizeof smaller));
	}
	for (size_t i = 0; i < COUNT_OF(options); i++)
		CHECK_EQ(size_of(node, options[i]), 64 + i);
}

TEST(each_inject_takes_its_size_and_no_more)
{
	OPEN_PAIR(a, b, .caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC);
	struct region region = new_region(b, MIB, REMOTE_ACCESS);
	char *bytes = pattern_of(MIB, 1), *received = buffer_of(MIB);

	size_t len = size_of(a, FI_OPT_INJECT_MSG_SIZE);
	RETURNS(fi_inject(a->ep, bytes, len + 1, b->addr), -FI_EMSGSIZE);
	POST(fi_inject(a->ep, bytes, len, b->addr));
	POST(fi_recv(b->ep, received, MIB, NULL, FI_ADDR_UNSPEC, received));
	CHECK_EQ(AWAIT(b, received).len, len);

	len = size_of(a, FI_OPT_INJECT_TAGGED_SIZE);
	RETURNS(fi_tinject(a->ep, bytes, len + 1, b->addr, 1), -FI_EMSGSIZE);
	POST(fi_tinject(a->ep, bytes, len, b->addr, 1));
	RECEIVE(b, len, 1);

	len = size_of(a, FI_OPT_INJECT_RMA_SIZE);
	RETURNS(fi_inject_write(a->ep, bytes, len + 1, b->addr, region.address, region.key),
		-FI_EMSGSIZE);
	POST(fi_inject_write(a->ep, bytes, len, b->addr, region.address, region.key));
	WAIT_UNTIL(!memcmp(region.bytes, bytes, len));

	len = size_of(a, FI_OPT_INJECT_ATOMIC_SIZE);
	memset(region.bytes, 0, MIB);
	RETURNS(fi_inject_atomic(a->ep, bytes, len + 1, b->addr, region.address, region.key, FI_UINT8,
				 FI_SUM), -FI_EMSGSIZE);
	POST(fi_inject_atomic(a->ep, bytes, len, b->addr, region.address, region.key, FI_UINT8, FI_SUM));
	WAIT_UNTIL(!memcmp(region.bytes, bytes, len));
}
