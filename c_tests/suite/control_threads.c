/* What FI_THREAD_DOMAIN promises, with and without FI_PROGRESS_CONTROL_UNIFIED. */
#include "test.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

static atomic_bool stop;
static atomic_long rounds;

/* Each round changes the data thread's routes, and what its queue drives. */
static void *come_and_go(void *argument)
{
	struct node *node = argument;
	for (; !stop; rounds++) {
		struct name name = {.len = sizeof name.bytes};
		struct fid_ep *ep;
		OK(fi_endpoint(node->domain, node->info, &ep, NULL));
		OK(fi_ep_bind(ep, &node->av->fid, 0));
		OK(fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
		OK(fi_enable(ep));
		OK(fi_getname(&ep->fid, name.bytes, &name.len));
		for (int i = 0; i < 20; i++) {
			fi_addr_t addr = insert_name(node, name);
			OK(fi_av_remove(node->av, &addr, 1, 0));
		}
		OK(fi_close(&ep->fid));
	}
	return NULL;
}

TEST(control_calls_may_come_from_another_thread, .quick = true)
{
	OPEN_PAIR(a, b, .threading = FI_THREAD_DOMAIN);
	pthread_t thread;
	OK(pthread_create(&thread, NULL, come_and_go, b));
	for (int i = 0; i < 2000 || rounds < 200; i++)
		TRANSFER(a, b, 8);
	stop = true;
	OK(pthread_join(thread, NULL));
}

static char *page;
static atomic_bool is_sending, is_removed, was_removed_meanwhile;

/* Holds the data thread in the middle of its call. */
static void linger_and_mend(int number)
{
	(void)number;
	is_sending = true;
	sleep_for(0.2);
	was_removed_meanwhile = is_removed;
	mprotect(page, 4 * KIB, PROT_READ);
}

static void *remove_own_address(void *argument)
{
	struct node *node = argument;
	while (!is_sending)
		sleep_for(0.001);
	OK(fi_av_remove(node->av, &node->addr, 1, 0));
	is_removed = true;
	return NULL;
}

TEST(a_removal_waits_for_a_send_that_is_under_way)
{
	OPEN_PAIR(a, b, .threading = FI_THREAD_DOMAIN);
	pthread_t thread;
	for (int i = 0; i < 200; i++)
		TRANSFER(a, b, 8);
	page = mmap(NULL, 4 * KIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	signal(SIGSEGV, linger_and_mend);
	OK(pthread_create(&thread, NULL, remove_own_address, a));
	POST(fi_tinject(a->ep, page, 8, b->addr, 1));
	OK(pthread_join(thread, NULL));
	CHECK(!was_removed_meanwhile);
	AWAIT_ARRIVAL(b, 1);
}

static void unify_control(struct fi_info *hints)
{
	hints->domain_attr->control_progress = FI_PROGRESS_CONTROL_UNIFIED;
}

static struct node *pair[2];

static void *transfer_and_drain(void *unused)
{
	struct fi_cq_tagged_entry entry;
	char *received = buffer_of(8);
	OK(tagged_receive(pair[1], FI_ADDR_UNSPEC, received, 8, 1, 0));
	OK(fi_tinject(pair[0]->ep, pattern_of(8, 1), 8, pair[1]->addr, 1));
	while (fi_cq_read(pair[1]->rx_cq, &entry, 1) != 1)
		fi_cq_read(pair[0]->tx_cq, NULL, 0);
	CHECK_PATTERN(received, 8, 1);
	return unused;
}

TEST(a_unified_domain_passes_from_thread_to_thread)
{
	const struct node_spec specs[] = {{.edit_hints = unify_control},
					  {.progress = FI_PROGRESS_CONTROL_UNIFIED}};
	for (size_t i = 0; i < COUNT_OF(specs); i++) {
		pthread_t thread;
		open_group(pair, 2, &specs[i]);
		CHECK_EQ(pair[0]->info->domain_attr->control_progress, FI_PROGRESS_CONTROL_UNIFIED);
		TRANSFER(pair[0], pair[1], MIB);
		OK(pthread_create(&thread, NULL, transfer_and_drain, NULL));
		OK(pthread_join(thread, NULL));
		TRANSFER(pair[1], pair[0], 8);
	}
}
