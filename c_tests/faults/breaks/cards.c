/* A verbs connection outlives its queue pairs, its network and its card. scripts/suites/verbs runs
 * these one at a time, with doubles/rdma_core.c preloaded. */
#include "../../doubles/rdma_core.h"
#include "scalable.h"
#include "traffic.h"

#include <dlfcn.h>
#include <net/if.h>
#include <rdma/fi_ext.h>

#define ALONE .providers = "verbs", .on_request = true
#define CAPS (TRAFFIC_CAPS | FI_DIRECTED_RECV)

enum { LARGEST = 400 * KIB, QUICK_TIMEOUT = 12, FIRST_TIMEOUT = 15 };

static struct rdma_core *core;
static struct traffic sides[2];
static uint64_t chance = 1;
static int breaks, most_breaks;

/* Each end takes packets from another address of its own host only while this allows it. Taking the
 * interface down would break Soft-RoCE's connection manager for good. */
static void set_network(int which, bool is_up)
{
	for (char end = 'a'; end <= 'b'; end++) {
		char path[64];
		snprintf(path, sizeof path, "/proc/sys/net/ipv4/conf/%c%d/accept_local", end, which);
		FILE *file = fopen(path, "w");
		CHECK(file && fprintf(file, "%d", is_up) == 1 && !fclose(file));
	}
}

static int cards;

/* Two cables: a0 to b0, and a1 to b1. Each end has a device, such as carda0. tcp goes another way. */
static void use_cards(int count)
{
	if (!if_nametoindex("a0"))
		run_command("set -e; for n in 0 1; do ip link add a$n mtu 9000 type veth peer b$n mtu 9000; host=0; "
			    "for end in a$n b$n; do ip address add 10.9$n.0.$((host += 1))/24 dev $end; "
			    "ip link set $end up; rdma link add card$end type rxe netdev $end; done; done");
	for (int i = 0; i < 2; i++)
		set_network(i, true);
	cards = count;
	setenv("FI_TCP_IFACE", "rdma0", 1);
	setenv("FI_LOG_LEVEL", "warn", 0);
	CHECK(core = dlsym(RTLD_DEFAULT, "rdma_core"));
}

/* For the nodes that are opened from now on. */
static void move_to(char end)
{
	char names[8];
	snprintf(names, sizeof names, cards == 2 ? "%c0,%c1" : "%c0", end, end);
	setenv("FI_VERBS_IFACE", names, 1);
}

static void move_to_b(struct fi_info *hints)
{
	(void)hints;
	move_to('b');
}

static void without_shm(struct node *node)
{
	OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &(bool){false}, sizeof(bool)));
}

#define HYBRID .provider = "hybrid", .before_enable = without_shm

static struct node *a, *b;

static void open_both(struct node_spec spec)
{
	spec.caps |= CAPS;
	move_to('a');
	a = open_node(&spec);
	move_to('b');
	b = open_node(&spec);
	for (int i = 0; i < 2; i++) {
		a->addr = insert_name(i ? a : b, name_of(a));
		b->addr = insert_name(i ? a : b, name_of(b));
	}
}

static void start(const char *name)
{
	open_both(strcmp(name, "hybrid") ? (struct node_spec){0} : (struct node_spec){HYBRID});
	start_both(sides, a, b->addr, b, LARGEST);
}

static size_t packets_of(int card)
{
	char path[96];
	size_t count;
	snprintf(path, sizeof path, "/sys/class/infiniband/carda%d/ports/1/hw_counters/sent_pkts", card);
	FILE *file = fopen(path, "r");
	CHECK(file && fscanf(file, "%zu", &count) == 1);
	fclose(file);
	return count;
}

/* Whether this card carries a stream of small messages. */
static bool carries(int card)
{
	enum { COUNT = 40 };
	/* The kernel reads its counters anew only after 10 ms. */
	drive_for(0.02);
	size_t before = packets_of(card);
	for (int i = 0; i < COUNT; i++)
		TRANSFER(a, b, 8);
	drive_for(0.02);
	return packets_of(card) - before >= COUNT;
}

/* Some come before the last has been got over, and hit pairs that are only joining. */
static bool is_due(void)
{
	static uint64_t calm_until;
	if (breaks >= most_breaks || traffic_completions < calm_until || random_below(&chance, 4))
		return false;
	calm_until = traffic_completions + random_below(&chance, 8);
	return true;
}

static void reset_at_random(void)
{
	breaks += is_due() && core->break_pair(random_below(&chance, 256));
}

