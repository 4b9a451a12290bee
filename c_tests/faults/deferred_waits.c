/* Waiting on the counter that deferred work ends in makes all the progress that leads up to it. */
#include "../suite/objects/place.h"

#include <rdma/fi_trigger.h>

#define CAPS (FI_TAGGED | FI_TRIGGER)

/* Queues the work to follow a message to a new endpoint, and waits on `result` alone. */
static void check_reached(struct node *host, struct fi_deferred_work work, struct fid_cntr *result)
{
	struct node *door = OPEN_NODE(.caps = CAPS, .domain_of = host, .disabled = true);
	struct node *caller = OPEN_NODE(.progress = FI_PROGRESS_AUTO);
	work.triggering_cntr = bind_counter(door, FI_RECV);
	work.threshold = 1;
	OK(fi_enable(door->ep));
	OK(fi_control(&host->domain->fid, FI_QUEUE_WORK, &work));
	OK(fi_trecv(door->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, door));
	host->paused = door->paused = true;
	POST(fi_tsend(caller->ep, NULL, 0, NULL, insert_name(caller, name_of(door)), 1, caller));
	OK(fi_cntr_wait(result, 1, long_timeout()));
	door->paused = false;
	AWAIT(caller, caller);
	AWAIT(door, door);
	CLOSE(result);
}

TEST(a_counter_that_the_work_adds_to)
{
	struct node *host = OPEN_NODE(.caps = CAPS);
	struct fi_op_cntr add = {OPEN(cntr, host->domain), 1};
	check_reached(host, (struct fi_deferred_work){.op_type = FI_OP_CNTR_ADD, .op.cntr = &add}, add.cntr);
}

TEST(the_completion_counter_of_a_send_on_another_endpoint)
{
	struct node *host = OPEN_NODE(.caps = CAPS);
	struct fi_op_tagged send = {host->ep, {.addr = insert_name(host, name_of(host))}, 0};
	struct fi_deferred_work work = {.op_type = FI_OP_TSEND, .op.tagged = &send,
					.completion_cntr = OPEN(cntr, host->domain)};
	check_reached(host, work, work.completion_cntr);
}
