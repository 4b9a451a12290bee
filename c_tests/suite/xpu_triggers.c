/* Transfers that start when a variable is written. Host threads stand in for the device. */
#include "test.h"

#include <dirent.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_trigger.h>

#define CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_TRIGGER | FI_XPU_TRIGGER)
#define FLAGS (FI_TRIGGER | FI_COMPLETION)

struct trigger {
	struct fi_triggered_context context;
	struct fi_trigger_var var[2];
};

static struct trigger *new_trigger(void)
{
	struct trigger *trigger = buffer_of(sizeof *trigger);
	trigger->context.event_type = FI_TRIGGER_XPU;
	trigger->context.trigger.xpu =
		(struct fi_trigger_xpu){.count = 2, .iface = FI_HMEM_SYSTEM, .var = trigger->var};
	return trigger;
}

static void fire(struct trigger *trigger)
{
	struct fi_trigger_var *var = trigger->var;
	CHECK(trigger->context.trigger.xpu.count == 1 && var->datatype == FI_UINT64 && var->count == 1);
	__atomic_store_n((uint64_t *)var->addr, var->value.val64, __ATOMIC_RELEASE);
}

static ssize_t send_on(struct trigger *trigger, struct node *from, struct node *to, void *bytes,
		       size_t len)
{
	struct fi_msg msg = {&(struct iovec){bytes, len}, NULL, 1, to->addr, trigger, 0};
	return fi_sendmsg(from->ep, &msg, FLAGS);
}

static struct trigger *queue_word(struct node *from, struct node *to, uint64_t word)
{
	struct trigger *trigger = new_trigger();
	OK(send_on(trigger, from, to, memcpy(buffer_of(8), &word, 8), 8));
	return trigger;
}

static uint64_t next_word(struct node *node)
{
	uint64_t word;
	POST(fi_recv(node->ep, &word, 8, NULL, FI_ADDR_UNSPEC, &word));
	AWAIT(node, &word);
	return word;
}

TEST(every_transfer_runs_with_no_call_from_the_program, .quick = true)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct region region = new_region(b, 2 * MIB, FI_REMOTE_READ | FI_REMOTE_WRITE);
	char *out = buffer_of(MIB), *in = buffer_of(MIB), *tagged = buffer_of(MIB), *read = buffer_of(64);
	uint64_t five = 5, *sum = (uint64_t *)(region.bytes + MIB + 64);
	struct iovec whole = {out, MIB};
	struct trigger *t[5];
	for (int i = 0; i < 5; i++)
		t[i] = new_trigger();
	OK(send_on(t[0], a, b, out, MIB));
	OK(fi_tsendmsg(a->ep, &(struct fi_msg_tagged){&whole, NULL, 1, b->addr, 7, 0, t[1], 0}, FLAGS));
	OK(fi_writemsg(a->ep, &(struct fi_msg_rma){&whole, NULL, 1, b->addr,
		&(struct fi_rma_iov){region.address, MIB, region.key}, 1, t[2], 9}, FLAGS | FI_REMOTE_CQ_DATA));
	OK(fi_readmsg(a->ep, &(struct fi_msg_rma){&(struct iovec){read, 64}, NULL, 1, b->addr,
		&(struct fi_rma_iov){region.address + MIB, 64, region.key}, 1, t[3], 0}, FLAGS));
	OK(fi_atomicmsg(a->ep, &(struct fi_msg_atomic){&(struct fi_ioc){&five, 1}, NULL, 1, b->addr,
		&(struct fi_rma_ioc){region.address + MIB + 64, 1, region.key}, 1, FI_UINT64, FI_SUM,
		t[4], 0}, FLAGS));
	POST(fi_recv(b->ep, in, MIB, NULL, FI_ADDR_UNSPEC, in));
	POST(fi_trecv(b->ep, tagged, MIB, NULL, FI_ADDR_UNSPEC, 7, 0, tagged));
	CHECK_QUIET(a);
	CHECK_QUIET(b);
	a->paused = true;
	fill_pattern(out, MIB, 1);
	fill_pattern(region.bytes + MIB, 64, 2);
	for (int i = 0; i < 5; i++)
		fire(t[i]);
	AWAIT(b, in);
	AWAIT(b, tagged);
	CHECK_EQ(AWAIT(b, ANY_CONTEXT).data, 9);
	WAIT_UNTIL(*sum == 5);
	CHECK_PATTERN(in, MIB, 1);
	CHECK_PATTERN(tagged, MIB, 1);
	CHECK_PATTERN(region.bytes, MIB, 1);
	a->paused = false;
	for (int i = 0; i < 5; i++)
		AWAIT(a, t[i]);
	CHECK_PATTERN(read, 64, 2);
}

