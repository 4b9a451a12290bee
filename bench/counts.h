/* What counter.c counts. The functions are there only if it has been preloaded. */
#pragma once

#include <stdbool.h>

enum { REGISTRATIONS, SEND_REQUESTS, RECEIVE_REQUESTS, SYSTEM_CALLS, WAITING_CALLS, COUNTS };

/* System calls are counted for this thread alone. */
__attribute__((weak)) void start_counting(void);
/* Emulation is so slow that what a library does every few milliseconds would fall on each message. */
__attribute__((weak)) void stop_clocks(bool stops);
__attribute__((weak)) void read_counts(long into[COUNTS]);
