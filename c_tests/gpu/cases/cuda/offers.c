/* When FI_HMEM is offered, and which restrictions an object that has it accepts. */
#include "gpu.h"

#include <dlfcn.h>

static int ask_for_hmem(int mr_mode)
{
	struct fi_info *info, *hints = hints_for(&(struct node_spec){.caps = GPU_CAPS});
	hints->domain_attr->mr_mode |= mr_mode;
	int result = fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info);
	fi_freeinfo(hints);
	if (result)
		return result;
	CHECK(info->caps & info->tx_attr->caps & info->rx_attr->caps & FI_HMEM);
	CHECK_EQ(info->domain_attr->mr_mode & FI_MR_HMEM, mr_mode);
	fi_freeinfo(info);
	return 0;
}

static void check_refused(const char *reason)
{
	OK(fi_param_set(NULL, "log_level", "info"));
	capture_stderr();
	RETURNS(ask_for_hmem(FI_MR_HMEM), -FI_ENODATA);
	CHECK_CONTAINS(captured_stderr(), reason);
}

TEST(an_answer_carries_mr_hmem_only_if_the_hints_do)
{
	OK(ask_for_hmem(FI_MR_HMEM));
	OK(ask_for_hmem(0));
}

TEST(the_toolkits_stub_is_passed_over, .once = true)
{
	need_standin();
	CUresult (*init)(unsigned) = dlsym(dlopen("libcuda.so", RTLD_NOW), "cuInit");
	CHECK(init && init(0) != CUDA_SUCCESS);
	OK(ask_for_hmem(FI_MR_HMEM));
}

static bool survey_has_hmem(void)
{
	struct fi_info *list;
	OK(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, NULL, &list));
	bool has_hmem = list->caps & FI_HMEM;
	fi_freeinfo(list);
	return has_hmem;
}

/* This program has the driver loaded. scripts/suites/gpu checks that one without it loads none. */
TEST(a_survey_shows_it_unless_the_variable_leaves_it_out, .once = true)
{
	setenv("FI_HMEM", "system", 1);
	CHECK(!survey_has_hmem());
	CHECK_RECORD(calls_of("cuInit") == 0);
	unsetenv("FI_HMEM");
	CHECK(survey_has_hmem());
	setenv("FI_HMEM", "system;CUDA", 1);
	CHECK(survey_has_hmem());
}

TEST(the_query_gives_facts_and_respects_the_size, .once = true)
{
	struct fi_hmem_caps caps = device_caps();
	CHECK(caps.device_count > 0 && caps.async_copy);
	CHECK_RECORD(caps.device_count == 2 && caps.p2p && caps.ipc && caps.dmabuf && caps.mapped_copy &&
		     caps.virtual_memory && caps.managed_memory && !forbidden_calls());

	struct fi_hmem_caps older = {.size = offsetof(struct fi_hmem_caps, p2p)};
	struct fid_hmem *hmem = open_hmem();
	OK(fi_hmem_query(hmem, FI_HMEM_CUDA, &older));
	CHECK(older.device_count == caps.device_count && !older.async_copy);
	OK(fi_close(&hmem->fid));
}

TEST(no_device_no_offer)
{
	setenv("STANDIN_DEVICES", "0", 1);
	setenv("CUDA_VISIBLE_DEVICES", "", 1);
	check_refused("cuInit failed with CUDA error 100");
	CHECK_EQ(device_caps().device_count, 0);

	struct node *node = OPEN_NODE();
	OK(set_flag(&node->ep->fid, FI_OPT_CUDA_API_PERMITTED, false));
	OK(set_flag(&node->domain->fid, FI_OPT_CUDA_API_PERMITTED, false));
	OK(set_p2p(&node->ep->fid, FI_HMEM_P2P_REQUIRED));
}

TEST(the_list_of_interfaces_can_leave_cuda_out, .once = true)
{
	OK(fi_param_set(NULL, "hmem", "system;rocr"));
	check_refused("FI_HMEM=system;rocr leaves out cuda");
	CHECK_RECORD(calls_of("cuInit") == 0);
	RETURNS(fi_param_set(NULL, "hmem", "cuda"), -FI_EBUSY);
}

TEST(a_process_wide_ban_leaves_the_offer_while_gdrcopy_serves)
{
	need_gdrcopy();
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", false));
	OK(ask_for_hmem(FI_MR_HMEM));
	OK(fi_param_set_bool(NULL, "hmem_cuda_use_gdrcopy", false));
	check_refused("FI_HMEM_CUDA_API_PERMITTED=0, set by the program");
}

