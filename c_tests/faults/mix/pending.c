/* Follows each operation from its call to its one end. */
#include "player.h"

struct pending *free_slot(struct pending *slots, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (!slots[i].operation)
			return &slots[i];
	return NULL;
}

struct pending *first_pending(struct pending *slots, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (slots[i].operation)
			return &slots[i];
	return NULL;
}

void release(struct pending *slot)
{
	/* Bytes that the library reads from here later will be wrong at the peer. */
	if (is_transmit(slot->operation))
		explicit_bzero(slot->buffer, slot->operation->len);
	free(slot->buffer);
	*slot = (struct pending){0};
}

static void end(struct operation *operation, enum state state, int err)
{
	operation->err = err;
	operation->ended = moment();
	operation->state = state;
}

void check_failure(const struct operation *operation, int address, const struct completion *done)
{
	if (done->err == FI_ECANCELED && operation->is_cancelled)
		return;
	REQUIRE(address != NO_ADDRESS, operation, "the failure names no peer: %s", done->text);
	REQUIRE(may_be_broken(me.life, address, moment()), operation, "nothing explains \"%s\": %s",
		fi_strerror(done->err), done->text);
	REQUIRE(done->err != FI_EPROTO && done->err != FI_EOTHER && done->err != FI_ECANCELED, operation,
		"no fault causes \"%s\": %s", fi_strerror(done->err), done->text);
}

bool note_result(struct pending *slot, ssize_t result)
{
	struct operation *operation = slot->operation;
	if (!result) {
		me.transmits_accepted += is_transmit(operation);
		return true;
	}
	end(operation, REFUSED, result == -FI_EAGAIN ? 0 : -result);
	if (operation->err)
		check_failure(operation, operation->address, &(struct completion){.err = -result, .text = "the call"});
	release(slot);
	return false;
}

void cancel(struct pending *slot)
{
	struct operation *operation = slot->operation;
	if (!operation || operation->kind == PEEK || operation->kind == FETCH)
		return;
	operation->is_cancelled = true;
	ssize_t result = fi_cancel(&me.node->ep->fid, operation);
	REQUIRE(!result || result == -FI_ENOENT, operation, "fi_cancel returned %zd", result);
}

static void end_transmit(struct pending *slot, const struct completion *done)
{
	static const uint64_t flags[] = {[SEND] = FI_SEND, [WRITE] = FI_RMA | FI_WRITE,
					 [READ] = FI_RMA | FI_READ, [ADD] = FI_ATOMIC};
	struct operation *operation = slot->operation;
	end(operation, done->err ? FAILED : SUCCEEDED, done->err);
	me.transmits_failed += done->err != 0;
	if (done->err)
		check_failure(operation, operation->address, done);
	REQUIRE((done->flags & flags[operation->kind]) == flags[operation->kind], operation,
		"its entry has the flags %#lx", done->flags);
	if (operation->kind != SEND)
		end_access(slot, !done->err);
	release(slot);
}

/* An inject has no context, so all that is known is its peer and when the entry was written. */
static void note_failed_inject(const struct completion *done)
{
	struct operation *failure = record((struct operation){
		.kind = INJECT_FAILURE, .life = me.number, .address = address_named_in(done->text)});
	failure->posted = me.life->caught_up;
	end(failure, FAILED, done->err);
	me.transmits_failed++;
	check_failure(failure, failure->address, done);
}

static struct pending *slot_with(struct pending *slots, size_t count, void *context)
{
	for (size_t i = 0; i < count; i++)
		if (slots[i].operation && slots[i].operation->state == POSTED && slots[i].context == context)
			return &slots[i];
	return NULL;
}

static void take_entry(const struct completion *done)
{
	struct pending *slot;
	if (done->flags & FI_REMOTE_WRITE)
		take_remote_data(done);
	else if (!done->context && done->err)
		note_failed_inject(done);
	else if ((slot = slot_with(me.transmits, MAX_TRANSMITS, done->context)))
		end_transmit(slot, done);
	else if ((slot = slot_with(me.receives, MAX_RECEIVES, done->context)))
		end_receive(slot, done);
	else
		REQUIRE(false, done->context, "an entry for no operation under way: flags %#lx, error %d %s",
			done->flags, done->err, done->text);
}

static void take_error(struct fid_cq *cq)
{
	struct fi_cq_err_entry error = {0};
	char text[512] = "";
	RETURNS(fi_cq_readerr(cq, &error, 0), 1);
	take_entry(&(struct completion){error.op_context, error.buf, error.flags, error.data, error.tag,
					error.len, error.olen, FI_ADDR_NOTAVAIL, error.err,
					fi_cq_strerror(cq, error.prov_errno, error.err_data, text, sizeof text)});
}

void take_entries(bool may_sleep)
{
	struct fid_cq *cq = me.node->tx_cq;
	struct fi_cq_tagged_entry entries[16];
	fi_addr_t sources[COUNT_OF(entries)];
	size_t room = 1 + below(COUNT_OF(entries));
	double before = moment();
	ssize_t count = may_sleep ? fi_cq_sreadfrom(cq, entries, room, sources, NULL, 1) :
				    fi_cq_readfrom(cq, entries, room, sources);
	if (count == -FI_EAGAIN)
		me.life->caught_up = before;
	else if (count == -FI_EAVAIL)
		take_error(cq);
	else
		REQUIRE(count > 0 || (may_sleep && count == -FI_EINTR), NULL, "reading the queue gave %zd", count);
	for (ssize_t i = 0; i < count; i++) {
		struct fi_cq_tagged_entry *entry = &entries[i];
		take_entry(&(struct completion){entry->op_context, entry->buf, entry->flags, entry->data,
						entry->tag, entry->len, 0, sources[i], 0, ""});
	}
}

void check_bytes(const struct operation *operation, const char *bytes, size_t len, uint64_t seed, size_t from)
{
	char *expected = malloc(len ?: 1);
	CHECK(expected);
	fill_pattern(expected, len, seed);
	if (memcmp(bytes + from, expected + from, len - from)) {
		while (bytes[from] == expected[from])
			from++;
		REQUIRE(false, operation, "byte %zu of %zu is %#hhx, not %#hhx", from, len, bytes[from], expected[from]);
	}
	free(expected);
}
