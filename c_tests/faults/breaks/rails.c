/* Two hosts with two networks: large transfers use both, and traffic outlives the loss of either. */
#include "traffic.h"

#include <sys/mount.h>

#define ON_TWO_NETWORKS MAKES_NETWORKS("tcp")

static const char *const NETWORKS[] = {"cable", "second"};

static void set_up_host(int number)
{
	run_command("ip route add default via 10.99.0.254 && ip address add 10.98.0.%d/24 dev second && "
		    "ip link set second up", number);
	run_command("until ip link show second | grep -q 'state UP'; do sleep 0.02; done");
}

static void follow(struct peer parent, void *argument)
{
	(void)argument;
	move_to_far_host(parent);
	barrier(parent);
	set_up_host(2);
	struct traffic own = meet_for_traffic(parent, OPEN_NODE(.caps = TRAFFIC_CAPS), 2 * MIB);
	for (bool goes_on; HEAR(parent, goes_on), goes_on;)
		run_round(&own, 1);
}

static struct peer peer;
static struct traffic own;

/* The first network has the default route, and states 1,000 Mb/s. */
static void start(int speed_of_second)
{
	require_isolation();
	unsetenv("FI_TCP_IFACE");
	SYSTEM(mount("none", "/sys/class", "tmpfs", 0, NULL));
	run_command("mkdir -p /sys/class/net/second && echo %d >/sys/class/net/second/speed", speed_of_second);
	peer = start_peer(follow, NULL);
	connect_far_host(peer);
	run_command("ip link add second type veth peer name second netns %d", peer.pid);
	barrier(peer);
	set_up_host(1);
	own = meet_for_traffic(peer, OPEN_NODE(.caps = TRAFFIC_CAPS), 2 * MIB);
}

static void run_rounds(int count)
{
	for (bool goes_on = true; count--; run_round(&own, 1))
		TELL(peer, goes_on);
}

static void finish(void)
{
	bool goes_on = false;
	TELL(peer, goes_on);
	join_peer(peer);
}

static double sent_on(const char *network)
{
	char line[512], name[32];
	double out, found = 0;
	FILE *table = fopen("/proc/self/net/dev", "r");
	while (fgets(line, sizeof line, table))
		if (sscanf(line, " %31[^:]: %*f %*f %*f %*f %*f %*f %*f %*f %lf", name, &out) == 2 &&
		    !strcmp(name, network))
			found = out;
	fclose(table);
	return found;
}

/* Of the bytes that this host sends in a few rounds, in percent. */
static int share_of_second(void)
{
	double first = sent_on(NETWORKS[0]), second = sent_on(NETWORKS[1]);
	run_rounds(10);
	first = sent_on(NETWORKS[0]) - first;
	second = sent_on(NETWORKS[1]) - second;
	return 100 * second / (first + second) + 0.5;
}

static bool is_even(void)
{
	return abs(share_of_second() - 50) <= 10;
}

static const char *pending_command;

/* In the middle of a round. */
static void run_pending_command(void)
{
	static int calls;
	if (pending_command && ++calls % 20 == 0) {
		run_command("%s", pending_command);
		pending_command = NULL;
	}
}

static void run_through(const char *command)
{
	pending_command = command;
	own.disturb = run_pending_command;
	while (pending_command)
		run_rounds(1);
	run_rounds(1);
}

TEST(two_equal_networks_share_the_bytes, ON_TWO_NETWORKS)
{
	start(1000);
	WAIT_UNTIL(is_even());
	finish();
}

TEST(unless_one_rail_is_asked_for, ON_TWO_NETWORKS)
{
	setenv("FI_MAX_RAILS", "1", 1);
	start(1000);
	CHECK_EQ(share_of_second(), 0);
	finish();
}

TEST(the_first_is_lost_and_comes_back, ON_TWO_NETWORKS)
{
	start(1000);
	WAIT_UNTIL(is_even());
	run_through("ip link set cable down");
	CHECK_EQ(share_of_second(), 100);
	run_command("ip link set cable up");
	WAIT_UNTIL(is_even());
	finish();
}

TEST(the_second_is_lost_and_comes_back, ON_TWO_NETWORKS)
{
	start(1000);
	WAIT_UNTIL(is_even());
	run_through("ip link set second down");
	CHECK_EQ(share_of_second(), 0);
	run_command("ip link set second up");
	WAIT_UNTIL(is_even());
	finish();
}

TEST(both_are_lost_and_one_comes_back, ON_TWO_NETWORKS)
{
	start(1000);
	WAIT_UNTIL(is_even());
	run_through("ip link set cable down; ip link set second down; (sleep 6; ip link set second up) &");
	CHECK_EQ(share_of_second(), 100);
	finish();
}

TEST(a_slow_network_is_no_rail_but_stands_in_for_one, ON_TWO_NETWORKS)
{
	start(100000);
	CHECK_EQ(share_of_second(), 100);
	run_through("ip link set second down");
	CHECK_EQ(share_of_second(), 0);
	run_command("ip link set second up");
	WAIT_UNTIL(share_of_second() == 100);
	finish();
}

TEST(one_that_loses_large_packets_is_given_up, ON_TWO_NETWORKS, .seconds = 60)
{
	start(1000);
	/* It drops every packet that is longer than its burst. */
	run_command("tc qdisc add dev second root tbf rate 100mbit burst 1000 limit 10m");
	capture_stderr();
	WAIT_WITHIN(30, (run_rounds(1), lseek(STDERR_FILENO, 0, SEEK_CUR) > 0));
	CHECK_CONTAINS(captured_stderr(), "check its MTU");
	CHECK_EQ(share_of_second(), 0);
	finish();
}

TEST(a_peer_whose_addresses_go_with_it_fails_in_seconds, ON_TWO_NETWORKS)
{
	char *sent = buffer_of(8);
	start(1000);
	stop_peer(peer);
	POST(tagged_send(own.node, own.to, sent, 8, 1, FI_DELIVERY_COMPLETE));
	drive_for(scaled(0.05));
	own.node->paused = true;
	kill_peer(peer);
	run_command("ip link set cable down 2>/dev/null; ip link set second down 2>/dev/null; true");
	own.node->paused = false;
	AWAIT_ERROR(own.node, sent, FI_ECONNRESET);
}

TEST(a_peer_that_dies_among_rails_fails_promptly, ON_TWO_NETWORKS)
{
	char *sent = buffer_of(8 * MIB);
	struct name name = {.len = sizeof name.bytes};
	start(1000);
	WAIT_UNTIL(is_even());
	OK(fi_av_lookup(own.node->av, own.to, name.bytes, &name.len));
	stop_peer(peer);
	POST(tagged_send(own.node, own.to, sent, 8 * MIB, 1, 0));
	kill_peer(peer);
	AWAIT_FAILURE(own.node, sent, name);
}
