/* Reads and writes that the initiator's card does alone. They run in scripts/rdma-guest. */
#include "support.h"

#include <malloc.h>
#include <sys/mman.h>

#define VERBS .providers = "verbs"
#define CAPS (FI_TAGGED | FI_RMA)

enum { LARGE = 256 * KIB };

static void introduce(struct node *a, struct node *b, struct region region)
{
	write_then_read(a, b->addr, region, 8, 0);
}

TEST(a_stopped_target_is_read_and_written_at_every_size, VERBS)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct remote target = start_remote(node, (struct node_spec){.caps = CAPS}, NULL);
	write_then_read(node, target.addr, target.region, 8, 0);
	stop_peer(target.peer);
	POST(fi_tinject(node->ep, "", 0, target.addr, 1));
	FOR_SOME_SIZES(len)
		write_then_read(node, target.addr, target.region, len + 1, len);
	write_then_read(node, target.addr, target.region, 64 * KIB, 1);
	uint64_t *read = buffer_of(8);
	for (uint64_t i = 0; i < 300; i++)
		POST(fi_inject_write(node->ep, &i, 8, target.addr, target.region.address, target.region.key));
	POST(rma_read(node, target.addr, read, 8, target.region.address, target.region.key, 0));
	AWAIT(node, read);
	CHECK_EQ(*read, 299);
	resume_peer(target.peer);
	dismiss_remote(target);
}

extern char edata;

TEST(the_first_zeroed_variables_are_reached_too, VERBS)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct region region = register_region(b, &edata, 8 * KIB, FI_REMOTE_READ);
	char *read = buffer_of(8 * KIB);
	for (int round = 0; round < 2; round++) {
		b->paused = round;
		POST(rma_read(a, b->addr, read, 8 * KIB, region.address, region.key, 0));
		AWAIT(a, read);
	}
	OK(fi_close(&region.mr->fid));
}

/* The target makes no call after the close, so only its card can stop the access. */
TEST(a_stale_key_fails_only_its_own_operation, VERBS)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct region open = new_region(b, LARGE, REMOTE_ACCESS);
	for (int round = 0; round < 4; round++) {
		size_t len = round / 2 ? LARGE : 8;
		bool is_read = round % 2;
		note("round %d", round);
		struct region stale = register_region(b, pattern_of(len, 0), len, REMOTE_ACCESS);
		char *first = pattern_of(len, 1), *refused = buffer_of(len), *seen = buffer_of(len), injected[8];
		introduce(a, b, stale);
		introduce(a, b, open);
		b->paused = true;
		OK(fi_close(&stale.mr->fid));
		POST(rma_write(a, b->addr, first, len, open.address, open.key, 0));
		POST((is_read ? rma_read : rma_write)(a, b->addr, refused, len, stale.address, stale.key, 0));
		fill_pattern(injected, 8, 2);
		if (!is_read)
			POST(fi_inject_write(a->ep, injected, 8, b->addr, open.address, open.key));
		memset(injected, 0, 8);
		POST(rma_read(a, b->addr, seen, len, open.address, open.key, 0));
		POST(tagged_send(a, b->addr, pattern_of(8, 3), 8, 3, 0));
		AWAIT(a, first);
		b->paused = false;
		RECEIVE(b, 8, 3);
		CHECK_CONTAINS(AWAIT_ERROR(a, refused, FI_ENOKEY).text, "no memory region");
		AWAIT(a, seen);
		AWAIT(a, ANY_CONTEXT);
		CHECK_PATTERN(stale.bytes, len, 0);
		CHECK_FILLED(refused, len, 0);
		CHECK_PATTERN(seen, 8, is_read ? 1 : 2);
		CHECK(!memcmp(seen + 8, first + 8, len - 8));
		b->paused = true;
		write_then_read(a, b->addr, open, LARGE, 4);
		b->paused = false;
	}
}

enum { LONG = 24 * MIB };

