/* What a ban on CUDA calls covers, and the deadlock that it exists to prevent. */
#include "gpu.h"

#include <pthread.h>

#define API FI_OPT_CUDA_API_PERMITTED

/* Two nodes of one library, with a buffer each. */
struct library {
	struct node *a, *b;
	struct memory from, to;
	/* Opening a domain makes some. */
	long calls_before_ban;
};

static struct library open_library(bool permits_cuda, enum fi_threading threading)
{
	OPEN_PAIR(a, b, WITH_GPU, .threading = threading);
	OK(set_flag(&a->domain->fid, API, permits_cuda));
	OK(set_flag(&b->domain->fid, API, permits_cuda));
	long calls = forbidden_calls();
	TRANSFER(a, b, 8);
	return (struct library){a, b, registered(a, DEVICE, MIB), registered(b, DEVICE, MIB), calls};
}

/* The forbidden calls that a small and a large message take. */
static long exchange(struct library *library)
{
	long before = forbidden_calls();
	MOVE(library->a, &library->from, library->b, &library->to, 8);
	MOVE(library->a, &library->from, library->b, &library->to, MIB);
	return forbidden_calls() - before;
}

static void check_stopped(struct library *library, const char *reason)
{
	struct memory *from = &library->from;
	capture_stderr();
	RETURNS(fi_send(library->a->ep, from->bytes, MIB, from->desc, library->b->addr, NULL), -FI_EPERM);
	CHECK_CONTAINS(captured_stderr(), reason);
	TRANSFER(library->a, library->b, MIB);
}

TEST(two_libraries_then_a_process_wide_ban)
{
	need_gdrcopy();
	OK(fi_param_set(NULL, "log_level", "warn"));
	struct library nccl = open_library(false, 0);
	CHECK_EQ(exchange(&nccl), 0);
	CHECK_EQ(forbidden_calls(), nccl.calls_before_ban);
	struct library mpi = open_library(true, 0);
	long by_mpi = exchange(&mpi);
	CHECK_RECORD(by_mpi > 0);
	CHECK_EQ(exchange(&nccl), 0);

	struct fid_hmem *hmem = open_hmem();
	OK(fi_hmem_set_attr(hmem, FI_HMEM_CUDA, FI_HMEM_SETTING_API_PERMITTED, 0));
	long before = forbidden_calls();
	exchange(&mpi);
	exchange(&nccl);
	RETURNS(set_flag(&nccl.a->domain->fid, API, true), -FI_EPERM);

	OK(fi_hmem_set_attr(hmem, FI_HMEM_CUDA, FI_HMEM_SETTING_USE_DEV_REG_COPY, 0));
	OK(fi_close(&hmem->fid));
	check_stopped(&mpi, "FI_HMEM_CUDA_API_PERMITTED=0, set by the program");
	check_stopped(&nccl, "FI_HMEM_CUDA_USE_GDRCOPY=0, set by the program");
	close_all_nodes();
	CHECK_EQ(forbidden_calls(), before);
}

TEST(an_endpoint_bans_for_itself_and_may_lift_it)
{
	need_gdrcopy();
	accept_bans_without_rdma();
	struct library library = open_library(true, 0);
	for (int permitted = 0; permitted < 2; permitted++) {
		OK(set_flag(&library.a->ep->fid, API, permitted));
		OK(set_flag(&library.b->ep->fid, API, permitted));
		long calls = exchange(&library);
		CHECK_RECORD((calls > 0) == permitted);
	}
}

TEST(memory_registered_under_a_ban_is_staged_once_it_is_lifted, .once = true)
{
	need_gdrcopy();
	struct library library = open_library(false, 0);
	OK(set_flag(&library.b->domain->fid, API, true));
	OK(set_flag(&library.b->domain->fid, FI_OPT_HMEM_DEV_REG_COPY, false));
	exchange(&library);
	CHECK_RECORD(calls_of("cuMemcpyHtoDAsync_v2") > 0 && calls_of("cuMemcpyDtoHAsync_v2") == 0);
}

TEST(remote_access_makes_no_call_either)
{
	need_gdrcopy();
	struct library it = open_library(false, 0);
	put_pattern(&it.from, MIB, 3);
	POST(fi_write(it.a->ep, it.from.bytes, MIB, it.from.desc, it.b->addr, it.to.address, it.to.key, NULL));
	AWAIT(it.a, NULL);
	POST(fi_fetch_atomic(it.a->ep, NULL, 8, NULL, it.from.bytes, it.from.desc, it.b->addr,
			     it.to.address, it.to.key, FI_UINT64, FI_ATOMIC_READ, NULL));
	AWAIT(it.a, NULL);
	CHECK_MEMORY(&it.to, MIB, 3);
	CHECK_MEMORY(&it.from, MIB, 3);
	CHECK_EQ(forbidden_calls(), it.calls_before_ban);
}

