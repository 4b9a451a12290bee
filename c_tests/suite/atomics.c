/* Every atomic operation on every datatype, in every call form, against plain C arithmetic. */
#include "test.h"

#include <complex.h>
#include <sys/mman.h>

enum { ELEMENTS = 12, LARGEST = 32, ROOM = ELEMENTS * LARGEST };
enum call { WRITE, FETCH, COMPARE };
enum form { PLAIN, VECTOR, MESSAGE, INJECT };
enum family { INTEGER, REAL, COMPLEX };
#define ACCESS (FI_REMOTE_READ | FI_REMOTE_WRITE)

struct type {
	enum fi_datatype datatype;
	enum family family;
	size_t size;
	void (*set)(void *element, int seed);
	void (*update)(enum fi_op op, void *target, const void *operand, const void *compare);
	bool (*same)(const void *a, const void *b);
};

#define COMMON_CASES \
	case FI_SUM: t = t + o; break; \
	case FI_DIFF: t = t - o; break; \
	case FI_PROD: t = t * o; break; \
	case FI_LOR: t = t || o; break; \
	case FI_LAND: t = t && o; break; \
	case FI_LXOR: t = !t != !o; break; \
	case FI_ATOMIC_WRITE: t = o; break; \
	case FI_CSWAP: t = c == t ? o : t; break; \
	case FI_CSWAP_NE: t = c != t ? o : t; break;
#define ORDERED_CASES \
	case FI_MIN: t = o < t ? o : t; break; \
	case FI_MAX: t = o > t ? o : t; break; \
	case FI_CSWAP_LE: t = c <= t ? o : t; break; \
	case FI_CSWAP_LT: t = c < t ? o : t; break; \
	case FI_CSWAP_GE: t = c >= t ? o : t; break; \
	case FI_CSWAP_GT: t = c > t ? o : t; break;
#define BIT_CASES \
	case FI_BOR: t = t | o; break; \
	case FI_BAND: t = t & o; break; \
	case FI_BXOR: t = t ^ o; break; \
	case FI_MSWAP: t = (o & c) | (t & ~c); break;

#define ARITHMETIC(name, T, value, cases) \
	static void set_##name(void *element, int seed) { *(T *)element = (value); } \
	static bool same_##name(const void *a, const void *b) { return *(T *)a == *(T *)b; } \
	static void update_##name(enum fi_op op, void *target, const void *operand, const void *compare) \
	{ \
		T t = *(T *)target, o = *(T *)operand, c = *(T *)compare; \
		switch (op) { \
			COMMON_CASES cases \
		default: break; \
		} \
		*(T *)target = t; \
	}
/* A seed is from -3 to 3. Integers get values whose products carry, and wrap only if unsigned. */
#define INTEGERS(name, T) \
	ARITHMETIC(name, T, (T)(seed * (((T)1 << (4 * sizeof(T) - 3)) + 1)), ORDERED_CASES BIT_CASES)
#define REALS(name, T) ARITHMETIC(name, T, (T)seed / 7, ORDERED_CASES)
#define COMPLEXES(name, T) ARITHMETIC(name, T, seed / 2 * 1.5 + seed % 2 * 2.25 * I, )

INTEGERS(i8, int8_t)
INTEGERS(u8, uint8_t)
INTEGERS(i16, int16_t)
ARITHMETIC(u16, uint16_t, (uint16_t)(seed * 9973) / 2, ORDERED_CASES BIT_CASES)
INTEGERS(i32, int32_t)
INTEGERS(u32, uint32_t)
INTEGERS(i64, int64_t)
INTEGERS(u64, uint64_t)
INTEGERS(i128, __int128)
INTEGERS(u128, unsigned __int128)
REALS(f32, float)
REALS(f64, double)
REALS(wide, long double)
COMPLEXES(c32, float complex)
COMPLEXES(c64, double complex)
COMPLEXES(cwide, long double complex)

/* C has no portable small floats: compute in double, and search for the nearest code. */
struct small_float {
	int size, exponent_bits;
};

static double magnitude_of(struct small_float format, unsigned code)
{
	int fraction_bits = 8 * format.size - 1 - format.exponent_bits;
	int exponent = code >> fraction_bits, bias = (1 << (format.exponent_bits - 1)) - 1;
	double value = (code & ((1u << fraction_bits) - 1)) | (exponent ? 1u << fraction_bits : 0);
	for (int power = (exponent ? exponent : 1) - bias - fraction_bits; power;)
		value *= power > 0 ? (power--, 2) : (power++, 0.5);
	return value;
}

static double load_small(struct small_float format, const void *element)
{
	unsigned code = format.size == 1 ? *(uint8_t *)element : *(uint16_t *)element;
	unsigned sign = 1u << (8 * format.size - 1);
	return code & sign ? -magnitude_of(format, code - sign) : magnitude_of(format, code);
}

