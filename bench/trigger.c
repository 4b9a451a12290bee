/* trigger [PROVIDER]...: the time from a flag's write to the arrival of an 8-byte message, when
 * the flag is an XPU trigger, and when a host thread notices it and calls fi_send.
 *
 * The main thread is both the device and the receiver, so that one clock times both ends and
 * two cores are enough. */

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_trigger.h>

/* The two ways take turns, because a machine's speed drifts. */
enum { TURNS = 10, ROUNDS = 2000, WARM_UP = 200, SETTLE_NS = 20000, WATCHER_EXIT_NS = 50000000 };

#define REQUIRE(call) \
    do { \
        ssize_t code = (call); \
        if (code < 0) { \
            fprintf(stderr, "trigger: %s: %s\n", #call, fi_strerror((int)-code)); \
            exit(EXIT_FAILURE); \
        } \
    } while (0)

struct end {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    _Alignas(64) uint64_t word;
};

static struct end receiver, host_sender, xpu_sender;
static _Alignas(64) _Atomic uint64_t flag;

/* A sender has the receiver as its address 0. */
static void open_end(struct end *end, const char *provider, uint64_t caps)
{
    struct fi_info *info, *hints = fi_allocinfo();
    char name[FI_NAME_MAX];
    bool is_shm = strcmp(provider, "shm") == 0;
    hints->fabric_attr->prov_name = strdup(provider);
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->caps = FI_MSG | caps;
    hints->ep_attr->type = FI_EP_RDM;
    REQUIRE(fi_getinfo(FI_VERSION(2, 6), is_shm ? NULL : "127.0.0.1", NULL,
                       is_shm ? 0 : FI_SOURCE, hints, &info));
    REQUIRE(fi_fabric(info->fabric_attr, &end->fabric, NULL));
    REQUIRE(fi_domain(end->fabric, info, &end->domain, NULL));
    REQUIRE(fi_endpoint(end->domain, info, &end->ep, NULL));
    REQUIRE(fi_av_open(end->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &end->av, NULL));
    REQUIRE(fi_ep_bind(end->ep, &end->av->fid, 0));
    REQUIRE(fi_cq_open(end->domain, &(struct fi_cq_attr){0}, &end->cq, NULL));
    REQUIRE(fi_ep_bind(end->ep, &end->cq->fid, FI_TRANSMIT | FI_RECV));
    REQUIRE(fi_enable(end->ep));
    REQUIRE(fi_getname(&receiver.ep->fid, name, &(size_t){sizeof(name)}));
    REQUIRE(fi_av_insert(end->av, name, 1, NULL, 0, NULL));
    fi_freeinfo(hints);
    fi_freeinfo(info);
}

static void close_end(struct end *end)
{
    struct fid *fids[] = {&end->ep->fid, &end->cq->fid, &end->av->fid, &end->domain->fid,
                          &end->fabric->fid, NULL};
    for (struct fid **fid = fids; *fid; fid++)
        REQUIRE(fi_close(*fid));
}

static void complete_one(struct end *end)
{
    struct fi_cq_entry entry;
    ssize_t result;
    while ((result = fi_cq_read(end->cq, &entry, 1)) == -FI_EAGAIN)
        ;
    REQUIRE(result);
}

static long nanoseconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static long time_to_arrival(_Atomic uint64_t *variable, uint64_t value, struct end *sender)
{
    REQUIRE(fi_recv(receiver.ep, &receiver.word, 8, NULL, FI_ADDR_UNSPEC, NULL));
    for (long until = nanoseconds() + SETTLE_NS; nanoseconds() < until;)
        ;
    sender->word = value;
    long start = nanoseconds();
    atomic_store_explicit(variable, value, memory_order_release);
    complete_one(&receiver);
    long elapsed = nanoseconds() - start;
    REQUIRE(receiver.word == value ? 0 : -FI_ECRC);
    return elapsed;
}

static long by_trigger(void)
{
    struct fi_trigger_var var;
    struct fi_triggered_context context = {FI_TRIGGER_XPU, {.xpu = {.count = 1, .var = &var}}};
    struct fi_msg msg = {&(struct iovec){&xpu_sender.word, 8}, NULL, 1, 0, &context, 0};
    REQUIRE(fi_sendmsg(xpu_sender.ep, &msg, FI_TRIGGER | FI_COMPLETION));
    long elapsed = time_to_arrival(var.addr, var.value.val64, &xpu_sender);
    complete_one(&xpu_sender);
    return elapsed;
}

static long by_host(void)
{
    return time_to_arrival(&flag, flag + 1, &host_sender);
}

static void *notice_and_post(void *unused)
{
    for (uint64_t round = 1; round <= WARM_UP + ROUNDS; round++) {
        while (atomic_load_explicit(&flag, memory_order_acquire) != round)
            ;
        REQUIRE(fi_send(host_sender.ep, &host_sender.word, 8, NULL, 0, NULL));
        complete_one(&host_sender);
    }
    return unused;
}

static void take_turn(long (*round)(void), long *times)
{
    for (int i = -WARM_UP; i < ROUNDS; i++)
        times[i < 0 ? 0 : i] = round();
}

static int ascending(const void *a, const void *b)
{
    return (*(const long *)a > *(const long *)b) - (*(const long *)a < *(const long *)b);
}

static void report(const char *provider, const char *way, long *times)
{
    int count = TURNS * ROUNDS;
    qsort(times, count, sizeof(*times), ascending);
    printf("%-10s %-14s %10.2f %10.2f\n", provider, way, times[count / 2] / 1e3,
           times[count * 99 / 100] / 1e3);
}

/* Connects a sender, which needs both ends to make progress. */
static void greet(struct end *sender)
{
    struct fi_cq_entry entry;
    REQUIRE(fi_recv(receiver.ep, &receiver.word, 8, NULL, FI_ADDR_UNSPEC, NULL));
    REQUIRE(fi_inject(sender->ep, &sender->word, 8, 0));
    while (fi_cq_read(receiver.cq, &entry, 1) == -FI_EAGAIN)
        fi_cq_read(sender->cq, NULL, 0);
}

static void compare(const char *provider)
{
    static long host_times[TURNS * ROUNDS], xpu_times[TURNS * ROUNDS];
    open_end(&receiver, provider, 0);
    open_end(&host_sender, provider, 0);
    open_end(&xpu_sender, provider, FI_TRIGGER | FI_XPU_TRIGGER);
    greet(&host_sender);
    greet(&xpu_sender);
    for (int turn = 0; turn < TURNS; turn++) {
        pthread_t host;
        flag = 0;
        REQUIRE(-pthread_create(&host, NULL, notice_and_post, NULL));
        take_turn(by_host, host_times + turn * ROUNDS);
        REQUIRE(-pthread_join(host, NULL));
        take_turn(by_trigger, xpu_times + turn * ROUNDS);
        nanosleep(&(struct timespec){0, WATCHER_EXIT_NS}, NULL);
    }
    report(provider, "XPU trigger", xpu_times);
    report(provider, "host posts", host_times);
    close_end(&xpu_sender);
    close_end(&host_sender);
    close_end(&receiver);
}

int main(int argc, char **argv)
{
    char *defaults[] = {"shm", "tcp", NULL};
    printf("%-10s %-14s %10s %10s\n", "provider", "started by", "median us", "99% us");
    for (char **provider = argc > 1 ? argv + 1 : defaults; *provider; provider++)
        compare(*provider);
    return EXIT_SUCCESS;
}