static void reset_or_cut_at_random(void)
{
	static double down_until[2];
	int which = random_below(&chance, 8);
	for (int i = 0; i < 2; i++)
		if (down_until[i] && now() > down_until[i]) {
			set_network(i, true);
			down_until[i] = 0;
		}
	if (which >= 2) {
		reset_at_random();
	} else if (!down_until[which] && is_due()) {
		set_network(which, false);
		down_until[which] = now() + 0.001 * random_below(&chance, 600);
		breaks++;
	}
}

static void soak(const char *name, int count, void (*disturb)(void))
{
	const char *factor = getenv("WEFT_SOAK_FACTOR");
	if (factor)
		count *= atoi(factor), chance = getpid() + now() * 1000;
	core->timeout = FIRST_TIMEOUT;
	start(name);
	core->timeout = QUICK_TIMEOUT;
	sides[0].disturb = sides[1].disturb = disturb;
	for (most_breaks = count; breaks < count;)
		run_round(sides, 2);
	for (int i = 0; i < 2; i++)
		set_network(i, true);
	run_round(sides, 2);
	WAIT_WITHIN(60, carries(0));
	run_round(sides, 2);
}

TEST(resets_at_random_on_one_card_lose_and_repeat_nothing, ALONE, .seconds = 60)
{
	use_cards(1);
	setenv("FI_TCP_SECRET", "a long random one", 1);
	soak("verbs", 40, reset_at_random);
}

TEST(nor_do_resets_and_cuts_on_two, ALONE, .seconds = 60)
{
	use_cards(2);
	soak("verbs", 40, reset_or_cut_at_random);
}

TEST(nor_with_tcp_beside_them, ALONE, .seconds = 60)
{
	use_cards(2);
	soak("hybrid", 40, reset_or_cut_at_random);
}

TEST(nor_on_cards_with_no_shared_receive_queue, ALONE, .seconds = 60)
{
	use_cards(2);
	core->has_no_shared_queue = true;
	soak("verbs", 20, reset_or_cut_at_random);
}

static void (*pending)(void);

/* In the middle of a round. */
static void run_pending(void)
{
	static int calls;
	if (pending && ++calls % 20 == 0) {
		pending();
		pending = NULL;
	}
}

static void run_through(void (*event)(void))
{
	run_round(sides, 2);
	sides[0].disturb = sides[1].disturb = run_pending;
	for (pending = event; pending;)
		run_round(sides, 2);
	run_round(sides, 2);
}

static void cut_first(void)
{
	set_network(0, false);
}

TEST(traffic_moves_to_the_second_card_then_to_tcp_and_back, ALONE)
{
	use_cards(2);
	start("hybrid");
	run_through(cut_first);
	WAIT_UNTIL(carries(1));
	set_network(1, false);
	for (int i = 0; i < 3; i++)
		run_round(sides, 2);
	for (int card = 1; card >= 0; card--) {
		set_network(card, true);
		WAIT_UNTIL(carries(card));
		run_round(sides, 2);
	}
	/* The card is given reads and writes again. */
	b->paused = true;
	write_then_read(a, sides[0].to, sides[0].theirs, LARGEST, 1);
	b->paused = false;
}

TEST(the_shards_of_a_scalable_endpoint_each_take_the_card_and_then_tcp, ALONE, .seconds = 60)
{
	use_cards(1);
	USE_SHARDS();
	move_to('a');
	struct scalable near = OPEN_SCALABLE(HYBRID);
	move_to('b');
	struct scalable far = OPEN_SCALABLE(HYBRID);
	introduce(&near, &far);
	transfer_between_all(&near, &far, LARGEST);
	a = near.tx[1], b = far.rx[2];
	CHECK(carries(0));
	set_network(0, false);
	TRANSFER(a, b, LARGEST);
	set_network(0, true);
	WAIT_UNTIL(carries(0));
}

static void send_large(int turn)
{
	TRANSFER(a, b, MIB + turn);
}

static void (*move_large)(int turn) = send_large;

/* Of the packets of a few large transfers from a to b, in percent. */
static int share_of_second(void)
{
	drive_for(0.02);
	double first = packets_of(0), second = packets_of(1);
	for (int i = 0; i < 4; i++)
		move_large(i);
	drive_for(0.02);
	first = packets_of(0) - first;
	second = packets_of(1) - second;
	return 100 * second / (first + second) + 0.5;
}

static bool is_even(void)
{
	return abs(share_of_second() - 50) <= 10;
}

TEST(two_cards_share_large_messages_and_the_second_may_go_and_come_back, ALONE, .seconds = 60)
{
	use_cards(2);
	start("verbs");
	WAIT_UNTIL(is_even());
	CHECK(carries(0) && !carries(1));
	set_network(1, false);
	run_round(sides, 2);
	TRANSFER(a, b, MIB);
	CHECK_EQ(share_of_second(), 0);
	set_network(1, true);
	WAIT_WITHIN(45, is_even());
}

