/* Two processes, each on a core of its own, with a socket between them. */
#pragma once

#include <sys/socket.h>

#include "common.h"

static int rank, side_channel;
static pid_t child;

/* Rank 0 is the parent. */
static inline void split(void)
{
	int fds[2];
	if (socketpair(AF_UNIX, SOCK_STREAM, 0, fds))
		DIE("cannot make a socket pair");
	child = fork_dependant();
	rank = !child;
	side_channel = fds[rank];
	close(fds[!rank]);
	take_core(rank);
}

static inline void swap(const void *mine, void *theirs, size_t len)
{
	if (send(side_channel, mine, len, MSG_NOSIGNAL) != (ssize_t)len ||
	    recv(side_channel, theirs, len, MSG_WAITALL) != (ssize_t)len)
		DIE("the other process is gone");
}

static inline bool first_ranks_verdict(bool mine)
{
	bool theirs;
	swap(&mine, &theirs, sizeof mine);
	return rank ? theirs : mine;
}
