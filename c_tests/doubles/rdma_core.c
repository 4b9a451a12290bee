/* Preloaded, this stands between the library and rdma-core, to give a software device the faults of
 * real ones. The library finds the functions with dlsym, so that is what is replaced. The offsets are
 * those of rdma-core's 64-bit ABI, whose headers the tests do without. */
#include "rdma_core.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FIELD(type, structure, offset) (*(type *)((char *)(structure) + (offset)))

enum { CONTEXT_ASYNC_FD = 268, DEVICE_MAX_SRQ = 212, DEVICE_MAX_SRQ_WR = 216, PAIR_TRAFFIC_CLASS = 78 };
enum { CM_EVENT_TYPE = 16, CM_EVENT_STATUS = 20, ADDRESS_RESOLVED = 0, ROUTE_RESOLVED = 2 };
enum { REGION_START = 16 };
enum { PAIR_HAS_PATH = 1 << 7, ACCESS_RELAXED_ORDERING = 1 << 20 };

struct event {
	void *element;
	int type;
};

static int events[2], real_events;

static void raise_event(int type, void *element)
{
	if (write(events[1], &(struct event){element, type}, sizeof(struct event)) < 0)
		_exit(1);
}

static bool break_pair(size_t choice);

struct rdma_core rdma_core = {.raise = raise_event, .break_pair = break_pair};

/* For running cases that know nothing of the double. */
__attribute__((constructor)) static void read_environment(void)
{
	rdma_core.has_no_shared_queue = getenv("WEFT_NO_SHARED_QUEUE");
}

