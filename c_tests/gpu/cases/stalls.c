/* Here a copy ends only between two calls, so a call that waited for one would never return. */
#include "gpu.h"

#include <malloc.h>

/* More than there are staging buffers. */
enum { CROWD = 48 };

static void stall_everything(void)
{
	stage_everything();
	standin_stall_copies(true);
}

static uint64_t word_of(const struct memory *memory, size_t index)
{
	uint64_t word;
	get_bytes(memory, 8 * index, &word, 8);
	return word;
}

static struct memory holding(struct node *node, enum kind kind, uint64_t word)
{
	struct memory memory = registered(node, kind, 8);
	put_bytes(&memory, 0, &word, 8);
	return memory;
}

static void post_addition(struct node *from, fi_addr_t to, struct memory *target, uint64_t *previous)
{
	static const uint64_t one = 1;
	POST(fi_fetch_atomic(from->ep, &one, 1, NULL, previous, NULL, to, target->address, target->key,
			     FI_UINT64, FI_SUM, previous));
}

static void wait_for_another(const char *copy)
{
	long before = calls_of(copy);
	WAIT_UNTIL(calls_of(copy) > before);
}

TEST(a_short_read_is_not_overtaken_by_a_write)
{
	stall_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory host = registered(a, HOST, 4 * KIB), device = registered(b, DEVICE, 4 * KIB);
	struct memory flag = registered(b, HOST, 8);
	TRANSFER(a, b, 8);
	for (size_t len = 8; len <= 4 * KIB; len *= 8) {
		put_pattern(&device, len, len);
		put_pattern(&flag, 8, 2);
		b->paused = true;
		POST(fi_read(a->ep, host.bytes, len, host.desc, b->addr, device.address, device.key, &host));
		POST(fi_write(a->ep, pattern_of(8, 3), 8, NULL, b->addr, flag.address, flag.key, &flag));
		POST(fi_write(a->ep, pattern_of(len, 1), len, NULL, b->addr, device.address, device.key, &device));
		b->paused = false;
		wait_for_another(TO_HOST);
		CHECK_QUIET(a);
		CHECK_MEMORY(&flag, 8, 2);
		await_in_steps(a, &host);
		await_in_steps(a, &flag);
		await_in_steps(a, &device);
		CHECK_MEMORY(&host, len, len);
		CHECK_MEMORY(&device, len, 1);
	}
}

TEST(an_atomic_with_every_buffer_on_a_device)
{
	stall_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory target = holding(b, DEVICE, 5), compare = holding(a, DEVICE, 5);
	struct memory operand = holding(a, DEVICE, 9), result = holding(a, DEVICE, 0);
	POST(fi_compare_atomic(a->ep, operand.bytes, 1, operand.desc, compare.bytes, compare.desc, result.bytes,
			       result.desc, b->addr, target.address, target.key, FI_UINT64, FI_CSWAP, &result));
	POST(fi_atomic(a->ep, operand.bytes, 1, operand.desc, b->addr, target.address, target.key, FI_UINT64,
		       FI_PROD, &operand));
	await_in_steps(a, &result);
	await_in_steps(a, &operand);
	CHECK_EQ(word_of(&result, 0), 5);
	CHECK_EQ(word_of(&target, 0), 81);
}

TEST(atomics_take_turns_even_with_an_endpoint_that_is_not_polled)
{
	enum { EACH = 10 };
	stall_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct node *sibling = OPEN_NODE(WITH_GPU, .domain_of = b);
	fi_addr_t targets[] = {b->addr, insert_name(a, name_of(sibling))};
	struct memory sum = holding(b, DEVICE, 0);
	uint64_t previous[2 * EACH], seen = 0;
	post_addition(a, targets[0], &sum, &previous[0]);
	wait_for_another(TO_HOST);
	b->paused = true;
	post_addition(a, targets[1], &sum, &previous[1]);
	await_in_steps(a, &previous[1]);
	CHECK_EQ(previous[1], 1);

	b->paused = false;
	for (int i = 2; i < 2 * EACH; i++)
		post_addition(a, targets[i % 2], &sum, &previous[i]);
	for (int i = 0; i < 2 * EACH; i++) {
		if (i != 1)
			await_in_steps(a, &previous[i]);
		seen |= 1ull << previous[i];
	}
	CHECK_EQ(seen, (1ull << 2 * EACH) - 1);
	CHECK_EQ(word_of(&sum, 0), 2 * EACH);
	close_node(sibling);
}

TEST(an_atomic_writes_nothing_once_its_region_has_closed)
{
	stall_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory sum = allocate(DEVICE, 8);
	uint64_t previous;
	OK(try_register(b, &sum, 0));
	post_addition(a, b->addr, &sum, &previous);
	wait_for_another(TO_HOST);
	standin_stall_copies(false);
	OK(fi_close(&sum.mr->fid));
	AWAIT_ERROR(a, &previous, FI_ENOKEY);
	CHECK_EQ(word_of(&sum, 0), 0);
}

TEST(an_injected_atomic_outlives_its_sender)
{
	stall_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory sum = holding(b, DEVICE, 1);
	TRANSFER(a, b, 8);
	POST(fi_inject_atomic(a->ep, &(uint64_t){2}, 1, b->addr, sum.address, sum.key, FI_UINT64, FI_SUM));
	wait_for_another(TO_HOST);
	standin_stall_copies(false);
	close_node(a);
	WAIT_UNTIL(word_of(&sum, 0) == 3);
}

