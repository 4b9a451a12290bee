/* Seeded random sends, receives, peeks and cancels, checked against two plain lists. */
#include "test.h"

enum { SENDERS = 3, STEPS = 3000, LONGEST = 100000 };
/* Every receive of the model wants this bit clear, so none takes the message of a TRANSFER. */
#define OWN_TAGS ((uint64_t)1 << 14)

struct entry {
	bool tagged;
	fi_addr_t source;
	uint64_t tag, ignore, serial;
	size_t len;
	char *bytes;
};

struct list {
	struct entry entries[STEPS];
	size_t count;
};

static struct list posted, waiting;
static struct node *nodes[SENDERS + 1];
static struct node *receiver;
static uint64_t state;

static bool accepts(const struct entry *receive, const struct entry *message)
{
	return receive->tagged == message->tagged &&
	       (receive->source == FI_ADDR_UNSPEC || receive->source == message->source) &&
	       (!receive->tagged || !((receive->tag ^ message->tag) & ~receive->ignore));
}

static struct entry take(struct list *list, struct entry *entry)
{
	struct entry taken = *entry;
	memmove(entry, entry + 1, (char *)&list->entries[--list->count] - (char *)entry);
	return taken;
}

static struct entry *first_message_for(const struct entry *receive)
{
	for (size_t i = 0; i < waiting.count; i++)
		if (accepts(receive, &waiting.entries[i]))
			return &waiting.entries[i];
	return NULL;
}

static uint64_t random_tag(void)
{
	return random_below(&state, 4) | random_below(&state, 2) << 32 | random_below(&state, 2) << 63;
}

static struct entry random_receive(void)
{
	static const uint64_t masks[] = {0, 0, 0, 1, 3, 1ull << 32, 1ull << 63 | 2, ~OWN_TAGS};
	return (struct entry){
		.tagged = random_below(&state, 8),
		.source = random_below(&state, 2) ? FI_ADDR_UNSPEC : random_below(&state, SENDERS),
		.tag = random_tag(),
		.ignore = masks[random_below(&state, COUNT_OF(masks))],
	};
}

static void check_describes(struct completion done, struct entry message)
{
	CHECK_EQ(done.err, 0);
	CHECK_EQ(done.data, message.serial);
	CHECK_EQ(done.len, message.len);
	CHECK_EQ(done.source, message.source);
	if (message.tagged)
		CHECK_EQ(done.tag, message.tag);
}

static void finish_send(struct entry message)
{
	AWAIT(nodes[message.source], message.bytes);
	free(message.bytes);
}

static void check_matched(struct entry receive, struct entry message)
{
	check_describes(AWAIT_END(receiver, receive.bytes), message);
	CHECK_PATTERN(receive.bytes, message.len, message.serial);
	finish_send(message);
	free(receive.bytes);
}

static void step_send(uint64_t serial)
{
	struct entry message = {.tagged = random_below(&state, 8), .serial = serial};
	message.source = random_below(&state, SENDERS);
	message.tag = random_tag();
	message.len = random_below(&state, random_below(&state, 10) ? 100 : LONGEST);
	message.bytes = malloc(message.len + 1);
	fill_pattern(message.bytes, message.len, serial);
	struct node *sender = nodes[message.source];
	POST(message.tagged ? fi_tsenddata(sender->ep, message.bytes, message.len, NULL, serial,
					   receiver->addr, message.tag, message.bytes) :
			      fi_senddata(sender->ep, message.bytes, message.len, NULL, serial,
					  receiver->addr, message.bytes));
	/* Fixes the order of arrival among the senders. */
	TRANSFER(sender, receiver, 0);
	for (size_t i = 0; i < posted.count; i++)
		if (accepts(&posted.entries[i], &message)) {
			check_matched(take(&posted, &posted.entries[i]), message);
			return;
		}
	waiting.entries[waiting.count++] = message;
}

static void post_receive(struct entry receive)
{
	receive.bytes = malloc(LONGEST);
	POST(receive.tagged ? fi_trecv(receiver->ep, receive.bytes, LONGEST, NULL, receive.source,
				       receive.tag, receive.ignore, receive.bytes) :
			      fi_recv(receiver->ep, receive.bytes, LONGEST, NULL, receive.source,
				      receive.bytes));
	struct entry *message = first_message_for(&receive);
	if (message)
		check_matched(receive, take(&waiting, message));
	else
		posted.entries[posted.count++] = receive;
}

static void step_peek(void)
{
	static const uint64_t extras[] = {0, 0, FI_CLAIM, FI_DISCARD};
	uint64_t extra = extras[random_below(&state, COUNT_OF(extras))];
	struct entry receive = random_receive();
	struct fi_context context;
	receive.tagged = true;
	struct entry *message = first_message_for(&receive);
	struct completion found = peek(receiver, receive.source, receive.tag, receive.ignore, extra, &context);
	if (!message) {
		CHECK_EQ(found.err, FI_ENOMSG);
		return;
	}
	check_describes(found, *message);
	if (extra == FI_CLAIM) {
		POST(fi_trecvmsg(receiver->ep, &(struct fi_msg_tagged){.context = &context},
				 FI_CLAIM | FI_DISCARD));
		AWAIT(receiver, &context);
	}
	if (extra)
		finish_send(take(&waiting, message));
}

static void cancel_posted(size_t index)
{
	struct entry receive = take(&posted, &posted.entries[index]);
	OK(fi_cancel(&receiver->ep->fid, receive.bytes));
	AWAIT_ERROR(receiver, receive.bytes, FI_ECANCELED);
	free(receive.bytes);
}

static void run_model(uint64_t seed, int steps)
{
	state = seed;
	open_group(nodes, SENDERS + 1,
		   &(struct node_spec){.caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE});
	receiver = nodes[SENDERS];
	for (int step = 0; step < steps; step++) {
		/* Phases in which first one list, then the other, grows long. */
		uint64_t sends = step / 250 % 2 ? 20 : 65, choice = random_below(&state, 100);
		note("seed %lu, step %d", seed, step);
		if (choice < sends)
			step_send(step);
		else if (choice < 85)
			post_receive(random_receive());
		else if (choice < 95)
			step_peek();
		else if (posted.count)
			cancel_posted(random_below(&state, posted.count));
	}
	while (posted.count)
		cancel_posted(0);
	while (waiting.count)
		post_receive((struct entry){waiting.entries[0].tagged, FI_ADDR_UNSPEC, .ignore = ~0ull});
	close_all_nodes();
}

TEST(long_runs, .seconds = 60)
{
	for (uint64_t seed = 1; seed <= 4; seed++)
		run_model(seed, STEPS);
}

TEST(short_run, .quick = true)
{
	run_model(5, 500);
}