#define REPLACE(result, name, parameters) \
	static result (*real_##name) parameters; \
	static result own_##name parameters

/* The library takes the descriptor for events as it opens a device, and then asks for its limits.
 * From there on rdma-core needs the real one. */
REPLACE(void *, ibv_open_device, (void *device))
{
	void *context = real_ibv_open_device(device);
	if (context && !pipe2(events, O_CLOEXEC | O_NONBLOCK)) {
		real_events = FIELD(int, context, CONTEXT_ASYNC_FD);
		FIELD(int, context, CONTEXT_ASYNC_FD) = events[0];
	}
	return context;
}

REPLACE(int, ibv_get_async_event, (void *context, struct event *event))
{
	(void)context;
	return read(events[0], event, sizeof *event) > 0 ? 0 : -1;
}

REPLACE(void, ibv_ack_async_event, (struct event *event))
{
	(void)event;
}

REPLACE(int, ibv_query_device, (void *context, void *limits))
{
	if (FIELD(int, context, CONTEXT_ASYNC_FD) == events[0])
		FIELD(int, context, CONTEXT_ASYNC_FD) = real_events;
	int result = real_ibv_query_device(context, limits);
	if (rdma_core.has_no_shared_queue)
		FIELD(int, limits, DEVICE_MAX_SRQ) = FIELD(int, limits, DEVICE_MAX_SRQ_WR) = 0;
	return result;
}

REPLACE(void *, ibv_alloc_pd, (void *context))
{
	rdma_core.protection_domains++;
	return real_ibv_alloc_pd(context);
}

REPLACE(void *, ibv_create_srq, (void *domain, void *attributes))
{
	if (rdma_core.has_no_shared_queue)
		return errno = EOPNOTSUPP, NULL;
	return rdma_core.shared_queues[rdma_core.shared_queue_count++ % 8] = real_ibv_create_srq(domain, attributes);
}

enum { PAIR_DESTINATION = 28, PAIR_TIMEOUT = 130, PAIR_HAS_STATE = 1, STATE_ERROR = 6, NOWHERE = 0xfffff0 };

/* Those that work, as far as this knows. */
static void *pairs[256], *mute_pair;
static size_t pair_count;

static void forget_pair(void *pair)
{
	for (size_t i = 0; i < pair_count; i++)
		if (pairs[i] == pair)
			pairs[i] = pairs[--pair_count];
}

REPLACE(int, ibv_destroy_qp, (void *pair))
{
	forget_pair(pair);
	if (pair == mute_pair)
		mute_pair = NULL;
	return real_ibv_destroy_qp(pair);
}

REPLACE(void *, ibv_create_qp, (void *domain, void *attributes))
{
	if (rdma_core.most_pairs && rdma_core.pairs_made == rdma_core.most_pairs)
		return errno = ENOMEM, NULL;
	void *pair = real_ibv_create_qp(domain, attributes);
	rdma_core.pairs_made += !!pair;
	if (pair && pair_count < sizeof pairs / sizeof *pairs)
		pairs[pair_count++] = pair;
	if (rdma_core.pairs_made == rdma_core.mute_pair)
		mute_pair = pair;
	return pair;
}

REPLACE(int, ibv_modify_qp, (void *pair, void *attributes, int mask))
{
	if (mask & PAIR_HAS_STATE && FIELD(int, attributes, 0) == STATE_ERROR)
		forget_pair(pair);
	if (rdma_core.timeout)
		FIELD(uint8_t, attributes, PAIR_TIMEOUT) = rdma_core.timeout;
	if (pair == mute_pair)
		FIELD(uint32_t, attributes, PAIR_DESTINATION) = NOWHERE;
	rdma_core.pairs_in_class[FIELD(uint8_t, attributes, PAIR_TRAFFIC_CLASS)] += !!(mask & PAIR_HAS_PATH);
	return real_ibv_modify_qp(pair, attributes, mask);
}

static bool is_counted(void *start)
{
	return (uintptr_t)start - (uintptr_t)rdma_core.counted < rdma_core.counted_len;
}

REPLACE(void *, ibv_reg_mr_iova2, (void *domain, void *start, size_t len, uint64_t address, unsigned access))
{
	rdma_core.relaxed_registrations += !!(access & ACCESS_RELAXED_ORDERING);
	void *region = real_ibv_reg_mr_iova2(domain, start, len, address, access);
	if (region && is_counted(start)) {
		rdma_core.registrations++;
		rdma_core.live_registrations++;
		rdma_core.latest_len = len;
	}
	return region;
}

REPLACE(int, ibv_dereg_mr, (void *region))
{
	rdma_core.live_registrations -= is_counted(FIELD(void *, region, REGION_START));
	return real_ibv_dereg_mr(region);
}

REPLACE(int, rdma_get_cm_event, (void *channel, void **event))
{
	if (real_rdma_get_cm_event(channel, event))
		return -1;
	int *type = &FIELD(int, *event, CM_EVENT_TYPE);
	int *left = *type == ADDRESS_RESOLVED ? &rdma_core.address_timeouts :
		    *type == ROUTE_RESOLVED   ? &rdma_core.route_timeouts : NULL;
	if (left && *left) {
		/* Each one's error comes next in the list. */
		--*left, ++*type;
		FIELD(int, *event, CM_EVENT_STATUS) = -ETIMEDOUT;
	}
	return 0;
}

static bool break_pair(size_t choice)
{
	int attributes[64] = {STATE_ERROR};
	return pair_count && !own_ibv_modify_qp(pairs[choice % pair_count], attributes, PAIR_HAS_STATE);
}

void *dlsym(void *library, const char *name)
{
	void *(*find)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
#define OFFER(function) \
	if (!strcmp(name, #function) && (real_##function = find(library, name))) \
		return own_##function;
	OFFER(ibv_open_device)
	OFFER(ibv_get_async_event)
	OFFER(ibv_ack_async_event)
	OFFER(ibv_query_device)
	OFFER(ibv_alloc_pd)
	OFFER(ibv_create_srq)
	OFFER(ibv_destroy_qp)
	OFFER(ibv_create_qp)
	OFFER(ibv_modify_qp)
	OFFER(ibv_reg_mr_iova2)
	OFFER(ibv_dereg_mr)
	OFFER(rdma_get_cm_event)
	return find(library, name);
}
