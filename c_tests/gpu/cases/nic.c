/* How device memory reaches an RDMA device. These need doubles/gpu_nic.c: make test-verbs. */
#include "gpu.h"

#include <sys/mount.h>
#include <sys/stat.h>

#define VERBS .providers = "verbs"
#define EXPORT "cuMemGetHandleForAddressRange"

enum { LEN = 128 * KIB, OFFSET = 1000 };

/* Moves device memory by a message, a write and a read, with one option of both domains off. */
static void move_without(int option, long dmabufs, long peer_memory)
{
	need_double();
	OPEN_PAIR(a, b, WITH_GPU);
	for (struct node *node = a; node; node = node == a ? b : NULL)
		OK(option == FI_OPT_FI_HMEM_P2P ? set_p2p(&node->domain->fid, FI_HMEM_P2P_DISABLED) :
						  set_flag(&node->domain->fid, option, false));
	struct memory near = registered(a, DEVICE, 2 * LEN), far = registered(b, DEVICE, 2 * LEN);
	char *seen = buffer_of(LEN);
	long before = forbidden_calls(), exports = calls_of(EXPORT), registrations = gpu_nic_dmabufs;

	MOVE(a, &near, b, &far, LEN);
	put_pattern(&near, LEN, 2);
	POST(fi_write(a->ep, near.bytes, LEN, near.desc, b->addr, far.address + OFFSET, far.key, a));
	AWAIT(a, a);
	POST(fi_read(a->ep, near.bytes + LEN, LEN, near.desc, b->addr, far.address + OFFSET, far.key, a));
	AWAIT(a, a);
	get_bytes(&far, OFFSET, seen, LEN);
	CHECK_PATTERN(seen, LEN, 2);
	get_bytes(&near, LEN, seen, LEN);
	CHECK_PATTERN(seen, LEN, 2);

	CHECK_EQ(gpu_nic_dmabufs - registrations, dmabufs);
	CHECK_EQ(gpu_nic_peer_memory, peer_memory);
	CHECK_EQ(calls_of(EXPORT), exports);
	CHECK_EQ(forbidden_calls() == before, dmabufs > 0);
}

TEST(dmabuf_serves_a_ban_on_driver_calls, VERBS)
{
	/* One for each region, and one for the peer to write into the initiator's. With no GDRCopy, each
	 * endpoint also registers its region for the card's own copies. */
	move_without(OPT_API, ON_CUDA ? 3 : 5, 0);
}

/* The guest has no peer-memory module, so the attempt to keep the initiator's region fails. So does
 * that of each transfer, and the data is staged. */
TEST(without_dmabuf_peer_memory_is_tried_and_then_a_copy, VERBS)
{
	move_without(OPT_DMABUF, 0, ON_CUDA ? 4 : 0);
}

static void choose_keys(struct fi_info *hints)
{
	hints->domain_attr->mr_mode = FI_MR_HMEM;
}

TEST(a_region_stays_registered_unless_it_is_only_for_a_descriptor, VERBS)
{
	need_double();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, HOST, LEN);
	for (int is_mpichs = 0; is_mpichs < 2; is_mpichs++) {
		struct node *receiver = b;
		if (is_mpichs) {
			receiver = OPEN_NODE(.caps = FI_TAGGED | FI_HMEM, .edit_hints = choose_keys);
			receiver->addr = insert_name(a, name_of(receiver));
		}
		struct memory to = allocate(DEVICE, LEN);
		OK(register_as(receiver, &to, REMOTE_ACCESS, 0, 0));
		MOVE(a, &from, receiver, &to, LEN);
		long before = gpu_nic_dmabufs, exports = calls_of(EXPORT);
		MOVE(a, &from, receiver, &to, LEN);
		CHECK_EQ(gpu_nic_dmabufs - before, is_mpichs);
		CHECK_EQ(calls_of(EXPORT) - exports, is_mpichs);
		release(&to);
	}
}

