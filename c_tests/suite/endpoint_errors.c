/* A bad argument or a call in the wrong state gets its error code, and changes nothing. */
#include "test.h"

#define ALL_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_MULTI_RECV)
#define UNKNOWN_FLAG (1ull << 6)

static char bytes[8];

static void check_every_transfer_returns(struct node *node, fi_addr_t peer, void *buf, int expected)
{
	struct fid_ep *ep = node->ep;
	struct iovec segment = {buf, 8};
	struct fi_msg message = {&segment, NULL, 1, peer, NULL, 0};
	RETURNS(fi_send(ep, buf, 8, NULL, peer, NULL), expected);
	RETURNS(fi_sendv(ep, &segment, NULL, 1, peer, NULL), expected);
	RETURNS(fi_sendmsg(ep, &message, 0), expected);
	RETURNS(fi_senddata(ep, buf, 8, NULL, 1, peer, NULL), expected);
	RETURNS(fi_inject(ep, buf, 8, peer), expected);
	RETURNS(fi_injectdata(ep, buf, 8, 1, peer), expected);
	/* These two take NULL, as a receive with no room. */
	if (buf) {
		RETURNS(fi_recv(ep, buf, 8, NULL, peer, NULL), expected);
		RETURNS(fi_trecv(ep, buf, 8, NULL, peer, 1, 0, NULL), expected);
	}
	RETURNS(fi_recvv(ep, &segment, NULL, 1, peer, NULL), expected);
	RETURNS(fi_recvmsg(ep, &message, 0), expected);
	RETURNS(fi_tsend(ep, buf, 8, NULL, peer, 1, NULL), expected);
	RETURNS(fi_tsendv(ep, &segment, NULL, 1, peer, 1, NULL), expected);
	RETURNS(tagged_send(node, peer, buf, 8, 1, 0), expected);
	RETURNS(fi_tsenddata(ep, buf, 8, NULL, 1, peer, 1, NULL), expected);
	RETURNS(fi_tinject(ep, buf, 8, peer, 1), expected);
	RETURNS(fi_tinjectdata(ep, buf, 8, 1, peer, 1), expected);
	RETURNS(fi_trecvv(ep, &segment, NULL, 1, peer, 1, 0, NULL), expected);
	RETURNS(tagged_receive(node, peer, buf, 8, 1, 0), expected);
	RETURNS(fi_write(ep, buf, 8, NULL, peer, 0, 1, NULL), expected);
	RETURNS(fi_writev(ep, &segment, NULL, 1, peer, 0, 1, NULL), expected);
	RETURNS(rma_write(node, peer, buf, 8, 0, 1, 0), expected);
	RETURNS(fi_writedata(ep, buf, 8, NULL, 1, peer, 0, 1, NULL), expected);
	RETURNS(fi_inject_write(ep, buf, 8, peer, 0, 1), expected);
	RETURNS(fi_inject_writedata(ep, buf, 8, 1, peer, 0, 1), expected);
	RETURNS(fi_read(ep, buf, 8, NULL, peer, 0, 1, NULL), expected);
	RETURNS(fi_readv(ep, &segment, NULL, 1, peer, 0, 1, NULL), expected);
	RETURNS(rma_read(node, peer, buf, 8, 0, 1, 0), expected);
}

TEST(transfers_before_enabling, .quick = true)
{
	struct node *peer = OPEN_NODE(), *node = OPEN_NODE(.caps = ALL_CAPS, .disabled = true);
	peer->addr = insert_name(node, name_of(peer));
	check_every_transfer_returns(node, peer->addr, bytes, -FI_EOPBADSTATE);
	OK(fi_enable(node->ep));
	TRANSFER(node, peer, 8);
}

TEST(an_address_that_was_never_inserted, .quick = true)
{
	OPEN_PAIR(a, b, .caps = ALL_CAPS);
	check_every_transfer_returns(a, 2, bytes, -FI_EINVAL);
	check_every_transfer_returns(a, 1ull << 40, bytes, -FI_EINVAL);
	RETURNS(fi_send(a->ep, bytes, 8, NULL, FI_ADDR_UNSPEC, NULL), -FI_EINVAL);
	TRANSFER(a, b, 8);
}

