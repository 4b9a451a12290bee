/* fast_path [OPTION]... PROVIDER ROUND_TRIPS: a steady ping-pong for scripts/suites/fast-path to
 * count in. It fails if the steady part allocates. That part is the function `steady`, and lies
 * between two calls of access() that a tracer can see.
 *
 * The library spends a system call at each tick of the coarse clock and after a long run of empty
 * polls. So one thread drives both endpoints, and the program moves that clock itself: the counts
 * do not depend on the machine's load.
 *
 *   -b BYTES  the size of a message, write or read: up to 4 KiB without -o
 *   -c        complete the sends too: fi_tsend, not fi_tinject
 *   -k TICKS  let the clock tick this often in the steady part
 *   -o NAME   in place of the ping-pong, with both ends polled in turn and without -k:
 *               expected, unexpected    a message sent after or before its receive is posted
 *               write, read, fetch-add  an operation on the peer's memory
 *   -s        ask for FI_THREAD_SAFE
 *   -t own    two threads in one domain, each with endpoints of its own
 *   -t same   two threads that take long turns on the same endpoints
 *   -t mixed  the same, but in the steady part they change after each round trip
 *   -u        add FI_PROGRESS_CONTROL_UNIFIED
 *   -v        before the steady part, another thread makes a control call
 */
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <sys/syscall.h>

#include "endpoint.h"

/* Long enough for the first return of credits, which allocates its queue. */
enum { WARM_UP = 20000, WARM_UP_TICKS = 50, SETTLE = 5000 };
enum { TICK_NS = 4000000, LARGEST = 4096 };
/* An operation of -o costs more, so it has this many times fewer rounds before the steady part. */
enum { BRIEFER = 20 };

static _Atomic long allocations, ticks, coarse_readings;
static size_t size = 8;
static long round_trips, steady_ticks;
static bool completes_sends;

#define COUNTED(name, parameters, ...) \
	void *__libc_##name parameters; \
	void *name parameters \
	{ \
		allocations++; \
		return __libc_##name(__VA_ARGS__); \
	}

COUNTED(malloc, (size_t len), len)
COUNTED(calloc, (size_t count, size_t len), count, len)
COUNTED(realloc, (void *old, size_t len), old, len)
COUNTED(memalign, (size_t alignment, size_t len), alignment, len)

void *aligned_alloc(size_t alignment, size_t len)
{
	return memalign(alignment, len);
}

int posix_memalign(void **block, size_t alignment, size_t len)
{
	return (*block = memalign(alignment, len)) ? 0 : FI_ENOMEM;
}

/* The finer clocks become system calls, so reading one for each message is counted too. Each
 * reading also gains 10 us, so that a short wait takes as many turns on any machine. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
	static _Thread_local long gained;
	if (clock != CLOCK_MONOTONIC_COARSE) {
		int result = syscall(SYS_clock_gettime, clock, time);
		long later = time->tv_nsec + (gained += 10000);
		*time = (struct timespec){time->tv_sec + later / 1000000000, later % 1000000000};
		return result;
	}
	long nanoseconds = (ticks + 1) * TICK_NS;
	atomic_store_explicit(&coarse_readings, 1, memory_order_relaxed);
	*time = (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
	return 0;
}

static inline void pass(struct end *from, struct end *to, fi_addr_t source, fi_addr_t target,
			long round)
{
	static _Thread_local char out[LARGEST], in[LARGEST];
	stamp(out, size, round);
	OK(fi_trecv(to->ep, in, size, NULL, source, 1, 0, in));
	if (completes_sends) {
		OK(fi_tsend(from->ep, out, size, NULL, target, 1, out));
		await(from, 1);
	} else {
		OK(fi_tinject(from->ep, out, size, target, 1));
	}
	await(to, 1);
	check_stamp(in, size, round);
}

/* The buffers of -o. `target` is where the bytes of a message land, and is also registered. */
static char *origin, *target;
static struct fid_mr *region;
static uint64_t target_address, target_key;

static void await_both(struct end *from, struct end *to, long receives)
{
	while (!from->completed || to->completed < receives) {
		progress(to);
		progress(from);
	}
	from->completed--;
	to->completed -= receives;
}

static void pass_expected(struct end *from, struct end *to, fi_addr_t source, fi_addr_t peer,
			  long round)
{
	stamp(origin, size, round);
	OK(fi_trecv(to->ep, target, size, NULL, source, 1, 0, target));
	OK(fi_tsend(from->ep, origin, size, NULL, peer, 1, origin));
	await_both(from, to, 1);
	check_stamp(target, size, round);
}

