/* Consumers choose their own queues and vectors, so their cases cannot use the harness's nodes. */
#pragma once

#include "test.h"

#define HEADER_VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)

struct assembly_spec {
	struct fi_cq_attr cq;
	enum fi_av_type av_type;
	uint64_t cq_flags;             /* added to FI_TRANSMIT | FI_RECV */
	struct assembly *domain_of;    /* share its fabric and domain */
	bool share_queue;              /* and its queue */
	/* A scalable endpoint, whose contexts the case opens and binds. */
	bool scalable;
};

struct assembly {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct fid_ep *tx, *rx;        /* the contexts of a scalable endpoint */
	bool owns_domain, owns_queue;
};

/* Hints for a reliable endpoint, with the context modes that every consumer accepts. */
struct fi_info *consumer_hints(uint64_t caps);
/* Opens and binds everything for this answer of fi_getinfo, and leaves fi_enable to the case. */
struct assembly assemble(const struct fi_info *info, struct assembly_spec spec);
void close_endpoint(struct assembly *assembly);
void dismantle(struct assembly *assembly);

struct name assembly_name(struct assembly *assembly);
fi_addr_t assembly_insert(struct assembly *assembly, struct name name);
/* Swaps names with a peer, and gives its address. */
fi_addr_t assembly_meet(struct assembly *assembly, struct peer peer);

/* Reads one entry of either kind. A shorter format leaves the later fields zero. */
bool poll_entry(struct assembly *assembly, struct fi_cq_err_entry *entry);
/* Polls for the next entry, which must have this context and this positive error code or 0. */
struct fi_cq_err_entry next_entry(const char *where, struct assembly *assembly, void *context,
				  int err);
#define NEXT(assembly, context) next_entry(HERE, assembly, context, 0)
#define NEXT_ERROR(assembly, context, err) next_entry(HERE, assembly, context, err)
/* Polls until the peer is here too. Nothing may complete meanwhile. */
void serve_until_peer_arrives(struct assembly *assembly, struct peer peer);

struct fid_mr *register_buffer(struct assembly *assembly, void *buffer, size_t len,
			       uint64_t access, uint64_t key);
