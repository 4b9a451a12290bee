/* A node is one reliable endpoint with everything that it needs.
 *
 * Every wait drives all the nodes that the calling thread opened, and keeps their completions
 * until the case takes them. When the case returns its nodes are closed, and a completion that
 * was never taken fails it: so every case also checks that nothing ends twice.
 */
#pragma once

#include "check.h"

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

struct node;

struct name {
	char bytes[128];
	size_t len;
};

/* Every field may be left out. */
struct node_spec {
	const char *provider;          /* the one under test */
	uint32_t version;              /* that of the headers */
	uint64_t caps;                 /* FI_MSG | FI_TAGGED */
	uint32_t addr_format;
	const char *host, *service;    /* the address to listen on */
	const struct name *name;       /* or that address as fi_getname gave it */
	enum fi_threading threading;   /* FI_THREAD_DOMAIN */
	enum fi_progress progress;     /* FI_PROGRESS_MANUAL */
	enum fi_wait_obj wait;         /* of the queues */
	bool separate_queues;
	bool selective;                /* bind the queues with FI_SELECTIVE_COMPLETION */
	bool disabled;                 /* leave fi_enable to the case */
	struct node *domain_of;        /* share this node's fabric and domain */
	void (*edit_hints)(struct fi_info *hints);
	void (*before_enable)(struct node *node);
};

/* An entry of either kind from a completion queue. */
struct completion {
	void *context, *buf;
	uint64_t flags, data, tag;
	size_t len, olen;
	fi_addr_t source;
	int err;                       /* 0, or a positive FI_E... */
	const char *text;              /* from fi_cq_strerror, for an error */
};

struct node {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *tx_cq, *rx_cq;  /* the same queue unless separate_queues */
	struct fid_ep *ep;
	/* Its address in every vector of the group that open_group() or OPEN_PAIR made. */
	fi_addr_t addr;
	/* Set it to have waits make no call on this node, as if its process were computing. */
	bool paused;
	/* Set it to have waits make progress but leave the entries in the queues. */
	bool unread;

	struct node *next;
	bool owns_domain;
	struct completion *kept;
	size_t first_kept, kept_end, kept_room;
	struct fid **adopted;
	size_t adopted_count;
};

/* The hints that open_node() passes to fi_getinfo; free them with fi_freeinfo. */
struct fi_info *hints_for(const struct node_spec *spec);
struct node *open_node(const struct node_spec *spec);
/* Opens nodes that all know each other and themselves: nodes[i]->addr is i. */
void open_group(struct node **nodes, size_t count, const struct node_spec *spec);
void close_node(struct node *node);
/* Closes an object (a counter, say) after the node's endpoint and before its domain. */
void close_with_node(struct node *node, struct fid *object);

#define OPEN_NODE(...) open_node(&(struct node_spec){__VA_ARGS__})
/* OPEN_PAIR(a, b, .caps = FI_RMA) declares the nodes a and b. */
#define OPEN_PAIR(first, second, ...) \
	struct node *first##_group[2]; \
	open_group(first##_group, 2, &(struct node_spec){__VA_ARGS__}); \
	struct node *first = first##_group[0], *second = first##_group[1]

struct name name_of(struct node *node);
fi_addr_t insert_name(struct node *node, struct name name);

/* Registered memory, with the address and key by which a peer reaches its first byte. */
struct region {
	struct fid_mr *mr;
	char *bytes;
	uint64_t address, key;
};
/* The case closes the region's mr. */
struct region register_region(struct node *node, void *bytes, size_t len, uint64_t access);
/* A zeroed region that is closed with the node. */
struct region new_region(struct node *node, size_t len, uint64_t access);
/* A counter bound for these flags and closed with the node, which must not be enabled yet. */
struct fid_cntr *bind_counter(struct node *node, uint64_t flags);

/* One round of progress on this thread's nodes. */
void drive(void);
void drive_for(double seconds);
/* Drives once more, or fails if the wait that began at *since has lasted too long. */
void keep_waiting(const char *where, const char *what, double *since, double seconds);

#define WAIT_SECONDS 15
#define WAIT_WITHIN(seconds, condition) \
	for (double since_ = 0; !(condition);) \
		keep_waiting(HERE, #condition, &since_, seconds)
#define WAIT_UNTIL(condition) WAIT_WITHIN(WAIT_SECONDS, condition)
/* Repeats a call while it returns -FI_EAGAIN, and gives its result. */
#define RETRY(call) \
	({ \
		ssize_t result_; \
		for (double since_ = 0; (result_ = (call)) == -FI_EAGAIN;) \
			keep_waiting(HERE, #call, &since_, WAIT_SECONDS); \
		result_; \
	})
#define POST(call) check_result(HERE, #call, RETRY(call), 0)

/* Stands for every context below. */
#define ANY_CONTEXT ((void *)-1)
enum { ANY_OUTCOME = -1 };

/* Takes the oldest kept completion with this context, without driving. */
bool take_completion(struct node *node, void *context, struct completion *taken);
struct completion await_at(const char *where, struct node *node, void *context, int err);
void check_quiet(const char *where, struct node *node);

/* Waits for the operation to succeed, to fail with this positive code, or to end either way. */
#define AWAIT(node, context) await_at(HERE, node, context, 0)
#define AWAIT_ERROR(node, context, err) await_at(HERE, node, context, err)
#define AWAIT_END(node, context) await_at(HERE, node, context, ANY_OUTCOME)
/* Drives for a moment, then checks that the node has no completion to take. */
#define CHECK_QUIET(node) check_quiet(HERE, node)

/* Moves one checked tagged message, which also connects the two. `to` is b's address at a. */
void check_transfer(const char *where, struct node *a, fi_addr_t to, struct node *b, size_t len);
#define TRANSFER(a, b, len) check_transfer(HERE, a, (b)->addr, b, len)

/* For the runner and for forked peers. */
void close_all_nodes(void);
void forget_all_nodes(void);
