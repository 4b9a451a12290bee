/* The restrictions that containers and batch systems put on a process. */
#include "support.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void deny_cross_process_copy(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
	};
	SYSTEM(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	SYSTEM(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(rules), rules}));
}

/* Both sides call it: a large message, write and read in each direction. */
static void trade(struct peer other, struct node *node, fi_addr_t to, uint64_t round)
{
	size_t len = 5 * MIB;
	/* Equal addresses would hide a copy from the wrong process, so the contents differ. */
	uint64_t own_seed = 2 * round + other.is_parent, their_seed;
	char *sent = pattern_of(len, own_seed), *read = buffer_of(len);
	struct region own = new_region(node, len, REMOTE_ACCESS), theirs;
	TELL(other, own);
	TELL(other, own_seed);
	HEAR(other, theirs);
	HEAR(other, their_seed);

	POST(tagged_send(node, to, sent, len, own_seed, 0));
	RECEIVE(node, len, their_seed);
	AWAIT(node, sent);
	POST(rma_write(node, to, sent, len, theirs.address, theirs.key, FI_DELIVERY_COMPLETE));
	AWAIT(node, sent);
	POST(rma_read(node, to, read, len, theirs.address, theirs.key, 0));
	AWAIT(node, read);
	CHECK_PATTERN(read, len, own_seed);
	barrier(other);
	CHECK_PATTERN(own.bytes, len, their_seed);
}

/* The argument is the round before which this side loses the system calls, if any. */
static void trade_under_denial(struct peer other, void *argument)
{
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA);
	fi_addr_t to = meet(other, node);
	for (intptr_t round = 0; round < 3; round++) {
		if (round == (intptr_t)argument)
			deny_cross_process_copy();
		trade(other, node, to, round);
	}
}

static void deny_in_rounds(intptr_t own_round, intptr_t peers_round)
{
	struct peer peer = start_peer(trade_under_denial, (void *)peers_round);
	trade_under_denial(peer, (void *)own_round);
	join_peer(peer);
}

TEST(cross_process_copy_denied_from_the_start)
{
	deny_in_rounds(0, 0);
}

TEST(cross_process_copy_denied_later_to_one_side_then_the_other)
{
	deny_in_rounds(1, 2);
}

TEST(cross_process_copy_denied_while_a_message_waits)
{
	OPEN_PAIR(a, b);
	char *sent = pattern_of(8 * MIB, 1);
	TRANSFER(a, b, 8 * MIB);
	POST(tagged_send(a, b->addr, sent, 8 * MIB, 1, 0));
	AWAIT_ARRIVAL(b, 1);
	deny_cross_process_copy();
	RECEIVE(b, 8 * MIB, 1);
	AWAIT(a, sent);
}

static void trade_once(struct peer other, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA);
	trade(other, node, meet(other, node), 0);
	close_node(node);
}

TEST(no_usable_dev_shm)
{
	require_own_mounts();
	SYSTEM(mount("tmpfs", "/dev/shm", "tmpfs", MS_RDONLY, "size=4k"));
	struct peer peer = start_peer(trade_once, NULL);
	trade_once(peer, NULL);
	join_peer(peer);
}

static void trade_as_first_process(struct peer parent, void *other)
{
	(void)parent;
	CHECK_EQ(getpid(), 1);
	trade_once(*(struct peer *)other, NULL);
}

static void trade_in_new_pid_namespace(struct peer other, void *argument)
{
	(void)argument;
	SYSTEM(unshare(CLONE_NEWPID));
	join_peer(start_peer(trade_as_first_process, &other));
}

TEST(separate_pid_namespaces_with_equal_pids)
{
	require_own_mounts();
	struct peer peer = start_peer(trade_in_new_pid_namespace, NULL);
	trade_in_new_pid_namespace(peer, NULL);
	join_peer(peer);
}

/* Here the outer process can name the inner one, but not the other way round. */
TEST(nested_pid_namespaces)
{
	require_own_mounts();
	struct peer peer = start_peer(trade_in_new_pid_namespace, NULL);
	trade_once(peer, NULL);
	join_peer(peer);
}

static void trade_from_far_host(struct peer parent, void *argument)
{
	move_to_far_host(parent);
	trade_once(parent, argument);
}

/* Gives the counters that the near endpoint printed. */
static const char *trade_between_hosts(void)
{
	setenv("FI_STATS", "1", 1);
	struct peer peer = start_peer(trade_from_far_host, NULL);
	connect_far_host(peer);
	capture_stderr();
	trade_once(peer, NULL);
	const char *counters = captured_stderr();
	join_peer(peer);
	return counters;
}

TEST(separate_network_namespaces_fall_back_to_tcp, MAKES_NETWORKS(IP_PROVIDERS))
{
	require_isolation();
	const char *counters = trade_between_hosts();
	CHECK(used_link(counters, "tcp") && !used_link(counters, "shm"));
}

