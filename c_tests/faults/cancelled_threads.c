/* pthread_cancel ends a thread that is blocked in the library, and harms nothing anywhere else. */
#include "support.h"

#include <pthread.h>
#include <stdatomic.h>

static struct node *node;
static struct fid_cntr *counter;
static struct fid_eq *events;
static struct fid_wait *set;
static atomic_int cleanups;

static void read_queue(void)
{
	struct fi_cq_tagged_entry entry;
	fi_cq_sread(node->rx_cq, &entry, 1, NULL, -1);
}

static void read_queue_from(void)
{
	struct fi_cq_tagged_entry entry;
	fi_addr_t source;
	fi_cq_sreadfrom(node->rx_cq, &entry, 1, &source, NULL, 600000);
}

static void wait_for_counter(void)
{
	fi_cntr_wait(counter, 1, -1);
}

static void read_events(void)
{
	struct fi_eq_entry entry;
	uint32_t kind;
	fi_eq_sread(events, &kind, &entry, sizeof entry, -1, 0);
}

static void wait_for_set(void)
{
	fi_wait(set, -1);
}

static void count_cleanup(void *unused)
{
	(void)unused;
	cleanups++;
}

static void *call_once(void *call)
{
	pthread_cleanup_push(count_cleanup, NULL);
	((void (*)(void))call)();
	pthread_cleanup_pop(0);
	return NULL;
}

static pthread_t start_blocked(void (*call)(void))
{
	pthread_t thread;
	OK(pthread_create(&thread, NULL, call_once, call));
	sleep_for(0.05);
	return thread;
}

static void *join(pthread_t thread)
{
	struct timespec limit = {.tv_sec = time(NULL) + scaled(PROMPTLY)};
	void *result;
	OK(pthread_timedjoin_np(thread, &result, &limit));
	return result;
}

static void cancel(pthread_t thread)
{
	int before = cleanups;
	OK(pthread_cancel(thread));
	CHECK(join(thread) == PTHREAD_CANCELED);
	CHECK_EQ(cleanups, before + 1);
}

static void cancel_in_each_call(enum fi_wait_obj wait)
{
	void (*const calls[])(void) = {read_queue, read_queue_from, wait_for_counter, read_events,
				       wait_for_set};
	OPEN_PAIR(a, b, .threading = FI_THREAD_SAFE, .wait = wait);
	node = b;
	OK(fi_cntr_open(b->domain, &(struct fi_cntr_attr){.wait_obj = wait}, &counter, NULL));
	OK(fi_eq_open(b->fabric, &(struct fi_eq_attr){.wait_obj = wait}, &events, NULL));
	OK(fi_wait_open(b->fabric, &(struct fi_wait_attr){.wait_obj = wait}, &set));
	for (size_t i = 0; i < COUNT_OF(calls); i++) {
		note("call %zu", i);
		pthread_t first = start_blocked(calls[i]), second = start_blocked(calls[i]),
			  third = start_blocked(calls[i]);
		cancel(second);
		cancel(first);
		cancel(third);
		TRANSFER(a, b, 8);
	}
	OK(fi_close(&set->fid));
	OK(fi_close(&events->fid));
	OK(fi_close(&counter->fid));
}

TEST(every_call_that_sleeps_can_be_cancelled, .quick = true)
{
	cancel_in_each_call(FI_WAIT_UNSPEC);
}

TEST(every_call_that_yields_can_be_cancelled, .once = true)
{
	cancel_in_each_call(FI_WAIT_YIELD);
}

TEST(another_reader_takes_over_from_a_cancelled_one)
{
	OPEN_PAIR(a, b, .threading = FI_THREAD_SAFE, .wait = FI_WAIT_FD);
	char *bytes = buffer_of(8);
	node = b;
	TRANSFER(a, b, 8);
	POST(tagged_receive(b, FI_ADDR_UNSPEC, bytes, 8, 1, 0));
	b->paused = true;
	pthread_t first = start_blocked(read_queue), second = start_blocked(read_queue);
	cancel(first);
	sleep_for(0.05);
	SEND(a, b->addr, 8, 1);
	CHECK(join(second) == NULL);
	CHECK_PATTERN(bytes, 8, 1);
}

static atomic_bool has_finished;

/* It avoids the harness's waits, which may be cancellation points themselves. */
static void *work_with_a_request_pending(void *spec)
{
	struct fi_cq_tagged_entry entry;
	struct node *pair[2];
	size_t len = 2 * MIB;
	char *sent = pattern_of(len, 1), *received = buffer_of(len);
	OK(pthread_cancel(pthread_self()));
	open_group(pair, 2, spec);
	OK(tagged_receive(pair[1], FI_ADDR_UNSPEC, received, len, 1, 0));
	while (tagged_send(pair[0], 1, sent, len, 1, 0) == -FI_EAGAIN)
		fi_cq_read(pair[0]->tx_cq, NULL, 0), fi_cq_read(pair[1]->tx_cq, NULL, 0);
	for (int done = 0, turn = 0; done < 2; turn ^= 1) {
		struct fid *queue = &pair[turn]->tx_cq->fid;
		fi_trywait(pair[turn]->fabric, &queue, 1);
		OK(fi_cq_signal(pair[turn]->tx_cq));
		done += fi_cq_read(pair[turn]->tx_cq, &entry, 1) == 1;
	}
	CHECK_PATTERN(received, len, 1);
	RETURNS(fi_close(&pair[0]->domain->fid), -FI_EBUSY);
	close_node(pair[0]);
	close_node(pair[1]);
	has_finished = true;
	pthread_testcancel();
	return NULL;
}

TEST(a_pending_request_waits_until_the_thread_is_out_of_the_library)
{
	/* So that the refused close writes a line. */
	setenv("FI_LOG_LEVEL", "warn", 1);
	for (int is_automatic = 0; is_automatic < 2; is_automatic++) {
		struct node_spec spec = {
			.wait = FI_WAIT_FD,
			.progress = is_automatic ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL,
			.host = provider_is("shm") ? NULL : local_host(),
		};
		pthread_t thread;
		has_finished = false;
		OK(pthread_create(&thread, NULL, work_with_a_request_pending, &spec));
		CHECK(join(thread) == PTHREAD_CANCELED);
		CHECK(has_finished);
	}
}
