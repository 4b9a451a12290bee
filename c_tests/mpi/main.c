/* checks LIBRARY GROUP...: runs the groups, and fails unless LIBRARY is the only libfabric loaded. */
#include "checks.h"

int rank, ranks, next, previous;

static const struct group {
	const char *name;
	void (*run)(void);
	int thread_level;
} groups[] = {
	{"point-to-point", point_to_point, MPI_THREAD_SINGLE},
	{"matched-probes", matched_probes, MPI_THREAD_SINGLE},
	{"collectives", collectives, MPI_THREAD_SINGLE},
	{"one-sided", one_sided, MPI_THREAD_SINGLE},
	{"all-to-all", all_to_all, MPI_THREAD_SINGLE},
	{"computing-receiver", computing_receiver, MPI_THREAD_SINGLE},
	{"early-sends", early_sends, MPI_THREAD_SINGLE},
	{"graphs", graphs, MPI_THREAD_SINGLE},
	{"wrong-tag", wrong_tag, MPI_THREAD_SINGLE},
	{"threads", threads, MPI_THREAD_MULTIPLE},
	{"openmp", openmp, MPI_THREAD_MULTIPLE},
	{0},
};

void fail(const char *file, int line, const char *condition)
{
	fprintf(stderr, "rank %d: %s:%d: %s is false\n", rank, file, line, condition);
	exit(EXIT_FAILURE);
}

static int number(int index, int seed)
{
	return index * 7 + seed * 1009 + 1;
}

int *numbers(int count, int seed)
{
	int *values = malloc((count + 1) * sizeof *values);
	CHECK(values);
	for (int i = 0; i < count; i++)
		values[i] = number(i, seed);
	return values;
}

bool holds(const int *values, int count, int seed)
{
	for (int i = 0; i < count; i++)
		if (values[i] != number(i, seed))
			return false;
	return true;
}

static const struct group *group_called(const char *name)
{
	const struct group *group = groups;
	while (group->name && strcmp(group->name, name))
		group++;
	CHECK(group->name);
	return group;
}

/* The packaged MPIs have a run path to a libfabric of their own. It may be loaded only as the back
 * end, by a case that says so in CHECKS_BACK_END. */
static void check_library(const char *path)
{
	char line[4096], *expected = realpath(path, NULL);
	const char *back_end = getenv("CHECKS_BACK_END");
	FILE *maps = fopen("/proc/self/maps", "r");
	bool found = false;
	CHECK(expected && maps);
	while (fgets(line, sizeof line, maps))
		if (strstr(line, "/libfabric.so") && !(back_end && strstr(line, back_end))) {
			CHECK(strstr(line, expected));
			found = true;
		}
	CHECK(found);
	fclose(maps);
	free(expected);
}

int main(int argc, char **argv)
{
	int wanted = MPI_THREAD_SINGLE, provided;
	CHECK(argc > 2);
	for (int i = 2; i < argc; i++)
		if (group_called(argv[i])->thread_level > wanted)
			wanted = group_called(argv[i])->thread_level;
	MPI_Init_thread(NULL, NULL, wanted, &provided);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &ranks);
	CHECK(provided >= wanted && ranks >= 2);
	next = (rank + 1) % ranks;
	previous = (rank + ranks - 1) % ranks;
	check_library(argv[1]);
	for (int i = 2; i < argc; i++) {
		group_called(argv[i])->run();
		MPI_Barrier(WORLD);
	}
	MPI_Finalize();
	return EXIT_SUCCESS;
}
