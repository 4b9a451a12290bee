/* Every operation, on every kind of memory, through the host. */
#include "gpu.h"

/* Around the limits of mapped copies, of eager messages and of the staging buffers. */
static const size_t sizes[] = {1, 8, 2 * KIB + 1, 32 * KIB + 1, 300 * KIB, 2 * MIB + 4099};
#define LARGEST (3 * MIB)

static void move_every_size(struct node *a, enum kind from_kind, struct node *b, enum kind to_kind)
{
	struct memory from = registered(a, from_kind, LARGEST), to = registered(b, to_kind, LARGEST);
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		note("%zu bytes from kind %d to kind %d", sizes[i], from_kind, to_kind);
		MOVE(a, &from, b, &to, sizes[i]);
	}
}

TEST(tagged_messages_between_all_kinds)
{
	OPEN_PAIR(a, b, WITH_GPU);
	for (enum kind kind = HOST; kind <= MANAGED; kind++) {
		move_every_size(a, kind, b, DEVICE);
		move_every_size(a, DEVICE, b, kind);
	}
#if ON_CUDA
	CUcontext current;
	CU(cuCtxGetCurrent(&current));
	CHECK(!current);
#endif
}

TEST(staging_alone_moves_every_size_and_is_pipelined)
{
	OK(fi_param_set_bool(NULL, "hmem_cuda_use_gdrcopy", false));
	OK(fi_param_set(NULL, "hmem_p2p", "disabled"));
	OPEN_PAIR(a, b, WITH_GPU);
	move_every_size(a, DEVICE, b, DEVICE);
	CHECK_RECORD(calls_of("gdr_pin_buffer") == 0 && calls_of("cuMemcpyDtoDAsync_v2") == 0);
	CHECK_RECORD(standin_deepest_queue() >= 2 && calls_of("cuMemHostAlloc") == 1);
}

#if ON_CUDA
TEST(small_messages_take_the_mapping)
{
	need_gdrcopy();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, MIB), to = registered(b, DEVICE, MIB);
	long before = forbidden_calls();
	MOVE(a, &from, b, &to, 512);
	CHECK_RECORD(forbidden_calls() == before && calls_of("gdr_copy_to_mapping") == 1);
}
#endif

TEST(unexpected_and_truncated_messages)
{
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, LARGEST), to = registered(b, DEVICE, LARGEST);
	for (size_t i = 1; i < COUNT_OF(sizes); i++) {
		size_t room = sizes[i] - 3;
		char after[3];
		note("%zu bytes", sizes[i]);
		put_pattern(&from, sizes[i], i);
		POST(fi_send(a->ep, from.bytes, sizes[i], from.desc, b->addr, &from));
		drive_for(0.01);
		POST(fi_recv(b->ep, to.bytes, room, to.desc, FI_ADDR_UNSPEC, &to));
		CHECK_EQ(AWAIT_ERROR(b, &to, FI_ETRUNC).olen, 3);
		AWAIT(a, &from);
		CHECK_MEMORY(&to, room, i);
		get_bytes(&to, room, after, sizeof after);
		CHECK_FILLED(after, sizeof after, 0);
	}
}

TEST(segments_of_different_kinds)
{
	OPEN_PAIR(a, b, WITH_GPU);
	for (size_t piece = 100; piece < MIB; piece *= 80) {
		const enum kind kinds[] = {DEVICE, HOST, MANAGED, VIRTUAL};
		char *whole = pattern_of(4 * piece, piece), *got = buffer_of(4 * piece);
		struct memory from[4], to[4];
		struct iovec out[4], in[4];
		void *out_descs[4], *in_descs[4];
		for (int i = 0; i < 4; i++) {
			from[i] = registered(a, kinds[i], piece);
			to[i] = registered(b, kinds[3 - i], piece);
			put_bytes(&from[i], 0, whole + i * piece, piece);
			out[i] = (struct iovec){from[i].bytes, piece};
			in[i] = (struct iovec){to[i].bytes, piece};
			out_descs[i] = kinds[i] == HOST ? NULL : from[i].desc;
			in_descs[i] = to[i].desc;
		}
		POST(fi_recvv(b->ep, in, in_descs, 4, FI_ADDR_UNSPEC, in));
		POST(fi_sendv(a->ep, out, out_descs, 4, b->addr, out));
		AWAIT(b, in);
		AWAIT(a, out);
		for (int i = 0; i < 4; i++)
			get_bytes(&to[i], 0, got + i * piece, piece);
		CHECK_PATTERN(got, 4 * piece, piece);
	}
}

