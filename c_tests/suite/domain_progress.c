/* Reading or waiting on one queue or counter serves the endpoints that nobody else attends to. */
#include "test.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#define CAPS (FI_TAGGED | FI_RMA)
enum { READS = 20, LEN = 64 };

struct offer {
	struct name watched, neglected;
	uint64_t address, key;
};

/* Reads through the neglected endpoint, and then ends the wait on the other. */
static void read_then_tell(struct peer parent, void *unused)
{
	(void)unused;
	struct offer offer;
	struct node *node = OPEN_NODE(.caps = CAPS);
	HEAR(parent, offer);
	fi_addr_t neglected = insert_name(node, offer.neglected);
	for (int i = 0; i < READS; i++) {
		char *bytes = buffer_of(LEN);
		sleep_for(0.002);
		POST(rma_read(node, neglected, bytes, LEN, offer.address, offer.key, 0));
		AWAIT(node, bytes);
		CHECK_PATTERN(bytes, LEN, 7);
	}
	SEND(node, insert_name(node, offer.watched), 8, 1);
	barrier(parent);
}

static struct fid_cntr *arrivals;
static struct fi_cq_tagged_entry entry;

static void count_arrivals(struct node *node)
{
	arrivals = bind_counter(node, FI_RECV);
}

static bool poll_queue(struct node *node)
{
	return fi_cq_read(node->rx_cq, &entry, 1) == 1;
}

static bool poll_queue_seldom(struct node *node)
{
	sleep_for(0.02);
	return poll_queue(node);
}

static bool poll_counter(struct node *node)
{
	return fi_cntr_read(arrivals) && poll_queue(node);
}

static bool sleep_on_queue(struct node *node)
{
	return fi_cq_sread(node->rx_cq, &entry, 1, NULL, -1) == 1;
}

static bool sleep_on_counter(struct node *node)
{
	return !fi_cntr_wait(arrivals, 1, -1) && poll_queue(node);
}

static bool sleep_on_descriptor(struct node *node)
{
	struct fid *queue = &node->rx_cq->fid;
	struct pollfd watched = {.events = POLLIN};
	OK(fi_control(queue, FI_GETWAIT, &watched.fd));
	if (!fi_trywait(node->fabric, &queue, 1))
		CHECK_EQ(poll(&watched, 1, scaled(WAIT_SECONDS) * 1000), 1);
	return poll_queue(node);
}

static void *poll_for_a_while(void *node)
{
	for (double end = now() + 0.05; now() < end;)
		CHECK(!poll_queue(node));
	return NULL;
}

static void serve_by(bool (*has_message)(struct node *), bool had_a_thread)
{
	struct peer reader = start_peer(read_then_tell, NULL);
	struct node *watched = OPEN_NODE(.caps = CAPS, .wait = FI_WAIT_FD,
					 .threading = FI_THREAD_SAFE, .before_enable = count_arrivals);
	struct node *neglected = OPEN_NODE(.caps = CAPS, .wait = FI_WAIT_FD, .domain_of = watched);
	struct region region = new_region(neglected, LEN, FI_REMOTE_READ);
	struct offer offer = {name_of(watched), name_of(neglected), region.address, region.key};
	fill_pattern(region.bytes, LEN, 7);
	POST(tagged_receive(watched, FI_ADDR_UNSPEC, buffer_of(8), 8, 1, 0));
	if (had_a_thread) {
		pthread_t thread;
		OK(pthread_create(&thread, NULL, poll_for_a_while, neglected));
		OK(pthread_join(thread, NULL));
	}
	TELL(reader, offer);
	for (double end = now() + scaled(WAIT_SECONDS); !has_message(watched);)
		CHECK(now() < end);
	barrier(reader);
	join_peer(reader);
	close_node(neglected);
	close_node(watched);
}

TEST(polling_serves_the_other_endpoints, .quick = true)
{
	serve_by(poll_queue, false);
	serve_by(poll_queue_seldom, false);
	serve_by(poll_counter, false);
}

TEST(blocking_serves_the_other_endpoints)
{
	serve_by(sleep_on_queue, false);
	serve_by(sleep_on_counter, false);
	serve_by(sleep_on_descriptor, false);
}

TEST(an_endpoint_is_served_once_its_own_thread_has_left_it)
{
	serve_by(poll_queue, true);
	serve_by(sleep_on_queue, true);
	serve_by(sleep_on_descriptor, true);
}

TEST(a_descriptor_stays_quiet_while_the_whole_domain_is_idle)
{
	struct node *a = OPEN_NODE(.wait = FI_WAIT_FD);
	struct node *b = OPEN_NODE(.wait = FI_WAIT_FD, .domain_of = a);
	struct fid *queues[] = {&a->rx_cq->fid, &b->rx_cq->fid};
	struct pollfd watched[] = {{.events = POLLIN}, {.events = POLLIN}};
	for (int i = 0; i < 2; i++)
		OK(fi_control(queues[i], FI_GETWAIT, &watched[i].fd));
	OK(fi_trywait(a->fabric, queues, 2));
	CHECK_EQ(poll(watched, 2, 400), 0);
}

TEST(a_variable_forces_automatic_progress_on_rxm, .once = true)
{
	setenv("FI_OFI_RXM_DATA_AUTO_PROGRESS", "1", 1);
	OPEN_PAIR(a, b, .provider = "tcp;ofi_rxm", .caps = CAPS);
	struct region region = new_region(b, LEN, FI_REMOTE_READ);
	char *bytes = buffer_of(LEN);
	fill_pattern(region.bytes, LEN, 7);
	b->paused = true;
	POST(rma_read(a, b->addr, bytes, LEN, region.address, region.key, 0));
	AWAIT(a, bytes);
	CHECK_PATTERN(bytes, LEN, 7);
}
