/* pthread_cancel unwinds the thread's stack, which must then hold no Rust frame. So a blocking call
 * returns to this file for each sleep, and every other cancellation point is made no such point. */

#define _GNU_SOURCE
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/uio.h>
#include <time.h>

/* build.rs has the linker send the library's calls of each `name` below to its wrapper. */
#define SHIELDED(type, name, parameters, ...) \
    type __real_##name parameters; \
    type __wrap_##name parameters \
    { \
        int before; \
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before); \
        type result = __real_##name(__VA_ARGS__); \
        pthread_setcancelstate(before, &before); \
        return result; \
    }

struct ifaddrs;
typedef const struct timespec *timeout;

SHIELDED(int, accept4, (int fd, void *name, socklen_t *len, int flags), fd, name, len, flags)
SHIELDED(int, clock_nanosleep, (clockid_t clock, int flags, timeout time, struct timespec *left),
         clock, flags, time, left)
SHIELDED(int, close, (int fd), fd)
SHIELDED(int, connect, (int fd, const void *name, socklen_t len), fd, name, len)
SHIELDED(int, epoll_wait, (int fd, struct epoll_event *events, int count, int milliseconds),
         fd, events, count, milliseconds)
SHIELDED(int, getaddrinfo,
         (const char *node, const char *service, const struct addrinfo *hints,
          struct addrinfo **found),
         node, service, hints, found)
SHIELDED(int, getifaddrs, (struct ifaddrs **found), found)
SHIELDED(ssize_t, getrandom, (void *bytes, size_t len, unsigned flags), bytes, len, flags)
SHIELDED(int, nanosleep, (timeout time, struct timespec *left), time, left)
SHIELDED(int, open, (const char *path, int flags, mode_t mode), path, flags, mode)
SHIELDED(int, open64, (const char *path, int flags, mode_t mode), path, flags, mode)
SHIELDED(int, poll, (struct pollfd *fds, nfds_t count, int milliseconds), fds, count, milliseconds)
SHIELDED(int, ppoll, (struct pollfd *fds, nfds_t count, timeout time, const sigset_t *mask),
         fds, count, time, mask)
SHIELDED(int, pthread_join, (pthread_t thread, void **value), thread, value)
SHIELDED(ssize_t, read, (int fd, void *bytes, size_t len), fd, bytes, len)
SHIELDED(ssize_t, readv, (int fd, const struct iovec *parts, int count), fd, parts, count)
SHIELDED(ssize_t, recv, (int fd, void *bytes, size_t len, int flags), fd, bytes, len, flags)
SHIELDED(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags), fd, message, flags)
SHIELDED(ssize_t, send, (int fd, const void *bytes, size_t len, int flags), fd, bytes, len, flags)
SHIELDED(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags), fd, message, flags)
SHIELDED(int, sigtimedwait, (const sigset_t *set, siginfo_t *info, timeout time), set, info, time)
SHIELDED(ssize_t, splice,
         (int from, loff_t *from_at, int to, loff_t *to_at, size_t len, unsigned flags),
         from, from_at, to, to_at, len, flags)
SHIELDED(ssize_t, vmsplice, (int fd, const struct iovec *parts, size_t count, unsigned flags),
         fd, parts, count, flags)
SHIELDED(ssize_t, write, (int fd, const void *bytes, size_t len), fd, bytes, len)
SHIELDED(ssize_t, writev, (int fd, const struct iovec *parts, int count), fd, parts, count)

/* `Pause` in blocking.rs. */
struct pause {
    void *waiting;
    struct pollfd *fds;
    nfds_t count;
    struct timespec time;
    int error;
};

void weft_abandon_wait(void *waiting);

/* Not inlined: the cleanup macros call setjmp, which a call that never sleeps need not pay for. */
__attribute__((noinline)) static void sleep_cancellably(struct pause *pause)
{
    pthread_cleanup_push(weft_abandon_wait, pause->waiting);
    timeout time = pause->time.tv_sec < 0 ? NULL : &pause->time;
    pause->error = __real_ppoll(pause->fds, pause->count, time, NULL) < 0 ? errno : 0;
    pthread_cleanup_pop(0);
}

#define WITH_PAUSE(...) (struct pause *, __VA_ARGS__)

/* Defines the entry point `name`, which calls `name_step` for as long as that asks to sleep. */
#define BLOCKING(type, name, parameters, ...) \
    type name##_step WITH_PAUSE parameters; \
    type name parameters \
    { \
        for (struct pause pause = {0};; sleep_cancellably(&pause)) { \
            type result = name##_step(&pause, __VA_ARGS__); \
            if (!pause.waiting) \
                return result; \
        } \
    }

BLOCKING(ssize_t, weft_cq_sreadfrom,
         (void *queue, void *entries, size_t count, void *sources, const void *threshold,
          int milliseconds),
         queue, entries, count, sources, threshold, milliseconds)
BLOCKING(ssize_t, weft_eq_sread,
         (void *queue, uint32_t *kind, void *buffer, size_t len, int milliseconds, uint64_t flags),
         queue, kind, buffer, len, milliseconds, flags)
BLOCKING(int, weft_cntr_wait, (void *counter, uint64_t threshold, int milliseconds),
         counter, threshold, milliseconds)
BLOCKING(int, weft_wait, (void *set, int milliseconds), set, milliseconds)

ssize_t weft_cq_sread(void *queue, void *entries, size_t count, const void *threshold,
                      int milliseconds)
{
    return weft_cq_sreadfrom(queue, entries, count, NULL, threshold, milliseconds);
}
