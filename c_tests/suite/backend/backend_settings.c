/* What the program sets reaches the back end. */

#include "site.h"

static size_t queue_size(void)
{
	struct site site = open_site("efa");
	size_t size = site.info->tx_attr->size;
	close_site(&site);
	return size;
}

TEST(a_parameter_arrives_and_then_cannot_change, .once = true, .quick = true)
{
	make_efa_host();
	OK(fi_param_set(NULL, "efa_tx_size", "2k"));
	CHECK_EQ(queue_size(), 2 * KIB);
	CHECK(!getenv("FI_EFA_TX_SIZE"));
	CHECK_CONTAINS(listed("FI_EFA_TX_SIZE")->help_string, "2k, set by the program");
	RETURNS(fi_param_set(NULL, "efa_tx_size", "64"), -FI_EBUSY);
	RETURNS(fi_param_set(NULL, "efa_tx_size", "many"), -FI_EINVAL);
}

TEST(the_environment_wins, .once = true)
{
	make_efa_host();
	setenv("FI_EFA_TX_SIZE", "55", 1);
	OK(fi_param_set(NULL, "efa_tx_size", "333"));
	CHECK_EQ(queue_size(), 55);
}

TEST(and_so_does_the_file, .once = true)
{
	make_efa_host();
	setenv("FI_CONFIG_FILE", file_holding("FI_EFA_TX_SIZE = \"77\"\n"), 1);
	OK(fi_param_set(NULL, "efa_tx_size", "333"));
	CHECK_EQ(queue_size(), 77);
}

static const char *as_read(struct site *site, const char *variable)
{
	void *text;
	OK(fi_open_ops(&site->domain->fid, variable, 0, &text, NULL));
	return text ? text : "unset";
}

TEST(gpu_settings_arrive_as_libfabrics_variables, .once = true)
{
	make_efa_host();
	OK(fi_param_set(NULL, "hmem_p2p", "disabled"));
	OK(fi_param_set(NULL, "hmem_cuda_use_dmabuf", "n"));
	OK(fi_param_set(NULL, "hmem_rocr_use_dmabuf", "n"));
	OK(fi_param_set(NULL, "hmem_cuda_sync_memops", "0"));
	struct site site = open_site("efa");
	CHECK_TEXT(as_read(&site, "FI_HMEM_DISABLE_P2P"), "1");
	CHECK_TEXT(as_read(&site, "FI_HMEM_CUDA_USE_DMABUF"), "0");
	CHECK_TEXT(as_read(&site, "FI_HMEM_ROCR_USE_DMABUF"), "0");
	CHECK_TEXT(as_read(&site, "FI_CXI_DISABLE_CUDA_SYNC_MEMOPS"), "1");
	close_site(&site);
}

TEST(its_own_defaults_stay_its_own_and_a_late_change_is_told, .once = true)
{
	make_efa_host();
	struct site site = open_site("efa");
	CHECK_TEXT(as_read(&site, "FI_HMEM_DISABLE_P2P"), "unset");
	CHECK_TEXT(as_read(&site, "FI_HMEM_CUDA_USE_DMABUF"), "1");
	CHECK(!getenv("FI_HMEM_CUDA_USE_DMABUF"));
	capture_stderr();
	OK(fi_param_set(NULL, "hmem_cuda_use_dmabuf", "0"));
	CHECK_CONTAINS(captured_stderr(), "FI_HMEM_CUDA_USE_DMABUF=0 comes too late for the back end");
	close_site(&site);
}

static struct fid_ep *open_endpoint(struct site *site)
{
	struct fid_ep *ep;
	OK(fi_endpoint(site->domain, site->info, &ep, NULL));
	return ep;
}

static bool may_call_cuda(struct fid *object)
{
	bool is_permitted;
	OK(fi_getopt(object, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &is_permitted, &(size_t){1}));
	return is_permitted;
}

static int permit(struct fid *object, bool is_permitted)
{
	return fi_setopt(object, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &is_permitted, 1);
}

static void close_endpoints(struct fid_ep **all, size_t count)
{
	for (size_t i = 0; i < count; i++)
		OK(fi_close(&all[i]->fid));
}

TEST(a_ban_on_the_process_reaches_every_endpoint, .once = true, .quick = true)
{
	make_efa_host();
	struct site before = open_site("efa");
	struct fid_ep *all[4] = {open_endpoint(&before)};
	OK(fi_close(&open_endpoint(&before)->fid));
	CHECK(may_call_cuda(&all[0]->fid));

	OK(fi_param_set(NULL, "hmem_cuda_api_permitted", "0"));
	struct site after = open_site("efa");
	CHECK(after.info->caps & FI_HMEM);
	all[1] = open_endpoint(&before);
	all[2] = open_endpoint(&after);
	OK(fi_scalable_ep(after.domain, after.info, &all[3], NULL));
	for (size_t i = 0; i < COUNT_OF(all); i++) {
		RETURNS(permit(&all[i]->fid, true), -FI_EOPNOTSUPP);
		CHECK(!may_call_cuda(&all[i]->fid));
	}
	RETURNS(permit(&after.domain->fid, true), -FI_EPERM);
	close_endpoints(all, COUNT_OF(all));
	close_site(&before);
	close_site(&after);
}