static void store_small(struct small_float format, void *element, double value)
{
	unsigned sign = 1u << (8 * format.size - 1), code = 0;
	double magnitude = value < 0 ? -value : value;
	for (unsigned bit = sign / 2; bit; bit /= 2)
		code |= magnitude_of(format, code | bit) <= magnitude ? bit : 0;
	double middle = (magnitude_of(format, code) + magnitude_of(format, code + 1)) / 2;
	code += magnitude > middle || (magnitude == middle && code % 2);
	code |= value < 0 ? sign : 0;
	if (format.size == 1)
		*(uint8_t *)element = code;
	else
		*(uint16_t *)element = code;
}

#define SMALL_FLOATS(name, ...) \
	static const struct small_float name = {__VA_ARGS__}; \
	static void set_##name(void *element, int seed) { store_small(name, element, seed * 1.7); } \
	static bool same_##name(const void *a, const void *b) \
	{ \
		return load_small(name, a) == load_small(name, b); \
	} \
	static void update_##name(enum fi_op op, void *target, const void *operand, const void *compare) \
	{ \
		double t = load_small(name, target), o = load_small(name, operand); \
		double c = load_small(name, compare); \
		update_f64(op, &t, &o, &c); \
		store_small(name, target, t); \
	}

SMALL_FLOATS(f16, 2, 5)
SMALL_FLOATS(bf16, 2, 8)
SMALL_FLOATS(e4m3, 1, 4)
SMALL_FLOATS(e5m2, 1, 5)

