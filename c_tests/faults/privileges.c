/* Root is exempt from limits that break a library, so this checks that the cases are not. */
#include "plain_user.h"
#include "settings.h"
#include "support.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#define TESTS_THE_RUNNER .once = true, ONLY_ON("hybrid tcp shm", "a device's cases keep their user")

static void require_plain_user(void)
{
	if (!getenv(PLAIN_USER_VARIABLE))
		skip("needs a plain user: run it as one, or allow user namespaces");
}

TEST(the_descriptor_limit_cannot_be_raised, TESTS_THE_RUNNER)
{
	struct rlimit higher = {PLAIN_DESCRIPTORS + 1, PLAIN_DESCRIPTORS + 1};
	require_plain_user();
	CHECK(setrlimit(RLIMIT_NOFILE, &higher) && errno == EPERM);
}

static bool pass_descriptor(int socket, int passed)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof passed)] = {0};
	struct msghdr message = {.msg_iov = &(struct iovec){"", 1}, .msg_iovlen = 1,
				 .msg_control = control, .msg_controllen = sizeof control};
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	*header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof passed), .cmsg_level = SOL_SOCKET,
				   .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(header), &passed, sizeof passed);
	return sendmsg(socket, &message, MSG_DONTWAIT) == 1;
}

TEST(descriptors_in_flight_are_limited, TESTS_THE_RUNNER)
{
	enum { LIMIT = 16 };
	int ends[2];
	require_plain_user();
	SYSTEM(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	size_t usual = limit_descriptors(LIMIT);
	for (int passed = 0; pass_descriptor(ends[0], STDERR_FILENO); passed++)
		CHECK(passed <= LIMIT);
	CHECK_EQ(errno, ETOOMANYREFS);
	limit_descriptors(usual);
}

TEST(pipes_are_limited, TESTS_THE_RUNNER)
{
	int ends[2], most;
	require_plain_user();
	FILE *setting = fopen("/proc/sys/fs/pipe-max-size", "r");
	CHECK(setting && fscanf(setting, "%d", &most) == 1);
	fclose(setting);
	SYSTEM(pipe(ends));
	CHECK(fcntl(ends[0], F_SETPIPE_SZ, 2 * most) < 0 && errno == EPERM);
}

TEST(locked_memory_is_limited, TESTS_THE_RUNNER)
{
	require_plain_user();
	SYSTEM(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 * KIB, 64 * KIB}));
	/* The sanitizer replaces mlock with a function that does nothing. */
	CHECK(syscall(SYS_mlock, buffer_of(MIB), MIB) && errno == ENOMEM);
}
