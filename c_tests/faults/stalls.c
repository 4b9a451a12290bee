/* A thread that cannot sleep in the usual way does not spin, and goes on when it can. */
#include "support.h"

#include "../suite/objects/place.h"

enum { BACKLOG_LIMIT = 1 << 20 };

static void check_idle(void)
{
	double before = processor_seconds();
	sleep_for(0.5);
	CHECK(processor_seconds() - before < 0.1);
}

/* Leaves one receive posted. */
static void fill_queue(struct node *node)
{
	node->paused = true;
	OK(fi_recv(node->ep, buffer_of(8), 8, NULL, FI_ADDR_UNSPEC, node));
	for (int i = 0; i < BACKLOG_LIMIT; i++) {
		OK(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		OK(fi_cancel(&node->ep->fid, NULL));
	}
}

static void take_from_queue(struct node *node, int count)
{
	while (count--)
		RETURNS(fi_cq_readerr(node->rx_cq, &(struct fi_cq_err_entry){0}, 0), 1);
}

static struct fid_cntr *receives;

static void count_receives(struct node *node)
{
	receives = bind_counter(node, FI_RECV);
}

static void *wait_for_a_receive(void *argument)
{
	(void)argument;
	return (void *)(intptr_t)fi_cntr_wait(receives, 1, long_timeout());
}

/* The message arrives once the queue has room, with no further call to make progress. */
static void check_sleeps_until_read(struct node *from, fi_addr_t to, struct node *full)
{
	POST(fi_inject(from->ep, "x", 1, to));
	pthread_t waiter = start_thread(wait_for_a_receive, NULL);
	check_idle();
	CHECK_EQ(fi_cntr_read(receives), 0);
	take_from_queue(full, 10);
	OK(join_thread(waiter));
}

TEST(waiters_sleep_while_a_full_queue_holds_peers_up, .seconds = 120)
{
	OPEN_PAIR(a, b, .caps = FI_MSG | FI_TAGGED | FI_RMA, .threading = FI_THREAD_SAFE,
		  .progress = FI_PROGRESS_AUTO, .before_enable = count_receives);
	struct region region = new_region(b, 8, REMOTE_ACCESS);
	POST(rma_read(a, b->addr, a, 0, region.address, region.key, 0));
	AWAIT(a, a);
	fill_queue(b);
	POST(fi_writedata(a->ep, NULL, 0, NULL, 1, b->addr, region.address, region.key, a));
	AWAIT(a, a);
	check_sleeps_until_read(a, b->addr, b);
}

static void ask_for_datagrams(struct fi_info *hints)
{
	hints->ep_attr->type = FI_EP_DGRAM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = 0;
	hints->domain_attr->cq_data_size = 0;
}

TEST(waiters_sleep_while_a_full_queue_holds_datagrams_up, .once = true, .seconds = 120)
{
	OPEN_PAIR(a, b, .provider = "udp", .caps = FI_MSG, .threading = FI_THREAD_SAFE,
		  .edit_hints = ask_for_datagrams, .before_enable = count_receives);
	fill_queue(b);
	check_sleeps_until_read(a, b->addr, b);
}

/* The kernel refuses to poll more descriptors than the limit allows. */
TEST(threads_and_waits_go_on_under_a_descriptor_limit_of_zero)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	capture_stderr();
	OPEN_PAIR(a, b, .progress = FI_PROGRESS_AUTO, .wait = FI_WAIT_FD);
	struct fid_av *shared = OPEN(av, a->domain, .name = "stalls");
	struct fi_cq_tagged_entry entry;
	TRANSFER(a, b, 8);
	/* On tcp a burst starts the thread that flushes. */
	for (int i = 0; i < 100; i++)
		POST(fi_tinject(a->ep, "", 0, b->addr, 2));

	size_t usual = limit_descriptors(0);
	POST(fi_trecv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, b));
	POST(fi_tinject(a->ep, "", 0, b->addr, 1));
	RETURNS(fi_cq_sread(b->rx_cq, &entry, 1, NULL, long_timeout()), 1);
	RETURNS(fi_cq_sread(b->rx_cq, &entry, 1, NULL, 50), -FI_EAGAIN);
	check_idle();
	CLOSE(shared);
	limit_descriptors(usual);
	CHECK_CONTAINS(captured_stderr(), "cannot sleep on descriptors");
	TRANSFER(a, b, MIB);
}
