/* Preloaded under valgrind. A forked child abandons its parent's state and threads on purpose, so
 * it is checked for invalid accesses but not for leaks. */
#include <pthread.h>
#include <valgrind/valgrind.h>

static void stop_checking_leaks(void)
{
	VALGRIND_CLO_CHANGE("--leak-check=no");
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, stop_checking_leaks);
}
