/* Linked into every program that runs under LeakSanitizer. */
#include <pthread.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <unistd.h>

static bool has_threads, lost_threads;

static void count_threads(void)
{
	struct stat tasks;
	has_threads = !stat("/proc/self/task", &tasks) && tasks.st_nlink > 3;
}

static void enter_child(void)
{
	lost_threads |= has_threads;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(count_threads, NULL, enter_child);
}

static bool is_at_the_edge_of_a_pid_namespace(void)
{
	struct stat own, childrens;
	return getpid() == 1 || stat("/proc/self/ns/pid", &own) ||
	       stat("/proc/self/ns/pid_for_children", &childrens) || own.st_ino != childrens.st_ino;
}

/* What its parent's other threads owned is lost to a forked child, whatever the library does. And
 * the search needs a helper process that sees the same pids as /proc. */
int __lsan_is_turned_off(void)
{
	return lost_threads || is_at_the_edge_of_a_pid_namespace();
}
