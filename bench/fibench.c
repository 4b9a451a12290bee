/* fibench [OPTION]... PROVIDER TEST [N]: two processes. Prints "VALUE UNIT". Payloads are checked.
 *   lat N     half round trip of N-byte tagged messages
 *   rate N    N-byte tagged messages, 64 in flight
 *   bw N      the same, as bandwidth
 *   posted N  N receives posted, matched in reverse order
 *   unexp N   N messages waiting, received in reverse order
 *   read N    one N-byte RMA read
 *   fadd      one 64-bit fetch-and-add
 *   count N   what a message of `lat` asks of Soft-RoCE, with counter.c preloaded
 *   start     fi_getinfo to an enabled endpoint, the first in its process
 *
 *   -s           ask for FI_THREAD_SAFE
 *   -i COUNT     first connect each process to this many peers, which then stay idle
 *   -p PROVIDER  the provider of those peers
 *   -n FILE      the network namespace of the second process
 *   -r BYTES     hold each socket to this many bytes a second, as a cloud holds each flow
 */
#include <fcntl.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>

#include "endpoint.h"
#include "tagged.h"

enum { LAST_TAG = FIRST_FREE_TAG, FIRST_DEEP_TAG = 100 };
enum { CQ_SIZE = 65536, REGION_BYTE = 7 };

static struct site site;
static struct end me;
static fi_addr_t peer;
static struct { uint64_t address, key; } remote;

static unsigned flow_rate;

/* The library makes its sockets when it likes, so this is done between rounds. */
static void limit_flows(void)
{
	for (int fd = 0; flow_rate && fd < 64; fd++)
		setsockopt(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &flow_rate, sizeof flow_rate);
}

static bool agree(bool verdict)
{
	limit_flows();
	barrier();
	return first_ranks_verdict(verdict);
}

static long send_tagged(const void *buf, size_t len, uint64_t tag)
{
	if (len <= site.info->tx_attr->inject_size) {
		POST(&me, fi_tinject(me.ep, buf, len, peer, tag));
		return 0;
	}
	POST(&me, fi_tsend(me.ep, buf, len, NULL, peer, tag, out));
	return 1;
}

static void post_receive(void *buf, size_t len, uint64_t tag)
{
	POST(&me, fi_trecv(me.ep, buf, len, NULL, peer, tag, 0, in));
}

static void drive(void)
{
	progress(&me);
}

static void complete(long count)
{
	await(&me, count);
}

static void post_in_reverse(uint64_t *slots, uint64_t depth)
{
	for (uint64_t tag = depth; tag--;)
		post_receive(&slots[tag], 8, FIRST_DEEP_TAG + tag);
}

static double deep_queue(bool receives_first)
{
	uint64_t *slots = (uint64_t *)in, depth = size, last = 0;
	memset(slots, 0xff, depth * 8);
	if (!rank && receives_first)
		post_in_reverse(slots, depth);
	barrier();
	double start = now();
	if (rank) {
		for (uint64_t tag = 0; tag < depth; tag++)
			POST(&me, fi_tinject(me.ep, &tag, 8, peer, FIRST_DEEP_TAG + tag));
		await(&me, send_tagged(&last, 8, LAST_TAG));
		return 0;
	}
	post_receive(&last, 8, LAST_TAG);
	await(&me, 1);
	if (!receives_first)
		post_in_reverse(slots, depth);
	await(&me, depth);
	double each = (now() - start) / depth;
	for (uint64_t tag = 0; tag < depth; tag++)
		if (slots[tag] != tag)
			DIE("wrong match");
	return each;
}

static double repeat_deep_queue(long count, bool receives_first)
{
	double sum = 0;
	for (long i = 0; i < count; i++)
		sum += deep_queue(receives_first);
	return sum / count;
}

static double posted(long count)
{
	return repeat_deep_queue(count, true);
}

static double unexpected(long count)
{
	return repeat_deep_queue(count, false);
}

static double remote_read(long count)
{
	double start = now();
	for (long i = 0; !rank && i < count; i++) {
		out[size - 1] = 0;
		POST(&me, fi_read(me.ep, out, size, NULL, peer, remote.address + 8, remote.key, out));
		await(&me, 1);
		if (out[size - 1] != REGION_BYTE)
			DIE("wrong payload");
	}
	return (now() - start) / count;
}