static void write_large(int turn)
{
	static struct region region;
	if (!region.mr)
		region = new_region(b, 2 * MIB, REMOTE_ACCESS);
	char *near = pattern_of(MIB, turn);
	POST(rma_write(a, b->addr, near, MIB, region.address + turn, region.key, 0));
	AWAIT(a, near);
	CHECK_PATTERN(region.bytes + turn, MIB, turn);
}

TEST(and_the_large_writes_that_their_target_serves, ALONE, .seconds = 60)
{
	use_cards(2);
	open_both((struct node_spec){.caps = FI_RMA_EVENT});
	move_large = write_large;
	WAIT_UNTIL(is_even());
	set_network(1, false);
	write_large(5);
	CHECK_EQ(share_of_second(), 0);
}

TEST(closing_a_region_stops_the_second_card_too, ALONE, .seconds = 60)
{
	enum { LEN = 16 * MIB };
	use_cards(2);
	open_both((struct node_spec){.caps = FI_RMA_EVENT});
	move_large = write_large;
	WAIT_UNTIL(is_even());
	char *near = memset(buffer_of(LEN), 1, LEN), *far = memset(buffer_of(LEN), 0, LEN);
	struct region region = register_region(b, far, LEN, REMOTE_ACCESS);
	POST(rma_write(a, b->addr, near, LEN, region.address, region.key, 0));
	WAIT_UNTIL(*(volatile char *)far);
	set_network(1, false);
	drive_for(0.1);
	OK(fi_close(&region.mr->fid));
	memset(far, 2, LEN);
	set_network(1, true);
	AWAIT_ERROR(a, near, FI_ENOKEY);
	write_large(0);
	drive_for(scaled(0.5));
	CHECK_FILLED(far, LEN, 2);
}

TEST(unless_one_rail_is_asked_for, ALONE)
{
	use_cards(2);
	setenv("FI_MAX_RAILS", "1", 1);
	start("verbs");
	for (int i = 0; i < 3; i++)
		CHECK_EQ(share_of_second(), 0);
}

TEST(a_slow_card_carries_less, ALONE, .seconds = 60)
{
	use_cards(2);
	start("verbs");
	WAIT_UNTIL(is_even());
	run_command("tc qdisc add dev a1 root tbf rate 8mbit burst 10k limit 10m");
	int share = share_of_second();
	run_command("tc qdisc del dev a1 root");
	CHECK(share > 0 && share < 40);
}

static void cut_for_a_while(void)
{
	set_network(0, false);
	run_command("(sleep 5; for end in a b; do echo 1 >/proc/sys/net/ipv4/conf/${end}0/accept_local; done) &");
}

TEST(with_one_card_it_waits_for_the_network, ALONE)
{
	use_cards(1);
	core->timeout = FIRST_TIMEOUT;
	start("verbs");
	run_through(cut_for_a_while);
}

/* With FI_RMA_EVENT, it is the target's card that moves the bytes. */
TEST(closing_a_region_in_an_outage_stops_the_card_and_spares_the_connection, ALONE)
{
	enum { LEN = 16 * MIB };
	use_cards(1);
	open_both((struct node_spec){.caps = FI_RMA_EVENT});
	char *near = buffer_of(LEN), *far = buffer_of(LEN);
	struct region region = register_region(b, far, LEN, REMOTE_ACCESS);
	memset(near, 1, LEN);
	memset(far, 0, LEN);
	POST(rma_write(a, b->addr, near, LEN, region.address, region.key, 0));
	WAIT_UNTIL(*(volatile char *)far);
	set_network(0, false);
	drive_for(0.1);
	capture_stderr();
	OK(fi_close(&region.mr->fid));
	memset(far, 2, LEN);
	set_network(0, true);
	AWAIT_ERROR(a, near, FI_ENOKEY);
	CHECK_CONTAINS(captured_stderr(), "resumed a connection by cardb0");
	TRANSFER(a, b, LARGEST);
	CHECK_FILLED(far, LEN, 2);
}

TEST(a_connection_to_itself_is_resumed, ALONE)
{
	use_cards(1);
	core->timeout = FIRST_TIMEOUT;
	open_both((struct node_spec){0});
	a->addr = insert_name(a, name_of(a));
	TRANSFER(a, a, 8);
	capture_stderr();
	for (size_t choice = 0; choice < 6; choice++) {
		CHECK(core->break_pair(choice));
		TRANSFER(a, a, 8);
		TRANSFER(a, a, LARGEST);
	}
	CHECK_CONTAINS(captured_stderr(), "resumed a connection by carda0");
}

