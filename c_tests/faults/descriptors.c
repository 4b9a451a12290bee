/* Connections take one descriptor, give it back, and leave the user's shared allowances alone. */
#include "support.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

TEST(removing_an_address_ends_its_connection_on_both_sides, DIALS_SOCKETS)
{
	enum { PEERS = 40 };
	struct node *nodes[PEERS + 1];
	open_group(nodes, PEERS + 1, &(struct node_spec){0});
	struct node *centre = nodes[PEERS];
	size_t before = open_descriptors();
	for (int i = 0; i < PEERS; i++) {
		if (i % 2)
			TRANSFER(centre, nodes[i], 8);
		else
			TRANSFER(nodes[i], centre, 8);
		OK(fi_av_remove(centre->av, &nodes[i]->addr, 1, 0));
	}
	/* The flusher may have started. */
	WAIT_UNTIL(open_descriptors() <= before + 1);
	for (int i = 0; i < PEERS; i++)
		TRANSFER(nodes[i], centre, 8);
}

TEST(nothing_is_lost_or_overtaken_while_a_connection_is_being_ended, .seconds = 60)
{
	enum { PEERS = 20, ROUNDS = 150 };
	struct node *nodes[PEERS + 1];
	open_group(nodes, PEERS + 1, &(struct node_spec){.caps = FI_TAGGED});
	struct node *centre = nodes[PEERS];
	uint64_t state = 1, received;
	for (uint64_t round = 0; round < (provider_is("verbs") ? 5 : ROUNDS); round++) {
		/* So many at once that none has a time of grace. */
		for (int i = 0; i < PEERS; i++)
			OK(fi_av_remove(centre->av, &nodes[i]->addr, 1, 0));
		for (int steps = random_below(&state, 5); steps--;)
			drive();
		for (uint64_t i = 0; i < 3 * PEERS; i++) {
			POST(fi_tinject(nodes[i % PEERS]->ep, &i, sizeof i, centre->addr, i % PEERS));
			if (!random_below(&state, 20))
				drive();
		}
		for (uint64_t i = 0; i < 3 * PEERS; i++) {
			POST(tagged_receive(centre, FI_ADDR_UNSPEC, &received, sizeof received, i % PEERS, 0));
			AWAIT(centre, &received);
			CHECK_EQ(received, i);
		}
		for (int i = 0; i < PEERS; i++)
			CHECK_EQ(insert_name(centre, name_of(nodes[i])), nodes[i]->addr);
	}
}

TEST(a_client_reuses_the_descriptors_of_removed_peers_that_do_not_answer, DIALS_SOCKETS)
{
	enum { PEERS = 30 };
	struct remote servers[PEERS];
	struct node *client = OPEN_NODE();
	for (int i = 0; i < PEERS; i++)
		servers[i] = start_remote(client, (struct node_spec){0}, echo_once);
	size_t usual = limit_descriptors(first_free_descriptor() + 12);
	for (int i = 0; i < PEERS; i++) {
		echo(client, servers[i].addr);
		stop_peer(servers[i].peer);
		OK(fi_av_remove(client->av, &servers[i].addr, 1, 0));
	}
	limit_descriptors(usual);
	for (int i = 0; i < PEERS; i++)
		kill_peer(servers[i].peer);
}

/* Has more descriptors in flight than this user may, until the socket that it gives is closed. */
static int use_up_allowance(void)
{
	int ends[2], passed = open("/dev/null", O_RDONLY), sent;
	struct { struct cmsghdr header; int fds[32]; } rights = {{sizeof rights, SOL_SOCKET, SCM_RIGHTS}, {0}};
	struct msghdr message = {.msg_iov = &(struct iovec){"", 1}, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
	for (size_t i = 0; i < COUNT_OF(rights.fds); i++)
		rights.fds[i] = passed;
	SYSTEM(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends));
	/* The count is the user's, but the limit is each sender's own, so other cases go on. */
	limit_descriptors(64);
	while ((sent = sendmsg(ends[0], &message, 0)) > 0)
		;
	if (errno != ETOOMANYREFS)
		skip("this user may have any number of descriptors in flight");
	/* Well past the limit, so that no other case's descriptors make the difference. */
	limit_descriptors(256);
	while (sendmsg(ends[0], &message, 0) > 0)
		;
	limit_descriptors(64);
	close(passed);
	close(ends[0]);
	return ends[1];
}

