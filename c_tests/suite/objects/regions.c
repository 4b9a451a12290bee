/* Registering memory. rma.c checks what peers may do with it. */
#include "place.h"

static const uint64_t REMOTE = FI_REMOTE_READ | FI_REMOTE_WRITE;
static char memory[4096];

static void use_basic_mode(struct fi_info *hints)
{
	hints->domain_attr->mr_mode = FI_MR_BASIC;
}

static void use_scalable_mode(struct fi_info *hints)
{
	hints->domain_attr->mr_mode = 0;
}

static struct fid_mr *register_with(struct fid_domain *domain, uint64_t access, uint64_t key)
{
	struct fid_mr *region;
	OK(fi_mr_reg(domain, memory, sizeof memory, access, 0, key, 0, &region, NULL));
	CHECK(fi_mr_desc(region));
	return region;
}

/* Writes a word into the peer's region, and returns the error. */
static int write_word(struct node *from, struct node *to, uint64_t address, uint64_t key)
{
	POST(fi_write(from->ep, "a word.", 8, NULL, to->addr, address, key, from));
	return AWAIT_END(from, from).err;
}

static void await_delivery(struct fi_info *hints)
{
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
}

static void await_delivery_in_basic_mode(struct fi_info *hints)
{
	await_delivery(hints);
	use_basic_mode(hints);
}

TEST(only_keys_that_peers_can_use_must_differ, .once = true, .quick = true)
{
	struct place place = OPEN_PLACE(.caps = FI_RMA, .edit_hints = use_scalable_mode);
	struct fid_mr *remote = register_with(place.domain, REMOTE, 7), *other;
	struct fid_mr *local = register_with(place.domain, FI_SEND, 7);
	CHECK_EQ(fi_mr_key(remote), 7);
	CLOSE(local);
	RETURNS(fi_mr_reg(place.domain, memory, 1, FI_REMOTE_READ, 0, 7, 0, &other, NULL), -FI_ENOKEY);
	CLOSE(remote);
	CLOSE(register_with(place.domain, REMOTE, 7));
	CLOSE(register_with(place.domain, REMOTE, UINT64_MAX));
	close_place(place);
}

TEST(basic_mode_has_virtual_addresses_and_keys_that_cannot_be_guessed)
{
	OPEN_PAIR(a, b, .caps = FI_RMA, .edit_hints = await_delivery_in_basic_mode);
	struct fid_mr *first = register_with(b->domain, REMOTE, 7);
	struct fid_mr *second = register_with(b->domain, REMOTE, 7);
	CHECK(fi_mr_key(first) != 7 && fi_mr_key(second) - fi_mr_key(first) + 1000 > 2000);
	CHECK_EQ(write_word(a, b, 0, fi_mr_key(first)), FI_EACCES);
	CHECK_EQ(write_word(a, b, (uintptr_t)memory + 16, fi_mr_key(first)), 0);
	CHECK(!strcmp(memory + 16, "a word."));
	CLOSE(first);
	CLOSE(second);
}

TEST(a_region_may_cover_all_memory_or_join_segments)
{
	OPEN_PAIR(a, b, .caps = FI_RMA, .edit_hints = await_delivery);
	struct iovec segments[] = {{memory + 100, 5}, {NULL, 0}, {memory + 200, 5}};
	struct fid_mr *all, *joined;
	OK(fi_mr_reg(b->domain, NULL, UINTPTR_MAX, REMOTE, 0, 1, 0, &all, NULL));
	OK(fi_mr_regv(b->domain, segments, COUNT_OF(segments), REMOTE, 0, 2, 0, &joined, NULL));
	CHECK_EQ(write_word(a, b, (uintptr_t)memory, 1), 0);
	CHECK(!strcmp(memory, "a word."));
	CHECK_EQ(write_word(a, b, 2, 2), 0);
	CHECK(!strcmp(memory + 102, "a w") && !strcmp(memory + 200, "ord."));
	CHECK_EQ(write_word(a, b, 3, 2), FI_EACCES);
	CLOSE(all);
	CLOSE(joined);
}