static void lose_the_card(void)
{
	core->raise(EVENT_DEVICE_FATAL, NULL);
}

TEST(a_fatal_event_moves_it_for_good, ALONE)
{
	use_cards(1);
	start("hybrid");
	run_through(lose_the_card);
	CHECK(!carries(0));
}

/* The third and fourth pairs are the two ends of native accesses. */
TEST(a_write_that_has_landed_unacknowledged_is_not_repeated, ALONE)
{
	enum { LEN = 3 * 4096 + 1 };
	use_cards(1);
	core->timeout = FIRST_TIMEOUT;
	core->mute_pair = 4;
	open_both((struct node_spec){0});
	struct region region = new_region(b, 2 * LEN, REMOTE_ACCESS);
	char *written = pattern_of(2 * LEN, 1), *read = buffer_of(8);
	POST(rma_read(a, b->addr, read, 8, region.address, region.key, 0));
	AWAIT(a, read);
	for (size_t at = 0; at <= LEN; at += LEN)
		POST(rma_write(a, b->addr, written + at, LEN, region.address + at, region.key, 0));
	WAIT_UNTIL(!memcmp(region.bytes, written, 2 * LEN));
	memset(region.bytes, 7, 2 * LEN);
	POST(rma_read(a, b->addr, read, 8, region.address, region.key, 0));
	capture_stderr();
	AWAIT(a, written);
	AWAIT(a, written + LEN);
	AWAIT(a, read);
	CHECK_CONTAINS(captured_stderr(), "resumed a connection by carda0");
	CHECK_FILLED(region.bytes, 2 * LEN, 7);
	CHECK_FILLED(read, 8, 7);
}

TEST(a_peer_that_dies_fails_promptly_by_any_route, ALONE)
{
	use_cards(2);
	core->timeout = FIRST_TIMEOUT;
	for (int cuts = 0; cuts <= 2; cuts++) {
		note("%d networks down", cuts);
		use_cards(2);
		move_to('a');
		struct node *node = OPEN_NODE(HYBRID, .caps = CAPS);
		struct node_spec spec = {HYBRID, .caps = CAPS, .edit_hints = move_to_b};
		struct remote victim = start_remote(node, spec, echo_once);
		char *sent = buffer_of(LARGEST);
		echo(node, victim.addr);
		for (int i = 0; i < cuts; i++)
			set_network(i, false);
		write_then_read(node, victim.addr, victim.region, 8, 1);
		POST(tagged_send(node, victim.addr, sent, LARGEST, 1, 0));
		kill_peer(victim.peer);
		CHECK_EQ(AWAIT_FAILURE(node, sent, victim.name).err, FI_ECONNRESET);
		close_node(node);
	}
}

TEST(a_successor_at_its_address_is_not_taken_for_the_peer, ALONE)
{
	use_cards(1);
	core->timeout = FIRST_TIMEOUT;
	setenv("FI_LINGER", "0", 1);
	open_both((struct node_spec){0});
	struct name name = name_of(b);
	char *sent = buffer_of(8);
	TRANSFER(a, b, 8);
	/* So its goodbye and its hang-up are both lost. */
	set_network(0, false);
	POST(tagged_send(a, b->addr, sent, 8, 1, FI_DELIVERY_COMPLETE));
	close_node(b);
	a->paused = true;
	use_cards(1);
	struct node *successor = OPEN_NODE(.caps = CAPS, .name = &name);
	a->paused = false;
	CHECK_EQ(AWAIT_END(a, sent).err, FI_ECONNRESET);
	CHECK_EQ(peek(successor, FI_ADDR_UNSPEC, 0, ~0ull, 0, successor).err, FI_ENOMSG);
}

static void send_and_close(struct node *node, struct peer parent)
{
	echo_once(node, parent);
	barrier(parent);
	set_network(0, false);
	for (uint64_t tag = 0; tag < 20; tag++)
		if (fi_tinject(node->ep, pattern_of(1000, tag), 1000, 0, tag))
			SEND(node, 0, 1000, tag);
	close_node(node);
	_exit(EXIT_SUCCESS);
}

TEST(closing_resumes_to_deliver_what_was_sent, ALONE)
{
	use_cards(2);
	setenv("FI_LINGER", "30000", 1);
	move_to('a');
	struct node *node = OPEN_NODE();
	struct remote remote = start_remote(node, (struct node_spec){.edit_hints = move_to_b}, send_and_close);
	echo(node, remote.addr);
	barrier(remote.peer);
	for (uint64_t tag = 0; tag < 20; tag++)
		RECEIVE(node, 1000, tag);
	join_peer(remote.peer);
}
