/* What only an RDMA device shows. They run in scripts/rdma-guest: make test-verbs. */
#include "support.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/fi_ext.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>

#define VERBS .providers = "verbs"
#define CAPS (FI_TAGGED | FI_RMA | FI_DIRECTED_RECV)

enum { LARGE = 256 * KIB };

struct counters {
	const char *text;
	size_t copied, transfers, moved;
};

static size_t number_after(const char *text, const char *line, const char *label)
{
	const char *found = strstr(text, line);
	return found && (found = strstr(found, label)) ? strtoull(found + strlen(label), NULL, 10) : 0;
}

static struct counters close_and_count(struct node *node)
{
	OK(fi_param_set_bool(NULL, "stats", true));
	capture_stderr();
	close_node(node);
	const char *text = captured_stderr();
	return (struct counters){text, number_after(text, "link verbs:", "bytes sent "),
				 number_after(text, "by RDMA", "transfers "),
				 number_after(text, "by RDMA", "bytes ")};
}

static void write_and_read(struct node *a, struct node *b, struct region region, size_t len)
{
	char *written = pattern_of(len, len), *read = buffer_of(len);
	POST(rma_write(a, b->addr, written, len, region.address, region.key, 0));
	AWAIT(a, written);
	CHECK_PATTERN(region.bytes, len, len);
	POST(rma_read(a, b->addr, read, len, region.address, region.key, 0));
	AWAIT(a, read);
	CHECK_PATTERN(read, len, len);
}

TEST(large_transfers_are_not_copied, VERBS)
{
	/* Longer than Soft-RoCE's longest message. */
	enum { LEN = 9 * MIB + 1 };
	OPEN_PAIR(a, b, .caps = CAPS);
	TRANSFER(a, b, LEN);
	write_and_read(a, b, new_region(b, LARGE, REMOTE_ACCESS), LARGE);
	struct counters target = close_and_count(b), initiator = close_and_count(a);
	CHECK_EQ(target.transfers, 3);
	CHECK_EQ(target.moved, LEN + 2 * LARGE);
	CHECK(initiator.copied > 0 && initiator.copied + target.copied < KIB);
}

TEST(segments_on_both_sides_go_by_rdma, VERBS)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	struct region first = new_region(b, LARGE, REMOTE_ACCESS), second = new_region(b, LARGE, REMOTE_ACCESS);
	char *sent = pattern_of(2 * LARGE, 1), *read = buffer_of(2 * LARGE);
	struct fi_rma_iov remote[] = {{first.address, LARGE, first.key}, {second.address, LARGE, second.key}};
	struct iovec from[] = {{sent, 5}, {NULL, 0}, {sent + 5, 2 * LARGE - 5}};
	struct iovec into[] = {{read, LARGE + 7}, {read + LARGE + 7, LARGE - 7}};
	POST(fi_writemsg(a->ep, &(struct fi_msg_rma){from, NULL, 3, b->addr, remote, 2, sent, 0}, 0));
	AWAIT(a, sent);
	CHECK(!memcmp(first.bytes, sent, LARGE) && !memcmp(second.bytes, sent + LARGE, LARGE));
	POST(fi_readmsg(a->ep, &(struct fi_msg_rma){into, NULL, 2, b->addr, remote, 2, read, 0}, 0));
	AWAIT(a, read);
	CHECK_PATTERN(read, 2 * LARGE, 1);
	CHECK_EQ(close_and_count(b).transfers, 2);
}

