/* The time of a cache line from core to core, which shows whether two cores share a cache. */
#pragma once

#include <stdatomic.h>

#include "common.h"

/* One for each of two ranks, in memory that they share. */
static struct line { _Alignas(256) _Atomic long turn; } *lines;
static int rank;

static double pass_line(long count)
{
	static long turns_taken;
	struct line *mine = &lines[rank], *theirs = &lines[!rank];
	double start = now();
	for (long turn = turns_taken + 1, last = turns_taken + count; turn <= last; turn++) {
		if (!rank)
			atomic_store_explicit(&mine->turn, turn, memory_order_release);
		while (atomic_load_explicit(&theirs->turn, memory_order_acquire) != turn)
			;
		if (rank)
			atomic_store_explicit(&mine->turn, turn, memory_order_release);
	}
	turns_taken += count;
	return (now() - start) / count / 2;
}
