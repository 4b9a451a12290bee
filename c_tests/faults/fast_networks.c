/* The fastest interface is a guess. Where it does not reach a peer, the default route's does. */
#include "support.h"

#include <arpa/inet.h>
#include <sys/mount.h>

#define NEAR_FAST "10.98.0.1"
#define FAR_FAST "10.98.0.2"

struct network {
	/* Each host's address on its fast interface, if it has one. */
	const char *near, *far;
	bool is_joined;
	/* It knows the other's hardware address, so that nothing tells it of a loss. */
	bool is_silent;
	/* Each inserts both names, the near one first, as MPI would. */
	bool inserts_all;
};

static void set_up_host(const struct network *network, const char *own, const char *other)
{
	run_command("ip route add default via 10.99.0.254");
	if (!own)
		return;
	if (!network->is_joined)
		run_command("ip link add fast type veth peer name nowhere && ip link set nowhere up");
	run_command("ip address add %s/24 dev fast && ip link set fast up", own);
	if (network->is_silent)
		run_command("ip neighbour add %s lladdr 02:00:00:00:00:01 dev fast", other);
}

static struct node *open_on_own_choice(const char *own)
{
	if (own)
		run_command("until ip link show fast | grep -q 'state UP'; do sleep 0.02; done");
	struct node *node = OPEN_NODE();
	if (own)
		CHECK_EQ(((struct sockaddr_in *)name_of(node).bytes)->sin_addr.s_addr, inet_addr(own));
	return node;
}

static void answer_from_afar(struct peer parent, void *argument)
{
	const struct network *network = argument;
	move_to_far_host(parent);
	barrier(parent);
	set_up_host(network, network->far, network->near);
	struct node *node = open_on_own_choice(network->far);
	struct name own = name_of(node), other;
	TELL(parent, own);
	HEAR(parent, other);
	fi_addr_t to = insert_name(node, other);
	if (network->inserts_all)
		CHECK(insert_name(node, own) != to);
	char *received = buffer_of(MIB);
	POST(tagged_receive(node, FI_ADDR_UNSPEC, received, MIB, 1, 0));
	AWAIT(node, received);
	SEND(node, to, 8, 2);
	barrier(parent);
}

/* Returns what the caller said on standard error. */
static const char *exchange(struct network network)
{
	require_isolation();
	unsetenv("FI_TCP_IFACE");
	SYSTEM(mount("none", "/sys/class", "tmpfs", 0, NULL));
	run_command("mkdir -p /sys/class/net/fast && echo 100000 >/sys/class/net/fast/speed");
	struct peer peer = start_peer(answer_from_afar, &network);
	connect_far_host(peer);
	if (network.is_joined)
		run_command("ip link add fast type veth peer name fast netns %d", peer.pid);
	barrier(peer);
	set_up_host(&network, network.near, network.far);
	struct node *node = open_on_own_choice(network.near);
	struct name own = name_of(node), other;
	HEAR(peer, other);
	TELL(peer, own);
	if (network.inserts_all)
		insert_name(node, own);
	capture_stderr();
	SEND(node, insert_name(node, other), MIB, 1);
	RECEIVE(node, 8, 2);
	const char *said = captured_stderr();
	run_command("test $(awk '/%s:/ { print $10 }' /proc/net/dev) -gt %zu",
		    network.is_joined ? "fast" : "cable", (size_t)MIB);
	barrier(peer);
	join_peer(peer);
	return said;
}

#define ON_TWO_NETWORKS MAKES_NETWORKS(IP_PROVIDERS)
#define FALLING_BACK "the fastest interface does not reach every peer"

TEST(a_shared_one_carries_the_traffic, ON_TWO_NETWORKS)
{
	CHECK(!*exchange((struct network){NEAR_FAST, FAR_FAST, .is_joined = true}));
}

TEST(only_the_caller_has_one, ON_TWO_NETWORKS)
{
	CHECK(!*exchange((struct network){.near = NEAR_FAST}));
}

TEST(only_the_peer_has_one, ON_TWO_NETWORKS)
{
	CHECK(!*exchange((struct network){.far = FAR_FAST}));
}

TEST(each_has_a_network_of_its_own, ON_TWO_NETWORKS)
{
	CHECK(!*exchange((struct network){.near = NEAR_FAST, .far = "10.97.0.2"}));
}

TEST(both_have_the_same_private_address, ON_TWO_NETWORKS)
{
	CHECK(!*exchange((struct network){.near = NEAR_FAST, .far = NEAR_FAST}));
}

TEST(and_each_knows_itself_too, ON_TWO_NETWORKS)
{
	CHECK(!*exchange((struct network){NEAR_FAST, NEAR_FAST, .inserts_all = true}));
}

TEST(and_the_same_port, ON_TWO_NETWORKS)
{
	setenv("FI_TCP_PORT_LOW_RANGE", "20000", 1);
	CHECK(!*exchange((struct network){NEAR_FAST, NEAR_FAST, .inserts_all = true}));
}

TEST(one_network_has_no_cable_between_them, ON_TWO_NETWORKS)
{
	CHECK_CONTAINS(exchange((struct network){.near = NEAR_FAST, .far = FAR_FAST}), FALLING_BACK);
}

TEST(it_drops_every_packet_in_silence, ON_TWO_NETWORKS)
{
	CHECK_CONTAINS(exchange((struct network){NEAR_FAST, FAR_FAST, .is_silent = true}), FALLING_BACK);
}
