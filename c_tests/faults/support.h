/* What the fault cases share: peers that only serve, facts about this process, and hosts. */
#pragma once

#include "test.h"

/* Failures must be reported within this time. */
#define PROMPTLY 5

/* A forked endpoint that has met `node`, as that node sees it. */
struct remote {
	struct peer peer;
	struct name name;
	fi_addr_t addr;
	struct region region;
};

enum { REMOTE_REGION_SIZE = 32 * MIB };

/* Starts a process with an endpoint and a region, which runs `body` and then only makes progress
 * until it is killed or dismissed. In `body`, the parent's address is 0. */
struct remote start_remote(struct node *node, struct node_spec spec,
			   void (*body)(struct node *node, struct peer parent));
void dismiss_remote(struct remote remote);
/* A body that answers one echo(). */
void echo_once(struct node *node, struct peer parent);
void echo(struct node *node, fi_addr_t to);
/* The read is posted at once, so this checks their order too. */
void write_then_read(struct node *node, fi_addr_t to, struct region region, size_t len, uint64_t seed);

/* Waits PROMPTLY for an operation to fail, and checks that the text names the peer. */
struct completion await_failure(const char *where, struct node *node, void *context, struct name peer);
#define AWAIT_FAILURE(node, context, peer) await_failure(HERE, node, context, peer)
/* Sends something that must be refused, by the call or in the queue, and gives the refusal. */
struct completion refused_send(struct node *node, fi_addr_t to);
bool means_peer_is_gone(int err);
/* Whether the counters that FI_STATS printed show frames sent on this link. */
bool used_link(const char *counters, const char *link);

size_t entries_in(const char *folder);
size_t open_descriptors(void);
int first_free_descriptor(void);
size_t resident_bytes(void);
size_t mapped_bytes(void);
double processor_seconds(void);
/* Returns the limit that was in force. */
size_t limit_descriptors(size_t limit);
void run_command(const char *format, ...) __attribute__((format(printf, 1, 2)));
void require_isolation(void);

/* Puts a forked peer on a host of its own, joined to the parent's by a cable. The peer calls the
 * first and the parent the second. */
#define NEAR_HOST "10.99.0.1"
#define FAR_HOST "10.99.0.2"
void move_to_far_host(struct peer parent);
void connect_far_host(struct peer peer);

/* Plain sockets to one of this case's own endpoints, on the link that the provider prefers for a
 * local peer or, with dial_port, on tcp. */
int dial_link(struct node *node);
int dial_port(struct name name);
/* Drives until the other end hangs up, closes the socket, and returns how many bytes came. */
size_t await_hang_up(int socket);
