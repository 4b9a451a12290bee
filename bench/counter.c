/* Preloaded in scripts/rdma-guest, this counts what any library asks of Soft-RoCE and of the kernel. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "common.h"
#include "counts.h"

static _Atomic long counts[COUNTS];
static struct ibv_context_ops real;
static int all_calls, waiting_calls;

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *request = first; request; request = request->next)
		counts[SEND_REQUESTS]++;
	return real.post_send(pair, first, bad);
}

static struct ibv_recv_wr *count_receives(struct ibv_recv_wr *first)
{
	for (struct ibv_recv_wr *request = first; request; request = request->next)
		counts[RECEIVE_REQUESTS]++;
	return first;
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	return real.post_recv(pair, count_receives(first), bad);
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	return real.post_srq_recv(queue, count_receives(first), bad);
}

/* The driver calls this for each registration, however the library found rdma-core. It is private to
 * rdma-core, so its arguments are passed on unread, and a few more than it has. */
int ibv_cmd_reg_mr(struct ibv_pd *domain, long a, long b, long c, long d, long e, long f, long g, long h, long i,
		   long j, long k)
{
	struct ibv_context_ops *driver = &domain->context->ops;
	if (driver->post_send != post_send) {
		real = *driver;
		driver->post_send = post_send;
		driver->post_recv = post_recv;
		driver->post_srq_recv = post_srq_recv;
	}
	counts[REGISTRATIONS]++;
	static typeof(ibv_cmd_reg_mr) *next;
	if (!next)
		next = dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), "ibv_cmd_reg_mr");
	return next(domain, a, b, c, d, e, f, g, h, i, j, k);
}

static struct timespec stopped_at[CLOCK_MONOTONIC_COARSE + 1];
static _Atomic bool is_stopped;
/* Other threads work out from the precise clock when to wake. */
static _Thread_local bool has_stopped_them;

int clock_gettime(clockid_t clock, struct timespec *time)
{
	static typeof(clock_gettime) *next;
	if (is_stopped && (clock == CLOCK_MONOTONIC ? has_stopped_them : clock == CLOCK_MONOTONIC_COARSE))
		return *time = stopped_at[clock], 0;
	if (!next)
		next = dlsym(RTLD_NEXT, "clock_gettime");
	return next(clock, time);
}

void stop_clocks(bool stops)
{
	clock_gettime(CLOCK_MONOTONIC, &stopped_at[CLOCK_MONOTONIC]);
	clock_gettime(CLOCK_MONOTONIC_COARSE, &stopped_at[CLOCK_MONOTONIC_COARSE]);
	is_stopped = has_stopped_them = stops;
}

static int count_system_calls(const char *filter)
{
	struct perf_event_attr event = {.type = PERF_TYPE_TRACEPOINT, .size = sizeof event};
	FILE *id = fopen("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id", "r");
	if (!id || fscanf(id, "%llu", &event.config) != 1)
		DIE("needs tracefs");
	fclose(id);
	int fd = syscall(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
	if (fd < 0 || (filter && ioctl(fd, PERF_EVENT_IOC_SET_FILTER, filter)))
		DIE("cannot count system calls");
	return fd;
}

void start_counting(void)
{
	static const int WAITS[] = {
#ifdef SYS_poll
		SYS_poll, SYS_epoll_wait,
#endif
		SYS_ppoll, SYS_epoll_pwait, SYS_sched_yield,
	};
	char filter[PAGE], *end = filter;
	for (size_t i = 0; i < sizeof WAITS / sizeof *WAITS; i++)
		end += sprintf(end, "%sid == %d", i ? " || " : "", WAITS[i]);
	all_calls = count_system_calls(NULL);
	waiting_calls = count_system_calls(filter);
}

static long value_of(int fd)
{
	long value;
	if (read(fd, &value, sizeof value) != sizeof value)
		DIE("cannot read a count");
	return value;
}

void read_counts(long into[COUNTS])
{
	static long own_calls;
	counts[WAITING_CALLS] = value_of(waiting_calls);
	counts[SYSTEM_CALLS] = value_of(all_calls) - counts[WAITING_CALLS] - (own_calls += 2);
	for (int i = 0; i < COUNTS; i++)
		into[i] = counts[i];
}
