/* Preloaded into an MPI program from a package, it has each rank prove its library and say so. */
#include <dlfcn.h>

#include "common.h"

int MPI_Init(int *argc, char ***argv)
{
	int (*next)(int *, char ***) = dlsym(RTLD_NEXT, "MPI_Init");
	int status = next(argc, argv);
	prove_library();
	dprintf(STDOUT_FILENO, "rank %s proved its library\n", getenv("OMPI_COMM_WORLD_RANK"));
	return status;
}