#define TYPE(datatype, family, size, name) \
	{datatype, family, size, set_##name, update_##name, same_##name}
static const struct type types[] = {
	TYPE(FI_INT8, INTEGER, 1, i8),
	TYPE(FI_UINT8, INTEGER, 1, u8),
	TYPE(FI_INT16, INTEGER, 2, i16),
	TYPE(FI_UINT16, INTEGER, 2, u16),
	TYPE(FI_INT32, INTEGER, 4, i32),
	TYPE(FI_UINT32, INTEGER, 4, u32),
	TYPE(FI_INT64, INTEGER, 8, i64),
	TYPE(FI_UINT64, INTEGER, 8, u64),
	TYPE(FI_INT128, INTEGER, 16, i128),
	TYPE(FI_UINT128, INTEGER, 16, u128),
	TYPE(FI_FLOAT, REAL, 4, f32),
	TYPE(FI_DOUBLE, REAL, 8, f64),
	TYPE(FI_LONG_DOUBLE, REAL, sizeof(long double), wide),
	TYPE(FI_FLOAT16, REAL, 2, f16),
	TYPE(FI_BFLOAT16, REAL, 2, bf16),
	TYPE(FI_FLOAT8_E4M3, REAL, 1, e4m3),
	TYPE(FI_FLOAT8_E5M2, REAL, 1, e5m2),
	TYPE(FI_FLOAT_COMPLEX, COMPLEX, 8, c32),
	TYPE(FI_DOUBLE_COMPLEX, COMPLEX, 16, c64),
	TYPE(FI_LONG_DOUBLE_COMPLEX, COMPLEX, 2 * sizeof(long double), cwide),
};

static bool is_valid(enum call call, const struct type *type, enum fi_op op)
{
	bool compares = op >= FI_CSWAP && op <= FI_MSWAP;
	bool needs_bits = op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP;
	bool needs_order = op == FI_MIN || op == FI_MAX || (op >= FI_CSWAP_LE && op <= FI_CSWAP_GT);
	return compares == (call == COMPARE) && (op != FI_ATOMIC_READ || call == FETCH) &&
	       (!needs_bits || type->family == INTEGER) && (!needs_order || type->family != COMPLEX);
}

#define FOR_EACH_COMBINATION \
	for (const struct type *type = types; type < types + COUNT_OF(types); type++) \
		for (enum call call = WRITE; call <= COMPARE; call++) \
			for (enum fi_op op = FI_MIN; op <= FI_DIFF; op++)

struct request {
	enum call call;
	const struct type *type;
	enum fi_op op;
	_Alignas(16) char operand[ROOM], compare[ROOM], result[ROOM];
};

/* Each vector is cut at a place of its own. */
static ssize_t post(struct request *r, enum form form, struct fid_ep *ep, fi_addr_t to,
		    uint64_t address, uint64_t key)
{
#define CUT(bytes, at) {{bytes, at}, {bytes + at * r->type->size, ELEMENTS - at}}
	struct fi_ioc operands[] = CUT(r->operand, 1), compares[] = CUT(r->compare, 5);
	struct fi_ioc results[] = CUT(r->result, 7);
	struct fi_rma_ioc targets[] = {{address, 3, key},
				       {address + 3 * r->type->size, ELEMENTS - 3, key}};
	struct fi_msg_atomic msg = {operands, NULL, 2, to, targets, 2, r->type->datatype, r->op, r, 0};
	const void *operand = r->op == FI_ATOMIC_READ ? NULL : r->operand;
#define TARGET to, address, key, r->type->datatype, r->op
	switch (form * 3 + r->call) {
	case PLAIN * 3 + WRITE:
		return fi_atomic(ep, operand, ELEMENTS, NULL, TARGET, r);
	case PLAIN * 3 + FETCH:
		return fi_fetch_atomic(ep, operand, ELEMENTS, NULL, r->result, NULL, TARGET, r);
	case PLAIN * 3 + COMPARE:
		return fi_compare_atomic(ep, operand, ELEMENTS, NULL, r->compare, NULL, r->result,
					 NULL, TARGET, r);
	case VECTOR * 3 + WRITE:
		return fi_atomicv(ep, operands, NULL, 2, TARGET, r);
	case VECTOR * 3 + FETCH:
		return fi_fetch_atomicv(ep, operands, NULL, 2, results, NULL, 2, TARGET, r);
	case VECTOR * 3 + COMPARE:
		return fi_compare_atomicv(ep, operands, NULL, 2, compares, NULL, 2, results, NULL, 2,
					  TARGET, r);
	case MESSAGE * 3 + WRITE:
		return fi_atomicmsg(ep, &msg, FI_COMPLETION | FI_DELIVERY_COMPLETE);
	case INJECT * 3 + WRITE:
		return fi_inject_atomic(ep, operand, ELEMENTS, TARGET);
	}
	uint64_t flags = FI_COMPLETION | (form == INJECT ? FI_INJECT : 0);
	return r->call == FETCH ?
		fi_fetch_atomicmsg(ep, &msg, results, NULL, 2, flags) :
		fi_compare_atomicmsg(ep, &msg, compares, NULL, 2, results, NULL, 2, flags);
}

/* Atomics are ordered, so a fetch ends after everything before it has been applied. */
static void flush(struct node *node, fi_addr_t to, struct region region)
{
	uint8_t byte;
	POST(fi_fetch_atomic(node->ep, NULL, 1, NULL, &byte, NULL, to, region.address, region.key,
			     FI_UINT8, FI_ATOMIC_READ, &byte));
	AWAIT(node, &byte);
}

static void order_atomics(struct fi_info *hints)
{
	hints->tx_attr->msg_order |= FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAW;
}

static void check_every_operation(enum form form, size_t misalignment)
{
	OPEN_PAIR(a, b, .caps = FI_ATOMIC, .edit_hints = order_atomics);
	struct region region = new_region(b, ROOM + LARGEST, ACCESS);
	char *target = region.bytes + misalignment;
	uint64_t random = 1;
	FOR_EACH_COMBINATION {
		struct request r = {.call = call, .type = type, .op = op};
		_Alignas(16) char before[ROOM] = {0}, expected[ROOM] = {0}, after[ROOM];
		size_t len = ELEMENTS * type->size;
		note("call %d, datatype %d, op %d", call, type->datatype, op);
		if (!is_valid(call, type, op)) {
			RETURNS(post(&r, form, a->ep, b->addr, region.address, region.key),
				-FI_EOPNOTSUPP);
			continue;
		}
		for (size_t at = 0; at < len; at += type->size) {
			int seed = (int)random_below(&random, 7) - 3;
			type->set(before + at, seed);
			type->set(expected + at, seed);
			type->set(r.operand + at, (int)random_below(&random, 7) - 3);
			type->set(r.compare + at, seed + (int)(at / type->size % 3) - 1);
			type->update(op, expected + at, r.operand + at, r.compare + at);
		}
		memset(region.bytes, 0xa5, ROOM + LARGEST);
		memcpy(target, before, len);
		POST(post(&r, form, a->ep, b->addr, region.address + misalignment, region.key));
		if (form == INJECT) {
			memset(r.operand, 0x55, ROOM);
			memset(r.compare, 0x55, ROOM);
		}
		if (form != INJECT || call != WRITE)
			CHECK_EQ(AWAIT(a, &r).flags, FI_ATOMIC | (call == WRITE ? FI_WRITE : FI_READ));
		if (call == WRITE && form != MESSAGE)
			flush(a, b->addr, region);
		memcpy(after, target, len);
		for (size_t at = 0; at < len; at += type->size)
			CHECK(type->same(after + at, expected + at));
		CHECK(call == WRITE || memcmp(r.result, before, len) == 0);
		CHECK_FILLED(region.bytes, misalignment, 0xa5);
		CHECK_FILLED(target + len, ROOM + LARGEST - misalignment - len, 0xa5);
	}
}

TEST(every_operation_in_plain_calls) { check_every_operation(PLAIN, 0); }
TEST(every_operation_in_vector_calls) { check_every_operation(VECTOR, 0); }
TEST(every_operation_in_message_calls) { check_every_operation(MESSAGE, 0); }
TEST(every_operation_injected) { check_every_operation(INJECT, 0); }
TEST(every_operation_on_a_misaligned_target) { check_every_operation(PLAIN, 3); }

TEST(queries_agree_with_the_definition, .quick = true)
{
	static const uint64_t flags[] = {0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
	struct node *node = OPEN_NODE(.caps = FI_ATOMIC);
	struct fi_atomic_attr attr;
	FOR_EACH_COMBINATION {
		int expected = is_valid(call, type, op) ? 0 : -FI_EOPNOTSUPP;
		size_t count = 0;
		note("call %d, datatype %d, op %d", call, type->datatype, op);
		RETURNS(fi_query_atomic(node->domain, type->datatype, op, &attr, flags[call]), expected);
		RETURNS((call == WRITE ? fi_atomicvalid :
			 call == FETCH ? fi_fetch_atomicvalid :
					 fi_compare_atomicvalid)(node->ep, type->datatype, op, &count),
			expected);
		CHECK(expected || (attr.size == type->size && attr.count == count && count >= 128));
	}
	RETURNS(fi_query_atomic(node->domain, FI_VOID, FI_SUM, &attr, 0), -FI_EOPNOTSUPP);
	RETURNS(fi_query_atomic(node->domain, FI_INT8, FI_SUM, &attr, FI_TAGGED), -FI_EOPNOTSUPP);
	RETURNS(fi_query_atomic(node->domain, FI_INT8, FI_SUM, &attr, flags[1] | flags[2]),
		-FI_EBADFLAGS);
}

TEST(the_reported_count_works_and_one_more_is_refused, .quick = true)
{
	OPEN_PAIR(a, b, .caps = FI_ATOMIC);
	size_t count;
	OK(fi_compare_atomicvalid(a->ep, FI_UINT64, FI_CSWAP, &count));
	size_t len = count * 8;
	struct region region = new_region(b, len + 8, ACCESS);
	void *operand = pattern_of(len + 8, 1), *compare = pattern_of(len + 8, 2);
	void *result = buffer_of(len + 8);
	fill_pattern(region.bytes, len, 2);
#define SWAP(count) \
	fi_compare_atomic(a->ep, operand, count, NULL, compare, NULL, result, NULL, b->addr, \
			  region.address, region.key, FI_UINT64, FI_CSWAP, result)
	RETURNS(SWAP(count + 1), -FI_EMSGSIZE);
	RETURNS(SWAP(SIZE_MAX / 8 + 2), -FI_EMSGSIZE);
	POST(SWAP(count));
	AWAIT(a, result);
	CHECK_PATTERN(result, len, 2);
	CHECK_PATTERN(region.bytes, len, 1);
}

enum { ADDERS = 3, ADDITIONS = 2000 };
struct totals {
	__int128 wide;
	uint64_t narrow;
	double real;
};

/* Adds to shared memory through an endpoint of its own, as ranks with a shared window do. */
static void add_to_totals(struct peer parent, void *totals)
{
	static const struct totals one = {1, 1, 1};
	OPEN_PAIR(a, b, .caps = FI_ATOMIC, .edit_hints = order_atomics);
	struct region region = register_region(b, totals, sizeof one, ACCESS);
#define ADD(field, datatype) \
	POST(fi_inject_atomic(a->ep, &one.field, 1, b->addr, \
			      region.address + offsetof(struct totals, field), region.key, datatype, FI_SUM))
	barrier(parent);
	for (int i = 0; i < ADDITIONS; i++) {
		ADD(wide, FI_INT128);
		ADD(narrow, FI_UINT64);
		ADD(real, FI_DOUBLE);
	}
	flush(a, b->addr, region);
	OK(fi_close(&region.mr->fid));
}

TEST(processes_that_share_the_target_lose_no_update)
{
	struct totals *totals = mmap(NULL, sizeof *totals, PROT_READ | PROT_WRITE,
				     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct peer adders[ADDERS];
	CHECK(totals != MAP_FAILED);
	for (int i = 0; i < ADDERS; i++)
		adders[i] = start_peer(add_to_totals, totals);
	for (int i = 0; i < ADDERS; i++)
		barrier(adders[i]);
	for (int i = 0; i < ADDERS; i++)
		join_peer(adders[i]);
	CHECK_EQ(totals->wide, ADDERS * ADDITIONS);
	CHECK_EQ(totals->narrow, ADDERS * ADDITIONS);
	CHECK_EQ(totals->real, ADDERS * ADDITIONS);
}
