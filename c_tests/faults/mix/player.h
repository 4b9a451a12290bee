/* What one life does and checks for itself. audit.h has what needs the whole history. */
#pragma once

#include "ledger.h"

enum { MAX_TRANSMITS = 64, MAX_RECEIVES = 24, LONGEST_MESSAGE = MIB + 1, MULTI_RECEIVE_MINIMUM = 64 };

/* An operation under way. Its buffer is freed at its end, so the sanitizer sees a late use. */
struct pending {
	struct operation *operation;
	char *buffer;
	struct window *window;       /* of a read or a write */
	struct life *target;         /* of an add */
	uint64_t least_sum;
	struct operation *claimed;   /* by a peek that has ended, or by its fetch */
	void *context;
};

extern struct player {
	struct life *life;
	int number;
	uint64_t random;
	struct node *node;
	struct pending transmits[MAX_TRANSMITS], receives[MAX_RECEIVES];
	/* For the counter. */
	uint64_t transmits_accepted, transmits_failed;
	uint64_t messages_taken;
} me;

/* player.c: the body of a life's process, whose argument is its `struct life`. */
void play(struct peer parent, void *life);

/* choices.c */
uint64_t below(uint64_t bound);
bool one_in(uint64_t count);
size_t some_size(size_t most);
struct life *some_life(void);

/* address_book.c. An address is inserted when it is needed. */
fi_addr_t fi_addr_of(int address);
/* The one that is waiting to be removed, which new operations must leave alone. */
bool is_retiring(int address);
void retire_some_address(void);
void remove_retired_address(void);
void check_source(const struct operation *receive, const struct operation *message, fi_addr_t source);
int address_named_in(const char *text);

/* pending.c */
struct pending *free_slot(struct pending *slots, size_t count);
struct pending *first_pending(struct pending *slots, size_t count);
/* Records what a call returned, and gives whether it accepted the operation. */
bool note_result(struct pending *slot, ssize_t result);
void release(struct pending *slot);
void cancel(struct pending *slot);
/* Reads the queue once, sleeping briefly if it is empty and `may_sleep`. */
void take_entries(bool may_sleep);
void check_failure(const struct operation *operation, int address, const struct completion *done);
/* The bytes from an offset on must be those of the pattern. */
void check_bytes(const struct operation *operation, const char *bytes, size_t len, uint64_t seed, size_t from);

/* sends.c */
void send_something(void);
/* Gives NULL if there is no room for it. */
struct operation *send_farewell(int address);

/* accesses.c */
struct fid_mr *open_region(void);
void access_something(void);
void end_access(struct pending *slot, bool has_succeeded);
void take_remote_data(const struct completion *done);
void check_sum(void);

/* receives.c */
void receive_something(void);
void peek_at_something(void);
/* Fetches what was claimed, and keeps a receive for any message of each kind posted. */
void receive_everything(void);
void end_receive(struct pending *slot, const struct completion *done);
