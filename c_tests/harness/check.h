/* Assertions, time and test data. A failed check ends the process, naming its line. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

#define STRING_OF_(text) #text
#define STRING_OF(text) STRING_OF_(text)
#define HERE __FILE__ ":" STRING_OF(__LINE__)

/* The provider that this run of the case is for. */
extern const char *provider;
bool provider_is(const char *name);

/* The libfabric.so.1 that serves this process. */
const char *library_path(void);
/* The path of a file built from c_tests/programs or c_tests/doubles. */
const char *built_file(const char *name);
/* Whether the case has network and mount namespaces of its own, and is root in them. */
bool is_isolated(void);
/* Skips the case unless it is root in a mount namespace of its own, with an empty /dev/shm. */
void require_own_mounts(void);
/* An address that the provider can listen at. No RDMA device serves loopback, so for verbs it is
 * that of the one in scripts/rdma-guest. */
const char *local_host(void);
/* Root may lock any amount, so this also stops being root. */
void limit_locked_memory(size_t limit);

_Noreturn void fail_at(const char *where, const char *format, ...)
	__attribute__((format(printf, 2, 3)));
/* For what the machine lacks, never for what the library lacks. A skip fails in CI. */
_Noreturn void skip(const char *reason);
/* Text that a failure in this thread will print, such as the size that a loop has reached. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

void check_equal(const char *where, const char *text, long long got, long long expected);
void check_result(const char *where, const char *text, long long got, long long expected);
void check_contains(const char *where, const char *text, const char *part);

#define FAIL(...) fail_at(HERE, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define CHECK_EQ(got, expected) check_equal(HERE, #got, (long long)(got), (long long)(expected))
#define CHECK_CONTAINS(text, part) check_contains(HERE, text, part)
/* RETURNS(fi_close(fid), -FI_EBUSY) */
#define RETURNS(call, expected) check_result(HERE, #call, (call), (expected))
#define OK(call) check_result(HERE, #call, (call), 0)
/* For a system call, which fails with a negative result and errno. */
#define SYSTEM(call) ((call) >= 0 ? (void)0 : FAIL("%s: %s", #call, strerror(errno)))

double now(void);
/* Stretches a time by --time-scale, for slow machines. */
double scaled(double seconds);
void sleep_for(double seconds);

/* Zeroed memory that lasts until the process ends. */
void *buffer_of(size_t len);
/* A buffer_of() holding the pattern for this seed. No two offsets or seeds look alike. */
void *pattern_of(size_t len, uint64_t seed);
void fill_pattern(void *buffer, size_t len, uint64_t seed);
void check_pattern(const char *where, const void *buffer, size_t len, uint64_t seed);
void check_filled(const char *where, const void *buffer, size_t len, unsigned char byte);
#define CHECK_PATTERN(buffer, len, seed) check_pattern(HERE, buffer, len, seed)
#define CHECK_FILLED(buffer, len, byte) check_filled(HERE, buffer, len, byte)

/* A seeded number from 0 up to, but not including, bound. */
uint64_t random_below(uint64_t *state, uint64_t bound);

/* Diverts stderr, where the library logs, until captured_stderr() returns what was written. */
void capture_stderr(void);
const char *captured_stderr(void);
