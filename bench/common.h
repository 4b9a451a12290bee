/* What every benchmark needs: failure, time, the choice of a core, and proof of the library. */
#pragma once

#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define DIE(format, ...) (fprintf(stderr, format "\n", ##__VA_ARGS__), exit(EXIT_FAILURE))

/* A sample is the median of ROUNDS rounds, each at least ROUND_SECONDS long. */
enum { ROUNDS = 7, WINDOW = 64, PAGE = 4096 };
#ifndef ROUND_SECONDS
#define ROUND_SECONDS 0.008
#endif

static inline bool is(const char *a, const char *b)
{
	return strcmp(a, b) == 0;
}

static inline double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline int ascending(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;
	return (x > y) - (x < y);
}

/* Seconds for one operation. `test` does `count` of them and returns the time for each.
 * `agree` ends a round: it meets any other processes, and returns the first one's argument. */
static inline double measure(double (*test)(long count), bool (*agree)(bool))
{
	double rounds[ROUNDS];
	long count = 1;
	test(count); /* The first use may have to connect. */
	agree(true);
	/* Twice in a row, so that one stall does not leave every round too short. */
	for (int long_enough = 0; long_enough < 2; count *= long_enough ? 1 : 2) {
		double start = now();
		test(count);
		long_enough = agree(now() - start > ROUND_SECONDS) ? long_enough + 1 : 0;
	}
	for (int i = 0; i < ROUNDS; i++) {
		rounds[i] = test(count);
		agree(true);
	}
	qsort(rounds, ROUNDS, sizeof *rounds, ascending);
	return rounds[ROUNDS / 2];
}

static inline bool alone(bool verdict)
{
	return verdict;
}

static inline void *filled_pages(size_t len, int byte)
{
	size_t rounded = (len / PAGE + 1) * PAGE;
	void *pages = aligned_alloc(PAGE, rounded);
	if (!pages)
		DIE("cannot allocate %zu bytes", rounded);
	return memset(pages, byte, rounded);
}

static inline void stamp(char *message, size_t len, long round)
{
	message[0] = message[len - 1] = (char)round;
}

static inline void check_stamp(const char *message, size_t len, long round)
{
	if (message[0] != (char)round || message[len - 1] != (char)round)
		DIE("wrong payload");
}

/* Binds the calling thread to one of the cores that it may use, counted from 0. */
static inline void take_core(int place)
{
	cpu_set_t allowed, one;
	sched_getaffinity(0, sizeof allowed, &allowed);
	CPU_ZERO(&one);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed) && place-- == 0)
			CPU_SET(cpu, &one);
	if (sched_setaffinity(0, sizeof one, &one))
		DIE("needs two cores");
}

static inline pid_t fork_dependant(void)
{
	pid_t child = fork();
	if (child < 0)
		DIE("cannot start another process");
	if (!child)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	return child;
}

static inline void await_dependants(void)
{
	for (int status; wait(&status) > 0;)
		if (status)
			DIE("another process failed");
}

/* A run path can silently win over the library that was meant. So the file in BENCH_LIBRARY, if
 * that is set, must be mapped, and no other file of its name. */
static inline void prove_library(void)
{
	char wanted[PATH_MAX], stem[NAME_MAX], line[PATH_MAX + 128];
	const char *given = getenv("BENCH_LIBRARY");
	bool found = false;
	if (!given)
		return;
	FILE *maps = fopen("/proc/self/maps", "r");
	if (!maps || !realpath(given, wanted))
		DIE("cannot look for %s", given);
	const char *name = strrchr(wanted, '/');
	snprintf(stem, sizeof stem, "%.*s.so", (int)strcspn(name, "."), name);
	while (fgets(line, sizeof line, maps)) {
		if (!strstr(line, stem))
			continue;
		const char *path = strtok(strchr(line, '/'), "\n");
		if (!is(path, wanted))
			DIE("loaded %s, not %s", path, wanted);
		found = true;
	}
	fclose(maps);
	if (!found)
		DIE("did not load %s", wanted);
}

static inline void report(double value, const char *unit)
{
	printf("%.5g %s\n", value, unit);
}

/* Reports a ping-pong ("lat") or a stream ("rate", "bw") that took `each` seconds a message. */
static inline void report_messages(const char *test, size_t size, double each)
{
	if (is(test, "rate"))
		report(1e-6 / each, "Mmsg/s");
	else if (is(test, "bw"))
		report(size * 1e-9 / each, "GB/s");
	else
		report(each * 1e6, "us");
}
