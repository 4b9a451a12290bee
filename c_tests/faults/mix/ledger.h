/* The history of one seed, in memory that all its processes share, so that it outlives them.
 *
 * A seat is held by one life at a time: a process with one endpoint. A later life may take over
 * the address of the one before. Times are seconds since the seed began, and 0 means never. */
#pragma once

#include "../support.h"

#include <stdatomic.h>

enum { SEATS = 4, MAX_LIVES = 64, MAX_OPERATIONS = 1 << 20, NO_ADDRESS = -1 };
/* A message's lane is its tag, or this. */
enum { UNTAGGED = 4, LANES };

enum phase {
	STORM,     /* random operations and faults */
	CALM,      /* neither; what has begun must end */
	FAREWELLS, /* everyone reaches everyone once more */
	DRAINING,  /* everyone receives all that is left */
	LEAVING,
};

enum fate { ALIVE, KILLED, CLOSED, EXITED };

/* What a seed throws in. */
enum hazard {
	SIGNALS = 1, STOPS = 2, KILLS = 4, DEPARTURES = 8, RESETS = 16, FEW_DESCRIPTORS = 32,
	LITTLE_MEMORY = 64, ALL_HAZARDS = 127,
};

struct life {
	int address;
	/* Only such a life dies or damages its connections. Between the others nothing may fail. */
	bool is_fragile;
	char traits[96];
	uint64_t region_address, region_key;
	_Atomic enum fate fate;
	/* Its endpoint existed only between began and ended. */
	_Atomic double began, ended;
	/* When it first reset a connection or ran out of descriptors. */
	_Atomic double damaged;
	/* It has read every entry that was in its queue by then. */
	_Atomic double caught_up;
	_Atomic bool is_ready;
	/* It has done what each phase before this one asks. */
	_Atomic enum phase ready_for;
	/* Bounds on the word of its region that everyone adds to. */
	_Atomic uint64_t least_sum, most_sum;
};

struct address {
	struct name name;
	char text[96];
	/* When a life there was first damaged or told to end. */
	_Atomic double troubled;
};

enum kind { SEND, INJECT, WRITE, READ, ADD, INJECT_FAILURE, RECEIVE, MULTI_RECEIVE, PEEK, FETCH };
enum state { BLANK, POSTED, REFUSED, SUCCEEDED, FAILED };

/* Its index is its context, its remote data and the seed of its bytes. */
struct operation {
	_Atomic enum state state;
	enum kind kind;
	int life, address, err;
	/* One bit for a send; those that a receive accepts. */
	unsigned lanes;
	bool is_cancelled;
	uint64_t flags;
	size_t len;
	double posted, ended;
	/* The rest is written by the receiver: what matched it, and where in that buffer. */
	struct operation *_Atomic taker;
	size_t offset;
	_Atomic bool has_arrived;
};

extern struct ledger {
	uint64_t seed;
	unsigned hazards;
	double start;
	_Atomic enum phase phase;
	_Atomic int seated[SEATS], life_count;
	_Atomic size_t operation_count;
	struct life lives[MAX_LIVES];
	/* Each has the number of its first life. */
	struct address addresses[MAX_LIVES];
	struct operation operations[MAX_OPERATIONS];
} *ledger;

void open_ledger(uint64_t seed, unsigned hazards);
void close_ledger(void);
double moment(void);
/* Sets a time, unless it is set. */
void mark_once(_Atomic double *time);
struct operation *record(struct operation operation);
uint64_t number_of(const struct operation *operation);
bool is_message(const struct operation *operation);
bool is_transmit(const struct operation *operation);
/* Whether anything had happened by then that may break a life's connections to an address. */
bool may_be_broken(const struct life *life, int address, double time);
void print_operation(const struct operation *operation);

/* Fails the case, showing the lives and the operation, which may be NULL. */
#define REQUIRE(condition, operation, ...) \
	((condition) ? (void)0 : (print_scene(operation), FAIL(__VA_ARGS__)))
void print_scene(const struct operation *operation);