static char *map_at(char *address, int flags)
{
	char *pages = mmap(address, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

/* Leaves other pages at the same address. */
static void replace_pages(char *pages, int way)
{
	if (way == 0) {
		SYSTEM(munmap(pages, LARGE));
		CHECK(map_at(pages, MAP_FIXED_NOREPLACE) == pages);
	} else if (way == 1) {
		CHECK(mremap(map_at(NULL, 0), LARGE, LARGE, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == pages);
	} else {
		SYSTEM(madvise(pages, LARGE, MADV_DONTNEED));
	}
}

TEST(no_stale_pages_after_munmap_mremap_or_madvise, VERBS)
{
	OPEN_PAIR(a, b, .caps = CAPS);
	char *near = map_at(NULL, 0), *far = map_at(NULL, 0);
	struct region region = register_region(b, far, LARGE, REMOTE_ACCESS);
	for (int round = 0; round < 12; round++) {
		note("round %d", round);
		replace_pages(near, round % 3);
		replace_pages(far, round % 3);
		bool is_read = round / 3 == 3;
		fill_pattern(is_read ? far : near, LARGE, round);
		if (round / 3 < 2) {
			POST(tagged_receive(b, a->addr, far, LARGE, 1, 0));
			POST(tagged_send(a, b->addr, near, LARGE, 1, 0));
			AWAIT(b, far);
		} else {
			POST((is_read ? rma_read : rma_write)(a, b->addr, near, LARGE, region.address, region.key, 0));
		}
		AWAIT(a, near);
		CHECK_PATTERN(is_read ? near : far, LARGE, round);
	}
	OK(fi_close(&region.mr->fid));
	CHECK_EQ(close_and_count(b).transfers, 12);
}

TEST(closing_a_region_stops_the_card_and_spares_the_connection, VERBS)
{
	enum { LEN = 16 * MIB };
	OPEN_PAIR(a, b, .caps = CAPS);
	char *near = buffer_of(LEN), *far = buffer_of(LEN);
	for (int is_read = 0; is_read < 2; is_read++) {
		struct region region = register_region(b, far, LEN, REMOTE_ACCESS);
		volatile char *arrived = is_read ? near : far;
		memset(near, !is_read, LEN);
		memset(far, is_read, LEN);
		POST((is_read ? rma_read : rma_write)(a, b->addr, near, LEN, region.address, region.key, 0));
		WAIT_UNTIL(*arrived);
		OK(fi_close(&region.mr->fid));
		memset(far, 2, LEN);
		AWAIT_ERROR(a, near, FI_ENOKEY);
		CHECK_FILLED(far, LEN, 2);
		CHECK(!memchr(near, 2, LEN));
		TRANSFER(a, b, 8);
	}
	CHECK_CONTAINS(close_and_count(a).text, "link verbs: connections 1,");
}

TEST(nothing_overtakes_a_write_that_the_card_is_fetching, VERBS)
{
	enum { LEN = 6 * MIB };
	OPEN_PAIR(a, b, .caps = CAPS);
	struct region region = new_region(b, LEN, REMOTE_ACCESS);
	char *sent = pattern_of(LEN, 1), last = ~sent[LEN - 1], note_sent, note_taken;
	POST(tagged_receive(b, a->addr, &note_taken, 0, 1, 0));
	POST(rma_write(a, b->addr, sent, LEN, region.address, region.key, 0));
	POST(rma_write(a, b->addr, &last, 1, region.address + LEN - 1, region.key, 0));
	POST(tagged_send(a, b->addr, &note_sent, 0, 1, 0));
	AWAIT(b, &note_taken);
	CHECK(!memcmp(region.bytes, sent, LEN - 1) && region.bytes[LEN - 1] == last);
	for (int i = 0; i < 3; i++)
		AWAIT(a, ANY_CONTEXT);
}

TEST(a_flooded_peer_that_takes_nothing_holds_up_nobody_else, VERBS, .seconds = 60)
{
	enum { LEN = 1024 };
	struct node *nodes[3];
	open_group(nodes, 3, &(struct node_spec){0});
	struct node *a = nodes[0], *stalled = nodes[1], *bystander = nodes[2];
	char *sent = pattern_of(LEN, 1), *received = buffer_of(LEN);
	TRANSFER(a, stalled, 8);
	stalled->paused = true;
	size_t count = 0, before = resident_bytes();
	for (double last = now(); now() - last < scaled(0.1); drive())
		if (!fi_tinject(a->ep, sent, LEN, stalled->addr, count)) {
			CHECK(++count < 2000);
			last = now();
		}
	CHECK(count > 100 && resident_bytes() - before < 16 * MIB);
	TRANSFER(a, bystander, LEN);
	TRANSFER(bystander, a, LARGE);
	/* What was accepted arrives with no further call by the sender. */
	a->paused = true;
	stalled->paused = false;
	for (size_t tag = 0; tag < count; tag++) {
		POST(fi_trecv(stalled->ep, received, LEN, NULL, FI_ADDR_UNSPEC, 0, ~0ull, received));
		CHECK_EQ(AWAIT(stalled, received).tag, tag);
		CHECK_PATTERN(received, LEN, 1);
	}
}

TEST(an_inject_to_nobody_is_refused_in_the_end, VERBS)
{
	struct node *node = OPEN_NODE(), *gone = OPEN_NODE();
	fi_addr_t addr = insert_name(node, name_of(gone));
	close_node(gone);
	RETURNS(RETRY(fi_tinject(node->ep, "", 0, addr, 1)), -FI_ECONNREFUSED);
}

static void send_large(struct node *node, struct peer parent)
{
	barrier(parent);
	SEND(node, 0, LARGE, 1);
}

TEST(the_wait_descriptor_sees_a_connection_and_a_transfer_through, VERBS)
{
	struct node *node = OPEN_NODE(.wait = FI_WAIT_FD);
	struct remote remote = start_remote(node, (struct node_spec){0}, send_large);
	struct pollfd readable = {.events = POLLIN};
	struct fi_cq_tagged_entry entry;
	char *received = buffer_of(LARGE);
	OK(fi_control(&node->rx_cq->fid, FI_GETWAIT, &readable.fd));
	POST(tagged_receive(node, FI_ADDR_UNSPEC, received, LARGE, 1, 0));
	node->paused = true;
	barrier(remote.peer);
	for (int looks = 0; fi_cq_read(node->rx_cq, &entry, 1) != 1; looks++) {
		CHECK(looks < 100);
		if (!fi_trywait(node->fabric, &(struct fid *){&node->rx_cq->fid}, 1))
			CHECK_EQ(poll(&readable, 1, 1000 * scaled(PROMPTLY)), 1);
	}
	CHECK_PATTERN(received, LARGE, 1);
	node->paused = false;
	dismiss_remote(remote);
}

/* librdmacm keeps the device open for good, so the first round sets the mark. */
TEST(closing_gives_back_descriptors_and_locked_memory, VERBS)
{
	size_t descriptors = 0;
	for (int round = 0; round < 3; round++) {
		OPEN_PAIR(a, b);
		TRANSFER(a, b, LARGE);
		close_node(a);
		close_node(b);
		if (!round)
			descriptors = open_descriptors();
	}
	CHECK_EQ(open_descriptors(), descriptors);
	run_command("grep -q 'VmPin:[[:space:]]*0 kB' /proc/%d/status", getpid());
}

/* Root may lock any amount, so this also stops being root. */
static void limit_locked_memory(size_t limit)
{
	SYSTEM(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}));
	if (!geteuid())
		SYSTEM(setresuid(65534, 65534, 65534));
}

TEST(with_little_locked_memory_large_transfers_are_copied, VERBS)
{
	enum { LEN = 2 * MIB };
	limit_locked_memory(LEN + 3 * MIB / 2);
	OPEN_PAIR(a, b, .caps = CAPS);
	/* There is room for the initiator's buffer alone, and then not even for that. */
	struct region region = new_region(b, 2 * LEN, REMOTE_ACCESS);
	for (size_t len = LEN - LARGE; len <= 2 * LEN; len += LEN) {
		TRANSFER(a, b, len);
		write_and_read(a, b, region, len);
	}
	TRANSFER(a, b, LARGE);
	struct counters target = close_and_count(b);
	CHECK_CONTAINS(target.text, "pulled 3");
	CHECK_EQ(target.transfers, 1);
}

static void starve(struct fi_info *hints)
{
	(void)hints;
	limit_locked_memory(64 * KIB);
}

static void fail_to_send(struct node *node, struct peer parent)
{
	struct completion refused = refused_send(node, 0);
	CHECK_EQ(refused.err, FI_ENOMEM);
	CHECK_CONTAINS(refused.text, "(ulimit -l) is 64 KiB");
	barrier(parent);
}

TEST(with_no_locked_memory_both_sides_are_told_and_others_go_on, VERBS)
{
	struct node *node = OPEN_NODE();
	struct remote starved = start_remote(node, (struct node_spec){.edit_hints = starve}, fail_to_send);
	struct remote bystander = start_remote(node, (struct node_spec){0}, echo_once);
	barrier(starved.peer);
	CHECK_CONTAINS(refused_send(node, starved.addr).text, "ulimit -l");
	echo(node, bystander.addr);
	dismiss_remote(bystander);
	dismiss_remote(starved);
}

static void use_key_one(struct fi_info *hints)
{
	hints->ep_attr->auth_key = (uint8_t *)strdup("one");
	hints->ep_attr->auth_key_size = 3;
}

static void use_key_two(struct fi_info *hints)
{
	use_key_one(hints);
	memcpy(hints->ep_attr->auth_key, "two", 3);
}

TEST(only_equal_secrets_connect, VERBS)
{
	OPEN_PAIR(a, b, .edit_hints = use_key_one);
	struct node *strangers[] = {OPEN_NODE(), OPEN_NODE(.edit_hints = use_key_two)};
	for (size_t i = 0; i < COUNT_OF(strangers); i++) {
		CHECK_EQ(refused_send(strangers[i], insert_name(strangers[i], name_of(a))).err, FI_EKEYREJECTED);
		CHECK_EQ(refused_send(a, insert_name(a, name_of(strangers[i]))).err, FI_EKEYREJECTED);
	}
	TRANSFER(a, b, 8);
}

TEST(the_domain_is_a_device_under_both_names, VERBS)
{
	struct node *node = OPEN_NODE(), *layered = OPEN_NODE(.provider = "verbs;ofi_rxm");
	char path[128];
	snprintf(path, sizeof path, "/sys/class/infiniband/%s", node->info->domain_attr->name);
	SYSTEM(access(path, F_OK));
	CHECK(!strcmp(layered->info->fabric_attr->prov_name, "verbs;ofi_rxm"));
	CHECK_EQ(layered->info->ep_attr->protocol, FI_PROTO_RXM);
	check_transfer(HERE, node, insert_name(node, name_of(layered)), layered, 8);

	struct fi_info *hints = hints_for(&(struct node_spec){0}), *none;
	setenv("FI_VERBS_DEVICE_NAME", "absent", 1);
	RETURNS(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &none), -FI_ENODATA);
	fi_freeinfo(hints);
}

