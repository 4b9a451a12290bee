#include "config.h"

#include <arpa/inet.h>
#include <sys/mount.h>
#include <sys/stat.h>

#define SUITS_MPI (FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM)

/* Links to nowhere, inside the case's own namespace, made in the worst order. */
static void add_interfaces(void)
{
	if (!is_isolated())
		skip("needs a network namespace");
	unsetenv("FI_TCP_IFACE");
	CHECK_EQ(system("set -e; "
			"up() { ip link set $1 addrgenmode none; ip link set $1 up; }; "
			"pair() { ip link add $1 type veth peer name $1-end; up $1; up $1-end; }; "
			"pair pod; ip addr add 10.4.0.1/16 dev pod; "
			"ip link add switch type bridge; pair port; ip link set port master switch; "
			"up switch; ip addr add 10.3.0.1/16 dev switch; "
			"pair uplink; ip addr add 10.1.0.1/16 dev uplink; "
			"ip route add default via 10.1.0.2"), 0);
}

static const char *refusals(const char *node, uint64_t flags, struct fi_info *hints)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	capture_stderr();
	CHECK_TEXT(answers(node, flags, hints, false), "");
	return captured_stderr();
}

TEST(loopback_alone_serves_remote_communication, MAKES_NETWORKS("hybrid tcp shm"), .once = true)
{
	if (!is_isolated())
		skip("needs a network namespace");
	unsetenv("FI_TCP_IFACE");
	struct fi_info *hints = rdm_hints(NULL);
	hints->caps = SUITS_MPI;
	CHECK_TEXT(answers(NULL, 0, fi_dupinfo(hints), false), "hybrid tcp tcp;ofi_rxm");
	CHECK_TEXT(answers(NULL, 0, hints, true), "lo");
}

TEST(the_routed_interface_comes_first, MAKES_NETWORKS("hybrid tcp shm"), .once = true)
{
	add_interfaces();
	/* A bridge takes a moment to notice its port. */
	WAIT_UNTIL(!strcmp(answers(NULL, 0, rdm_hints("tcp"), true), "uplink switch pod lo"));
	CHECK_TEXT(answers(NULL, 0, rdm_hints("hybrid"), true), "uplink");
	CHECK_TEXT(answers("10.4.0.9", 0, rdm_hints("hybrid"), true), "pod");
	CHECK_TEXT(answers("10.3.0.1", FI_SOURCE, rdm_hints("tcp"), true), "switch");
	OK(fi_param_set(NULL, "tcp_iface", "pod, lo"));
	CHECK_TEXT(answers(NULL, 0, rdm_hints("tcp"), true), "pod lo");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("hybrid"), true), "pod");
}

TEST(the_fastest_interface_comes_first, MAKES_NETWORKS("hybrid tcp shm"), .once = true)
{
	add_interfaces();
	SYSTEM(mount("none", "/sys/class", "tmpfs", 0, NULL));
	CHECK_EQ(system("set -e; cd /sys/class; state() { mkdir -p net/$1; echo $2 >net/$1/speed; }; "
			"state uplink 1000; state pod 100000; state switch 400000"), 0);
	WAIT_UNTIL(!strcmp(answers(NULL, 0, rdm_hints("tcp"), true), "pod uplink switch lo"));
	CHECK_TEXT(answers(NULL, 0, rdm_hints("hybrid"), true), "pod");
}

TEST(each_name_has_its_own_interface_variable, MAKES_NETWORKS("hybrid tcp shm"), .once = true)
{
	add_interfaces();
	setenv("FI_TCP_IFACE", "up*", 1);
	CHECK_TEXT(answers(NULL, 0, rdm_hints("sockets"), true), "uplink");
	setenv("FI_SOCKETS_IFACE", "pod", 1);
	setenv("FI_NET_IFACE", "lo", 1);
	setenv("FI_UDP_IFACE", "10.3.0.0/24", 1);
	CHECK_TEXT(answers(NULL, 0, rdm_hints("sockets"), true), "pod");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("net"), true), "lo");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("udp;ofi_rxd"), true), "switch");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("tcp"), true), "uplink");
}

TEST(a_missing_interface_is_named, MAKES_NETWORKS("hybrid tcp shm"), .once = true)
{
	add_interfaces();
	setenv("FI_TCP_IFACE", "ib0", 1);
	CHECK_CONTAINS(refusals(NULL, 0, rdm_hints("tcp")),
		       "FI_TCP_IFACE=ib0 leaves no interface; those that are up: uplink (10.1.0.1)");
	CHECK_CONTAINS(refusals("10.9.0.1", FI_SOURCE, rdm_hints("tcp")),
		       "no interface has the source address 10.9.0.1");
	CHECK_CONTAINS(refusals("nowhere", FI_NUMERICHOST, rdm_hints("tcp")), "cannot resolve node \"nowhere\"");
}