TEST(the_programs_own_dmabuf_is_used, VERBS)
{
	need_double();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, HOST, LEN), to = allocate(DEVICE, LEN);
	struct fi_mr_dmabuf dmabuf = {.len = LEN};
	struct fi_mr_attr attr = {.dmabuf = &dmabuf, .iov_count = 1, .access = FI_RECV, .iface = IFACE};
	dmabuf.fd = export_dmabuf(&to, &dmabuf.offset);
	dmabuf.base_addr = to.bytes - dmabuf.offset;
	OK(fi_mr_regattr(b->domain, &attr, FI_MR_DMABUF, &to.mr));
	close(dmabuf.fd);
	to.desc = fi_mr_desc(to.mr);
	MOVE(a, &from, b, &to, LEN);
	CHECK(gpu_nic_dmabufs > 0 && calls_of(EXPORT) == 0);
	release(&to);
}

/* NCCL flushes by such a read. Only the card that wrote the data is sure to see it. */
TEST(a_small_read_follows_the_cards_writes, VERBS)
{
	need_double();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, HOST, LEN), to = registered(b, DEVICE, LEN), seen = registered(b, HOST, 8);
	struct stat file;
	uint64_t offset;
	SYSTEM(fstat(export_dmabuf(&to, &offset), &file));
	gpu_nic_holds_writes_to = file.st_ino;
	put_pattern(&from, LEN, 1);
	POST(fi_write(a->ep, from.bytes, LEN, from.desc, b->addr, to.address, to.key, a));
	AWAIT(a, a);
	get_bytes(&to, 0, seen.bytes, 8);
	CHECK_FILLED(seen.bytes, 8, 0);
	POST(fi_read(b->ep, seen.bytes, 8, seen.desc, b->addr, to.address, to.key, b));
	AWAIT(b, b);
	CHECK_MEMORY(&seen, 8, 1);
}

/* GDRCopy promises a running kernel no order. */
TEST(under_an_endpoints_ban_only_the_card_writes, VERBS)
{
	need_double();
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, HOST, LEN), to = registered(b, DEVICE, LEN);
	OK(set_flag(&b->ep->fid, OPT_API, false));
	long before = forbidden_calls(), exports = calls_of(EXPORT);
	for (size_t len = 8; len <= LEN; len *= 16)
		MOVE(a, &from, b, &to, len);
	CHECK(forbidden_calls() == before && calls_of(EXPORT) == exports);
	CHECK_EQ(calls_of("gdr_copy_to_mapping"), 0);
	RETURNS(set_p2p(&b->ep->fid, FI_HMEM_P2P_DISABLED), -FI_EOPNOTSUPP);
}

#if ON_CUDA
/* The kernel could register the blank pages that hold the GPU's addresses, to be read only. */
TEST(with_no_peer_memory_module_the_card_reads_nothing_in_place_of_device_memory, VERBS)
{
	OK(fi_param_set_bool(NULL, "hmem_cuda_use_dmabuf", false));
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory from = registered(a, DEVICE, LEN), to = registered(b, HOST, LEN);
	MOVE(a, &from, b, &to, LEN);
	put_pattern(&from, LEN, 2);
	POST(fi_read(b->ep, to.bytes, LEN, to.desc, a->addr, from.address, from.key, b));
	AWAIT(b, b);
	CHECK_MEMORY(&to, LEN, 2);
}

TEST(without_peer_to_peer_the_card_gets_no_device_memory, VERBS)
{
	move_without(FI_OPT_FI_HMEM_P2P, 0, 0);
}

static void do_without_gdrcopy(void)
{
	need_double();
	setenv("STANDIN_NO_GDRCOPY", "1", 1);
}

static void load_peer_memory_module(void)
{
	require_own_mounts();
	SYSTEM(mount("none", "/sys/module", "tmpfs", 0, NULL));
	SYSTEM(mkdir("/sys/module/nvidia_peermem", 0755));
	gpu_nic_has_peer_memory = true;
}

