/* Every rank sends to every other at once, so that all the connections of a job start together. */
#include "checks.h"

static void exchange(int count)
{
	int *sent[ranks], *received[ranks];
	MPI_Request requests[2 * ranks];
	MPI_Status statuses[2 * ranks];
	for (int other = 0; other < ranks; other++) {
		sent[other] = numbers(count, rank * ranks + other);
		received[other] = numbers(count, -1);
		MPI_Isend(sent[other], count, MPI_INT, other, 0, WORLD, &requests[other]);
	}
	for (int other = 0; other < ranks; other++)
		MPI_Irecv(received[other], count, MPI_INT, other, 0, WORLD, &requests[ranks + other]);
	MPI_Waitall(2 * ranks, requests, statuses);
	for (int other = 0; other < ranks; other++) {
		CHECK(holds(received[other], count, other * ranks + rank));
		free(sent[other]);
		free(received[other]);
	}
}

void all_to_all(void)
{
	exchange(2);
	exchange(3000);
	exchange(20000);
}
