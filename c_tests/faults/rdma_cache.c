/* Buffers outside any region, which stay registered for a while. */
#include "rdma_double.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/shm.h>

enum { PAGE = 4 * KIB, READ_WRITE = PROT_READ | PROT_WRITE };

TEST(a_thousand_transfers_of_a_buffer_register_it_once, ALONE)
{
	char *own = count_in(MAP_PRIVATE, LARGE) + 1, *far = buffer_of(LEAST);
	OPEN_PAIR(a, b);
	for (int i = 0; i < 500; i++) {
		send_between(b, far, a, own);
		send_between(a, own, b, far);
	}
	CHECK_EQ(the_double()->registrations, 1);
	close_node(a);
	CHECK_EQ(the_double()->live_registrations, 0);
}

/* A send and a receive, which a stale registration would each get wrong. */
static void check_both_ways(struct node *a, char *own, struct node *b, uint64_t seed)
{
	static char far[LEAST];
	fill_pattern(own, LEAST, seed);
	send_between(a, own, b, far);
	CHECK(!memcmp(own, far, LEAST));
	fill_pattern(far, LEAST, ~seed);
	send_between(b, far, a, own);
	CHECK(!memcmp(own, far, LEAST));
}

static char *map_at(char *address, size_t len, int flags)
{
	char *pages = mmap(address, len, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

enum change { UNMAP, UNMAP_ONE_PAGE, MAP_OVER, MOVE_IN, MOVE_OUT, SHRINK, DISCARD, ATTACH, CHANGES };

static void change_pages(char *pages, enum change change)
{
	int moving = MREMAP_MAYMOVE | MREMAP_FIXED, segment;
	switch (change) {
	case UNMAP:
		SYSTEM(munmap(pages, LARGE));
		map_at(pages, LARGE, MAP_FIXED_NOREPLACE);
		break;
	case UNMAP_ONE_PAGE:
		SYSTEM(munmap(pages + LEAST - 1, PAGE));
		map_at(pages + LEAST - 1, PAGE, MAP_FIXED_NOREPLACE);
		break;
	case MAP_OVER: map_at(pages, LARGE, MAP_FIXED); break;
	case MOVE_IN: CHECK(mremap(map_at(NULL, LARGE, 0), LARGE, LARGE, moving, pages) == pages); break;
	case MOVE_OUT:
		CHECK(mremap(pages, LARGE, LARGE, moving | MREMAP_DONTUNMAP, map_at(NULL, LARGE, 0)) != MAP_FAILED);
		break;
	case SHRINK: CHECK(mremap(pages, LARGE, PAGE, 0) == pages && mremap(pages, PAGE, LARGE, 0) == pages); break;
	case DISCARD: SYSTEM(madvise(pages + PAGE, PAGE, MADV_DONTNEED)); break;
	default:
		SYSTEM(segment = shmget(IPC_PRIVATE, LARGE, 0600));
		CHECK(shmat(segment, pages, SHM_REMAP) == pages);
		SYSTEM(shmctl(segment, IPC_RMID, NULL));
	}
}

TEST(no_change_of_its_pages_leaves_a_stale_registration, ALONE)
{
	OPEN_PAIR(a, b);
	for (enum change change = 0; change < CHANGES; change++) {
		note("change %d", change);
		char *own = count_in(MAP_PRIVATE, LARGE);
		check_both_ways(a, own, b, 1);
		CHECK_EQ(the_double()->registrations, 1);
		change_pages(own, change);
		check_both_ways(a, own, b, 2);
		/* Shared memory is registered for each transfer. */
		CHECK_EQ(the_double()->registrations, change == ATTACH ? 3 : 2);
	}
}

TEST(nor_does_moving_the_break, ALONE)
{
	OPEN_PAIR(a, b);
	check_both_ways(a, buffer_of(LEAST), b, 0);
	char *own = sbrk(LARGE);
	*the_double() = (struct rdma_core){.counted = own, .counted_len = LARGE};
	for (int round = 1; round < 4; round++) {
		check_both_ways(a, own, b, round);
		CHECK_EQ(the_double()->registrations, round);
		CHECK(sbrk(-LARGE) == own + LARGE && sbrk(LARGE) == own);
	}
}

static void overwrite_and_unmap(struct peer parent, void *own)
{
	barrier(parent);
	CHECK_PATTERN(own, LEAST, 7);
	OPEN_PAIR(c, d);
	check_both_ways(c, own, d, 3);
	SYSTEM(munmap(own, LARGE));
}

static void fork_beside_a_cached_buffer(void)
{
	char *own = count_in(MAP_PRIVATE, LARGE);
	OPEN_PAIR(a, b);
	check_both_ways(a, own, b, 1);
	fill_pattern(own, LEAST, 7);
	struct peer child = start_peer(overwrite_and_unmap, own);
	CHECK_EQ(the_double()->live_registrations, 0);
	check_both_ways(a, own, b, 2);
	barrier(child);
	join_peer(child);
	check_both_ways(a, own, b, 4);
	CHECK_EQ(the_double()->registrations, 2);
}

TEST(a_fork_leaves_each_process_its_own_pages, ALONE)
{
	fork_beside_a_cached_buffer();
}

TEST(even_if_rdma_core_is_told_to_keep_pages_from_children, ALONE)
{
	setenv("RDMAV_FORK_SAFE", "1", 1);
	fork_beside_a_cached_buffer();
}

/* Further than a huge page, all of which counts as pinned. */
enum { FAR_WORD = 4 * MIB / sizeof(atomic_ulong) };

static void *count_in_both(void *argument)
{
	atomic_ulong *words = argument;
	for (unsigned long count = 1;; count++) {
		words[0] = count;
		words[FAR_WORD] = count;
	}
	return NULL;
}

static void compare_counts(struct peer parent, void *argument)
{
	(void)parent;
	atomic_ulong *words = argument;
	CHECK(words[0] >= words[FAR_WORD]);
}

/* As when a thread frees a small block in a page that a buffer once had. */
TEST(a_child_has_no_write_of_another_thread_without_the_earlier_ones, ALONE)
{
	char *own = count_in(MAP_PRIVATE, 5 * MIB), *far = buffer_of(LEAST);
	OPEN_PAIR(a, b);
	CHECK(!pthread_create(&(pthread_t){0}, NULL, count_in_both, own));
	for (int round = 0; round < 20; round++) {
		send_between(a, own + 8, b, far);
		join_peer(start_peer(compare_counts, own));
	}
}

static void find_unmapped(struct peer parent, void *own)
{
	(void)parent;
	CHECK(msync(own, PAGE, MS_ASYNC) && errno == ENOMEM);
}

TEST(pages_that_the_program_keeps_from_children_stay_so, ALONE)
{
	char *own = count_in(MAP_PRIVATE, LARGE);
	SYSTEM(madvise(own, LARGE, MADV_DONTFORK));
	OPEN_PAIR(a, b);
	check_both_ways(a, own, b, 1);
	join_peer(start_peer(find_unmapped, own));
}

TEST(a_mapping_can_grow_after_parts_of_it_have_been_sent_and_been_a_region, ALONE)
{
	OPEN_PAIR(a, b);
	size_t len = 4 * LARGE;
	char *pages = count_in(MAP_PRIVATE, len);
	for (int has_region = 0; has_region < 2; has_region++, len *= 2) {
		check_both_ways(a, pages + LARGE, b, 1);
		if (has_region) {
			struct region region = register_region(a, pages + 2 * LARGE, LARGE, FI_SEND | FI_RECV);
			*the_double() = (struct rdma_core){.counted = region.bytes, .counted_len = LARGE};
			check_both_ways(a, region.bytes, b, 2);
			CHECK(the_double()->registrations == 1 && the_double()->latest_len == LARGE);
			check_both_ways(a, pages + LARGE, b, 3);
			OK(fi_close(&region.mr->fid));
		}
		CHECK((pages = mremap(pages, len, 2 * len, MREMAP_MAYMOVE)) != MAP_FAILED);
	}
	char *allocated = NULL;
	for (len = LARGE; len < 64 * MIB; len *= 4) {
		CHECK((allocated = realloc(allocated, len)));
		check_both_ways(a, allocated, b, len);
	}
	free(allocated);
}

static size_t watched_mappings(void)
{
	size_t count = 0;
	FILE *file = fopen("/proc/self/smaps", "r");
	for (char line[KIB]; fgets(line, sizeof line, file);)
		count += strstr(line, "VmFlags:") && strstr(line, " uw");
	fclose(file);
	return count;
}

TEST(with_no_call_a_freed_buffer_is_unpinned_and_an_idle_one_let_go, ALONE)
{
	char *own = count_in(MAP_PRIVATE, 2 * LARGE);
	OPEN_PAIR(a, b);
	send_between(a, own + LARGE, b, own);
	CHECK(the_double()->live_registrations == 2 && watched_mappings());
	SYSTEM(munmap(own, LARGE));
	while (the_double()->live_registrations == 2)
		usleep(1000);
	CHECK_EQ(the_double()->live_registrations, 1);
	while (the_double()->live_registrations || watched_mappings())
		usleep(100000);
	check_both_ways(a, own + LARGE, b, 1);
	CHECK_EQ(the_double()->registrations, 3);
}

TEST(closing_the_last_endpoint_ends_the_watch_and_the_next_starts_it_again, ALONE)
{
	size_t threads = entries_in("/proc/self/task");
	for (int round = 0; round < 4; round++) {
		char *own = count_in(MAP_PRIVATE, LARGE);
		OPEN_PAIR(a, b);
		struct fid_mr *region = round % 2 ? register_region(a, own, LARGE, FI_SEND | FI_RECV).mr : NULL;
		check_both_ways(a, own, b, round);
		CHECK(the_double()->registrations == 1 && watched_mappings());
		if (region)
			OK(fi_close(&region->fid));
		close_all_nodes();
		WAIT_UNTIL(entries_in("/proc/self/task") == threads);
		CHECK_EQ(watched_mappings(), 0);
		SYSTEM(munmap(own, LARGE));
	}
}

TEST(a_peers_key_reaches_only_bytes_that_were_sent_lately, ALONE)
{
	char *own = count_in(MAP_PRIVATE, LARGE), *far = buffer_of(LARGE);
	OPEN_PAIR(a, b);
	for (int was_sent = 0; was_sent < 2; was_sent++) {
		SYSTEM(madvise(own, LARGE, MADV_DONTNEED));
		POST(tagged_receive(was_sent ? b : a, FI_ADDR_UNSPEC, was_sent ? far : own, LARGE, 1, 0));
		POST(tagged_send(was_sent ? a : b, (was_sent ? b : a)->addr, was_sent ? own : far, LARGE, 1, 0));
		AWAIT(a, own);
		AWAIT(b, far);
		send_between(a, own, b, far);
		CHECK_EQ(the_double()->latest_len, was_sent ? LARGE : LEAST);
	}
	while (the_double()->latest_len == LARGE) {
		usleep(100000);
		send_between(a, own, b, far);
	}
	CHECK_EQ(the_double()->live_registrations, 1);
}

/* With FI_RMA_EVENT, it is the target's card that writes the bytes of a read. */
TEST(a_key_to_write_ends_with_its_transfer, ALONE)
{
	char *own = count_in(MAP_PRIVATE, LARGE);
	OPEN_PAIR(a, b, .caps = FI_RMA | FI_RMA_EVENT);
	struct region region = new_region(b, LARGE, REMOTE_ACCESS);
	POST(rma_read(a, b->addr, own, LARGE, region.address, region.key, 0));
	AWAIT(a, own);
	CHECK(the_double()->registrations == 1 && the_double()->live_registrations == 0);
}

TEST(the_least_lately_used_buffer_goes_first_at_either_limit, ALONE)
{
	const char *limits[][2] = {{"FI_MR_CACHE_MAX_COUNT", "3"}, {"FI_MR_CACHE_MAX_SIZE", "210K"}};
	for (size_t i = 0; i < COUNT_OF(limits); i++) {
		setenv(limits[i][0], limits[i][1], 1);
		char *own = count_in(MAP_PRIVATE, 4 * LARGE);
		OPEN_PAIR(a, b);
		for (const char *next = "121312"; *next; next++)
			send_between(a, own + (*next - '0') * LARGE, b, own);
		CHECK(the_double()->registrations == 5 && the_double()->live_registrations == 3);
		close_all_nodes();
		unsetenv(limits[i][0]);
	}
}

TEST(cached_buffers_give_way_to_a_transfer_that_needs_their_locked_memory, ALONE)
{
	enum { LEN = 2 * MIB };
	limit_locked_memory(8 * MIB);
	char *own = count_in(MAP_PRIVATE, LEN);
	OPEN_PAIR(a, b);
	for (int i = 0; i < 15; i++)
		send_between(a, own + 2 * i * LEAST, b, own + (2 * i + 1) * LEAST);
	CHECK_EQ(the_double()->live_registrations, 30);
	char *sent = count_in(MAP_PRIVATE, 2 * (LEN + PAGE)), *received = sent + LEN + PAGE;
	POST(tagged_receive(b, FI_ADDR_UNSPEC, received, LEN + PAGE, 1, 0));
	POST(tagged_send(a, b->addr, sent, LEN + PAGE, 1, 0));
	AWAIT(b, received);
	AWAIT(a, sent);
	CHECK_EQ(the_double()->registrations, 2);
}

TEST(freeing_a_buffer_does_not_stop_native_accesses, ALONE)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	struct region region = new_region(b, 8, REMOTE_ACCESS);
	write_then_read(a, b->addr, region, 8, 0);
	char *own = count_in(MAP_PRIVATE, LARGE);
	check_both_ways(b, own, a, 1);
	CHECK_EQ(the_double()->live_registrations, 1);
	b->paused = true;
	SYSTEM(munmap(own, LARGE));
	write_then_read(a, b->addr, region, 8, 1);
}

static char *watched_at_exit;

static void unmap_at_exit(void)
{
	SYSTEM(munmap(watched_at_exit, LARGE));
}

static void *outlast_main(void *parent)
{
	usleep(200000);
	TELL(*(struct peer *)parent, watched_at_exit);
	return NULL;
}

static void leave_main(struct peer parent_, void *unused)
{
	static struct peer parent;
	parent = parent_;
	OPEN_PAIR(a, b);
	watched_at_exit = count_in(MAP_PRIVATE, LARGE);
	register_region(a, watched_at_exit, LARGE, FI_SEND);
	send_between(a, watched_at_exit, b, buffer_of(LEAST));
	atexit(unmap_at_exit);
	CHECK(!pthread_create(&(pthread_t){0}, NULL, outlast_main, &parent));
	pthread_exit(unused);
}

TEST(the_process_ends_with_the_programs_last_thread, ALONE)
{
	struct peer peer = start_peer(leave_main, NULL);
	HEAR(peer, watched_at_exit);
	join_peer(peer);
}
