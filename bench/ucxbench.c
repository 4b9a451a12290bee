/* ucxbench lat|rate|bw|count N: fibench's tests of those names, through UCX's own tagged calls.
 * UCX_TLS chooses the transport. Prints "VALUE UNIT".
 */
#include <ucp/api/ucp.h>

#include "tagged.h"

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h peer;
static long completed;

static void check(ucs_status_t status)
{
	if (status != UCS_OK)
		DIE("UCX failed: %s", ucs_status_string(status));
}

static void on_done(void *request, ucs_status_t status, void *unused)
{
	(void)unused;
	check(status);
	ucp_request_free(request);
	completed++;
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
			void *unused)
{
	(void)info;
	on_done(request, status, unused);
}

/* With FAST_CMPL, which Open MPI's MPI_Send sets too, UCX is quicker at middling sizes. */
static const ucp_request_param_t SENDING = {
	.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_FAST_CMPL,
	.cb.send = on_done,
};
static const ucp_request_param_t RECEIVING = {
	.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK,
	.cb.recv = on_received,
};

/* An operation that finishes at once has no request and no callback. */
static bool is_pending(ucs_status_ptr_t request)
{
	if (UCS_PTR_IS_ERR(request))
		check(UCS_PTR_STATUS(request));
	return request;
}

static long send_tagged(const void *buf, size_t len, uint64_t tag)
{
	return is_pending(ucp_tag_send_nbx(peer, buf, len, tag, &SENDING));
}

static void post_receive(void *buf, size_t len, uint64_t tag)
{
	if (!is_pending(ucp_tag_recv_nbx(worker, buf, len, tag, UINT64_MAX, &RECEIVING)))
		completed++;
}

static void drive(void)
{
	ucp_worker_progress(worker);
}

static void complete(long count)
{
	while (completed < count)
		drive();
	completed -= count;
}

static bool agree(bool verdict)
{
	barrier();
	return first_ranks_verdict(verdict);
}

static void connect_workers(void)
{
	ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
	ucp_worker_params_t threading = {
		.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
		.thread_mode = UCS_THREAD_MODE_SINGLE,
	};
	check(ucp_init(&features, NULL, &context));
	check(ucp_worker_create(context, &threading, &worker));

	char mine[PAGE] = {0}, theirs[PAGE];
	ucp_worker_attr_t name = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
	check(ucp_worker_query(worker, &name));
	if (name.address_length > sizeof mine)
		DIE("the worker's address is too long");
	swap(memcpy(mine, name.address, name.address_length), theirs, sizeof mine);
	ucp_worker_release_address(worker, name.address);
	ucp_ep_params_t remote = {
		.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
		.address = (void *)theirs,
	};
	check(ucp_ep_create(worker, &remote, &peer));
}

int main(int argc, char **argv)
{
	const char *name = argc == 3 ? argv[1] : "";
	double (*test)(long) = is(name, "lat")			  ? ping_pong :
			       is(name, "rate") || is(name, "bw") ? stream :
								    NULL;
	bool counts = is(name, "count");
	if (!(test || counts) || !(size = strtoul(argv[2], NULL, 0)))
		DIE("usage: ucxbench lat|rate|bw|count N");
	split();
	out = filled_pages(size, 1);
	in = filled_pages(size, 1);
	connect_workers();
	prove_library();
	double each = test ? measure(test, agree) : 0;
	if (counts)
		count_ping_pong();
	else if (!rank)
		report_messages(name, size, each);

	complete(is_pending(ucp_ep_close_nbx(peer, &SENDING)));
	barrier();
	ucp_worker_destroy(worker);
	ucp_cleanup(context);
	await_dependants();
	return EXIT_SUCCESS;
}