static void fail_to_close(struct fid_ep *ep, int error)
{
	char code[16];
	snprintf(code, sizeof code, "%d", error);
	setenv("SITE_CLOSE_ERROR", code, 1);
	RETURNS(fi_close(&ep->fid), -error);
	unsetenv("SITE_CLOSE_ERROR");
}

TEST(after_a_failed_close_a_ban_reaches_only_a_busy_endpoint, .once = true, .quick = true)
{
	make_efa_host();
	struct site site = open_site("efa");
	struct fid_ep *freed = open_endpoint(&site), *busy = open_endpoint(&site);
	fail_to_close(freed, FI_EINVAL);
	fail_to_close(busy, FI_EBUSY);
	OK(fi_param_set(NULL, "hmem_cuda_api_permitted", "0"));
	CHECK(!may_call_cuda(&busy->fid));
	OK(fi_close(&busy->fid));
	close_site(&site);
}

TEST(a_ban_on_a_domain_reaches_its_endpoints_only, .once = true, .quick = true)
{
	make_efa_host();
	struct site nccl = open_site("efa"), mpi = open_site("efa");
	struct fid_ep *all[4] = {open_endpoint(&nccl), open_endpoint(&nccl)};
	OK(permit(&all[1]->fid, false));
	OK(permit(&nccl.domain->fid, false));
	all[2] = open_endpoint(&nccl);
	all[3] = open_endpoint(&mpi);
	for (size_t i = 0; i < COUNT_OF(all); i++)
		CHECK_EQ(may_call_cuda(&all[i]->fid), i == 3);
	CHECK(!may_call_cuda(&nccl.domain->fid) && may_call_cuda(&mpi.domain->fid));

	/* Lifting it leaves an endpoint's own ban. */
	OK(permit(&nccl.domain->fid, true));
	for (size_t i = 0; i < COUNT_OF(all); i++)
		CHECK_EQ(may_call_cuda(&all[i]->fid), i != 1);
	close_endpoints(all, COUNT_OF(all));
	close_site(&nccl);
	close_site(&mpi);
}

TEST(a_domains_options_are_reached_as_with_libfabrics_headers, .once = true)
{
	make_efa_host();
	struct site site = open_site("efa");
	struct fid_ep *as_endpoint = (struct fid_ep *)site.domain;
	bool flag = false;
	int p2p = FI_HMEM_P2P_REQUIRED;
	OK(as_endpoint->ops->setopt(&site.domain->fid, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &flag, 1));
	OK(fi_set_val(&site.domain->fid, FI_OPT_FI_HMEM_P2P, &p2p));
	/* libfabric has no such switch for one domain. */
	RETURNS(fi_set_val(&site.domain->fid, FI_OPT_HMEM_DMABUF, &flag), -FI_EOPNOTSUPP);

	struct fid_ep *ep = open_endpoint(&site);
	CHECK(!may_call_cuda(&ep->fid));
	p2p = -1;
	OK(fi_getopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &p2p, &(size_t){sizeof p2p}));
	CHECK_EQ(p2p, FI_HMEM_P2P_REQUIRED);
	OK(fi_close(&ep->fid));
	close_site(&site);
}

TEST(a_provider_that_refuses_the_ban_loses_device_memory, .once = true)
{
	make_efa_host();
	setenv("SITE_NO_P2P", "1", 1);
	setenv("FI_LOG_LEVEL", "warn", 1);
	struct site site = open_site("efa");
	RETURNS(permit(&site.domain->fid, false), -FI_EOPNOTSUPP);
	CHECK(may_call_cuda(&site.domain->fid));

	struct fid_ep *ep = open_endpoint(&site), *later;
	capture_stderr();
	OK(fi_param_set(NULL, "hmem_cuda_api_permitted", "0"));
	CHECK_CONTAINS(captured_stderr(), "does not reach domain efa_0-rdm of the external provider efa");
	RETURNS(fi_endpoint(site.domain, site.info, &later, NULL), -FI_EOPNOTSUPP);

	struct fi_info *hints = rdm_hints("efa"), *info;
	hints->caps = FI_TAGGED | FI_HMEM;
	RETURNS(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info), -FI_ENODATA);
	hints->caps = FI_TAGGED;
	OK(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info));
	CHECK_EQ((info->caps | info->tx_attr->caps | info->rx_attr->caps) & FI_HMEM, 0);
	OK(fi_endpoint(site.domain, info, &later, NULL));
	close_endpoints((struct fid_ep *[]){ep, later}, 2);
	fi_freeinfo(info);
	fi_freeinfo(hints);
	close_site(&site);
}
