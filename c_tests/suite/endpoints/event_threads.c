/* An event queue belongs to the fabric, so a domain's promise of one thread does not cover it. */
#include "../objects/place.h"
#include "connection.h"

#include <stdatomic.h>

static atomic_bool is_over;

static void *poll_events(void *eq)
{
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	while (!is_over)
		RETURNS(fi_eq_read(eq, &kind, &entry, sizeof entry, 0), -FI_EAGAIN);
	return NULL;
}

/* The counter and the queue are older than the connected endpoint that they serve. */
TEST(a_domain_for_unconnected_endpoints_may_have_a_connected_one, .providers = NETWORK_PROVIDERS)
{
	enum { BURST = 32 };
	struct node *host = OPEN_NODE(.threading = FI_THREAD_DOMAIN, .host = local_host());
	struct fid_cntr *counter = OPEN(cntr, host->domain);
	struct listener listener = open_listener();
	struct end server = OPEN_END(NULL, .domain_of = host);
	close_with_node(host, &counter->fid);
	OK(fi_ep_bind(server.ep, &counter->fid, FI_RECV));
	OK(fi_connect(server.ep, listener.name.bytes, NULL, 0));
	struct end client = accept_next(listener, (struct node_spec){0});
	AWAIT_EVENT(server.eq, FI_CONNECTED);
	close_listener(listener);

	pthread_t thread = start_thread(poll_events, server.eq);
	uint64_t count = 0, words[BURST];
	for (double end = now() + 0.5; now() < end; count += BURST) {
		for (uint64_t i = 0; i < BURST; i++) {
			POST(fi_inject(client.ep, &(uint64_t){count + i}, 8, 0));
			POST(fi_recv(server.ep, &words[i], 8, NULL, 0, &words[i]));
			OK(fi_cntr_add(counter, 1));
		}
		for (uint64_t i = 0; i < BURST; i++) {
			AWAIT(server.node, &words[i]);
			CHECK_EQ(words[i], count + i);
		}
	}
	is_over = true;
	join_thread(thread);
	CHECK_EQ(fi_cntr_read(counter), 2 * count);
}
