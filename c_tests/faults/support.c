#include "support.h"

#include <dirent.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { ECHO_TAG = 0xec40, ECHO_SIZE = 300000 };

struct remote_plan {
	struct node_spec spec;
	void (*body)(struct node *node, struct peer parent);
};

static void be_remote(struct peer parent, void *argument)
{
	struct remote_plan *plan = argument;
	struct node *node = open_node(&plan->spec);
	struct remote self = {.name = name_of(node)};
	struct name parents_name;
	self.region = new_region(node, REMOTE_REGION_SIZE, REMOTE_ACCESS);
	node->paused = true;
	HEAR(parent, parents_name);
	CHECK_EQ(insert_name(node, parents_name), 0);
	TELL(parent, self);
	node->paused = false;
	if (plan->body)
		plan->body(node, parent);
	char dismissal;
	HEAR(parent, dismissal);
}

struct remote start_remote(struct node *node, struct node_spec spec,
			   void (*body)(struct node *node, struct peer parent))
{
	struct remote remote;
	struct name name = name_of(node);
	spec.caps |= FI_TAGGED | FI_RMA;
	struct peer peer = start_peer(be_remote, &(struct remote_plan){spec, body});
	TELL(peer, name);
	HEAR(peer, remote);
	remote.peer = peer;
	remote.addr = insert_name(node, remote.name);
	return remote;
}

void dismiss_remote(struct remote remote)
{
	tell(remote.peer, "", 1);
	join_peer(remote.peer);
}

void echo_once(struct node *node, struct peer parent)
{
	(void)parent;
	RECEIVE(node, ECHO_SIZE, ECHO_TAG);
	SEND(node, 0, 8, ECHO_TAG);
}

void write_then_read(struct node *node, fi_addr_t to, struct region region, size_t len, uint64_t seed)
{
	char *written = pattern_of(len, seed), *read = buffer_of(len);
	POST(rma_write(node, to, written, len, region.address, region.key, 0));
	POST(rma_read(node, to, read, len, region.address, region.key, 0));
	AWAIT(node, written);
	AWAIT(node, read);
	CHECK_PATTERN(read, len, seed);
}

void echo(struct node *node, fi_addr_t to)
{
	SEND(node, to, ECHO_SIZE, ECHO_TAG);
	RECEIVE(node, 8, ECHO_TAG);
}

static const char *text_of(struct node *node, struct name name)
{
	size_t len = 256;
	return fi_av_straddr(node->av, name.bytes, buffer_of(len), &len);
}

struct completion await_failure(const char *where, struct node *node, void *context, struct name peer)
{
	struct completion done;
	for (double since = 0; !take_completion(node, context, &done);)
		keep_waiting(where, "a failure", &since, PROMPTLY);
	if (!done.err)
		fail_at(where, "the operation succeeded");
	check_contains(where, done.text, text_of(node, peer));
	return done;
}

struct completion refused_send(struct node *node, fi_addr_t to)
{
	static char bytes[8];
	struct completion done = {.text = ""};
	ssize_t result;
	WAIT_WITHIN(PROMPTLY, (result = tagged_send(node, to, bytes, 8, 1, FI_DELIVERY_COMPLETE)) != -FI_EAGAIN);
	done.err = -result;
	if (!result)
		WAIT_WITHIN(PROMPTLY, take_completion(node, bytes, &done));
	CHECK(done.err);
	return done;
}

bool means_peer_is_gone(int err)
{
	return err == FI_ECONNRESET || err == FI_ECONNREFUSED;
}

bool used_link(const char *counters, const char *link)
{
	char label[32];
	size_t frames = 0;
	snprintf(label, sizeof label, "link %s:", link);
	const char *line = strstr(counters, label);
	CHECK(!line || sscanf(line, "link %*s connections %*u, frames sent %zu", &frames) == 1);
	return frames > 0;
}

