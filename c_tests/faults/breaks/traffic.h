/* Mixed traffic both ways, in which every operation must end once, in order and with no error. */
#pragma once

#include "../support.h"

#define TRAFFIC_CAPS (FI_TAGGED | FI_RMA | FI_ATOMIC)

/* One side. The two must run the same rounds. */
struct traffic {
	struct node *node;
	fi_addr_t to;
	struct region own, theirs;
	size_t largest;
	char *sent, *received;
	uint64_t round, sizes;
	/* Called before each post, and at each turn of a wait. */
	void (*disturb)(void);
};

/* How many operations have ended in this process. */
extern uint64_t traffic_completions;

/* With messages of up to `largest` bytes. Set `theirs` to the other side's `own`. */
struct traffic start_traffic(struct node *node, fi_addr_t to, size_t largest);
/* Connects two nodes of this process, and starts both sides. `to` is b's address at a. */
void start_both(struct traffic *sides, struct node *a, fi_addr_t to, struct node *b, size_t largest);
/* The same between processes, where the swap of regions makes the connection. */
struct traffic meet_for_traffic(struct peer peer, struct node *node, size_t largest);
/* A round for one side, or for both if they are in one process. */
void run_round(struct traffic *sides, size_t count);
