/* When the back end is loaded, and where its answers stand. */

#include "site.h"

#define BASIC (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

/* The provider of the first answer that is no `tcp` or `shm`, which Open MPI and NCCL pass over. */
static const char *choice(uint32_t version, const char *name, uint64_t caps, int mr_mode)
{
	struct fi_info *hints = rdm_hints(name), *list;
	char *chosen = buffer_of(KIB);
	hints->caps = caps;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->domain_attr->mr_mode = mr_mode;
	fi_getinfo(version, NULL, NULL, 0, hints, &list);
	for (struct fi_info *info = list; info && !*chosen; info = info->next) {
		const char *own = info->fabric_attr->prov_name;
		if (strncmp(own, "tcp", 3) && strncmp(own, "shm", 3) && strcmp(own, "sm2"))
			strcpy(chosen, own);
	}
	fi_freeinfo(list);
	fi_freeinfo(hints);
	return chosen;
}

/* MPICH takes the first of the answers that have the most of what it likes. */
static const char *mpichs_choice(void)
{
	struct fi_info *list;
	char *chosen = buffer_of(KIB);
	int best = 0;
	OK(fi_getinfo(fi_version(), NULL, NULL, 0, NULL, &list));
	for (struct fi_info *info = list; info; info = info->next) {
		int score = __builtin_popcountll(info->caps & (FI_TAGGED | FI_MULTI_RECV | FI_RMA | FI_ATOMIC)) +
			    (info->domain_attr->cq_data_size >= 4) +
			    !!(info->tx_attr->msg_order & FI_ORDER_ATOMIC_WAW);
		if (score > best)
			best = score, strcpy(chosen, info->fabric_attr->prov_name);
	}
	fi_freeinfo(list);
	return chosen;
}

static void check_consumers_choose(const char *card)
{
	const uint64_t anywhere = FI_MSG | FI_TAGGED | FI_LOCAL_COMM | FI_REMOTE_COMM;
	const int modes = BASIC | FI_MR_ENDPOINT;
	capture_stderr();
	CHECK_TEXT(mpichs_choice(), card);
	note("Open MPI's MTL and BTL");
	CHECK_TEXT(choice(FI_VERSION(1, 18), NULL, anywhere | FI_DIRECTED_RECV, 0), card);
	CHECK_TEXT(choice(FI_VERSION(1, 18), NULL, FI_RMA | FI_ATOMIC, modes), card);
	note("the NCCL plugin, with and without device memory");
	CHECK_TEXT(choice(FI_VERSION(1, 18), NULL, anywhere | FI_RMA | FI_HMEM, modes | FI_MR_HMEM), card);
	CHECK_TEXT(choice(FI_VERSION(1, 6), NULL, anywhere, modes | FI_MR_LOCAL), card);
	CHECK_TEXT(captured_stderr(), "");
}

TEST(every_consumer_chooses_efa, .once = true, .quick = true)
{
	make_efa_host();
	check_consumers_choose("efa");
	CHECK_TEXT(answers(NULL, 0, rdm_hints(NULL), false), "efa hybrid tcp shm tcp;ofi_rxm sm2");
}

TEST(every_consumer_chooses_cxi, .once = true)
{
	add_card("cxi", "cxi0", "cxi_ss1");
	use_site_library();
	check_consumers_choose("cxi");
}

/* Open MPI's first hints are such, and it asks for less only if nothing that it likes answers. */
TEST(hints_that_the_card_refuses_do_not_lead_to_hybrid, .once = true)
{
	make_efa_host();
	CHECK_TEXT(choice(API_VERSION, NULL, FI_TAGGED, FI_MR_ALLOCATED), "");
	CHECK_TEXT(choice(API_VERSION, "hybrid", FI_TAGGED, FI_MR_ALLOCATED), "hybrid");
	CHECK_TEXT(choice(API_VERSION, NULL, FI_TAGGED, 0), "efa");
}

TEST(our_own_providers_never_load_it, .once = true)
{
	const char *names[] = {"hybrid", "tcp", "tcp;ofi_rxm", "ofi_rxm", "shm"};
	make_efa_host();
	for (size_t i = 0; i < COUNT_OF(names); i++)
		CHECK(*answers(NULL, 0, rdm_hints(names[i]), false));
	close_node(OPEN_NODE(.provider = "tcp"));
	CHECK(!is_loaded(built_file("site_libfabric.so")));
}

TEST(nor_does_a_survey_that_is_kept_to_them, .once = true)
{
	make_efa_host();
	setenv("FI_PROVIDER", "hybrid,shm", 1);
	capture_stderr();
	CHECK_TEXT(answers(NULL, 0, NULL, false), "hybrid shm");
	listed("FI_BACKEND");
	CHECK_TEXT(captured_stderr(), "");
	CHECK(!is_loaded(built_file("site_libfabric.so")));
}