TEST(a_ban_that_leaves_no_way_is_refused)
{
	need_gdrcopy();
	accept_bans_without_rdma();
	for (int on_domain = 0; on_domain < 2; on_domain++) {
		struct node *node = OPEN_NODE(WITH_GPU);
		struct fid *object = on_domain ? &node->domain->fid : &node->ep->fid;
		bool permitted = false;

		OK(set_flag(object, FI_OPT_HMEM_DEV_REG_COPY, false));
		RETURNS(set_flag(object, FI_OPT_CUDA_API_PERMITTED, false), -FI_EOPNOTSUPP);
		OK(fi_get_val(object, FI_OPT_CUDA_API_PERMITTED, &permitted));
		CHECK(permitted);
		OK(set_flag(object, FI_OPT_HMEM_DEV_REG_COPY, true));
		OK(set_flag(object, FI_OPT_CUDA_API_PERMITTED, false));
		RETURNS(set_flag(object, FI_OPT_HMEM_DEV_REG_COPY, false), -FI_EOPNOTSUPP);
		RETURNS(set_p2p(object, FI_HMEM_P2P_REQUIRED), -FI_EOPNOTSUPP);
	}
}

/* The NCCL plugin reads this answer, and then stages through host memory itself. */
TEST(without_gdrcopy_a_ban_is_refused)
{
	need_standin();
	setenv("STANDIN_NO_GDRCOPY", "1", 1);
	accept_bans_without_rdma();
	struct node *node = OPEN_NODE(WITH_GPU, .disabled = true);
	RETURNS(set_flag(&node->ep->fid, FI_OPT_CUDA_API_PERMITTED, false), -FI_EOPNOTSUPP);
	RETURNS(set_flag(&node->domain->fid, FI_OPT_CUDA_API_PERMITTED, false), -FI_EOPNOTSUPP);
	OK(set_flag(&OPEN_NODE()->ep->fid, FI_OPT_CUDA_API_PERMITTED, false));
}

TEST(required_needs_a_link_to_local_peers)
{
	struct node *node = OPEN_NODE(WITH_GPU);
	int answer = provider_is("tcp") ? -FI_EOPNOTSUPP : 0;
	RETURNS(set_p2p(&node->ep->fid, FI_HMEM_P2P_REQUIRED), answer);
	RETURNS(set_p2p(&node->domain->fid, FI_HMEM_P2P_REQUIRED), answer);
	if (provider_is("hybrid")) {
		struct fid *ep = &OPEN_NODE(WITH_GPU, .disabled = true)->ep->fid;
		OK(set_p2p(ep, FI_HMEM_P2P_REQUIRED));
		RETURNS(set_flag(ep, FI_OPT_SHARED_MEMORY_PERMITTED, false), -FI_EOPNOTSUPP);
		OK(set_p2p(ep, FI_HMEM_P2P_ENABLED));
		OK(set_flag(ep, FI_OPT_SHARED_MEMORY_PERMITTED, false));
		RETURNS(set_p2p(ep, FI_HMEM_P2P_REQUIRED), -FI_EOPNOTSUPP);
	}
	OK(fi_param_set(NULL, "hmem_p2p", "required"));
	RETURNS(ask_for_hmem(FI_MR_HMEM), answer ? -FI_ENODATA : 0);
}

TEST(a_program_that_does_not_ask_makes_no_call)
{
	need_standin();
	OPEN_PAIR(a, b);
	CHECK(!(a->info->caps & FI_HMEM) && !(a->info->domain_attr->mr_mode & FI_MR_HMEM));
	TRANSFER(a, b, MIB);
	CHECK_EQ(calls_of("cuInit") + calls_of("gdr_open"), 0);
}

/* scripts/suites/gpu runs these two on stand-ins that lack symbols. */
TEST(an_old_driver_serves, .on_request = true)
{
	CHECK(!device_caps().dmabuf);
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, VIRTUAL, MIB), to = registered(b, DEVICE, MIB);
	MOVE(a, &from, b, &to, MIB);
}

TEST(a_missing_symbol_is_an_error, .on_request = true)
{
	struct memory memory = allocate(DEVICE, MIB);
	OK(fi_param_set(NULL, "log_level", "warn"));
	struct node *node = OPEN_NODE(WITH_GPU);
	capture_stderr();
	RETURNS(try_register(node, &memory, 0), -FI_ENOSYS);
	CHECK_CONTAINS(captured_stderr(), "the CUDA driver has no cuEventCreate");
}