TEST(local_peers_connect_while_the_user_can_pass_no_descriptor, TESTS_SHM)
{
	struct node *node = OPEN_NODE();
	int hoard = use_up_allowance();
	struct remote remote = start_remote(node, (struct node_spec){0}, echo_once);
	echo(node, remote.addr);
	dismiss_remote(remote);
	close(hoard);
}

/* A call that has not been accepted is listed under its listener's name. */
static size_t named_local_sockets(void)
{
	char line[256];
	size_t count = 0;
	FILE *table = fopen("/proc/net/unix", "r");
	CHECK(table);
	while (fgets(line, sizeof line, table))
		count += strstr(line, "@weft:") != NULL;
	fclose(table);
	return count;
}

TEST(sends_that_wait_to_pass_descriptors_do_not_keep_calling, TESTS_SHM)
{
	enum { PEERS = 36 };
	struct node *nodes[PEERS + 1];
	char words[PEERS][8] = {0};
	int hoard = use_up_allowance();
	limit_descriptors(256);
	open_group(nodes, PEERS + 1, &(struct node_spec){0});
	struct node *centre = nodes[PEERS];
	size_t listeners = named_local_sockets();
	for (int i = 0; i < PEERS; i++) {
		nodes[i]->paused = true;
		POST(tagged_send(centre, nodes[i]->addr, words[i], 8, 0, 0));
	}
	drive_for(0.2);
	CHECK(named_local_sockets() - listeners <= 2 * PEERS);
	close(hoard);
	limit_descriptors(1024);
	for (int i = 0; i < PEERS; i++) {
		nodes[i]->paused = false;
		AWAIT(centre, words[i]);
	}
}

static void hide_from_peers(struct node *node, struct peer parent)
{
	int hoard = use_up_allowance();
	SYSTEM(prctl(PR_SET_DUMPABLE, 0));
	barrier(parent);
	drive_for(0.2);
	close(hoard);
	limit_descriptors(1024);
	echo_once(node, parent);
}

TEST(a_peer_whose_files_cannot_be_opened_passes_them_once_it_can, TESTS_SHM)
{
	struct node *node = OPEN_NODE();
	struct remote remote = start_remote(node, (struct node_spec){0}, hide_from_peers);
	barrier(remote.peer);
	echo(node, remote.addr);
	dismiss_remote(remote);
}

TEST(large_sends_leave_no_large_pipe_behind, ONLY_ON("tcp", "only tcp uses pipes"))
{
	struct node *nodes[8];
	size_t pipes = 0;
	open_group(nodes, COUNT_OF(nodes), &(struct node_spec){0});
	bool was_open[256];
	for (int fd = 0; fd < 256; fd++)
		was_open[fd] = fcntl(fd, F_GETFD) >= 0;
	for (size_t i = 1; i < COUNT_OF(nodes); i++)
		TRANSFER(nodes[i], nodes[0], 8 * MIB);
	for (int fd = 0; fd < 256; fd++) {
		int size = was_open[fd] ? -1 : fcntl(fd, F_GETPIPE_SZ);
		CHECK(size <= getpagesize());
		pipes += size > 0;
	}
	CHECK(pipes <= 2);
}

TEST(a_file_size_limit_raises_no_signal, TESTS_SHM)
{
	/* The first leaves no room for an overflow, and the second none for any shared memory. */
	for (rlim_t limit = 4 * MIB; limit >= (provider_is("shm") ? MIB : 4 * KIB); limit /= KIB) {
		SYSTEM(setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit, limit}));
		OPEN_PAIR(a, b);
		TRANSFER(a, b, 8);
		TRANSFER(b, a, MIB);
	}
}
