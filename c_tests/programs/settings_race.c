/* Threads change settings while others read them, call getenv and call fi_getinfo.
 * scripts/suites/settings runs it under a race detector. */

#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_ext.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 15, THREADS = 8 };

static bool set(int round)
{
	return !fi_param_set_int(NULL, "linger", round) &&
	       !fi_param_set(NULL, "tcp_iface", round % 2 ? "lo" : NULL) &&
	       !fi_param_set(NULL, "log_level", round % 2 ? "warn" : NULL) &&
	       !fi_param_set_bool(NULL, "hmem_cuda_sync_memops", round % 2);
}

static bool get(int round)
{
	(void)round;
	char *name = "lo";
	fi_param_get_str(NULL, "tcp_iface", &name);
	return !strcmp(name, "lo");
}

static bool read_environment(int round)
{
	(void)round;
	return !getenv("FI_LINGER");
}

static bool discover(int round)
{
	(void)round;
	struct fi_info *list;
	int status = fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, NULL, &list);
	fi_freeinfo(list);
	return !status;
}

static bool (*jobs[])(int) = {set, get, read_environment, discover};

static void *repeat(void *job)
{
	for (int round = 0; round < ROUNDS; round++) {
		if (!(*(bool (**)(int))job)(round)) {
			fprintf(stderr, "job %td failed\n", (bool (**)(int))job - jobs);
			exit(EXIT_FAILURE);
		}
		sched_yield();
	}
	return NULL;
}

int main(void)
{
	pthread_t threads[THREADS];
	for (size_t i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i], NULL, repeat, &jobs[i % (sizeof jobs / sizeof *jobs)]))
			return EXIT_FAILURE;
	for (size_t i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	return EXIT_SUCCESS;
}
