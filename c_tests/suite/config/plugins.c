/* The plugin is c_tests/doubles/libloop-fi.c. */

#include "config.h"

#include <libgen.h>
#include <sys/wait.h>

/* Puts the plugin's directory on the path, after `before`. */
static void use_plugin(const char *before)
{
	char file[KIB], path[2 * KIB];
	snprintf(file, sizeof file, "%s", built_file("libloop-fi.so"));
	snprintf(path, sizeof path, "%s%s", before, dirname(file));
	OK(fi_param_set(NULL, "provider_path", path));
}

TEST(a_plugin_takes_an_earlier_setting_and_carries_data, .once = true, .quick = true)
{
	OK(fi_param_set(NULL, "loop_mtu", "4k"));
	use_plugin("");
	struct fi_info *hints = rdm_hints("loop"), *info;
	OK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
	CHECK_TEXT(info->fabric_attr->prov_name, "loop");
	CHECK_EQ(info->fabric_attr->prov_version, FI_VERSION(1, 0));
	CHECK_EQ(info->ep_attr->max_msg_size, 4 * KIB);
	CHECK_TEXT(listed("FI_LOOP_MTU")->value, "4k");
	RETURNS(fi_param_set(NULL, "provider_path", "/elsewhere"), -FI_EBUSY);

	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_cq *cq;
	struct fid_ep *ep;
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK_EQ(fabric->api_version, FI_VERSION(1, 18));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG}, &cq, NULL));
	OK(fi_endpoint(domain, info, &ep, NULL));

	void *received = buffer_of(4 * KIB);
	struct fi_cq_msg_entry entry;
	OK(fi_recv(ep, received, 4 * KIB, NULL, FI_ADDR_UNSPEC, received));
	OK(fi_inject(ep, pattern_of(4 * KIB, 1), 4 * KIB, 0));
	RETURNS(fi_cq_read(cq, &entry, 1), 1);
	CHECK_PATTERN(entry.op_context, entry.len, 1);
	CHECK_EQ(entry.len, 4 * KIB);

	struct fid *objects[] = {&ep->fid, &cq->fid, &domain->fid, &fabric->fid};
	for (size_t i = 0; i < COUNT_OF(objects); i++)
		OK(fi_close(objects[i]));
	fi_freeinfo(info);
	fi_freeinfo(hints);
}

TEST(a_plugin_follows_the_built_in_providers_and_obeys_the_filter, .once = true)
{
	setenv("FI_PROVIDER", "loop,hybrid", 1);
	use_plugin("");
	CHECK_TEXT(answers(NULL, 0, NULL, false), "hybrid loop");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("^loop"), false), "hybrid");
	struct fi_info *hints = rdm_hints("loop"), *list;
	RETURNS(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &list), -FI_ENODATA);
	fi_freeinfo(hints);
}

TEST(a_process_wide_ban_takes_device_memory_from_a_plugin, .once = true)
{
	use_plugin("");
	struct fi_info *hints = rdm_hints("loop"), *list;
	hints->caps = FI_MSG | FI_HMEM;
	CHECK_TEXT(answers(NULL, 0, fi_dupinfo(hints), false), "loop");
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", 0));
	CHECK_TEXT(answers(NULL, 0, fi_dupinfo(hints), false), "");
	hints->caps = FI_MSG;
	OK(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &list));
	CHECK_EQ(list->caps | list->tx_attr->caps | list->rx_attr->caps, FI_MSG);
	fi_freeinfo(list);
	fi_freeinfo(hints);
}

TEST(a_process_wide_ban_names_a_plugins_open_domains, .once = true)
{
	use_plugin("");
	OK(fi_param_set(NULL, "log_level", "warn"));
	struct fi_info *hints = rdm_hints("loop"), *info;
	struct fid_fabric *fabric;
	struct fid_domain *closed, *open, *without_hmem;
	OK(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &closed, NULL));
	OK(fi_domain(fabric, info, &open, NULL));
	OK(fi_close(&closed->fid));
	info->caps = FI_MSG;
	OK(fi_domain(fabric, info, &without_hmem, NULL));

	capture_stderr();
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", 0));
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", 0));
	const char *log = captured_stderr(), *warning = "domain self of the external provider loop";
	CHECK_CONTAINS(log, warning);
	CHECK(!strstr(strstr(log, warning) + 1, warning));
	OK(fi_close(&without_hmem->fid));
	OK(fi_close(&open->fid));
	OK(fi_close(&fabric->fid));
	fi_freeinfo(info);
	fi_freeinfo(hints);
}

