/* Operations that wait for a counter: FI_TRIGGER, and the domain's deferred work queue. */
#include "test.h"

#include <fcntl.h>
#include <rdma/fi_trigger.h>

#define CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_TRIGGER)
#define ACCESS (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct fid_cntr *new_counter(struct node *node)
{
	struct fi_cntr_attr attr = {.wait_obj = FI_WAIT_UNSPEC};
	struct fid_cntr *counter;
	OK(fi_cntr_open(node->domain, &attr, &counter, NULL));
	close_with_node(node, &counter->fid);
	return counter;
}

static void *at_threshold(struct fid_cntr *counter, size_t threshold)
{
	struct fi_triggered_context *context = buffer_of(sizeof *context);
	context->event_type = FI_TRIGGER_THRESHOLD;
	context->trigger.threshold = (struct fi_trigger_threshold){counter, threshold};
	return context;
}

static ssize_t send_triggered(struct node *from, fi_addr_t to, void *bytes, size_t len, void *context)
{
	struct iovec iov = {bytes, len};
	struct fi_msg msg = {.msg_iov = &iov, .iov_count = 1, .addr = to, .context = context};
	return fi_sendmsg(from->ep, &msg, FI_TRIGGER | FI_COMPLETION);
}

static void expect_word(struct node *node, uint64_t expected)
{
	uint64_t word = 0;
	POST(fi_recv(node->ep, &word, 8, NULL, FI_ADDR_UNSPEC, &word));
	AWAIT(node, &word);
	CHECK_EQ(word, expected);
}

TEST(sends_start_by_threshold_and_then_in_posting_order, .quick = true)
{
	static const size_t thresholds[] = {3, 1, 9, 2, 1}, order[] = {1, 4, 3, 0, 2};
	OPEN_PAIR(a, b, .caps = CAPS);
	struct fid_cntr *counter = new_counter(a);
	uint64_t words[5] = {0};
	void *contexts[5];
	for (size_t i = 0; i < 5; i++)
		OK(send_triggered(a, b->addr, &words[i], 8,
				  contexts[i] = at_threshold(counter, thresholds[i])));
	CHECK_QUIET(a);
	/* The data is read when the send starts. */
	for (size_t i = 0; i < 5; i++)
		words[i] = 100 + i;
	OK(fi_cntr_add(counter, 8));
	for (size_t i = 0; i < 5; i++) {
		if (i == 4) {
			OK(fi_cntr_adderr(counter, 1));
			CHECK_QUIET(a);
			OK(fi_cntr_set(counter, 9));
		}
		expect_word(b, 100 + order[i]);
		CHECK_EQ(AWAIT(a, contexts[order[i]]).flags, FI_MSG | FI_SEND);
	}
	OK(send_triggered(a, b->addr, words, 8, contexts[0] = at_threshold(counter, 9)));
	expect_word(b, 100);
	AWAIT(a, contexts[0]);
}

TEST(every_kind_of_operation_waits_on_an_alias_with_the_flag)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct fid_cntr *counter = new_counter(a);
	struct region region = new_region(b, 40, ACCESS);
	uint64_t *words = (uint64_t *)region.bytes, seven = 7, zero = 0, got[4] = {0};
	struct fid_ep *alias = NULL;
	void *context;
	OK(fi_ep_alias(a->ep, &alias, FI_TRANSMIT | FI_TRIGGER));
	words[1] = words[3] = 5;
