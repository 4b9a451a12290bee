#include "traffic.h"

enum { WINDOW = 6, COUNTER_SIZE = 8, SECONDS = 60 };

uint64_t traffic_completions;

struct traffic start_traffic(struct node *node, fi_addr_t to, size_t largest)
{
	return (struct traffic){node, to, new_region(node, COUNTER_SIZE + largest, REMOTE_ACCESS),
				.largest = largest, .sent = buffer_of((WINDOW + 1) * largest),
				.received = buffer_of((WINDOW + 1) * largest), .sizes = 1};
}

void start_both(struct traffic *sides, struct node *a, fi_addr_t to, struct node *b, size_t largest)
{
	check_transfer(HERE, a, to, b, 8);
	sides[0] = start_traffic(a, to, largest);
	sides[1] = start_traffic(b, a->addr, largest);
	sides[0].theirs = sides[1].own;
	sides[1].theirs = sides[0].own;
}

struct traffic meet_for_traffic(struct peer peer, struct node *node, size_t largest)
{
	struct traffic own = start_traffic(node, meet(peer, node), largest);
	if (peer.is_parent)
		RECEIVE(node, 8, 0);
	SEND(node, own.to, 8, 0);
	if (!peer.is_parent)
		RECEIVE(node, 8, 0);
	TELL(peer, own.own);
	HEAR(peer, own.theirs);
	return own;
}

static void disturb(struct traffic *side)
{
	if (side->disturb)
		side->disturb();
}

#define EVENTUALLY(side, condition) WAIT_WITHIN(SECONDS, (disturb(side), condition))
#define POST_EVENTUALLY(side, call) \
	do { \
		ssize_t posted; \
		EVENTUALLY(side, (posted = (call)) != -FI_EAGAIN); \
		OK(posted); \
	} while (0)

static struct completion success_of(struct traffic *side, void *context)
{
	struct completion entry;
	EVENTUALLY(side, take_completion(side->node, context, &entry));
	if (entry.err)
		FAIL("round %lu: %s", side->round, entry.text);
	traffic_completions++;
	return entry;
}

/* Any tag matches, so a message that is lost, repeated or overtaken shows as a wrong one. */
static void post_messages(struct traffic *side, const size_t *lens)
{
	for (size_t i = 0; i < WINDOW; i++) {
		char *sent = side->sent + i * side->largest, *received = side->received + i * side->largest;
		uint64_t tag = side->round * WINDOW + i + 1;
		fill_pattern(sent, lens[i], tag);
		POST_EVENTUALLY(side, tagged_send(side->node, side->to, sent, lens[i], tag, 0));
		POST_EVENTUALLY(side, fi_trecv(side->node->ep, received, side->largest, NULL, FI_ADDR_UNSPEC,
					       0, ~0ull, received));
	}
}

static void check_messages(struct traffic *side, const size_t *lens)
{
	for (size_t i = 0; i < WINDOW; i++) {
		char *received = side->received + i * side->largest;
		struct completion entry = success_of(side, received);
		CHECK_EQ(entry.tag, side->round * WINDOW + i + 1);
		CHECK_EQ(entry.len, lens[i]);
		CHECK_PATTERN(received, lens[i], entry.tag);
		success_of(side, side->sent + i * side->largest);
	}
}

static void write_add_and_read(struct traffic *side, size_t len)
{
	char *written = side->sent + WINDOW * side->largest, *read = side->received + WINDOW * side->largest;
	uint64_t one = 1, before, at = side->theirs.address, key = side->theirs.key;
	fill_pattern(written, len, side->round);
	POST_EVENTUALLY(side, rma_write(side->node, side->to, written, len, at + COUNTER_SIZE, key, 0));
	POST_EVENTUALLY(side, fi_fetch_atomic(side->node->ep, &one, 1, NULL, &before, NULL, side->to, at,
					      key, FI_UINT64, FI_SUM, &before));
	success_of(side, written);
	POST_EVENTUALLY(side, rma_read(side->node, side->to, read, len, at + COUNTER_SIZE, key, 0));
	success_of(side, &before);
	success_of(side, read);
	CHECK_EQ(before, side->round);
	CHECK_PATTERN(read, len, side->round);
}

void run_round(struct traffic *sides, size_t count)
{
	size_t lens[WINDOW + 1];
	for (size_t i = 0; i <= WINDOW; i++) {
		size_t shift = random_below(&sides->sizes, 2) ? random_below(&sides->sizes, 16) : 0;
		lens[i] = 1 + (random_below(&sides->sizes, sides->largest) >> shift);
	}
	for (size_t i = 0; i < count; i++)
		post_messages(&sides[i], lens);
	for (size_t i = 0; i < count; i++)
		write_add_and_read(&sides[i], lens[WINDOW]);
	for (size_t i = 0; i < count; i++) {
		check_messages(&sides[i], lens);
		sides[i].round++;
	}
}