TEST(a_name_that_is_handed_over_is_the_back_ends, .once = true)
{
	use_site_library();
	OK(fi_param_set(NULL, "backend_providers", "shm,udp"));
	capture_stderr();
	struct site site = open_site("shm");
	CHECK_TEXT(site.info->fabric_attr->name, "site's shm");
	CHECK(!site.info->next);
	close_site(&site);
	CHECK_CONTAINS(captured_stderr(), "FI_BACKEND_PROVIDERS names udp, which /");
	CHECK_CONTAINS(answers(NULL, 0, NULL, false), "udp");
	RETURNS(fi_param_set(NULL, "backend_providers", "tcp"), -FI_EBUSY);
	RETURNS(fi_param_set(NULL, "backend", "none"), -FI_EBUSY);
}

TEST(what_a_handed_over_name_cannot_honour_is_said, .once = true)
{
	use_site_library();
	setenv("FI_BACKEND_PROVIDERS", "efa,shm,tcp", 1);
	setenv("FI_TCP_SECRET", "a long random one", 1);
	setenv("FI_TCP_IFACE", "l*", 1);
	capture_stderr();
	answers(NULL, 0, NULL, false);
	const char *said = captured_stderr();
	CHECK_CONTAINS(said, "FI_TCP_SECRET does not guard efa");
	CHECK(!strstr(said, "does not guard shm"));
	CHECK_CONTAINS(said, "only one interface's name in FI_TCP_IFACE");
}

TEST(a_name_that_it_lacks_too_stays_with_our_tcp, .once = true)
{
	use_site_library();
	OPEN_PAIR(a, b, .provider = "sockets");
	TRANSFER(a, b, KIB);
}

TEST(an_older_one_is_asked_for_its_own_version, .once = true)
{
	make_efa_host();
	setenv("SITE_API", "17", 1);
	struct site site = open_site("efa");
	CHECK_EQ(site.info->fabric_attr->api_version, FI_VERSION(1, 17));
	close_site(&site);
	struct fi_info *hints = rdm_hints("efa");
	hints->domain_attr->max_group_id = 1;
	CHECK_TEXT(answers(NULL, 0, hints, false), "");
}

TEST(its_extensions_and_its_registration_cache_are_reached, .once = true)
{
	struct fid *cache;
	struct fid_ep *ep;
	bool is_emulated = true;
	make_efa_host();
	OK(fi_open(FI_VERSION(1, 13), "mr_cache", NULL, 0, 0, &cache, NULL));
	OK(fi_close(cache));
	struct site site = open_site("efa");
	OK(fi_endpoint(site.domain, site.info, &ep, NULL));
	OK(fi_getopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_EFA_EMULATED_READ, &is_emulated, &(size_t){1}));
	CHECK(!is_emulated);
	RETURNS(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_EFA_RNR_RETRY, &is_emulated, 1),
		-FI_ENOPROTOOPT);
	OK(fi_close(&ep->fid));
	close_site(&site);
}

/* Surveys twice, with no log level set, and checks that the text is told once. */
static void check_told(const char *text)
{
	capture_stderr();
	CHECK_CONTAINS(answers(NULL, 0, NULL, false), "hybrid");
	answers(NULL, 0, rdm_hints("efa"), false);
	CHECK_CONTAINS(answers(NULL, 0, rdm_hints(NULL), false), "hybrid");
	const char *log = captured_stderr();
	CHECK_CONTAINS(log, text);
	CHECK_EQ(count_of_text(log, "\n"), 1);
}

TEST(a_card_with_no_back_end_draws_one_warning, .once = true, .quick = true)
{
	make_efa_host();
	setenv("FI_BACKEND", "none", 1);
	check_told("the EFA card rdmap16s27 and 1 more, as FI_BACKEND is none");
}

TEST(and_so_does_one_that_the_back_end_lacks, .once = true)
{
	add_card("cxi", "hfi1_0", "hfi1");
	use_site_library();
	setenv("FI_PROVIDER", "^cxi", 1);
	check_told("site_libfabric.so offers no opx or psm2; set FI_BACKEND");
}

TEST(a_missing_file_is_named, .once = true)
{
	setenv("FI_BACKEND", "/nowhere/libfabric.so.1", 1);
	check_told("FI_BACKEND=/nowhere/libfabric.so.1 cannot be used: No such file");
}

TEST(so_is_one_that_is_no_library, .once = true)
{
	setenv("FI_BACKEND", file_holding("text"), 1);
	check_told("cannot be used: it is no 64-bit shared library");
}

TEST(or_no_libfabric, .once = true)
{
	setenv("FI_BACKEND", built_file("libloop-fi.so"), 1);
	check_told("cannot be used: it is no libfabric");
	CHECK(!is_loaded(built_file("libloop-fi.so")));
}

TEST(or_weft_itself, .once = true)
{
	setenv("FI_BACKEND", library_path(), 1);
	check_told("cannot be used: it is Weft");
}

TEST(or_too_old, .once = true)
{
	use_site_library();
	setenv("SITE_API", "6", 1);
	check_told("it is libfabric 1.6, and the oldest that can serve is 1.9");
}