TEST(a_multi_receive_buffer)
{
	enum { LEN = 40000, COUNT = 3 };
	OPEN_PAIR(a, b, .caps = GPU_CAPS | FI_MULTI_RECV, .edit_hints = accept_device_regions);
	struct memory to = registered(b, DEVICE, LEN * COUNT);
	struct iovec range = {to.bytes, to.len};
	struct fi_msg receive = {&range, &to.desc, 1, FI_ADDR_UNSPEC, &to, 0};
	char *sent = pattern_of(to.len, 5);
	POST(fi_recvmsg(b->ep, &receive, FI_MULTI_RECV | FI_COMPLETION));
	for (int i = 0; i < COUNT; i++) {
		POST(fi_send(a->ep, sent + i * LEN, LEN, NULL, b->addr, sent));
		CHECK(AWAIT(b, &to).buf == to.bytes + i * LEN);
		AWAIT(a, sent);
	}
	CHECK_MEMORY(&to, to.len, 5);
}

/* More of them than there are lanes. */
TEST(many_transfers_at_once)
{
	enum { NODES = 13, LEN = 1500000 };
	struct node *nodes[NODES];
	struct memory from[NODES], to[NODES];
	OK(fi_param_set(NULL, "hmem_p2p", "disabled"));
	open_group(nodes, NODES, &(struct node_spec){WITH_GPU});
	for (int i = 0; i < NODES; i++) {
		from[i] = registered(nodes[i], DEVICE, LEN);
		to[i] = registered(nodes[(i + 1) % NODES], DEVICE, LEN);
		put_pattern(&from[i], LEN, i);
	}
	for (int i = 0; i < NODES; i++)
		post_move(nodes[i], &from[i], nodes[(i + 1) % NODES], &to[i], LEN);
	for (int i = 0; i < NODES; i++) {
		AWAIT(nodes[(i + 1) % NODES], &to[i]);
		CHECK_MEMORY(&to[i], LEN, i);
		AWAIT(nodes[i], &from[i]);
	}
}

static void write_and_read(struct node *a, enum kind local_kind, struct node *b, enum kind far_kind)
{
	struct memory local = registered(a, local_kind, LARGEST), far = registered(b, far_kind, LARGEST);
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		struct iovec range = {local.bytes, sizes[i]};
		struct fi_rma_iov target = {far.address, sizes[i], far.key};
		struct fi_msg_rma rma = {&range, &local.desc, 1, b->addr, &target, 1, &local, 0};
		note("%zu bytes, kinds %d and %d", sizes[i], local_kind, far_kind);
		put_pattern(&local, sizes[i], i);
		POST(fi_writemsg(a->ep, &rma, FI_DELIVERY_COMPLETE | FI_COMPLETION));
		AWAIT(a, &local);
		CHECK_MEMORY(&far, sizes[i], i);

		put_pattern(&far, sizes[i], 100 + i);
		POST(fi_read(a->ep, local.bytes, sizes[i], local.desc, b->addr, far.address, far.key, &local));
		AWAIT(a, &local);
		CHECK_MEMORY(&local, sizes[i], 100 + i);
	}
}

TEST(remote_writes_and_reads)
{
	OPEN_PAIR(a, b, WITH_GPU);
	write_and_read(a, DEVICE, b, DEVICE);
	write_and_read(a, HOST, b, VIRTUAL);
	write_and_read(a, MANAGED, b, HOST);
	OK(set_flag(&a->domain->fid, FI_OPT_HMEM_DEV_REG_COPY, false));
	OK(set_flag(&b->domain->fid, FI_OPT_HMEM_DEV_REG_COPY, false));
	write_and_read(a, DEVICE, b, DEVICE);
}

static uint64_t word_at(const struct memory *memory, size_t index)
{
	uint64_t word;
	get_bytes(memory, index * sizeof word, &word, sizeof word);
	return word;
}

TEST(atomics)
{
	OPEN_PAIR(a, b, WITH_GPU);
	for (enum kind kind = DEVICE; kind <= MANAGED; kind++) {
		const uint64_t start[] = {10, 20}, operands[] = {1, 2}, compares[] = {12, 0};
		struct memory target = registered(b, kind, 16), operand = registered(a, kind, 16);
		struct memory compare = registered(a, kind, 16), result = registered(a, kind, 16);
		note("kind %d", kind);
		put_bytes(&target, 0, start, 16);
		put_bytes(&operand, 0, operands, 16);
		put_bytes(&compare, 0, compares, 16);

		POST(fi_atomic(a->ep, operand.bytes, 2, operand.desc, b->addr, target.address, target.key,
			       FI_UINT64, FI_SUM, &operand));
		AWAIT(a, &operand);
		POST(fi_fetch_atomic(a->ep, operand.bytes, 2, operand.desc, result.bytes, result.desc,
				     b->addr, target.address, target.key, FI_UINT64, FI_SUM, &result));
		AWAIT(a, &result);
		CHECK(word_at(&result, 0) == 11 && word_at(&result, 1) == 22);
		POST(fi_compare_atomic(a->ep, operand.bytes, 2, operand.desc, compare.bytes, compare.desc,
				       result.bytes, result.desc, b->addr, target.address, target.key,
				       FI_UINT64, FI_CSWAP, &result));
		AWAIT(a, &result);
		CHECK(word_at(&result, 0) == 12 && word_at(&result, 1) == 24);
		CHECK(word_at(&target, 0) == 1 && word_at(&target, 1) == 24);
	}
}

