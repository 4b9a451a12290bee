/* After a few quick exchanges, a poll stays for the next reply and guesses its kind. Each case
 * earns that, then answers with something other than the guess. */
#include "test.h"

enum { USUAL_TAG = 1, OTHER_TAG = 2, EXCHANGES = 40 };

struct party {
	struct node *asker, *answerer, *bystander;
};

/* One poll, which leaves any completion in the queue. */
static void poll_once(struct node *node)
{
	fi_cq_read(node->rx_cq, NULL, 0);
}

/* The asker's next poll is the one that may stay. */
static void ask(struct party party)
{
	char question[8];
	party.asker->paused = true;
	POST(tagged_receive(party.answerer, FI_ADDR_UNSPEC, question, sizeof question, 0, 0));
	OK(fi_tinject(party.asker->ep, "question", sizeof question, party.answerer->addr, 0));
	poll_once(party.asker);
	AWAIT(party.answerer, question);
	party.asker->paused = false;
}

static void answer(struct party party, struct node *from, size_t len, uint64_t tag)
{
	OK(fi_tinject(from->ep, pattern_of(len, tag), len, party.asker->addr, tag));
}

static char *expect(struct party party, size_t len, uint64_t tag)
{
	char *reply = buffer_of(len);
	POST(tagged_receive(party.asker, FI_ADDR_UNSPEC, reply, len, tag, 0));
	return reply;
}

static struct completion check_reply(struct party party, char *reply, size_t len, uint64_t tag)
{
	struct completion done = AWAIT(party.asker, reply);
	CHECK_EQ(done.len, len);
	CHECK_EQ(done.tag, tag);
	CHECK_PATTERN(reply, len, tag);
	return done;
}

static void exchange_as_usual(struct party party, int times)
{
	while (times--) {
		char *reply = expect(party, 8, USUAL_TAG);
		ask(party);
		answer(party, party.answerer, 8, USUAL_TAG);
		struct completion done = check_reply(party, reply, 8, USUAL_TAG);
		CHECK_EQ(done.flags, FI_RECV | FI_TAGGED);
		CHECK_EQ(done.source, party.answerer->addr);
	}
}

static struct party earn_stays(void)
{
	struct node *nodes[3];
	open_group(nodes, 3, &(struct node_spec){.caps = FI_MSG | FI_TAGGED | FI_SOURCE});
	TRANSFER(nodes[0], nodes[1], 8);
	TRANSFER(nodes[2], nodes[0], 8);
	struct party party = {nodes[0], nodes[1], nodes[2]};
	exchange_as_usual(party, EXCHANGES);
	return party;
}

TEST(a_long_dialogue_never_runs_out_of_room_or_credit, TESTS_SHM, .quick = true)
{
	exchange_as_usual(earn_stays(), 10000);
}

TEST(a_reply_of_any_length_arrives_whole, TESTS_SHM)
{
	struct party party = earn_stays();
	for (size_t len = 0; len <= 40; len++) {
		char *reply = expect(party, 64, USUAL_TAG);
		ask(party);
		answer(party, party.answerer, len, USUAL_TAG);
		check_reply(party, reply, len, USUAL_TAG);
		exchange_as_usual(party, EXCHANGES);
	}
}

TEST(a_reply_that_is_too_long_is_truncated, TESTS_SHM)
{
	struct party party = earn_stays();
	char *reply = buffer_of(8);
	POST(tagged_receive(party.asker, FI_ADDR_UNSPEC, reply, 4, USUAL_TAG, 0));
	ask(party);
	answer(party, party.answerer, 8, USUAL_TAG);
	CHECK_EQ(AWAIT_ERROR(party.asker, reply, FI_ETRUNC).olen, 4);
	CHECK_FILLED(reply + 4, 4, 0);
}

TEST(a_reply_with_another_tag_is_kept_for_its_own_receive, TESTS_SHM)
{
	struct party party = earn_stays();
	char *reply = expect(party, 8, USUAL_TAG);
	ask(party);
	answer(party, party.answerer, 8, OTHER_TAG);
	answer(party, party.answerer, 8, USUAL_TAG);
	check_reply(party, reply, 8, USUAL_TAG);
	check_reply(party, expect(party, 8, OTHER_TAG), 8, OTHER_TAG);
}

TEST(a_reply_with_data_reports_it, TESTS_SHM)
{
	struct party party = earn_stays();
	char *reply = expect(party, 8, USUAL_TAG);
	ask(party);
	OK(fi_tinjectdata(party.answerer->ep, pattern_of(8, USUAL_TAG), 8, 77, party.asker->addr,
			  USUAL_TAG));
	struct completion done = check_reply(party, reply, 8, USUAL_TAG);
	CHECK_EQ(done.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
	CHECK_EQ(done.data, 77);
	exchange_as_usual(party, EXCHANGES);
}

TEST(an_untagged_reply_takes_no_tagged_receive, TESTS_SHM)
{
	struct party party = earn_stays();
	char *tagged = expect(party, 8, 0), *untagged = buffer_of(8);
	POST(fi_recv(party.asker->ep, untagged, 8, NULL, FI_ADDR_UNSPEC, untagged));
	ask(party);
	OK(fi_inject(party.answerer->ep, pattern_of(8, 0), 8, party.asker->addr));
	CHECK_EQ(check_reply(party, untagged, 8, 0).flags, FI_RECV | FI_MSG);
	CHECK_QUIET(party.asker);
	answer(party, party.answerer, 8, 0);
	check_reply(party, tagged, 8, 0);
}

TEST(another_peer_is_heard_while_the_reply_is_awaited, TESTS_SHM)
{
	struct party party = earn_stays();
	char *reply = expect(party, 8, USUAL_TAG);
	ask(party);
	answer(party, party.bystander, 8, USUAL_TAG);
	CHECK_EQ(check_reply(party, reply, 8, USUAL_TAG).source, party.bystander->addr);
}

TEST(a_poll_returns_when_no_reply_comes, TESTS_SHM)
{
	struct party party = earn_stays();
	char *reply = expect(party, 8, USUAL_TAG);
	ask(party);
	CHECK_QUIET(party.asker);
	answer(party, party.answerer, 8, USUAL_TAG);
	check_reply(party, reply, 8, USUAL_TAG);
}

/* Each side polls once in vain, so that its next poll is the one that may stay. */
static struct completion read_word(struct node *a, struct node *b, struct region region, uint64_t key)
{
	uint64_t word = 0, *theirs = (uint64_t *)region.bytes;
	++*theirs;
	POST(rma_read(a, b->addr, &word, sizeof word, region.address, key, FI_COMPLETION));
	poll_once(a);
	poll_once(b);
	poll_once(b);
	struct completion done = AWAIT_END(a, &word);
	CHECK_EQ(word, done.err ? 0 : *theirs);
	return done;
}

TEST(a_refusal_or_a_message_may_come_in_place_of_an_access, TESTS_SHM)
{
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	struct region region = new_region(b, 8, REMOTE_ACCESS);
	TRANSFER(a, b, 8);
	FOR_SOME_SIZES(len) {
		for (int i = 0; i < EXCHANGES; i++)
			CHECK_EQ(read_word(a, b, region, region.key).err, 0);
		CHECK_EQ(read_word(a, b, region, region.key + 1).err, FI_ENOKEY);
		TRANSFER(a, b, len);
	}
}
