/* fi_pingpong: times messages between two processes. Every failure ends the program. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include <rdma/fabric.h>

/* options.c */

#define ALL_SIZES SIZE_MAX

struct options {
    const char *server; /* NULL in the server itself */
    const char *provider, *fabric, *domain, *source;
    const char *bind_port, *server_port;
    enum fi_ep_type type; /* FI_EP_UNSPEC: datagrams if the provider has them */
    size_t size, iterations;
    bool check, tagged, ipv6, verbose;
};

struct options parse_options(int argc, char **argv);
_Noreturn void fail(const char *format, ...) FI_FORMAT_PRINTF(1, 2);

/* control.c: the TCP connection over which the two sides set up and keep in step. */

int control_open(const struct options *options);
void control_send(int control, const void *data, size_t size);
void control_receive(int control, void *data, size_t size);
/* Whether anything has arrived. Fails if the other side has gone. */
bool control_is_readable(int control);
void control_local_host(int control, char *host, size_t size);

/* endpoint.c */

struct endpoint {
    const struct options *options;
    int control;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *eq;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_pep *listener;
    struct fid_ep *ep;
    struct fid_mr *mr;
    fi_addr_t peer;
    /* One buffer each way, of the largest size that will be sent. */
    size_t capacity;
    unsigned char *outgoing, *incoming;
    void *desc;
    struct fi_context2 send_context, receive_context;
    bool sending, received;
    size_t received_size;
};

/* Finds the fabric, and sets `info`. */
void endpoint_choose(struct endpoint *endpoint);
void endpoint_connect(struct endpoint *endpoint, size_t capacity);
void endpoint_close(struct endpoint *endpoint);

#define MUST(call) must(#call, call)
void must(const char *call, ssize_t result);

/* transfer.c */

double seconds_now(void);
void post_receive(struct endpoint *endpoint);
/* Returns the size of the message in `incoming`. */
size_t await_receive(struct endpoint *endpoint);
/* Returns when `outgoing` may change. */
void send_message(struct endpoint *endpoint, size_t size);
/* Waits for the other side to get here, and keeps the endpoint progressing. */
void keep_in_step(struct endpoint *endpoint);
