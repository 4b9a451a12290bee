/* A signal handler calls exit, and the program's exit handlers close what the interrupted call uses. */
#include "support.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>

static struct node *pair[2];

static void exit_at_once(int number)
{
	(void)number;
	exit(EXIT_SUCCESS);
}

/* Any of these may fail, as long as it returns. */
static void close_everything(void)
{
	for (int i = 0; i < 2; i++) {
		fi_close(&pair[i]->ep->fid);
		fi_close(&pair[i]->tx_cq->fid);
		fi_close(&pair[i]->av->fid);
		fi_close(&pair[i]->domain->fid);
	}
}

static void poll_until_the_alarm(struct peer parent, void *microseconds)
{
	(void)parent;
	struct fi_cq_tagged_entry entry;
	open_group(pair, 2, &(struct node_spec){.threading = FI_THREAD_SAFE});
	TRANSFER(pair[0], pair[1], 8);
	/* With nothing in flight, a poll is never inside malloc, which no handler may interrupt. */
	drive_for(0.02);
	atexit(close_everything);
	signal(SIGALRM, exit_at_once);
	SYSTEM(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = (long)microseconds}, NULL));
	for (int turn = 0;; turn ^= 1)
		RETURNS(fi_cq_read(pair[turn]->tx_cq, &entry, 1), -FI_EAGAIN);
}

TEST(closing_from_inside_an_interrupted_poll_neither_hangs_nor_crashes)
{
	for (long microseconds = 5; microseconds < 5000; microseconds += microseconds / 3)
		join_peer(start_peer(poll_until_the_alarm, (void *)microseconds));
}

static struct region region;

static void close_region_and_everything(void)
{
	RETURNS(fi_close(&region.mr->fid), -FI_EOTHER);
	close_everything();
}

/* The signal comes from the library's own copy, while it holds the region. It is made for an
 * endpoint whose queue nobody reads. */
static void write_to_a_page_that_faults(struct peer parent, void *unused)
{
	(void)parent, (void)unused;
	char *page = mmap(NULL, 4 * KIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	pair[0] = OPEN_NODE(.caps = FI_RMA);
	pair[1] = OPEN_NODE(.caps = FI_RMA, .domain_of = pair[0]);
	pair[1]->paused = true;
	region = register_region(pair[1], page, 4 * KIB, FI_REMOTE_WRITE);
	fi_addr_t target = insert_name(pair[0], name_of(pair[1]));
	atexit(close_region_and_everything);
	signal(SIGSEGV, exit_at_once);
	POST(fi_inject_write(pair[0]->ep, "8 bytes", 8, target, region.address, region.key));
	drive_for(scaled(PROMPTLY));
	FAIL("the write never came");
}

TEST(closing_a_region_from_inside_an_access_fails, TESTS_SHM)
{
	join_peer(start_peer(write_to_a_page_that_faults, NULL));
}
