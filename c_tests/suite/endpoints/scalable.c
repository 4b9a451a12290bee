#include "scalable.h"

#include <pthread.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_trigger.h>

BOTH_WAYS(every_transmit_context_reaches_every_named_receive_context, .quick = true)
{
	OPEN_SCALABLE_PAIR(a, b);
	for (size_t len = 8; len <= MIB; len *= 128 * KIB) {
		transfer_between_all(&a, &b, len);
		transfer_between_all(&b, &a, len);
	}
}

TEST(and_does_so_with_fewer_shards_than_contexts)
{
	setenv("FI_SEP_SHARDS", "2", 1);
	OPEN_SCALABLE_PAIR(a, b);
	transfer_between_all(&a, &b, 64 * KIB);
	transfer_between_all(&b, &a, 8);
}

BOTH_WAYS(a_sender_has_one_address_whichever_context_it_uses)
{
	OPEN_SCALABLE_PAIR(a, b, .caps = FI_DIRECTED_RECV | FI_SOURCE);
	char early[8], other[8];
	fi_addr_t own = insert_in_scalable(&b, name_of_scalable(&b));
	for (int i = 0; i < CONTEXTS * CONTEXTS; i++) {
		struct node *tx = a.tx[i / CONTEXTS], *rx = b.rx[i % CONTEXTS];
		POST(tagged_receive(rx, own, other, 8, 1, 0));
		POST(tagged_receive(rx, 0, early, 8, 1, 0));
		SEND(tx, rx->addr, 8, 1);
		SEND(tx, rx->addr, 8, 2);
		CHECK_EQ(AWAIT(rx, early).source, 0);
		AWAIT_ARRIVAL(rx, 2);
		POST(tagged_receive(rx, fi_rx_addr(0, 1, CONTEXT_BITS), early, 8, 2, 0));
		CHECK_EQ(AWAIT(rx, early).source, 0);
		OK(fi_cancel(i % 2 ? &b.sep->fid : &rx->ep->fid, other));
		AWAIT_ERROR(rx, other, FI_ECANCELED);
	}
}

static struct name chosen;

static void take_chosen_name(struct node *whole)
{
	OK(fi_setname(&whole->ep->fid, chosen.bytes, chosen.len));
}

BOTH_WAYS(a_new_name_is_that_of_every_context)
{
	struct node *former = OPEN_NODE();
	chosen = name_of(former);
	close_node(former);
	struct scalable a = OPEN_SCALABLE(), b = OPEN_SCALABLE(.before_enable = take_chosen_name);
	struct name name = name_of(b.rx[2]);
	CHECK(!memcmp(name.bytes, chosen.bytes, chosen.len));
	introduce(&a, &b);
	transfer_between_all(&a, &b, 8);
}

BOTH_WAYS(one_queue_serves_contexts_whose_own_are_never_read)
{
	OPEN_SCALABLE_PAIR(a, b);
	struct region region = new_region(b.owner, 8, REMOTE_ACCESS);
	b.owner->paused = true;
	for (int i = 0; i < CONTEXTS; i++)
		b.tx[i]->paused = true, b.rx[i]->paused = i != 2;
	TRANSFER(a.tx[1], b.rx[2], MIB);
	char *written = pattern_of(8, 1);
	POST(rma_write(a.tx[2], b.rx[1]->addr, written, 8, region.address, region.key, 0));
	AWAIT(a.tx[2], written);
	CHECK_PATTERN(region.bytes, 8, 1);
}

BOTH_WAYS(so_does_a_call_that_is_refused_and_repeated)
{
	enum { COUNT = 40000 };
	struct scalable a = OPEN_SCALABLE();
	struct region region = new_region(a.owner, sizeof(int), REMOTE_ACCESS);
	introduce(&a, &a);
	double deadline = now() + scaled(WAIT_SECONDS);
	for (int i = 1; i <= COUNT; i++)
		for (ssize_t result; (result = fi_inject_write(a.tx[1]->ep, &i, sizeof i, a.rx[2]->addr,
							       region.address, region.key));)
			CHECK(result == -FI_EAGAIN && now() < deadline);
	WAIT_UNTIL(*(volatile int *)region.bytes == COUNT);
}

static struct fid_eq *queues[2];

static void bind_events(struct node *whole)
{
	struct fid_eq **queue = &queues[!!queues[0]];
	OK(fi_eq_open(whole->fabric, &(struct fi_eq_attr){0}, queue, NULL));
	OK(fi_ep_bind(whole->ep, &(*queue)->fid, 0));
	close_with_node(whole, &(*queue)->fid);
}