TEST(two_devices_of_one_process)
{
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, MIB), to = allocate_on(1, DEVICE, MIB);
	OK(try_register(b, &to, 0));
	MOVE(a, &from, b, &to, MIB);
	MOVE(b, &to, a, &from, MIB);
	release(&to);
}

#if ON_CUDA
TEST(several_devices_and_contexts)
{
	CUcontext own, current;
	struct memory memories[] = {allocate(DEVICE, MIB), allocate_in(primary_context(1), DEVICE, MIB),
				    allocate_in(primary_context(1), VIRTUAL, MIB), {0}};
	CU(cuCtxCreate_v2(&own, 0, 0));
	memories[3] = allocate_in(own, DEVICE, MIB);
	struct node *node;
	open_group(&node, 1, &(struct node_spec){WITH_GPU});
	for (size_t i = 0; i < COUNT_OF(memories); i++) {
		OK(try_register(node, &memories[i], 0));
		close_with_node(node, &memories[i].mr->fid);
	}
	for (size_t i = 0; i < COUNT_OF(memories); i++)
		MOVE(node, &memories[i], node, &memories[(i + 1) % COUNT_OF(memories)], MIB);
	CU(cuCtxGetCurrent(&current));
	CHECK(current == own);
}
#endif

/* A failed copy fails its own operation, at either end, and the endpoints carry on. */
TEST(a_driver_error_ends_one_operation)
{
	need_standin();
	OK(fi_param_set_bool(NULL, "hmem_cuda_use_gdrcopy", false));
	OK(fi_param_set(NULL, "hmem_p2p", "disabled"));
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, MIB), to = registered(b, DEVICE, MIB);
	for (size_t len = 64; len <= MIB; len *= 128) {
		note("%zu bytes", len);
		standin_fail_next("cuMemcpyHtoDAsync_v2", CUDA_ERROR_LAUNCH_FAILED);
		post_move(a, &from, b, &to, len);
		CHECK_CONTAINS(AWAIT_ERROR(b, &to, FI_EIO).text, ON_CUDA ? "cuMemcpyHtoDAsync_v2" : "async_copy");
		AWAIT_END(a, &from);
		MOVE(a, &from, b, &to, len);
	}

	standin_fail_next("cuMemcpyDtoHAsync_v2", CUDA_ERROR_LAUNCH_FAILED);
	post_move(a, &from, b, &to, MIB);
	AWAIT_ERROR(a, &from, FI_EIO);
	CHECK(AWAIT_END(b, &to).err);
	MOVE(a, &from, b, &to, MIB);
}

/* If the wait for a copy fails, so does its operation: none is reported before that wait. */
TEST(no_completion_comes_before_its_data_has_landed)
{
	need_standin();
	OK(fi_param_set_bool(NULL, "hmem_cuda_use_gdrcopy", false));
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory host = registered(a, HOST, MIB), device = registered(b, DEVICE, MIB);
	for (size_t len = 64; len <= 256 * KIB; len *= 16) {
		note("%zu bytes", len);
		standin_fail_next("cuEventQuery", CUDA_ERROR_LAUNCH_FAILED);
		post_move(a, &host, b, &device, len);
		AWAIT_ERROR(b, &device, FI_EIO);
		AWAIT_END(a, &host);

		standin_fail_next("cuEventQuery", CUDA_ERROR_LAUNCH_FAILED);
		POST(fi_write(a->ep, host.bytes, len, NULL, b->addr, device.address, device.key, NULL));
		AWAIT_ERROR(a, NULL, FI_EIO);

		standin_fail_next("cuEventQuery", CUDA_ERROR_LAUNCH_FAILED);
		POST(fi_read(b->ep, device.bytes, len, device.desc, a->addr, host.address, host.key, NULL));
		AWAIT_ERROR(b, NULL, FI_EIO);
	}
}

TEST(statistics_count_driver_calls, .once = true)
{
	OK(fi_param_set_bool(NULL, "stats", true));
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, MIB), to = registered(b, HOST, MIB);
	MOVE(a, &from, b, &to, MIB);
	capture_stderr();
	close_node(a);
	const char *summary = captured_stderr();
	CHECK_CONTAINS(summary, VENDOR " calls in this process: ");
	CHECK(!strstr(summary, "in this process: 0"));
}

/* The library's thread has never had a context current. */
TEST(automatic_progress)
{
	OPEN_PAIR(a, b, WITH_GPU, .progress = FI_PROGRESS_AUTO);
	b->paused = true;
	write_and_read(a, HOST, b, DEVICE);
}
