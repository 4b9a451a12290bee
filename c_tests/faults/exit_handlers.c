/* A signal handler calls exit, and the program's exit handlers close what the interrupted call uses. */
#include "support.h"

#include <signal.h>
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