BOTH_WAYS(members_of_a_group_may_each_use_another_context)
{
	OPEN_SCALABLE_PAIR(a, b, .caps = FI_COLLECTIVE, .before_enable = bind_events);
	struct scalable *all[] = {&a, &b};
	struct fid_mc *groups[2];
	for (int i = 0; i < 2; i++) {
		struct fi_av_set_attr attr = {.start_addr = FI_ADDR_NOTAVAIL, .end_addr = FI_ADDR_NOTAVAIL};
		struct fid_av_set *set;
		fi_addr_t parent, own = insert_in_scalable(all[i], name_of_scalable(all[i]));
		OK(fi_av_set(all[i]->av, &attr, &set, NULL));
		OK(fi_av_set_insert(set, i ? 0 : own));
		OK(fi_av_set_insert(set, i ? own : 0));
		OK(fi_av_set_addr(set, &parent));
		OK(fi_join_collective(all[i]->tx[i + 1]->ep, parent, set, 0, &groups[i], NULL));
		OK(fi_close(&set->fid));
	}
	for (int i = 0; i < 2; i++) {
		struct fi_eq_entry entry;
		RETURNS(RETRY(fi_eq_read(queues[i], &(uint32_t){0}, &entry, sizeof entry, 0)), sizeof entry);
	}
	for (int i = 0; i < 2; i++)
		POST(fi_barrier(all[i]->tx[2 - i]->ep, fi_mc_addr(groups[i]), all[i]));
	for (int i = 0; i < 2; i++) {
		AWAIT(all[i]->tx[2 - i], all[i]);
		OK(fi_close(&groups[i]->fid));
	}
}

BOTH_WAYS(a_receive_context_sees_only_its_own_messages_and_remote_data)
{
	OPEN_SCALABLE_PAIR(a, b);
	struct region region = new_region(b.owner, 8, REMOTE_ACCESS);
	SEND(a.tx[0], b.rx[2]->addr, 8, 1);
	AWAIT_ARRIVAL(b.rx[2], 1);
	CHECK_EQ(peek(b.rx[0], FI_ADDR_UNSPEC, 1, 0, 0, &region).err, FI_ENOMSG);
	RECEIVE(b.rx[2], 8, 1);
	POST(fi_inject_writedata(a.tx[1]->ep, "written", 8, 77, b.rx[1]->addr, region.address,
				 region.key));
	CHECK_EQ(AWAIT(b.rx[1], NULL).data, 77);
	CHECK(!strcmp(region.bytes, "written"));
}

BOTH_WAYS(a_closed_context_gives_its_memory_back_and_can_be_reopened)
{
	OPEN_SCALABLE_PAIR(a, b);
	char posted[8] = "", *large = buffer_of(8 * MIB);
	TRANSFER(a.tx[0], b.rx[0], 8);
	POST(tagged_receive(b.rx[1], FI_ADDR_UNSPEC, posted, 8, 1, 0));
	close_context(b.rx[1]);
	POST(fi_tinject(a.tx[1]->ep, pattern_of(8, 1), 8, b.rx[1]->addr, 1));
	close_context(a.tx[1]);
	TRANSFER(a.tx[0], b.rx[0], 8);
	CHECK_FILLED(posted, 8, 0);
	open_context(&b, b.rx[1], 1, FI_RECV);
	RECEIVE(b.rx[1], 8, 1);

	/* Its bytes are still at the sender, so the message must go with the context. */
	POST(tagged_send(a.tx[2], b.rx[2]->addr, large, 8 * MIB, 2, 0));
	AWAIT_ARRIVAL(b.rx[2], 2);
	close_context(a.tx[2]);
	WAIT_UNTIL(peek(b.rx[2], FI_ADDR_UNSPEC, 2, 0, 0, large).err == FI_ENOMSG);
	TRANSFER(a.tx[0], b.rx[2], 8);
}

BOTH_WAYS(a_closed_context_starts_nothing_and_reads_into_nothing)
{
	OPEN_SCALABLE_PAIR(a, b);
	struct region region = new_region(b.owner, 8, REMOTE_ACCESS);
	struct fid_cntr *counter;
	struct fi_triggered_context triggers[2];
	char read[8] = "";
	OK(fi_cntr_open(a.owner->domain, &(struct fi_cntr_attr){0}, &counter, NULL));
	TRANSFER(a.tx[0], b.rx[0], 8);
	for (int i = 0; i < 2; i++) {
		triggers[i] = (struct fi_triggered_context){.event_type = FI_TRIGGER_THRESHOLD,
							    .trigger.threshold = {counter, 1}};
		struct fi_msg_tagged message = {.addr = b.rx[0]->addr, .tag = i, .context = &triggers[i]};
		OK(fi_tsendmsg(a.tx[i]->ep, &message, FI_TRIGGER));
	}
	close_context(a.tx[0]);
	OK(fi_cntr_add(counter, 1));
	AWAIT(a.tx[1], &triggers[1]);
	AWAIT_ARRIVAL(b.rx[0], 1);
	CHECK_EQ(peek(b.rx[0], FI_ADDR_UNSPEC, 0, 0, 0, read).err, FI_ENOMSG);
	OK(fi_close(&counter->fid));

	fill_pattern(region.bytes, 8, 1);
	OK(rma_read(a.tx[1], b.rx[0]->addr, read, 8, region.address, region.key, 0));
	close_context(a.tx[1]);
	CHECK_QUIET(a.tx[1]);
	CHECK_FILLED(read, 8, 0);
}

