/* Moving one message at a time. */

#include <sched.h>
#include <time.h>

#include <rdma/fi_tagged.h>

#include "pingpong.h"

enum { TAG = 1, POLLS_BETWEEN_CHECKS = 4096, DATAGRAM_TIMEOUT_SECONDS = 10 };

struct wait {
    unsigned polls;
    double since;
};

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void read_completion(struct endpoint *endpoint)
{
    struct fi_cq_msg_entry entry;
    ssize_t result = fi_cq_read(endpoint->cq, &entry, 1);
    if (result == -FI_EAGAIN)
        return;
    struct fi_cq_err_entry error = {0};
    if (result == -FI_EAVAIL && fi_cq_readerr(endpoint->cq, &error, 0) > 0)
        fail("a transfer failed: %s (%s)", fi_strerror(error.err),
             fi_cq_strerror(endpoint->cq, error.prov_errno, error.err_data, NULL, 0));
    must("fi_cq_read", result);
    if (entry.op_context == &endpoint->send_context) {
        endpoint->sending = false;
    } else {
        endpoint->received = true;
        endpoint->received_size = entry.len;
    }
}

/* One step of a wait. Now and then it makes sure that the wait can still end. */
static void poll_once(struct endpoint *endpoint, struct wait *wait)
{
    read_completion(endpoint);
    if (++wait->polls % POLLS_BETWEEN_CHECKS)
        return;
    control_is_readable(endpoint->control);
    if (!wait->since)
        wait->since = seconds_now();
    if (endpoint->info->ep_attr->type == FI_EP_DGRAM &&
        seconds_now() - wait->since > DATAGRAM_TIMEOUT_SECONDS)
        fail("a datagram was lost");
    sched_yield();
}

void post_receive(struct endpoint *e)
{
    if (e->options->tagged)
        MUST(fi_trecv(e->ep, e->incoming, e->capacity, e->desc, FI_ADDR_UNSPEC, TAG, 0,
                      &e->receive_context));
    else
        MUST(fi_recv(e->ep, e->incoming, e->capacity, e->desc, FI_ADDR_UNSPEC,
                     &e->receive_context));
}

size_t await_receive(struct endpoint *endpoint)
{
    for (struct wait wait = {0}; !endpoint->received;)
        poll_once(endpoint, &wait);
    endpoint->received = false;
    return endpoint->received_size;
}

static ssize_t post_send(struct endpoint *e, size_t size)
{
    bool tagged = e->options->tagged;
    if (size <= e->info->tx_attr->inject_size)
        return tagged ? fi_tinject(e->ep, e->outgoing, size, e->peer, TAG)
                      : fi_inject(e->ep, e->outgoing, size, e->peer);
    e->sending = true;
    return tagged ? fi_tsend(e->ep, e->outgoing, size, e->desc, e->peer, TAG, &e->send_context)
                  : fi_send(e->ep, e->outgoing, size, e->desc, e->peer, &e->send_context);
}

void send_message(struct endpoint *endpoint, size_t size)
{
    struct wait wait = {0};
    ssize_t result;
    while ((result = post_send(endpoint, size)) == -FI_EAGAIN)
        poll_once(endpoint, &wait);
    must("sending", result);
    while (endpoint->sending)
        poll_once(endpoint, &wait);
}

void keep_in_step(struct endpoint *endpoint)
{
    char byte = 0;
    control_send(endpoint->control, &byte, 1);
    while (!control_is_readable(endpoint->control)) {
        /* Takes no entry: once the other side is done, its close may fail the posted receive. */
        fi_cq_read(endpoint->cq, NULL, 0);
        sched_yield();
    }
    control_receive(endpoint->control, &byte, 1);
}
