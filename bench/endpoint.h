/* Reliable endpoints, through calls that any libfabric has. */
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <sys/resource.h>

#include "common.h"

#define OK(call) \
	do { \
		long code_ = (call); \
		if (code_) \
			DIE("%s: %s", #call, fi_strerror((int)labs(code_))); \
	} while (0)

/* Posts an operation, driving `end` for as long as the provider is busy. */
#define POST(end, call) \
	do { \
		long code_; \
		while ((code_ = (call)) == -FI_EAGAIN) \
			progress(end); \
		if (code_) \
			DIE("%s: %s", #call, fi_strerror((int)labs(code_))); \
	} while (0)

#define TAGGED_CAPS (FI_TAGGED | FI_DIRECTED_RECV)

struct site {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
};

/* Aligned so that two threads' ends share no cache line. */
struct end {
	_Alignas(128) struct fid_ep *ep;
	struct fid_cq *cq;
	long completed;
};

struct name {
	char bytes[256];
	size_t len;
};

/* Two ends that one thread drives, and their addresses. */
struct couple {
	struct end a, b;
	fi_addr_t to_a, to_b;
};

static inline struct site open_site(const char *provider, uint64_t caps, enum fi_threading threading)
{
	struct site site;
	struct fi_info *hints = fi_allocinfo();
	hints->caps = caps;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->threading = threading;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(provider);
	OK(fi_getinfo(FI_VERSION(2, 6), NULL, NULL, 0, hints, &site.info));
	fi_freeinfo(hints);
	OK(fi_fabric(site.info->fabric_attr, &site.fabric, NULL));
	OK(fi_domain(site.fabric, site.info, &site.domain, NULL));
	OK(fi_av_open(site.domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &site.av, NULL));
	return site;
}

static inline void close_site(struct site *site)
{
	OK(fi_close(&site->av->fid));
	OK(fi_close(&site->domain->fid));
	OK(fi_close(&site->fabric->fid));
	fi_freeinfo(site->info);
}

static inline struct end open_end(struct site *site, size_t cq_size)
{
	struct end end = {0};
	struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_TAGGED, .size = cq_size};
	OK(fi_cq_open(site->domain, &attr, &end.cq, NULL));
	OK(fi_endpoint(site->domain, site->info, &end.ep, NULL));
	OK(fi_ep_bind(end.ep, &site->av->fid, 0));
	OK(fi_ep_bind(end.ep, &end.cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(end.ep));
	return end;
}

static inline void close_end(struct end *end)
{
	OK(fi_close(&end->ep->fid));
	OK(fi_close(&end->cq->fid));
}

static inline struct name name_of(struct end *end)
{
	struct name name = {.len = sizeof name.bytes};
	OK(fi_getname(&end->ep->fid, name.bytes, &name.len));
	return name;
}

static inline fi_addr_t insert(struct site *site, struct name name)
{
	fi_addr_t address;
	if (fi_av_insert(site->av, name.bytes, 1, &address, 0, NULL) != 1)
		DIE("fi_av_insert refused a name");
	return address;
}

static inline void progress(struct end *end)
{
	struct fi_cq_tagged_entry entries[16];
	ssize_t count = fi_cq_read(end->cq, entries, 16);
	if (count > 0) {
		end->completed += count;
	} else if (count == -FI_EAVAIL) {
		struct fi_cq_err_entry error = {0};
		fi_cq_readerr(end->cq, &error, 0);
		DIE("an operation failed: %s", fi_strerror(error.err));
	} else if (count != -FI_EAGAIN) {
		DIE("fi_cq_read: %s", fi_strerror((int)-count));
	}
}

static inline void await(struct end *end, long count)
{
	while (end->completed < count)
		progress(end);
	end->completed -= count;
}

/* Passes a word between two ends of the calling thread, which may have to connect first. */
static inline void greet(struct end *from, struct end *to, fi_addr_t address)
{
	uint64_t sent = 1, received = 0;
	POST(to, fi_trecv(to->ep, &received, 8, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
	POST(from, fi_tsend(from->ep, &sent, 8, NULL, address, 0, NULL));
	while (!from->completed || !to->completed) {
		progress(from);
		progress(to);
	}
	from->completed--;
	to->completed--;
	if (received != sent)
		DIE("wrong payload");
}

static inline struct couple open_couple(struct site *site)
{
	struct couple couple = {.a = open_end(site, 0), .b = open_end(site, 0)};
	couple.to_a = insert(site, name_of(&couple.a));
	couple.to_b = insert(site, name_of(&couple.b));
	greet(&couple.a, &couple.b, couple.to_b);
	greet(&couple.b, &couple.a, couple.to_a);
	return couple;
}

static inline void close_couple(struct couple *couple)
{
	close_end(&couple->a);
	close_end(&couple->b);
}

static inline void allow_many_descriptors(void)
{
	struct rlimit limit;
	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}