#define NEXT (context = at_threshold(counter, 1))
#define WORD(index) b->addr, region.address + 8 * index, region.key
	OK(fi_write(alias, &seven, 8, NULL, WORD(0), NEXT));
	OK(fi_read(alias, &got[0], 8, NULL, WORD(1), NEXT));
	OK(fi_atomic(alias, &seven, 1, NULL, WORD(2), FI_UINT64, FI_SUM, NEXT));
	OK(fi_fetch_atomic(alias, &seven, 1, NULL, &got[1], NULL, WORD(3), FI_UINT64, FI_SUM, NEXT));
	OK(fi_compare_atomic(alias, &seven, 1, NULL, &zero, NULL, &got[2], NULL, WORD(4), FI_UINT64,
			     FI_CSWAP, NEXT));
	OK(fi_tsend(alias, &seven, 8, NULL, b->addr, 3, NEXT));
	POST(fi_trecv(b->ep, &got[3], 8, NULL, FI_ADDR_UNSPEC, 3, 0, got));
	CHECK_QUIET(a);
	CHECK(!words[0] && !words[2] && words[3] == 5 && !words[4]);
	CHECK_FILLED(got, sizeof got, 0);
	OK(fi_cntr_add(counter, 1));
	for (int i = 0; i < 6; i++)
		AWAIT(a, ANY_CONTEXT);
	AWAIT(b, got);
	CHECK(words[0] == 7 && words[2] == 7 && words[3] == 12 && words[4] == 7);
	CHECK(got[0] == 5 && got[1] == 5 && got[2] == 0 && got[3] == 7);
	OK(fi_close(&alias->fid));
}

TEST(an_arrival_forwards_itself_while_the_program_makes_no_call)
{
	struct node *relay = OPEN_NODE(.caps = CAPS, .progress = FI_PROGRESS_AUTO, .disabled = true);
	struct fid_cntr *arrivals = bind_counter(relay, FI_RECV);
	OK(fi_enable(relay->ep));
	struct node *origin = OPEN_NODE(.caps = CAPS);
	void *passing = buffer_of(MIB), *back = buffer_of(MIB), *forward = at_threshold(arrivals, 1);
	POST(fi_recv(relay->ep, passing, MIB, NULL, FI_ADDR_UNSPEC, passing));
	OK(send_triggered(relay, insert_name(relay, name_of(origin)), passing, MIB, forward));
	relay->paused = true;
	POST(fi_recv(origin->ep, back, MIB, NULL, FI_ADDR_UNSPEC, back));
	fi_addr_t to_relay = insert_name(origin, name_of(relay));
	POST(fi_send(origin->ep, pattern_of(MIB, 1), MIB, NULL, to_relay, origin));
	AWAIT(origin, back);
	AWAIT(origin, origin);
	CHECK_PATTERN(back, MIB, 1);
	relay->paused = false;
	AWAIT(relay, passing);
	AWAIT(relay, forward);
}

TEST(a_waiting_operation_can_be_cancelled_and_keeps_its_counter_open)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct fid_cntr *counter = new_counter(a);
	uint64_t words[] = {1, 2};
	void *cancelled = at_threshold(counter, 1), *kept = at_threshold(counter, 1);
	OK(send_triggered(a, b->addr, &words[0], 8, cancelled));
	OK(send_triggered(a, b->addr, &words[1], 8, kept));
	RETURNS(fi_close(&counter->fid), -FI_EBUSY);
	OK(fi_cancel(&a->ep->fid, cancelled));
	AWAIT_ERROR(a, cancelled, FI_ECANCELED);
	OK(fi_cntr_add(counter, 1));
	expect_word(b, 2);
	AWAIT(a, kept);
	/* Closing the endpoint drops this one, and so frees the counter. */
	OK(send_triggered(a, b->addr, words, 8, at_threshold(counter, 2)));
}

TEST(bad_triggers_are_refused_and_late_failures_reported)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct fid_cntr *counter = new_counter(a);
	struct fi_triggered_context *context = at_threshold(counter, 1);
	RETURNS(send_triggered(a, b->addr, a, 1, NULL), -FI_EINVAL);
	RETURNS(send_triggered(a, b->addr, a, 1, at_threshold(NULL, 1)), -FI_EINVAL);
	RETURNS(send_triggered(a, b->addr, a, 1, at_threshold(new_counter(b), 1)), -FI_EDOMAIN);
	context->event_type = FI_TRIGGER_XPU;
	RETURNS(send_triggered(a, b->addr, a, 1, context), -FI_EOPNOTSUPP);
	context->event_type = FI_TRIGGER_THRESHOLD;
	OK(send_triggered(a, b->addr, a, 1, context));
	OK(fi_av_remove(a->av, &b->addr, 1, 0));
	OK(fi_cntr_add(counter, 1));
	AWAIT_ERROR(a, context, FI_EINVAL);
}