/* Soft-RoCE is on no bus, so this gives the guest's interface a card. */
TEST(the_device_is_reported_with_its_place_on_the_bus, VERBS)
{
	SYSTEM(unshare(CLONE_NEWNS));
	SYSTEM(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	SYSTEM(mount("none", "/sys/class/net", "tmpfs", 0, NULL));
	run_command("cd /sys/class/net && mkdir -p 0000:3b:00.1/card && ln -s 0000:3b:00.1/card rdma0");
	struct fi_info *info = OPEN_NODE()->info;
	CHECK(info->nic && !strcmp(info->nic->device_attr->name, info->domain_attr->name));
	CHECK_EQ(info->nic->bus_attr->attr.pci.bus_id, 0x3b);
	CHECK_EQ(info->nic->bus_attr->attr.pci.function_id, 1);
}

/* It takes the guest's interface down, so it runs alone and last. */
TEST(an_idle_connection_notices_a_lost_path, VERBS, .on_request = true)
{
	setenv("FI_TCP_KEEPALIVE", "2", 1);
	OPEN_PAIR(a, b, .caps = CAPS);
	char received[8];
	TRANSFER(a, b, 8);
	POST(tagged_receive(a, b->addr, received, 8, 1, 0));
	drive_for(3);
	CHECK_QUIET(a);
	b->paused = true;
	run_command("ip link set rdma0 down");
	struct completion lost = AWAIT_END(a, received);
	CHECK(lost.err);
	CHECK_CONTAINS(lost.text, "RDMA");
}

static void as_if_remote(struct node *node)
{
	bool permitted = false;
	OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &permitted,
		     sizeof permitted));
}

