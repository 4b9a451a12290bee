/* A site's libfabric, with an efa and a cxi provider that answer as libfabric 2.6's do. They open
 * objects and take options, but move no data.
 *
 * Each has a card if sysfs shows one. SITE_API is the minor version of an older library.
 * SITE_NO_P2P makes efa refuse the ban on CUDA calls.
 * SITE_CLOSE_ERROR is the code with which a close fails. As on efa, only FI_EBUSY leaves the object.
 * Under SITE_EXIT, opening a domain names it and ends the process.
 */

#include <glob.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define HIDDEN_TOO (1ull << 60)
#define BOTH_WAYS (FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM)
#define FULL_CAPS \
	(BOTH_WAYS | FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_REMOTE_READ | \
	 FI_REMOTE_WRITE | FI_SOURCE | FI_MULTI_RECV | FI_DIRECTED_RECV | FI_HMEM)
#define ORDER \
	(FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)
#define BASIC (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

static const struct offer {
	const char *provider, *fabric, *domain, *card;
	uint64_t caps, mode, order;
	int mr_mode;
} offers[] = {
	{"efa", "efa-direct", "efa_0-rdm", "/sys/class/infiniband/*", BOTH_WAYS | FI_MSG | FI_HMEM,
	 FI_CONTEXT2, 0, BASIC | FI_MR_LOCAL},
	{"efa", "efa", "efa_0-rdm", "/sys/class/infiniband/*", FULL_CAPS, 0, ORDER, BASIC},
	{"cxi", "cxi", "cxi0", "/sys/class/cxi/*", FULL_CAPS, 0, ORDER, FI_MR_ALLOCATED | FI_MR_ENDPOINT},
	{"shm", "site's shm", "shm", "/", FULL_CAPS & ~FI_REMOTE_COMM, 0, ORDER, 0},
	{"sm2", "sm2", "sm2", "/", FULL_CAPS & ~FI_REMOTE_COMM, 0, ORDER, 0},
	{0},
};

struct endpoint {
	struct fid_ep ep;
	bool may_call_cuda, has_p2p;
	int p2p;
};

/* What it read as it started. */
static size_t tx_size;
static char *disable_p2p, *use_dmabuf, *disable_sync;

uint32_t fi_version(void)
{
	return getenv("SITE_API") ? FI_VERSION(1, atoi(getenv("SITE_API"))) : FI_VERSION(2, 6);
}

static void start(void)
{
	if (tx_size)
		return;
	tx_size = getenv("FI_EFA_TX_SIZE") ? strtoul(getenv("FI_EFA_TX_SIZE"), NULL, 0) : 4096;
	setenv("FI_HMEM_CUDA_USE_DMABUF", "1", 0);
	disable_p2p = getenv("FI_HMEM_DISABLE_P2P");
	use_dmabuf = getenv("FI_HMEM_CUDA_USE_DMABUF");
	disable_sync = getenv("FI_CXI_DISABLE_CUDA_SYNC_MEMOPS");
}

int fi_getparams(struct fi_param **list, int *count)
{
	static struct fi_param known[] = {{"FI_EFA_TX_SIZE", FI_PARAM_SIZE_T, "efa: Queue size", NULL}, {0}};
	*list = known, *count = 1;
	return 0;
}

void fi_freeparams(struct fi_param *list)
{
}

void fi_freeinfo(struct fi_info *info)
{
	for (struct fi_info *next; info; info = next) {
		void *parts[] = {info->domain_attr->name, info->fabric_attr->name, info->fabric_attr->prov_name,
				 info->tx_attr, info->rx_attr, info->ep_attr, info->domain_attr,
				 info->fabric_attr, info};
		next = info->next;
		for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
			free(parts[i]);
	}
}

static bool differs(const char *asked, const char *offered)
{
	return asked && strcmp(asked, offered);
}

