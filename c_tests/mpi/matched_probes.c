/* MPI_Mrecv into a type with gaps. Open MPI's ofi MTL leaves the data out, and reports success. */
#include "checks.h"

void matched_probes(void)
{
	FOR_EACH_COUNT(count) {
		int *sent = numbers(count, rank), *spread = numbers(2 * count, -1);
		MPI_Datatype every_other;
		MPI_Request request;
		MPI_Message message;
		MPI_Type_vector(count, 1, 2, MPI_INT, &every_other);
		MPI_Type_commit(&every_other);
		MPI_Isend(sent, count, MPI_INT, next, 0, WORLD, &request);
		MPI_Mprobe(previous, 0, WORLD, &message, MPI_STATUS_IGNORE);
		MPI_Mrecv(spread, 1, every_other, &message, MPI_STATUS_IGNORE);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
		for (int i = 0; i < count; i++)
			spread[i] = spread[2 * i];
		CHECK(holds(spread, count, previous));
		MPI_Type_free(&every_other);
		free(spread);
		free(sent);
	}
}
