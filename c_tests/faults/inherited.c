/* What a forked child may do with its parent's objects. */
#include "support.h"

#include <pthread.h>
#include <stdatomic.h>

#define CAPS (FI_TAGGED | FI_RMA)

static struct node *target;
static struct region region;
static struct fid_cntr *counter;
static struct fid_eq *events;
static struct fid_av *shared_vector;
static atomic_bool stop;

static void open_extras(struct node *node)
{
	char name[32];
	snprintf(name, sizeof name, "inherited %d", getpid());
	target = node;
	region = new_region(node, MIB, FI_REMOTE_WRITE);
	OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){0}, &counter, NULL));
	OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &events, NULL));
	OK(fi_av_open(node->domain, &(struct fi_av_attr){.name = name}, &shared_vector, NULL));
	close_with_node(node, &counter->fid);
	close_with_node(node, &events->fid);
	close_with_node(node, &shared_vector->fid);
}

/* Between them, these keep every lock of the target's objects busy. */
static void *write_to_target(void *argument)
{
	struct node *writer = argument;
	struct fi_cq_tagged_entry entry;
	for (char *bytes = pattern_of(MIB, 1); !stop;) {
		ssize_t result = rma_write(writer, target->addr, bytes, MIB, region.address, region.key, 0);
		if (result == -FI_EAGAIN)
			continue;
		OK(result);
		RETURNS(fi_cq_sread(writer->tx_cq, &entry, 1, NULL, -1), 1);
	}
	return NULL;
}

static void *use_target(void *unused)
{
	struct fi_cq_tagged_entry entry;
	for (struct name name = name_of(target); !stop;) {
		fi_addr_t addr;
		RETURNS(fi_cq_read(target->rx_cq, &entry, 1), -FI_EAGAIN);
		OK(fi_cntr_add(counter, 1));
		RETURNS(fi_av_insert(shared_vector, name.bytes, 1, &addr, 0, NULL), 1);
		OK(fi_av_remove(shared_vector, &addr, 1, 0));
		CHECK(*fi_tostr(&target->info->caps, FI_TYPE_CAPS));
	}
	return unused;
}

static void call_and_close_everything(struct peer parent, void *unused)
{
	(void)parent, (void)unused;
	struct fi_cq_tagged_entry entry;
	struct name name = {.len = sizeof name.bytes};
	struct fid *queue = &target->rx_cq->fid;
	struct fid_mr *mr;
	uint32_t kind;
	RETURNS(fi_cq_read(target->rx_cq, &entry, 1), -FI_EOPBADSTATE);
	RETURNS(fi_cq_sread(target->rx_cq, &entry, 1, NULL, -1), -FI_EOPBADSTATE);
	RETURNS(fi_trywait(target->fabric, &queue, 1), -FI_EOPBADSTATE);
	RETURNS(fi_cntr_wait(counter, UINT64_MAX, -1), -FI_EOPBADSTATE);
	RETURNS(fi_eq_sread(events, &kind, &entry, sizeof entry, -1, 0), -FI_EOPBADSTATE);
	RETURNS(fi_av_lookup(shared_vector, 0, name.bytes, &name.len), -FI_EOPBADSTATE);
	RETURNS(fi_tinject(target->ep, "", 1, 0, 1), -FI_EOPBADSTATE);
	RETURNS(fi_mr_reg(target->domain, &kind, 4, FI_REMOTE_READ, 0, 99, 0, &mr, NULL),
		-FI_EOPBADSTATE);
	CHECK(*fi_tostr(&target->info->caps, FI_TYPE_CAPS));

	struct fid *all[] = {&region.mr->fid, &target->ep->fid, &shared_vector->fid, &events->fid,
			     &counter->fid, queue, &target->av->fid, &target->domain->fid,
			     &target->fabric->fid};
	for (size_t i = 0; i < COUNT_OF(all); i++)
		OK(fi_close(all[i]));
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
}

TEST(no_call_hangs_whatever_other_threads_held_at_the_fork, .seconds = 90)
{
	OPEN_PAIR(a, b, .caps = CAPS, .threading = FI_THREAD_SAFE, .progress = FI_PROGRESS_AUTO,
		  .wait = FI_WAIT_FD);
	pthread_t writer, user;
	open_extras(b);
	a->paused = b->paused = true;
	OK(pthread_create(&writer, NULL, write_to_target, a));
	OK(pthread_create(&user, NULL, use_target, NULL));
	for (int i = 0; i < 40; i++)
		join_peer(start_peer(call_and_close_everything, NULL));
	stop = true;
	OK(pthread_join(writer, NULL));
	OK(pthread_join(user, NULL));
	a->paused = b->paused = false;
	CHECK_PATTERN(region.bytes, MIB, 1);
	TRANSFER(a, b, MIB);
}

static void carry_on(struct peer parent, void *argument)
{
	struct node *inherited = argument;
	struct fi_cq_tagged_entry entry;
	char *received = buffer_of(8);
	struct fid_ep *old = inherited->ep;
	OK(fi_endpoint(inherited->domain, inherited->info, &inherited->ep, NULL));
	OK(fi_ep_bind(inherited->ep, &inherited->av->fid, 0));
	OK(fi_ep_bind(inherited->ep, &inherited->rx_cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(inherited->ep));
	OK(tagged_receive(inherited, FI_ADDR_UNSPEC, received, 8, 1, 0));
	struct name name = name_of(inherited);
	TELL(parent, name);
	RETURNS(fi_cq_sread(inherited->rx_cq, &entry, 1, NULL, -1), 1);
	CHECK_PATTERN(received, 8, 1);
	barrier(parent);

	struct fid *all[] = {&inherited->ep->fid, &old->fid, &inherited->rx_cq->fid,
			     &inherited->av->fid, &inherited->domain->fid, &inherited->fabric->fid};
	for (size_t i = 0; i < COUNT_OF(all); i++)
		OK(fi_close(all[i]));
}

TEST(the_child_of_a_lone_thread_may_go_on_with_the_domain, .quick = true,
     ONLY_ON("hybrid tcp shm", "a device's context does not survive a fork"))
{
	struct node *node = OPEN_NODE(.wait = FI_WAIT_FD);
	struct peer child = start_peer(carry_on, node);
	struct name name;
	HEAR(child, name);
	SEND(node, insert_name(node, name), 8, 1);
	barrier(child);
	join_peer(child);
}
