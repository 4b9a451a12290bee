#include "settings.h"
#include "test.h"

#include <dlfcn.h>
#include <libgen.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

const char *provider;
static _Thread_local char current_note[256];
static int real_stderr = -1;

bool provider_is(const char *name)
{
	return !strcmp(provider, name);
}

const char *library_path(void)
{
	Dl_info found;
	CHECK(dladdr(dlsym(RTLD_DEFAULT, "fi_version"), &found));
	return found.dli_fname;
}

const char *built_file(const char *name)
{
	char *path = buffer_of(4096);
	char *self = realpath("/proc/self/exe", NULL);
	CHECK(self);
	snprintf(path, 4096, "%s/%s", dirname(self), name);
	free(self);
	return path;
}

bool is_isolated(void)
{
	return getenv(ISOLATED_VARIABLE);
}

void require_own_mounts(void)
{
	if (!getenv(OWN_MOUNTS_VARIABLE))
		skip("needs a mount namespace: run it as root, or allow user namespaces");
}

const char *local_host(void)
{
	return provider_is("verbs") ? "192.0.2.1" : "127.0.0.1";
}

void limit_locked_memory(size_t limit)
{
	SYSTEM(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}));
	if (!geteuid())
		SYSTEM(setresuid(65534, 65534, 65534));
}

void fail_at(const char *where, const char *format, ...)
{
	va_list arguments;
	struct rlimit limit;
	/* Getting standard error back takes descriptors, which the case may have given up. */
	if (!getrlimit(RLIMIT_NOFILE, &limit))
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
	if (real_stderr >= 0)
		fputs(captured_stderr(), stderr);
	fflush(stdout);
	fprintf(stderr, "%s: ", where);
	va_start(arguments, format);
	vfprintf(stderr, format, arguments);
	va_end(arguments);
	if (*current_note)
		fprintf(stderr, " (%s)", current_note);
	fputc('\n', stderr);
	_exit(EXIT_FAILURE);
}

void skip(const char *reason)
{
	puts(reason);
	fflush(stdout);
	_exit(EXIT_SKIPPED);
}

void note(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(current_note, sizeof current_note, format, arguments);
	va_end(arguments);
}

void check_equal(const char *where, const char *text, long long got, long long expected)
{
	if (got != expected)
		fail_at(where, "%s is %lld (%#llx), not %lld (%#llx)", text, got, got, expected,
			expected);
}

static const char *meaning(long long result)
{
	return result < 0 ? fi_strerror((int)-result) : "success";
}

void check_result(const char *where, const char *text, long long got, long long expected)
{
	if (got != expected)
		fail_at(where, "%s returned %lld (%s), not %lld (%s)", text, got, meaning(got),
			expected, meaning(expected));
}

void check_contains(const char *where, const char *text, const char *part)
{
	if (!text || !strstr(text, part))
		fail_at(where, "\"%s\" is not in \"%s\"", part, text ? text : "(null)");
}

double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

double scaled(double seconds)
{
	const char *scale = getenv(TIME_SCALE_VARIABLE);
	return scale ? seconds * atof(scale) : seconds;
}

void sleep_for(double seconds)
{
	struct timespec left = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
	while (nanosleep(&left, &left) && errno == EINTR)
		;
}

/* Buffers stay on a list, so that a leak checker reports only what the library loses. */
void *buffer_of(size_t len)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static struct kept { void *buffer; struct kept *next; } *volatile all;
	struct kept *kept = malloc(sizeof *kept);
	CHECK(kept && (kept->buffer = calloc(len ? len : 1, 1)));
	pthread_mutex_lock(&lock);
	kept->next = all;
	all = kept;
	pthread_mutex_unlock(&lock);
	return kept->buffer;
}

static uint64_t mix(uint64_t value)
{
	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
	value = (value ^ value >> 27) * 0x94d049bb133111eb;
	return value ^ value >> 31;
}

uint64_t random_below(uint64_t *state, uint64_t bound)
{
	return mix(*state += 0x9e3779b97f4a7c15) % bound;
}

/* No byte is zero, so that even one byte of a pattern differs from a fresh buffer. */
static uint64_t pattern_word(size_t offset, uint64_t seed)
{
	return mix(offset + seed * 0x9e3779b97f4a7c15) | 0x0101010101010101;
}

void fill_pattern(void *buffer, size_t len, uint64_t seed)
{
	for (size_t offset = 0; offset < len; offset += 8) {
		uint64_t word = pattern_word(offset, seed);
		if (len - offset >= 8)
			memcpy((char *)buffer + offset, &word, 8);
		else
			memcpy((char *)buffer + offset, &word, len - offset);
	}
}

void *pattern_of(size_t len, uint64_t seed)
{
	void *buffer = buffer_of(len);
	fill_pattern(buffer, len, seed);
	return buffer;
}

void check_pattern(const char *where, const void *buffer, size_t len, uint64_t seed)
{
	for (size_t offset = 0; offset < len; offset += 8) {
		uint64_t expected = pattern_word(offset, seed), got = expected;
		if (len - offset >= 8)
			memcpy(&got, (const char *)buffer + offset, 8);
		else
			memcpy(&got, (const char *)buffer + offset, len - offset);
		if (got != expected)
			fail_at(where, "the word at byte %zu of %zu is %#lx, not %#lx", offset, len,
				got, expected);
	}
}

void check_filled(const char *where, const void *buffer, size_t len, unsigned char byte)
{
	const unsigned char *bytes = buffer;
	for (size_t i = 0; i < len; i++)
		if (bytes[i] != byte)
			fail_at(where, "byte %zu of %zu is %#x, not %#x", i, len, bytes[i], byte);
}

void capture_stderr(void)
{
	int file = memfd_create("stderr", 0);
	SYSTEM(file);
	SYSTEM(real_stderr = dup(STDERR_FILENO));
	dup2(file, STDERR_FILENO);
	close(file);
}

const char *captured_stderr(void)
{
	int file = dup(STDERR_FILENO);
	dup2(real_stderr, STDERR_FILENO);
	close(real_stderr);
	real_stderr = -1;
	off_t len = lseek(file, 0, SEEK_END);
	char *text = buffer_of(len + 1);
	CHECK_EQ(pread(file, text, len, 0), len);
	close(file);
	return text;
}
