/* What only an RDMA device shows. They run in scripts/rdma-guest: make test-verbs. */
#include "../suite/endpoints/connection.h"
#include "support.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>
#include <rdma/fi_ext.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>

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
	CHECK(target.transfers == 1 && initiator.transfers == 2);
	CHECK(target.moved == LEN && initiator.moved == 2 * LARGE);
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

static void send_between(struct node *a, char *from, struct node *b, char *to, uint64_t seed)
{
	fill_pattern(from, LARGE, seed);
	POST(tagged_receive(b, a->addr, to, LARGE, 1, 0));
	POST(tagged_send(a, b->addr, from, LARGE, 1, 0));
	AWAIT(b, to);
	AWAIT(a, from);
	CHECK_PATTERN(to, LARGE, seed);
}

static size_t pinned_bytes(void)
{
	char status[4 * KIB] = "";
	FILE *file = fopen("/proc/self/status", "r");
	CHECK(file && fread(status, 1, sizeof status - 1, file));
	fclose(file);
	return KIB * number_after(status, "VmPin", ":");
}

static void close_inherited(struct peer parent, void *mr)
{
	(void)parent;
	OK(fi_close(mr));
}

/* Then only regions and queues stay pinned. */
static void cache_nothing(void)
{
	setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
}

TEST(a_kept_region_follows_its_pages_as_a_plain_user, VERBS)
{
	cache_nothing();
	limit_locked_memory(8 * MIB);
	OPEN_PAIR(a, b, .caps = CAPS);
	char *other = buffer_of(LARGE);
	TRANSFER(a, b, 8);
	size_t before = pinned_bytes();
	for (int way = 0; way < 3; way++) {
		note("way %d", way);
		char *pages = map_at(NULL, 0);
		/* The first shares pages with the second, which must still be watched when it has closed. */
		struct region first = register_region(a, pages, LARGE, FI_SEND);
		send_between(a, pages, b, other, 1);
		struct region second = register_region(b, pages, LARGE, FI_RECV);
		send_between(a, other, b, pages, 2);
		OK(fi_close(&first.mr->fid));
		join_peer(start_peer(close_inherited, second.mr));
		send_between(b, pages, a, other, 3);
		CHECK_EQ(pinned_bytes() - before, LARGE);
		replace_pages(pages, way);
		send_between(a, other, b, pages, 4);
		CHECK_EQ(pinned_bytes(), before);
		OK(fi_close(&second.mr->fid));
	}
}

static void ask_for_basic_mode(struct fi_info *hints)
{
	hints->domain_attr->mr_mode = FI_MR_BASIC;
}

TEST(a_region_that_is_closed_late_lends_no_old_pages_in_basic_mode, VERBS)
{
	OPEN_PAIR(a, b, .edit_hints = ask_for_basic_mode);
	char *pages = map_at(NULL, 0), *other = buffer_of(LARGE);
	for (int round = 0; round < 2; round++) {
		close_with_node(a, &register_region(a, pages, LARGE, FI_SEND).mr->fid);
		send_between(a, pages, b, other, 1 + round);
		replace_pages(pages, 0);
	}
}

TEST(a_send_outlives_its_region, VERBS)
{
	cache_nothing();
	OPEN_PAIR(a, b);
	char *sent = pattern_of(LARGE, 1);
	TRANSFER(a, b, 8);
	size_t before = pinned_bytes();
	struct region region = register_region(a, sent, LARGE, FI_SEND);
	POST(tagged_send(a, b->addr, sent, LARGE, 1, 0));
	AWAIT_ARRIVAL(b, 1);
	OK(fi_close(&region.mr->fid));
	RECEIVE(b, LARGE, 1);
	AWAIT(a, sent);
	CHECK_EQ(pinned_bytes(), before);
}

TEST(kept_regions_give_way_to_the_queues_of_a_later_endpoint, VERBS)
{
	enum { LEN = 3 * MIB / 2 };
	limit_locked_memory(4 * MIB);
	OPEN_PAIR(a, b, .caps = CAPS);
	struct region region = new_region(a, LEN, FI_SEND);
	send_between(a, region.bytes, b, buffer_of(LARGE), 1);
	CHECK(pinned_bytes() > 2 * 3 * MIB / 4 + LEN - LARGE);
	OPEN_PAIR(c, d);
	TRANSFER(c, d, 8);
	send_between(a, region.bytes, b, buffer_of(LARGE), 2);
}

