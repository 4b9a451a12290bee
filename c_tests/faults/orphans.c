/* What peers leave unreceived when they go is kept, but not without bound. */
#include "support.h"

enum { LEN = 8192, EACH = 8, MOST_CLIENTS = 1000 };

/* The kernel may give out a port again, and the server would rightly take the two for one peer. */
static struct node *open_stranger(struct node *server)
{
	static struct name used[MOST_CLIENTS];
	static int count;
	struct node *client = OPEN_NODE(.domain_of = server);
	struct name name = name_of(client);
	for (int i = 0; i < count; i++)
		if (!memcmp(used[i].bytes, name.bytes, name.len))
			return close_node(client), open_stranger(server);
	CHECK(count < MOST_CLIENTS);
	used[count++] = name;
	return client;
}

/* A client sends messages tagged with its number, and closes. Gives its name. */
static struct name visit(struct node *server, uint64_t number)
{
	struct node *client = open_stranger(server);
	struct name name = name_of(client);
	fi_addr_t to = insert_name(client, name_of(server));
	static char sent[LEN];
	fill_pattern(sent, LEN, number);
	for (int i = 0; i < EACH; i++) {
		POST(tagged_send(client, to, sent, LEN, number, FI_DELIVERY_COMPLETE));
		AWAIT(client, sent);
	}
	close_node(client);
	return name;
}

static int take_all(struct node *server, uint64_t number)
{
	int count = 0;
	for (; !peek(server, FI_ADDR_UNSPEC, number, 0, 0, server).err; count++)
		RECEIVE(server, LEN, number);
	return count;
}

/* Returns once the server has noticed that the client has gone. */
static void visit_and_be_missed(struct node *server, uint64_t number)
{
	fi_addr_t client = insert_name(server, visit(server, number));
	while (refused_send(server, client).err != FI_ECONNREFUSED)
		;
}

TEST(the_peers_that_left_first_lose_all_of_theirs_and_the_log_says_so)
{
	/* Room for 15 clients' messages. The 16th departure leaves room for 11. */
	enum { CLIENTS = 16, KEPT = 11 };
	setenv("FI_ORPHAN_LIMIT", "1M", 1);
	setenv("FI_LOG_LEVEL", "warn", 1);
	capture_stderr();
	OPEN_PAIR(server, resident, .caps = FI_TAGGED | FI_DIRECTED_RECV);
	char *received = buffer_of(LEN);
	SEND(resident, server->addr, LEN, CLIENTS);
	fi_addr_t first = resident->addr + 1;
	for (uint64_t number = 0; number < CLIENTS; number++) {
		visit_and_be_missed(server, number);
		if (number == 1)
			OK(peek(server, FI_ADDR_UNSPEC, number, 0, FI_CLAIM, received).err);
	}
	CHECK_CONTAINS(captured_stderr(), "dropped 8 unreceived messages that it left behind (FI_ORPHAN_LIMIT)");
	for (uint64_t number = 0; number < CLIENTS; number++) {
		note("client %lu", number);
		CHECK_EQ(take_all(server, number), number < CLIENTS - KEPT ? 0 : EACH);
	}

	/* An open connection's message stays, and so does a claimed one. */
	RECEIVE(server, LEN, CLIENTS);
	POST(tagged_receive(server, FI_ADDR_UNSPEC, received, LEN, 1, FI_CLAIM));
	AWAIT(server, received);
	CHECK_PATTERN(received, LEN, 1);

	POST(tagged_receive(server, first, received, LEN, 0, 0));
	AWAIT_ERROR(server, received, FI_ECONNREFUSED);
}

TEST(a_servers_memory_levels_off_although_it_receives_nothing, .seconds = 120)
{
	enum { CLIENTS = 400 };
	setenv("FI_ORPHAN_LIMIT", "2M", 1);
	struct node *server = OPEN_NODE();
	size_t resident = 0;
	for (uint64_t number = 0; number < CLIENTS; number++) {
		visit(server, number);
		if (number == CLIENTS / 4)
			resident = resident_bytes();
	}
	CHECK(resident_bytes() < resident + 6 * MIB);
	CHECK_EQ(take_all(server, CLIENTS - 1), EACH);
}
