#include "checks.h"

#include <unistd.h>

/* Each rank sends one tag and waits for another, until it is killed. */
void wrong_tag(void)
{
	int sent = 0, received;
	MPI_Send(&sent, 1, MPI_INT, next, 0x111, WORLD);
	printf("waiting %d %d\n", rank, getpid());
	fflush(stdout);
	MPI_Recv(&received, 1, MPI_INT, previous, 0x222, WORLD, MPI_STATUS_IGNORE);
}
