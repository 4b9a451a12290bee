/* The kernel waives its limits only for capabilities in the first user namespace. Root of another
 * has none there, yet can use the files of every user that the namespace maps. So this maps them
 * all, and the checkout may be in a folder that only the real root can read. */
#include "plain_user.h"

#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* A range that neither Debian nor systemd gives out. */
enum { FIRST_UNUSED_ID = 60578, UNUSED_IDS = 606, IDS = 65536 };

/* The user and root trade numbers, and everyone else keeps theirs. */
static bool write_map(pid_t process, const char *map, int user)
{
	char path[64];
	snprintf(path, sizeof path, "/proc/%d/%s", process, map);
	int file = open(path, O_WRONLY);
	bool written = file >= 0 && dprintf(file, "0 %d 1\n1 1 %d\n%d 0 1\n%d %d %d\n", user, user - 1,
					    user, user + 1, user + 1, IDS - user - 1) > 0;
	close(file);
	return written;
}

/* Only a process outside a namespace may write such maps, so a child makes it and this one joins.
 * Gives a descriptor of it, or -1. */
static int make_namespace(int user)
{
	char path[64];
	int made[2], namespace = -1;
	if (pipe(made))
		return -1;
	pid_t maker = fork();
	if (!maker) {
		if (!unshare(CLONE_NEWUSER) && write(made[1], "", 1) == 1)
			pause();
		_exit(EXIT_FAILURE);
	}
	close(made[1]);
	snprintf(path, sizeof path, "/proc/%d/ns/user", maker);
	if (read(made[0], &(char){0}, 1) == 1 && write_map(maker, "uid_map", user) &&
	    write_map(maker, "gid_map", user))
		namespace = open(path, O_RDONLY);
	close(made[0]);
	if (maker > 0) {
		kill(maker, SIGKILL);
		waitpid(maker, NULL, 0);
	}
	return namespace;
}

bool become_plain_user(void)
{
	struct rlimit limit;
	if (getrlimit(RLIMIT_NOFILE, &limit))
		return false;
	if (limit.rlim_max > PLAIN_DESCRIPTORS)
		limit.rlim_max = PLAIN_DESCRIPTORS;
	limit.rlim_cur = limit.rlim_max;
	if (setrlimit(RLIMIT_NOFILE, &limit))
		return false;
	if (geteuid())
		return true;
	/* Allowances are per user, so jobs that run side by side get different ones. */
	int namespace = make_namespace(FIRST_UNUSED_ID + getpid() % UNUSED_IDS);
	bool joined = namespace >= 0 && !setns(namespace, CLONE_NEWUSER);
	close(namespace);
	/* A set-user-ID program, such as mount, would turn into the real root and lose its rights. */
	return joined && !setgroups(0, NULL) && !setresgid(0, 0, 0) && !setresuid(0, 0, 0) &&
	       !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
}
