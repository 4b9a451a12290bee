/* BBR paces bursts, so nearby peers do without it. */
#include "support.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

/* That of the endpoint's first connection. */
static const char *congestion_control(void)
{
	static char name[17];
	for (int fd = 3; fd < 100; fd++) {
		struct sockaddr_storage peer;
		if (!getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) &&
		    !getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name - 1}))
			return name;
	}
	FAIL("there is no connection");
}

static void check_congestion_control(bool keeps_bbr)
{
	char usual[17] = "";
	int probe = socket(AF_INET, SOCK_STREAM, 0);
	SYSTEM(getsockopt(probe, IPPROTO_TCP, TCP_CONGESTION, usual, &(socklen_t){sizeof usual - 1}));
	close(probe);
	OPEN_PAIR(a, b, .provider = "tcp");
	TRANSFER(a, b, MIB);
	CHECK(!strcmp(congestion_control(), keeps_bbr || strcmp(usual, "bbr") ? usual : "reno"));
}

TEST(a_nearby_peer_gets_the_hosts_congestion_control_unless_that_is_bbr, .once = true)
{
	check_congestion_control(false);
}

TEST(an_administrator_can_keep_bbr, .once = true)
{
	setenv("FI_TCP_KEEP_BBR", "1", 1);
	check_congestion_control(true);
}
