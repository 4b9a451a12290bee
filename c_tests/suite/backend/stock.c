/* A real libfabric as the back end. scripts/suites/backend names one in WEFT_TEST_STOCK. */

#include "site.h"

#include <dlfcn.h>

#define ON_STOCK .once = true, .on_request = true

static const char *use_stock(void)
{
	const char *path = getenv("WEFT_TEST_STOCK");
	if (!path)
		skip("WEFT_TEST_STOCK names no libfabric");
	setenv("FI_BACKEND", path, 1);
	return path;
}

static const char *file_of(void *code)
{
	Dl_info found;
	CHECK(dladdr(code, &found));
	return found.dli_fname;
}

static void allow_modes(struct fi_info *hints)
{
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
}

static void exchange_on(const char *name, const char *path)
{
	note("%s", name);
	OPEN_PAIR(a, b, .provider = name, .host = strcmp(name, "shm") ? "127.0.0.1" : NULL,
		  .edit_hints = allow_modes);
	CHECK_TEXT(a->info->fabric_attr->prov_name, name);
	CHECK_TEXT(file_of(a->ep->tagged->send), path);
	CHECK_TEXT(file_of(a->tx_cq->ops->read), path);
	TRANSFER(a, b, 8);
	TRANSFER(b, a, 100 * KIB);
	close_node(a);
	close_node(b);
}

TEST(it_takes_over_the_names_that_we_only_stand_in_for, ON_STOCK)
{
	const char *path = use_stock();
	exchange_on("tcp;ofi_rxm", library_path());
	CHECK(!is_loaded(path));
	exchange_on("sockets", path);
	exchange_on("udp;ofi_rxd", path);
	exchange_on("tcp;ofi_rxm", library_path());
}

TEST(but_not_where_they_must_prove_a_secret, ON_STOCK)
{
	use_stock();
	setenv("FI_TCP_SECRET", "words", 1);
	exchange_on("sockets", library_path());
}

/* Open MPI gives such hints on every host. */
TEST(it_is_not_looked_for_to_serve_a_card_that_the_host_lacks, ON_STOCK)
{
	const char *path = use_stock(), *names[] = {"efa", "usnic", "cxi", "opx", "psm2"};
	unsetenv("FI_BACKEND");
	for (size_t i = 0; i < COUNT_OF(names); i++) {
		struct fi_info *hints = rdm_hints(names[i]), *list;
		RETURNS(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &list), -FI_ENODATA);
		fi_freeinfo(hints);
	}
	CHECK(!is_loaded(path));
}

TEST(its_layers_stand_on_its_own_providers, ON_STOCK)
{
	const char *path = use_stock();
	OK(fi_param_set(NULL, "backend_providers", "tcp"));
	OK(fi_param_set(NULL, "ofi_rxm_tx_size", "333"));
	OK(fi_param_set(NULL, "ofi_rxm_rx_size", "333"));
	setenv("FI_OFI_RXM_RX_SIZE", "444", 1);
	exchange_on("tcp;ofi_rxm", path);
	exchange_on("hybrid", library_path());

	struct fi_info *hints = rdm_hints("tcp;ofi_rxm"), *list, *info;
	hints->caps = FI_ATOMIC;
	OK(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &list));
	info = fi_dupinfo(list);
	CHECK_EQ(info->tx_attr->size, 333);
	CHECK_EQ(info->rx_attr->size, 444);
	CHECK_CONTAINS(fi_tostr(info, FI_TYPE_INFO), "prov_name: tcp;ofi_rxm");
	CHECK_TEXT(listed("FI_OFI_RXM_TX_SIZE")->value, "333");
	fi_freeinfo(info);
	fi_freeinfo(list);
	fi_freeinfo(hints);
}