static bool fits(const struct offer *offer, uint64_t caps, const struct fi_info *hints)
{
	glob_t found;
	bool has_card = !glob(offer->card, 0, NULL, &found);
	globfree(&found);
	if (!has_card || !hints)
		return has_card;
	/* cxi forgives a missing FI_MR_ALLOCATED. Both take a mode of 0 for any. */
	int needed = offer->mr_mode & ~(offer->provider[0] == 'c' ? FI_MR_ALLOCATED : 0);
	int allowed = hints->domain_attr->mr_mode;
	return !(hints->caps & ~caps) && !(offer->mode & ~hints->mode) &&
	       !(hints->tx_attr->msg_order & ~offer->order) && !(allowed && needed & ~allowed) &&
	       (hints->ep_attr->type == FI_EP_UNSPEC || hints->ep_attr->type == FI_EP_RDM) &&
	       !differs(hints->fabric_attr->prov_name, offer->provider) &&
	       !differs(hints->fabric_attr->name, offer->fabric);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
	       const struct fi_info *hints, struct fi_info **list)
{
	start();
	if (version > fi_version())
		return -FI_ENOSYS;
	struct fi_info **end = list;
	for (const struct offer *offer = offers; offer->provider; offer++) {
		bool is_left_out = !(flags & HIDDEN_TOO) && differs(getenv("FI_PROVIDER"), offer->provider);
		if (flags != FI_PROV_ATTR_ONLY && (is_left_out || !fits(offer, offer->caps, hints)))
			continue;
		struct fi_info *info = *end = fi_allocinfo();
		end = &info->next;
		info->caps = info->tx_attr->caps = info->rx_attr->caps = offer->caps;
		info->mode = offer->mode;
		info->tx_attr->msg_order = info->rx_attr->msg_order = offer->order;
		info->tx_attr->size = tx_size;
		info->ep_attr->type = FI_EP_RDM;
		info->ep_attr->mem_tag_format = 0xaaaaaaaaaaaaaaaa;
		info->ep_attr->max_msg_size = SIZE_MAX;
		*info->domain_attr = (struct fi_domain_attr){
			.name = strdup(offer->domain), .mr_mode = offer->mr_mode, .cq_data_size = 4,
			.threading = hints && hints->domain_attr->threading ? hints->domain_attr->threading :
									      FI_THREAD_SAFE};
		*info->fabric_attr = (struct fi_fabric_attr){
			.name = strdup(offer->fabric), .prov_name = strdup(offer->provider),
			.prov_version = FI_VERSION(206, 0), .api_version = version};
	}
	*end = NULL;
	return *list ? 0 : -FI_ENODATA;
}

static int close_object(struct fid *fid)
{
	int status = getenv("SITE_CLOSE_ERROR") ? -atoi(getenv("SITE_CLOSE_ERROR")) : 0;
	if (status == -FI_EBUSY)
		return status;
	/* A later call through it then crashes, with or without a sanitizer. */
	if (fid->fclass == FI_CLASS_EP)
		explicit_bzero(fid, sizeof(struct endpoint));
	free(fid);
	return status;
}

/* Its extension: the text of a variable as it was read. */
static int open_ops(struct fid *fid, const char *name, uint64_t flags, void **text, void *context)
{
	*text = strstr(name, "P2P") ? disable_p2p : strstr(name, "DMABUF") ? use_dmabuf : disable_sync;
	return 0;
}

/* Open MPI binds its memory monitor to the registration cache. */
static int bind_object(struct fid *fid, struct fid *other, uint64_t flags)
{
	return fid->fclass == FI_CLASS_MR_CACHE && other->fclass == FI_CLASS_MEM_MONITOR ? 0 : -FI_ENOSYS;
}

/* The tables are constant, which puts them in memory that the loader seals. */
static void *new_object(size_t size, size_t class, void *context)
{
	static const struct fi_ops ops = {
		.size = sizeof ops, .close = close_object, .bind = bind_object, .ops_open = open_ops};
	struct fid *fid = calloc(1, size);
	if (!fid)
		abort();
	*fid = (struct fid){class, context, (struct fi_ops *)&ops};
	return fid;
}