TEST(a_bound_counter_counts_writes_to_its_region_only)
{
	OPEN_PAIR(a, b, .caps = FI_RMA | FI_RMA_EVENT, .edit_hints = await_delivery);
	struct fid_mr *counted = register_with(b->domain, REMOTE, 1);
	struct fid_mr *plain = register_with(b->domain, REMOTE, 2);
	struct fid_cntr *counter = OPEN(cntr, b->domain), *foreign = OPEN(cntr, a->domain);
	RETURNS(fi_mr_bind(counted, &foreign->fid, FI_REMOTE_WRITE), -FI_EINVAL);
	RETURNS(fi_mr_bind(counted, &counter->fid, FI_SEND), -FI_EBADFLAGS);
	RETURNS(fi_mr_bind(counted, &b->av->fid, 0), -FI_EINVAL);
	RETURNS(fi_mr_bind(counted, NULL, 0), -FI_EINVAL);
	OK(fi_mr_bind(counted, &counter->fid, FI_REMOTE_WRITE));
	RETURNS(fi_mr_bind(counted, &counter->fid, FI_REMOTE_WRITE), -FI_EINVAL);
	OK(fi_mr_bind(counted, &b->ep->fid, 0));
	OK(fi_mr_enable(counted));
	OK(fi_mr_refresh(counted, NULL, 0, 0));
	CHECK_EQ(write_word(a, b, 0, 2), 0);
	CHECK_EQ(write_word(a, b, 0, 1), 0);
	CHECK_EQ(fi_cntr_read(counter), 1);
	RETURNS(fi_close(&counter->fid), -FI_EBUSY);
	CLOSE(counted);
	CLOSE(plain);
	CLOSE(counter);
	CLOSE(foreign);
}

static void write_later(struct peer parent, void *unused)
{
	(void)unused;
	struct node *node = OPEN_NODE(.caps = FI_RMA, .edit_hints = await_delivery);
	for (int round = 0; round < 2; round++) {
		struct node target = {.addr = meet(parent, node)};
		sleep_for(0.02);
		CHECK_EQ(write_word(node, &target, 0, 1), 0);
	}
}

/* The first endpoint is older than the binding, and the second younger. */
TEST(waiting_on_a_bound_counter_alone_makes_progress)
{
	struct peer writer = start_peer(write_later, NULL);
	struct node *first = OPEN_NODE(.caps = FI_RMA | FI_RMA_EVENT);
	struct fid_mr *region = register_with(first->domain, REMOTE, 1);
	struct fid_cntr *counter = OPEN(cntr, first->domain, .wait_obj = FI_WAIT_UNSPEC);
	int timeout = (int)scaled(WAIT_SECONDS * 1000);
	OK(fi_mr_bind(region, &counter->fid, FI_REMOTE_WRITE));
	first->paused = true;
	meet(writer, first);
	OK(fi_cntr_wait(counter, 1, timeout));

	first->paused = false;
	struct node *second = OPEN_NODE(.caps = FI_RMA | FI_RMA_EVENT, .domain_of = first);
	second->paused = true;
	meet(writer, second);
	OK(fi_cntr_wait(counter, 2, timeout));
	close_node(second);
	join_peer(writer);
	CHECK_EQ(fi_cntr_read(counter), 2);
	CLOSE(region);
	CLOSE(counter);
}

TEST(a_raw_key_maps_back_to_the_key, .once = true)
{
	struct place place = OPEN_PLACE(.caps = FI_RMA, .edit_hints = use_basic_mode);
	struct fid_mr *region = register_with(place.domain, REMOTE, 0);
	uint64_t base, key;
	uint8_t raw[9];
	size_t size = 0;
	RETURNS(fi_mr_raw_attr(region, &base, NULL, &size, 0), -FI_ETOOSMALL);
	CHECK_EQ(size, place.info->domain_attr->mr_key_size);
	OK(fi_mr_raw_attr(region, &base, raw + 1, &size, 0));
	CHECK_EQ(base, (uintptr_t)memory);
	RETURNS(fi_mr_map_raw(place.domain, base, raw + 1, size - 1, &key, 0), -FI_EINVAL);
	OK(fi_mr_map_raw(place.domain, base, raw + 1, size, &key, 0));
	CHECK_EQ(key, fi_mr_key(region));
	OK(fi_mr_unmap_key(place.domain, key));
	CLOSE(region);
	close_place(place);
}

