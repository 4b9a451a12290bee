#include "ledger.h"

#include <sys/mman.h>

struct ledger *ledger;

void open_ledger(uint64_t seed, unsigned hazards)
{
	ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE,
		      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	CHECK(ledger != MAP_FAILED);
	ledger->seed = seed;
	ledger->hazards = hazards;
	ledger->start = now();
}

void close_ledger(void)
{
	SYSTEM(munmap(ledger, sizeof *ledger));
}

double moment(void)
{
	return now() - ledger->start;
}

void mark_once(_Atomic double *time)
{
	atomic_compare_exchange_strong(time, &(double){0}, moment());
}

struct operation *record(struct operation operation)
{
	size_t number = ledger->operation_count++;
	CHECK(number < MAX_OPERATIONS);
	operation.posted = moment();
	ledger->operations[number] = operation;
	/* Last, so that a process that is killed here leaves a blank. */
	ledger->operations[number].state = POSTED;
	return &ledger->operations[number];
}

uint64_t number_of(const struct operation *operation)
{
	return operation - ledger->operations;
}

bool is_message(const struct operation *operation)
{
	return operation->kind == SEND || operation->kind == INJECT;
}

bool is_transmit(const struct operation *operation)
{
	return operation->kind < RECEIVE;
}

static bool is_before(double time, double limit)
{
	return time && time < limit;
}

bool may_be_broken(const struct life *life, int address, double time)
{
	return is_before(life->damaged, time) || is_before(ledger->addresses[address].troubled, time);
}

void print_operation(const struct operation *operation)
{
	static const char *const kinds[] = {"send", "inject", "write", "read", "add", "inject's failure",
					    "receive", "multi-receive", "peek", "fetch"};
	static const char *const states[] = {"blank", "unfinished", "refused", "succeeded", "failed"};
	const struct operation *taker = operation->taker;
	printf("#%lu at %.6f: %s by life %d, address %d, lanes %#x, %zu bytes, flags %#lx%s; %s",
	       number_of(operation), operation->posted, kinds[operation->kind], operation->life,
	       operation->address, operation->lanes, operation->len, operation->flags,
	       operation->is_cancelled ? ", cancelled" : "", states[operation->state]);
	if (operation->ended)
		printf(" at %.6f", operation->ended);
	if (operation->err)
		printf(" (%s)", fi_strerror(operation->err));
	if (taker)
		printf("; matched #%lu of life %d", number_of(taker), taker->life);
	puts(operation->has_arrived ? "; arrived" : "");
}

void print_scene(const struct operation *operation)
{
	static const char *const fates[] = {"alive", "killed", "closed", "exited"};
	printf("at %.6f, in phase %d, with hazards %#x:\n", moment(), ledger->phase, ledger->hazards);
	for (int i = 0; i < ledger->life_count; i++) {
		const struct life *life = &ledger->lives[i];
		printf("life %d at address %d (%s): %.6f to %.6f, %s, damaged at %.6f;%s\n", i, life->address,
		       ledger->addresses[life->address].text, life->began, life->ended, fates[life->fate],
		       life->damaged, life->traits);
	}
	if (operation)
		print_operation(operation);
}
