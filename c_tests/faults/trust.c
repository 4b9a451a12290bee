/* Who is kept out, and what a peer that breaks the rules can do. Every target is the case's own. */
#include "scalable.h"
#include "support.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

enum { GREETING_SIZE = 192, VERSION_AT = 4, FRAME_PREFIX_SIZE = 28, NOBODY = 65534 };

/* A plain listener on loopback that stands in for some other program. */
static int listen_as_stranger(struct name *name)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	SYSTEM(bind(listener, (struct sockaddr *)&address, sizeof address));
	SYSTEM(listen(listener, 1));
	SYSTEM(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
	*name = (struct name){.len = sizeof address};
	memcpy(name->bytes, &address, sizeof address);
	return listener;
}

/* Has the node dial a stranger, which reads its greeting. Gives the stranger's socket. */
static int overhear_greeting(struct node *node, struct name *stranger, char greeting[GREETING_SIZE])
{
	int listener = listen_as_stranger(stranger), accepted;
	POST(tagged_send(node, insert_name(node, *stranger), node, 0, 1, FI_DELIVERY_COMPLETE));
	WAIT_UNTIL((accepted = accept(listener, NULL, NULL)) >= 0);
	WAIT_UNTIL(recv(accepted, greeting, GREETING_SIZE, MSG_PEEK | MSG_DONTWAIT) == GREETING_SIZE);
	close(listener);
	return accepted;
}

static const char *answer_with(const char *start)
{
	struct node *node = OPEN_NODE();
	struct name stranger;
	char greeting[GREETING_SIZE];
	int accepted = overhear_greeting(node, &stranger, greeting);
	memcpy(greeting, start, strlen(start));
	SYSTEM(send(accepted, greeting, sizeof greeting, 0));
	return AWAIT_FAILURE(node, node, stranger).text;
}

TEST(a_server_with_another_wire_version_is_named_as_such, TESTS_TCP)
{
	CHECK_CONTAINS(answer_with("WEFT\x63"), "wire version 99");
}

TEST(a_server_that_is_not_weft_is_named_as_such, TESTS_TCP)
{
	CHECK_CONTAINS(answer_with("\x03\x01"), "libfabric");
}

TEST(a_caller_with_another_wire_version_is_refused_and_logged, DIALS_SOCKETS)
{
	char greeting[GREETING_SIZE] = "WEFT\x63";
	setenv("FI_LOG_LEVEL", "warn", 1);
	capture_stderr();
	OPEN_PAIR(a, b);
	int caller = dial_link(b);
	SYSTEM(send(caller, greeting, sizeof greeting, 0));
	/* It is told our version, so that it can say why too. */
	CHECK(await_hang_up(caller) > VERSION_AT);
	CHECK_CONTAINS(captured_stderr(), "wire version 99");
	TRANSFER(a, b, 8);
}

