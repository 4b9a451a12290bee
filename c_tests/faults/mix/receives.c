/* Every way to take a message, and the checks of what was taken. */
#include "player.h"

enum { TAGGED_LANES = (1 << UNTAGGED) - 1 };

static struct operation *prepare(struct pending *slot, struct operation plan)
{
	plan.life = me.number;
	/* Before it is recorded, since an insertion turns the check of its source off. */
	fi_addr_of(plan.address);
	struct operation *receive = record(plan);
	*slot = (struct pending){receive, malloc(plan.len ?: 1), .context = receive};
	CHECK(slot->buffer);
	return receive;
}

/* The lanes are an aligned run, so that a tag and a mask describe them. */
static struct fi_msg_tagged tagged_form(const struct pending *slot, const struct iovec *buffer)
{
	unsigned lanes = slot->operation->lanes;
	return (struct fi_msg_tagged){buffer, NULL, buffer != NULL, fi_addr_of(slot->operation->address),
				      __builtin_ctz(lanes), __builtin_popcount(lanes) - 1, slot->context, 0};
}

static void start_receive(struct pending *slot, enum kind kind, int address, unsigned lanes, size_t len)
{
	struct operation *receive = prepare(slot, (struct operation){
		.kind = kind, .address = address, .lanes = lanes, .len = len});
	struct iovec buffer = {slot->buffer, len};
	struct fi_msg_tagged tagged = tagged_form(slot, &buffer);
	struct fid_ep *ep = me.node->ep;
	ssize_t result;
	if (kind == MULTI_RECEIVE && lanes & TAGGED_LANES)
		result = fi_trecvmsg(ep, &tagged, FI_MULTI_RECV);
	else if (kind == MULTI_RECEIVE)
		result = fi_recvmsg(ep, &(struct fi_msg){&buffer, NULL, 1, tagged.addr, receive, 0}, FI_MULTI_RECV);
	else if (lanes & TAGGED_LANES)
		result = fi_trecv(ep, slot->buffer, len, NULL, tagged.addr, tagged.tag, tagged.ignore, receive);
	else
		result = fi_recv(ep, slot->buffer, len, NULL, tagged.addr, receive);
	note_result(slot, result);
}

static int some_source(void)
{
	int address = some_life()->address;
	return one_in(2) || is_retiring(address) ? NO_ADDRESS : address;
}

/* A truncated message still shows its number. */
static size_t some_room(void)
{
	return one_in(8) ? MULTI_RECEIVE_MINIMUM + some_size(LONGEST_MESSAGE) : LONGEST_MESSAGE;
}

/* The slot of a peek that has claimed a message serves its fetch, which needs the same context. */
static void fetch_if_claimed(struct pending *slot)
{
	if (!slot->claimed || slot->operation->kind != PEEK)
		return;
	struct pending claim = *slot;
	bool discards = one_in(4);
	struct operation *fetch = prepare(slot, (struct operation){
		.kind = FETCH, .address = NO_ADDRESS, .lanes = claim.operation->lanes,
		.len = discards ? 0 : some_room(), .flags = FI_CLAIM | (discards ? FI_DISCARD : 0)});
	free(claim.buffer);
	slot->claimed = claim.claimed;
	slot->context = claim.context;
	struct iovec buffer = {slot->buffer, fetch->len};
	struct fi_msg_tagged message = tagged_form(slot, discards ? NULL : &buffer);
	OK(fi_trecvmsg(me.node->ep, &message, fetch->flags));
}

void receive_something(void)
{
	static const unsigned choices[] = {1, 2, 4, 8, 3, 12, TAGGED_LANES, TAGGED_LANES, 1 << UNTAGGED, 1 << UNTAGGED};
	struct pending *slot = free_slot(me.receives, MAX_RECEIVES), *other = &me.receives[below(MAX_RECEIVES)];
	fetch_if_claimed(other);
	if (slot)
		start_receive(slot, one_in(16) ? MULTI_RECEIVE : RECEIVE, some_source(),
			      choices[below(COUNT_OF(choices))], some_room());
	else if (one_in(4))
		cancel(other);
}

void peek_at_something(void)
{
	static const uint64_t choices[] = {0, FI_CLAIM, FI_CLAIM, FI_DISCARD};
	struct pending *slot = free_slot(me.receives, MAX_RECEIVES);
	if (!slot)
		return;
	struct operation *peek = prepare(slot, (struct operation){
		.kind = PEEK, .address = some_source(), .lanes = 1 + below(3),
		.flags = FI_PEEK | choices[below(COUNT_OF(choices))]});
	struct fi_msg_tagged message = tagged_form(slot, NULL);
	note_result(slot, fi_trecvmsg(me.node->ep, &message, peek->flags));
}

