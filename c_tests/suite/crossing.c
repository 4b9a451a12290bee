/* Two endpoints that dial each other at the same moment. */
#include "test.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

enum { ROUNDS = 200, LEN = 1000 };

/* Sockets of this process that have carried most of the messages in both directions. */
static int two_way_sockets(void)
{
	int count = 0;
	for (int fd = 0; fd < 256; fd++) {
		struct tcp_info info;
		socklen_t len = sizeof info;
		count += !getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &len) &&
			 info.tcpi_bytes_acked > ROUNDS * LEN / 2 &&
			 info.tcpi_bytes_received > ROUNDS * LEN / 2;
	}
	return count;
}

TEST(tcp_ends_up_on_one_connection, ONLY_ON("tcp", "only tcp merges crossed connections"))
{
	/* With a secret, a's call is not yet through when b looks for callers before it dials. */
	setenv("FI_TCP_SECRET", "crossing", 1);
	OPEN_PAIR(a, b);
	char *first = buffer_of(8), *second = buffer_of(8);
	fill_pattern(first, 8, 1);
	fill_pattern(second, 8, 1);
	POST(fi_tsend(a->ep, first, 8, NULL, b->addr, 1, first));
	POST(fi_tsend(b->ep, second, 8, NULL, a->addr, 1, second));
	RECEIVE(a, 8, 1);
	RECEIVE(b, 8, 1);
	AWAIT(a, first);
	AWAIT(b, second);
	drive_for(0.05);
	for (int round = 0; round < ROUNDS; round++) {
		TRANSFER(a, b, LEN);
		TRANSFER(b, a, LEN);
	}
	CHECK_EQ(two_way_sockets(), 2);
}
