/* MPI programs that check their own results. They run on any number of ranks from two. */
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define WORLD MPI_COMM_WORLD
/* Counts of ints: nothing, then one for each protocol of the library and of the MPIs. */
#define FOR_EACH_COUNT(count) for (int count = 0; count <= 1 << 20; count = count * 11 + 1)

extern int rank, ranks, next, previous;

_Noreturn void fail(const char *file, int line, const char *condition);
/* Memory to free(), holding `count` ints that depend on the seed. */
int *numbers(int count, int seed);
bool holds(const int *values, int count, int seed);

void point_to_point(void);
void matched_probes(void);
void collectives(void);
void one_sided(void);
void all_to_all(void);
void computing_receiver(void);
void early_sends(void);
void graphs(void);
void threads(void);
void openmp(void);
void wrong_tag(void);