static void pass_unexpected(struct end *from, struct end *to, fi_addr_t source, fi_addr_t peer,
			    long round)
{
	stamp(origin, size, round);
	OK(fi_tsend(from->ep, origin, size, NULL, peer, 1, origin));
	progress(to);
	OK(fi_trecv(to->ep, target, size, NULL, source, 1, 0, target));
	await_both(from, to, 1);
	check_stamp(target, size, round);
}

static void pass_write(struct end *from, struct end *to, fi_addr_t source, fi_addr_t peer,
		       long round)
{
	(void)source;
	stamp(origin, size, round);
	OK(fi_write(from->ep, origin, size, NULL, peer, target_address, target_key, origin));
	await_both(from, to, 0);
	check_stamp(target, size, round);
}

static void pass_read(struct end *from, struct end *to, fi_addr_t source, fi_addr_t peer,
		      long round)
{
	(void)source;
	stamp(target, size, round);
	OK(fi_read(from->ep, origin, size, NULL, peer, target_address, target_key, origin));
	await_both(from, to, 0);
	check_stamp(origin, size, round);
}

static void pass_fetch_add(struct end *from, struct end *to, fi_addr_t source, fi_addr_t peer,
			   long round)
{
	(void)source;
	uint64_t one = 1, fetched, *sum = (uint64_t *)target;
	*sum = round;
	OK(fi_fetch_atomic(from->ep, &one, 1, NULL, &fetched, NULL, peer, target_address, target_key,
			   FI_UINT64, FI_SUM, origin));
	await_both(from, to, 0);
	if (fetched != (uint64_t)round || *sum != fetched + 1)
		DIE("wrong sum");
}

static const struct operation {
	const char *name;
	uint64_t caps;
	void (*pass)(struct end *from, struct end *to, fi_addr_t source, fi_addr_t peer, long round);
} OPERATIONS[] = {
	{"expected", 0, pass_expected},
	{"unexpected", 0, pass_unexpected},
	{"write", FI_RMA, pass_write},
	{"read", FI_RMA, pass_read},
	{"fetch-add", FI_ATOMIC, pass_fetch_add},
}, *operation;

static void operate(struct couple *couple, long count)
{
	for (long i = 0; i < count; i++) {
		operation->pass(&couple->a, &couple->b, couple->to_a, couple->to_b, 2 * i);
		operation->pass(&couple->b, &couple->a, couple->to_b, couple->to_a, 2 * i + 1);
	}
}

static void ping_pong(struct couple *couple, long count, long tick_count)
{
	long until_tick = tick_count ? 1 : LONG_MAX;
	for (long i = 0; i < count; i++) {
		if (--until_tick == 0) {
			ticks++;
			until_tick = count / tick_count;
		}
		pass(&couple->a, &couple->b, couple->to_a, couple->to_b, 2 * i);
		pass(&couple->b, &couple->a, couple->to_b, couple->to_a, 2 * i + 1);
	}
}

/* Not static, and never inlined or cloned, so that a profiler finds it by name. */
__attribute__((noipa)) void steady(struct couple *couple)
{
	if (operation)
		operate(couple, round_trips);
	else
		ping_pong(couple, round_trips, steady_ticks);
}

static void warm_up(struct couple *couple)
{
	/* The first return of credit makes the queue of replies, and small messages earn it late. */
	size_t chosen = size;
	size = LARGEST;
	ping_pong(couple, (1 << 20) / LARGEST, 0);
	size = chosen;
	if (!operation)
		ping_pong(couple, WARM_UP, WARM_UP_TICKS);
	for (int tick = 0; operation && tick < WARM_UP_TICKS; tick++, ticks++)
		operate(couple, WARM_UP / BRIEFER / WARM_UP_TICKS);
}

static void settle(struct couple *couple)
{
	if (operation)
		operate(couple, SETTLE / BRIEFER);
	else
		ping_pong(couple, SETTLE, 0);
}

static void mark(const char *text)
{
	if (access(text, F_OK) == 0)
		DIE("%s should not exist", text);
}

static void count_steady(struct couple *couple)
{
	if (!allocations || !coarse_readings)
		DIE("the library does not use this program's allocator and clock");
	long before = allocations;
	mark("/fast-path/begin");
	steady(couple);
	mark("/fast-path/end");
	if (allocations != before)
		DIE("%ld allocations in %ld round trips", allocations - before, round_trips);
}