/* Everything that is too small for the peer's card to fetch, and a size that is not. */
static void move_in_every_way(struct node *a, struct memory *near, struct node *b, struct memory *far)
{
	static const size_t sizes[] = {1, 8, 4 * KIB, 8 * KIB + 1, 16 * KIB, LEN};
	struct memory host = registered(a, HOST, LEN);
	long before = forbidden_calls();
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		size_t len = sizes[i];
		note("%zu bytes", len);
		MOVE(a, near, b, far, len);
		MOVE(a, &host, b, far, len < LEN ? 3 * len : LEN);

		put_pattern(near, len, 1);
		POST(fi_tsend(a->ep, near->bytes, len, near->desc, b->addr, 1, a));
		AWAIT_ARRIVAL(b, 1);
		POST(fi_trecv(b->ep, far->bytes, len, far->desc, FI_ADDR_UNSPEC, 1, 0, b));
		AWAIT(a, a);
		AWAIT(b, b);
		CHECK_MEMORY(far, len, 1);

		put_pattern(near, len, 2);
		POST(fi_write(a->ep, near->bytes, len, near->desc, b->addr, far->address, far->key, a));
		AWAIT(a, a);
		put_pattern(near, len, 3);
		POST(fi_read(a->ep, near->bytes, len, near->desc, b->addr, far->address, far->key, a));
		AWAIT(a, a);
		CHECK_MEMORY(near, len, 2);
	}
	uint64_t add = 5, value = 37;
	put_bytes(far, 8, &value, 8);
	POST(fi_fetch_atomic(a->ep, &add, 1, NULL, near->bytes, near->desc, b->addr, far->address + 8,
			     far->key, FI_UINT64, FI_SUM, a));
	AWAIT(a, a);
	get_bytes(near, 0, &value, 8);
	CHECK_EQ(value, 37);
	get_bytes(far, 8, &value, 8);
	CHECK_EQ(value, 42);
	CHECK_EQ(forbidden_calls(), before);
}

TEST(dmabuf_serves_a_process_wide_ban_at_every_size_without_gdrcopy, VERBS)
{
	do_without_gdrcopy();
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", false));
	OPEN_PAIR(a, b, WITH_GPU);
	struct memory near = registered(a, DEVICE, LEN), far = registered(b, VIRTUAL, LEN);
	struct memory managed = allocate(MANAGED, LEN);
	move_in_every_way(a, &near, b, &far);
	RETURNS(try_register(a, &managed, 0), -FI_EPERM);
	CHECK(forbidden_calls() == 0 && gpu_nic_peer_memory == 0);

	/* A small transfer registers nothing. */
	long dmabufs = gpu_nic_dmabufs;
	MOVE(a, &near, b, &far, 8);
	CHECK_EQ(gpu_nic_dmabufs, dmabufs);

	OK(fi_param_set(NULL, "hmem_p2p", "disabled"));
	RETURNS(fi_send(a->ep, near.bytes, 8, near.desc, b->addr, NULL), -FI_EPERM);
}

TEST(peer_memory_serves_an_endpoints_ban_at_every_size_without_gdrcopy, VERBS)
{
	do_without_gdrcopy();
	load_peer_memory_module();
	OK(fi_param_set_bool(NULL, "hmem_cuda_use_dmabuf", false));
	OPEN_PAIR(a, b, WITH_GPU);
	OK(set_flag(&a->ep->fid, FI_OPT_CUDA_API_PERMITTED, false));
	OK(set_flag(&b->ep->fid, FI_OPT_CUDA_API_PERMITTED, false));
	struct memory near = registered(a, DEVICE, LEN), far = registered(b, DEVICE, LEN);
	move_in_every_way(a, &near, b, &far);
	CHECK(gpu_nic_dmabufs == 0 && gpu_nic_peer_memory > 0);

	/* Without a pointer query, only the program can say that the memory does not migrate. */
	struct memory late = allocate(DEVICE, LEN);
	OK(set_flag(&a->domain->fid, FI_OPT_CUDA_API_PERMITTED, false));
	RETURNS(try_register(a, &late, 0), -FI_EPERM);
	OK(try_register(a, &late, FI_HMEM_DEVICE_ONLY));
	MOVE(a, &late, b, &far, 8);
	release(&late);
}

TEST(a_ban_is_refused_where_the_card_is_ruled_out_too, VERBS)
{
	do_without_gdrcopy();
	struct fid *ep = &OPEN_NODE(WITH_GPU)->ep->fid;
	OK(set_flag(ep, FI_OPT_CUDA_API_PERMITTED, false));
	RETURNS(set_flag(ep, FI_OPT_HMEM_DMABUF, false), -FI_EOPNOTSUPP);
	RETURNS(set_p2p(ep, FI_HMEM_P2P_DISABLED), -FI_EOPNOTSUPP);
}
#endif
