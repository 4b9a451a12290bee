/* One tagged message from an endpoint to itself: the least that a libfabric program does.
 *
 *     cc first_message.c $(pkg-config --cflags --libs libfabric)
 */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(call) must(#call, call)

static ssize_t must(const char *call, ssize_t result)
{
	if (result < 0) {
		fprintf(stderr, "%s: %s\n", call, fi_strerror((int)-result));
		exit(1);
	}
	return result;
}

/* Reading the queue is also what makes progress. Returns the number of completions. */
static ssize_t poll_queue(struct fid_cq *cq)
{
	struct fi_cq_entry entry;
	ssize_t count = fi_cq_read(cq, &entry, 1);
	if (count == -FI_EAVAIL) {
		struct fi_cq_err_entry error = {0};
		MUST(fi_cq_readerr(cq, &error, 0));
		fprintf(stderr, "%s\n", fi_cq_strerror(cq, error.prov_errno, error.err_data, NULL, 0));
		exit(1);
	}
	return count == -FI_EAGAIN ? 0 : MUST(count);
}

int main(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	hints->caps = FI_TAGGED;
	hints->ep_attr->type = FI_EP_RDM;
	MUST(fi_getinfo(FI_VERSION(2, 6), NULL, NULL, 0, hints, &info));

	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
	MUST(fi_domain(fabric, info, &domain, NULL));
	MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
	MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL));
	MUST(fi_endpoint(domain, info, &ep, NULL));
	MUST(fi_ep_bind(ep, &av->fid, 0));
	MUST(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	MUST(fi_enable(ep));

	/* Two processes would swap their names through their launcher, a file or a socket. */
	char name[FI_NAME_MAX];
	size_t name_len = sizeof name;
	fi_addr_t peer;
	MUST(fi_getname(&ep->fid, name, &name_len));
	MUST(fi_av_insert(av, name, 1, &peer, 0, NULL));

	enum { TAG = 42 };
	char sent[] = "hello", received[sizeof sent];
	ssize_t posted, completions = 0;
	MUST(fi_trecv(ep, received, sizeof received, NULL, FI_ADDR_UNSPEC, TAG, 0, received));
	while ((posted = fi_tsend(ep, sent, sizeof sent, NULL, peer, TAG, sent)) == -FI_EAGAIN)
		completions += poll_queue(cq);
	MUST(posted);
	while (completions < 2)
		completions += poll_queue(cq);
	printf("%s over %s\n", received, info->fabric_attr->prov_name);

	struct fid *objects[] = {&ep->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
		MUST(fi_close(objects[i]));
	fi_freeinfo(info);
	fi_freeinfo(hints);
	return 0;
}
