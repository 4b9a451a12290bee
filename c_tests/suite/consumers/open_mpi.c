/* The hints and calls of Open MPI's ofi MTL (messages) and BTL (one-sided), versions 4.1 and 5.0. */
#include "assembly.h"

#include <strings.h>

static const uint32_t open_mpi_4 = FI_VERSION(1, 5), open_mpi_5 = FI_VERSION(1, 18);

static bool is_excluded(const char *name)
{
	static const char *const prefixes[] = {"shm", "sockets", "tcp", "udp", "rstream", "usnic", "net"};
	for (size_t i = 0; i < COUNT_OF(prefixes); i++)
		if (!strncasecmp(name, prefixes[i], strlen(prefixes[i])))
			return true;
	return false;
}

/* With no setting, the first answer must be one that Open MPI does not pass over. */
static struct fi_info *find(uint32_t version, struct fi_info *hints)
{
	struct fi_info *info;
	unsetenv("FI_PROVIDER");
	hints->fabric_attr->prov_name = "efa";
	RETURNS(fi_getinfo(version, NULL, NULL, 0, hints, &info), -FI_ENODATA);
	hints->fabric_attr->prov_name = NULL;
	OK(fi_getinfo(version, NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
	CHECK(!is_excluded(info->fabric_attr->prov_name));
	return info;
}

static struct assembly open_mtl(uint32_t version)
{
	struct fi_info *hints =
		consumer_hints(FI_TAGGED | FI_DIRECTED_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM);
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->tx_attr->op_flags = hints->rx_attr->op_flags = FI_COMPLETION;
	*hints->domain_attr = (struct fi_domain_attr){
		.threading = FI_THREAD_DOMAIN, .resource_mgmt = FI_RM_ENABLED, .av_type = FI_AV_MAP,
		.cq_data_size = 4};
	if (version == open_mpi_5) {
		hints->caps |= FI_MSG;
		hints->domain_attr->mr_mode = FI_MR_ALLOCATED;
	}
	struct fi_info *info = find(version, hints);
	/* Each leading zero would cost a bit of the communicator's id. */
	CHECK(info->ep_attr->mem_tag_format >> 63);
	struct assembly mtl = assemble(info, (struct assembly_spec){
		.cq = {.size = 100, .format = FI_CQ_FORMAT_TAGGED}, .av_type = FI_AV_MAP,
		.cq_flags = FI_SELECTIVE_COMPLETION});
	fi_freeinfo(info);
	OK(fi_enable(mtl.ep));

	size_t len = 0;
	RETURNS(fi_getname(&mtl.ep->fid, NULL, &len), -FI_ETOOSMALL);
	CHECK(len && len <= FI_NAME_MAX);
	return mtl;
}

/* Far more completions than the queue's size may be waiting. */
static void exchange_messages(struct peer other, void *version)
{
	enum { MESSAGES = 1000 };
	const uint64_t communicator = 0xffffull << 48;
	struct assembly mtl = open_mtl(*(uint32_t *)version);
	fi_addr_t remote = assembly_meet(&mtl, other);
	uint64_t sent[MESSAGES], received[MESSAGES];
	struct fi_context2 context;
	struct fi_msg_tagged probe = {NULL, NULL, 0, FI_ADDR_UNSPEC, 1, 0, &context, 0};
	OK(fi_trecvmsg(mtl.ep, &probe, FI_PEEK | FI_COMPLETION));
	NEXT_ERROR(&mtl, &context, FI_ENOMSG);

	for (uint64_t i = 0; i < MESSAGES; i++) {
		sent[i] = i;
		POST(fi_trecv(mtl.ep, &received[i], 8, NULL, remote, communicator, UINT32_MAX, &received[i]));
		POST(fi_tsenddata(mtl.ep, &sent[i], 8, NULL, 7, remote, communicator | i, &sent[i]));
	}
	for (int i = 0; i < 2 * MESSAGES; i++) {
		struct fi_cq_err_entry entry = NEXT(&mtl, ANY_CONTEXT);
		if (entry.flags & FI_RECV)
			CHECK(entry.data == 7 && entry.tag == (communicator | *(uint64_t *)entry.op_context));
	}
	CHECK(!memcmp(sent, received, sizeof sent));
	serve_until_peer_arrives(&mtl, other);
	OK(fi_av_remove(mtl.av, &remote, 1, 0));
	dismantle(&mtl);
}

static struct assembly open_btl(uint32_t version, struct assembly *mtl)
{
	struct fi_info *hints = consumer_hints(FI_RMA | FI_ATOMIC);
	hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->tx_attr->iov_limit = hints->rx_attr->iov_limit = 1;
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	/* Version 5 offers the BTL what the MTL has open, and adopts whatever comes back. */
	if (version == open_mpi_5) {
		hints->fabric_attr->fabric = mtl->fabric;
		hints->domain_attr->domain = mtl->domain;
	}
	struct fi_info *info = find(version, hints);
	CHECK_EQ(info->domain_attr->mr_mode, 0);
	CHECK(!info->domain_attr->domain || info->domain_attr->domain == mtl->domain);
	struct assembly btl = assemble(info, (struct assembly_spec){
		.cq.format = FI_CQ_FORMAT_CONTEXT, .av_type = FI_AV_MAP, .scalable = true,
		.domain_of = info->domain_attr->domain ? mtl : NULL});
	fi_freeinfo(info);

	/* It takes a scalable endpoint whenever there is one, and gives the receiving side no queue. */
	CHECK(btl.info->domain_attr->max_ep_tx_ctx > 1);
	OK(fi_tx_context(btl.ep, 0, &(struct fi_tx_attr){.op_flags = FI_DELIVERY_COMPLETE}, &btl.tx, NULL));
	OK(fi_rx_context(btl.ep, 0, &(struct fi_rx_attr){0}, &btl.rx, NULL));
	OK(fi_ep_bind(btl.tx, &btl.cq->fid, FI_TRANSMIT));
	OK(fi_enable(btl.tx));
	OK(fi_enable(btl.rx));
	OK(fi_enable(btl.ep));
	return btl;
}

static void access_windows(struct peer other, void *version)
{
	struct assembly mtl = open_mtl(*(uint32_t *)version), btl = open_btl(*(uint32_t *)version, &mtl);
	uint64_t *window = buffer_of(8), own_key = (uintptr_t)window, key;
	struct fid_mr *mr = register_buffer(&btl, window, 8, FI_READ | FI_WRITE | REMOTE_ACCESS, own_key);
	fi_addr_t remote = assembly_meet(&btl, other);
	uint64_t first = 40, two = 2, sum = 42, swapped = 7, old = 0;
	TELL(other, own_key);
	HEAR(other, key);

	POST(fi_write(btl.tx, &first, 8, NULL, remote, 0, key, &first));
	NEXT(&btl, &first);
	POST(fi_fetch_atomic(btl.tx, &two, 1, NULL, &old, NULL, remote, 0, key, FI_UINT64, FI_SUM, &two));
	NEXT(&btl, &two);
	CHECK_EQ(old, first);
	POST(fi_compare_atomic(btl.tx, &swapped, 1, NULL, &sum, NULL, &old, NULL, remote, 0, key,
			       FI_UINT64, FI_CSWAP, &sum));
	NEXT(&btl, &sum);
	CHECK_EQ(old, sum);
	POST(fi_read(btl.tx, &old, 8, NULL, remote, 0, key, &old));
	NEXT(&btl, &old);
	CHECK_EQ(old, swapped);

	serve_until_peer_arrives(&btl, other);
	CHECK_EQ(*window, swapped);
	OK(fi_close(&mr->fid));
	dismantle(&btl);
	dismantle(&mtl);
}

static void on_two_ranks(void (*rank)(struct peer, void *))
{
	uint32_t versions[] = {open_mpi_4, open_mpi_5};
	for (size_t i = 0; i < COUNT_OF(versions); i++) {
		struct peer other = start_peer(rank, &versions[i]);
		rank(other, &versions[i]);
		join_peer(other);
	}
}

TEST(the_mtl_overruns_its_small_queue, .once = true)
{
	on_two_ranks(exchange_messages);
}

TEST(the_btl_opens_beside_the_mtl, .once = true)
{
	on_two_ranks(access_windows);
}
