/* XPU triggers for a device. The host writes the variables, as no kernel is compiled here. */
#include "gpu.h"

#include <rdma/fi_trigger.h>

#define WITH_TRIGGERS \
	.caps = GPU_CAPS | FI_TRIGGER | FI_XPU_TRIGGER, .edit_hints = accept_device_regions

static int query(struct node *node, int device)
{
	struct fi_trigger_xpu xpu = {.iface = IFACE, .device.cuda = device};
	return fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_XPU_TRIGGER, &xpu,
			 &(size_t){sizeof xpu});
}

/* The device's memory gets its data only after the send is queued. */
static void send_on_trigger(struct node *a, struct node *b, struct memory *from, size_t len)
{
	struct fi_trigger_var var = {0};
	struct fi_triggered_context context = {FI_TRIGGER_XPU,
		{.xpu = {.count = 1, .iface = IFACE, .device.cuda = from->device, .var = &var}}};
	struct fi_msg msg = {&(struct iovec){from->bytes, len}, &from->desc, 1, b->addr, &context, 0};
	void *to = buffer_of(len);
	OK(fi_sendmsg(a->ep, &msg, FI_TRIGGER | FI_COMPLETION));
	POST(fi_recv(b->ep, to, len, NULL, FI_ADDR_UNSPEC, to));
	CHECK_QUIET(b);
	put_pattern(from, len, len);
	a->paused = true;
	__atomic_store_n((uint64_t *)var.addr, var.value.val64, __ATOMIC_RELEASE);
	AWAIT(b, to);
	CHECK_PATTERN(to, len, len);
	a->paused = false;
	AWAIT(a, &context);
}

TEST(device_memory_leaves_when_a_pinned_variable_is_written)
{
	OPEN_PAIR(a, b, WITH_TRIGGERS);
	struct memory from = registered(a, DEVICE, MIB);
	long allocations = calls_of("cuMemHostAlloc");
	send_on_trigger(a, b, &from, 8);
	send_on_trigger(a, b, &from, MIB);
	CHECK_RECORD(calls_of("cuMemHostAlloc") == allocations + 1);
	RETURNS(query(a, 99), -FI_EOPNOTSUPP);
}

#if ON_CUDA
TEST(a_query_before_a_ban_lets_triggers_work_under_it)
{
	need_gdrcopy();
	accept_bans_without_rdma();
	OPEN_PAIR(a, b, WITH_TRIGGERS);
	struct memory from = registered(a, DEVICE, MIB);
	OK(set_flag(&a->ep->fid, FI_OPT_CUDA_API_PERMITTED, false));
	RETURNS(query(a, from.device), -FI_EPERM);
	OK(query(b, from.device));
	long before = forbidden_calls();
	send_on_trigger(a, b, &from, 64 * KIB);
	CHECK_EQ(forbidden_calls(), before);
}
#endif
