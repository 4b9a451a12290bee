/* The hints and calls of Mercury 2.4's ofi plugin. */
#include "assembly.h"

#include <netinet/in.h>
#include <poll.h>

enum { MESSAGE_LIMIT = 4096, BULK = 4 << 20, BULK_KEY = 1, CALLS = 3 };

/* Mercury takes only these names, each with one address format and protocol. */
static const struct flavour {
	const char *name;
	uint32_t addr_format, protocol;
	bool blocks;
} tcp = {"tcp", FI_SOCKADDR_IN, FI_PROTO_XNET, true},
  tcp_rxm = {"tcp;ofi_rxm", FI_SOCKADDR_IN, FI_PROTO_RXM, true},
  verbs = {"verbs;ofi_rxm", FI_SOCKADDR_IN, FI_PROTO_RXM, true},
  shm = {"shm", FI_ADDR_STR, FI_PROTO_SHM, false};

struct class {
	struct assembly fi;
	const struct flavour *flavour;
	int wait_fd;
};

/* The server has never heard of a client: the request carries its address. */
struct request {
	struct name origin;
	struct fi_rma_iov bulk;
};

static struct fi_info *find(const struct flavour *flavour, bool listens)
{
	struct fi_info *info, *hints = consumer_hints(FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV);
	hints->mode = FI_ASYNC_IOV | FI_CONTEXT;
	hints->addr_format = flavour->addr_format;
	hints->fabric_attr->prov_name = strdup(flavour->name);
	hints->ep_attr->protocol = flavour->protocol;
	hints->tx_attr->op_flags = FI_INJECT_COMPLETE;
	hints->domain_attr->threading = FI_THREAD_SAFE;
	hints->domain_attr->control_progress = hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
	hints->domain_attr->mr_mode =
		FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_LOCAL | FI_MR_ENDPOINT;
	if (flavour->blocks) {
		hints->caps |= FI_MULTI_RECV;
		hints->tx_attr->size = listens ? 4096 : 512;
		hints->rx_attr->size = 512;
		hints->domain_attr->name = flavour == &verbs ? NULL : strdup("lo");
	}
	OK(fi_getinfo(FI_VERSION(1, 20), NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);

	CHECK(!strcmp(info->fabric_attr->prov_name, flavour->name));
	CHECK_EQ(info->addr_format, flavour->addr_format);
	CHECK(info->domain_attr->mr_key_size <= 8);
	/* Either would switch Mercury to another protocol. */
	CHECK(!(info->caps & (FI_SOURCE_ERR | FI_AV_USER_ID)));
	if (flavour->blocks)
		CHECK_EQ(info->src_addrlen, sizeof(struct sockaddr_in));
	return info;
}

static struct class open_class(const struct flavour *flavour, bool listens)
{
	struct fi_info *info = find(flavour, listens);
	struct fi_cq_attr cq = {.size = 131072, .format = FI_CQ_FORMAT_TAGGED, .flags = FI_AFFINITY,
				.wait_obj = flavour->blocks ? FI_WAIT_FD : FI_WAIT_NONE};
	struct class class = {assemble(info, (struct assembly_spec){.cq = cq}), flavour, -1};
	fi_freeinfo(info);
	if (flavour->blocks) {
		size_t minimum, len = sizeof minimum;
		OK(fi_getopt(&class.fi.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &len));
		minimum = MESSAGE_LIMIT;
		OK(fi_setopt(&class.fi.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, len));
		OK(fi_control(&class.fi.cq->fid, FI_GETWAIT, &class.wait_fd));
	}
	OK(fi_enable(class.fi.ep));
	return class;
}

/* Sleeps whenever fi_trywait allows it, so a missed wake-up is a failure. */
static struct fi_cq_err_entry progress(struct class *class)
{
	struct fi_cq_err_entry entry;
	struct pollfd waiting = {.fd = class->wait_fd, .events = POLLIN};
	struct fid *queue = &class->fi.cq->fid;
	for (double since = 0; !poll_entry(&class->fi, &entry);) {
		keep_waiting(HERE, "a completion", &since, WAIT_SECONDS);
		if (class->flavour->blocks && fi_trywait(class->fi.fabric, &queue, 1) == 0)
			CHECK_EQ(poll(&waiting, 1, (int)scaled(WAIT_SECONDS * 1000)), 1);
	}
	return entry;
}

static struct fi_cq_err_entry finish(struct class *class, void *context, uint64_t kind)
{
	struct fi_cq_err_entry entry = progress(class);
	OK(-entry.err);
	CHECK(entry.op_context == context);
	CHECK_EQ(entry.flags & kind, kind);
	return entry;
}

static void *post_for_requests(struct class *class)
{
	size_t len = (class->flavour->blocks ? 64 : 1) * MESSAGE_LIMIT;
	struct iovec segment = {buffer_of(len), len};
	struct fi_msg message = {&segment, NULL, 1, FI_ADDR_UNSPEC, segment.iov_base, 0};
	OK(fi_recvmsg(class->fi.ep, &message, class->flavour->blocks ? FI_MULTI_RECV : 0));
	return segment.iov_base;
}

static void move_bulk(struct class *class, bool pull, void *local, fi_addr_t client,
		      struct fi_rma_iov remote)
{
	struct iovec segment = {local, BULK};
	struct fi_msg_rma message = {&segment, NULL, 1, client, &remote, 1, local, 0};
	POST(pull ? fi_readmsg(class->fi.ep, &message, FI_COMPLETION) :
		    fi_writemsg(class->fi.ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
	finish(class, local, FI_RMA);
}

/* Each call pulls the client's buffer, pushes another back, and forgets the client. */
static void serve(struct peer parent, void *flavour)
{
	struct class class = open_class(flavour, true);
	struct name name = assembly_name(&class.fi);
	void *posted = post_for_requests(&class);
	char *bulk = buffer_of(BULK);
	TELL(parent, name);
	for (uint64_t tag = 1; tag <= CALLS; tag++) {
		struct fi_cq_err_entry arrival = finish(&class, posted, FI_RECV | FI_REMOTE_CQ_DATA);
		struct request request;
		CHECK_EQ(arrival.data, tag);
		CHECK_EQ(arrival.len, sizeof request);
		memcpy(&request, class.flavour->blocks ? arrival.buf : posted, sizeof request);
		if (!class.flavour->blocks)
			posted = post_for_requests(&class);

		fi_addr_t client = assembly_insert(&class.fi, request.origin);
		move_bulk(&class, true, bulk, client, request.bulk);
		CHECK_PATTERN(bulk, BULK, tag);
		fill_pattern(bulk, BULK, tag + 1);
		move_bulk(&class, false, bulk, client, request.bulk);
		POST(fi_tsend(class.fi.ep, &tag, sizeof tag, NULL, client, tag, &tag));
		finish(&class, &tag, FI_SEND);
		OK(fi_av_remove(class.fi.av, &client, 1, 0));
	}
	/* Mercury frees a multi-receive buffer only when its cancellation has the flag. */
	OK(fi_cancel(&class.fi.ep->fid, posted));
	CHECK_EQ(NEXT_ERROR(&class.fi, posted, FI_ECANCELED).flags & FI_MULTI_RECV,
		 class.flavour->blocks ? FI_MULTI_RECV : 0);
	dismantle(&class.fi);
}

/* A URI is what follows "://" in the text of an address; on shm it must lead back to the name. */
static fi_addr_t look_up(struct class *class, struct peer server)
{
	struct name name;
	char text[128], host[32];
	size_t len = sizeof text;
	HEAR(server, name);
	CHECK(fi_av_straddr(class->fi.av, name.bytes, text, &len));
	snprintf(host, sizeof host, "://%s:", local_host());
	CHECK_CONTAINS(text, class->flavour->blocks ? host : "fi_shm://");
	CHECK(class->flavour->blocks || !strcmp(text, name.bytes));
	return assembly_insert(&class->fi, name);
}

static void call_server(const struct flavour *flavour)
{
	struct peer server = start_peer(serve, (void *)flavour);
	struct class class = open_class(flavour, false);
	fi_addr_t target = look_up(&class, server);
	char *bulk = pattern_of(BULK, 1);
	struct fid_mr *mr =
		register_buffer(&class.fi, bulk, BULK, FI_READ | FI_WRITE | REMOTE_ACCESS, BULK_KEY);
	/* As libfabric's does, verbs;ofi_rxm takes up the offer of its own keys and virtual addresses. */
	int mode = class.fi.info->domain_attr->mr_mode;
	CHECK_EQ(mode, flavour == &verbs ? FI_MR_VIRT_ADDR | FI_MR_PROV_KEY : 0);
	struct request request = {assembly_name(&class.fi),
				  {mode & FI_MR_VIRT_ADDR ? (uintptr_t)bulk : 0, BULK, fi_mr_key(mr)}};
	for (uint64_t tag = 1, reply = 0; tag <= CALLS; tag++) {
		OK(fi_trecv(class.fi.ep, &reply, sizeof reply, NULL, target, tag, 0, &reply));
		POST(fi_senddata(class.fi.ep, &request, sizeof request, NULL, tag, target, &request));
		finish(&class, &request, FI_SEND);
		finish(&class, &reply, FI_RECV);
		CHECK_EQ(reply, tag);
		CHECK_PATTERN(bulk, BULK, tag + 1);
	}
	join_peer(server);
	OK(fi_close(&mr->fid));
	dismantle(&class.fi);
}

static const struct flavour *flavour_under_test(void)
{
	return provider_is("tcp") ? &tcp : provider_is("shm") ? &shm : &verbs;
}

TEST(calls_with_bulk_data, .providers = "tcp shm verbs")
{
	call_server(flavour_under_test());
}

TEST(calls_under_the_layered_name, ONLY_ON("tcp", "it names its provider"))
{
	call_server(&tcp_rxm);
}

TEST(calls_over_shared_memory_beneath_tcp, ONLY_ON("tcp", "it names its provider"))
{
	setenv("FI_TCP_SHM", "1", 1);
	call_server(&tcp);
}

static void take_a_request_and_wait(struct peer parent, void *flavour)
{
	struct class class = open_class(flavour, true);
	struct name name = assembly_name(&class.fi);
	TELL(parent, name);
	finish(&class, post_for_requests(&class), FI_RECV);
	serve_until_peer_arrives(&class.fi, parent);
	pause();
}

/* Mercury cancels whatever is pending, ignores the result, and then hears only of success or
 * FI_ECANCELED. */
TEST(a_call_to_a_killed_server_ends_once, .providers = "tcp shm verbs")
{
	const struct flavour *flavour = flavour_under_test();
	struct peer server = start_peer(take_a_request_and_wait, (void *)flavour);
	struct class class = open_class(flavour, false);
	fi_addr_t target = look_up(&class, server);
	uint64_t request = 0, reply;
	OK(fi_trecv(class.fi.ep, &reply, sizeof reply, NULL, target, 1, 0, &reply));
	POST(fi_senddata(class.fi.ep, &request, sizeof request, NULL, 1, target, &request));
	finish(&class, &request, FI_SEND);
	serve_until_peer_arrives(&class.fi, server);
	kill_peer(server);

	/* The loss is noticed, and the receive fails, before Mercury gives up on it. */
	WAIT_UNTIL(fi_cq_read(class.fi.cq, NULL, 0) == -FI_EAVAIL);
	fi_cancel(&class.fi.ep->fid, &reply);
	struct fi_cq_err_entry entry = NEXT_ERROR(&class.fi, &reply, FI_ECANCELED);
	CHECK(fi_cq_strerror(class.fi.cq, entry.prov_errno, entry.err_data, NULL, 0));
	CHECK(!poll_entry(&class.fi, &entry));
	dismantle(&class.fi);
}
