#include "gpu.h"

void accept_device_regions(struct fi_info *hints)
{
	hints->domain_attr->mr_mode |= FI_MR_HMEM;
}

struct memory allocate(enum kind kind, size_t len)
{
	return allocate_on(0, kind, len);
}

struct memory zeroed(struct memory memory)
{
	void *zeros = calloc(memory.len, 1);
	put_bytes(&memory, 0, zeros, memory.len);
	free(zeros);
	return memory;
}

void release(struct memory *memory)
{
	OK(fi_close(&memory->mr->fid));
	free_on_device(memory);
}

int try_register(struct node *node, struct memory *memory, uint64_t flags)
{
	static uint64_t next_key = 0x6770;
	return register_as(node, memory, ALL_ACCESS, next_key++, flags);
}

int register_as(struct node *node, struct memory *memory, uint64_t access, uint64_t key, uint64_t flags)
{
	struct iovec range = {memory->bytes, memory->len};
	struct fi_mr_attr attr = {
		.mr_iov = &range,
		.iov_count = 1,
		.access = access,
		.requested_key = key,
		.iface = memory->kind == HOST ? FI_HMEM_SYSTEM : IFACE,
		.device.cuda = memory->device,
	};
	int result = fi_mr_regattr(node->domain, &attr, flags, &memory->mr);
	if (result)
		return result;
	memory->desc = fi_mr_desc(memory->mr);
	memory->key = fi_mr_key(memory->mr);
	if (node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
		memory->address = (uintptr_t)memory->bytes;
	return 0;
}

struct memory registered(struct node *node, enum kind kind, size_t len)
{
	struct memory memory = allocate(kind, len);
	OK(try_register(node, &memory, 0));
	close_with_node(node, &memory.mr->fid);
	return memory;
}

void put_pattern(const struct memory *memory, size_t len, uint64_t seed)
{
	char *pattern = malloc(len + 1);
	fill_pattern(pattern, len, seed);
	put_bytes(memory, 0, pattern, len);
	free(pattern);
}

void check_memory(const char *where, const struct memory *memory, size_t len, uint64_t seed)
{
	char *bytes = malloc(len + 1);
	get_bytes(memory, 0, bytes, len);
	check_pattern(where, bytes, len, seed);
	free(bytes);
}

void post_move(struct node *a, struct memory *from, struct node *b, struct memory *to, size_t len)
{
	POST(fi_trecv(b->ep, to->bytes, to->len, to->desc, FI_ADDR_UNSPEC, 1, 0, to));
	POST(fi_tsend(a->ep, from->bytes, len, from->desc, b->addr, 1, from));
}

void move(const char *where, struct node *a, struct memory *from, struct node *b, struct memory *to,
	  size_t len)
{
	static uint64_t seed;
	put_pattern(from, len, ++seed);
	post_move(a, from, b, to, len);
	check_equal(where, "the length", await_at(where, b, to, 0).len, len);
	check_memory(where, to, len, seed);
	await_at(where, a, from, 0);
}

static int level_of(struct fid *object)
{
	return object->fclass == FI_CLASS_DOMAIN ? FI_OPT_DOMAIN : FI_OPT_ENDPOINT;
}

int set_flag(struct fid *object, int option, bool value)
{
	return fi_setopt(object, level_of(object), option, &value, sizeof value);
}

int set_p2p(struct fid *object, int value)
{
	return fi_setopt(object, level_of(object), FI_OPT_FI_HMEM_P2P, &value, sizeof value);
}

struct fid_hmem *open_hmem(void)
{
	struct fid *fid;
	OK(fi_open(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), "hmem", NULL, 0, 0, &fid, NULL));
	return container_of(fid, struct fid_hmem, fid);
}

struct fi_hmem_caps device_caps(void)
{
	struct fi_hmem_caps caps = {.size = sizeof caps};
	struct fid_hmem *hmem = open_hmem();
	OK(fi_hmem_query(hmem, IFACE, &caps));
	OK(fi_close(&hmem->fid));
	return caps;
}

void need_standin(void)
{
	if (!standin_calls)
		skip("needs the stand-in driver");
}

void need_gdrcopy(void)
{
	if (!device_caps().mapped_copy)
		skip("needs GDRCopy");
}

long calls_of(const char *function)
{
	return standin_calls ? standin_calls(function) : 0;
}

long forbidden_calls(void)
{
	return standin_calls ? standin_forbidden_calls() : 0;
}

void need_double(void)
{
	if (!&gpu_nic_dmabufs)
		skip("needs gpu_nic.so in LD_PRELOAD");
}

void accept_bans_without_rdma(void)
{
	OK(fi_param_set_bool(NULL, "hmem_ban_without_rdma", true));
}

void stage_everything(void)
{
	need_standin();
	OK(fi_param_set_bool(NULL, "hmem_cuda_use_gdrcopy", false));
	OK(fi_param_set(NULL, "hmem_p2p", "disabled"));
}

struct completion await_in_steps(struct node *node, void *context)
{
	struct completion entry;
	WAIT_UNTIL((standin_end_copies(), take_completion(node, context, &entry)));
	CHECK_EQ(entry.err, 0);
	return entry;
}
