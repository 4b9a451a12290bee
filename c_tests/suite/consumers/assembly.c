#include "assembly.h"

#include <poll.h>

struct fi_info *consumer_hints(uint64_t caps)
{
	struct fi_info *hints = fi_allocinfo();
	CHECK(hints);
	hints->caps = caps;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	return hints;
}

struct assembly assemble(const struct fi_info *info, struct assembly_spec spec)
{
	struct assembly made = spec.domain_of ? *spec.domain_of : (struct assembly){0};
	struct fi_av_attr av_attr = {.type = spec.av_type, .rx_ctx_bits = spec.scalable ? 8 : 0};
	CHECK(made.info = fi_dupinfo(info));
	made.owns_domain = !spec.domain_of;
	made.owns_queue = !spec.share_queue;
	if (made.owns_domain) {
		OK(fi_fabric(made.info->fabric_attr, &made.fabric, NULL));
		OK(fi_domain(made.fabric, made.info, &made.domain, NULL));
	}
	if (made.owns_queue)
		OK(fi_cq_open(made.domain, &spec.cq, &made.cq, NULL));
	OK(fi_av_open(made.domain, &av_attr, &made.av, NULL));
	if (spec.scalable) {
		made.info->ep_attr->tx_ctx_cnt = made.info->ep_attr->rx_ctx_cnt = 1;
		OK(fi_scalable_ep(made.domain, made.info, &made.ep, NULL));
		OK(fi_scalable_ep_bind(made.ep, &made.av->fid, 0));
		return made;
	}
	OK(fi_endpoint(made.domain, made.info, &made.ep, NULL));
	OK(fi_ep_bind(made.ep, &made.cq->fid, FI_TRANSMIT | FI_RECV | spec.cq_flags));
	OK(fi_ep_bind(made.ep, &made.av->fid, 0));
	return made;
}

void close_endpoint(struct assembly *assembly)
{
	struct fid_ep *parts[] = {assembly->tx, assembly->rx, assembly->ep};
	for (size_t i = 0; i < COUNT_OF(parts); i++)
		if (parts[i])
			OK(fi_close(&parts[i]->fid));
	assembly->tx = assembly->rx = assembly->ep = NULL;
}

void dismantle(struct assembly *assembly)
{
	close_endpoint(assembly);
	OK(fi_close(&assembly->av->fid));
	if (assembly->owns_queue)
		OK(fi_close(&assembly->cq->fid));
	if (assembly->owns_domain) {
		OK(fi_close(&assembly->domain->fid));
		OK(fi_close(&assembly->fabric->fid));
	}
	fi_freeinfo(assembly->info);
}

struct name assembly_name(struct assembly *assembly)
{
	return name_of(&(struct node){.ep = assembly->ep});
}

fi_addr_t assembly_insert(struct assembly *assembly, struct name name)
{
	return insert_name(&(struct node){.av = assembly->av}, name);
}

fi_addr_t assembly_meet(struct assembly *assembly, struct peer peer)
{
	return meet(peer, &(struct node){.ep = assembly->ep, .av = assembly->av});
}

bool poll_entry(struct assembly *assembly, struct fi_cq_err_entry *entry)
{
	/* Every format is a prefix of the error entry. */
	*entry = (struct fi_cq_err_entry){0};
	ssize_t count = fi_cq_read(assembly->cq, entry, 1);
	if (count == -FI_EAGAIN)
		return false;
	RETURNS(count == -FI_EAVAIL ? fi_cq_readerr(assembly->cq, entry, 0) : count, 1);
	return true;
}

struct fi_cq_err_entry next_entry(const char *where, struct assembly *assembly, void *context,
				  int err)
{
	struct fi_cq_err_entry entry;
	for (double since = 0; !poll_entry(assembly, &entry);)
		keep_waiting(where, "a completion", &since, WAIT_SECONDS);
	check_result(where, "the operation", -entry.err, -err);
	if (context != ANY_CONTEXT)
		check_equal(where, "the context", (intptr_t)entry.op_context, (intptr_t)context);
	return entry;
}

void serve_until_peer_arrives(struct assembly *assembly, struct peer peer)
{
	struct fi_cq_err_entry entry;
	struct pollfd channel = {.fd = peer.channel, .events = POLLIN};
	char token = 0;
	TELL(peer, token);
	WAIT_UNTIL((CHECK(!poll_entry(assembly, &entry)), poll(&channel, 1, 0) > 0));
	HEAR(peer, token);
}

struct fid_mr *register_buffer(struct assembly *assembly, void *buffer, size_t len,
			       uint64_t access, uint64_t key)
{
	struct iovec segment = {buffer, len};
	struct fi_mr_attr attr = {
		.mr_iov = &segment, .iov_count = 1, .access = access, .requested_key = key};
	struct fid_mr *mr;
	OK(fi_mr_regattr(assembly->domain, &attr, 0, &mr));
	if (!(assembly->info->domain_attr->mr_mode & FI_MR_PROV_KEY))
		CHECK_EQ(fi_mr_key(mr), key);
	return mr;
}