static struct fi_deferred_work *work_at(struct fid_cntr *trigger, uint64_t threshold,
					struct fid_cntr *completion, enum fi_op_type type, void *op)
{
	struct fi_deferred_work *work = buffer_of(sizeof *work);
	*work = (struct fi_deferred_work){.threshold = threshold, .triggering_cntr = trigger,
					  .completion_cntr = completion, .op_type = type, .op.msg = op};
	return work;
}

static struct fi_deferred_work *queue(struct node *node, struct fi_deferred_work *work)
{
	OK(fi_control(&node->domain->fid, FI_QUEUE_WORK, work));
	return work;
}

TEST(deferred_work_of_every_kind_runs_as_a_chain, .quick = true)
{
	struct node *a = OPEN_NODE(.caps = CAPS, .disabled = true), *b = OPEN_NODE(.caps = CAPS);
	struct fid_cntr *own = bind_counter(a, FI_SEND | FI_RECV | FI_READ | FI_WRITE);
	struct fid_cntr *steps = new_counter(a), *last = new_counter(a);
	OK(fi_enable(a->ep));
	fi_addr_t peer = insert_name(a, name_of(b)), back = insert_name(b, name_of(a));
	struct region region = new_region(b, 8, ACCESS);
	uint64_t x = 0, y = 0, seen[3] = {0}, start = 10, step = 1;
	struct iovec x_iov = {&x, 8}, y_iov = {&y, 8}, seen_iov = {seen, 8};
	struct fi_ioc x_ioc = {&x, 1}, y_ioc = {&y, 1}, results[] = {{seen + 1, 1}, {seen + 2, 1}};
	struct fi_rma_iov target = {region.address, 8, region.key};
	struct fi_rma_ioc element = {region.address, 1, region.key};
	struct fi_msg_atomic add_y = {&y_ioc, NULL, 1, peer, &element, 1, FI_UINT64, FI_SUM, NULL, 0};
	struct fi_msg_atomic swap_y = add_y;
	swap_y.op = FI_CSWAP_LT;
	const struct {
		enum fi_op_type type;
		void *op;
	} chain[] = {
		{FI_OP_RECV, &(struct fi_op_msg){a->ep, {&x_iov, NULL, 1, FI_ADDR_UNSPEC, NULL, 0}, 0}},
		{FI_OP_TRECV, &(struct fi_op_tagged){a->ep, {&y_iov, NULL, 1, FI_ADDR_UNSPEC, 4, 0, NULL, 0}, 0}},
		{FI_OP_WRITE, &(struct fi_op_rma){a->ep, {&x_iov, NULL, 1, peer, &target, 1, NULL, 0}, 0}},
		{FI_OP_ATOMIC, &(struct fi_op_atomic){a->ep, add_y, 0}},
		{FI_OP_READ, &(struct fi_op_rma){a->ep, {&seen_iov, NULL, 1, peer, &target, 1, NULL, 0}, 0}},
		{FI_OP_FETCH_ATOMIC, &(struct fi_op_fetch_atomic){a->ep, add_y, {results, NULL, 1}, 0}},
		{FI_OP_COMPARE_ATOMIC, &(struct fi_op_compare_atomic){a->ep, swap_y, {results + 1, NULL, 1},
								      {&x_ioc, NULL, 1}, 0}},
		{FI_OP_TSEND, &(struct fi_op_tagged){a->ep, {&y_iov, NULL, 1, peer, 5, 0, NULL, 0}, 0}},
		{FI_OP_SEND, &(struct fi_op_msg){a->ep, {&seen_iov, NULL, 1, peer, NULL, 0}, 0}},
	};
	for (size_t i = 0; i < COUNT_OF(chain); i++)
		queue(a, work_at(steps, i, steps, chain[i].type, chain[i].op));
	queue(a, work_at(steps, 9, NULL, FI_OP_CNTR_SET, &(struct fi_op_cntr){last, 40}));
	queue(a, work_at(last, 40, NULL, FI_OP_CNTR_ADD, &(struct fi_op_cntr){last, 2}));

	POST(fi_inject(b->ep, &start, 8, back));
	POST(fi_tinject(b->ep, &step, 8, back, 4));
	WAIT_UNTIL(fi_cntr_read(last) == 42);
	expect_word(b, 11);
	POST(fi_trecv(b->ep, &start, 8, NULL, FI_ADDR_UNSPEC, 5, 0, &start));
	AWAIT(b, &start);
	CHECK(start == 1 && seen[1] == 11 && seen[2] == 12 && *(uint64_t *)region.bytes == 1);
	CHECK_EQ(fi_cntr_read(steps), 9);
	CHECK_EQ(fi_cntr_read(own), 0);
	CHECK_QUIET(a);
}