/* It makes no call until the access has begun, which it sees in memory that the two processes share. */
static void close_in_the_middle(struct peer parent, void *shared)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	char *own = buffer_of(LONG);
	meet(parent, node);
	for (int is_read = 0; is_read < 2; is_read++) {
		struct region region = register_region(node, memset(own, is_read, LONG), LONG, REMOTE_ACCESS);
		TELL(parent, region);
		barrier(parent);
		for (volatile char *arrived = is_read ? shared : own; !*arrived;)
			;
		OK(fi_close(&region.mr->fid));
		own[LONG - 1] = 2;
		RECEIVE(node, 8, 1);
		CHECK_EQ(own[LONG - 1], 2);
	}
}

TEST(closing_a_region_cuts_an_access_short_and_spares_the_connection, VERBS)
{
	char *near = mmap(NULL, LONG, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct peer peer = start_peer(close_in_the_middle, near);
	struct node *node = OPEN_NODE(.caps = CAPS);
	fi_addr_t to = meet(peer, node);
	for (int is_read = 0; is_read < 2; is_read++) {
		struct region region;
		HEAR(peer, region);
		POST(rma_read(node, to, near, 1, region.address, region.key, 0));
		AWAIT(node, near);
		memset(near, !is_read, LONG);
		barrier(peer);
		POST((is_read ? rma_read : rma_write)(node, to, near, LONG, region.address, region.key, 0));
		/* The card may win the race. */
		int err = AWAIT_END(node, near).err;
		CHECK(err == FI_ENOKEY || (!err && near[LONG - 1] == 1));
		CHECK(near[LONG - 1] != 2);
		SEND(node, to, 8, 1);
	}
	join_peer(peer);
}

TEST(a_counter_that_is_bound_later_counts, VERBS)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct node *told = OPEN_NODE(.caps = CAPS | FI_RMA_EVENT, .domain_of = b);
	struct region region = register_region(b, buffer_of(8), 8, REMOTE_ACCESS);
	struct fid_cntr *counter;
	told->addr = insert_name(a, name_of(told));
	introduce(a, b, region);
	OK(fi_cntr_open(b->domain, &(struct fi_cntr_attr){0}, &counter, NULL));
	OK(fi_mr_bind(region.mr, &counter->fid, FI_REMOTE_WRITE));
	for (int i = 0; i < 3; i++)
		introduce(a, told, region);
	introduce(a, b, region);
	CHECK_EQ(fi_cntr_read(counter), 3);
	OK(fi_close(&region.mr->fid));
	OK(fi_close(&counter->fid));
	close_node(told);
}

TEST(no_access_reaches_pages_that_have_been_replaced, VERBS)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct region bystander = new_region(b, 8, REMOTE_ACCESS);
	for (int round = 0; round < 4; round++) {
		note("round %d", round);
		int flags = MAP_PRIVATE | MAP_ANONYMOUS;
		char *pages = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, flags, -1, 0), *read = buffer_of(8);
		struct region region = register_region(b, pages, LARGE, REMOTE_ACCESS);
		introduce(a, b, region);
		introduce(a, b, bystander);
		if (round % 2)
			SYSTEM(madvise(pages, LARGE, MADV_DONTNEED));
		else
			CHECK(mmap(pages, LARGE, PROT_READ | PROT_WRITE, flags | MAP_FIXED, -1, 0) == pages);
		/* Then the queue pair is made again before the region is used. */
		if (round / 2)
			introduce(a, b, bystander);
		fill_pattern(pages, 8, 1);
		POST(rma_read(a, b->addr, read, 8, region.address, region.key, 0));
		AWAIT(a, read);
		CHECK_PATTERN(read, 8, 1);
		write_then_read(a, b->addr, region, LARGE, 2);
		CHECK_PATTERN(pages, LARGE, 2);
		OK(fi_close(&region.mr->fid));
	}
	b->paused = true;
	introduce(a, b, bystander);
}

