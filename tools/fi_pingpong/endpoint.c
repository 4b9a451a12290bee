/* Choosing a fabric, and joining the two endpoints. */

#include <netdb.h>
#include <stdlib.h>

#include <rdma/fi_cm.h>

#include "pingpong.h"

enum { EVENT_WAIT_MS = 200 };

struct name {
    size_t size;
    char bytes[256];
};

void must(const char *call, ssize_t result)
{
    if (result < 0)
        fail("%.*s: %s", (int)strcspn(call, "("), call, fi_strerror((int)-result));
}

static char *copy(const char *text)
{
    return text ? strdup(text) : NULL;
}

/* NULL if nothing matches. */
static struct fi_info *find(const struct options *options, enum fi_ep_type type, const char *source)
{
    struct fi_info *info, *hints = fi_allocinfo();
    if (!hints)
        fail("out of memory");
    hints->caps = options->tagged ? FI_TAGGED : FI_MSG;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->addr_format = options->ipv6 ? FI_SOCKADDR_IN6 : FI_FORMAT_UNSPEC;
    hints->ep_attr->type = type;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    hints->domain_attr->name = copy(options->domain);
    hints->fabric_attr->name = copy(options->fabric);
    hints->fabric_attr->prov_name = copy(options->provider);
    int result = fi_getinfo(fi_version(), source, NULL, source ? FI_SOURCE : 0, hints, &info);
    fi_freeinfo(hints);
    return result ? NULL : info;
}

void endpoint_choose(struct endpoint *endpoint)
{
    const struct options *options = endpoint->options;
    struct fi_info *info = find(options, options->type ?: FI_EP_DGRAM, options->source);
    if (!info && !options->type)
        info = find(options, FI_EP_RDM, options->source);
    if (!info)
        fail("no provider matches the options; FI_LOG_LEVEL=warn shows why");

    /* Left to choose, prefer the interface that is known to reach the other side. */
    bool uses_ip = info->addr_format == FI_SOCKADDR_IN || info->addr_format == FI_SOCKADDR_IN6;
    if (uses_ip && !options->source) {
        char host[NI_MAXHOST];
        control_local_host(endpoint->control, host, sizeof(host));
        struct fi_info *nearer = options->domain ? NULL : find(options, info->ep_attr->type, host);
        if (nearer) {
            fi_freeinfo(info);
            info = nearer;
        }
    }
    endpoint->info = info;
}

static void send_name(struct endpoint *endpoint, struct fid *fid)
{
    struct name name = {.size = sizeof(name.bytes)};
    MUST(fi_getname(fid, name.bytes, &name.size));
    control_send(endpoint->control, &name, sizeof(name));
}

static struct name receive_name(struct endpoint *endpoint)
{
    struct name name;
    control_receive(endpoint->control, &name, sizeof(name));
    name.bytes[sizeof(name.bytes) - 1] = '\0';
    return name;
}

static void make_buffers(struct endpoint *endpoint)
{
    size_t size = 2 * endpoint->capacity + 1;
    endpoint->outgoing = malloc(size);
    if (!endpoint->outgoing)
        fail("no memory for two buffers of %zu bytes", endpoint->capacity);
    /* Touches each page now, rather than inside the first timed round. */
    memset(endpoint->outgoing, 1, size);
    endpoint->incoming = endpoint->outgoing + endpoint->capacity;
    if (endpoint->info->domain_attr->mr_mode & FI_MR_LOCAL) {
        MUST(fi_mr_reg(endpoint->domain, endpoint->outgoing, size, FI_SEND | FI_RECV, 0, 0, 0,
                       &endpoint->mr, NULL));
        endpoint->desc = fi_mr_desc(endpoint->mr);
    }
}

