/* AMD's GPUs have settings of their own, and no mapping to serve a ban. */
#include "gpu.h"

#include <dlfcn.h>
#include <sys/mount.h>
#include <sys/stat.h>

TEST(the_query_gives_facts, .once = true)
{
	struct fi_hmem_caps caps = device_caps();
	CHECK(caps.device_count > 0 && caps.ipc && caps.async_copy && !caps.mapped_copy);
	CHECK_RECORD(caps.device_count == 2 && caps.dmabuf && !forbidden_calls());
}

TEST(no_device_no_offer, .once = true)
{
	setenv("STANDIN_DEVICES", "0", 1);
	setenv("ROCR_VISIBLE_DEVICES", "", 1);
	struct fi_info *info, *hints = hints_for(&(struct node_spec){WITH_GPU});
	RETURNS(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info), -FI_ENODATA);
	fi_freeinfo(hints);
}

TEST(what_cannot_be_registered, .once = true)
{
	struct node *node = OPEN_NODE(WITH_GPU);
	struct memory beyond = allocate(DEVICE, 4 * MIB), unknown = {.kind = DEVICE, .bytes = (char *)4096, .len = 8};
	beyond.len++;
	RETURNS(try_register(node, &beyond, 0), -FI_EINVAL);
	RETURNS(try_register(node, &unknown, 0), -FI_EINVAL);
}

TEST(a_ban_with_no_card_is_refused_or_stops_the_work)
{
	need_standin();
	OK(fi_param_set(NULL, "log_level", "warn"));
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, MIB), to = registered(b, DEVICE, MIB);
	RETURNS(set_flag(&a->ep->fid, OPT_API, false), -FI_EOPNOTSUPP);
	RETURNS(set_flag(&a->domain->fid, OPT_API, false), -FI_EOPNOTSUPP);
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", false));
	MOVE(a, &from, b, &to, MIB);

	OK(fi_param_set_bool(NULL, "hmem_rocr_api_permitted", false));
	long before = forbidden_calls();
	capture_stderr();
	RETURNS(fi_send(a->ep, from.bytes, MIB, from.desc, b->addr, NULL), -FI_EPERM);
	CHECK_CONTAINS(captured_stderr(), "ROCR calls are forbidden by FI_HMEM_ROCR_API_PERMITTED=0");
	TRANSFER(a, b, MIB);
	CHECK_EQ(forbidden_calls(), before);
}

/* libfabric has no option that could carry the ban. scripts/suites/gpu builds the back end. */
TEST(a_process_wide_ban_takes_device_memory_from_external_providers, .once = true, .on_request = true)
{
	struct fi_info *info, *hints = fi_allocinfo();
	require_own_mounts();
	SYSTEM(mount("none", "/sys/class", "tmpfs", 0, NULL));
	SYSTEM(mkdir("/sys/class/cxi", 0755));
	SYSTEM(mkdir("/sys/class/cxi/cxi0", 0755));
	setenv("FI_BACKEND", built_file("../c_tests/site_libfabric.so"), 1);
	hints->caps = FI_MSG | FI_HMEM;
	hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_ENDPOINT | FI_MR_HMEM;
	hints->fabric_attr->prov_name = strdup("cxi");
	OK(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info));
	fi_freeinfo(info);
	OK(fi_param_set_bool(NULL, "hmem_rocr_api_permitted", false));
	RETURNS(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info), -FI_ENODATA);
	fi_freeinfo(hints);
}

#define CUDA(function, ...) CU(((typeof(&function))dlsym(cuda, #function))(__VA_ARGS__))

/* scripts/suites/gpu runs it with both stand-ins in reach. */
TEST(both_vendors_in_one_process, .on_request = true)
{
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
	CUcontext context;
	CUdeviceptr pointer;
	CHECK(cuda);
	CUDA(cuInit, 0);
	CUDA(cuDevicePrimaryCtxRetain, &context, 0);
	CUDA(cuCtxSetCurrent, context);
	CUDA(cuMemAlloc_v2, &pointer, MIB);
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = allocate(DEVICE, MIB), to = allocate(DEVICE, MIB);
	struct memory between = {.bytes = (char *)pointer, .len = MIB};
	put_pattern(&from, MIB, 1);
	post_move(a, &from, b, &between, MIB);
	AWAIT(b, &between);
	post_move(b, &between, a, &to, MIB);
	AWAIT(a, &to);
	AWAIT(a, &from);
	AWAIT(b, &between);
	CHECK_MEMORY(&to, MIB, 1);
}

/* As another process's memory is, when ROCR_VISIBLE_DEVICES hides its GPU. */
TEST(memory_whose_owner_is_hidden_is_still_a_devices)
{
	need_standin();
	setenv("STANDIN_HIDES_OWNERS", "1", 1);
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, KIB), to = registered(b, HOST, KIB);
	MOVE(a, &from, b, &to, KIB);
}
