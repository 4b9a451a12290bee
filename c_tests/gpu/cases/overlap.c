/* Progress goes on while a device copies, and a message costs a known number of driver calls. */
#include "gpu.h"

/* With copies stalled, a call that waited for one would never return. */
static void check_progress(struct node *waiting, const char *copy, long before)
{
	WAIT_UNTIL(calls_of(copy) > before);
	for (int round = 0; round < 100; round++)
		drive();
	CHECK(!take_completion(waiting, ANY_CONTEXT, &(struct completion){0}));
	standin_stall_copies(false);
}

static long stall(const char *copy)
{
	standin_stall_copies(true);
	return calls_of(copy);
}

#define FOR_EACH_PROTOCOL(len) for (size_t len = 8; len <= 2 * MIB && (note("%zu bytes", len), true); len *= 64)

TEST(a_message_waits_for_no_copy)
{
	stage_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory host = registered(a, HOST, 2 * MIB), device = registered(b, DEVICE, 2 * MIB);
	TRANSFER(a, b, 8);
	FOR_EACH_PROTOCOL(len) {
		put_pattern(&host, len, len);
		long before = stall(TO_DEVICE);
		post_move(a, &host, b, &device, len);
		check_progress(b, TO_DEVICE, before);
		AWAIT(b, &device);
		AWAIT(a, &host);
		CHECK_MEMORY(&device, len, len);

		put_pattern(&device, len, len + 1);
		before = stall(TO_HOST);
		post_move(b, &device, a, &host, len);
		check_progress(a, TO_HOST, before);
		AWAIT(a, &host);
		AWAIT(b, &device);
		CHECK_MEMORY(&host, len, len + 1);
	}
}

TEST(a_write_or_a_read_waits_for_no_copy)
{
	stage_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory host = registered(a, HOST, 2 * MIB), device = registered(b, DEVICE, 2 * MIB);
	TRANSFER(a, b, 8);
	FOR_EACH_PROTOCOL(len) {
		put_pattern(&host, len, len);
		long before = stall(TO_DEVICE);
		POST(fi_write(a->ep, host.bytes, len, host.desc, b->addr, device.address, device.key, a));
		check_progress(a, TO_DEVICE, before);
		AWAIT(a, a);
		CHECK_MEMORY(&device, len, len);

		put_pattern(&host, len, len + 1);
		before = stall(TO_DEVICE);
		POST(fi_read(b->ep, device.bytes, len, device.desc, a->addr, host.address, host.key, b));
		check_progress(b, TO_DEVICE, before);
		AWAIT(b, b);
		CHECK_MEMORY(&device, len, len + 1);
	}
	put_pattern(&device, MIB, 1);
	long before = stall(TO_HOST);
	POST(fi_read(a->ep, host.bytes, MIB, host.desc, b->addr, device.address, device.key, a));
	check_progress(a, TO_HOST, before);
	AWAIT(a, a);
	CHECK_MEMORY(&host, MIB, 1);
}

TEST(a_message_does_not_overtake_a_write_that_is_landing)
{
	stage_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory host = registered(a, HOST, 2 * MIB), device = registered(b, DEVICE, 2 * MIB);
	TRANSFER(a, b, 8);
	FOR_EACH_PROTOCOL(len) {
		put_pattern(&host, len, len);
		long before = stall(TO_DEVICE);
		POST(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, b));
		POST(fi_write(a->ep, host.bytes, len, host.desc, b->addr, device.address, device.key, a));
		POST(fi_send(a->ep, NULL, 0, NULL, b->addr, &host));
		check_progress(b, TO_DEVICE, before);
		AWAIT(b, b);
		CHECK_MEMORY(&device, len, len);
		AWAIT(a, a);
		AWAIT(a, &host);
	}
}

TEST(a_message_that_is_landing_outlives_its_sender)
{
	stage_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory device = registered(b, DEVICE, KIB);
	TRANSFER(a, b, 8);
	long before = stall(TO_DEVICE);
	POST(fi_recv(b->ep, device.bytes, KIB, device.desc, FI_ADDR_UNSPEC, b));
	POST(fi_inject(a->ep, pattern_of(KIB, 1), KIB, b->addr));
	WAIT_UNTIL(calls_of(TO_DEVICE) > before);
	close_node(a);
	standin_stall_copies(false);
	AWAIT(b, b);
	CHECK_MEMORY(&device, KIB, 1);
}

TEST(so_does_the_entry_of_a_write)
{
	stage_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory device = registered(b, DEVICE, KIB);
	TRANSFER(a, b, 8);
	b->paused = true;
	POST(fi_inject_writedata(a->ep, pattern_of(KIB, 1), KIB, 7, b->addr, device.address, device.key));
	close_node(a);
	b->paused = false;
	CHECK_EQ(AWAIT(b, ANY_CONTEXT).data, 7);
	CHECK_MEMORY(&device, KIB, 1);
}

