/* A peer is a forked process, with a side channel to the process that started it. */
#pragma once

#include "node.h"

#include <sys/types.h>

struct peer {
	pid_t pid;
	int channel;
	bool is_parent;
};

/* Runs body in a child, where `parent` is this process. The child starts with no nodes, closes
 * those it opened when body returns, and dies with its parent. */
struct peer start_peer(void (*body)(struct peer parent, void *argument), void *argument);
/* Waits, driving this process's nodes, and checks that the peer passed. */
void join_peer(struct peer peer);
/* SIGKILL; checks that the peer had not failed before it. */
void kill_peer(struct peer peer);
/* SIGSTOP, waiting until it has taken effect, and SIGCONT. */
void stop_peer(struct peer peer);
void resume_peer(struct peer peer);

void tell(struct peer peer, const void *bytes, size_t len);
/* Drives this process's nodes while it waits; pause a node to keep it out of that. */
void hear(struct peer peer, void *bytes, size_t len);
#define TELL(peer, value) tell(peer, &(value), sizeof(value))
#define HEAR(peer, value) hear(peer, &(value), sizeof(value))
void barrier(struct peer peer);
/* Both sides call it: swaps names, and gives the other's address in this node's vector. */
fi_addr_t meet(struct peer peer, struct node *node);

/* Blocking tagged transfers of the pattern whose seed is the tag. */
void send_pattern(const char *where, struct node *node, fi_addr_t to, size_t len, uint64_t tag);
void receive_pattern(const char *where, struct node *node, size_t len, uint64_t tag);
#define SEND(node, to, len, tag) send_pattern(HERE, node, to, len, tag)
#define RECEIVE(node, len, tag) receive_pattern(HERE, node, len, tag)
