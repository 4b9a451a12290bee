/* Device memory on connected endpoints and shared receive contexts. */
#include "gpu.h"

static fid_t request;

static void ask_for_connections(struct fi_info *hints)
{
	accept_device_regions(hints);
	hints->ep_attr->type = FI_EP_MSG;
	hints->handle = request;
}

static struct node *open_end(struct fid_eq **eq)
{
	struct node *node = OPEN_NODE(.caps = GPU_CAPS, .edit_hints = ask_for_connections,
				      .host = "127.0.0.1", .disabled = true);
	OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){0}, eq, NULL));
	close_with_node(node, &(*eq)->fid);
	OK(fi_ep_bind(node->ep, &(*eq)->fid, 0));
	return node;
}

static struct fi_info *await_event(struct fid_eq *eq, uint32_t expected)
{
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	RETURNS(RETRY(fi_eq_read(eq, &kind, &entry, sizeof entry, 0)), sizeof entry);
	CHECK_EQ(kind, expected);
	return entry.info;
}

TEST(connected, .providers = IP_PROVIDERS)
{
	struct fid_eq *client_events, *server_events;
	struct fid_pep *listener;
	struct node *client = open_end(&client_events);
	struct name name = {.len = sizeof name.bytes};
	OK(fi_passive_ep(client->fabric, client->info, &listener, NULL));
	OK(fi_pep_bind(listener, &client_events->fid, 0));
	OK(fi_listen(listener));
	OK(fi_getname(&listener->fid, name.bytes, &name.len));
	OK(fi_connect(client->ep, name.bytes, NULL, 0));
	request = await_event(client_events, FI_CONNREQ)->handle;
	struct node *server = open_end(&server_events);
	OK(fi_accept(server->ep, NULL, 0));
	await_event(server_events, FI_CONNECTED);
	await_event(client_events, FI_CONNECTED);
	OK(fi_close(&listener->fid));

	struct memory from = registered(client, DEVICE, MIB), to = registered(server, DEVICE, MIB);
	MOVE(client, &from, server, &to, 8);
	MOVE(client, &from, server, &to, MIB);
	CHECK_RECORD(calls_of("cuMemcpyDtoDAsync_v2") == provider_is("hybrid"));
}

#if ON_CUDA
static void ask_for_sharing(struct fi_info *hints)
{
	accept_device_regions(hints);
	hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
}

TEST(a_members_ban_covers_a_shared_buffer)
{
	need_gdrcopy();
	accept_bans_without_rdma();
	struct node *sender = OPEN_NODE();
	struct node *member = OPEN_NODE(.caps = GPU_CAPS, .edit_hints = ask_for_sharing, .disabled = true);
	struct fid_ep *shared;
	OK(fi_srx_context(member->domain, member->info->rx_attr, &shared, NULL));
	OK(fi_ep_bind(member->ep, &shared->fid, 0));
	OK(fi_enable(member->ep));
	fi_addr_t address = insert_name(sender, name_of(member));
	struct memory to = registered(member, DEVICE, MIB);
	close_with_node(member, &shared->fid);

	for (int permitted = 0; permitted < 2; permitted++) {
		OK(set_flag(&member->ep->fid, FI_OPT_CUDA_API_PERMITTED, permitted));
		long before = forbidden_calls();
		POST(fi_recv(shared, to.bytes, MIB, to.desc, FI_ADDR_UNSPEC, &to));
		POST(fi_send(sender->ep, pattern_of(MIB, permitted), MIB, NULL, address, NULL));
		AWAIT(member, &to);
		AWAIT(sender, NULL);
		CHECK_MEMORY(&to, MIB, permitted);
		CHECK_RECORD((forbidden_calls() > before) == permitted);
	}
}
#endif
