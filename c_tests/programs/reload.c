/* reload LIBRARY PROVIDER: loads the library, sends a burst to itself, closes everything and
 * unloads it, several times. A thread or handler left in unmapped code would crash this. */
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NEED(condition) ((condition) ? (void)0 : (puts(#condition " is false"), exit(1)))
#define SYMBOL(name) ((__typeof__(&name))dlsym(library, #name))

static void send_to_self(struct fid_ep *ep, struct fid_av *av, struct fid_cq *cq)
{
	enum { BURST = 50 };
	char name[128];
	size_t len = sizeof name;
	struct fi_cq_entry entry;
	fi_addr_t self;
	NEED(!fi_getname(&ep->fid, name, &len) && fi_av_insert(av, name, 1, &self, 0, NULL) == 1);
	for (int i = 0; i < BURST; i++) {
		NEED(!fi_recv(ep, name, 1, NULL, FI_ADDR_UNSPEC, NULL));
		while (fi_inject(ep, "x", 1, self) == -FI_EAGAIN)
			fi_cq_read(cq, NULL, 0);
	}
	for (int received = 0; received < BURST;)
		received += fi_cq_read(cq, &entry, 1) == 1;
	NEED(name[0] == 'x');
}

static void use(void *library, const char *provider)
{
	struct fi_info *info, *hints = SYMBOL(fi_dupinfo)(NULL);
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	hints->caps = FI_MSG;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
	hints->fabric_attr->prov_name = strdup(provider);
	NEED(!SYMBOL(fi_getinfo)(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info));
	NEED(!SYMBOL(fi_fabric)(info->fabric_attr, &fabric, NULL));
	NEED(!fi_domain(fabric, info, &domain, NULL));
	NEED(!fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
	NEED(!fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL));
	NEED(!fi_endpoint(domain, info, &ep, NULL));
	NEED(!fi_ep_bind(ep, &av->fid, 0) && !fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	NEED(!fi_enable(ep));
	send_to_self(ep, av, cq);
	NEED(!fi_close(&ep->fid) && !fi_close(&cq->fid) && !fi_close(&av->fid));
	NEED(!fi_close(&domain->fid) && !fi_close(&fabric->fid));
	SYMBOL(fi_freeinfo)(info);
	SYMBOL(fi_freeinfo)(hints);
}

int main(int argc, char **argv)
{
	NEED(argc == 3 && !dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD));
	for (int round = 0; round < 3; round++) {
		void *library = dlopen(argv[1], RTLD_NOW);
		NEED(library);
		use(library, argv[2]);
		NEED(!dlclose(library));
		usleep(20000);
		if (!fork())
			_exit(0);
	}
	return 0;
}
