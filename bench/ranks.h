/* The processes of an MPI job. */
#pragma once

#include <mpi.h>

#include "common.h"

static int rank, ranks;

static inline void join_job(void)
{
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	prove_library();
}

static inline bool agree(bool verdict)
{
	MPI_Bcast(&verdict, 1, MPI_C_BOOL, 0, MPI_COMM_WORLD);
	return verdict;
}
