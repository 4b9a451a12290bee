/* The tests that fibench and ucxbench share, so that only the library's calls differ. */
#pragma once

#include <stdint.h>

#include "counts.h"
#include "pair.h"

enum { PING_TAG = 1, STREAM_TAG, ACK_TAG, FIRST_FREE_TAG };

static char *out, *in;
static size_t size;

/* The program defines these. A send returns the completions that it will produce. */
static long send_tagged(const void *buf, size_t len, uint64_t tag);
static void post_receive(void *buf, size_t len, uint64_t tag);
static void drive(void);
static void complete(long count);

/* Meets the other process while keeping the endpoint progressing. */
static void barrier(void)
{
	char byte = 0;
	ssize_t got;
	if (send(side_channel, &byte, 1, MSG_NOSIGNAL) != 1)
		DIE("the other process is gone");
	while ((got = recv(side_channel, &byte, 1, MSG_DONTWAIT)) < 0)
		for (int i = 0; i < 200; i++)
			drive();
	if (!got)
		DIE("the other process is gone");
}

static double ping_pong(long count)
{
	double start = now();
	for (long i = 0; i < count; i++) {
		stamp(out, size, i);
		post_receive(in, size, PING_TAG);
		if (rank) {
			complete(1);
			complete(send_tagged(out, size, PING_TAG));
		} else {
			complete(1 + send_tagged(out, size, PING_TAG));
		}
		check_stamp(in, size, i);
	}
	return (now() - start) / count / 2;
}

/* Prints what a message of a steady ping-pong costs its two processes together. */
static void count_ping_pong(void)
{
	long rounds = size >= 1 << 20 ? 32 : 256, before[COUNTS], own[COUNTS], theirs[COUNTS];
	if (!start_counting)
		DIE("needs the counter in LD_PRELOAD");
	start_counting();
	ping_pong(rounds / 4);
	stop_clocks(true);
	ping_pong(1);
	read_counts(before);
	ping_pong(rounds);
	read_counts(own);
	stop_clocks(false);
	barrier();
	for (int i = 0; i < COUNTS; i++)
		own[i] -= before[i];
	swap(own, theirs, sizeof own);
	for (int i = 0; !rank && i < COUNTS; i++)
		printf("%.3f %s", (own[i] + theirs[i]) / 2.0 / rounds, i + 1 < COUNTS ? "" : "counts\n");
}

static double stream(long count)
{
	char ack;
	double start = now();
	for (long i = 0; i < count; i++) {
		if (rank) {
			for (int w = 0; w < WINDOW; w++)
				post_receive(in, size, STREAM_TAG);
			complete(WINDOW);
			check_stamp(in, size, i);
			complete(send_tagged(out, 1, ACK_TAG));
		} else {
			long pending = 0;
			stamp(out, size, i);
			post_receive(&ack, 1, ACK_TAG);
			for (int w = 0; w < WINDOW; w++)
				pending += send_tagged(out, size, STREAM_TAG);
			complete(pending + 1);
		}
	}
	return (now() - start) / count / WINDOW;
}