/* NCCL's plugin takes an endpoint's ban to mean that a card writes its buffers, in order. */
TEST(an_endpoints_ban_needs_its_card)
{
	need_standin();
	struct node *node = OPEN_NODE(WITH_GPU, .disabled = true);
	RETURNS(set_flag(&node->ep->fid, API, false), -FI_EOPNOTSUPP);
	OK(set_flag(&node->domain->fid, API, false));
	RETURNS(set_flag(&node->ep->fid, API, false), -FI_EOPNOTSUPP);
	accept_bans_without_rdma();
	OK(set_flag(&node->ep->fid, API, false));
}

/* A running kernel takes a flag to mean that the rest of its 128 bytes have come. */
TEST(under_a_ban_no_write_ends_inside_a_line)
{
	need_standin();
	struct library it = open_library(false, 0);
	char *message = pattern_of(MIB, 4);
	struct iovec pieces[] = {{message, 9001}, {message + 9001, 300001}, {message + 309002, MIB - 309002}};
	POST(fi_recv(it.b->ep, it.to.bytes, MIB, it.to.desc, FI_ADDR_UNSPEC, &it.to));
	POST(fi_sendv(it.a->ep, pieces, NULL, COUNT_OF(pieces), it.b->addr, message));
	AWAIT(it.b, &it.to);
	AWAIT(it.a, message);
	CHECK_MEMORY(&it.to, MIB, 4);
	POST(fi_writev(it.a->ep, pieces, NULL, COUNT_OF(pieces), it.b->addr, it.to.address, it.to.key, message));
	AWAIT(it.a, message);
	CHECK(calls_of("gdr_copy_to_mapping") > 2);
	CHECK_EQ(standin_torn_lines(), 0);
}

/* The driver cannot be asked, so only a region tells what a bare pointer is. */
TEST(under_a_ban_a_bare_pointer_is_found_among_the_regions)
{
	need_gdrcopy();
	struct library it = open_library(false, 0);
	struct memory host = allocate(HOST, MIB);
	it.from.desc = it.to.desc = NULL;
	exchange(&it);
	MOVE(it.a, &host, it.b, &it.to, MIB);
	RETURNS(fi_send(it.a->ep, it.from.bytes + 1, MIB, NULL, it.b->addr, NULL), -FI_EINVAL);
	CHECK_EQ(forbidden_calls(), it.calls_before_ban);
}

/* Managed memory cannot be mapped, so it needs the calls. */
TEST(work_that_needs_a_call_names_the_setting_and_its_setter)
{
	need_gdrcopy();
	accept_bans_without_rdma();
	OK(fi_param_set(NULL, "log_level", "warn"));
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, HOST, MIB), to = registered(b, MANAGED, MIB);
	struct memory late = allocate(MANAGED, MIB);
	long before = forbidden_calls();

	for (size_t len = 8; len <= MIB; len *= 256) {
		OK(set_flag(&b->ep->fid, API, true));
		POST(fi_recv(b->ep, to.bytes, to.len, to.desc, FI_ADDR_UNSPEC, &to));
		OK(set_flag(&b->ep->fid, API, false));
		POST(fi_send(a->ep, from.bytes, len, from.desc, b->addr, &from));
		CHECK_CONTAINS(AWAIT_ERROR(b, &to, FI_EPERM).text,
			       "FI_OPT_CUDA_API_PERMITTED=0, set on the endpoint");
		AWAIT_END(a, &from);

		POST(fi_read(a->ep, from.bytes, len, from.desc, b->addr, to.address, to.key, &from));
		AWAIT_ERROR(a, &from, FI_EPERM);
		struct iovec range = {from.bytes, len};
		struct fi_rma_iov target = {to.address, len, to.key};
		struct fi_msg_rma rma = {&range, &from.desc, 1, b->addr, &target, 1, &from, 0};
		POST(fi_writemsg(a->ep, &rma, FI_DELIVERY_COMPLETE | FI_COMPLETION));
		AWAIT_ERROR(a, &from, FI_EPERM);
	}
	POST(fi_fetch_atomic(a->ep, from.bytes, 1, from.desc, from.bytes, from.desc, b->addr, to.address,
			     to.key, FI_UINT64, FI_SUM, &from));
	AWAIT_ERROR(a, &from, FI_EPERM);

	OK(set_flag(&b->domain->fid, API, false));
	capture_stderr();
	RETURNS(try_register(b, &late, 0), -FI_EPERM);
	CHECK_CONTAINS(captured_stderr(), "FI_OPT_CUDA_API_PERMITTED=0, set on the domain");
	CHECK_EQ(forbidden_calls(), before);
}

