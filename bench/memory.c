/* memory TEST PROVIDER N: prints "VALUE UNIT".
 *   addresses   the memory for each of N unused addresses in an endpoint's address vector
 *   all-to-all  the shared memory of N processes, after each has sent to every other
 */
#include <malloc.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "endpoint.h"

/* Each batch goes to every peer. Together they are meant to touch every page that a link has. */
static const struct batch {
	size_t size;
	int count;
} BATCHES[] = {{8, 320}, {4 << 10, 12}, {256 << 10, 1}};
enum { LARGEST = 256 << 10 };

/* One of the sums over this process's mappings. Pss divides a page among those that map it. */
static long bytes_of(const char *field)
{
	char line[256];
	FILE *sums = fopen("/proc/self/smaps_rollup", "r");
	while (sums && fgets(line, sizeof line, sums)) {
		if (strncmp(line, field, strlen(field)) == 0) {
			fclose(sums);
			return atol(line + strlen(field)) * 1024;
		}
	}
	DIE("/proc/self/smaps_rollup has no %s", field);
}

static long resident(void)
{
	return bytes_of("Pss_Anon:") + bytes_of("Pss_Shmem:");
}

static long allocated(void)
{
	struct mallinfo2 heap = mallinfo2();
	return heap.uordblks + heap.hblkhd;
}

/* A name like the given one. Nothing is ever sent to it. */
static struct name variant(struct name name, uint32_t format, long number)
{
	if (format == FI_ADDR_STR) {
		snprintf(name.bytes + strlen(name.bytes) - 6, 7, "%06x", (unsigned)number & 0xffffff);
	} else if (format == FI_SOCKADDR_IN) {
		struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(1024)};
		address.sin_addr.s_addr = htonl(INADDR_LOOPBACK + number);
		memcpy(name.bytes, &address, sizeof address);
	} else {
		DIE("needs IPv4 or text addresses");
	}
	return name;
}

static void addresses(const char *provider, long count)
{
	struct site site = open_site(provider, TAGGED_CAPS, FI_THREAD_DOMAIN);
	struct end me = open_end(&site, 0);
	struct name mine = name_of(&me);
	prove_library();
	long in_core = -resident(), on_heap = -allocated();
	for (long i = 0; i < count; i++)
		if (insert(&site, variant(mine, site.info->addr_format, i)) != (fi_addr_t)i)
			DIE("two addresses are the same");
	progress(&me);
	in_core += resident();
	on_heap += allocated();
	report((double)(in_core > on_heap ? in_core : on_heap) / count, "B");
	close_end(&me);
	close_site(&site);
}

struct meeting {
	pthread_barrier_t barrier;
	_Atomic long finished, shared_bytes;
	struct name names[];
};

static void exchange(struct end *me, long rank, long ranks, struct batch batch)
{
	static char out[LARGEST], in[LARGEST];
	for (long step = 1; step < ranks; step++) {
		for (int i = 0; i < batch.count; i++) {
			POST(me, fi_trecv(me->ep, in, batch.size, NULL, (rank + ranks - step) % ranks,
					  batch.size, 0, NULL));
			POST(me, fi_tsend(me->ep, out, batch.size, NULL, (rank + step) % ranks, batch.size,
					  NULL));
		}
	}
	await(me, 2 * (ranks - 1) * batch.count);
}

static void take_part(const char *provider, struct meeting *meeting, long rank, long ranks)
{
	struct site site = open_site(provider, TAGGED_CAPS, FI_THREAD_DOMAIN);
	struct end me = open_end(&site, 0);
	prove_library();
	meeting->names[rank] = name_of(&me);
	pthread_barrier_wait(&meeting->barrier);
	for (long i = 0; i < ranks; i++)
		insert(&site, meeting->names[i]);
	for (size_t i = 0; i < sizeof BATCHES / sizeof *BATCHES; i++)
		exchange(&me, rank, ranks, BATCHES[i]);
	for (meeting->finished++; meeting->finished < ranks; sched_yield())
		progress(&me);
	pthread_barrier_wait(&meeting->barrier);
	meeting->shared_bytes += bytes_of("Pss_Shmem:");
	pthread_barrier_wait(&meeting->barrier);
	close_end(&me);
	close_site(&site);
}

static void all_to_all(const char *provider, long ranks)
{
	pthread_barrierattr_t shared;
	struct meeting *meeting = mmap(NULL, sizeof *meeting + ranks * sizeof *meeting->names,
				       PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (meeting == MAP_FAILED)
		DIE("cannot map the names of %ld processes", ranks);
	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	OK(pthread_barrier_init(&meeting->barrier, &shared, ranks));
	allow_many_descriptors();
	for (long rank = 0; rank < ranks; rank++) {
		if (!fork_dependant()) {
			take_part(provider, meeting, rank, ranks);
			exit(EXIT_SUCCESS);
		}
	}
	await_dependants();
	report((double)meeting->shared_bytes / (1 << 20), "MiB");
}

int main(int argc, char **argv)
{
	long count = argc == 4 ? atol(argv[3]) : 0;
	if (count > 0 && is(argv[1], "addresses"))
		addresses(argv[2], count);
	else if (count > 0 && is(argv[1], "all-to-all"))
		all_to_all(argv[2], count);
	else
		DIE("usage: memory addresses|all-to-all PROVIDER N");
	return EXIT_SUCCESS;
}
