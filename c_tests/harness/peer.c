#include "test.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

struct peer start_peer(void (*body)(struct peer parent, void *argument), void *argument)
{
	int ends[2];
	SYSTEM(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
	fflush(NULL);
	pid_t pid = fork();
	SYSTEM(pid);
	close(ends[pid != 0]);
	if (pid)
		return (struct peer){pid, ends[0], false};
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	forget_all_nodes();
	body((struct peer){getppid(), ends[1], true}, argument);
	close_all_nodes();
	exit(EXIT_SUCCESS);
}

void join_peer(struct peer peer)
{
	int status = 0;
	WAIT_WITHIN(4 * WAIT_SECONDS, waitpid(peer.pid, &status, WNOHANG) == peer.pid);
	close(peer.channel);
	if (status)
		FAIL("a peer ended with wait status %#x", status);
}

void kill_peer(struct peer peer)
{
	int status;
	SYSTEM(kill(peer.pid, SIGKILL));
	SYSTEM(waitpid(peer.pid, &status, 0));
	close(peer.channel);
	if (status && status != SIGKILL)
		FAIL("a peer had already ended with wait status %#x", status);
}

void stop_peer(struct peer peer)
{
	int status;
	SYSTEM(kill(peer.pid, SIGSTOP));
	SYSTEM(waitpid(peer.pid, &status, WUNTRACED));
	CHECK(WIFSTOPPED(status));
}

void resume_peer(struct peer peer)
{
	SYSTEM(kill(peer.pid, SIGCONT));
}

void tell(struct peer peer, const void *bytes, size_t len)
{
	if (send(peer.channel, bytes, len, MSG_NOSIGNAL) != (ssize_t)len)
		FAIL("the other process is gone");
}

void hear(struct peer peer, void *bytes, size_t len)
{
	struct pollfd channel = {peer.channel, POLLIN, 0};
	WAIT_WITHIN(4 * WAIT_SECONDS, poll(&channel, 1, 0) > 0);
	if (recv(peer.channel, bytes, len, MSG_WAITALL) != (ssize_t)len)
		FAIL("the other process is gone");
}

void barrier(struct peer peer)
{
	char byte = 0;
	TELL(peer, byte);
	HEAR(peer, byte);
}

fi_addr_t meet(struct peer peer, struct node *node)
{
	struct name name = name_of(node);
	TELL(peer, name);
	HEAR(peer, name);
	return insert_name(node, name);
}

void send_pattern(const char *where, struct node *node, fi_addr_t to, size_t len, uint64_t tag)
{
	char *bytes = malloc(len + 1);
	CHECK(bytes);
	fill_pattern(bytes, len, tag);
	check_result(where, "fi_tsend", RETRY(fi_tsend(node->ep, bytes, len, NULL, to, tag, bytes)), 0);
	await_at(where, node, bytes, 0);
	free(bytes);
}

void receive_pattern(const char *where, struct node *node, size_t len, uint64_t tag)
{
	char *bytes = calloc(len + 1, 1);
	CHECK(bytes);
	check_result(where, "fi_trecv",
		     RETRY(fi_trecv(node->ep, bytes, len, NULL, FI_ADDR_UNSPEC, tag, 0, bytes)), 0);
	check_equal(where, "the length", await_at(where, node, bytes, 0).len, len);
	check_pattern(where, bytes, len, tag);
	free(bytes);
}
