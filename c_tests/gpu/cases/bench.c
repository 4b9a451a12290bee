/* Latency and bandwidth of tagged messages between two local processes, for each path. */
#include "gpu.h"

enum { WINDOW = 16 };
#define LARGEST (16 * MIB)

struct path {
	const char *name;
	enum kind kind;
	/* The variable to set for it, if any. */
	const char *variable, *value;
};

static const struct path paths[] = {
	{"host memory", HOST, NULL, NULL},
	{"device, default settings", DEVICE, NULL, NULL},
	{"device, no IPC", DEVICE, "hmem_p2p", "disabled"},
	{"device, no GDRCopy", DEVICE, "hmem_cuda_use_gdrcopy", "0"},
	{"device, CUDA calls banned", DEVICE, "hmem_cuda_api_permitted", "0"},
};

struct side {
	struct node *node;
	fi_addr_t other;
	struct memory memory;
};

static void burst(struct side *side, bool sends, size_t len, int count)
{
	struct memory *memory = &side->memory;
	for (int i = 0; i < count; i++)
		POST(sends ? fi_tsend(side->node->ep, memory->bytes, len, memory->desc, side->other, 0, NULL) :
			     fi_trecv(side->node->ep, memory->bytes, len, memory->desc, FI_ADDR_UNSPEC, 0, 0, NULL));
	for (int i = 0; i < count; i++)
		AWAIT(side->node, NULL);
}

/* Seconds for `count` messages one way and one of `reply` bytes back, after a round of warming. */
static double time_rounds(struct side *side, bool leads, size_t len, int count, size_t reply)
{
	int rounds = standin_calls ? 1 : 4 + 4 * MIB / (len * count + 4 * KIB);
	double start = 0;
	for (int round = -1; round < rounds; round++) {
		start = round ? start : now();
		burst(side, leads, len, count);
		burst(side, !leads, reply, 1);
	}
	return (now() - start) / rounds;
}

static void measure(struct peer peer, const struct path *path, bool leads)
{
	if (path->variable)
		OK(fi_param_set(NULL, path->variable, path->value));
	bool is_banned = path == &paths[COUNT_OF(paths) - 1];
	if (strstr(path->name, is_banned ? "CUDA" : "GDRCopy") && !device_caps().mapped_copy)
		return;
	struct node *node = OPEN_NODE(WITH_GPU);
	struct side side = {node, meet(peer, node), registered(node, path->kind, LARGEST)};
	/* Reading through a mapping is slow, and on the stand-in only the running of it counts. */
	size_t largest = is_banned || standin_calls ? 256 * KIB : LARGEST;
	for (size_t len = 8; len <= largest; len *= 8) {
		double latency = time_rounds(&side, leads, len, 1, len) / 2;
		double rate = len * WINDOW / time_rounds(&side, leads, len, WINDOW, 8);
		if (leads)
			printf("%-26s %9zu B %11.2f us %9.3f GB/s\n", path->name, len, latency * 1e6, rate / 1e9);
	}
	fflush(stdout);
}

static void follow(struct peer parent, void *path)
{
	measure(parent, path, false);
}

static void lead(struct peer parent, void *path)
{
	(void)parent;
	struct peer follower = start_peer(follow, path);
	measure(follower, path, true);
	join_peer(follower);
}

TEST(latency_and_bandwidth, .on_request = true, .seconds = 300)
{
	for (size_t i = 0; i < COUNT_OF(paths); i++)
		join_peer(start_peer(lead, (void *)&paths[i]));
}
