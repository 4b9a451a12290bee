/* Large transfers read the sender's memory in place, and closing gives that memory back. */
#include "support.h"

static void close_and_reuse(int rounds)
{
	/* Announced first, yet small enough to wait in socket buffers that have grown. */
	enum { LEN = MIB };
	char *sent = malloc(LEN), *received = calloc(LEN, 1), last = 7, got = 0;
	OPEN_PAIR(a, b);
	note("closing after %d rounds of progress", rounds);
	TRANSFER(a, b, 8 * MIB);
	/* On tcp, pages are lent while other transfers are under way. */
	POST(fi_tsend(a->ep, buffer_of(LEN), LEN, NULL, b->addr, 3, NULL));
	fill_pattern(sent, LEN, 1);
	POST(fi_trecv(b->ep, received, LEN, NULL, FI_ADDR_UNSPEC, 1, 0, received));
	POST(fi_trecv(b->ep, &got, 1, NULL, FI_ADDR_UNSPEC, 2, 0, &got));
	POST(fi_tsend(a->ep, sent, LEN, NULL, b->addr, 1, sent));
	for (int round = 0; round < rounds; round++) {
		fi_cq_read(b->rx_cq, NULL, 0);
		fi_cq_read(a->tx_cq, NULL, 0);
	}
	POST(fi_tinject(a->ep, &last, 1, b->addr, 2));
	struct completion ended;
	take_completion(a, sent, &ended);
	a->unread = true;
	close_node(a);
	memset(sent, 0xee, LEN);

	if (AWAIT_END(b, received).err == 0)
		CHECK_PATTERN(received, LEN, 1);
	AWAIT(b, &got);
	CHECK_EQ(got, last);
	close_node(b);
	free(sent);
	free(received);
}

TEST(a_receive_never_succeeds_with_what_the_sender_stored_after_closing, .seconds = 60)
{
	/* The kernel may not let them grow, on a busy machine. */
	if (provider_is("tcp") && is_isolated())
		run_command("echo 4096 8388608 8388608 >/proc/sys/net/ipv4/tcp_rmem");
	for (int rounds = 0; rounds < 6; rounds++)
		close_and_reuse(rounds);
}

TEST(a_close_that_must_take_lent_pages_back_warns_of_what_goes_with_them, ONLY_ON("tcp", "only it lends pages"))
{
	setenv("FI_LINGER", "100", 1);
	OPEN_PAIR(a, b);
	char *sent = buffer_of(16 * MIB), *received = buffer_of(16 * MIB);
	TRANSFER(a, b, 8);
	POST(tagged_send(a, b->addr, sent, 16 * MIB, 1, 0));
	AWAIT_ARRIVAL(b, 1);
	a->paused = true;
	POST(tagged_receive(b, FI_ADDR_UNSPEC, received, 16 * MIB, 1, 0));
	drive();
	a->paused = false, b->paused = true;
	drive_for(0.05);
	capture_stderr();
	close_node(a);
	CHECK_CONTAINS(captured_stderr(), "other sends to it may be lost");
	b->paused = false;
	CHECK(AWAIT_END(b, received).err);
}