/* With FI_RMA_EVENT, it is the target's card that moves the bytes. */
TEST(closing_a_region_stops_the_card_and_spares_the_connection, VERBS)
{
	enum { LEN = 16 * MIB };
	OPEN_PAIR(a, b, .caps = CAPS | FI_RMA_EVENT);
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

static void follow_a_long_write(uint64_t caps)
{
	enum { LEN = 6 * MIB };
	OPEN_PAIR(a, b, .caps = caps);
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

TEST(nothing_overtakes_a_write_that_either_card_is_moving, VERBS)
{
	follow_a_long_write(CAPS | FI_RMA_EVENT);
	follow_a_long_write(CAPS);
}

TEST(a_flooded_peer_that_takes_nothing_holds_up_nobody_else, VERBS, .seconds = 60)
{
	enum { LEN = 1024, SENDERS = 3 };
	struct node *nodes[SENDERS + 2];
	open_group(nodes, COUNT_OF(nodes), &(struct node_spec){.caps = CAPS});
	struct node *stalled = nodes[SENDERS], *bystander = nodes[SENDERS + 1];
	char *sent = pattern_of(LEN, 1), *received = buffer_of(LEN);
	for (int i = 0; i < SENDERS; i++)
		TRANSFER(nodes[i], stalled, 8);
	stalled->paused = true;
	size_t counts[SENDERS] = {0}, before = resident_bytes();
	for (int i = 0; i < SENDERS; i++) {
		for (double last = now(); now() - last < scaled(0.05); drive())
			if (!fi_tinject(nodes[i]->ep, sent, LEN, stalled->addr, counts[i])) {
				CHECK(++counts[i] <= 256);
				last = now();
			}
		CHECK(counts[i] > 100);
	}
	CHECK(resident_bytes() - before < 16 * MIB);
	TRANSFER(nodes[SENDERS - 1], bystander, LEN);
	TRANSFER(bystander, nodes[SENDERS - 1], LARGE);
	/* What was accepted arrives with no further call by the sender. */
	for (int i = 0; i < SENDERS; i++)
		nodes[i]->paused = true;
	stalled->paused = false;
	for (int i = 0; i < SENDERS; i++)
		for (size_t tag = 0; tag < counts[i]; tag++) {
			POST(fi_trecv(stalled->ep, received, LEN, NULL, nodes[i]->addr, 0, ~0ull, received));
			CHECK_EQ(AWAIT(stalled, received).tag, tag);
			CHECK_PATTERN(received, LEN, 1);
		}
}

TEST(a_read_from_a_busy_peer_does_not_wait_behind_sends_to_it, VERBS)
{
	OPEN_PAIR(a, busy);
	char *sent = pattern_of(LARGE, 1);
	POST(tagged_send(busy, a->addr, sent, LARGE, 1, 0));
	AWAIT_ARRIVAL(a, 1);
	busy->paused = true;
	for (double last = now(); now() - last < scaled(0.05); drive())
		if (!fi_tinject(a->ep, "", 0, busy->addr, 2))
			last = now();
	RECEIVE(a, LARGE, 1);
	busy->paused = false;
	AWAIT(busy, sent);
}

/* The calls of librdmacm that a stranger needs. Without an event channel each waits for its end. */
#define RDMA_CM(function, ...) \
	((int (*)())dlsym(dlopen("librdmacm.so.1", RTLD_NOW), "rdma_" #function))(__VA_ARGS__)

/* Asks for a connection and goes no further. Gives whether it was accepted. */
static bool knock(const struct name *name, const char *start)
{
	enum { TCP_PORT_SPACE = 0x106, MILLISECONDS = 10000 };
	/* The kernel takes a number that it has seen for a stale connection, so cases must not share any. */
	static uint32_t knocks;
	uint32_t pair = 0x800000 | (getpid() & 0x7fff) << 8 | knocks++;
	char data[16] = "";
	struct {
		char *data;
		uint8_t len, limits[6];
		uint32_t pair;
	} request = {strcpy(data, start), sizeof data, {0}, pair};
	void *id;
	SYSTEM(RDMA_CM(create_id, NULL, &id, NULL, TCP_PORT_SPACE));
	SYSTEM(RDMA_CM(resolve_addr, id, NULL, name->bytes, MILLISECONDS));
	SYSTEM(RDMA_CM(resolve_route, id, MILLISECONDS));
	return !RDMA_CM(connect, id, &request);
}

static void be_a_stranger(struct peer parent, void *name)
{
	CHECK(!knock(name, "") && !knock(name, "GET /") && !knock(name, "WEFT\x63"));
	char preamble[] = "WEFT\x01", *version = preamble + 4;
	while (!knock(name, preamble))
		CHECK(++*version < 0x63);
	for (int i = 1; i < 50; i++)
		CHECK(knock(name, preamble));
	barrier(parent);
	barrier(parent);
}

static bool has_queue_pairs(int count)
{
	char command[96];
	snprintf(command, sizeof command, "[ $(rdma resource show qp | grep -c 'pid %d ') = %d ]", getpid(), count);
	return !system(command);
}

TEST(stray_and_half_open_callers_keep_nobody_out, VERBS)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	capture_stderr();
	OPEN_PAIR(a, b);
	struct name name = name_of(b);
	struct peer stranger = start_peer(be_a_stranger, &name);
	barrier(stranger);
	CHECK_CONTAINS(captured_stderr(), "wire version 99");
	TRANSFER(a, b, LARGE);
	CHECK(has_queue_pairs(50 + 2));
	barrier(stranger);
	join_peer(stranger);
	WAIT_UNTIL((drive_for(0.5), has_queue_pairs(2)));
	TRANSFER(b, a, 8);
}

static void knock_in_a_crowd(struct peer parent, void *name)
{
	char preamble[] = "WEFT\x01";
	while (!knock(name, preamble))
		CHECK(++preamble[4] < 0x63);
	for (int i = 1; i < 70; i++)
		CHECK(knock(name, preamble));
	barrier(parent);
	sleep_for(10.1);
	CHECK(knock(name, preamble));
	barrier(parent);
	barrier(parent);
}

TEST(only_64_callers_may_wait_for_long_and_an_honest_one_calls_again, VERBS)
{
	OPEN_PAIR(a, b);
	POST(tagged_send(a, b->addr, pattern_of(8, 1), 8, 1, 0));
	for (int pairs = 1; pairs <= 2; pairs++) {
		b->paused = !(a->paused = pairs == 2);
		WAIT_UNTIL((drive_for(0.05), has_queue_pairs(pairs)));
	}
	struct name name = name_of(b);
	struct peer stranger = start_peer(knock_in_a_crowd, &name);
	barrier(stranger);
	sleep_for(10);
	barrier(stranger);
	WAIT_UNTIL((drive_for(0.3), has_queue_pairs(1 + 64)));
	a->paused = false;
	RECEIVE(b, 8, 1);
	AWAIT(a, ANY_CONTEXT);
	barrier(stranger);
	join_peer(stranger);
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
		/* The cache's threads close their own as they end. */
		WAIT_UNTIL(entries_in("/proc/self/task") == 1);
		if (!round)
			descriptors = open_descriptors();
	}
	CHECK_EQ(open_descriptors(), descriptors);
	run_command("grep -q 'VmPin:[[:space:]]*0 kB' /proc/%d/status", getpid());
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

static void narrow_the_slots(struct fi_info *hints)
{
	(void)hints;
	limit_locked_memory(32 * MIB);
}

static void exchange_a_wide_slot(struct node *node, struct peer parent)
{
	(void)parent;
	for (int round = 0; round < 3; round++) {
		RECEIVE(node, 16 * KIB, 1);
		SEND(node, 0, 16 * KIB, 2);
	}
}

TEST(a_peer_under_a_low_limit_gets_frames_that_fit_its_slots, VERBS)
{
	struct node *node = OPEN_NODE();
	struct remote remote =
		start_remote(node, (struct node_spec){.edit_hints = narrow_the_slots}, exchange_a_wide_slot);
	for (int round = 0; round < 3; round++) {
		SEND(node, remote.addr, 16 * KIB, 1);
		RECEIVE(node, 16 * KIB, 2);
	}
	dismiss_remote(remote);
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
	setenv("FI_VERBS_IFACE", "rdma0", 1);
	setenv("FI_TCP_KEEPALIVE", "2", 1);
	OPEN_PAIR(a, b, .caps = CAPS);
	char received[8];
	TRANSFER(a, b, 8);
	POST(tagged_receive(a, b->addr, received, 8, 1, 0));

	/* This peer accepts a call, and stops before it has answered the greeting. */
	struct node *half = OPEN_NODE();
	POST(tagged_send(a, insert_name(a, name_of(half)), half, 0, 1, 0));
	for (int turn = 0; turn < 2; turn++) {
		half->paused = !(a->paused = turn);
		drive_for(0.5);
	}
	half->paused = !(a->paused = false);
	drive_for(2);
	CHECK_QUIET(a);
	b->paused = true;
	run_command("ip link set rdma0 down");
	for (int i = 0; i < 2; i++) {
		struct completion lost = AWAIT_END(a, i ? (void *)half : received);
		CHECK(lost.err);
		CHECK_CONTAINS(lost.text, "RDMA");
	}
}

/* The kernel stops repeating a request after about 16 minutes. */
TEST(a_peer_that_computes_for_long_before_it_answers_is_waited_for, VERBS, .on_request = true,
     .seconds = 1500)
{
	OPEN_PAIR(a, b);
	b->paused = true;
	POST(tagged_send(a, b->addr, pattern_of(8, 1), 8, 1, 0));
	for (double end = now() + 1300; now() < end; sleep_for(0.5))
		drive();
	CHECK_QUIET(a);
	b->paused = false;
	RECEIVE(b, 8, 1);
	AWAIT(a, ANY_CONTEXT);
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

/* Closes the node. */
static void check_used_only(struct node *node, const char *link)
{
	const char *links[] = {"shm", "tcp", "verbs"}, *text = close_and_count(node).text;
	for (size_t i = 0; i < COUNT_OF(links); i++)
		CHECK_EQ(used_link(text, links[i]), !strcmp(links[i], link));
}

static void check_only_link(struct node *a, struct node *b, const char *link)
{
	check_transfer(HERE, a, insert_name(a, name_of(b)), b, LARGE);
	check_transfer(HERE, b, insert_name(b, name_of(a)), a, 8);
	check_used_only(a, link);
	check_used_only(b, link);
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

static void check_connection(struct node_spec calling, struct node_spec accepting, const char *link)
{
	struct listener listener = open_listener_of("hybrid");
	struct end client = open_end(NULL, calling);
	OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
	struct end server = open_end(next_request(listener), accepting);
	OK(fi_accept(server.ep, "hello", 6));
	AWAIT_EVENT(server.eq, FI_CONNECTED);
	CHECK(!strcmp(AWAIT_EVENT(client.eq, FI_CONNECTED).data, "hello"));
	close_listener(listener);
	TRANSFER(client.node, server.node, LARGE);
	TRANSFER(server.node, client.node, 8);
	check_used_only(client.node, link);
	AWAIT_EVENT(server.eq, FI_SHUTDOWN);
	check_used_only(server.node, link);
}

TEST(hybrid_connections_prefer_shm_then_verbs_then_tcp, VERBS)
{
	const struct node_spec local = {.provider = "hybrid"}, remote = {REMOTE_HYBRID};
	leave_loopback();
	check_connection(local, local, "shm");
	check_connection(remote, remote, "verbs");
	check_connection((struct node_spec){.provider = "tcp"}, remote, "tcp");
	check_connection(remote, (struct node_spec){.provider = "tcp"}, "tcp");
	setenv("FI_TCP_SECRET", "shared", 1);
	check_connection(remote, remote, "verbs");
	limit_locked_memory(64 * KIB);
	check_connection(remote, remote, "tcp");
}

static void call_with_no_locked_memory(struct peer parent, void *name)
{
	limit_locked_memory(64 * KIB);
	struct end client = OPEN_END(NULL, REMOTE_HYBRID);
	OK(fi_connect(client.ep, name, NULL, 0));
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	SEND(client.node, 0, LARGE, 1);
	barrier(parent);
}

TEST(a_hybrid_connection_outlives_a_refusal_by_rdma_but_not_its_caller, VERBS)
{
	leave_loopback();
	struct listener listener = open_listener_of("hybrid");
	struct peer caller = start_peer(call_with_no_locked_memory, listener.name.bytes);
	struct end server = accept_next(listener, (struct node_spec){REMOTE_HYBRID});
	RECEIVE(server.node, LARGE, 1);
	SEND(server.node, 0, 8, 2);
	barrier(caller);
	join_peer(caller);
	check_used_only(server.node, "tcp");

	/* It goes before it has named its device, and then after. */
	for (int has_named = 0; has_named < 2; has_named++) {
		struct end client = OPEN_END(NULL, REMOTE_HYBRID);
		OK(fi_connect(client.ep, listener.name.bytes, NULL, 0));
		server = OPEN_END(next_request(listener), REMOTE_HYBRID);
		OK(fi_accept(server.ep, NULL, 0));
		for (int side = 0; side < 2 * has_named; side++) {
			server.node->paused = !(client.node->paused = side);
			drive_for(scaled(0.02));
		}
		close_node(client.node);
		AWAIT_EVENT_ERROR(server.eq, FI_ECONNRESET);
	}
	close_listener(listener);
}