size_t entries_in(const char *folder)
{
	size_t count = 0;
	DIR *listing = opendir(folder);
	CHECK(listing);
	for (struct dirent *entry; (entry = readdir(listing));)
		count += strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
	closedir(listing);
	return count;
}

size_t open_descriptors(void)
{
	return entries_in("/proc/self/fd") - 1;
}

int first_free_descriptor(void)
{
	int descriptor = dup(STDERR_FILENO);
	SYSTEM(descriptor);
	close(descriptor);
	return descriptor;
}

static size_t bytes_in_statm(int column)
{
	size_t pages[2];
	FILE *file = fopen("/proc/self/statm", "r");
	CHECK(file && fscanf(file, "%zu %zu", &pages[0], &pages[1]) == 2);
	fclose(file);
	return pages[column] * sysconf(_SC_PAGESIZE);
}

size_t mapped_bytes(void)
{
	return bytes_in_statm(0);
}

size_t resident_bytes(void)
{
#ifdef __SANITIZE_ADDRESS__
	/* The sanitizer pads blocks and holds freed ones back, so its count of the heap stands in. */
	size_t __sanitizer_get_current_allocated_bytes(void);
	return __sanitizer_get_current_allocated_bytes();
#endif
	return bytes_in_statm(1);
}

double processor_seconds(void)
{
	return (double)clock() / CLOCKS_PER_SEC;
}

size_t limit_descriptors(size_t limit)
{
	struct rlimit before;
	SYSTEM(getrlimit(RLIMIT_NOFILE, &before));
	if (limit > before.rlim_max)
		skip("needs a higher hard limit on open files (ulimit -Hn)");
	SYSTEM(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, before.rlim_max}));
	return before.rlim_cur;
}

void run_command(const char *format, ...)
{
	char command[512] = "PATH=$PATH:/usr/sbin:/sbin; ";
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(command + strlen(command), sizeof command - strlen(command), format, arguments);
	va_end(arguments);
	if (system(command))
		FAIL("%s failed", command);
}

void require_isolation(void)
{
	if (!is_isolated())
		skip("needs namespaces: run it as root, or allow user namespaces");
}

void move_to_far_host(struct peer parent)
{
	SYSTEM(unshare(CLONE_NEWNET));
	barrier(parent);
	barrier(parent);
	run_command("ip link set lo up && ip address add " FAR_HOST "/24 dev cable && ip link set cable up");
	run_command("until ip link show cable | grep -q 'state UP'; do sleep 0.02; done");
	barrier(parent);
}

void connect_far_host(struct peer peer)
{
	barrier(peer);
	run_command("ip link add cable type veth peer name cable netns %d && "
		    "ip address add " NEAR_HOST "/24 dev cable && ip link set cable up", peer.pid);
	barrier(peer);
	barrier(peer);
	run_command("until ip link show cable | grep -q 'state UP'; do sleep 0.02; done");
}

int dial_port(struct name name)
{
	struct sockaddr_in address;
	memcpy(&address, name.bytes, sizeof address);
	CHECK(address.sin_family == AF_INET && ntohl(address.sin_addr.s_addr) == INADDR_LOOPBACK);
	int dialled = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	SYSTEM(connect(dialled, (struct sockaddr *)&address, sizeof address));
	return dialled;
}

int dial_link(struct node *node)
{
	if (provider_is("tcp"))
		return dial_port(name_of(node));
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int len = sprintf(address.sun_path + 1, "weft:%s", text_of(node, name_of(node)));
	int dialled = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	SYSTEM(connect(dialled, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + len));
	return dialled;
}

size_t await_hang_up(int socket)
{
	char bytes[4096];
	size_t total = 0;
	ssize_t len;
	for (double since = 0; (len = recv(socket, bytes, sizeof bytes, MSG_DONTWAIT));) {
		if (len < 0 && errno != EAGAIN)
			break;
		total += len > 0 ? len : 0;
		keep_waiting(HERE, "a hang-up", &since, PROMPTLY);
	}
	close(socket);
	return total;
}