TEST(operations_in_several_parts)
{
	enum { PART = 256 };
	stall_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory own = registered(a, DEVICE, 4 * PART), back = registered(a, HOST, 2 * PART);
	struct memory theirs[] = {registered(b, DEVICE, PART), registered(b, DEVICE, PART)};
	struct iovec parts[] = {{own.bytes, PART}, {own.bytes + 2 * PART, PART}};
	struct fi_rma_iov remote[] = {{theirs[0].address, PART, theirs[0].key}, {theirs[1].address, PART, theirs[1].key}};
	put_bytes(&own, 0, pattern_of(2 * PART, 1), PART);
	put_bytes(&own, 2 * PART, (char *)pattern_of(2 * PART, 1) + PART, PART);
	struct fi_msg_rma message = {parts, (void *[]){own.desc, own.desc}, 2, b->addr, remote, 2, a, 0};
	POST(fi_writemsg(a->ep, &message, FI_COMPLETION));
	await_in_steps(a, a);

	message = (struct fi_msg_rma){&(struct iovec){back.bytes, back.len}, &back.desc, 1, b->addr, remote, 2, a, 0};
	POST(fi_readmsg(a->ep, &message, FI_COMPLETION));
	await_in_steps(a, a);
	CHECK_MEMORY(&back, 2 * PART, 1);
}

TEST(a_truncated_message_is_fetched_only_as_far_as_it_goes)
{
	stall_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, 4 * MIB), to = registered(b, HOST, MIB);
	put_pattern(&from, from.len, 1);
	post_move(a, &from, b, &to, from.len);
	await_in_steps(a, &from);
	AWAIT_ERROR(b, &to, FI_ETRUNC);
	CHECK_MEMORY(&to, MIB, 1);
	CHECK_EQ(calls_of(TO_HOST), MIB / (256 * KIB));
}

TEST(a_short_message_follows_a_copy_between_devices_into_one_buffer, .providers = SHM_PROVIDERS)
{
	need_standin();
	standin_stall_copies(true);
	OPEN_PAIR(a, b, .caps = GPU_CAPS | FI_MULTI_RECV, .edit_hints = accept_device_regions);
	struct memory from = registered(a, DEVICE, MIB), to = registered(b, DEVICE, 2 * MIB);
	struct fi_msg receive = {&(struct iovec){to.bytes, to.len}, &to.desc, 1, FI_ADDR_UNSPEC, &to, 0};
	put_pattern(&from, MIB, 1);
	POST(fi_recvmsg(b->ep, &receive, FI_MULTI_RECV | FI_COMPLETION));
	POST(fi_send(a->ep, from.bytes, MIB, from.desc, b->addr, &from));
	wait_for_another("cuMemcpyDtoDAsync_v2");
	POST(fi_inject(a->ep, &(uint64_t){7}, 8, b->addr));
	CHECK_QUIET(b);
	CHECK_EQ(await_in_steps(b, &to).len + await_in_steps(b, &to).len, MIB + 8);
	await_in_steps(a, &from);
	CHECK_MEMORY(&to, MIB, 1);
	CHECK_EQ(word_of(&to, MIB / 8), 7);
}

TEST(transfers_go_on_while_others_hold_every_staging_buffer)
{
	stall_everything();
	OPEN_PAIR(a, idle, WITH_GPU);
	OPEN_PAIR(c, d, WITH_GPU);
	struct memory crowd[CROWD], from = registered(c, DEVICE, MIB), to = registered(d, DEVICE, MIB);
	long before = calls_of(TO_DEVICE);
	for (int i = 0; i < CROWD; i++) {
		crowd[i] = registered(idle, DEVICE, 8);
		POST(fi_recv(idle->ep, crowd[i].bytes, 8, crowd[i].desc, FI_ADDR_UNSPEC, &crowd[i]));
		POST(fi_inject(a->ep, pattern_of(8, i), 8, idle->addr));
	}
	/* The 35 buffers and the spare one. */
	WAIT_UNTIL(calls_of(TO_DEVICE) - before == 36);
	CHECK_QUIET(idle);

	idle->paused = true;
	for (size_t len = 16; len <= MIB; len *= 256) {
		put_pattern(&from, len, len);
		post_move(c, &from, d, &to, len);
		await_in_steps(d, &to);
		await_in_steps(c, &from);
		CHECK_MEMORY(&to, len, len);
	}
	idle->paused = false;
	for (int i = 0; i < CROWD; i++) {
		await_in_steps(idle, &crowd[i]);
		CHECK_MEMORY(&crowd[i], 8, i);
	}
}

static size_t heap_size(void)
{
	struct mallinfo2 heap = mallinfo2();
	return heap.uordblks + heap.hblkhd;
}

TEST(a_stalled_device_holds_a_stream_back)
{
	enum { LEN = 40 * MIB };
	stall_everything();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory host = registered(a, HOST, LEN), device = registered(b, DEVICE, LEN);
	for (int is_read = 0; is_read <= 1; is_read++) {
		put_pattern(&host, LEN, is_read);
		size_t before = heap_size();
		if (is_read)
			POST(fi_read(b->ep, device.bytes, LEN, device.desc, a->addr, host.address, host.key, &device));
		else
			post_move(a, &host, b, &device, LEN);
		WAIT_UNTIL(heap_size() > before + 7 * MIB);
		for (int round = 0; round < 1000; round++)
			drive();
		CHECK(heap_size() < before + 20 * MIB);
		await_in_steps(b, &device);
		if (!is_read)
			await_in_steps(a, &host);
		CHECK_MEMORY(&device, LEN, is_read);
	}
}