/* The answer's incarnation tells which shard gave it. The first one takes the call. */
static uint64_t who_answers(struct scalable *called, const char *greeting, size_t split)
{
	uint64_t answer[2];
	struct fid *queue = &called->rx[0]->rx_cq->fid;
	struct pollfd sleeper = {.events = POLLIN};
	OK(fi_control(queue, FI_GETWAIT, &sleeper.fd));
	int caller = dial_port(name_of_scalable(called));
	SYSTEM(setsockopt(caller, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
	SYSTEM(send(caller, greeting, split, 0));
	fi_cq_read(called->rx[0]->rx_cq, NULL, 0);
	drive_for(0.02);
	/* The first part does not keep it awake. */
	WAIT_UNTIL(!fi_trywait(called->owner->fabric, &queue, 1) && !poll(&sleeper, 1, 0));
	SYSTEM(send(caller, greeting + split, GREETING_SIZE - split, 0));
	WAIT_UNTIL(recv(caller, answer, sizeof answer, MSG_PEEK | MSG_DONTWAIT) == sizeof answer);
	close(caller);
	return answer[1];
}

TEST(a_greeting_that_comes_in_two_parts_reaches_the_shard_that_it_names, ONLY_ON("tcp", "it has one port"))
{
	enum { SHARD_AT = 7, LAST_SHARD = (CONTEXTS - 1) << 2 };
	struct name stranger;
	char greeting[GREETING_SIZE];
	struct node *node = OPEN_NODE();
	close(overhear_greeting(node, &stranger, greeting));
	AWAIT_FAILURE(node, node, stranger);
	USE_SHARDS();
	struct scalable called = OPEN_SCALABLE(.wait = FI_WAIT_FD);
	uint64_t first = who_answers(&called, greeting, GREETING_SIZE);
	greeting[SHARD_AT] |= LAST_SHARD;
	uint64_t last = who_answers(&called, greeting, GREETING_SIZE);
	CHECK(first != last);
	for (size_t split = 1; split <= SHARD_AT + 1; split++)
		CHECK_EQ(who_answers(&called, greeting, split), last);
	int caller = dial_port(name_of_scalable(&called));
	SYSTEM(send(caller, greeting, 2, 0));
	drive_for(0.02);
	SYSTEM(shutdown(caller, SHUT_WR));
	await_hang_up(caller);
}

/* Small numbers reach more of the parser than random bytes do. */
static void fill_with_frames(unsigned char *bytes, size_t len, uint64_t *state)
{
	for (size_t i = 0; i < len; i++)
		bytes[i] = random_below(state, 3) ? 0 : random_below(state, random_below(state, 4) ? 4 : 256);
	for (size_t at = 0; at + FRAME_PREFIX_SIZE <= len; at += FRAME_PREFIX_SIZE + bytes[at]) {
		memset(bytes + at + 1, 0, random_below(state, 10) ? 3 : 0);
		bytes[at] = random_below(state, 2) * 8 * random_below(state, 12);
		bytes[at + 4] = random_below(state, 24);
	}
}

TEST(malformed_frames_cost_only_their_connection, TESTS_TCP, .quick = true)
{
	struct node *other = OPEN_NODE(.provider = "tcp");
	struct name stranger;
	char greeting[GREETING_SIZE];
	close(overhear_greeting(other, &stranger, greeting));
	AWAIT_END(other, other);
	close_node(other);

	OPEN_PAIR(a, b, .caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC);
	struct region region = new_region(b, 4096, REMOTE_ACCESS);
	char *sent = pattern_of(MIB, 0x7777);
	/* Operations with the honest peer, which frames of the other must not be able to touch. */
	POST(tagged_send(b, a->addr, sent, MIB, 0x7777, 0));
	AWAIT_ARRIVAL(a, 0x7777);
	for (uint64_t seed = 0; seed < 300; seed++) {
		unsigned char frames[1000];
		int caller = dial_port(name_of(b));
		note("seed %lu", seed);
		fill_with_frames(frames, sizeof frames, &(uint64_t){seed});
		SYSTEM(send(caller, greeting, sizeof greeting, 0));
		SYSTEM(send(caller, frames, sizeof frames, MSG_NOSIGNAL));
		shutdown(caller, SHUT_WR);
		await_hang_up(caller);
	}
	CHECK_QUIET(b);
	RECEIVE(a, MIB, 0x7777);
	AWAIT(b, sent);
	TRANSFER(a, b, MIB);
	CHECK_FILLED(region.bytes, 4096, 0);
}

/* Overwrites this process's own view of the memory that it shares with its one peer. */
static void scribble_on_rings(struct node *node, struct peer parent)
{
	char line[512];
	unsigned char *start, *end;
	uint64_t seed;
	int found = 0;
	echo_once(node, parent);
	HEAR(parent, seed);
	node->paused = true;
	FILE *maps = fopen("/proc/self/maps", "r");
	while (fgets(line, sizeof line, maps))
		if (strstr(line, "memfd:weft-channel") && sscanf(line, "%p-%p", &start, &end) == 2) {
			uint64_t mask = seed % 2 ? 0xff : 0x03;
			for (found++; start < end; start++)
				*start = seed ? random_below(&seed, 256) & mask : 0xff;
		}
	fclose(maps);
	CHECK(found);
	barrier(parent);
}

TEST(a_corrupt_ring_costs_only_its_peer, TESTS_SHM)
{
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_RMA);
	for (uint64_t seed = 0; seed < 12; seed++) {
		struct remote vandal = start_remote(node, (struct node_spec){0}, scribble_on_rings);
		char *sent = buffer_of(MIB);
		note("seed %lu", seed);
		echo(node, vandal.addr);
		POST(tagged_send(node, vandal.addr, sent, MIB, 1, 0));
		TELL(vandal.peer, seed);
		barrier(vandal.peer);
		drive_for(0.02);
		kill_peer(vandal.peer);
		AWAIT_END(node, sent);
	}
	struct remote honest = start_remote(node, (struct node_spec){0}, echo_once);
	echo(node, honest.addr);
	dismiss_remote(honest);
}

static void be_another_user(struct peer parent, void *argument)
{
	(void)argument;
	SYSTEM(setuid(NOBODY));
	if (provider_is("hybrid"))
		setenv("FI_STATS", "1", 1);
	struct node *node = OPEN_NODE();
	fi_addr_t other = meet(parent, node);
	if (provider_is("shm")) {
		CHECK_EQ(refused_send(node, other).err, FI_EACCES);
		barrier(parent);
		return;
	}
	echo_once(node, parent);
	barrier(parent);
	capture_stderr();
	close_node(node);
	const char *counters = captured_stderr();
	CHECK(used_link(counters, "tcp") && !used_link(counters, "shm"));
}

TEST(another_user_gets_no_shared_memory, TESTS_SHM)
{
	if (seteuid(NOBODY) || seteuid(0))
		skip("needs to run as root");
	struct peer peer = start_peer(be_another_user, NULL);
	struct node *node = OPEN_NODE();
	fi_addr_t other = meet(peer, node);
	if (provider_is("shm"))
		CHECK_EQ(refused_send(node, other).err, FI_EACCES);
	else
		echo(node, other);
	barrier(peer);
	join_peer(peer);
	CHECK_EQ(peek(node, FI_ADDR_UNSPEC, 0, ~0ull, 0, node).err, FI_ENOMSG);
}

/* The dialling side checks too, so this goes round it. */
TEST(a_listener_refuses_another_user_before_reading, TESTS_SHM)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	struct node *node = OPEN_NODE();
	if (seteuid(NOBODY))
		skip("needs to run as root");
	int caller = dial_link(node);
	SYSTEM(seteuid(0));
	capture_stderr();
	await_hang_up(caller);
	CHECK_CONTAINS(captured_stderr(), "another user");
}