/* The allocator holds its lock while the kernel waits for the library to hear of the change. */
TEST(the_heap_may_be_trimmed_under_an_open_region, VERBS)
{
	enum { LEN = 100 * KIB };
	OPEN_PAIR(a, b, .caps = CAPS);
	struct region region = register_region(b, malloc(LEN), LEN, REMOTE_ACCESS);
	struct region bystander = new_region(b, 8, REMOTE_ACCESS);
	introduce(a, b, region);
	introduce(a, b, bystander);
	free(region.bytes);
	CHECK(malloc_trim(0));
	introduce(a, b, bystander);
	OK(fi_close(&region.mr->fid));
}

TEST(frames_and_the_card_keep_one_order, VERBS)
{
	OPEN_PAIR(a, b, .caps = CAPS | FI_ATOMIC);
	struct region region = new_region(b, LARGE, REMOTE_ACCESS);
	uint64_t *words = buffer_of(LARGE), *seen = buffer_of(LARGE), one = 1;
	introduce(a, b, region);
	for (size_t len = 8; len <= LARGE; len *= 32) {
		words[0] = len;
		b->paused = true;
		POST(fi_write(a->ep, words, len, NULL, b->addr, region.address, region.key, a));
		POST(fi_atomic(a->ep, &one, 1, NULL, b->addr, region.address, region.key, FI_UINT64, FI_SUM, a));
		POST(fi_read(a->ep, seen, len, NULL, b->addr, region.address, region.key, a));
		POST(fi_write(a->ep, &one, 8, NULL, b->addr, region.address, region.key, a));
		AWAIT(a, a);
		CHECK_QUIET(a);
		b->paused = false;
		for (int i = 0; i < 3; i++)
			AWAIT(a, a);
		CHECK_EQ(seen[0], len + 1);
		CHECK_EQ(*(uint64_t *)region.bytes, 1);
	}
}

static void write_and_close(struct peer parent, void *region_)
{
	struct region *region = region_;
	struct node *node = OPEN_NODE(.caps = CAPS);
	fi_addr_t to = meet(parent, node);
	write_then_read(node, to, *region, 8, 0);
	for (uint64_t i = 0; i < 100; i++)
		POST(fi_inject_write(node->ep, &i, 8, to, region->address + 8 * i, region->key));
}

TEST(injected_writes_outlive_their_endpoint, VERBS)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct region region = new_region(node, 800, REMOTE_ACCESS);
	struct peer peer = start_peer(write_and_close, &region);
	meet(peer, node);
	join_peer(peer);
	for (uint64_t i = 0; i < 100; i++)
		CHECK_EQ(((uint64_t *)region.bytes)[i], i);
}

static void write_and_exit(struct peer parent, void *region_)
{
	struct region *region = region_;
	struct node *node = OPEN_NODE(.caps = CAPS);
	fi_addr_t to = meet(parent, node);
	write_then_read(node, to, *region, 8, 0);
	barrier(parent);
	barrier(parent);
	POST(fi_inject_write(node->ep, "injected", 8, to, region->address, region->key));
	exit(EXIT_SUCCESS);
}

TEST(an_exit_says_that_an_injected_write_met_a_stale_key, VERBS)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct region region = register_region(node, buffer_of(8), 8, REMOTE_ACCESS);
	capture_stderr();
	struct peer peer = start_peer(write_and_exit, &region);
	meet(peer, node);
	barrier(peer);
	node->paused = true;
	OK(fi_close(&region.mr->fid));
	barrier(peer);
	join_peer(peer);
	CHECK_CONTAINS(captured_stderr(), "exited before writes that a peer's card refused");
}

TEST(a_dead_target_fails_what_the_card_was_given, VERBS)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct remote target = start_remote(node, (struct node_spec){.caps = CAPS}, NULL);
	char *written = buffer_of(LARGE);
	write_then_read(node, target.addr, target.region, 8, 0);
	node->paused = true;
	kill_peer(target.peer);
	POST(rma_write(node, target.addr, written, LARGE, target.region.address, target.region.key, 0));
	node->paused = false;
	CHECK(means_peer_is_gone(AWAIT_FAILURE(node, written, target.name).err));
}
