/* `make demo`: two processes pass checked messages over each provider, and time them.
 * It uses only the libfabric API, and stays on the loopback interface. */

#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <rdma/fi_cm.h>

enum { SMALL = 8, LARGE = 1 << 20, SMALL_BATCH = 200, LARGE_BATCH = 10, CHECKED_ROUNDS = 8 };
enum { POLLS_BEFORE_YIELD = 2000, TIME_LIMIT_SECONDS = 60 };
static const double measuring_seconds = 0.25;

struct side {
    bool leads;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t peer;
};

static unsigned char buffer[LARGE];

#define MUST(call) must(#call, call)
static void must(const char *what, ssize_t result)
{
    if (result < 0) {
        fprintf(stderr, "demo: %s: %s\n", what, fi_strerror((int)-result));
        exit(EXIT_FAILURE);
    }
}

static void open_side(struct side *side, const char *provider)
{
    struct fi_info *info, *hints = fi_allocinfo();
    hints->caps = FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->fabric_attr->prov_name = strdup(provider);
    const char *host = strcmp(provider, "shm") ? "127.0.0.1" : NULL;
    MUST(fi_getinfo(FI_VERSION(2, 6), host, NULL, host ? FI_SOURCE : 0, hints, &info));

    struct fi_av_attr av_attr = {.count = 1};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_CONTEXT};
    MUST(fi_fabric(info->fabric_attr, &side->fabric, NULL));
    MUST(fi_domain(side->fabric, info, &side->domain, NULL));
    MUST(fi_av_open(side->domain, &av_attr, &side->av, NULL));
    MUST(fi_cq_open(side->domain, &cq_attr, &side->cq, NULL));
    MUST(fi_endpoint(side->domain, info, &side->ep, NULL));
    MUST(fi_ep_bind(side->ep, &side->av->fid, 0));
    MUST(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_enable(side->ep));
    fi_freeinfo(info);
    fi_freeinfo(hints);
}

static void close_side(struct side *side)
{
    MUST(fi_close(&side->ep->fid));
    MUST(fi_close(&side->cq->fid));
    MUST(fi_close(&side->av->fid));
    MUST(fi_close(&side->domain->fid));
    MUST(fi_close(&side->fabric->fid));
}

/* Addresses travel outside the fabric: here over a socket, in an MPI through its launcher. */
static void meet(struct side *side, int socket)
{
    char name[FI_NAME_MAX] = {0};
    size_t size = sizeof(name);
    MUST(fi_getname(&side->ep->fid, name, &size));
    bool swapped = write(socket, name, sizeof(name)) == sizeof(name) &&
                   recv(socket, name, sizeof(name), MSG_WAITALL) == sizeof(name);
    must("swapping addresses", swapped ? 0 : -FI_ECONNRESET);
    MUST(fi_av_insert(side->av, name, 1, &side->peer, 0, NULL));
}

static void await_completion(struct side *side)
{
    struct fi_cq_entry entry;
    ssize_t result;
    for (unsigned polls = 0; (result = fi_cq_read(side->cq, &entry, 1)) == -FI_EAGAIN; polls++)
        if (polls > POLLS_BEFORE_YIELD)
            sched_yield();
    struct fi_cq_err_entry error = {0};
    if (result == -FI_EAVAIL && fi_cq_readerr(side->cq, &error, 0) == 1)
        result = -error.err;
    must("a transfer", result);
}

static void send_buffer(struct side *side, size_t size)
{
    ssize_t result;
    while ((result = fi_send(side->ep, buffer, size, NULL, side->peer, NULL)) == -FI_EAGAIN)
        fi_cq_read(side->cq, NULL, 0); /* makes progress */
    must("fi_send", result);
    await_completion(side);
}

static void receive_buffer(struct side *side, size_t size)
{
    MUST(fi_recv(side->ep, buffer, size, NULL, FI_ADDR_UNSPEC, NULL));
    await_completion(side);
}

static unsigned char pattern(unsigned message, size_t offset)
{
    return (unsigned char)(message + offset % 251);
}

/* Passes the buffer to and fro. With `check`, each message has new bytes, and all are compared. */
static void bounce(struct side *side, size_t size, unsigned rounds, bool check)
{
    for (unsigned message = 0; message < 2 * rounds; message++) {
        if ((message % 2 == 0) == side->leads) {
            for (size_t i = 0; check && i < size; i++)
                buffer[i] = pattern(message, i);
            send_buffer(side, size);
        } else {
            receive_buffer(side, size);
            for (size_t i = 0; check && i < size; i++)
                must("checking the data", buffer[i] == pattern(message, i) ? 0 : -FI_ECRC);
        }
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Gives both sides the leader's answer. */
static bool agree(struct side *side, bool answer)
{
    buffer[0] = answer;
    (side->leads ? send_buffer : receive_buffer)(side, 1);
    return buffer[0];
}

/* The mean seconds that a message takes one way. It runs for a set time, even on a busy machine. */
static double measure(struct side *side, size_t size, unsigned batch)
{
    bounce(side, size, CHECKED_ROUNDS, true);
    double seconds = 0, messages = 0;
    while (agree(side, seconds < measuring_seconds)) {
        double start = now();
        bounce(side, size, batch, false);
        seconds += now() - start;
        messages += 2 * batch;
    }
    return seconds / messages;
}

int main(void)
{
    static const char *const providers[] = {"hybrid", "shm", "tcp"};
    int sockets[2];
    must("socketpair", socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) ? -errno : 0);
    pid_t child = fork();
    must("fork", child < 0 ? -errno : 0);
    struct side side = {.leads = child != 0};
    close(sockets[!side.leads]);
    /* A receive from any source would wait for ever if the other process failed. */
    alarm(TIME_LIMIT_SECONDS);

    if (side.leads)
        printf("%-10s %14s %18s\n", "provider", "8 B latency", "1 MiB bandwidth");
    for (size_t i = 0; i < sizeof(providers) / sizeof(*providers); i++) {
        open_side(&side, providers[i]);
        meet(&side, sockets[side.leads]);
        double latency = measure(&side, SMALL, SMALL_BATCH);
        double bandwidth = LARGE / measure(&side, LARGE, LARGE_BATCH);
        if (side.leads)
            printf("%-10s %11.2f us %13.2f GB/s\n", providers[i], latency * 1e6, bandwidth / 1e9);
        close_side(&side);
    }

    if (side.leads) {
        int status;
        if (waitpid(child, &status, 0) != child || status != 0)
            return EXIT_FAILURE;
        puts("The data arrived intact.");
    }
    return EXIT_SUCCESS;
}