TEST(triggers_written_in_order_start_in_order)
{
	enum { MANY = 1500 };
	OPEN_PAIR(a, b, .caps = CAPS);
	static struct trigger *triggers[MANY];
	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < MANY; i++)
			triggers[i] = queue_word(a, b, i);
		for (int i = 0; i < MANY; i++)
			fire(triggers[i]);
		for (int i = 0; i < MANY; i++) {
			CHECK_EQ(next_word(b), i);
			AWAIT(a, triggers[i]);
		}
	}
}

TEST(a_trigger_may_overtake_one_that_is_then_cancelled, .quick = true)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	bool any_order = false;
	OK(fi_getopt(&a->ep->fid, FI_OPT_ENDPOINT, FI_OPT_XPU_TRIGGER_ANY_ORDER, &any_order,
		     &(size_t){sizeof any_order}));
	CHECK(any_order);
	struct trigger *first = queue_word(a, b, 1), *second = queue_word(a, b, 2);
	fire(second);
	CHECK_EQ(next_word(b), 2);
	AWAIT(a, second);
	OK(fi_cancel(&a->ep->fid, first));
	AWAIT_ERROR(a, first, FI_ECANCELED);
	/* A late write starts neither the cancelled transfer nor a newer one. */
	queue_word(a, b, 3);
	fire(first);
	CHECK_QUIET(a);
	TRANSFER(a, b, 8);
}

static int watchers(void)
{
	DIR *tasks = opendir("/proc/self/task");
	int count = 0;
	for (struct dirent *task; (task = readdir(tasks));) {
		char path[300], name[32] = "";
		snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
		FILE *file = fopen(path, "r");
		if (!file)
			continue;
		count += fgets(name, sizeof name, file) && strcmp(name, "weft-trigger\n") == 0;
		fclose(file);
	}
	closedir(tasks);
	return count;
}

TEST(the_watcher_runs_only_while_triggers_are_pending)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	for (int round = 0; round < 2; round++) {
		WAIT_UNTIL(watchers() == 0);
		struct trigger *trigger = queue_word(a, b, round);
		WAIT_UNTIL(watchers() == 1);
		drive_for(0.2);
		fire(trigger);
		CHECK_EQ(next_word(b), round);
		AWAIT(a, trigger);
	}
	queue_word(a, b, 2);
	close_node(a);
	WAIT_UNTIL(watchers() == 0);
}

TEST(the_option_describes_the_variables_and_bad_requests_are_refused)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct trigger *trigger = new_trigger();
	struct fi_trigger_xpu *xpu = &trigger->context.trigger.xpu;
#define QUERY(node) \
	fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_XPU_TRIGGER, xpu, &(size_t){sizeof *xpu})
	OK(QUERY(a));
	CHECK(xpu->count == 1 && xpu->var->datatype == FI_UINT64 && xpu->var->count == 1);
	*xpu = (struct fi_trigger_xpu){.iface = FI_HMEM_SYSTEM};
	RETURNS(send_on(trigger, a, b, a, 1), -FI_ETOOSMALL);
	OK(QUERY(a));
	CHECK_EQ(xpu->count, 1);
	RETURNS(send_on(trigger, a, b, a, 1), -FI_EINVAL);
	*xpu = (struct fi_trigger_xpu){.count = 1, .iface = FI_HMEM_ZE, .var = trigger->var};
	RETURNS(QUERY(a), -FI_EOPNOTSUPP);
	RETURNS(send_on(trigger, a, b, a, 1), -FI_EOPNOTSUPP);
	xpu->iface = FI_HMEM_SYSTEM;
	RETURNS(QUERY(OPEN_NODE()), -FI_EOPNOTSUPP);
}

TEST(the_capability_is_offered_only_on_request_and_up_to_version_2_6)
{
	struct fi_info *hints = hints_for(&(struct node_spec){.caps = CAPS}), *info;
	OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	CHECK(info->caps & info->tx_attr->caps & FI_XPU_TRIGGER);
	fi_freeinfo(info);
	CHECK(fi_getinfo(FI_VERSION(2, 7), NULL, NULL, 0, hints, &info) < 0);
	hints->caps = 0;
	OK(fi_getinfo(FI_VERSION(2, 6), NULL, NULL, 0, hints, &info));
	CHECK_EQ(info->caps & FI_XPU_TRIGGER, 0);
	fi_freeinfo(info);
	fi_freeinfo(hints);
}