TEST(null_pointers, .quick = true)
{
	OPEN_PAIR(a, b, .caps = ALL_CAPS);
	struct iovec segment = {bytes, 8};
	check_every_transfer_returns(a, b->addr, NULL, -FI_EINVAL);
	RETURNS(fi_sendmsg(a->ep, NULL, 0), -FI_EINVAL);
	RETURNS(fi_recvmsg(a->ep, NULL, 0), -FI_EINVAL);
	RETURNS(fi_tsendmsg(a->ep, NULL, 0), -FI_EINVAL);
	RETURNS(fi_trecvmsg(a->ep, NULL, 0), -FI_EINVAL);
	RETURNS(fi_writemsg(a->ep, NULL, 0), -FI_EINVAL);
	RETURNS(fi_readmsg(a->ep, NULL, 0), -FI_EINVAL);
	RETURNS(fi_sendv(a->ep, NULL, NULL, 1, b->addr, NULL), -FI_EINVAL);
	RETURNS(fi_trecvv(a->ep, NULL, NULL, 1, b->addr, 1, 0, NULL), -FI_EINVAL);
	RETURNS(fi_writemsg(a->ep, &(struct fi_msg_rma){&segment, NULL, 1, b->addr, NULL, 1, NULL, 0}, 0),
		-FI_EINVAL);
	RETURNS(fi_getname(&a->ep->fid, bytes, NULL), -FI_EINVAL);
	RETURNS(fi_control(&a->ep->fid, FI_GETOPSFLAG, NULL), -FI_EINVAL);
	RETURNS(fi_setopt(&a->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, NULL, 8), -FI_EINVAL);
	RETURNS(fi_getopt(&a->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, bytes, NULL), -FI_EINVAL);
	RETURNS(fi_endpoint(a->domain, NULL, &(struct fid_ep *){0}, NULL), -FI_EINVAL);
	RETURNS(fi_endpoint(a->domain, a->info, NULL, NULL), -FI_EINVAL);
	TRANSFER(a, b, 8);
}

TEST(too_many_segments)
{
	OPEN_PAIR(a, b, .caps = ALL_CAPS);
	size_t count = a->info->tx_attr->iov_limit + 1, remote_count = a->info->tx_attr->rma_iov_limit + 1;
	struct iovec *segments = buffer_of(count * sizeof *segments);
	struct fi_rma_iov *remote = buffer_of(remote_count * sizeof *remote);
	RETURNS(fi_sendv(a->ep, segments, NULL, count, b->addr, NULL), -FI_EINVAL);
	RETURNS(fi_trecvv(a->ep, segments, NULL, count, b->addr, 1, 0, NULL), -FI_EINVAL);
	RETURNS(fi_readv(a->ep, segments, NULL, count, b->addr, 0, 1, NULL), -FI_EINVAL);
	struct fi_msg_rma write = {segments, NULL, 1, b->addr, remote, remote_count, NULL, 0};
	RETURNS(fi_writemsg(a->ep, &write, 0), -FI_EINVAL);
	struct fi_msg scattered = {segments, NULL, 2, FI_ADDR_UNSPEC, NULL, 0};
	segments[0] = segments[1] = (struct iovec){bytes, 4};
	RETURNS(fi_recvmsg(a->ep, &scattered, FI_MULTI_RECV), -FI_EINVAL);
}

TEST(lengths_that_are_too_long_or_disagree)
{
	OPEN_PAIR(a, b, .caps = ALL_CAPS);
	size_t len = a->info->tx_attr->inject_size + 1;
	char *buffer = buffer_of(len);
	RETURNS(fi_inject(a->ep, buffer, len, b->addr), -FI_EMSGSIZE);
	RETURNS(fi_tinjectdata(a->ep, buffer, len, 1, b->addr, 1), -FI_EMSGSIZE);
	RETURNS(tagged_send(a, b->addr, buffer, len, 1, FI_INJECT), -FI_EMSGSIZE);
	RETURNS(fi_inject_write(a->ep, buffer, len, b->addr, 0, 1), -FI_EMSGSIZE);
	RETURNS(fi_send(a->ep, buffer, SIZE_MAX, NULL, b->addr, NULL), -FI_EMSGSIZE);
	struct iovec wrapping[] = {{buffer, SIZE_MAX / 2}, {buffer, SIZE_MAX / 2}, {buffer, 10}};
	RETURNS(fi_sendv(a->ep, wrapping, NULL, 3, b->addr, NULL), -FI_EMSGSIZE);

	struct iovec local = {buffer, 16};
	struct fi_msg_rma uneven = {&local, NULL, 1, b->addr, &(struct fi_rma_iov){0, 8, 1}, 1, NULL, 0};
	RETURNS(fi_writemsg(a->ep, &uneven, 0), -FI_EINVAL);
	TRANSFER(a, b, 8);
}

TEST(flags_that_do_not_apply)
{
	OPEN_PAIR(a, b, .caps = ALL_CAPS);
	struct iovec segment = {bytes, 8};
	struct fi_msg message = {&segment, NULL, 1, b->addr, NULL, 0};
	RETURNS(fi_sendmsg(a->ep, &message, UNKNOWN_FLAG), -FI_EBADFLAGS);
	RETURNS(fi_recvmsg(a->ep, &message, UNKNOWN_FLAG), -FI_EBADFLAGS);
	RETURNS(tagged_send(a, b->addr, bytes, 8, 1, FI_PEEK), -FI_EBADFLAGS);
	RETURNS(tagged_receive(a, b->addr, bytes, 8, 1, FI_DISCARD), -FI_EINVAL);
	RETURNS(rma_write(a, b->addr, bytes, 8, 0, 1, UNKNOWN_FLAG), -FI_EBADFLAGS);
	RETURNS(rma_read(a, b->addr, bytes, 8, 0, 1, FI_PEEK), -FI_EBADFLAGS);
	RETURNS(fi_control(&a->ep->fid, FI_GETOPSFLAG, &(uint64_t){FI_TRANSMIT | FI_RECV}), -FI_EINVAL);
	RETURNS(fi_control(&a->ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_COMPLETION}), -FI_EINVAL);
	TRANSFER(a, b, 8);
}

