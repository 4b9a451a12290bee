#include "checks.h"

static void broadcast(int count)
{
	int root = count % ranks, *values = numbers(count, rank);
	MPI_Bcast(values, count, MPI_INT, root, WORLD);
	CHECK(holds(values, count, root));
	free(values);
}

static void reduce(int count)
{
	int *mine = numbers(count, rank), *result = numbers(count, -1);
	MPI_Request request;
	MPI_Allreduce(mine, result, count, MPI_INT, MPI_MAX, WORLD);
	CHECK(holds(result, count, ranks - 1));
	MPI_Iallreduce(mine, result, count, MPI_INT, MPI_MIN, WORLD, &request);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	CHECK(holds(result, count, 0));
	MPI_Scan(mine, result, count, MPI_INT, MPI_MAX, WORLD);
	CHECK(holds(result, count, rank));
	free(mine);
	free(result);
}

static void gather_and_transpose(int count)
{
	int *mine = numbers(count, rank), *all = numbers(count * ranks, -1);
	int *transposed = numbers(count * ranks, -1);
	MPI_Allgather(mine, count, MPI_INT, all, count, MPI_INT, WORLD);
	for (int i = 0; i < ranks; i++)
		CHECK(holds(all + i * count, count, i));
	MPI_Alltoall(all, count, MPI_INT, transposed, count, MPI_INT, WORLD);
	for (int i = 0; i < ranks; i++)
		CHECK(holds(transposed + i * count, count, rank));
	free(mine);
	free(all);
	free(transposed);
}

static void split(void)
{
	MPI_Comm half;
	int sum, expected = 0;
	MPI_Comm_split(WORLD, rank % 2, rank, &half);
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, half);
	for (int i = rank % 2; i < ranks; i += 2)
		expected += i;
	CHECK(sum == expected);
	MPI_Comm_free(&half);
}

void collectives(void)
{
	FOR_EACH_COUNT(count) {
		broadcast(count);
		reduce(count);
		gather_and_transpose(count);
	}
	split();
}
