/* A peer that reads nothing closes its tcp window, and then only the kernel's probes are answered. */
#include "support.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

enum { PAIRS = 10, BACKLOG = 50, LEN = 200000 };

/* Linux ignores a probe that comes within half a second of the last, which leaves a short time in
 * which the host looks silent. Each pair meets its once-a-second check at another point. */
TEST(one_ignored_probe_does_not_make_a_host_dead, ONLY_ON("tcp", "it tests the tcp link"), .seconds = 60)
{
	struct node *pairs[PAIRS][2];
	char *sent = pattern_of(LEN, 1);
	setenv("FI_TCP_KEEPALIVE", "1", 1);
	for (int i = 0; i < PAIRS; i++)
		open_group(pairs[i], 2, &(struct node_spec){.caps = FI_TAGGED | FI_RMA});
	struct region regions[PAIRS];
	for (int i = 0; i < PAIRS; i++) {
		regions[i] = new_region(pairs[i][1], LEN, REMOTE_ACCESS);
		TRANSFER(pairs[i][0], pairs[i][1], 8);
		pairs[i][1]->paused = true;
	}
	for (int i = 0; i < PAIRS; i++) {
		for (int j = 0; j < BACKLOG; j++)
			POST(rma_write(pairs[i][0], 1, sent, LEN, regions[i].address, regions[i].key, 0));
		drive_for(1.0 / PAIRS);
	}
	drive_for(2.5);
	for (int i = 0; i < PAIRS; i++) {
		pairs[i][1]->paused = false;
		for (int j = 0; j < BACKLOG; j++)
			AWAIT(pairs[i][0], sent);
		CHECK_PATTERN(regions[i].bytes, LEN, 1);
	}
}

static void read_nothing_and_vanish(struct peer parent, void *argument)
{
	(void)argument;
	move_to_far_host(parent);
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA, .host = FAR_HOST);
	struct region region = new_region(node, LEN, REMOTE_ACCESS);
	meet(parent, node);
	TELL(parent, region);
	echo_once(node, parent);
	node->paused = true;
	barrier(parent);
	barrier(parent);
	run_command("ip address flush dev cable");
	barrier(parent);
	barrier(parent);
}

TEST(a_host_that_is_lost_behind_one_is_still_found, TESTS_TCP, .seconds = 90)
{
	require_isolation();
	setenv("FI_TCP_KEEPALIVE", "1", 1);
	struct peer peer = start_peer(read_nothing_and_vanish, NULL);
	connect_far_host(peer);
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA, .host = NEAR_HOST);
	fi_addr_t far = meet(peer, node);
	char *sent = buffer_of(LEN);
	struct region region;
	HEAR(peer, region);
	echo(node, far);
	barrier(peer);
	for (int i = 0; i < BACKLOG; i++)
		POST(rma_write(node, far, sent, LEN, region.address, region.key, 0));
	drive_for(0.1);
	barrier(peer);
	barrier(peer);
	for (int i = 0; i < BACKLOG; i++)
		CHECK(AWAIT_END(node, sent).err);
	kill_peer(peer);
}

/* All that this process's sockets have been given. Their queues would miss a segment on its way. */
static size_t bytes_in_kernel(void)
{
	size_t total = 0;
	struct tcp_info info;
	for (int fd = 3; fd < 64; fd++)
		if (!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}))
			total += info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
	return total;
}

/* The last that fits may start in one packet and end in another, for which there is no room. */
TEST(a_send_completes_only_once_the_kernel_has_all_of_it, ONLY_ON("tcp", "it tests the tcp link"))
{
	require_isolation();
	run_command("ip link set lo mtu 1500");
	for (size_t size = 100000; size < 500000; size += 7000) {
		size_t len = 62000 - size / 7000 % 3 * 4000;
		char *sent = buffer_of(len);
		struct completion done;
		note("%zu bytes, into a buffer of %zu", len, size);
		run_command("echo 4096 %zu %zu >/proc/sys/net/ipv4/tcp_wmem", size, size);
		OPEN_PAIR(a, b);
		TRANSFER(a, b, 8);
		b->paused = true;
		for (size_t given = bytes_in_kernel() + len;; given += len) {
			OK(tagged_send(a, b->addr, sent, len, 1, 0));
			drive_for(0.002);
			if (!take_completion(a, sent, &done))
				break;
			CHECK(bytes_in_kernel() >= given);
		}
		b->paused = false;
		AWAIT(a, sent);
		close_node(b);
		close_node(a);
		WAIT_UNTIL(!bytes_in_kernel());
	}
}
