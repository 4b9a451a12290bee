/* One life, from opening its endpoint through the phases to its end. */
#include "player.h"
#include "hazards.h"

/* Below the ports that the kernel hands out. */
enum { FIRST_PORT = 20000 };

struct player me;
static struct fid_cntr *counter;

static bool has_trait(bool is_chosen, const char *name)
{
	size_t len = strlen(me.life->traits);
	if (is_chosen)
		snprintf(me.life->traits + len, sizeof me.life->traits - len, " %s", name);
	return is_chosen;
}

static void set_options(struct node *node)
{
	struct fid *ep = &node->ep->fid;
	OK(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){MULTI_RECEIVE_MINIMUM}, sizeof(size_t)));
	if (has_trait(provider_is("hybrid") && one_in(3), "no-shm"))
		OK(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &(bool){false}, sizeof(bool)));
	if (has_trait(one_in(2), "counter"))
		counter = bind_counter(node, FI_SEND | FI_READ | FI_WRITE);
}

static void choose_settings(void)
{
	static const char *const limits[] = {"64k", "300k", "2m"};
	const char *limit = limits[below(COUNT_OF(limits))];
	char linger[32];
	snprintf(linger, sizeof linger, "%.0f", scaled(5000));
	setenv("FI_LINGER", linger, 1);
	setenv("FI_CONNECT_TIMEOUT", "1", 1);
	if (has_trait(ledger->hazards & LITTLE_MEMORY && !one_in(3), limit))
		setenv("FI_UNEXPECTED_LIMIT", limit, 1);
	if (has_trait(one_in(4), "no-direct-copy"))
		setenv("FI_SHM_DISABLE_CMA", "1", 1);
}

static void open_endpoint(void)
{
	struct address *address = &ledger->addresses[me.life->address];
	bool is_automatic = has_trait(one_in(5), "automatic");
	char port[16];
	snprintf(port, sizeof port, "%d", FIRST_PORT + me.life->address);
	me.node = OPEN_NODE(.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE |
				    FI_MULTI_RECV | FI_TAGGED_MULTI_RECV,
			    .host = local_host(), .service = port, .wait = FI_WAIT_UNSPEC,
			    .progress = is_automatic ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL,
			    .threading = one_in(3) ? FI_THREAD_SAFE : FI_THREAD_DOMAIN, .before_enable = set_options);
	close_with_node(me.node, &open_region()->fid);
	if (!address->name.len) {
		address->name = name_of(me.node);
		fi_av_straddr(me.node->av, address->name.bytes, address->text, &(size_t){sizeof address->text});
	}
	me.life->is_ready = true;
}

static void take_a_step(bool is_receiving)
{
	uint64_t choice = below(100);
	if (choice < 22)
		send_something();
	else if (choice < 30)
		access_something();
	else if (choice < 60 && is_receiving)
		receive_something();
	else if (choice < 65 && is_receiving)
		peek_at_something();
	else if (choice == 65)
		cancel(one_in(2) ? &me.transmits[below(MAX_TRANSMITS)] : &me.receives[below(MAX_RECEIVES)]);
	else if (choice == 66 && one_in(4))
		retire_some_address();
	else
		take_entries(one_in(100));
	remove_retired_address();
	risk_damage();
}

/* Spells without receives let messages pile up, and pauses fill the links. */
static void weather_the_storm(void)
{
	for (bool is_receiving = true; ledger->phase == STORM && me.life->fate == ALIVE;) {
		if (one_in(is_receiving ? 1000 : 300))
			is_receiving = !is_receiving;
		if (one_in(1000))
			sleep_for(below(5000) * 1e-6);
		if (ledger->operation_count < MAX_OPERATIONS / 4)
			take_a_step(is_receiving);
		else
			take_entries(true);
	}
	restore_descriptors();
}

static void serve(void)
{
	receive_everything();
	take_entries(true);
	remove_retired_address();
}

static void report_and_serve_until(enum phase phase)
{
	me.life->ready_for = phase;
	while (ledger->phase < phase)
		serve();
}

static void finish_all(struct pending *slots, size_t count, void (*wait)(void))
{
	double limit = now() + scaled(WAIT_SECONDS);
	for (struct pending *slot; (slot = first_pending(slots, count)); wait())
		REQUIRE(now() < limit, slot->operation, "it never ends");
}

/* A fault that is past may fail one more operation for each of the two connections. */
static void reach(int address)
{
	double limit = now() + scaled(WAIT_SECONDS);
	for (int failures = 0;; serve()) {
		struct operation *farewell = send_farewell(address);
		finish_all(me.transmits, MAX_TRANSMITS, serve);
		if (farewell && farewell->state == SUCCEEDED)
			return;
		failures += farewell && farewell->err;
		REQUIRE(failures <= 2 && now() < limit, farewell, "address %d cannot be reached again", address);
	}
}

static void cancel_receives(void)
{
	for (struct pending *slot = me.receives; slot < me.receives + MAX_RECEIVES; slot++)
		if (slot->operation && !slot->operation->is_cancelled)
			cancel(slot);
}

static void wait_for_entries(void)
{
	take_entries(true);
}

static void take_the_last_messages(void)
{
	uint64_t taken;
	do {
		taken = me.messages_taken;
		serve();
		cancel_receives();
		finish_all(me.receives, MAX_RECEIVES, wait_for_entries);
	} while (taken != me.messages_taken);
	for (double start = moment(); me.life->caught_up < start;)
		take_entries(false);
}

static void check_counter(void)
{
	uint64_t successes = fi_cntr_read(counter), failures = fi_cntr_readerr(counter);
	REQUIRE(failures == me.transmits_failed && successes + failures == me.transmits_accepted, NULL,
		"the counter has %lu and %lu errors, but %lu of %lu transmits failed", successes, failures,
		me.transmits_failed, me.transmits_accepted);
}

static void settle(void)
{
	cancel_receives();
	finish_all(me.transmits, MAX_TRANSMITS, serve);
	report_and_serve_until(FAREWELLS);
	for (int seat = 0; seat < SEATS; seat++)
		reach(ledger->lives[ledger->seated[seat]].address);
	report_and_serve_until(DRAINING);
	take_the_last_messages();
	check_sum();
	if (counter)
		check_counter();
	me.life->ready_for = LEAVING;
	while (ledger->phase < LEAVING)
		sleep_for(0.001);
}

void play(struct peer parent, void *life)
{
	(void)parent;
	me.life = life;
	me.number = me.life - ledger->lives;
	me.random = ledger->seed * MAX_LIVES + me.number;
	note("seed %lu, life %d", ledger->seed, me.number);
	choose_settings();
	if (ledger->hazards & SIGNALS)
		start_signals();
	open_endpoint();
	while (ledger->seated[SEATS - 1] < SEATS - 1)
		sleep_for(0.001);
	weather_the_storm();
	if (me.life->fate == ALIVE)
		settle();
	if (me.life->fate != EXITED)
		close_node(me.node);
	/* The sanitizer's search for leaks cannot be interrupted. */
	stop_signals();
	exit(EXIT_SUCCESS);
}
