/* Devices and kernels unlike the guest's own. */
#include "rdma_double.h"

#include <rdma/fi_ext.h>
#include <sys/prctl.h>
#include <sys/resource.h>

/* The answers' domains, or their fabrics. */
static const char *offered(const char *name, bool fabrics)
{
	struct fi_info *hints = hints_for(&(struct node_spec){.provider = name, .addr_format = FI_SOCKADDR_IN});
	struct fi_info *list = NULL;
	char *text = buffer_of(KIB);
	fi_getinfo(fi_version(), NULL, NULL, 0, hints, &list);
	for (struct fi_info *info = list; info; info = info->next)
		strcat(strcat(text, fabrics ? info->fabric_attr->name : info->domain_attr->name), " ");
	fi_freeinfo(list);
	fi_freeinfo(hints);
	return text;
}

TEST(a_few_timeouts_of_an_address_or_a_route_are_retried, ALONE)
{
	OPEN_PAIR(a, b);
	the_double()->address_timeouts = 2;
	the_double()->route_timeouts = 1;
	TRANSFER(a, b, 8);
	CHECK_EQ(the_double()->address_timeouts + the_double()->route_timeouts, 0);
}

TEST(but_not_for_ever, ALONE)
{
	OPEN_PAIR(a, b);
	the_double()->route_timeouts = 1000;
	CHECK_CONTAINS(refused_send(a, b->addr).text, "no RDMA path");
}

static void ask_for_dscp(struct fi_info *hints)
{
	hints->tx_attr->tclass = fi_tc_dscp_set(26);
}

TEST(both_ends_take_the_programs_traffic_class_unless_the_variable_is_set, ALONE)
{
	OPEN_PAIR(a, b, .edit_hints = ask_for_dscp);
	TRANSFER(a, b, 8);
	CHECK_EQ(the_double()->pairs_in_class[4 * 26], 2);
	setenv("FI_VERBS_TOS", "106", 1);
	OPEN_PAIR(c, d, .edit_hints = ask_for_dscp);
	TRANSFER(c, d, 8);
	CHECK_EQ(the_double()->pairs_in_class[106], 2);
}

TEST(ordering_is_relaxed_unless_that_is_switched_off, ALONE)
{
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	the_double()->relaxed_registrations = 0;
	TRANSFER(a, b, LARGE);
	CHECK_EQ(the_double()->relaxed_registrations, 2);
	setenv("FI_VERBS_RELAXED_ORDERING", "0", 1);
	OPEN_PAIR(c, d);
	TRANSFER(c, d, LARGE);
	CHECK_EQ(the_double()->relaxed_registrations, 2);
}

TEST(a_thousand_transfers_of_a_region_through_two_endpoints_register_it_once, ALONE)
{
	char *own = count_in(MAP_PRIVATE, LARGE), *far = buffer_of(LEAST);
	OPEN_PAIR(a, b);
	struct node *twin = OPEN_NODE(.domain_of = a);
	insert_name(twin, name_of(a));
	insert_name(twin, name_of(b));
	close_with_node(a, &register_region(a, own, LARGE, FI_SEND | FI_RECV).mr->fid);
	close_with_node(b, &register_region(b, far, LEAST, FI_SEND | FI_RECV).mr->fid);
	for (int i = 0; i < 500; i++) {
		send_between(i % 2 ? twin : a, own + i, b, far);
		send_between(b, far, a, own + 2 * i);
	}
	CHECK_EQ(the_double()->registrations, 1);
	CHECK_EQ(the_double()->protection_domains, 2);
	close_node(twin);
}

TEST(a_thousand_reads_and_writes_register_each_region_once, ALONE)
{
	char *pages = count_in(MAP_PRIVATE, 2 * LARGE);
	OPEN_PAIR(a, b, .caps = FI_RMA);
	struct region near = register_region(a, pages, LARGE, FI_READ | FI_WRITE);
	struct region far = register_region(b, pages + LARGE, LARGE, REMOTE_ACCESS);
	for (int i = 0; i < 1000; i++) {
		POST((i % 2 ? rma_read : rma_write)(a, b->addr, pages + i, LEAST, far.address, far.key, 0));
		AWAIT(a, pages + i);
	}
	CHECK_EQ(the_double()->registrations, 2);
	OK(fi_close(&near.mr->fid));
	OK(fi_close(&far.mr->fid));
}

TEST(a_key_that_passes_from_region_to_region_breaks_no_queue_pair, ALONE)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	for (int i = 0; i < 10; i++) {
		char *far = buffer_of(LEAST), *near = pattern_of(LEAST, i);
		struct fid_mr *mr;
		OK(fi_mr_reg(b->domain, far, LEAST, FI_REMOTE_WRITE, 0, 7, 0, &mr, NULL));
		SEND(b, a->addr, 8, 1);
		RECEIVE(a, 8, 1);
		POST(rma_write(a, b->addr, near, LEAST, 0, 7, 0));
		AWAIT(a, near);
		CHECK_PATTERN(far, LEAST, i);
		OK(fi_close(&mr->fid));
	}
	CHECK_EQ(the_double()->pairs_made, 4);
}