TEST(enabling_needs_a_vector_and_queues)
{
	struct node *node = OPEN_NODE();
	struct fid_ep *ep;
	OK(fi_endpoint(node->domain, node->info, &ep, NULL));
	OK(fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
	RETURNS(fi_enable(ep), -FI_ENOAV);
	OK(fi_close(&ep->fid));

	OK(fi_endpoint(node->domain, node->info, &ep, NULL));
	OK(fi_ep_bind(ep, &node->av->fid, 0));
	RETURNS(fi_enable(ep), -FI_ENOCQ);
	OK(fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(ep));
	OK(fi_close(&ep->fid));
}

TEST(binding_the_wrong_thing, .quick = true)
{
	struct node *node = OPEN_NODE(.disabled = true), *stranger = OPEN_NODE();
	struct fid_ep *ep;
	struct node *sibling = OPEN_NODE(.domain_of = node);
	RETURNS(fi_ep_bind(node->ep, &sibling->av->fid, 0), -FI_EINVAL);
	RETURNS(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT), -FI_EINVAL);

	OK(fi_endpoint(node->domain, node->info, &ep, NULL));
	RETURNS(fi_ep_bind(ep, NULL, 0), -FI_EINVAL);
	RETURNS(fi_ep_bind(ep, &node->fabric->fid, 0), -FI_EINVAL);
	RETURNS(fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT | UNKNOWN_FLAG), -FI_EBADFLAGS);
	RETURNS(fi_ep_bind(ep, &stranger->av->fid, 0), -FI_EDOMAIN);
	RETURNS(fi_ep_bind(ep, &stranger->tx_cq->fid, FI_TRANSMIT), -FI_EDOMAIN);
	OK(fi_close(&ep->fid));

	OK(fi_enable(node->ep));
	RETURNS(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT), -FI_EOPBADSTATE);
}

TEST(what_an_endpoint_uses_cannot_be_closed, .quick = true)
{
	OPEN_PAIR(a, b);
	RETURNS(fi_close(&a->av->fid), -FI_EBUSY);
	RETURNS(fi_close(&a->tx_cq->fid), -FI_EBUSY);
	RETURNS(fi_close(&a->domain->fid), -FI_EBUSY);
	RETURNS(fi_close(&a->fabric->fid), -FI_EBUSY);
	TRANSFER(a, b, 8);
}

TEST(a_short_buffer_for_the_name_learns_the_length)
{
	struct node *node = OPEN_NODE();
	size_t len = 0, expected = name_of(node).len;
	RETURNS(fi_getname(&node->ep->fid, NULL, &len), -FI_ETOOSMALL);
	CHECK_EQ(len, expected);
	len = 4;
	RETURNS(fi_getname(&node->ep->fid, bytes, &len), -FI_ETOOSMALL);
	CHECK_EQ(len, expected);
	CHECK_FILLED(bytes + 4, 4, 0);
}

TEST(unknown_options_and_commands)
{
	struct node *node = OPEN_NODE();
	struct fid *ep = &node->ep->fid;
	size_t value = 0, len = sizeof value;
	RETURNS(fi_getopt(ep, FI_OPT_ENDPOINT, 3000, &value, &len), -FI_ENOPROTOOPT);
	RETURNS(fi_setopt(ep, FI_OPT_ENDPOINT, 3000, &value, len), -FI_ENOPROTOOPT);
	RETURNS(fi_setopt(ep, 77, FI_OPT_MIN_MULTI_RECV, &value, len), -FI_ENOPROTOOPT);
	RETURNS(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, 2), -FI_EINVAL);
	len = 2;
	RETURNS(fi_getopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &len), -FI_ETOOSMALL);
	RETURNS(fi_control(ep, 3000, &value), -FI_ENOSYS);
}

TEST(an_address_that_is_taken)
{
	struct node *first = OPEN_NODE();
	struct fi_info *info = fi_dupinfo(first->info);
	struct name name = name_of(first);
	struct fid_ep *ep;
	free(info->src_addr);
	info->src_addr = memcpy(malloc(name.len), name.bytes, name.len);
	info->src_addrlen = name.len;
	int result = fi_endpoint(first->domain, info, &ep, NULL);
	if (!result) {
		OK(fi_ep_bind(ep, &first->av->fid, 0));
		OK(fi_ep_bind(ep, &first->tx_cq->fid, FI_TRANSMIT | FI_RECV));
		result = fi_enable(ep);
		OK(fi_close(&ep->fid));
	}
	RETURNS(result, -FI_EADDRINUSE);
	fi_freeinfo(info);
}
