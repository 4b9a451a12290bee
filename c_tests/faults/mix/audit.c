#include "audit.h"

#include <math.h>

#define ACKNOWLEDGED (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)
#define FOR_EACH_OPERATION(name) \
	for (const struct operation *name = ledger->operations, *end_ = name + ledger->operation_count; \
	     name < end_; name++)

static bool share_a_route(const struct operation *one, const struct operation *other)
{
	return one->state != BLANK && is_transmit(one) && one->life == other->life && one->address == other->address;
}

static const struct operation *next_to_arrive(const struct operation *message)
{
	const struct operation *end = ledger->operations + ledger->operation_count;
	for (const struct operation *later = message + 1; later < end; later++)
		if (share_a_route(later, message) && is_message(later) && later->taker)
			return later;
	return NULL;
}

static bool may_have_died_with_its_receiver(const struct operation *sent, bool is_acknowledged)
{
	bool is_anyone_left = false;
	for (const struct life *life = ledger->lives; life < ledger->lives + ledger->life_count; life++) {
		if (life->address != sent->address)
			continue;
		is_anyone_left |= life->fate == ALIVE;
		if (life->fate != ALIVE && sent->posted < life->ended && life->began < sent->ended)
			return true;
	}
	/* Or it went nowhere, and nothing that followed it can show a gap. */
	return !is_acknowledged && !is_anyone_left && !next_to_arrive(sent);
}

/* Whether an operation that the sender began before `limit` failed after this message was sent. */
static bool was_told(const struct operation *message, double limit)
{
	const struct life *sender = &ledger->lives[message->life];
	/* The error may have been in a queue that it never read again. */
	if (sender->fate != ALIVE && isfinite(limit) && sender->caught_up < limit)
		return true;
	FOR_EACH_OPERATION(other)
		if (share_a_route(other, message) && other->posted < limit && other->err &&
		    other->ended > message->posted)
			return true;
	return false;
}

static bool is_first_to_reach(const struct operation *message)
{
	FOR_EACH_OPERATION(earlier)
		if (earlier < message && share_a_route(earlier, message) && earlier->taker &&
		    earlier->taker->life == message->taker->life)
			return false;
	return true;
}

/* A process that takes over an address and calls is owed its answers, so the log is told instead. */
static bool was_called_by_successor(const struct operation *lost, const struct operation *next)
{
	const struct life *successor = &ledger->lives[next->taker->life];
	if (successor->address == next->taker->life || !is_first_to_reach(next))
		return false;
	FOR_EACH_OPERATION(call)
		if (call->state != BLANK && is_transmit(call) && call->life == next->taker->life &&
		    call->address == ledger->lives[lost->life].address && call->posted < next->ended)
			return true;
	return false;
}

static bool is_missing(const struct operation *sent)
{
	bool has_remote_data = sent->kind == WRITE && sent->flags & FI_REMOTE_CQ_DATA;
	if (sent->state != SUCCEEDED || !(is_message(sent) || has_remote_data) || sent->has_arrived)
		return false;
	bool is_acknowledged = has_remote_data || sent->flags & ACKNOWLEDGED;
	if (may_have_died_with_its_receiver(sent, is_acknowledged))
		return false;
	if (is_acknowledged)
		return true;
	const struct life *sender = &ledger->lives[sent->life];
	const struct operation *next = next_to_arrive(sent);
	/* A sender that has gone cannot be told. One that left in good order waited, if it could. */
	if (!next && sender->fate != ALIVE)
		return sender->fate != KILLED && !may_be_broken(sender, sent->address, sender->ended);
	return !next || !may_be_broken(sender, sent->address, next->posted) ||
	       !(was_told(sent, next->posted) || was_called_by_successor(sent, next));
}

const struct operation *find_missing_message(void)
{
	FOR_EACH_OPERATION(sent)
		if (is_missing(sent))
			return sent;
	return NULL;
}

static void print_route_around(const struct operation *sent)
{
	enum { SHOWN = 12 };
	const struct operation *first = sent, *end = ledger->operations + ledger->operation_count;
	for (int earlier = 0; first > ledger->operations && earlier < SHOWN / 3;)
		earlier += share_a_route(--first, sent);
	for (int shown = 0; first < end && shown < SHOWN; first++)
		if (share_a_route(first, sent) && ++shown)
			print_operation(first);
	if (next_to_arrive(sent))
		print_operation(next_to_arrive(sent));
}

/* Receives are numbered as they are posted, and a multi-receive buffer fills from its start. */
static bool was_matched_before(const struct operation *one, const struct operation *other)
{
	return one->taker < other->taker || (one->taker == other->taker && one->offset <= other->offset);
}

/* Such a message may arrive all the same, and at any time. An inject's failure does not say whose it is. */
static bool was_reported_failed(const struct operation *message, const struct operation *later)
{
	if (message->kind != INJECT || !may_be_broken(&ledger->lives[message->life], message->address, later->posted))
		return message->state == FAILED;
	FOR_EACH_OPERATION(other)
		if (other->kind == INJECT_FAILURE && share_a_route(other, message) && other->ended > message->posted)
			return true;
	return false;
}

/* If a receive could have taken an earlier message of the same sender, another had taken it. */
static void check_order(void)
{
	static const struct operation *latest[MAX_LIVES][MAX_LIVES][LANES];
	memset(latest, 0, sizeof latest);
	FOR_EACH_OPERATION(message) {
		const struct operation *taker = message->taker;
		if (!taker)
			continue;
		const struct operation **earlier = latest[message->life][taker->life];
		for (int lane = 0; lane < LANES; lane++)
			if (taker->lanes & 1 << lane && earlier[lane] && !was_matched_before(earlier[lane], message) &&
			    !was_reported_failed(earlier[lane], message)) {
				print_route_around(earlier[lane]);
				REQUIRE(false, message, "it overtook #%lu", number_of(earlier[lane]));
			}
		earlier[__builtin_ctz(message->lanes)] = message;
	}
}

static void check_arrival(const struct operation *message)
{
	const struct life *sender = &ledger->lives[message->life];
	REQUIRE(message->state != REFUSED, message, "it arrived although the call refused it");
	REQUIRE(message->state != FAILED || may_be_broken(sender, message->address, message->ended), message,
		"it arrived although it was cancelled");
	REQUIRE(message->state != SUCCEEDED || !(message->flags & FI_MATCH_COMPLETE) ||
		message->taker->posted < message->ended, message, "it completed before it could match");
}

size_t audit(void)
{
	size_t arrived = 0;
	const struct operation *missing = find_missing_message();
	if (missing)
		print_route_around(missing);
	REQUIRE(!missing, missing, "it completed and never arrived, and its sender was not told in time");
	check_order();
	FOR_EACH_OPERATION(message)
		if (message->taker && message->has_arrived) {
			check_arrival(message);
			arrived++;
		}
	return arrived;
}
