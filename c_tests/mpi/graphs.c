/* MPICH builds a graph by probing any source and then receiving from any source. It gets a wrong
 * one, with no error, if a probe finds a peer's message before MPICH has taken in its own. */
#include "checks.h"

enum { MOST_PARALLEL = 3 };

/* The messages that describe a rank's loops and its peers' edges differ in length. */
static int edges_between(int from, int to, int round)
{
	return from == to ? 1 : (from + 2 * to + round) % (MOST_PARALLEL + 1);
}

static int weight_of(int from, int to)
{
	return 1 + from + ranks * to;
}

static bool are_neighbours(int count, const int *neighbours, const int *weights, bool inward, int round)
{
	int total = 0;
	for (int other = 0; other < ranks; other++) {
		int from = inward ? other : rank, to = inward ? rank : other, found = 0;
		for (int i = 0; i < count; i++)
			found += neighbours[i] == other && weights[i] == weight_of(from, to);
		if (found != edges_between(from, to, round))
			return false;
		total += found;
	}
	return total == count;
}

static bool makes_right_graph(int round)
{
	int most = MOST_PARALLEL * ranks, out = 0, in, is_weighted;
	int to[most], to_weights[most], from[most], from_weights[most];
	MPI_Comm graph;
	for (int other = 0; other < ranks; other++)
		for (int i = 0; i < edges_between(rank, other, round); i++) {
			to_weights[out] = weight_of(rank, other);
			to[out++] = other;
		}
	MPI_Dist_graph_create(WORLD, 1, &rank, &out, to, to_weights, MPI_INFO_NULL, 0, &graph);
	MPI_Dist_graph_neighbors_count(graph, &in, &out, &is_weighted);
	CHECK(is_weighted && in <= most && out <= most);
	MPI_Dist_graph_neighbors(graph, in, from, from_weights, out, to, to_weights);
	MPI_Comm_free(&graph);
	return are_neighbours(in, from, from_weights, true, round) &&
	       are_neighbours(out, to, to_weights, false, round);
}

/* The race is MPICH's own, and libfabric loses it too, for a few graphs in a thousand. A library
 * that makes progress before a peek loses it for one in three. */
void graphs(void)
{
	enum { GRAPHS = 2000 };
	int wrong = 0;
	for (int round = 0; round < GRAPHS; round++)
		wrong += !makes_right_graph(round);
	printf("rank %d: %d of %d graphs are wrong\n", rank, wrong, GRAPHS);
	CHECK(wrong <= GRAPHS / 50);
}