TEST(with_no_second_queue_pair_at_either_end_the_target_serves, ALONE)
{
	for (int most = 2; most < 4; most++) {
		*the_double() = (struct rdma_core){.most_pairs = most};
		OPEN_PAIR(a, b, .caps = FI_RMA);
		struct region region = new_region(b, LEAST, REMOTE_ACCESS);
		for (int i = 0; i < 2; i++) {
			POST(rma_write(a, b->addr, pattern_of(LEAST, i), LEAST, region.address, region.key, 0));
			AWAIT(a, ANY_CONTEXT);
			CHECK_PATTERN(region.bytes, LEAST, i);
		}
		close_all_nodes();
	}
}

/* The registrations that two messages make of a new region, with no help from the cache. */
static int registrations_of(int kind, size_t len, const char *setting)
{
	setenv("FI_VERBS_KEEP_REGIONS", setting, 1);
	setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
	char *own = count_in(kind, len);
	OPEN_PAIR(a, b);
	close_with_node(a, &register_region(a, own, len, FI_SEND).mr->fid);
	for (int i = 0; i < 2; i++)
		send_between(a, own, b, buffer_of(LEAST));
	close_all_nodes();
	return the_double()->registrations;
}

TEST(shared_memory_is_kept_only_on_a_promise_and_a_reservation_never, ALONE)
{
	CHECK_EQ(registrations_of(MAP_SHARED, LARGE, "watched"), 2);
	CHECK_EQ(registrations_of(MAP_SHARED, LARGE, "always"), 1);
	CHECK_EQ(registrations_of(MAP_PRIVATE, LARGE, "never"), 2);
	CHECK_EQ(registrations_of(MAP_PRIVATE, 1024 * MIB, "always"), 2);
}

static size_t retries_for_lack_of_a_buffer(void)
{
	size_t count;
	FILE *file = fopen("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err", "r");
	CHECK(file && fscanf(file, "%zu", &count) == 1);
	fclose(file);
	return count;
}

/* Gives whether a card had to try again. Root is not held to the limit, but the library goes by it. */
static bool flood_from_eight(rlim_t locked_memory)
{
	enum { SENDERS = 8 };
	struct node *nodes[SENDERS + 1];
	size_t counts[SENDERS] = {0}, retries = retries_for_lack_of_a_buffer();
	SYSTEM(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){locked_memory, RLIM_INFINITY}));
	open_group(nodes, COUNT_OF(nodes), &(struct node_spec){.caps = FI_TAGGED | FI_DIRECTED_RECV});
	struct node *stalled = nodes[SENDERS];
	for (int i = 0; i < SENDERS; i++)
		TRANSFER(nodes[i], stalled, 8);
	/* In the second round, each has been lent more. */
	for (int round = 0; round < 2; round++) {
		stalled->paused = true;
		for (double last = now(); now() - last < scaled(0.02); drive())
			for (int i = 0; i < SENDERS; i++)
				if (!fi_tinject(nodes[i]->ep, "", 0, stalled->addr, counts[i]))
					counts[i]++, last = now();
		stalled->paused = false;
		drive_for(scaled(0.02));
	}
	for (int i = 0; i < SENDERS; i++)
		for (size_t tag = 0; tag < counts[i]; tag++) {
			POST(fi_trecv(stalled->ep, NULL, 0, NULL, nodes[i]->addr, 0, ~0ull, stalled));
			CHECK_EQ(AWAIT(stalled, stalled).tag, tag);
		}
	close_all_nodes();
	return retries_for_lack_of_a_buffer() > retries;
}

TEST(eight_senders_fit_the_queue_of_a_paused_peer_or_else_their_cards_try_again, ALONE)
{
	CHECK(!flood_from_eight(RLIM_INFINITY));
	CHECK(!flood_from_eight(8 * MIB));
	CHECK(flood_from_eight(MIB));
}

TEST(with_no_shared_receive_queue_each_pair_has_room_for_its_sender, ALONE)
{
	the_double()->has_no_shared_queue = true;
	CHECK_CONTAINS(offered("verbs", false), "rxe0");
	CHECK(!flood_from_eight(RLIM_INFINITY));
	CHECK(!flood_from_eight(8 * MIB));
	CHECK_EQ(the_double()->shared_queue_count, 0);
}

TEST(and_peers_beyond_its_completion_queue_are_refused_with_the_reason, ALONE)
{
	struct node *nodes[5];
	the_double()->has_no_shared_queue = true;
	/* It leaves room for three. */
	SYSTEM(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){256 * KIB, RLIM_INFINITY}));
	open_group(nodes, COUNT_OF(nodes), &(struct node_spec){0});
	for (int i = 1; i < 4; i++)
		TRANSFER(nodes[0], nodes[i], 8);
	CHECK_CONTAINS(refused_send(nodes[0], nodes[4]->addr).text, "serves only 3 peers");
	TRANSFER(nodes[1], nodes[0], LARGE);
}

