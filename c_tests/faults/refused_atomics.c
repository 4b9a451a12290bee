/* Atomics are held to a region's key, bounds and rights, as reads and writes are. */
#include "test.h"

enum kind { UPDATE, FETCH_UPDATE, COMPARE_SWAP, FETCH_ONLY, KINDS };

/* Gives the error with which an operation on `len` bytes ends. */
static int attempt(struct node *a, struct node *b, enum kind kind, size_t len, uint64_t address,
		   uint64_t key)
{
	char *operand = pattern_of(len, 1), *zeros = buffer_of(len), *result = buffer_of(len);
	note("kind %d, %zu bytes", kind, len);
	memset(result, 0xaa, len);
	if (kind == UPDATE)
		POST(fi_atomic(a->ep, operand, len, NULL, b->addr, address, key, FI_UINT8, FI_SUM, a));
	else if (kind == COMPARE_SWAP)
		POST(fi_compare_atomic(a->ep, operand, len, NULL, zeros, NULL, result, NULL, b->addr,
				       address, key, FI_UINT8, FI_CSWAP, a));
	else
		POST(fi_fetch_atomic(a->ep, operand, len, NULL, result, NULL, b->addr, address, key,
				     FI_UINT8, kind == FETCH_ONLY ? FI_ATOMIC_READ : FI_SUM, a));
	int err = AWAIT_END(a, a).err;
	if (err)
		CHECK_FILLED(result, len, 0xaa);
	return err;
}

/* Short ones take a path of their own, once the two are connected. */
#define FOR_EACH_ATOMIC(kind, len) \
	for (size_t len = 4096; len >= 8; len /= 8) \
		for (enum kind kind = 0; kind < KINDS; kind++)

TEST(outside_the_region_or_without_its_key)
{
	OPEN_PAIR(a, b, .caps = FI_ATOMIC);
	FOR_EACH_ATOMIC(kind, len) {
		char *memory = buffer_of(3 * len);
		struct region region = register_region(b, memory + len, len, REMOTE_ACCESS);
		CHECK_EQ(attempt(a, b, kind, len, region.address + 1, region.key), FI_EACCES);
		CHECK_EQ(attempt(a, b, kind, len, region.address - 1, region.key), FI_EACCES);
		CHECK_EQ(attempt(a, b, kind, len, UINT64_MAX - len / 2, region.key), FI_EACCES);
		CHECK_EQ(attempt(a, b, kind, len, region.address, region.key + 1), FI_ENOKEY);
		CHECK_EQ(attempt(a, b, FETCH_ONLY, len, region.address, region.key), 0);
		OK(fi_close(&region.mr->fid));
		CHECK_EQ(attempt(a, b, kind, len, region.address, region.key), FI_ENOKEY);
		CHECK_FILLED(memory, 3 * len, 0);
	}
}

TEST(changing_needs_the_right_to_write_and_fetching_the_right_to_read)
{
	OPEN_PAIR(a, b, .caps = FI_ATOMIC);
	FOR_EACH_ATOMIC(kind, len) {
		struct region readable = new_region(b, len, FI_REMOTE_READ);
		struct region writable = new_region(b, len, FI_REMOTE_WRITE);
		CHECK_EQ(attempt(a, b, kind, len, readable.address, readable.key),
			 kind == FETCH_ONLY ? 0 : FI_EACCES);
		CHECK_EQ(attempt(a, b, kind, len, writable.address, writable.key),
			 kind == UPDATE ? 0 : FI_EACCES);
		CHECK_FILLED(readable.bytes, len, 0);
		if (kind != UPDATE)
			CHECK_FILLED(writable.bytes, len, 0);
	}
}
