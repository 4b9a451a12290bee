/* floor TEST [N]: what the machine gives with no library in the way. Prints "VALUE UNIT".
 *   line      half round trip of a cache line between two cores
 *   tcp       half round trip of 8 bytes, spinning on loopback
 *   memcpy N  one core copying N bytes
 *   cma N     process_vm_readv of N bytes
 *   tcpbw N   N-byte writes on one loopback connection
 */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include "line.h"
#include "pair.h"

static char *from, *to;
static size_t size;
static int connection;

static void connect_pair(void)
{
	struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	struct sockaddr_in theirs;
	socklen_t len = sizeof at;
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	if (!rank && (bind(fd, (void *)&at, len) || listen(fd, 1) || getsockname(fd, (void *)&at, &len)))
		DIE("cannot listen");
	swap(&at, &theirs, len);
	if (rank ? connect(fd, (void *)&theirs, len) : (fd = accept(fd, NULL, NULL)) < 0)
		DIE("cannot connect");
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
	connection = fd;
}

static void transfer(bool sending, size_t len)
{
	while (len) {
		ssize_t moved = sending ? send(connection, from, len, MSG_DONTWAIT | MSG_NOSIGNAL) :
					  recv(connection, to, len, MSG_DONTWAIT);
		if (moved > 0)
			len -= moved;
		else if (!moved || errno != EAGAIN)
			DIE("the other process is gone");
	}
}

static double tcp_ping_pong(long count)
{
	double start = now();
	for (long i = 0; i < count; i++) {
		transfer(!rank, size);
		transfer(rank, size);
	}
	return (now() - start) / count / 2;
}

static double tcp_stream(long count)
{
	double start = now();
	for (long i = 0; i < count; i++)
		transfer(!rank, size);
	transfer(rank, 1);
	return (now() - start) / count;
}

static double copy(long count)
{
	double start = now();
	for (long i = 0; !rank && i < count; i++)
		__asm__ volatile("" : : "r"(memcpy(to, from, size)) : "memory");
	return (now() - start) / count;
}

static double copy_from_child(long count)
{
	struct iovec local = {to, size}, remote = {from, size};
	double start = now();
	for (long i = 0; !rank && i < count; i++)
		if (process_vm_readv(child, &local, 1, &remote, 1, 0) != (ssize_t)size)
			DIE("process_vm_readv is not allowed here");
	return (now() - start) / count;
}

int main(int argc, char **argv)
{
	const char *name = argc > 1 ? argv[1] : "";
	double (*test)(long) = is(name, "line")	  ? pass_line :
			       is(name, "tcp")	  ? tcp_ping_pong :
			       is(name, "tcpbw")  ? tcp_stream :
			       is(name, "memcpy") ? copy :
			       is(name, "cma")	  ? copy_from_child :
						    NULL;
	size = argc > 2 ? strtoul(argv[2], NULL, 0) : 8;
	if (!test || !size)
		DIE("usage: floor line|tcp|memcpy|cma|tcpbw [N]");
	lines = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	from = filled_pages(size, 0);
	to = filled_pages(size, 0);
	split();
	/* Gives each process pages of its own, at the same addresses. */
	memset(from, 1, size);
	memset(to, 2, size);
	if (test == tcp_ping_pong || test == tcp_stream)
		connect_pair();
	double each = measure(test, first_ranks_verdict);
	if (!rank)
		report_messages(test == pass_line || test == tcp_ping_pong ? "lat" : "bw", size, each);
	await_dependants();
	return EXIT_SUCCESS;
}