static void open_endpoint(struct endpoint *endpoint, struct fi_info *info)
{
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_MSG};
    struct fi_av_attr av_attr = {.count = 1};
    MUST(fi_domain(endpoint->fabric, info, &endpoint->domain, NULL));
    MUST(fi_cq_open(endpoint->domain, &cq_attr, &endpoint->cq, NULL));
    MUST(fi_endpoint(endpoint->domain, info, &endpoint->ep, NULL));
    MUST(fi_ep_bind(endpoint->ep, &endpoint->cq->fid, FI_TRANSMIT | FI_RECV));
    if (!endpoint->eq)
        MUST(fi_av_open(endpoint->domain, &av_attr, &endpoint->av, NULL));
    MUST(fi_ep_bind(endpoint->ep, endpoint->eq ? &endpoint->eq->fid : &endpoint->av->fid, 0));
    MUST(fi_enable(endpoint->ep));
    make_buffers(endpoint);
    post_receive(endpoint);
}

/* Returns the description that a connection request carries. */
static struct fi_info *await_event(struct endpoint *endpoint, uint32_t expected)
{
    struct fi_eq_cm_entry entry;
    uint32_t event;
    ssize_t result;
    while ((result = fi_eq_sread(endpoint->eq, &event, &entry, sizeof(entry), EVENT_WAIT_MS, 0)) ==
           -FI_EAGAIN)
        control_is_readable(endpoint->control);
    struct fi_eq_err_entry error = {0};
    if (result == -FI_EAVAIL && fi_eq_readerr(endpoint->eq, &error, 0) > 0)
        result = -error.err;
    must("connecting", result);
    if (event != expected)
        fail("unexpected event %s", fi_tostr(&event, FI_TYPE_EQ_EVENT));
    return entry.info;
}

static void accept_connection(struct endpoint *endpoint)
{
    MUST(fi_passive_ep(endpoint->fabric, endpoint->info, &endpoint->listener, NULL));
    MUST(fi_pep_bind(endpoint->listener, &endpoint->eq->fid, 0));
    MUST(fi_listen(endpoint->listener));
    send_name(endpoint, &endpoint->listener->fid);
    struct fi_info *request = await_event(endpoint, FI_CONNREQ);
    open_endpoint(endpoint, request);
    MUST(fi_accept(endpoint->ep, NULL, 0));
    fi_freeinfo(request);
}

static void request_connection(struct endpoint *endpoint)
{
    struct name server = receive_name(endpoint);
    open_endpoint(endpoint, endpoint->info);
    MUST(fi_connect(endpoint->ep, server.bytes, NULL, 0));
}

static void exchange_addresses(struct endpoint *endpoint)
{
    open_endpoint(endpoint, endpoint->info);
    send_name(endpoint, &endpoint->ep->fid);
    struct name peer = receive_name(endpoint);
    if (fi_av_insert(endpoint->av, peer.bytes, 1, &endpoint->peer, 0, NULL) != 1)
        fail("the other side's address does not suit provider %s",
             endpoint->info->fabric_attr->prov_name);
}

void endpoint_connect(struct endpoint *endpoint, size_t capacity)
{
    endpoint->capacity = capacity;
    MUST(fi_fabric(endpoint->info->fabric_attr, &endpoint->fabric, NULL));
    if (endpoint->info->ep_attr->type != FI_EP_MSG) {
        exchange_addresses(endpoint);
        return;
    }
    struct fi_eq_attr eq_attr = {.wait_obj = FI_WAIT_UNSPEC};
    MUST(fi_eq_open(endpoint->fabric, &eq_attr, &endpoint->eq, NULL));
    if (endpoint->options->server)
        request_connection(endpoint);
    else
        accept_connection(endpoint);
    await_event(endpoint, FI_CONNECTED);
}

void endpoint_close(struct endpoint *endpoint)
{
    /* Users before what they use. Each handle starts with its fid. */
    void *handles[] = {endpoint->ep, endpoint->listener, endpoint->mr,     endpoint->av,
                       endpoint->cq, endpoint->eq,       endpoint->domain, endpoint->fabric};
    for (size_t i = 0; i < sizeof(handles) / sizeof(*handles); i++)
        if (handles[i])
            MUST(fi_close(handles[i]));
    fi_freeinfo(endpoint->info);
    free(endpoint->outgoing);
}
