/* Queues a send on the host and starts it from a "kernel", which here is a thread.
 *
 *     cc examples/xpu_trigger.c $(pkg-config --cflags --libs libfabric) -pthread && ./a.out
 *
 * docs/triggers.md shows what changes for a CUDA kernel. */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_trigger.h>

static void expect(ssize_t result, const char *call)
{
    if (result >= 0)
        return;
    fprintf(stderr, "xpu_trigger: %s: %s\n", call, fi_strerror((int)-result));
    exit(EXIT_FAILURE);
}
#define CALL(call) expect(call, #call)

static int outgoing, incoming;

/* Device code never calls the library: it fills the buffer, then writes the variable. */
static void *kernel(void *argument)
{
    const struct fi_trigger_var *var = argument;
    outgoing = 42;
    __atomic_store_n((uint64_t *)var->addr, var->value.val64, __ATOMIC_RELEASE);
    return NULL;
}

static void send_from_kernel(struct fid_ep *ep, struct fid_cq *cq, fi_addr_t peer)
{
    struct fi_trigger_var var;
    struct fi_triggered_context context = {
        .event_type = FI_TRIGGER_XPU,
        .trigger.xpu = {.count = 1, .iface = FI_HMEM_SYSTEM, .var = &var},
    };
    struct iovec data = {&outgoing, sizeof(outgoing)};
    struct fi_msg msg = {.msg_iov = &data, .iov_count = 1, .addr = peer, .context = &context};
    CALL(fi_sendmsg(ep, &msg, FI_TRIGGER | FI_COMPLETION));

    pthread_t thread;
    CALL(-pthread_create(&thread, NULL, kernel, &var));
    struct fi_cq_entry entry;
    for (int completions = 0; completions < 2; completions++)
        CALL(fi_cq_sread(cq, &entry, 1, NULL, 10000));
    CALL(-pthread_join(thread, NULL));
}

int main(void)
{
    struct fi_info *info, *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TRIGGER | FI_XPU_TRIGGER;
    hints->ep_attr->type = FI_EP_RDM;
    CALL(fi_getinfo(FI_VERSION(2, 6), "127.0.0.1", NULL, FI_SOURCE, hints, &info));

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    CALL(fi_fabric(info->fabric_attr, &fabric, NULL));
    CALL(fi_domain(fabric, info, &domain, NULL));
    CALL(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
    CALL(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC}, &cq, NULL));
    CALL(fi_endpoint(domain, info, &ep, NULL));
    CALL(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    CALL(fi_ep_bind(ep, &av->fid, 0));
    CALL(fi_enable(ep));

    /* The endpoint is its own peer. */
    char name[FI_NAME_MAX];
    fi_addr_t self;
    CALL(fi_getname(&ep->fid, name, &(size_t){sizeof(name)}));
    CALL(fi_av_insert(av, name, 1, &self, 0, NULL));
    CALL(fi_recv(ep, &incoming, sizeof(incoming), NULL, FI_ADDR_UNSPEC, NULL));
    send_from_kernel(ep, cq, self);
    printf("The kernel sent %d.\n", incoming);

    struct fid *objects[] = {&ep->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
    for (size_t i = 0; i < sizeof(objects) / sizeof(*objects); i++)
        CALL(fi_close(objects[i]));
    fi_freeinfo(info);
    fi_freeinfo(hints);
    return incoming == 42 ? EXIT_SUCCESS : EXIT_FAILURE;
}
