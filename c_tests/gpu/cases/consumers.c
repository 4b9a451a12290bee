/* The hints, registrations and calls of programs that move device memory. */
#include "gpu.h"

#define ONE_SIDED (FI_READ | FI_WRITE | REMOTE_ACCESS)
#define ANYWHERE (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define CONTEXTS (FI_CONTEXT | FI_CONTEXT2)
#define PLUGIN_MR_MODE (FI_MR_LOCAL | FI_MR_HMEM | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

/* One for each protocol. */
static const size_t sizes[] = {8, 12 * KIB, 300 * KIB};
#define LEN (300 * KIB)
#define EACH_SIZE(len) for (const size_t *len = sizes; len < sizes + COUNT_OF(sizes); len++)

static struct consumer {
	uint32_t version;
	uint64_t caps, mode;
	int mr_mode;
	size_t key_size;
	/* An earlier answer, whose names it gives in place of a provider's. */
	const struct fi_info *names;
} consumer;

static void edit_hints(struct fi_info *hints)
{
	hints->mode = consumer.mode;
	hints->domain_attr->mr_mode = consumer.mr_mode;
	hints->domain_attr->mr_key_size = consumer.key_size;
	hints->domain_attr->cq_data_size = 4;
	if (consumer.names) {
		hints->domain_attr->name = strdup(consumer.names->domain_attr->name);
		hints->fabric_attr->name = strdup(consumer.names->fabric_attr->name);
	}
}

#define OPEN_AS(a, b, ...) \
	consumer = (struct consumer){.version = __VA_ARGS__}; \
	OPEN_PAIR(a, b, .version = consumer.version, .caps = consumer.caps | FI_HMEM, .edit_hints = edit_hints)

static struct memory buffer(struct node *node, uint64_t access, uint64_t key)
{
	struct memory memory = allocate(DEVICE, LEN);
	OK(register_as(node, &memory, access, key, 0));
	close_with_node(node, &memory.mr->fid);
	return memory;
}

static void write_and_read_back(struct node *a, struct memory *near, struct node *b, struct memory *far)
{
	EACH_SIZE(len) {
		put_pattern(near, *len, *len);
		POST(fi_write(a->ep, near->bytes, *len, near->desc, b->addr, far->address, far->key, a));
		AWAIT(a, a);
		put_pattern(near, *len, 0);
		POST(fi_read(a->ep, near->bytes, *len, near->desc, b->addr, far->address, far->key, a));
		AWAIT(a, a);
		CHECK_MEMORY(near, *len, *len);
		CHECK_MEMORY(far, *len, *len);
	}
}

TEST(open_mpi)
{
	OPEN_AS(a, b, FI_VERSION(1, 18), FI_MSG | FI_TAGGED | FI_DIRECTED_RECV, CONTEXTS, FI_MR_HMEM | FI_MR_ALLOCATED);
	EACH_SIZE(len) {
		struct memory from = buffer(a, FI_SEND | FI_RECV, 0), to = buffer(b, FI_SEND | FI_RECV, 0);
		MOVE(a, &from, b, &to, *len);
	}
}

#define OPEN_AS_MPICH(a, b) \
	OPEN_AS(a, b, 0, FI_MSG | FI_TAGGED | FI_RMA, CONTEXTS | FI_ASYNC_IOV | FI_RX_CQ_DATA, FI_MR_HMEM | FI_MR_ENDPOINT)

/* It asks only for what a survey has shown, and registers every message with key 0. */
TEST(mpich_sends)
{
	struct fi_info *survey;
	OK(fi_getinfo(FI_VERSION(0, 0), NULL, NULL, 0, NULL, &survey));
	CHECK(survey->caps & FI_HMEM);
	fi_freeinfo(survey);
	OPEN_AS_MPICH(a, b);
	CHECK(!(a->info->mode & FI_RX_CQ_DATA));
	EACH_SIZE(len) {
		struct memory from = buffer(a, REMOTE_ACCESS, 0), to = buffer(b, REMOTE_ACCESS, 0);
		MOVE(a, &from, b, &to, *len);
	}
}

TEST(mpich_injects)
{
	OPEN_AS_MPICH(a, b);
	size_t len = a->info->tx_attr->inject_size;
	struct memory from = allocate(DEVICE, len), to = buffer(b, REMOTE_ACCESS, 0);
	put_pattern(&from, len, 1);
	POST(fi_tinjectdata(a->ep, from.bytes, len, 7, b->addr, 1));
	put_pattern(&from, len, 2);
	POST(fi_trecv(b->ep, to.bytes, len, to.desc, FI_ADDR_UNSPEC, 1, 0, b));
	CHECK_EQ(AWAIT(b, b).data, 7);
	CHECK_MEMORY(&to, len, 1);
}

/* A long active message: plain fi_mr_reg, with a key that a message's region has asked for too. */
TEST(mpich_has_its_peer_read)
{
	OPEN_AS_MPICH(a, b);
	struct memory from = allocate(DEVICE, LEN), to = allocate(DEVICE, LEN);
	buffer(a, REMOTE_ACCESS, 0);
	put_pattern(&from, LEN, 1);
	OK(fi_mr_reg(a->domain, from.bytes, LEN, FI_REMOTE_READ, 0, 0, 0, &from.mr, NULL));
	RETURNS(fi_mr_reg(a->domain, from.bytes, LEN, FI_REMOTE_READ, 0, 0, 0, &to.mr, NULL), -FI_ENOKEY);
	POST(fi_read(b->ep, to.bytes, LEN, NULL, a->addr, 0, fi_mr_key(from.mr), b));
	AWAIT(b, b);
	CHECK_MEMORY(&to, LEN, 1);
	release(&from);
}

