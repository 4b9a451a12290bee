/* A job with a rank for each core of a large host, within one plain user's limits. */
#include "support.h"

#include <pthread.h>
#include <sys/mman.h>

enum { RANKS = 64 };

static struct job {
	pthread_barrier_t everyone;
	struct name names[RANKS];
} *job;

static void exchange(struct node *node, uint64_t rank, size_t len, double compute_seconds)
{
	char *sent = buffer_of(RANKS * len), *received = buffer_of(RANKS * len);
	note("rank %lu, %zu bytes", rank, len);
	for (fi_addr_t other = 0; other < RANKS; other++) {
		fill_pattern(sent + other * len, len, rank * RANKS + other);
		POST(tagged_receive(node, other, received + other * len, len, len, 0));
		POST(tagged_send(node, other, sent + other * len, len, len, 0));
	}
	sleep_for(compute_seconds);
	for (fi_addr_t other = 0; other < RANKS; other++) {
		AWAIT(node, sent + other * len);
		AWAIT(node, received + other * len);
		CHECK_PATTERN(received + other * len, len, other * RANKS + rank);
	}
}

static void be_rank(struct peer parent, void *argument)
{
	uint64_t rank = (uintptr_t)argument;
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_DIRECTED_RECV);
	job->names[rank] = name_of(node);
	pthread_barrier_wait(&job->everyone);
	for (int other = 0; other < RANKS; other++)
		CHECK_EQ(insert_name(node, job->names[other]), other);
	/* While all have dialled and none answers, the most descriptors are in flight. */
	exchange(node, rank, 8, 0.5);
	exchange(node, rank, 30000, 0);
	barrier(parent);
}

TEST(sixty_four_ranks_send_to_each_other, .seconds = 90, ONLY_ON("hybrid tcp shm", "a guest is too small for it"))
{
	struct peer ranks[RANKS];
	pthread_barrierattr_t shared;
	job = mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(job != MAP_FAILED);
	OK(pthread_barrierattr_init(&shared));
	OK(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
	OK(pthread_barrier_init(&job->everyone, &shared, RANKS));
	for (uintptr_t rank = 0; rank < RANKS; rank++)
		ranks[rank] = start_peer(be_rank, (void *)rank);
	for (int rank = 0; rank < RANKS; rank++)
		hear(ranks[rank], &(char){0}, 1);
	for (int rank = 0; rank < RANKS; rank++)
		tell(ranks[rank], "", 1);
	for (int rank = 0; rank < RANKS; rank++)
		join_peer(ranks[rank]);
}
