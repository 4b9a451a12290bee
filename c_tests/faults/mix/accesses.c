/* Reads, writes and atomics. A region has one word that everyone adds to, and for each life some
 * windows that only it uses, one operation at a time. So it knows what they hold. */
#include "player.h"

#include <sys/mman.h>

enum { WINDOWS = 3, LONGEST_ACCESS = 4 * MIB + 1, WINDOW_SIZE = 5 * MIB };
#define REGION_SIZE ((1 + (size_t)MAX_LIVES * WINDOWS) * WINDOW_SIZE)

static struct window {
	/* For good after a failed write, which may land in part and at any time. */
	bool is_busy;
	uint64_t seed;
	size_t len;
} windows[MAX_LIVES][WINDOWS];
static _Atomic uint64_t *sum;

struct fid_mr *open_region(void)
{
	struct fid_mr *mr;
	void *bytes = mmap(NULL, REGION_SIZE, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	CHECK(bytes != MAP_FAILED);
	/* The next life at this address must not answer to the same key. */
	OK(fi_mr_reg(me.node->domain, bytes, REGION_SIZE, REMOTE_ACCESS, 0, 1 + me.number, 0, &mr, NULL));
	me.life->region_key = fi_mr_key(mr);
	if (me.node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
		me.life->region_address = (uintptr_t)bytes;
	sum = bytes;
	return mr;
}

static struct operation *prepare(struct pending *slot, enum kind kind, struct life *target, size_t len,
				 uint64_t flags)
{
	struct operation *access = record((struct operation){
		.kind = kind, .life = me.number, .address = target->address, .len = len, .flags = flags});
	*slot = (struct pending){access, calloc(len ?: 1, 1), .context = access, .target = target};
	CHECK(slot->buffer);
	return access;
}

static void start_add(struct pending *slot, struct life *target, fi_addr_t to)
{
	static const uint64_t one = 1;
	bool fetches = one_in(2);
	struct operation *add = prepare(slot, ADD, target, fetches ? sizeof one : 0, 0);
	uint64_t address = target->region_address, key = target->region_key;
	struct fid_ep *ep = me.node->ep;
	slot->least_sum = target->least_sum;
	target->most_sum++;
	ssize_t result = fetches ?
		fi_fetch_atomic(ep, &one, 1, NULL, slot->buffer, NULL, to, address, key, FI_UINT64, FI_SUM, add) :
		fi_atomic(ep, &one, 1, NULL, to, address, key, FI_UINT64, FI_SUM, add);
	if (!note_result(slot, result))
		target->most_sum--;
}

static void start_read_or_write(struct pending *slot, struct life *target, fi_addr_t to)
{
	size_t index = below(WINDOWS), len = some_size(one_in(8) ? LONGEST_ACCESS : 256 * KIB);
	struct window *window = &windows[target - ledger->lives][index];
	bool reads = window->len && one_in(2);
	uint64_t flags = 0;
	if (window->is_busy)
		return;
	if (reads && (len > window->len || one_in(2)))
		len = window->len;
	if (!reads)
		flags = (one_in(2) ? FI_DELIVERY_COMPLETE : 0) | (one_in(4) ? FI_REMOTE_CQ_DATA : 0) |
			(len <= me.node->info->tx_attr->inject_size && one_in(4) ? FI_INJECT : 0);
	struct operation *access = prepare(slot, reads ? READ : WRITE, target, len, flags);
	struct iovec local = {slot->buffer, len};
	struct fi_rma_iov remote = {target->region_address + (1 + me.number * WINDOWS + index) * WINDOW_SIZE,
				    len, target->region_key};
	struct fi_msg_rma message = {&local, NULL, 1, to, &remote, 1, access, number_of(access)};
	slot->window = window;
	if (!reads)
		fill_pattern(slot->buffer, len, number_of(access));
	window->is_busy = note_result(slot, (reads ? fi_readmsg : fi_writemsg)(me.node->ep, &message, flags));
	if (window->is_busy && flags & FI_INJECT)
		explicit_bzero(slot->buffer, len);
}

void access_something(void)
{
	struct pending *slot = free_slot(me.transmits, MAX_TRANSMITS);
	struct life *target = some_life();
	if (slot && !is_retiring(target->address))
		(one_in(3) ? start_add : start_read_or_write)(slot, target, fi_addr_of(target->address));
}

static void end_add(const struct pending *slot)
{
	uint64_t fetched;
	slot->target->least_sum++;
	if (!slot->operation->len)
		return;
	memcpy(&fetched, slot->buffer, sizeof fetched);
	REQUIRE(fetched >= slot->least_sum && fetched < slot->target->most_sum, slot->operation,
		"it fetched %lu, after %lu adds and among %lu", fetched, slot->least_sum, slot->target->most_sum);
}

void end_access(struct pending *slot, bool has_succeeded)
{
	const struct operation *access = slot->operation;
	if (access->kind == READ)
		slot->window->is_busy = false;
	if (!has_succeeded)
		return;
	if (access->kind == ADD)
		end_add(slot);
	else if (access->kind == WRITE)
		*slot->window = (struct window){.seed = number_of(access), .len = access->len};
	else
		check_bytes(access, slot->buffer, access->len, slot->window->seed, 0);
}

void take_remote_data(const struct completion *done)
{
	REQUIRE(!done->err && done->data < ledger->operation_count, NULL, "a peer's write gave %#lx, error %d %s",
		done->data, done->err, done->text);
	struct operation *write = &ledger->operations[done->data];
	REQUIRE(write->kind == WRITE && write->flags & FI_REMOTE_CQ_DATA && write->address == me.life->address,
		write, "its remote data came to life %d", me.number);
	REQUIRE(!atomic_exchange(&write->has_arrived, true), write, "its remote data came twice");
}

void check_sum(void)
{
	REQUIRE(*sum >= me.life->least_sum && *sum <= me.life->most_sum, NULL,
		"the sum is %lu, after %lu to %lu adds", *sum, me.life->least_sum, me.life->most_sum);
}
