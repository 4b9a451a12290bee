/* Prints the real path of the libfabric that it has loaded. With WITH_MPI, it is an MPI job that
 * gets the library through the MPI, and first checks a sum over all ranks. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef WITH_MPI
#include <mpi.h>

static int works(void)
{
    int one = 1, sum = 0, ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
    return ranks > 1 && sum == ranks;
}
#else
#include <rdma/fabric.h>

static int works(void)
{
    return fi_version() == FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
}
#endif

int main(void)
{
    Dl_info library;
    char path[4096];
    if (!works() || !dladdr(dlsym(RTLD_DEFAULT, "fi_getinfo"), &library) ||
        !realpath(library.dli_fname, path))
        return EXIT_FAILURE;
    /* One write, so that the lines of two ranks cannot mix. */
    dprintf(STDOUT_FILENO, "%s\n", path);
    return EXIT_SUCCESS;
}
