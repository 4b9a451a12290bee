#include "checks.h"

#include <omp.h>
#include <pthread.h>

enum { THREADS = 3, ROUNDS = 12 };

static void exchange(MPI_Comm comm, int tag, int round)
{
	int count = 1 << round % 6 * 3;
	int *sent = numbers(count, rank + tag + round), *received = numbers(count, -1);
	MPI_Sendrecv(sent, count, MPI_INT, next, tag, received, count, MPI_INT, previous, tag, comm,
		     MPI_STATUS_IGNORE);
	CHECK(holds(received, count, previous + tag + round));
	free(sent);
	free(received);
}

static MPI_Comm comms[THREADS];

static void *run_thread(void *argument)
{
	int index = (MPI_Comm *)argument - comms, sum;
	for (int round = 0; round < ROUNDS; round++) {
		exchange(WORLD, index, round);
		MPI_Allreduce(&index, &sum, 1, MPI_INT, MPI_SUM, comms[index]);
		CHECK(sum == index * ranks);
	}
	return NULL;
}

void threads(void)
{
	pthread_t running[THREADS];
	for (int i = 0; i < THREADS; i++)
		MPI_Comm_dup(WORLD, &comms[i]);
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&running[i], NULL, run_thread, &comms[i]));
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(running[i], NULL));
	for (int i = 0; i < THREADS; i++)
		MPI_Comm_free(&comms[i]);
}

void openmp(void)
{
	int team = 0;
#pragma omp parallel for num_threads(THREADS) schedule(static, 1) reduction(max : team)
	for (int i = 0; i < THREADS * ROUNDS; i++) {
		exchange(WORLD, i, i / THREADS);
		team = omp_get_num_threads();
	}
	CHECK(team == THREADS);
}