static double fetch_add(long count)
{
	static uint64_t expected;
	uint64_t one = 1, before;
	double start = now();
	for (long i = 0; !rank && i < count; i++) {
		POST(&me, fi_fetch_atomic(me.ep, &one, 1, NULL, &before, NULL, peer, remote.address,
					  remote.key, FI_UINT64, FI_SUM, out));
		await(&me, 1);
		if (before != expected++)
			DIE("wrong fetched value");
	}
	return (now() - start) / count;
}

static const struct test {
	const char *name;
	double (*run)(long count);
	uint64_t caps;
} TESTS[] = {
	{"lat", ping_pong, 0},
	{"rate", stream, 0},
	{"bw", stream, 0},
	{"posted", posted, 0},
	{"unexp", unexpected, 0},
	{"read", remote_read, FI_RMA},
	{"fadd", fetch_add, FI_RMA | FI_ATOMIC},
	{"count", NULL, 0},
	{"start", NULL, 0},
};

static void usage(void)
{
	DIE("usage: fibench [-s] [-i COUNT] [-p PROVIDER] PROVIDER "
	    "lat|rate|bw|posted|unexp|read|fadd|count|start [N]");
}

static const struct test *find_test(const char *name)
{
	for (size_t i = 0; i < sizeof TESTS / sizeof *TESTS; i++)
		if (is(TESTS[i].name, name))
			return &TESTS[i];
	usage();
	return NULL;
}

/* They live in this process, which never drives them again, and last until it ends. */
static void connect_idle_peers(const char *provider, long count)
{
	allow_many_descriptors();
	struct site theirs = open_site(provider, TAGGED_CAPS, FI_THREAD_DOMAIN);
	fi_addr_t to_me = insert(&theirs, name_of(&me));
	for (long i = 0; i < count; i++) {
		struct end idle = open_end(&theirs, 16);
		greet(&me, &idle, insert(&site, name_of(&idle)));
		greet(&idle, &me, to_me);
	}
	/* They count as idle only once the library has seen them quiet for a while. */
	for (double until = now() + 0.06; now() < until;)
		progress(&me);
}

static struct fid_mr *share_region(size_t len)
{
	struct fid_mr *region;
	OK(fi_mr_reg(site.domain, in, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 5, 0, &region, NULL));
	bool is_virtual = site.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
	swap((uint64_t[]){is_virtual ? (uintptr_t)in : 0, fi_mr_key(region)}, &remote, sizeof remote);
	return region;
}

int main(int argc, char **argv)
{
	enum fi_threading threading = FI_THREAD_DOMAIN;
	const char *idle_provider = NULL, *far_host = NULL;
	long idle_peers = 0;
	for (int option; (option = getopt(argc, argv, "si:p:n:r:")) != -1;) {
		switch (option) {
		case 's': threading = FI_THREAD_SAFE; break;
		case 'i': idle_peers = atol(optarg); break;
		case 'p': idle_provider = optarg; break;
		case 'n': far_host = optarg; break;
		case 'r': flow_rate = atol(optarg); break;
		default: usage();
		}
	}
	argv += optind;
	if (argc - optind < 2 || !(size = argv[2] ? strtoul(argv[2], NULL, 0) : 8))
		usage();
	const struct test *test = find_test(argv[1]);
	split();
	if (rank && far_host && setns(open(far_host, O_RDONLY), CLONE_NEWNET))
		DIE("cannot enter %s", far_host);
	size_t bytes = 8 + (test->run == posted || test->run == unexpected ? size * 8 : size);
	out = filled_pages(bytes, 1);
	in = memset(filled_pages(bytes, REGION_BYTE), 0, 8);

	double start = now();
	site = open_site(argv[0], TAGGED_CAPS | test->caps, threading);
	me = open_end(&site, CQ_SIZE);
	double start_up = now() - start;
	prove_library();

	if (idle_peers)
		connect_idle_peers(idle_provider ? idle_provider : argv[0], idle_peers);
	struct name mine = name_of(&me), theirs;
	swap(&mine, &theirs, sizeof mine);
	peer = insert(&site, theirs);
	struct fid_mr *region = test->caps ? share_region(bytes) : NULL;
	double each = test->run ? measure(test->run, agree) : 0;
	if (is(test->name, "count"))
		count_ping_pong();
	else if (!rank && test->run)
		report_messages(test->name, size, each);
	else if (!rank)
		report(start_up * 1e3, "ms");

	first_ranks_verdict(true);
	if (region)
		OK(fi_close(&region->fid));
	close_end(&me);
	close_site(&site);
	await_dependants();
	return EXIT_SUCCESS;
}