TEST(deferred_work_counts_errors_and_reports_to_the_endpoint_on_request)
{
	struct node *node = OPEN_NODE(.caps = CAPS, .disabled = true);
	struct fid_cntr *own = bind_counter(node, FI_SEND);
	struct fid_cntr *trigger = new_counter(node), *done = new_counter(node);
	OK(fi_enable(node->ep));
	uint64_t word = 6;
	struct fi_op_msg send = {node->ep, {&(struct iovec){&word, 8}, NULL, 1,
				 insert_name(node, name_of(node)), &word, 0}, FI_COMPLETION};
	queue(node, work_at(trigger, 2, done, FI_OP_SEND, &send));
	OK(fi_cntr_add(trigger, 1));
	CHECK_QUIET(node);
	OK(fi_cntr_adderr(trigger, 1));
	/* The counter is not bound to the endpoint, yet waiting on it makes the progress. */
	OK(fi_cntr_wait(done, 1, 1000 * scaled(WAIT_SECONDS)));
	AWAIT(node, &word);
	CHECK_EQ(fi_cntr_read(own), 1);
	expect_word(node, 6);
}

TEST(deferred_work_can_be_cancelled_and_flushed)
{
	struct node *node = OPEN_NODE(.caps = CAPS);
	struct fid *domain = &node->domain->fid;
	struct fid_cntr *first = new_counter(node), *second = new_counter(node);
	struct fid_cntr *sum = new_counter(node);
#define ADD(trigger, threshold, value) \
	work_at(trigger, threshold, NULL, FI_OP_CNTR_ADD, &(struct fi_op_cntr){sum, value})
	struct fi_deferred_work *cancelled = queue(node, ADD(first, 1, 1));
	queue(node, ADD(first, 1, 2));
	queue(node, ADD(first, 2, 4));
	struct fi_deferred_work *flushed = queue(node, ADD(second, 1, 8));
	OK(fi_control(domain, FI_CANCEL_WORK, cancelled));
	RETURNS(fi_control(domain, FI_CANCEL_WORK, cancelled), -FI_ENOENT);
	OK(fi_control(domain, FI_FLUSH_WORK, flushed));
	OK(fi_cntr_add(first, 1));
	OK(fi_cntr_add(second, 1));
	OK(fi_control(domain, FI_FLUSH_WORK, NULL));
	OK(fi_cntr_add(first, 1));
	CHECK_EQ(fi_cntr_read(sum), 2);

	struct fi_deferred_work *bad = ADD(first, 9, 1);
	bad->completion_cntr = sum;
	RETURNS(fi_control(domain, FI_QUEUE_WORK, bad), -FI_EINVAL);
	RETURNS(fi_control(domain, FI_QUEUE_WORK, ADD(NULL, 1, 1)), -FI_EINVAL);
	RETURNS(fi_control(domain, FI_QUEUE_WORK, work_at(first, 9, NULL, FI_OP_SEND, NULL)), -FI_EINVAL);
	RETURNS(fi_control(domain, FI_QUEUE_WORK, work_at(first, 9, NULL, 99, bad)), -FI_ENOSYS);
}

