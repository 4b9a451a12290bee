/* threads one|two: two workers on a core each, in that many processes, under FI_THREAD_SAFE. Each
 * streams 8-byte messages between two shm endpoints of its own. As threads, they share the domain
 * and the address vector. Prints the rate of the first as "VALUE UNIT". */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "endpoint.h"

static struct site site;
static _Thread_local struct couple couple;
static enum { STARTING, RUNNING, STOPPING } _Atomic *neighbour;

static double stream(long count)
{
	uint64_t word;
	double start = now();
	for (uint64_t i = 0; i < (uint64_t)count; i++) {
		for (int w = 0; w < WINDOW; w++) {
			POST(&couple.b, fi_trecv(couple.b.ep, &word, 8, NULL, couple.to_a, 1, 0, NULL));
			POST(&couple.b, fi_tinject(couple.a.ep, &i, 8, couple.to_b, 1));
		}
		await(&couple.b, WINDOW);
		progress(&couple.a);
		if (word != i)
			DIE("wrong payload");
	}
	return (now() - start) / count / WINDOW;
}

static void *be_neighbour(void *unused)
{
	take_core(1);
	couple = open_couple(&site);
	*neighbour = RUNNING;
	while (*neighbour == RUNNING)
		stream(64);
	close_couple(&couple);
	return unused;
}

int main(int argc, char **argv)
{
	if (argc != 2 || !(is(argv[1], "one") || is(argv[1], "two")))
		DIE("usage: threads one|two");
	bool threaded = is(argv[1], "one");
	pthread_t thread;
	neighbour = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	bool is_neighbour = !threaded && !fork_dependant();
	site = open_site("shm", TAGGED_CAPS, FI_THREAD_SAFE);
	prove_library();
	if (is_neighbour) {
		be_neighbour(NULL);
	} else {
		if (threaded)
			OK(pthread_create(&thread, NULL, be_neighbour, NULL));
		take_core(0);
		couple = open_couple(&site);
		while (*neighbour == STARTING)
			sched_yield();
		report_messages("rate", 8, measure(stream, alone));
		*neighbour = STOPPING;
		if (threaded)
			OK(pthread_join(thread, NULL));
		close_couple(&couple);
	}
	close_site(&site);
	await_dependants();
	return EXIT_SUCCESS;
}