TEST(a_write_does_not_overtake_a_message_that_is_landing)
{
	stage_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory device = registered(b, DEVICE, KIB), flag = registered(b, HOST, 8);
	TRANSFER(a, b, 8);
	put_pattern(&flag, 8, 2);
	long before = stall(TO_DEVICE);
	POST(fi_recv(b->ep, device.bytes, KIB, device.desc, FI_ADDR_UNSPEC, b));
	POST(fi_inject(a->ep, pattern_of(KIB, 1), KIB, b->addr));
	POST(fi_write(a->ep, pattern_of(8, 3), 8, NULL, b->addr, flag.address, flag.key, a));
	drive_for(scaled(0.02));
	CHECK_MEMORY(&flag, 8, 2);
	check_progress(a, TO_DEVICE, before);
	AWAIT(a, a);
	CHECK_MEMORY(&device, KIB, 1);
	CHECK_MEMORY(&flag, 8, 3);
	AWAIT(b, b);
}

/* No descriptor becomes readable when a copy ends. */
TEST(a_sleeper_does_not_miss_the_end_of_a_copy)
{
	stage_everything();
	struct node *node;
	open_group(&node, 1, &(struct node_spec){WITH_GPU, .wait = FI_WAIT_UNSPEC});
	struct memory from = registered(node, DEVICE, 2 * MIB), to = registered(node, DEVICE, 2 * MIB);
	struct fi_cq_tagged_entry entry;
	FOR_EACH_PROTOCOL(len) {
		put_pattern(&from, len, len);
		post_move(node, &from, node, &to, len);
		for (int end = 0; end < 2; end++)
			RETURNS(fi_cq_sread(node->tx_cq, &entry, 1, NULL, -1), 1);
		CHECK_MEMORY(&to, len, len);
	}
}

TEST(a_window_of_copies_between_devices_is_in_flight_at_once, .providers = SHM_PROVIDERS)
{
	enum { WINDOW = 8 };
	need_standin();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from[WINDOW], to[WINDOW];
	standin_stall_copies(true);
	for (int i = 0; i < WINDOW; i++) {
		from[i] = registered(a, DEVICE, MIB);
		to[i] = registered(b, DEVICE, MIB);
		put_pattern(&from[i], MIB, i);
		post_move(a, &from[i], b, &to[i], MIB);
	}
	WAIT_UNTIL(standin_deepest_queue() == WINDOW);
	TRANSFER(a, b, 8);
	check_progress(b, "cuMemcpyDtoDAsync_v2", 0);
	for (int i = 0; i < WINDOW; i++) {
		AWAIT(b, &to[i]);
		AWAIT(a, &from[i]);
		CHECK_MEMORY(&to[i], MIB, i);
	}
}

TEST(the_device_lands_the_start_of_a_message_before_it_has_fetched_the_end)
{
	stage_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, 16 * MIB), to = registered(b, DEVICE, 16 * MIB);
	post_move(a, &from, b, &to, from.len);
	WAIT_UNTIL(calls_of(TO_DEVICE) > 0);
	long fetched = calls_of(TO_HOST);
	AWAIT(b, &to);
	AWAIT(a, &from);
	CHECK(fetched < calls_of(TO_HOST) / 2);
}

/* A look at a copy that has not ended is left out, as their number depends on time. */
static long calls_but_looks(void)
{
	return standin_all_calls() - (ON_CUDA ? 3 * calls_of("cuEventQuery") : calls_of("hsa_signal_load_scacquire"));
}

/* Both ends of one message between device buffers that have been used before. docs/gpu.md has the table. */
TEST(driver_calls_for_a_message)
{
	static const struct {
		size_t len;
		bool is_bare;
		/* For ROCR and for CUDA. */
		long by_ipc[2], over_tcp[2];
	} costs[] = {
		{8, false, {4, 3}, {4, 3}},
		{8, true, {6, 7}, {6, 7}},
		{8 * KIB, false, {4, 8}, {4, 8}},
		{MIB, false, {4, 8}, {16, 48}},
	};
	need_standin();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory described[] = {registered(a, DEVICE, MIB), registered(b, DEVICE, MIB)};
	for (size_t i = 0; i < COUNT_OF(costs); i++) {
		struct memory from = described[0], to = described[1];
		if (costs[i].is_bare)
			from.desc = to.desc = NULL;
		note("row %zu", i);
		MOVE(a, &from, b, &to, costs[i].len);
		long before = calls_but_looks();
		MOVE(a, &from, b, &to, costs[i].len);
		CHECK_EQ(calls_but_looks() - before, (provider_is("tcp") ? costs[i].over_tcp : costs[i].by_ipc)[ON_CUDA]);
	}
}
