/* What the library must do without, leave alone or turn away in its process and on its host. */
#include "support.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>

static void echo_with_another_process(void)
{
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA, .progress = FI_PROGRESS_AUTO);
	struct remote remote = start_remote(node, (struct node_spec){0}, echo_once);
	new_region(node, MIB, REMOTE_ACCESS);
	echo(node, remote.addr);
	dismiss_remote(remote);
}

TEST(no_dev_shm_at_all)
{
	require_own_mounts();
	if (provider_is("verbs"))
		run_command("mkdir /dev/shm/infiniband && mount --bind /dev/infiniband /dev/shm/infiniband && "
			    "mount --rbind /dev/shm /dev");
	else
		SYSTEM(mount("tmpfs", "/dev", "tmpfs", MS_RDONLY, NULL));
	CHECK(access("/dev/shm", F_OK) && errno == ENOENT);
	echo_with_another_process();
}

/* A page of code that has been written to is no longer the file's, and counts as anonymous. */
static size_t patched_kibibytes(void)
{
	char line[512], rights[8] = "";
	size_t total = 0, amount, inode = 0;
	FILE *maps = fopen("/proc/self/smaps", "r");
	CHECK(maps);
	while (fgets(line, sizeof line, maps))
		if (sscanf(line, "%*x-%*x %4s %*x %*s %zu", rights, &inode) != 2 &&
		    sscanf(line, "Anonymous: %zu", &amount) == 1 && rights[2] == 'x' && inode)
			total += amount;
	fclose(maps);
	return total;
}

TEST(no_code_is_patched_and_no_memory_call_is_intercepted)
{
	void *const calls[] = {malloc, free, mmap, munmap, mremap, madvise, brk, sbrk, fork};
	echo_with_another_process();
	CHECK_EQ(patched_kibibytes(), 0);
	for (size_t i = 0; i < COUNT_OF(calls); i++) {
		Dl_info owner;
		CHECK(dladdr(calls[i], &owner) && strcmp(owner.dli_fname, library_path()));
	}
}

/* libfabric's tcp provider opens with a small header whose first byte is its version. */
TEST(a_caller_that_is_not_weft_is_refused_and_logged, DIALS_SOCKETS)
{
	char request[32] = "\x03\x01";
	setenv("FI_LOG_LEVEL", "warn", 1);
	capture_stderr();
	OPEN_PAIR(a, b);
	int caller = dial_link(b);
	SYSTEM(send(caller, request, sizeof request, 0));
	await_hang_up(caller);
	CHECK_CONTAINS(captured_stderr(), "(stock libfabric?); both ends must run Weft");
	TRANSFER(a, b, 8);
}
