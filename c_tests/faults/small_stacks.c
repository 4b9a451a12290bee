/* User-level threads get 16 KiB of stack. An unoptimised build needs far more, so the suite
 * `fast-path` asks for this case by name. */
#include "../suite/endpoints/connection.h"
#include "support.h"

#include <rdma/fi_collective.h>
#include <ucontext.h>

/* The rest is for the program's own frames. */
#define BUDGET (12 * KIB)
#define CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_COLLECTIVE)

static struct node *pair[2];
static struct fid_eq *events[2];

static void discover(void)
{
	struct fi_info *all;
	struct fi_param *parameters;
	int count;
	OK(fi_getinfo(fi_version(), NULL, NULL, 0, NULL, &all));
	struct fi_info *named;
	OK(fi_getinfo(fi_version(), "localhost", "4000", 0, NULL, &named));
	fi_freeinfo(named);
	CHECK_CONTAINS(fi_tostr(all, FI_TYPE_INFO), "fi_domain_attr");
	fi_freeinfo(fi_dupinfo(all));
	fi_freeinfo(all);
	OK(fi_getparams(&parameters, &count));
	fi_freeparams(parameters);
}

static void bind_events(struct node *node)
{
	struct fid_eq **eq = &events[events[0] != NULL];
	OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){0}, eq, NULL));
	OK(fi_ep_bind(node->ep, &(*eq)->fid, 0));
	close_with_node(node, &(*eq)->fid);
}

static void open_endpoints(void)
{
	open_group(pair, 2,
		   &(struct node_spec){.caps = CAPS, .wait = FI_WAIT_FD, .before_enable = bind_events});
}

static void send_messages(void)
{
	FOR_SOME_SIZES(len)
		TRANSFER(pair[0], pair[1], len);
}

static void access_memory(void)
{
	struct node *a = pair[0];
	struct region region = new_region(pair[1], 8 * MIB, REMOTE_ACCESS);
	char *bytes = buffer_of(8 * MIB);
	for (size_t len = 8; len <= 8 * MIB; len *= 32) {
		POST(rma_write(a, 1, bytes, len, region.address, region.key, 0));
		AWAIT(a, bytes);
		POST(rma_read(a, 1, bytes, len, region.address, region.key, 0));
		AWAIT(a, bytes);
	}
	for (size_t count = 1; count <= 64; count *= 64) {
		POST(fi_fetch_atomic(a->ep, bytes, count, NULL, bytes + MIB, NULL, 1, region.address,
				     region.key, FI_LONG_DOUBLE_COMPLEX, FI_PROD, bytes));
		AWAIT(a, bytes);
	}
}

static void reduce(void)
{
	struct fi_av_set_attr all = {.start_addr = 0, .end_addr = 1, .stride = 1};
	static double in[2] = {1, 2}, out[2];
	struct fid_mc *groups[2];
	struct fi_eq_entry entry;
	uint32_t kind;
	for (int i = 0; i < 2; i++) {
		struct fid_av_set *set;
		OK(fi_av_set(pair[i]->av, &all, &set, NULL));
		OK(fi_join_collective(pair[i]->ep, FI_ADDR_NOTAVAIL, set, 0, &groups[i], NULL));
		OK(fi_close(&set->fid));
	}
	for (int i = 0; i < 2; i++) {
		RETURNS(RETRY(fi_eq_read(events[i], &kind, &entry, sizeof entry, 0)), sizeof entry);
		POST(fi_allreduce(pair[i]->ep, &in[i], 1, NULL, &out[i], NULL, fi_mc_addr(groups[i]),
				  FI_DOUBLE, FI_SUM, 0, &out[i]));
	}
	for (int i = 0; i < 2; i++)
		AWAIT(pair[i], &out[i]);
	for (int i = 0; i < 2; i++)
		OK(fi_close(&groups[i]->fid));
	CHECK(out[0] == 3 && out[1] == 3);
}

static void block(void)
{
	struct fi_cq_tagged_entry entry;
	struct fid *queue = &pair[0]->rx_cq->fid;
	RETURNS(fi_cq_sread(pair[0]->rx_cq, &entry, 1, NULL, 5), -FI_EAGAIN);
	OK(RETRY(fi_trywait(pair[0]->fabric, &queue, 1)));
}

static void share_a_vector(void)
{
	struct fid_av *vector;
	OK(fi_av_open(pair[0]->domain, &(struct fi_av_attr){.name = "small stack"}, &vector, NULL));
	OK(fi_close(&vector->fid));
}

static void open_scalable(void)
{
	struct fid_ep *scalable, *context;
	bool has_one_shard;
	pair[0]->info->ep_attr->tx_ctx_cnt = 2;
	OK(fi_scalable_ep(pair[0]->domain, pair[0]->info, &scalable, NULL));
	pair[0]->info->ep_attr->tx_ctx_cnt = 1;
	OK(fi_getopt(&scalable->fid, FI_OPT_ENDPOINT, FI_OPT_FIREWALL_ADDR, &has_one_shard, &(size_t){sizeof(bool)}));
	CHECK_EQ(has_one_shard, provider_is("verbs"));
	OK(fi_tx_context(scalable, 0, NULL, &context, NULL));
	OK(fi_close(&context->fid));
	OK(fi_close(&scalable->fid));
	OK(fi_srx_context(pair[0]->domain, pair[0]->info->rx_attr, &context, NULL));
	OK(fi_close(&context->fid));
}

static void connect_and_send(void)
{
	if (provider_is("shm"))
		return;
	CONNECT(client, server);
	check_transfer(HERE, client.node, FI_ADDR_UNSPEC, server.node, MIB);
	OK(fi_shutdown(client.ep, 0));
	AWAIT_EVENT(server.eq, FI_SHUTDOWN);
}

static size_t stack_for(void (*step)(void))
{
	enum { PAINT = 0xa7 };
	static unsigned char stack[256 * KIB];
	static ucontext_t caller, callee;
	size_t unused = 0;
	SYSTEM(getcontext(&callee));
	callee.uc_stack = (stack_t){.ss_sp = memset(stack, PAINT, sizeof stack), .ss_size = sizeof stack};
	callee.uc_link = &caller;
	makecontext(&callee, step, 0);
	SYSTEM(swapcontext(&caller, &callee));
	while (stack[unused] == PAINT)
		unused++;
	return sizeof stack - unused;
}

#define STEP(function) {#function, function}

TEST(every_call_leaves_room, .on_request = true)
{
	const struct {
		const char *name;
		void (*run)(void);
	} steps[] = {STEP(discover), STEP(open_endpoints), STEP(send_messages), STEP(access_memory),
		     STEP(reduce), STEP(block), STEP(share_a_vector), STEP(open_scalable),
		     STEP(connect_and_send), STEP(close_all_nodes)};
	size_t most = 0;
	/* Before fi_getinfo, which reads the environment. */
	setenv("FI_SEP_SHARDS", "2", 1);
	for (size_t i = 0; i < COUNT_OF(steps); i++) {
		size_t used = stack_for(steps[i].run);
		printf("%s: %zu bytes\n", steps[i].name, used);
		most = used > most ? used : most;
	}
	note("the deepest took %zu bytes", most);
	CHECK(most <= BUDGET);
}
