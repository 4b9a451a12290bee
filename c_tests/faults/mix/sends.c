/* A message starts with its number, if it has room, and goes on with that number's pattern. */
#include "player.h"

static ssize_t inject(const struct operation *send, char *bytes, fi_addr_t to, uint64_t tag)
{
	struct fid_ep *ep = me.node->ep;
	if (send->flags & FI_REMOTE_CQ_DATA)
		return tag == UNTAGGED ? fi_injectdata(ep, bytes, send->len, number_of(send), to) :
					 fi_tinjectdata(ep, bytes, send->len, number_of(send), to, tag);
	return tag == UNTAGGED ? fi_inject(ep, bytes, send->len, to) : fi_tinject(ep, bytes, send->len, to, tag);
}

static ssize_t send_by_any_call(struct operation *send, char *bytes, fi_addr_t to, uint64_t tag)
{
	struct fid_ep *ep = me.node->ep;
	size_t len = send->len, cut = below(len + 1), count = one_in(4) ? 2 : 1;
	struct iovec parts[] = {{bytes, count == 2 ? cut : len}, {bytes + cut, len - cut}};
	uint64_t data = number_of(send);
	if (!send->flags)
		return tag == UNTAGGED ? fi_send(ep, bytes, len, NULL, to, send) :
					 fi_tsend(ep, bytes, len, NULL, to, tag, send);
	if (send->flags == FI_REMOTE_CQ_DATA)
		return tag == UNTAGGED ? fi_senddata(ep, bytes, len, NULL, data, to, send) :
					 fi_tsenddata(ep, bytes, len, NULL, data, to, tag, send);
	if (tag == UNTAGGED)
		return fi_sendmsg(ep, &(struct fi_msg){parts, NULL, count, to, send, data}, send->flags);
	return fi_tsendmsg(ep, &(struct fi_msg_tagged){parts, NULL, count, to, tag, 0, send, data}, send->flags);
}

static struct operation *start_send(enum kind kind, int address, unsigned lane, size_t len, uint64_t flags)
{
	struct pending *slot = free_slot(me.transmits, MAX_TRANSMITS);
	if (!slot || is_retiring(address))
		return NULL;
	fi_addr_t to = fi_addr_of(address);
	/* Peeks look at the first two lanes, and see no bytes. */
	if (lane < 2 || len < sizeof(uint64_t))
		flags |= FI_REMOTE_CQ_DATA;
	struct operation *send = record((struct operation){
		.kind = kind, .life = me.number, .address = address, .lanes = 1 << lane, .len = len, .flags = flags});
	uint64_t number = number_of(send);
	*slot = (struct pending){send, malloc(len ?: 1), .context = send};
	CHECK(slot->buffer);
	fill_pattern(slot->buffer, len, number);
	if (len >= sizeof number)
		memcpy(slot->buffer, &number, sizeof number);
	if (!note_result(slot, kind == INJECT ? inject(send, slot->buffer, to, lane) :
						send_by_any_call(send, slot->buffer, to, lane)))
		return send;
	if (flags & FI_INJECT)
		explicit_bzero(slot->buffer, len);
	if (kind == INJECT) {
		send->ended = moment();
		send->state = SUCCEEDED;
		release(slot);
	}
	return send;
}

void send_something(void)
{
	static const uint64_t levels[] = {0, 0, 0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE,
					  FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE};
	size_t inject_size = me.node->info->tx_attr->inject_size;
	int address = some_life()->address;
	/* Bursts take paths of their own. */
	for (int left = one_in(16) ? below(20) : 1; left > 0; left--) {
		unsigned lane = one_in(4) ? UNTAGGED : below(UNTAGGED);
		uint64_t level = levels[below(COUNT_OF(levels))];
		if (one_in(4))
			start_send(INJECT, address, lane, some_size(inject_size), 0);
		else if (one_in(10))
			start_send(SEND, address, lane, some_size(inject_size), level | FI_INJECT);
		else
			start_send(SEND, address, lane, some_size(LONGEST_MESSAGE), level);
	}
}

struct operation *send_farewell(int address)
{
	return start_send(SEND, address, 0, 0, FI_DELIVERY_COMPLETE);
}