static void keep_posted(unsigned lanes)
{
	struct pending *slot;
	for (slot = me.receives; slot < me.receives + MAX_RECEIVES; slot++)
		if (slot->operation && slot->operation->kind == RECEIVE && slot->operation->lanes == lanes &&
		    slot->operation->address == NO_ADDRESS)
			return;
	if ((slot = free_slot(me.receives, MAX_RECEIVES)))
		start_receive(slot, RECEIVE, NO_ADDRESS, lanes, LONGEST_MESSAGE);
}

void receive_everything(void)
{
	for (struct pending *slot = me.receives; slot < me.receives + MAX_RECEIVES; slot++)
		fetch_if_claimed(slot);
	keep_posted(TAGGED_LANES);
	keep_posted(1 << UNTAGGED);
}

/* Finds the message that an entry describes, and checks that the receive could take it. */
static struct operation *identify(const struct operation *receive, const struct completion *done,
				  const char *bytes)
{
	uint64_t number = done->data;
	if (!(done->flags & FI_REMOTE_CQ_DATA)) {
		REQUIRE(bytes && done->len >= sizeof number, receive, "the remote data is missing");
		memcpy(&number, bytes, sizeof number);
	}
	REQUIRE(number < ledger->operation_count && is_message(&ledger->operations[number]), receive,
		"it took %zu bytes that start with %#lx, which nobody sent", done->len, number);
	struct operation *message = &ledger->operations[number];
	unsigned lane = done->flags & FI_TAGGED ? done->tag : UNTAGGED;
	REQUIRE(message->address == me.life->address, message, "it came to life %d", me.number);
	REQUIRE(lane < LANES && message->lanes == 1u << lane && message->lanes & receive->lanes, message,
		"it matched #%lu with the tag %#lx", number_of(receive), done->tag);
	REQUIRE(receive->address == NO_ADDRESS || receive->address == ledger->lives[message->life].address,
		message, "it matched a receive that is directed at address %d", receive->address);
	REQUIRE(done->len + done->olen == message->len && !((done->flags ^ message->flags) & FI_REMOTE_CQ_DATA),
		message, "it came with %zu + %zu bytes and the flags %#lx", done->len, done->olen, done->flags);
	if (!done->err)
		check_source(receive, message, done->source);
	return message;
}

static void match(struct operation *message, struct operation *receive, size_t offset)
{
	REQUIRE(!message->taker, message, "it also matched #%lu", number_of(receive));
	message->offset = offset;
	message->taker = receive;
	me.messages_taken++;
}

static void take_bytes(struct pending *slot, const struct completion *done)
{
	struct operation *receive = slot->operation;
	size_t offset = receive->kind == MULTI_RECEIVE && !done->err ? (char *)done->buf - slot->buffer : 0;
	REQUIRE(offset <= receive->len && done->len <= receive->len - offset &&
		(done->err ? done->olen && done->len == receive->len : !done->olen), receive,
		"it took %zu + %zu bytes at offset %zu, with error %d", done->len, done->olen, offset, done->err);
	const char *bytes = slot->buffer + offset;
	struct operation *message = identify(receive, done, bytes);
	uint64_t number = number_of(message);
	size_t heading = message->len < sizeof number ? 0 : sizeof number;
	REQUIRE(!memcmp(bytes, &number, heading), message, "it has another's bytes");
	check_bytes(message, bytes, done->len, number, heading);
	if (slot->claimed)
		REQUIRE(message == slot->claimed, message, "it came in place of #%lu", number_of(slot->claimed));
	else
		match(message, receive, offset);
	message->has_arrived = true;
}

static void take_peeked(struct pending *slot, const struct completion *done)
{
	struct operation *peek = slot->operation, *message = identify(peek, done, NULL);
	if (peek->flags != FI_PEEK)
		match(message, peek, 0);
	if (peek->flags & FI_CLAIM)
		slot->claimed = message;
	if (peek->flags & FI_DISCARD)
		message->has_arrived = true;
}

void end_receive(struct pending *slot, const struct completion *done)
{
	struct operation *receive = slot->operation;
	bool is_bare_release = receive->kind == MULTI_RECEIVE && done->flags == FI_MULTI_RECV;
	if (done->err && done->err != FI_ETRUNC) {
		if (done->err != FI_ENOMSG || receive->kind != PEEK)
			check_failure(receive, address_named_in(done->text), done);
	} else if (receive->kind == PEEK) {
		take_peeked(slot, done);
	} else if (receive->flags & FI_DISCARD) {
		slot->claimed->has_arrived = true;
	} else if (!is_bare_release) {
		take_bytes(slot, done);
	}
	if (receive->kind == MULTI_RECEIVE && !(done->flags & FI_MULTI_RECV))
		return;
	receive->err = done->err;
	receive->ended = moment();
	receive->state = done->err ? FAILED : SUCCEEDED;
	if (receive->kind != PEEK || !slot->claimed)
		release(slot);
}