TEST(nixl)
{
	OPEN_AS(a, b, FI_VERSION(1, 18), FI_MSG | FI_RMA, FI_CONTEXT, FI_MR_LOCAL | FI_MR_ALLOCATED);
	struct memory near = buffer(a, ONE_SIDED, 0x7f0012340000), far = buffer(b, ONE_SIDED, 0x7f0056780000);
	CHECK_EQ(far.key, 0x7f0056780000);
	write_and_read_back(a, &near, b, &far);
}

TEST(nvshmem)
{
	OPEN_AS(a, b, FI_VERSION(1, 5), FI_RMA | FI_ATOMIC | FI_FENCE, 0, FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT);
	CHECK(a->info->domain_attr->mr_mode & FI_MR_PROV_KEY);
	struct memory near = buffer(a, ONE_SIDED, 0), far = buffer(b, ONE_SIDED, 0), signal = buffer(b, ONE_SIDED, 0);
	uint64_t word = 3;
	write_and_read_back(a, &near, b, &far);
	POST(fi_atomic(a->ep, &word, 1, NULL, b->addr, signal.address, signal.key, FI_UINT64, FI_SUM, a));
	AWAIT(a, a);
	get_bytes(&signal, 0, &word, 8);
	CHECK_EQ(word, 3);
}

TEST(lci)
{
	OPEN_AS(a, b, FI_VERSION(1, 6), FI_MSG | FI_RMA, 0, (PLUGIN_MR_MODE | FI_MR_ENDPOINT) & ~FI_MR_HMEM);
	struct memory near = buffer(a, ALL_ACCESS, 1), far = buffer(b, ALL_ACCESS, 1);
	CHECK(a->info->domain_attr->mr_key_size <= 8);
	write_and_read_back(a, &near, b, &far);
}

/* Where the ban is refused, the plugin has NCCL use host buffers. Other cases cover that refusal. */
static void configure_as_plugin(struct node *node)
{
	OK(set_flag(&node->ep->fid, FI_OPT_SHARED_MEMORY_PERMITTED, false));
	if (provider_is("verbs"))
		OK(set_flag(&node->ep->fid, OPT_API, false));
}

static void open_as_plugin(struct node **nodes)
{
	open_group(nodes, 2, &(struct node_spec){.version = FI_VERSION(1, 20), .caps = consumer.caps,
						 .edit_hints = edit_hints, .before_enable = configure_as_plugin});
}

static const struct consumer plugin = {
	.caps = FI_MSG | FI_RMA | FI_HMEM | ANYWHERE, .mode = CONTEXTS, .mr_mode = PLUGIN_MR_MODE, .key_size = 2};

/* Data comes by a write with immediate data, and is flushed by a small read from the same endpoint. */
TEST(nccl_plugin_rdma_protocol, .providers = NETWORK_PROVIDERS)
{
	struct node *nodes[2];
	consumer = plugin;
	open_as_plugin(nodes);
	struct node *a = nodes[0], *b = nodes[1];
	struct memory from = buffer(a, ALL_ACCESS, 1), to = buffer(b, ALL_ACCESS, 1), flushed = registered(b, HOST, 4);
	size_t key_size = b->info->domain_attr->mr_key_size;
	CHECK(key_size == 8 || to.key >> 8 * key_size == 0);
	EACH_SIZE(len) {
		put_pattern(&from, *len, *len);
		POST(fi_writedata(a->ep, from.bytes, *len, from.desc, 9, b->addr, to.address, to.key, a));
		struct completion arrival = AWAIT(b, NULL);
		CHECK(arrival.data == 9 && arrival.len == *len);
		POST(fi_read(b->ep, flushed.bytes, 4, flushed.desc, b->addr, to.address, to.key, b));
		AWAIT(b, b);
		CHECK_MEMORY(&flushed, 4, *len);
		CHECK_MEMORY(&to, *len, *len);
		AWAIT(a, a);
	}
}

/* It needs exactly one answer, whose writes with data each use up a receive. */
TEST(nccl_plugin_gin, .providers = NETWORK_PROVIDERS)
{
	struct node *nodes[2];
	struct fi_info *answers;
	char receives[2];
	consumer = plugin;
	open_as_plugin(nodes);
	consumer.names = nodes[0]->info;
	consumer.caps |= FI_SOURCE;
	consumer.mode |= FI_RX_CQ_DATA;
	struct fi_info *hints = hints_for(&(struct node_spec){.caps = consumer.caps, .edit_hints = edit_hints});
	free(hints->fabric_attr->prov_name);
	hints->fabric_attr->prov_name = NULL;
	OK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &answers));
	CHECK(!answers->next && answers->mode & FI_RX_CQ_DATA);
	fi_freeinfo(answers);
	fi_freeinfo(hints);

	open_as_plugin(nodes);
	struct node *a = nodes[0], *b = nodes[1];
	struct memory from = buffer(a, ONE_SIDED, 1), to = buffer(b, ONE_SIDED, 1);
	EACH_SIZE(len) {
		put_pattern(&from, *len, *len);
		POST(fi_recv(b->ep, receives, 1, NULL, FI_ADDR_UNSPEC, receives));
		for (int i = 0; i < 2; i++) {
			POST(fi_writedata(a->ep, from.bytes, *len, from.desc, i, b->addr, to.address, to.key, a));
			AWAIT(a, a);
		}
		struct completion first = AWAIT(b, receives);
		CHECK(first.data == 0 && first.flags & FI_REMOTE_WRITE && first.source == a->addr);
		CHECK_MEMORY(&to, *len, *len);
		CHECK(!take_completion(b, ANY_CONTEXT, &first));
		POST(fi_recv(b->ep, receives + 1, 1, NULL, FI_ADDR_UNSPEC, receives + 1));
		CHECK_EQ(AWAIT(b, receives + 1).data, 1);
	}
}
