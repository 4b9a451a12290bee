/* One server, and clients that are killed at random moments and restarted under checked traffic. */
#include "support.h"

enum { CLIENTS = 4, SLOTS = 2 * CLIENTS, LONGEST = 600000, REQUEST = 1 };

/* A request's remote data is its seed; the reply holds the pattern of the next seed. */
static size_t length_for(uint64_t seed)
{
	return 1 + random_below(&seed, seed % 4 ? 2000 : LONGEST);
}

struct introduction {
	struct name server, own;
	struct region region;
	uint64_t seed;
};

static void be_client(struct peer parent, void *argument)
{
	struct introduction *given = argument;
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA, .name = given->own.len ? &given->own : NULL);
	struct name name = name_of(node);
	fi_addr_t server = insert_name(node, given->server);
	char *sent = buffer_of(LONGEST), *received = buffer_of(LONGEST);
	TELL(parent, name);
	HEAR(parent, name);
	for (uint64_t seed = given->seed;; seed += 2) {
		size_t len = length_for(seed);
		fill_pattern(sent, len, seed);
		POST(fi_tsenddata(node->ep, sent, len, NULL, seed, server, REQUEST, sent));
		/* Replies to the client that had this address before may come first. */
		for (struct completion reply = {0}; reply.tag != seed;) {
			POST(fi_trecv(node->ep, received, LONGEST, NULL, FI_ADDR_UNSPEC, 0, ~0ull, received));
			reply = AWAIT(node, received);
			CHECK_EQ(reply.len, length_for(reply.tag));
			CHECK_PATTERN(received, reply.len, reply.tag + 1);
		}
		AWAIT(node, sent);

		POST(rma_read(node, server, received, len, given->region.address, given->region.key, 0));
		AWAIT(node, received);
		CHECK_PATTERN(received, len, 0);
	}
}

static struct node *server;
static struct slot {
	char bytes[LONGEST];
} *slots;
static size_t served;

static void post_slot(struct slot *slot)
{
	POST(tagged_receive(server, FI_ADDR_UNSPEC, slot, LONGEST, REQUEST, 0));
}

/* A slot takes a request, carries the reply, and is posted again however either ends. */
static void serve(struct completion done)
{
	if (done.err && !means_peer_is_gone(done.err))
		FAIL("%s: %s", fi_strerror(done.err), done.text);
	if (done.err || done.flags & FI_SEND) {
		post_slot(done.context);
		return;
	}
	CHECK_EQ(done.len, length_for(done.data));
	CHECK_PATTERN(done.context, done.len, done.data);
	fill_pattern(done.context, done.len, done.data + 1);
	served++;
	ssize_t result = done.source == FI_ADDR_NOTAVAIL ? -FI_ECONNRESET :
		RETRY(tagged_send(server, done.source, done.context, done.len, done.data, 0));
	CHECK(!result || means_peer_is_gone(-result));
	if (result)
		post_slot(done.context);
}

static void serve_until(size_t count)
{
	struct completion done;
	for (double since = 0; served < count; keep_waiting(HERE, "requests", &since, WAIT_SECONDS))
		while (take_completion(server, ANY_CONTEXT, &done))
			serve(done);
}

struct client {
	struct peer peer;
	struct name name;
	fi_addr_t addr;
};

static void start_client(struct client *client, struct introduction given, bool same_address)
{
	if (same_address)
		given.own = client->name;
	else if (client->name.len)
		OK(fi_av_remove(server->av, &client->addr, 1, 0));
	client->peer = start_peer(be_client, &given);
	HEAR(client->peer, client->name);
	if (!same_address)
		client->addr = insert_name(server, client->name);
	TELL(client->peer, client->name);
}

static void soak(size_t restarts)
{
	struct client clients[CLIENTS] = {0};
	size_t descriptors = 0, resident = 0;
	uint64_t state = 1;
	server = OPEN_NODE(.caps = FI_TAGGED | FI_RMA | FI_SOURCE);
	slots = buffer_of(SLOTS * sizeof *slots);
	struct introduction given = {name_of(server), .region = new_region(server, LONGEST, FI_REMOTE_READ)};
	fill_pattern(given.region.bytes, LONGEST, 0);
	memset(slots, 1, SLOTS * sizeof *slots);
	for (int i = 0; i < SLOTS; i++)
		post_slot(&slots[i]);

	for (size_t round = 0; round < CLIENTS + restarts; round++) {
		struct client *client = &clients[round < CLIENTS ? round : random_below(&state, CLIENTS)];
		note("round %zu", round);
		if (round >= CLIENTS)
			kill_peer(client->peer);
		given.seed = (round + 1) << 32;
		start_client(client, given, round >= CLIENTS && random_below(&state, 2));
		serve_until(served + random_below(&state, 20));
		if (round == restarts / 4) {
			descriptors = open_descriptors();
			resident = resident_bytes();
		}
	}
	printf("%zu restarts, %zu requests; descriptors %zu then %zu, resident %zu then %zu KiB\n", restarts,
	       served, descriptors, open_descriptors(), resident / KIB, resident_bytes() / KIB);
	CHECK(open_descriptors() <= descriptors + CLIENTS);
	CHECK(resident_bytes() <= resident + 8 * MIB);
	for (int i = 0; i < CLIENTS; i++)
		kill_peer(clients[i].peer);
	server->unread = true;
	while (take_completion(server, ANY_CONTEXT, &(struct completion){0}))
		;
}

TEST(briefly, .seconds = 60)
{
	soak(100);
}

TEST(at_length, .on_request = true, .seconds = 1200)
{
	soak(2500);
}
