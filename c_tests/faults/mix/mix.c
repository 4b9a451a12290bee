/* Several processes run a seeded mix of all operations, under faults, and are checked against a
 * model. This process has no endpoint: it stops, kills and restarts them, and audits the history.
 * A seed fixes each process's choices but not their timing, so a failure may need several runs. */
#include "audit.h"
#include "player.h"

#include <sys/wait.h>

#define STORM_SECONDS 0.8
#define IN_OWN_NETWORK MAKES_NETWORKS("hybrid tcp shm")

enum { STURDY_SEATS = 2 };

static struct peer processes[SEATS];
static uint64_t random_state;

static uint64_t draw(uint64_t bound)
{
	return random_below(&random_state, bound);
}

static struct life *life_in(int seat)
{
	return &ledger->lives[ledger->seated[seat]];
}

static void check_running(int seat)
{
	siginfo_t ended = {0};
	SYSTEM(waitid(P_PID, processes[seat].pid, &ended, WEXITED | WNOHANG | WNOWAIT));
	if (ended.si_pid)
		FAIL("the process in seat %d ended with status %d", seat, ended.si_status);
}

static void begin_life(int seat, bool keeps_address)
{
	int number = ledger->life_count;
	struct life *life = &ledger->lives[number];
	life->address = keeps_address ? life_in(seat)->address : number;
	life->is_fragile = seat >= STURDY_SEATS;
	life->began = moment();
	ledger->life_count++;
	processes[seat] = start_peer(play, life);
	WAIT_UNTIL((check_running(seat), life->is_ready));
	ledger->seated[seat] = number;
}

static void replace_life(int seat, enum fate fate)
{
	struct life *life = life_in(seat);
	mark_once(&ledger->addresses[life->address].troubled);
	if (fate == KILLED) {
		kill_peer(processes[seat]);
		life->fate = fate;
	} else {
		life->fate = fate;
		join_peer(processes[seat]);
	}
	life->ended = moment();
	sleep_for(draw(2) * draw(30) * 1e-3);
	begin_life(seat, draw(3));
}

/* A peer may die while another is stopped, or while it is stopped itself. */
static void stop_for_a_while(int seat, int victim)
{
	stop_peer(processes[seat]);
	sleep_for(draw(80) * 1e-3);
	if (ledger->hazards & KILLS && !draw(3))
		replace_life(victim, KILLED);
	resume_peer(processes[seat]);
}

static void make_trouble(void)
{
	int victim = STURDY_SEATS + draw(SEATS - STURDY_SEATS);
	enum hazard hazard = (enum hazard[]){STOPS, KILLS, DEPARTURES}[draw(3)] & ledger->hazards;
	if (hazard == STOPS)
		stop_for_a_while(draw(SEATS), victim);
	else if (hazard == KILLS)
		replace_life(victim, KILLED);
	else if (hazard == DEPARTURES)
		replace_life(victim, draw(3) ? CLOSED : EXITED);
}

static void check_all_running(void)
{
	for (int seat = 0; seat < SEATS; seat++)
		check_running(seat);
}

/* A life reports its own hang sooner, and with more detail. */
static void await_readiness_for(enum phase phase)
{
	for (int seat = 0; seat < SEATS; seat++)
		WAIT_WITHIN(3 * WAIT_SECONDS, (check_all_running(), life_in(seat)->ready_for >= phase));
}

/* Seeds take turns: faults that may fail nothing, all faults, and two draws. */
static unsigned hazards_for(uint64_t seed)
{
	const unsigned turns[] = {SIGNALS | STOPS | LITTLE_MEMORY, ALL_HAZARDS, draw(ALL_HAZARDS + 1)};
	const char *allowed = getenv("WEFT_MIX_HAZARDS");
	return turns[seed % 4 < 2 ? seed % 4 : 2] & (allowed ? strtoul(allowed, NULL, 0) : ALL_HAZARDS);
}

static void run_seed(uint64_t seed)
{
	note("seed %lu", seed);
	random_state = ~seed;
	open_ledger(seed, hazards_for(seed));
	for (int seat = 0; seat < SEATS; seat++)
		begin_life(seat, false);
	/* On a slow machine it lasts until enough has happened. */
	for (double end = now() + STORM_SECONDS; now() < end || ledger->operation_count < 2000;) {
		sleep_for(draw(60) * 1e-3);
		check_all_running();
		if (ledger->life_count < MAX_LIVES)
			make_trouble();
	}
	ledger->phase = CALM;
	await_readiness_for(FAREWELLS);
	ledger->phase = FAREWELLS;
	await_readiness_for(DRAINING);
	for (double end = now() + scaled(PROMPTLY); find_missing_message() && now() < end; check_all_running())
		sleep_for(0.02);
	ledger->phase = DRAINING;
	await_readiness_for(LEAVING);
	ledger->phase = LEAVING;
	for (int seat = 0; seat < SEATS; seat++)
		join_peer(processes[seat]);
	size_t arrived = audit();
	printf("seed %lu: %d lives, %zu operations, %zu messages arrived, %.1f s\n", seed, ledger->life_count,
	       ledger->operation_count, arrived, moment());
	CHECK(arrived > 100);
	close_ledger();
}

static void run_seeds(uint64_t first, uint64_t end)
{
	const char *chosen = getenv("WEFT_MIX_SEEDS");
	require_isolation();
	if (chosen && (sscanf(chosen, "%lu..%lu", &first, &end) != 2 || first >= end))
		FAIL("WEFT_MIX_SEEDS must be a range such as 57..58");
	for (uint64_t seed = first; seed < end; seed++)
		run_seed(seed);
}

TEST(briefly, .seconds = 120, IN_OWN_NETWORK)
{
	run_seeds(0, 8);
}

TEST(at_length, .on_request = true, .seconds = 24 * 3600, IN_OWN_NETWORK)
{
	run_seeds(0, 500);
}