TEST(a_part_lies_inside_its_region_and_keeps_it_open, .once = true)
{
	struct place place = OPEN_PLACE(.caps = FI_RMA);
	struct fid_mr *whole = register_with(place.domain, REMOTE, 1), *part;
	struct iovec segment = {memory + 1, sizeof memory};
	struct fi_mr_attr attr = {.mr_iov = &segment, .iov_count = 1, .access = FI_REMOTE_READ,
				  .requested_key = 2, .base_mr = whole};
	RETURNS(fi_mr_regattr(place.domain, &attr, 0, &part), -FI_EINVAL);
	segment.iov_len--;
	OK(fi_mr_regattr(place.domain, &attr, 0, &part));
	RETURNS(fi_close(&whole->fid), -FI_EBUSY);
	CLOSE(part);
	CLOSE(whole);
	close_place(place);
}

TEST(fields_newer_than_the_program_are_not_read, .once = true)
{
	const struct {
		uint32_t version;
		size_t size;
	} programs[] = {
		{FI_VERSION(1, 4), offsetof(struct fi_mr_attr, auth_key_size)},
		{FI_VERSION(1, 8), offsetof(struct fi_mr_attr, iface)},
		{FI_VERSION(1, 22), offsetof(struct fi_mr_attr, base_mr)},
	};
	for (size_t i = 0; i < COUNT_OF(programs); i++) {
		struct place place = OPEN_PLACE(.version = programs[i].version, .caps = FI_RMA,
						.edit_hints = use_basic_mode);
		struct fi_mr_attr attr = {.mr_iov = &(struct iovec){memory, 1}, .iov_count = 1};
		struct fid_mr *region;
		memset((char *)&attr + programs[i].size, 1, sizeof attr - programs[i].size);
		OK(fi_mr_regattr(place.domain, &attr, 0, &region));
		CLOSE(region);
		close_place(place);
	}
}

TEST(registration_is_reported_to_a_queue_that_asks, .once = true)
{
	struct place place = OPEN_PLACE(.version = FI_VERSION(1, 9), .caps = FI_RMA);
	struct fid_eq *queue = OPEN(eq, place.fabric);
	struct fid_mr *region;
	struct fi_eq_entry entry;
	uint32_t kind;
	OK(fi_domain_bind(place.domain, &queue->fid, FI_REG_MR));
	OK(fi_mr_reg(place.domain, memory, 1, REMOTE, 0, 1, 0, &region, &place));
	RETURNS(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), sizeof entry);
	CHECK(kind == FI_MR_COMPLETE && entry.fid == &region->fid && entry.context == &place);
	CLOSE(region);
	CLOSE(place.domain);
	CLOSE(queue);
	CLOSE(place.fabric);
	fi_freeinfo(place.info);
}

TEST(bad_arguments, .once = true)
{
	struct place place = OPEN_PLACE(.caps = FI_RMA);
	struct fid_domain *domain = place.domain;
	size_t too_many = place.info->domain_attr->mr_iov_limit + 1;
	struct iovec *segments = buffer_of(too_many * sizeof *segments);
	struct fi_mr_attr attr = {.mr_iov = &(struct iovec){memory, 1}, .iov_count = 1};
	struct fid_mr *region;
	RETURNS(fi_mr_reg(domain, NULL, 8, REMOTE, 0, 1, 0, &region, NULL), -FI_EINVAL);
	RETURNS(fi_mr_reg(domain, memory, SIZE_MAX, REMOTE, 0, 1, 0, &region, NULL), -FI_EINVAL);
	RETURNS(fi_mr_reg(domain, memory, 8, REMOTE, 0, 1, BAD_FLAG, &region, NULL), -FI_EBADFLAGS);
	RETURNS(fi_mr_reg(domain, memory, 8, REMOTE, 0, 1, 0, NULL, NULL), -FI_EINVAL);
	RETURNS(fi_mr_regv(domain, NULL, 1, REMOTE, 0, 1, 0, &region, NULL), -FI_EINVAL);
	RETURNS(fi_mr_regv(domain, segments, too_many, REMOTE, 0, 1, 0, &region, NULL), -FI_EINVAL);
	RETURNS(fi_mr_regattr(domain, NULL, 0, &region), -FI_EINVAL);
	attr.iface = FI_HMEM_ZE;
	RETURNS(fi_mr_regattr(domain, &attr, 0, &region), -FI_ENOSYS);
	attr.iface = FI_HMEM_SYSTEM;
	attr.auth_key = (uint8_t *)"key", attr.auth_key_size = 3;
	RETURNS(fi_mr_regattr(domain, &attr, 0, &region), -FI_EINVAL);
	close_place(place);
}