static int get_option(struct fid *fid, int level, int name, void *value, size_t *len)
{
	struct endpoint *own = (struct endpoint *)fid;
	switch (name) {
	case FI_OPT_CUDA_API_PERMITTED: *(bool *)value = own->may_call_cuda; return 0;
	case FI_OPT_FI_HMEM_P2P: *(int *)value = own->p2p; return 0;
	case FI_OPT_EFA_EMULATED_READ: *(bool *)value = !own->has_p2p; return 0;
	default: return -FI_ENOPROTOOPT;
	}
}

static int set_option(struct fid *fid, int level, int name, const void *value, size_t len)
{
	struct endpoint *own = (struct endpoint *)fid;
	if (name == FI_OPT_FI_HMEM_P2P && len == sizeof(int))
		own->p2p = *(const int *)value;
	else if (name != FI_OPT_CUDA_API_PERMITTED || len != sizeof(bool))
		return -FI_ENOPROTOOPT;
	else if (!own->has_p2p && !*(const bool *)value)
		return -FI_EOPNOTSUPP;
	else
		own->may_call_cuda = *(const bool *)value;
	return 0;
}

static const struct fi_ops_domain domain_ops;

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
			 void *context)
{
	static const struct fi_ops_ep ops = {.size = sizeof ops, .getopt = get_option, .setopt = set_option};
	/* libfabric's tcp tells its two kinds of domain apart like this. */
	if (domain->ops != &domain_ops)
		return -FI_EINVAL;
	struct endpoint *own = new_object(sizeof *own, FI_CLASS_EP, context);
	own->ep.ops = (struct fi_ops_ep *)&ops;
	own->may_call_cuda = true;
	own->has_p2p = !getenv("SITE_NO_P2P");
	*ep = &own->ep;
	return 0;
}

static const struct fi_ops_domain domain_ops = {
	.size = sizeof domain_ops, .endpoint = open_endpoint, .scalable_ep = open_endpoint};

/* efa opens the shm of its own library for peers on its host. */
static int open_inner_shm(void)
{
	struct fi_info *hints = fi_allocinfo(), *info = NULL;
	struct fid_fabric *fabric;
	hints->fabric_attr->prov_name = strdup("shm");
	int status = fi_getinfo(fi_version(), NULL, NULL, HIDDEN_TOO, hints, &info);
	if (!status && !(status = fi_fabric(info->fabric_attr, &fabric, NULL))) {
		status = fabric->fid.ops->ops_open == open_ops ? 0 : -FI_EOTHER;
		fi_close(&fabric->fid);
	}
	fi_freeinfo(info);
	fi_freeinfo(hints);
	return status;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
		       void *context)
{
	if (getenv("SITE_EXIT")) {
		fprintf(stderr, "the site's library opened %s\n", info->domain_attr->name);
		_exit(1);
	}
	int status = strcmp(info->fabric_attr->name, "efa") ? 0 : open_inner_shm();
	if (status)
		return status;
	*domain = new_object(sizeof **domain, FI_CLASS_DOMAIN, context);
	(*domain)->ops = (struct fi_ops_domain *)&domain_ops;
	return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	static const struct fi_ops_fabric ops = {.size = sizeof ops, .domain = open_domain};
	if (attr->api_version > fi_version())
		return -FI_ENOSYS;
	*fabric = new_object(sizeof **fabric, FI_CLASS_FABRIC, context);
	(*fabric)->ops = (struct fi_ops_fabric *)&ops;
	(*fabric)->api_version = attr->api_version;
	return 0;
}

int fi_open(uint32_t version, const char *name, void *attr, size_t attr_len, uint64_t flags,
	    struct fid **fid, void *context)
{
	if (strcmp(name, "mr_cache"))
		return -FI_ENOSYS;
	*fid = new_object(sizeof **fid, FI_CLASS_MR_CACHE, context);
	return 0;
}
