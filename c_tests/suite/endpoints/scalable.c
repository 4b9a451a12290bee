#include "test.h"

#include <pthread.h>
#include <rdma/fi_trigger.h>

enum { CONTEXTS = 3, CONTEXT_BITS = 2 };

/* Each context stands in for the endpoint of a node, whose queue it uses. */
struct scalable {
	struct node *owner, *tx[CONTEXTS], *rx[CONTEXTS];
	struct fid_ep *sep;
	struct fid_av *av;
};

static void ask_for_contexts(struct fi_info *hints)
{
	hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_TRIGGER | FI_NAMED_RX_CTX;
	hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = CONTEXTS;
}

static void close_context(struct node *node)
{
	OK(fi_close(&node->ep->fid));
	node->ep = NULL;
}

static void open_context(struct scalable *own, struct node *node, int index, uint64_t side)
{
	if (side == FI_RECV)
		OK(fi_rx_context(own->sep, index, NULL, &node->ep, NULL));
	else
		OK(fi_tx_context(own->sep, index, NULL, &node->ep, NULL));
	RETURNS(fi_enable(node->ep), -FI_ENOCQ);
	OK(fi_ep_bind(node->ep, &node->tx_cq->fid, side));
	OK(fi_enable(node->ep));
}

static struct scalable open_scalable(void)
{
	struct node_spec spec = {.edit_hints = ask_for_contexts, .disabled = true,
				 .threading = FI_THREAD_COMPLETION};
	struct scalable own = {.owner = open_node(&spec)};
	spec.domain_of = own.owner;
	OK(fi_av_open(own.owner->domain, &(struct fi_av_attr){.rx_ctx_bits = CONTEXT_BITS}, &own.av,
		      NULL));
	OK(fi_scalable_ep(own.owner->domain, own.owner->info, &own.sep, NULL));
	close_with_node(own.owner, &own.av->fid);
	close_with_node(own.owner, &own.sep->fid);
	OK(fi_scalable_ep_bind(own.sep, &own.av->fid, 0));
	OK(fi_enable(own.sep));
	for (int i = 0; i < CONTEXTS; i++) {
		close_context(own.tx[i] = open_node(&spec));
		close_context(own.rx[i] = open_node(&spec));
		open_context(&own, own.tx[i], i, FI_TRANSMIT);
		open_context(&own, own.rx[i], i, FI_RECV);
	}
	return own;
}

/* Gives each receive context of `to` its address at `from`. */
static void introduce(struct scalable *from, struct scalable *to)
{
	struct name name = {.len = sizeof name.bytes};
	fi_addr_t addr;
	OK(fi_getname(&to->sep->fid, name.bytes, &name.len));
	RETURNS(fi_av_insert(from->av, name.bytes, 1, &addr, 0, NULL), 1);
	for (int i = 0; i < CONTEXTS; i++)
		to->rx[i]->addr = fi_rx_addr(addr, i, CONTEXT_BITS);
}

#define OPEN_SCALABLE_PAIR(a, b) \
	struct scalable a = open_scalable(), b = open_scalable(); \
	introduce(&a, &b)

TEST(every_transmit_context_reaches_every_named_receive_context, .quick = true)
{
	OPEN_SCALABLE_PAIR(a, b);
	for (int from = 0; from < CONTEXTS; from++)
		for (int to = 0; to < CONTEXTS; to++) {
			TRANSFER(a.tx[from], b.rx[to], 8);
			TRANSFER(a.tx[from], b.rx[to], MIB);
		}
}

TEST(a_receive_context_sees_only_its_own_messages_and_remote_data)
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

TEST(a_closed_context_gives_its_memory_back_and_can_be_reopened)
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

TEST(a_closed_context_starts_nothing_and_reads_into_nothing)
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

TEST(a_write_takes_nothing_from_a_context_that_has_closed)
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

TEST(a_closed_context_leaves_its_write_to_a_target_that_is_away, TESTS_SHM)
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

TEST(contexts_have_their_own_flags_and_misuse_is_refused)
{
	struct scalable a = open_scalable();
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

TEST(a_thread_for_each_context)
{
	struct scalable a = open_scalable();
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
