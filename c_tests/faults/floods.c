/* Memory stays bounded under a flood, without deadlock. */
#include "support.h"

/* The sends that may wait for their receives, however low FI_UNEXPECTED_LIMIT is. */
enum { FEWEST_WAITING = 65536 };

TEST(the_last_of_many_messages_can_be_taken_first)
{
	OPEN_PAIR(a, b);
	for (size_t len = 1024; len <= 256 * KIB; len *= 4) {
		size_t count = 24 * MIB / len;
		char *sent = pattern_of(len + count, 1), *received = buffer_of(len);
		note("%zu bytes", len);
		for (size_t tag = 0; tag < count; tag++)
			POST(fi_tsend(a->ep, sent + tag, len, NULL, b->addr, tag, a));
		for (size_t tag = count; tag--;) {
			POST(tagged_receive(b, FI_ADDR_UNSPEC, received, len, tag, 0));
			AWAIT(b, received);
			CHECK(!memcmp(received, sent + tag, len));
		}
		while (count--)
			AWAIT(a, a);
	}
}

/* Posts until the library has refused for a while, and gives how many it took. */
static size_t flood(struct node *from, fi_addr_t to, char *sent, size_t len, bool inject)
{
	size_t count = 0;
	for (double last = now(); now() - last < scaled(0.3);) {
		ssize_t result = inject ? fi_tinject(from->ep, sent, len, to, count) :
					  fi_tsend(from->ep, sent, len, NULL, to, count, from);
		if (result) {
			RETURNS(result, -FI_EAGAIN);
			drive();
			continue;
		}
		CHECK(++count <= 2 * MIB);
		last = now();
	}
	return count;
}

static void receive_flood(struct node *node, size_t count, size_t len)
{
	enum { WINDOW = 64 };
	char *slots = buffer_of(WINDOW * len);
	for (size_t i = 0; i < count + WINDOW; i++) {
		char *slot = slots + i % WINDOW * len;
		if (i >= WINDOW) {
			CHECK_EQ(AWAIT(node, slot).tag, i - WINDOW);
			CHECK_PATTERN(slot, len, 1);
		}
		if (i < count)
			POST(fi_trecv(node->ep, slot, len, NULL, FI_ADDR_UNSPEC, 0, ~0ull, slot));
	}
}

TEST(a_receiver_that_posts_nothing_slows_the_sender, .seconds = 60)
{
	enum { LEN = 8192 };
	setenv("FI_UNEXPECTED_LIMIT", "128M", 1);
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	struct region region = new_region(b, 8, REMOTE_ACCESS), own = new_region(a, 8, REMOTE_ACCESS);
	size_t before = resident_bytes();
	size_t count = flood(a, b->addr, pattern_of(LEN, 1), LEN, false);
	note("%zu messages", count);
	CHECK(count >= FEWEST_WAITING && count <= 2 * FEWEST_WAITING);
	CHECK(resident_bytes() - before < 100 * MIB);

	/* Nothing else queues behind the unmatched messages. */
	POST(rma_read(a, b->addr, region.bytes, 0, region.address, region.key, 0));
	AWAIT(a, region.bytes);
	POST(rma_read(b, a->addr, region.bytes, 8, own.address, own.key, 0));
	AWAIT(b, region.bytes);
	TRANSFER(b, a, MIB);

	receive_flood(b, count, LEN);
	while (count--)
		AWAIT(a, a);
	TRANSFER(a, b, LEN);
}

TEST(injects_are_refused_rather_than_kept_without_bound, .seconds = 60)
{
	setenv("FI_UNEXPECTED_LIMIT", "16M", 1);
	OPEN_PAIR(a, b);
	size_t len = a->info->tx_attr->inject_size, before = resident_bytes();
	TRANSFER(a, b, 8);
	for (int reading = 0; reading < 2; reading++) {
		b->paused = !reading;
		size_t count = flood(a, b->addr, pattern_of(len, 1), len, true);
		note("%zu messages", count);
		CHECK(count > 0 && resident_bytes() - before < 100 * MIB);
		b->paused = false;
		receive_flood(b, count, len);
	}
}

TEST(two_peers_that_flood_each_other_both_finish)
{
	enum { COUNT = 20000, LEN = 2048 };
	OPEN_PAIR(a, b);
	char *sent = pattern_of(LEN, 1), *received = buffer_of(LEN);
	for (size_t tag = 0; tag < COUNT; tag++) {
		POST(fi_tsend(a->ep, sent, LEN, NULL, b->addr, tag, NULL));
		POST(fi_tsend(b->ep, sent, LEN, NULL, a->addr, tag, NULL));
	}
	for (size_t tag = 0; tag < COUNT; tag++) {
		POST(fi_trecv(a->ep, received, LEN, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
		POST(fi_trecv(b->ep, received, LEN, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
	}
	for (int i = 0; i < 2 * COUNT; i++) {
		AWAIT(a, NULL);
		AWAIT(b, NULL);
	}
	CHECK_PATTERN(received, LEN, 1);
}

TEST(posted_receives_stop_at_the_stated_size, .once = true)
{
	struct node *node = OPEN_NODE();
	size_t size = node->info->rx_attr->size, count = 0;
	ssize_t result;
	while (!(result = fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, count, 0, node)))
		CHECK(++count <= 2 * MIB);
	RETURNS(result, -FI_EAGAIN);
	CHECK(count >= size);
	OK(fi_cancel(&node->ep->fid, node));
	AWAIT_ERROR(node, node, FI_ECANCELED);
	OK(fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, node));
}
