/* An external provider, as a vendor would write one. Its endpoint sends messages to itself.
 *
 * FI_LOOP_NAME and FI_LOOP_VERSION change what it calls itself. Under a name that starts with
 * ofi_ it layers itself on other providers. FI_LOOP_MTU is its largest message.
 */

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define CORE_PROVIDERS_ONLY (1ull << 59)

static struct fi_provider loop;
static size_t mtu = 64;
static struct { void *buffer, *context; size_t room; } posted;
static struct fi_cq_msg_entry arrived;

static int close_object(struct fid *fid)
{
	free(fid);
	return 0;
}

static void *new_object(size_t size, size_t class, void *context)
{
	static struct fi_ops ops = {.size = sizeof ops, .close = close_object};
	struct fid *fid = calloc(1, size);
	if (!fid)
		abort();
	*fid = (struct fid){class, context, &ops};
	return fid;
}

static ssize_t receive(struct fid_ep *ep, void *buffer, size_t len, void *desc, fi_addr_t from,
		       void *context)
{
	posted.buffer = buffer, posted.room = len, posted.context = context;
	return 0;
}

static ssize_t inject(struct fid_ep *ep, const void *buffer, size_t len, fi_addr_t to)
{
	if (len > mtu)
		return -FI_EMSGSIZE;
	if (len > posted.room)
		return -FI_EAGAIN;
	memcpy(posted.buffer, buffer, len);
	arrived = (struct fi_cq_msg_entry){posted.context, FI_MSG | FI_RECV, len};
	posted.room = 0;
	return 0;
}

static ssize_t read_queue(struct fid_cq *cq, void *entry, size_t count)
{
	if (!arrived.flags)
		return -FI_EAGAIN;
	memcpy(entry, &arrived, sizeof arrived);
	arrived.flags = 0;
	return 1;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq,
		      void *context)
{
	static struct fi_ops_cq ops = {.size = sizeof ops, .read = read_queue};
	*cq = new_object(sizeof **cq, FI_CLASS_CQ, context);
	(*cq)->ops = &ops;
	return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
			 void *context)
{
	static struct fi_ops_msg ops = {.size = sizeof ops, .recv = receive, .inject = inject};
	*ep = new_object(sizeof **ep, FI_CLASS_EP, context);
	(*ep)->msg = &ops;
	return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
		       void *context)
{
	static struct fi_ops_domain ops = {
		.size = sizeof ops, .cq_open = open_queue, .endpoint = open_endpoint};
	*domain = new_object(sizeof **domain, FI_CLASS_DOMAIN, context);
	(*domain)->ops = &ops;
	return 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	static struct fi_ops_fabric ops = {.size = sizeof ops, .domain = open_domain};
	*fabric = new_object(sizeof **fabric, FI_CLASS_FABRIC, context);
	(*fabric)->ops = &ops;
	return 0;
}

static int getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
		   const struct fi_info *hints, struct fi_info **list)
{
	if (!strncmp(loop.name, "ofi_", 4))
		return fi_getinfo(version, node, service, flags | CORE_PROVIDERS_ONLY, hints, list);
	const uint64_t caps = FI_MSG | FI_HMEM;
	if (hints && hints->caps & ~caps)
		return -FI_ENODATA;
	struct fi_info *info = *list = fi_allocinfo();
	if (!info)
		return -FI_ENOMEM;
	info->caps = info->tx_attr->caps = info->rx_attr->caps = caps;
	info->ep_attr->type = FI_EP_RDM;
	info->ep_attr->max_msg_size = mtu;
	info->domain_attr->name = strdup(getenv("LOOP_DOMAIN") ?: "self");
	info->fabric_attr->name = strdup("self");
	return 0;
}

static void cleanup(void)
{
	FI_INFO(&loop, FI_LOG_CORE, "cleaned up\n");
}

FI_EXT_INI
{
	loop = (struct fi_provider){.fi_version = FI_VERSION(2, 0), .name = "loop",
				    .getinfo = getinfo, .fabric = open_fabric, .cleanup = cleanup};
	fi_param_define(&loop, "name", FI_PARAM_STRING, "What to be called");
	fi_param_define(&loop, "version", FI_PARAM_INT, "Major version");
	fi_param_define(&loop, "mtu", FI_PARAM_SIZE_T, "Largest message (default: %zu)", mtu);
	char *name = "loop";
	int major = 1;
	fi_param_get_str(&loop, "name", &name);
	fi_param_get_int(&loop, "version", &major);
	fi_param_get_size_t(&loop, "mtu", &mtu);
	loop.name = name;
	loop.version = FI_VERSION(major, 0);

	/* Real plugins call back into the library while they start. */
	struct fi_info *others;
	if (!fi_getinfo(loop.fi_version, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &others))
		fi_freeinfo(others);
	FI_INFO(&loop, FI_LOG_CORE, "started with mtu %zu\n", mtu);
	return &loop;
}