/* Has hybrid and tcp use the RDMA device's interface, where the runner would keep them on lo. */
static void leave_loopback(void)
{
	struct node *node = OPEN_NODE(.addr_format = FI_SOCKADDR_IN);
	setenv("FI_TCP_IFACE", inet_ntoa(((struct sockaddr_in *)node->info->src_addr)->sin_addr), 1);
	close_node(node);
}

#define REMOTE_HYBRID .provider = "hybrid", .before_enable = as_if_remote

static void check_only_link(struct node *a, struct node *b, const char *link)
{
	const char *links[] = {"shm", "tcp", "verbs"};
	check_transfer(HERE, a, insert_name(a, name_of(b)), b, LARGE);
	check_transfer(HERE, b, insert_name(b, name_of(a)), a, 8);
	for (int side = 0; side < 2; side++) {
		const char *text = close_and_count(side ? b : a).text;
		for (size_t i = 0; i < COUNT_OF(links); i++)
			CHECK_EQ(used_link(text, links[i]), !strcmp(links[i], link));
	}
}

TEST(hybrid_prefers_shm_then_verbs, VERBS)
{
	leave_loopback();
	check_only_link(OPEN_NODE(.provider = "hybrid"), OPEN_NODE(.provider = "hybrid"), "shm");
	check_only_link(OPEN_NODE(REMOTE_HYBRID), OPEN_NODE(REMOTE_HYBRID), "verbs");
}