TEST(a_caller_with_the_wrong_secret_gets_no_queue_pair, ALONE)
{
	setenv("FI_TCP_SECRET", "one", 1);
	struct node *listener = OPEN_NODE();
	const char *secrets[] = {"another", ""};
	for (int i = 0; i < 2; i++) {
		setenv("FI_TCP_SECRET", secrets[i], 1);
		struct node *caller = OPEN_NODE();
		CHECK_EQ(refused_send(caller, insert_name(caller, name_of(listener))).err, FI_EKEYREJECTED);
		CHECK_EQ(the_double()->pairs_made, i + 1);
	}
}

TEST(a_fatal_event_fails_what_waits_and_blames_our_device, ALONE)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_DIRECTED_RECV);
	char *received = buffer_of(8);
	TRANSFER(a, b, 8);
	POST(tagged_receive(a, b->addr, received, 8, 1, 0));
	the_double()->raise(EVENT_PORT_ERR, NULL);
	drive_for(0.1);
	TRANSFER(a, b, 8);
	b->paused = true;
	the_double()->raise(EVENT_DEVICE_FATAL, NULL);
	CHECK_CONTAINS(AWAIT_ERROR(a, received, FI_EIO).text, "our RDMA device rxe0");
	CHECK_EQ(refused_send(a, b->addr).err, FI_EIO);
}

TEST(a_broken_queue_fails_only_its_endpoint_whichever_reads_the_event, ALONE)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_DIRECTED_RECV);
	OPEN_PAIR(c, d);
	char *received = buffer_of(8);
	TRANSFER(a, b, 8);
	TRANSFER(c, d, 8);
	POST(tagged_receive(a, b->addr, received, 8, 1, 0));
	a->paused = true;
	the_double()->raise(EVENT_SRQ_ERR, the_double()->shared_queues[0]);
	drive_for(0.1);
	a->paused = false;
	CHECK_CONTAINS(AWAIT_ERROR(a, received, FI_EIO).text, "SRQ");
	TRANSFER(c, d, 8);
}

static void on_the_second_device(struct fi_info *hints)
{
	hints->domain_attr->name = strdup("rxe1");
}

static void on_the_first_interface(struct fi_info *hints)
{
	hints->domain_attr->name = strdup("rdma0");
}

static void on_its_subnet(struct fi_info *hints)
{
	hints->fabric_attr->name = strdup("198.51.100.0/24");
}

static void without_shm(struct node *node)
{
	OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &(bool){false}, sizeof(bool)));
}

TEST(two_devices_on_two_subnets_are_one_fabric_and_two_domains_of_hybrid, ALONE)
{
	run_command("ip link add rdma1 mtu 9000 type dummy && ip address add 198.51.100.1/24 dev rdma1 && "
		    "ip link set rdma1 up && rdma link add rxe1 type rxe netdev rdma1");
	unsetenv("FI_TCP_IFACE");
	const char *fabrics = offered("verbs", true), *domains = offered("hybrid", false);
	OPEN_PAIR(a, b, .provider = "hybrid", .edit_hints = on_the_second_device, .before_enable = without_shm);
	TRANSFER(a, b, LARGE);
	run_command("[ $(rdma resource show qp link rxe1/1 | grep -c 'pid %d ') = 2 ]", getpid());
	OPEN_NODE(.provider = "hybrid", .edit_hints = on_the_first_interface);
	OPEN_NODE(.host = "198.51.100.1", .edit_hints = on_its_subnet);
	close_all_nodes();
	run_command("ip link set rdma1 down");
	CHECK(!strcmp(fabrics, "IB-0xfe80000000000000 IB-0xfe80000000000000 "));
	CHECK(!strcmp(domains, "rxe0 rxe1 "));
}

static void send_large(struct peer parent, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE(.provider = "shm");
	SEND(node, meet(parent, node), MIB, 1);
}

/* Yama lets a parent read its child, so the child is the one that receives. */
static void receive_large(struct peer parent, void *is_allowed)
{
	struct node *node = OPEN_NODE(.provider = "shm");
	meet(parent, node);
	capture_stderr();
	RECEIVE(node, MIB, 1);
	CHECK_EQ(!strstr(captured_stderr(), "FI_SHM_ALLOW_PTRACE"), *(bool *)is_allowed);
}

static void copy_as_a_plain_user(struct peer parent, void *is_allowed)
{
	(void)parent;
	SYSTEM(setuid(65534));
	SYSTEM(prctl(PR_SET_DUMPABLE, 1));
	setenv("FI_SHM_ALLOW_PTRACE", *(bool *)is_allowed ? "1" : "0", 1);
	struct peer receiver = start_peer(receive_large, is_allowed);
	send_large(receiver, NULL);
	join_peer(receiver);
}

TEST(under_yama_a_refused_copy_is_named_and_a_setting_allows_it, ALONE)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	run_command("echo 1 >/proc/sys/kernel/yama/ptrace_scope");
	join_peer(start_peer(copy_as_a_plain_user, &(bool){false}));
	join_peer(start_peer(copy_as_a_plain_user, &(bool){true}));
	run_command("echo 0 >/proc/sys/kernel/yama/ptrace_scope");
}