TEST(a_shared_directory_joins_network_namespaces, TESTS_SHM)
{
	require_isolation();
	setenv("FI_SHM_DIR", "/dev/shm", 1);
	const char *counters = trade_between_hosts();
	CHECK(used_link(counters, "shm") && !used_link(counters, "tcp"));
	CHECK_EQ(entries_in("/dev/shm"), 0);
}

static ssize_t try_endpoint(struct node *node)
{
	struct fid_ep *ep;
	int result = fi_endpoint(node->domain, node->info, &ep, NULL);
	if (result)
		return result;
	if (!(result = fi_ep_bind(ep, &node->av->fid, 0)) &&
	    !(result = fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV)))
		result = fi_enable(ep);
	OK(fi_close(&ep->fid));
	return result;
}

TEST(opening_with_too_few_descriptors_fails_cleanly)
{
	struct node *node = OPEN_NODE();
	size_t used = open_descriptors(), room = 0, first_free = first_free_descriptor();
	for (ssize_t result = -1; result; room++) {
		note("room for %zu", room);
		size_t usual = limit_descriptors(first_free + room);
		result = try_endpoint(node);
		limit_descriptors(usual);
		CHECK(!result || result == -FI_EMFILE);
		CHECK_EQ(open_descriptors(), used);
	}
	CHECK(room > 1 && room < 12);
}

TEST(sending_with_too_few_descriptors_fails_and_recovers)
{
	struct node *node = OPEN_NODE();
	struct remote remote = start_remote(node, (struct node_spec){0}, echo_once);
	size_t usual = limit_descriptors(3);
	CHECK_EQ(refused_send(node, remote.addr).err, FI_EMFILE);
	limit_descriptors(usual);
	echo(node, remote.addr);
	dismiss_remote(remote);
}

/* One process has too few descriptors for them all. */
enum { PEER_PROCESSES = 4, PEERS_EACH = 75, PEERS = PEER_PROCESSES * PEERS_EACH };

static void be_many_peers(struct peer parent, void *first_number)
{
	struct node *peers[PEERS_EACH];
	for (int i = 0; i < PEERS_EACH; i++) {
		uint64_t number = (uintptr_t)first_number + i;
		peers[i] = OPEN_NODE(.domain_of = i ? peers[0] : NULL);
		POST(tagged_send(peers[i], meet(parent, peers[i]), pattern_of(8, number), 8, number, 0));
	}
	for (int i = 0; i < PEERS_EACH; i++)
		AWAIT(peers[i], ANY_CONTEXT);
	barrier(parent);
	for (int i = PEERS_EACH; i--;) {
		RECEIVE(peers[i], 100000, 1);
		barrier(parent);
		close_node(peers[i]);
	}
}

TEST(hundreds_of_local_peers, .seconds = 60)
{
	struct peer processes[PEER_PROCESSES];
	for (uintptr_t i = 0; i < PEER_PROCESSES; i++)
		processes[i] = start_peer(be_many_peers, (void *)(i * PEERS_EACH));
	struct node *hub = OPEN_NODE();
	for (int i = 0; i < PEERS; i++)
		CHECK_EQ(meet(processes[i / PEERS_EACH], hub), i);
	for (int i = 0; i < PEERS; i++)
		RECEIVE(hub, 8, i);
	/* Large messages to all at once, which must share the hub's buffers. */
	char *sent = pattern_of(100000, 1), contexts[PEERS];
	for (int i = 0; i < PEERS; i++)
		POST(fi_tsend(hub->ep, sent, 100000, NULL, i, 1, &contexts[i]));
	for (int i = PEER_PROCESSES; i--;) {
		barrier(processes[i]);
		for (int j = PEERS_EACH; j--;) {
			AWAIT(hub, &contexts[i * PEERS_EACH + j]);
			barrier(processes[i]);
		}
		join_peer(processes[i]);
	}
}

enum { CROWD = 8, TURNS = 30 };

static void echo_in_turns(struct node *node, struct peer parent)
{
	for (int turn = 0; turn < TURNS; turn++)
		echo_once(node, parent);
}

TEST(more_processes_than_cores, .seconds = 60)
{
	cpu_set_t one;
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	SYSTEM(sched_setaffinity(0, sizeof one, &one));
	struct node *node = OPEN_NODE();
	struct remote crowd[CROWD];
	for (int i = 0; i < CROWD; i++)
		crowd[i] = start_remote(node, (struct node_spec){0}, echo_in_turns);
	for (int i = 0; i < CROWD * TURNS; i++)
		echo(node, crowd[i % CROWD].addr);
	for (int i = 0; i < CROWD; i++)
		dismiss_remote(crowd[i]);
}
