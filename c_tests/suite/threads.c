/* Several threads in the library at once. */
#include "test.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { THREADS = 4, ROUNDS = 150, LONGEST = 300000 };

static struct node *nodes[2];
static struct region region;

static void run_threads(void *(*body)(void *), size_t count)
{
	pthread_t threads[count];
	for (size_t i = 0; i < count; i++)
		OK(pthread_create(&threads[i], NULL, body, (void *)i));
	for (size_t i = 0; i < count; i++)
		OK(pthread_join(threads[i], NULL));
}

/* Whichever thread reads an entry counts it for the thread that owns it. */
static void read_queues(void)
{
	struct fi_cq_tagged_entry entries[4];
	for (int side = 0; side < 2; side++) {
		ssize_t count = fi_cq_read(nodes[side]->tx_cq, entries, COUNT_OF(entries));
		CHECK(count > 0 || count == -FI_EAGAIN);
		while (count-- > 0)
			atomic_fetch_add((atomic_int *)entries[count].op_context, 1);
	}
	sched_yield();
}

static void await_count(atomic_int *done, int count)
{
	WAIT_UNTIL((read_queues(), atomic_load(done) >= count));
	CHECK_EQ(atomic_exchange(done, 0), count);
}

#define POST_SHARED(call) POST((read_queues(), call))

static void *exchange(void *argument)
{
	uint64_t index = (uintptr_t)argument, state = index, side = index % 2;
	uint64_t address = region.address + index * LONGEST;
	struct fid_ep *from = nodes[side]->ep, *to = nodes[!side]->ep;
	char *sent = buffer_of(LONGEST), *received = buffer_of(LONGEST);
	atomic_int done = 0;
	for (uint64_t round = 0; round < ROUNDS; round++) {
		size_t len = random_below(&state, round % 4 ? 200 : LONGEST);
		uint64_t seed = index * ROUNDS + round;
		fill_pattern(sent, len, seed);
		POST_SHARED(fi_tsend(from, sent, len, NULL, !side, index, &done));
		POST_SHARED(fi_trecv(to, received, LONGEST, NULL, FI_ADDR_UNSPEC, index, 0, &done));
		await_count(&done, 2);
		CHECK_PATTERN(received, len, seed);

		memset(received, 0, len);
		POST_SHARED(fi_write(from, sent, len, NULL, 1, address, region.key, &done));
		await_count(&done, 1);
		POST_SHARED(fi_read(from, received, len, NULL, 1, address, region.key, &done));
		await_count(&done, 1);
		CHECK_PATTERN(received, len, seed);
	}
	return NULL;
}

static void share_endpoints(enum fi_progress progress)
{
	open_group(nodes, 2, &(struct node_spec){.caps = FI_TAGGED | FI_RMA, .threading = FI_THREAD_SAFE,
						 .progress = progress, .edit_hints = default_to_delivery});
	region = new_region(nodes[1], THREADS * LONGEST, FI_REMOTE_READ | FI_REMOTE_WRITE);
	run_threads(exchange, THREADS);
}

TEST(share_endpoints_and_queues, .seconds = 60)
{
	share_endpoints(FI_PROGRESS_MANUAL);
}

TEST(share_endpoints_with_the_progress_thread, .seconds = 60)
{
	share_endpoints(FI_PROGRESS_AUTO);
}

static void *use_own_endpoints(void *argument)
{
	struct node *shared_domain = (uintptr_t)argument % 2 ? nodes[0] : NULL;
	for (int round = 0; round < 5; round++) {
		OPEN_PAIR(a, b, .threading = shared_domain ? FI_THREAD_SAFE : FI_THREAD_DOMAIN,
			  .domain_of = shared_domain);
		TRANSFER(a, b, 8);
		TRANSFER(b, a, LONGEST);
		close_all_nodes();
	}
	return NULL;
}

TEST(open_use_and_close_endpoints_at_once, .quick = true)
{
	nodes[0] = OPEN_NODE(.threading = FI_THREAD_SAFE);
	run_threads(use_own_endpoints, THREADS);
}

/* One thread sleeps on the queue, and the other must still be able to post, and wake it. */
static void *sleep_or_post(void *argument)
{
	struct fi_cq_tagged_entry entry;
	for (uint64_t tag = 0; tag < 50; tag++) {
		if (argument) {
			RETURNS(fi_cq_sread(nodes[1]->rx_cq, &entry, 1, NULL, scaled(10) * 1000), 1);
			CHECK_EQ(entry.tag, tag);
			continue;
		}
		sleep_for(0.001);
		POST((fi_cq_read(nodes[0]->tx_cq, NULL, 0), fi_tinject(nodes[0]->ep, NULL, 0, 1, tag)));
		sleep_for(tag % 2 * 0.002);
		OK(fi_trecv(nodes[1]->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
	}
	return NULL;
}

TEST(a_sleeping_reader_is_woken_by_a_receive_that_another_thread_posts, .quick = true)
{
	open_group(nodes, 2, &(struct node_spec){.threading = FI_THREAD_SAFE, .wait = FI_WAIT_UNSPEC});
	TRANSFER(nodes[0], nodes[1], 8);
	run_threads(sleep_or_post, 2);
}