BOTH_WAYS(a_write_takes_nothing_from_a_context_that_has_closed)
{
	/* Or the write would be over before the call returns. */
	setenv("FI_SHM_DISABLE_CMA", "1", 1);
	OPEN_SCALABLE_PAIR(a, b);
	struct region region = new_region(b.owner, MIB, REMOTE_ACCESS);
	char *written = buffer_of(MIB);
	TRANSFER(a.tx[0], b.rx[0], 8);
	OK(rma_write(a.tx[1], b.rx[0]->addr, written, MIB, region.address, region.key, 0));
	close_context(a.tx[1]);
	memset(written, 0xee, MIB);
	drive_for(scaled(0.05));
	CHECK(!memchr(region.bytes, 0xee, MIB));
}

BOTH_WAYS(a_closed_context_leaves_its_write_to_a_target_that_is_away, TESTS_SHM)
{
	OPEN_SCALABLE_PAIR(a, b);
	struct region region = new_region(b.owner, 64 * KIB, REMOTE_ACCESS);
	char *written = pattern_of(64 * KIB, 1);
	TRANSFER(a.tx[0], b.rx[0], 8);
	OK(rma_write(a.tx[1], b.rx[0]->addr, written, 64 * KIB, region.address, region.key, 0));
	close_context(a.tx[1]);
	memset(written, 0xee, 64 * KIB);
	for (double end = now() + 0.03; now() < end;)
		RETURNS(fi_cq_read(a.tx[0]->tx_cq, NULL, 0), -FI_EAGAIN);
	TRANSFER(a.tx[0], b.rx[0], 8);
	CHECK_PATTERN(region.bytes, 64 * KIB, 1);
}

BOTH_WAYS(contexts_have_their_own_flags_and_misuse_is_refused)
{
	struct scalable a = OPEN_SCALABLE();
	struct fid_ep *ep;
	struct fi_tx_attr attr = {.op_flags = FI_DELIVERY_COMPLETE};
	uint64_t flags = FI_TRANSMIT;
	char byte;
	RETURNS(fi_tx_context(a.sep, CONTEXTS, NULL, &ep, NULL), -FI_EINVAL);
	RETURNS(fi_rx_context(a.sep, -1, NULL, &ep, NULL), -FI_EINVAL);
	RETURNS(fi_rx_context(a.sep, 0, NULL, &ep, NULL), -FI_EINVAL);
	RETURNS(fi_close(&a.sep->fid), -FI_EBUSY);
	RETURNS(fi_inject(a.sep, "x", 1, 0), -FI_EOPNOTSUPP);
	RETURNS(fi_inject(a.rx[0]->ep, "x", 1, 0), -FI_EOPNOTSUPP);
	RETURNS(fi_recv(a.tx[0]->ep, &byte, 1, NULL, 0, NULL), -FI_EOPNOTSUPP);

	close_context(a.tx[0]);
	OK(fi_tx_context(a.sep, 0, &attr, &a.tx[0]->ep, NULL));
	CHECK_EQ(attr.inject_size, a.owner->info->tx_attr->inject_size);
	OK(fi_control(&a.tx[0]->ep->fid, FI_GETOPSFLAG, &flags));
	CHECK_EQ(flags, FI_DELIVERY_COMPLETE);

	a.owner->info->ep_attr->rx_ctx_cnt = a.owner->info->domain_attr->max_ep_rx_ctx + 1;
	RETURNS(fi_scalable_ep(a.owner->domain, a.owner->info, &ep, NULL), -FI_EINVAL);
}

struct lane {
	struct node *tx, *rx;
};

static void await_one(struct fid_cq *cq)
{
	struct fi_cq_tagged_entry entry;
	RETURNS(RETRY(fi_cq_read(cq, &entry, 1)), 1);
}

static void *use_lane(void *argument)
{
	struct lane *lane = argument;
	for (uint64_t round = 0; round < 200; round++) {
		uint64_t sent = round ^ lane->rx->addr, received = 0;
		POST(fi_recv(lane->rx->ep, &received, 8, NULL, FI_ADDR_UNSPEC, NULL));
		POST(fi_send(lane->tx->ep, &sent, 8, NULL, lane->rx->addr, NULL));
		await_one(lane->tx->tx_cq);
		await_one(lane->rx->rx_cq);
		CHECK_EQ(received, sent);
	}
	return NULL;
}

BOTH_WAYS(a_thread_for_each_context)
{
	struct scalable a = OPEN_SCALABLE();
	struct lane lanes[CONTEXTS];
	pthread_t threads[CONTEXTS];
	introduce(&a, &a);
	for (int i = 0; i < CONTEXTS; i++) {
		lanes[i] = (struct lane){a.tx[i], a.rx[i]};
		OK(pthread_create(&threads[i], NULL, use_lane, &lanes[i]));
	}
	for (int i = 0; i < CONTEXTS; i++)
		OK(pthread_join(threads[i], NULL));
}