static const char *key_in_hints;

static void set_auth_key(struct fi_info *hints)
{
	hints->ep_attr->auth_key = (uint8_t *)strdup(key_in_hints);
	hints->ep_attr->auth_key_size = strlen(key_in_hints);
}

static void set_domain_auth_key(struct fi_info *hints)
{
	hints->domain_attr->auth_key = (uint8_t *)strdup(key_in_hints);
	hints->domain_attr->auth_key_size = strlen(key_in_hints);
}

static void forbid_shared_memory(struct node *node)
{
	OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &(bool){false},
		     sizeof(bool)));
}

static struct node_spec with_key(const char *key, void (*place)(struct fi_info *hints))
{
	key_in_hints = key;
	return (struct node_spec){.edit_hints = key ? place : NULL, .before_enable = forbid_shared_memory};
}

static void check_kept_apart(struct node *caller, struct node *server)
{
	struct completion refusal = refused_send(caller, insert_name(caller, name_of(server)));
	CHECK_EQ(refusal.err, FI_EKEYREJECTED);
	CHECK_CONTAINS(refusal.text, "secret");
	CHECK_EQ(peek(server, FI_ADDR_UNSPEC, 0, ~0ull, 0, server).err, FI_ENOMSG);
}

static struct node *open_with_key(const char *key, void (*place)(struct fi_info *hints))
{
	struct node_spec spec = with_key(key, place);
	return open_node(&spec);
}

TEST(only_equal_auth_keys_connect, .providers = NETWORK_PROVIDERS, .quick = true)
{
	struct node *server = open_with_key("open sesame", set_auth_key);
	struct node *member = open_with_key("open sesame", set_domain_auth_key);
	struct node *wrong = open_with_key("open barley", set_auth_key);
	struct node *keyless = open_with_key(NULL, NULL);
	check_kept_apart(wrong, server);
	check_kept_apart(keyless, server);
	check_kept_apart(server, keyless);
	check_transfer(HERE, member, insert_name(member, name_of(server)), server, MIB);
}

static void call_with_secret(struct peer parent, void *secret)
{
	setenv("FI_TCP_SECRET", secret, 1);
	struct node *node = open_with_key(NULL, NULL);
	fi_addr_t server = meet(parent, node);
	if (strcmp(secret, "open sesame"))
		CHECK_EQ(refused_send(node, server).err, FI_EKEYREJECTED);
	else
		SEND(node, server, MIB, 2);
	barrier(parent);
}

TEST(only_equal_secrets_in_the_environment_connect, .providers = NETWORK_PROVIDERS)
{
	struct peer wrong = start_peer(call_with_secret, "open barley");
	struct peer right = start_peer(call_with_secret, "open sesame");
	setenv("FI_TCP_SECRET", "open sesame", 1);
	struct node *server = open_with_key(NULL, NULL);
	meet(wrong, server);
	barrier(wrong);
	meet(right, server);
	RECEIVE(server, MIB, 2);
	barrier(right);
	join_peer(wrong);
	join_peer(right);
	CHECK_EQ(peek(server, FI_ADDR_UNSPEC, 0, ~0ull, 0, server).err, FI_ENOMSG);
}

TEST(neither_the_secret_nor_a_message_reaches_a_listener_without_it, TESTS_TCP)
{
	struct node *node = open_with_key("open sesame", set_auth_key);
	struct name stranger;
	char heard[2 * GREETING_SIZE];
	int accepted = overhear_greeting(node, &stranger, heard);
	drive_for(0.05);
	CHECK_EQ(recv(accepted, heard, sizeof heard, 0), GREETING_SIZE);
	CHECK(!memmem(heard, GREETING_SIZE, "sesame", 6));
	/* Its own greeting is no proof either. */
	SYSTEM(send(accepted, heard, GREETING_SIZE, 0));
	CHECK_EQ(AWAIT_FAILURE(node, node, stranger).err, FI_EKEYREJECTED);
}
