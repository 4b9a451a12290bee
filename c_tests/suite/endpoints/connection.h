/* Passive endpoints, and nodes whose endpoints are connected ones. */
#pragma once

#include "test.h"

enum { CONNECTION_DATA = 256 };

struct listener {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_eq *eq;
	struct fid_pep *pep;
	struct name name;
};

struct end {
	struct node *node;
	struct fid_ep *ep;
	struct fid_eq *eq;
};

struct event {
	fid_t fid;
	struct fi_info *info;
	size_t len;
	char data[CONNECTION_DATA + 64];
};

struct listener open_listener(void);
struct listener open_listener_of(const char *provider_name);
void close_listener(struct listener listener);

/* Not yet enabled. `handle` is that of a request or a passive endpoint, or NULL. */
struct end open_end(fid_t handle, struct node_spec spec);
#define OPEN_END(handle, ...) open_end(handle, (struct node_spec){__VA_ARGS__})

/* These drive this thread's nodes while they wait. */
struct event await_event(const char *where, struct fid_eq *eq, uint32_t kind);
struct fi_eq_err_entry await_event_error(const char *where, struct fid_eq *eq, int err);
void check_no_event(const char *where, struct fid_eq *eq);
#define AWAIT_EVENT(eq, kind) await_event(HERE, eq, kind)
#define AWAIT_EVENT_ERROR(eq, err) await_event_error(HERE, eq, err)
#define CHECK_NO_EVENT(eq) check_no_event(HERE, eq)

/* The handle of the next request. */
fid_t next_request(struct listener listener);
/* Accepts the next request, and waits for the accepting side's FI_CONNECTED. */
struct end accept_next(struct listener listener, struct node_spec spec);
/* Connects two new ends through a listener, which it then closes. */
void connect_ends(struct end *client, struct end *server, struct node_spec spec);
#define CONNECT(client, server, ...) \
	struct end client, server; \
	connect_ends(&client, &server, (struct node_spec){__VA_ARGS__})