/* The library makes the request's fi_info, and the program copies and frees it through ours. */
TEST(a_connection_request_has_todays_sizes, ON_STOCK)
{
	use_stock();
	setenv("FI_BACKEND_PROVIDERS", "tcp", 1);
	struct fi_info *hints = rdm_hints("tcp"), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *eq;
	struct fid_cq *cq;
	struct fid_pep *listener;
	struct fid_ep *caller;
	struct name name = {.len = sizeof name.bytes};
	struct fi_eq_cm_entry entry;
	uint32_t event;
	hints->ep_attr->type = FI_EP_MSG;
	OK(fi_getinfo(API_VERSION, "127.0.0.1", NULL, FI_SOURCE, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));
	OK(fi_passive_ep(fabric, info, &listener, NULL));
	OK(fi_pep_bind(listener, &eq->fid, 0));
	OK(fi_listen(listener));
	OK(fi_getname(&listener->fid, name.bytes, &name.len));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){0}, &cq, NULL));
	OK(fi_endpoint(domain, info, &caller, NULL));
	OK(fi_ep_bind(caller, &eq->fid, 0));
	OK(fi_ep_bind(caller, &cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(caller));
	OK(fi_connect(caller, name.bytes, NULL, 0));
	WAIT_UNTIL((fi_cq_read(cq, NULL, 0), fi_eq_read(eq, &event, &entry, sizeof entry, 0) > 0));
	CHECK_EQ(event, FI_CONNREQ);

	struct fi_info *copy = fi_dupinfo(entry.info);
	CHECK_EQ(copy->domain_attr->max_group_id, 0);
	OK(fi_reject(listener, entry.info->handle, NULL, 0));
	struct fid *objects[] = {&caller->fid, &listener->fid, &cq->fid, &domain->fid, &eq->fid, &fabric->fid};
	for (size_t i = 0; i < COUNT_OF(objects); i++)
		OK(fi_close(objects[i]));
	struct fi_info *infos[] = {copy, entry.info, info, hints};
	for (size_t i = 0; i < COUNT_OF(infos); i++)
		fi_freeinfo(infos[i]);
}

static bool has_registered;

static int wants_all(const struct fi_provider *provider, enum fi_log_level level,
		     enum fi_log_subsys subsystem, uint64_t flags)
{
	(void)provider, (void)level, (void)subsystem, (void)flags;
	return true;
}

static void take_line(const struct fi_provider *provider, enum fi_log_level level,
		      enum fi_log_subsys subsystem, const char *function, int line, const char *text)
{
	(void)provider, (void)level, (void)subsystem, (void)function, (void)line;
	has_registered |= !!strstr(text, "registering provider: sockets");
}

TEST(its_lines_reach_an_imported_logger, ON_STOCK)
{
	static struct fi_ops_log ops = {.enabled = wants_all, .log = take_line};
	static struct fid_logging logger = {.ops = &ops};
	use_stock();
	OK(fi_import_log(API_VERSION, 0, &logger));
	CHECK_TEXT(answers(NULL, 0, rdm_hints("sockets"), false), "sockets");
	CHECK(has_registered);
}

TEST(or_the_log_that_the_program_has_turned_on, ON_STOCK)
{
	use_stock();
	OK(fi_param_set(NULL, "log_level", "info"));
	capture_stderr();
	CHECK_TEXT(answers(NULL, 0, rdm_hints("sockets"), false), "sockets");
	CHECK_EQ(count_of_text(captured_stderr(), "registering provider: sockets"), 1);
}

/* A second fi_prov_ini, and a second cleanup, would break most plugins. */
TEST(it_leaves_our_plugins_alone, ON_STOCK)
{
	char plugin[KIB];
	use_stock();
	snprintf(plugin, sizeof plugin, "%s", built_file("libloop-fi.so"));
	*strrchr(plugin, '/') = '\0';
	setenv("FI_PROVIDER_PATH", plugin, 1);
	setenv("FI_LOG_LEVEL", "info", 1);
	capture_stderr();
	CHECK_TEXT(answers(NULL, 0, rdm_hints("sockets"), false), "sockets");
	CHECK_EQ(count_of_text(captured_stderr(), "started with mtu"), 1);
}