TEST(a_layer_stands_on_a_built_in_provider, .once = true, .quick = true)
{
	setenv("FI_LOOP_NAME", "ofi_loop", 1);
	setenv("FI_PROVIDER", "tcp", 1);
	use_plugin("");
	CHECK_TEXT(answers(NULL, 0, rdm_hints(NULL), false), "tcp tcp;ofi_rxm tcp;ofi_loop");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("tcp;ofi_loop"), false), "tcp;ofi_loop");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("tcp;ofi_rxm"), false), "tcp;ofi_rxm");
}

/* Intel MPI's directory has one. */
TEST(a_plugin_called_ofi_rxm_is_not_put_on_a_built_in_provider, .once = true)
{
	setenv("FI_LOOP_NAME", "ofi_rxm", 1);
	use_plugin("");
	CHECK(!strstr(answers(NULL, 0, rdm_hints(NULL), false), "hybrid;"));
	struct node *node = OPEN_NODE(.provider = "tcp;ofi_rxm");
	CHECK_EQ(node->info->ep_attr->protocol, FI_PROTO_RXM);
}

TEST(a_plugin_takes_over_an_alias_whatever_its_version, .once = true)
{
	setenv("FI_LOOP_NAME", "sockets", 1);
	setenv("FI_LOOP_VERSION", "1", 1);
	use_plugin("");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("sockets"), true), "self");
}

static const char *order_with_psm3_on(const char *domain)
{
	setenv("FI_LOOP_NAME", "psm3", 1);
	setenv("LOOP_DOMAIN", domain, 1);
	setenv("FI_PROVIDER", "hybrid,psm3", 1);
	setenv("FI_VERBS_IFACE", "none", 1);
	use_plugin("");
	return answers(NULL, 0, NULL, false);
}

TEST(a_plugin_for_a_fast_card_comes_before_tcp, .once = true)
{
	CHECK_TEXT(order_with_psm3_on("hfi1_0"), "psm3 hybrid");
}

TEST(but_not_where_it_runs_on_sockets_itself, .once = true)
{
	CHECK_TEXT(order_with_psm3_on("lo"), "hybrid psm3");
}

/* The plugin's domain is "self", and the built-in provider's is "shm". */
static void check_name_clash(const char *version, const char *before, const char *domain)
{
	setenv("FI_LOOP_NAME", "shm", 1);
	setenv("FI_LOOP_VERSION", version, 1);
	use_plugin(before);
	CHECK_TEXT(answers(NULL, 0, rdm_hints("shm"), true), domain);
}

TEST(an_older_plugin_gives_way_to_a_built_in_provider, .once = true)
{
	check_name_clash("1", "", "shm");
}

TEST(a_newer_plugin_replaces_a_built_in_provider, .once = true)
{
	check_name_clash("999", "", "self");
}

TEST(ranking_by_discovery_ignores_versions, .once = true)
{
	check_name_clash("1", "@", "self");
}

TEST(a_preferred_plugin_always_wins, .once = true)
{
	char preferred[KIB];
	snprintf(preferred, sizeof preferred, "+%s:", built_file("libloop-fi.so"));
	check_name_clash("1", preferred, "self");
}

TEST(bad_files_are_named_and_a_good_one_is_cleaned_up_at_exit, .once = true)
{
	char bad[KIB];
	snprintf(bad, sizeof bad, "/dev/null/plugins:+%s:+%s:", file_holding("text"), library_path());
	setenv("FI_LOG_LEVEL", "info", 1);
	capture_stderr();
	pid_t child = fork();
	if (!child) {
		use_plugin(bad);
		exit(strcmp(answers(NULL, 0, rdm_hints("loop"), false), "loop"));
	}
	int status;
	SYSTEM(waitpid(child, &status, 0));
	const char *log = captured_stderr();
	CHECK_EQ(status, 0);
	CHECK_CONTAINS(log, "FI_PROVIDER_PATH: /dev/null/plugins: Not a directory");
	CHECK_CONTAINS(log, "cannot load the provider in /proc/self/fd/");
	CHECK_CONTAINS(log, "is not used: it has no fi_prov_ini");
	CHECK_CONTAINS(log, "cleaned up");
}
