/* Between local peers, a long message needs only one of the two to be running. */
#include "test.h"

TEST(a_medium_send_completes_without_the_receiver, .providers = SHM_PROVIDERS)
{
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
	/* Often enough for the trials that choose the kind of store, and for chunks to be lent again. */
	for (size_t len = 24 * KIB + 1; len <= 128 * KIB; len += 2 * KIB + 1) {
		note("%zu bytes", len);
		char *sent = pattern_of(len, 1);
		b->paused = true;
		POST(tagged_send(a, b->addr, sent, len, 1, 0));
		AWAIT(a, sent);
		memset(sent, 0, len);
		b->paused = false;
		RECEIVE(b, len, 1);
	}
}

TEST(a_burst_beyond_the_shared_buffers_arrives_without_the_sender, .providers = SHM_PROVIDERS)
{
	enum { COUNT = 24 };
	OPEN_PAIR(a, b);
	char *sent[COUNT];
	TRANSFER(a, b, 8);
	for (int i = 0; i < COUNT; i++) {
		sent[i] = pattern_of(96 * KIB, i);
		OK(tagged_send(a, b->addr, sent[i], 96 * KIB, i, 0));
	}
	a->paused = true;
	for (int i = 0; i < COUNT; i++)
		RECEIVE(b, 96 * KIB, i);
	a->paused = false;
	for (int i = 0; i < COUNT; i++)
		AWAIT(a, sent[i]);
}
