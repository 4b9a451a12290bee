/* What a case can make rdma-core do, and what it has seen the library ask of it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { EVENT_DEVICE_FATAL = 8, EVENT_PORT_ERR = 10, EVENT_SRQ_ERR = 14 };

struct rdma_core {
	bool has_no_shared_queue;
	/* How many of the next resolved addresses, and routes, become timeouts. */
	int address_timeouts, route_timeouts;

	/* Unless it is 0, no more queue pairs than this are made. */
	int most_pairs;
	/* Registrations that start in this range are counted. */
	const char *counted;
	size_t counted_len;

	int protection_domains, registrations;
	/* Of the counted ones: the length of the latest, and how many have yet to end. */
	size_t latest_len;
	_Atomic int live_registrations;
	int pairs_made, relaxed_registrations;
	/* Queue pairs that were given each traffic class. */
	int pairs_in_class[256];
	/* The receive queues, in the order of their making. */
	void *shared_queues[8];
	int shared_queue_count;
	/* Has the device that was opened last report an asynchronous event. */
	void (*raise)(int type, void *element);

	/* Puts one of the process's queue pairs in the error state. False if it has none. */
	bool (*break_pair)(size_t choice);
	/* Unless it is 0, each try of a pair waits 4 microseconds times 2 to this power. */
	int timeout;
	/* The pair that is made when `pairs_made` reaches this number sends its packets nowhere. */
	int mute_pair;
};