static void (*const PHASES[])(struct couple *) = {warm_up, settle, count_steady};
static pthread_barrier_t turn;
static int threads = 1;
static long steady_turns = 1;
static bool is_visited;
static struct site site;

static void *remove_an_address(void *unused)
{
	struct couple passing = open_couple(&site);
	OK(fi_av_remove(site.av, &passing.to_a, 1, 0));
	close_couple(&passing);
	return unused;
}

static void be_visited(void)
{
	pthread_t visitor;
	OK(pthread_create(&visitor, NULL, remove_an_address, NULL));
	OK(pthread_join(visitor, NULL));
}

/* Threads take turns in every phase, so a lock that they share has changed hands before the steady
 * part, in an order that the scheduler cannot alter. */
static void take_turns(int place, struct couple *couple)
{
	for (size_t phase = 0; phase < sizeof PHASES / sizeof *PHASES; phase++) {
		long turns = threads * (PHASES[phase] == count_steady ? steady_turns : 1);
		if (is_visited && PHASES[phase] == settle)
			be_visited();
		for (long whose = 0; whose < turns; whose++) {
			if (whose % threads == place)
				PHASES[phase](couple);
			pthread_barrier_wait(&turn);
		}
	}
}

static void *second_thread(void *couple)
{
	take_turns(1, couple);
	return NULL;
}

static void unify_control(void)
{
	OK(fi_close(&site.av->fid));
	OK(fi_close(&site.domain->fid));
	site.info->domain_attr->control_progress = FI_PROGRESS_CONTROL_UNIFIED;
	OK(fi_domain(site.fabric, site.info, &site.domain, NULL));
	OK(fi_av_open(site.domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &site.av, NULL));
}

static void prepare_buffers(void)
{
	origin = filled_pages(size, 0);
	target = filled_pages(size, 0);
	if (!operation->caps)
		return;
	OK(fi_mr_reg(site.domain, target, size, FI_REMOTE_READ | FI_REMOTE_WRITE, 0,
		     0, 0, &region, NULL));
	target_key = fi_mr_key(region);
	if (site.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
		target_address = (uintptr_t)target;
}

static _Noreturn void usage(void)
{
	DIE("usage: fast_path [-b BYTES] [-c] [-k TICKS] [-o NAME] [-s] [-t own|same|mixed] [-u] [-v] "
	    "PROVIDER ROUND_TRIPS");
}

static const struct operation *operation_named(const char *name)
{
	for (size_t i = 0; i < sizeof OPERATIONS / sizeof *OPERATIONS; i++)
		if (is(name, OPERATIONS[i].name))
			return &OPERATIONS[i];
	usage();
}

int main(int argc, char **argv)
{
	enum fi_threading threading = FI_THREAD_DOMAIN;
	int couple_count = 1;
	bool is_mixed = false, is_unified = false;
	for (int option; (option = getopt(argc, argv, "b:ck:o:st:uv")) != -1;) {
		switch (option) {
		case 'b': size = strtoul(optarg, NULL, 0); break;
		case 'c': completes_sends = true; break;
		case 'k': steady_ticks = atol(optarg); break;
		case 'o': operation = operation_named(optarg); break;
		case 's': threading = FI_THREAD_SAFE; break;
		case 't':
			threads = 2;
			couple_count = is(optarg, "own") ? 2 : 1;
			is_mixed = is(optarg, "mixed");
			break;
		case 'u': is_unified = true; break;
		case 'v': is_visited = true; break;
		default: usage();
		}
	}
	if (argc - optind != 2 || (round_trips = atol(argv[optind + 1])) < 1 || size < 1 ||
	    (operation ? steady_ticks != 0 : size > LARGEST))
		usage();

	if (is_mixed)
		steady_turns = round_trips, round_trips = 1;

	site = open_site(argv[optind], TAGGED_CAPS | (operation ? operation->caps : 0), threading);
	if (is_unified)
		unify_control();
	if (operation)
		prepare_buffers();
	struct couple couples[2];
	pthread_t second;
	prove_library();
	for (int i = 0; i < couple_count; i++)
		couples[i] = open_couple(&site);
	OK(pthread_barrier_init(&turn, NULL, threads));
	if (threads == 2)
		OK(pthread_create(&second, NULL, second_thread, &couples[couple_count - 1]));
	take_turns(0, &couples[0]);
	if (threads == 2)
		OK(pthread_join(second, NULL));
	for (int i = 0; i < couple_count; i++)
		close_couple(&couples[i]);
	if (region)
		OK(fi_close(&region->fid));
	close_site(&site);
	return EXIT_SUCCESS;
}
