/* matching mpich|openmpi posted|unexpected DEPTH: the time to match an entry, chosen at random, of
 * a queue that is kept at DEPTH, and to replace it. One thread drives both shm endpoints, so that
 * no transfer between cores hides the search. Prints "VALUE UNIT". */
#include "endpoint.h"

/* The protocol bits that each ignores in every receive, and the bits of a communicator. */
static const struct layout {
	uint64_t ignore, communicator;
} MPICH = {7ULL << 48, 4ULL << 31}, OPEN_MPI = {1ULL << 32, 4ULL << 34};

static struct layout layout;
static struct couple couple;
static uint64_t depth, *slots;
static bool receives_first;

static void post_receive(uint64_t tag)
{
	POST(&couple.b, fi_trecv(couple.b.ep, &slots[tag], 8, NULL, couple.to_a,
				 layout.communicator | tag, layout.ignore, NULL));
}

static void deliver(uint64_t tag)
{
	POST(&couple.a, fi_tinject(couple.a.ep, &tag, 8, couple.to_b, layout.communicator | tag));
	progress(&couple.b);
}

static void enqueue(uint64_t tag)
{
	slots[tag] = UINT64_MAX;
	(receives_first ? post_receive : deliver)(tag);
}

static uint64_t random_tag(void)
{
	static uint64_t state = 1;
	state = state * 6364136223846793005ULL + 1442695040888963407ULL;
	return (state >> 32) * depth >> 32;
}

static double match(long count)
{
	double start = now();
	for (long i = 0; i < count; i++) {
		uint64_t tag = random_tag();
		(receives_first ? deliver : post_receive)(tag);
		await(&couple.b, 1);
		if (slots[tag] != tag)
			DIE("wrong match");
		enqueue(tag);
	}
	return (now() - start) / count;
}

int main(int argc, char **argv)
{
	if (argc != 4 || !(is(argv[1], "mpich") || is(argv[1], "openmpi")) ||
	    !(is(argv[2], "posted") || is(argv[2], "unexpected")) ||
	    !(depth = strtoul(argv[3], NULL, 0)))
		DIE("usage: matching mpich|openmpi posted|unexpected DEPTH");
	layout = is(argv[1], "mpich") ? MPICH : OPEN_MPI;
	receives_first = is(argv[2], "posted");
	slots = filled_pages(depth * sizeof *slots, 0);
	take_core(0);
	struct site site = open_site("shm", TAGGED_CAPS, FI_THREAD_DOMAIN);
	prove_library();
	couple = open_couple(&site);
	for (uint64_t tag = 0; tag < depth; tag++)
		enqueue(tag);
	report(measure(match, alone) * 1e9, "ns");
	close_couple(&couple);
	close_site(&site);
	return EXIT_SUCCESS;
}
