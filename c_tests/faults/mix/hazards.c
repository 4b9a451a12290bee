#include "hazards.h"
#include "player.h"

#include <netinet/in.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>

static size_t usual_descriptors;

static void do_nothing(int signal)
{
	(void)signal;
}

void start_signals(void)
{
	struct timeval period = {.tv_usec = 300 + below(1500)};
	SYSTEM(sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL));
	SYSTEM(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL));
}

void stop_signals(void)
{
	SYSTEM(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
}

static void admit_damage(void)
{
	mark_once(&me.life->damaged);
	mark_once(&ledger->addresses[me.life->address].troubled);
}

static bool is_tcp_connection(int descriptor)
{
	struct sockaddr_storage peer;
	int protocol;
	return !getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}) &&
	       protocol == IPPROTO_TCP &&
	       !getpeername(descriptor, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
}

/* As a firewall's reset would, this drops what the socket holds and tells both ends. */
static void reset_a_connection(void)
{
	int chosen = -1, seen = 0;
	for (int descriptor = STDERR_FILENO + 1; descriptor < 64; descriptor++)
		if (is_tcp_connection(descriptor) && one_in(++seen))
			chosen = descriptor;
	if (chosen < 0)
		return;
	admit_damage();
	/* It may fail, since a thread of the library can have closed the socket. */
	(void)connect(chosen, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
}

/* Leaves room for none, or for fewer than a connection may need. */
static void take_descriptors_away(void)
{
	int lowest_free = first_free_descriptor();
	admit_damage();
	usual_descriptors = limit_descriptors(one_in(2) ? 0 : lowest_free + below(3));
}

void restore_descriptors(void)
{
	if (usual_descriptors)
		limit_descriptors(usual_descriptors);
	usual_descriptors = 0;
}

void risk_damage(void)
{
	if (!me.life->is_fragile)
		return;
	if (ledger->hazards & RESETS && one_in(500))
		reset_a_connection();
	if (usual_descriptors && one_in(100))
		restore_descriptors();
	else if (!usual_descriptors && ledger->hazards & FEW_DESCRIPTORS && one_in(200))
		take_descriptors_away();
}
