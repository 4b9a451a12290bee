#include "scalable.h"

static void ask_for_contexts(struct fi_info *hints)
{
	hints->caps |= FI_MSG | FI_TAGGED | FI_RMA | FI_TRIGGER | FI_NAMED_RX_CTX;
	hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = CONTEXTS;
}

void close_context(struct node *node)
{
	OK(fi_close(&node->ep->fid));
	node->ep = NULL;
}

void open_context(struct scalable *own, struct node *node, int index, uint64_t side)
{
	if (side == FI_RECV)
		OK(fi_rx_context(own->sep, index, NULL, &node->ep, NULL));
	else
		OK(fi_tx_context(own->sep, index, NULL, &node->ep, NULL));
	RETURNS(fi_enable(node->ep), -FI_ENOCQ);
	OK(fi_ep_bind(node->ep, &node->tx_cq->fid, side));
	OK(fi_enable(node->ep));
}

struct scalable open_scalable(struct node_spec spec)
{
	void (*before_enable)(struct node *) = spec.before_enable;
	spec.before_enable = NULL;
	spec.edit_hints = ask_for_contexts;
	spec.disabled = true;
	spec.threading = FI_THREAD_COMPLETION;
	struct scalable own = {.owner = open_node(&spec)};
	spec.domain_of = own.owner;
	OK(fi_av_open(own.owner->domain, &(struct fi_av_attr){.rx_ctx_bits = CONTEXT_BITS}, &own.av,
		      NULL));
	OK(fi_scalable_ep(own.owner->domain, own.owner->info, &own.sep, NULL));
	close_with_node(own.owner, &own.av->fid);
	OK(fi_scalable_ep_bind(own.sep, &own.av->fid, 0));
	if (before_enable) {
		struct fid_ep *plain = own.owner->ep;
		own.owner->ep = own.sep;
		before_enable(own.owner);
		own.owner->ep = plain;
	}
	close_with_node(own.owner, &own.sep->fid);
	OK(fi_enable(own.sep));
	for (int i = 0; i < CONTEXTS; i++) {
		close_context(own.tx[i] = open_node(&spec));
		close_context(own.rx[i] = open_node(&spec));
		open_context(&own, own.tx[i], i, FI_TRANSMIT);
		open_context(&own, own.rx[i], i, FI_RECV);
	}
	return own;
}

struct name name_of_scalable(struct scalable *own)
{
	return name_of(&(struct node){.ep = own->sep});
}

fi_addr_t insert_in_scalable(struct scalable *own, struct name name)
{
	fi_addr_t addr;
	RETURNS(fi_av_insert(own->av, name.bytes, 1, &addr, 0, NULL), 1);
	return addr;
}

void introduce(struct scalable *from, struct scalable *to)
{
	fi_addr_t addr = insert_in_scalable(from, name_of_scalable(to));
	for (int i = 0; i < CONTEXTS; i++)
		to->rx[i]->addr = fi_rx_addr(addr, i, CONTEXT_BITS);
}

void transfer_between_all(struct scalable *from, struct scalable *to, size_t len)
{
	for (int i = 0; i < CONTEXTS * CONTEXTS; i++)
		TRANSFER(from->tx[i / CONTEXTS], to->rx[i % CONTEXTS], len);
}