TEST(every_provider_says_why_it_refuses, .once = true)
{
	setenv("FI_PROVIDER", "^hybrid", 1);
	struct fi_info *hints = rdm_hints(NULL);
	hints->caps = SUITS_MPI;
	hints->addr_format = FI_ADDR_STR;
	const char *log = refusals(NULL, 0, hints);
	CHECK_CONTAINS(strstr(log, ":hybrid:"), "left out by FI_PROVIDER=^hybrid");
	CHECK_CONTAINS(strstr(log, ":tcp:"), "addr_format: asked FI_ADDR_STR, offered FI_SOCKADDR_IP");
	CHECK_CONTAINS(strstr(log, ":shm:"), "caps: asked FI_REMOTE_COMM, offered FI_MSG|");
}

static void check_address(const void *address, size_t len, const char *ip, int port)
{
	const struct sockaddr_in *in = address;
	CHECK_EQ(len, sizeof *in);
	CHECK_TEXT(inet_ntoa(in->sin_addr), ip);
	CHECK_EQ(ntohs(in->sin_port), port);
}

TEST(node_service_and_hints_give_both_ends, ONLY_ON(IP_PROVIDERS, "no RDMA device serves loopback"))
{
	setenv("FI_TCP_IFACE", "lo", 1);
	struct fi_info *hints = rdm_hints(provider), *server, *client;
	OK(fi_getinfo(API_VERSION, NULL, "4000", FI_SOURCE, hints, &server));
	check_address(server->src_addr, server->src_addrlen, "0.0.0.0", 4000);
	CHECK(!server->dest_addr);
	CHECK(provider_is("tcp") || !server->next);

	OK(fi_getinfo(API_VERSION, "fi_sockaddr_in://127.0.0.1:5000", NULL, 0, hints, &client));
	check_address(client->src_addr, client->src_addrlen, "127.0.0.1", 0);
	check_address(client->dest_addr, client->dest_addrlen, "127.0.0.1", 5000);
	fi_freeinfo(client);

	OK(fi_getinfo(API_VERSION, "127.0.0.2", "5000", FI_NUMERICHOST, server, &client));
	check_address(client->src_addr, client->src_addrlen, "127.0.0.1", 4000);
	check_address(client->dest_addr, client->dest_addrlen, "127.0.0.2", 5000);
	fi_freeinfo(client);

	RETURNS(fi_getinfo(API_VERSION, NULL, "70000", FI_SOURCE, hints, &client), -FI_ENODATA);
	fi_freeinfo(server);
	fi_freeinfo(hints);
}

TEST(the_list_of_providers_ignores_the_filter, .once = true)
{
	setenv("FI_PROVIDER", "shm", 1);
	const char *names = answers(NULL, FI_PROV_ATTR_ONLY, NULL, false);
	CHECK(!strncmp(names, "hybrid ", 7));
	CHECK_CONTAINS(names, "tcp shm");
}

TEST(bad_calls_leave_no_list, .once = true)
{
	struct fi_info *list = (void *)&list;
	RETURNS(fi_getinfo(FI_VERSION(2, 8), NULL, NULL, 0, NULL, &list), -FI_ENOSYS);
	CHECK(!list);
	RETURNS(fi_getinfo(API_VERSION, NULL, NULL, FI_MSG, NULL, &list), -FI_EBADFLAGS);
	RETURNS(fi_getinfo(API_VERSION, NULL, NULL, 0, NULL, NULL), -FI_EINVAL);
}

TEST(a_pci_card_is_described_and_copied, MAKES_NETWORKS("hybrid tcp shm"), .once = true, .quick = true)
{
	add_interfaces();
	SYSTEM(mount("none", "/sys/class", "tmpfs", 0, NULL));
	CHECK_EQ(system("set -e; cd /sys/class; card=0000:3b:00.1; mkdir -p net $card/uplink; "
			"ln -s ../$card/uplink net; echo 0x15b3 >$card/vendor; "
			"echo 25000 >$card/uplink/speed; echo 1 >$card/uplink/type"), 0);
	struct fi_info *hints = rdm_hints("hybrid"), *list;
	OK(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &list));
	struct fi_info *copy = fi_dupinfo(list);
	fi_freeinfo(list);
	CHECK_TEXT(copy->nic->device_attr->vendor_id, "0x15b3");
	CHECK_EQ(copy->nic->bus_attr->attr.pci.bus_id, 0x3b);
	CHECK_EQ(copy->nic->link_attr->speed, 25000000000);
	CHECK_EQ(copy->nic->link_attr->state, FI_LINK_UP);
	CHECK_TEXT(copy->nic->link_attr->network_type, "Ethernet");
	fi_freeinfo(copy);
	fi_freeinfo(hints);
}
