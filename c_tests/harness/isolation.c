#include "isolation.h"
#include "test.h"

#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>

static bool write_file(const char *path, const char *text)
{
	int file = open(path, O_WRONLY);
	bool written = file >= 0 && write(file, text, strlen(text)) >= 0;
	close(file);
	return written;
}

static bool become_root(void)
{
	char user[32], group[32];
	snprintf(user, sizeof user, "0 %u 1", geteuid());
	snprintf(group, sizeof group, "0 %u 1", getegid());
	return !unshare(CLONE_NEWUSER) && write_file("/proc/self/setgroups", "deny") &&
	       write_file("/proc/self/uid_map", user) && write_file("/proc/self/gid_map", group);
}

static bool raise_loopback(void)
{
	struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
	int control = socket(AF_INET, SOCK_DGRAM, 0);
	bool raised = !ioctl(control, SIOCSIFFLAGS, &request);
	close(control);
	return raised;
}

static bool enter_namespaces(bool with_network)
{
	return (!geteuid() || become_root()) &&
	       (!with_network || (!unshare(CLONE_NEWNET) && raise_loopback())) &&
	       !unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) &&
	       !mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL);
}

bool can_isolate(bool with_network)
{
	int status;
	pid_t trial = fork();
	SYSTEM(trial);
	if (!trial)
		_exit(!enter_namespaces(with_network));
	SYSTEM(waitpid(trial, &status, 0));
	return !status;
}

void isolate(bool with_network)
{
	if (!enter_namespaces(with_network))
		FAIL("cannot make namespaces: %s", strerror(errno));
}