TEST(hybrid_uses_tcp_for_a_peer_with_no_device, VERBS)
{
	leave_loopback();
	struct node *caller = OPEN_NODE(REMOTE_HYBRID), *called = OPEN_NODE(REMOTE_HYBRID);
	check_only_link(OPEN_NODE(REMOTE_HYBRID), OPEN_NODE(.provider = "tcp"), "tcp");
	setenv("FI_VERBS_IFACE", "none", 1);
	check_only_link(caller, OPEN_NODE(REMOTE_HYBRID), "tcp");
	check_only_link(OPEN_NODE(REMOTE_HYBRID), called, "tcp");
}

TEST(hybrid_uses_tcp_when_no_queue_can_be_made, VERBS)
{
	leave_loopback();
	limit_locked_memory(64 * KIB);
	check_only_link(OPEN_NODE(REMOTE_HYBRID), OPEN_NODE(REMOTE_HYBRID), "tcp");
}

TEST(hybrid_reports_a_dead_peer_on_verbs, VERBS)
{
	leave_loopback();
	struct node *node = OPEN_NODE(REMOTE_HYBRID, .caps = CAPS);
	struct remote victim = start_remote(node, (struct node_spec){REMOTE_HYBRID}, echo_once);
	char received[8];
	echo(node, victim.addr);
	POST(tagged_receive(node, victim.addr, received, 8, 1, 0));
	kill_peer(victim.peer);
	CHECK_EQ(AWAIT_FAILURE(node, received, victim.name).err, FI_ECONNRESET);
	CHECK_EQ(refused_send(node, victim.addr).err, FI_ECONNREFUSED);
	CHECK(used_link(close_and_count(node).text, "verbs"));
}