TEST(a_ban_in_the_middle_of_a_transfer)
{
	need_standin();
	const size_t len = 32 * MIB;
	OK(fi_param_set(NULL, "hmem_p2p", "disabled"));
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, len), to = registered(b, DEVICE, len);
	put_pattern(&from, len, 9);
	post_move(a, &from, b, &to, len);
	WAIT_UNTIL(calls_of("cuMemcpyHtoDAsync_v2") > 0);
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", false));
	long before = forbidden_calls(), mapped = calls_of("gdr_copy_to_mapping");
	AWAIT(b, &to);
	AWAIT(a, &from);
	CHECK_MEMORY(&to, len, 9);
	CHECK(forbidden_calls() == before && calls_of("gdr_copy_to_mapping") > mapped);
}

/* A kernel that waits for the last word of a message. */
struct kernel {
	char *message;
	CUdeviceptr word;
	uint32_t value;
};

static struct kernel kernel_for(struct library *library)
{
	struct kernel kernel = {pattern_of(MIB, 77), (CUdeviceptr)library->to.bytes + MIB - 4, 0};
	memcpy(&kernel.value, kernel.message + MIB - 4, 4);
	put_bytes(&library->from, 0, kernel.message, MIB);
	return kernel;
}

static void finish_move(struct library *library)
{
	AWAIT(library->b, &library->to);
	AWAIT(library->a, &library->from);
	CHECK_MEMORY(&library->to, MIB, 77);
}

TEST(a_kernel_on_the_default_stream_does_not_stop_staging)
{
	OK(fi_param_set_bool(NULL, "hmem_cuda_use_gdrcopy", false));
	OK(fi_param_set(NULL, "hmem_p2p", "disabled"));
	struct library library = open_library(true, 0);
	struct kernel kernel = kernel_for(&library);
	CU(cuCtxPushCurrent_v2(library.to.context));
	CU(cuStreamWaitValue32_v2(NULL, kernel.word, kernel.value, CU_STREAM_WAIT_VALUE_EQ));
	CHECK_EQ(cuStreamQuery(NULL), CUDA_ERROR_NOT_READY);
	post_move(library.a, &library.from, library.b, &library.to, MIB);
	finish_move(&library);
}

TEST(a_kernel_that_holds_the_device_does_not_stop_a_banned_domain)
{
	need_standin();
	struct library library = open_library(false, 0);
	struct kernel kernel = kernel_for(&library);
	standin_hold_device(kernel.word, kernel.value);
	post_move(library.a, &library.from, library.b, &library.to, MIB);
	finish_move(&library);
}

struct rescue {
	struct library *stuck, *other;
	struct kernel kernel;
};

static void *watch_and_ban(void *argument)
{
	struct rescue *rescue = argument;
	struct node *stuck = rescue->stuck->b;
	uint32_t word;
	bool permitted = true;

	WAIT_UNTIL(standin_blocked_calls() == 1);
	OK(set_flag(&rescue->other->b->domain->fid, API, false));
	RETURNS(set_flag(&stuck->ep->fid, API, false), -FI_EAGAIN);
	RETURNS(set_flag(&stuck->domain->fid, API, false), -FI_EAGAIN);
	RETURNS(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", false), -FI_EAGAIN);
	OK(fi_get_val(&rescue->other->a->domain->fid, API, &permitted));
	CHECK(!permitted);

	/* All that time, each has waited for the other. */
	standin_peek(&word, rescue->kernel.word, sizeof word);
	CHECK(standin_blocked_calls() == 1 && word != rescue->kernel.value);
	standin_kill_kernel();
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", false));
	return NULL;
}

/* The same kernel with CUDA calls allowed. A ban that comes too late is kept, and says so. */
TEST(the_deadlock_itself, .once = true)
{
	need_standin();
	accept_bans_without_rdma();
	struct library library = open_library(true, FI_THREAD_SAFE);
	struct library other = open_library(true, FI_THREAD_SAFE);
	struct rescue rescue = {&library, &other, kernel_for(&library)};
	pthread_t watcher;
	library.from = (struct memory){.bytes = rescue.kernel.message};
	standin_hold_device(rescue.kernel.word, rescue.kernel.value);
	OK(pthread_create(&watcher, NULL, watch_and_ban, &rescue));
	post_move(library.a, &library.from, library.b, &library.to, MIB);
	finish_move(&library);
	OK(pthread_join(watcher, NULL));
}