TEST(a_receive_waits_for_its_trigger_too)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct fid_cntr *counter = new_counter(b);
	uint64_t sent = 3, word = 0;
	struct fi_msg msg = {&(struct iovec){&word, 8}, NULL, 1, FI_ADDR_UNSPEC,
			     at_threshold(counter, 1), 0};
	OK(fi_recvmsg(b->ep, &msg, FI_TRIGGER | FI_COMPLETION));
	RETURNS(fi_recvmsg(b->ep, &msg, FI_TRIGGER | FI_MULTI_RECV), -FI_EBADFLAGS);
	POST(fi_inject(a->ep, &sent, 8, b->addr));
	CHECK_QUIET(b);
	OK(fi_cntr_add(counter, 1));
	CHECK(AWAIT(b, msg.context).len == 8 && word == 3);
}

TEST(more_than_the_endpoint_takes_at_once_still_start_in_order)
{
	enum { MANY = 10000 };
	OPEN_PAIR(a, b, .caps = CAPS);
	struct fid_cntr *counter = new_counter(a);
	struct region region = new_region(b, 8, ACCESS);
	uint64_t one = 1, *before = buffer_of(8 * MANY);
	struct fi_msg_atomic add = {&(struct fi_ioc){&one, 1}, NULL, 1, b->addr,
		&(struct fi_rma_ioc){region.address, 1, region.key}, 1, FI_UINT64, FI_SUM,
		at_threshold(counter, 1), 0};
	for (int i = 0; i < MANY; i++)
		OK(fi_fetch_atomicmsg(a->ep, &add, &(struct fi_ioc){before + i, 1}, NULL, 1,
				      FI_TRIGGER | FI_COMPLETION));
	OK(fi_cntr_add(counter, 1));
	for (int i = 0; i < MANY; i++)
		AWAIT(a, add.context);
	for (int i = 0; i < MANY; i++)
		CHECK_EQ(before[i], i);
}

TEST(deferred_work_that_fails_has_an_entry_and_counts_an_error)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct fid_cntr *done = new_counter(b);
	uint64_t word = 0;
	struct fi_op_msg receive = {b->ep, {&(struct iovec){&word, 4}, NULL, 1, FI_ADDR_UNSPEC, b, 0}, 0};
	struct fi_op_rma write = {b->ep, {&(struct iovec){&word, 8}, NULL, 1, a->addr,
					  &(struct fi_rma_iov){0, 8, 12345}, 1, a, 0}, 0};
	queue(b, work_at(done, 0, done, FI_OP_RECV, &receive));
	queue(b, work_at(done, 1, done, FI_OP_WRITE, &write));
	/* No context of the program's can name the library's record of the work. */
	OK(fi_cancel(&b->ep->fid, NULL));
	POST(fi_inject(a->ep, &word, 8, b->addr));
	AWAIT_ERROR(b, b, FI_ETRUNC);
	CHECK(AWAIT_END(b, a).err != 0);
	CHECK(fi_cntr_readerr(done) == 2 && fi_cntr_read(done) == 0);
}

TEST(a_counter_of_work_on_two_endpoints_is_freed_when_it_is_closed, .once = true)
{
	struct node *first = OPEN_NODE(.caps = CAPS);
	struct node *nodes[] = {first, OPEN_NODE(.caps = CAPS, .domain_of = first)};
	struct fid_cntr *never = new_counter(first), *done;
	int fd;
	OK(fi_cntr_open(first->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_FD}, &done, NULL));
	OK(fi_control(&done->fid, FI_GETWAIT, &fd));
	for (size_t i = 0; i < COUNT_OF(nodes); i++) {
		struct fi_op_msg receive = {.ep = nodes[i]->ep, .msg.addr = FI_ADDR_UNSPEC};
		queue(first, work_at(never, 1, done, FI_OP_RECV, &receive));
	}
	OK(fi_control(&first->domain->fid, FI_FLUSH_WORK, NULL));
	OK(fi_close(&done->fid));
	CHECK(fcntl(fd, F_GETFD) == -1 && errno == EBADF);
}
