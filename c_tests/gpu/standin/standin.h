/* What the stand-in driver offers to tests. The symbols are weak: on a real driver they are NULL.
 *
 * STANDIN_DEVICES sets the number of devices (2). STANDIN_NO_GDRCOPY makes gdr_open fail, as it
 * does without its kernel module. Misuse by the library prints its cause and aborts. */
#pragma once

#include "../cuda_driver.h"

#include <stdbool.h>

#ifndef STANDIN_EXPORT
#define STANDIN_EXPORT __attribute__((weak))
#endif

/* The record holds the calls that libfabric.so made, not the test's own. An HSA call also counts
 * as the CUDA call that does the same to the device. */
STANDIN_EXPORT long standin_calls(const char *function);
/* All of them, each counted once. */
STANDIN_EXPORT long standin_all_calls(void);
/* How many of them a ban forbids: copies, synchronisation, allocation, streams, pointer queries. */
STANDIN_EXPORT long standin_forbidden_calls(void);
/* The most copies that have been in flight on one stream. */
STANDIN_EXPORT long standin_deepest_queue(void);

/* While this is set, no asynchronous copy ends. */
STANDIN_EXPORT void standin_stall_copies(bool is_stalled);
/* Ends those that have started, stalled or not. */
STANDIN_EXPORT void standin_end_copies(void);
/* The bytes that GDRCopy has pinned now. Like BAR1, it refuses more than 256 MiB. */
STANDIN_EXPORT long standin_pinned_bytes(void);
/* GDRCopy's writes that ended inside an aligned line of 128 bytes. */
STANDIN_EXPORT long standin_torn_lines(void);

/* A kernel that holds the whole device until a word of device memory has this value. Until then
 * every call of the kinds that a ban forbids blocks. */
STANDIN_EXPORT void standin_hold_device(CUdeviceptr word, uint32_t value);
/* Ends that kernel from outside, as a reset would. */
STANDIN_EXPORT void standin_kill_kernel(void);
/* The threads that it blocks now. */
STANDIN_EXPORT int standin_blocked_calls(void);

/* Makes the library's next call of this function fail. */
STANDIN_EXPORT void standin_fail_next(const char *function, CUresult result);

/* Where a device on the bus finds device memory, or NULL for any other address. */
STANDIN_EXPORT void *standin_bus_address(CUdeviceptr address);

/* Reads device memory as it is now, waiting for nothing. */
STANDIN_EXPORT void standin_peek(void *to, CUdeviceptr from, size_t size);
