/* Counters as objects: their values and waits. counting.c checks what endpoints count. */
#include "place.h"

TEST(values_are_set_added_and_wrap, .once = true, .quick = true)
{
	struct place place = OPEN_PLACE();
	struct fid_cntr *counter = OPEN(cntr, place.domain);
	CHECK(fi_cntr_read(counter) == 0 && fi_cntr_readerr(counter) == 0);
	OK(fi_cntr_set(counter, UINT64_MAX));
	OK(fi_cntr_add(counter, 3));
	OK(fi_cntr_seterr(counter, 10));
	OK(fi_cntr_adderr(counter, 1));
	CHECK(fi_cntr_read(counter) == 2 && fi_cntr_readerr(counter) == 11);
	OK(fi_cntr_wait(counter, 2, -1));
	RETURNS(fi_cntr_wait(counter, 3, 0), -FI_ETIMEDOUT);
	RETURNS(fi_cntr_wait(counter, 3, 5), -FI_ETIMEDOUT);

	uint64_t flags = 1;
	RETURNS(fi_control(&counter->fid, FI_SETOPSFLAG, &flags), -FI_EBADFLAGS);
	OK(fi_control(&counter->fid, FI_GETOPSFLAG, &flags));
	OK(fi_control(&counter->fid, FI_SETOPSFLAG, &flags));
	RETURNS(TRY_OPEN(cntr, place.domain, .events = 99), -FI_EINVAL);
	RETURNS(TRY_OPEN(cntr, place.domain, .flags = BAD_FLAG), -FI_EBADFLAGS);
	RETURNS(fi_cntr_open(place.domain, NULL, &counter, NULL), -FI_EINVAL);
	CLOSE(counter);
	close_place(place);
}

TEST(a_byte_counter_adds_up_lengths)
{
	struct node *node = OPEN_NODE(.disabled = true);
	struct fid_cntr *bytes = OPEN(cntr, node->domain, .events = FI_CNTR_EVENTS_BYTES);
	OK(fi_ep_bind(node->ep, &bytes->fid, FI_SEND | FI_RECV));
	close_with_node(node, &bytes->fid);
	OK(fi_enable(node->ep));
	node->addr = insert_name(node, name_of(node));
	TRANSFER(node, node, 5);
	TRANSFER(node, node, MIB);
	CHECK_EQ(fi_cntr_read(bytes), 2 * (5 + MIB));
}

static struct fid_cntr *shared;

static void *wait_for_the_most(void *argument)
{
	(void)argument;
	return (void *)(intptr_t)fi_cntr_wait(shared, UINT64_MAX, long_timeout());
}

enum { PLAYERS = 3, TURNS = 3000 };

/* Each turn's increment is the only wake-up that the next player gets. */
static void *take_turns(void *player)
{
	uint64_t seed = (uintptr_t)player;
	for (uint64_t turn = (uintptr_t)player; turn < TURNS; turn += PLAYERS) {
		OK(fi_cntr_wait(shared, turn, -1));
		if (random_below(&seed, 2))
			usleep(random_below(&seed, 100));
		OK(fi_cntr_add(shared, 1));
	}
	return NULL;
}

TEST(threads_with_different_thresholds_each_wake_and_an_error_wakes_all, .once = true)
{
	struct place place = OPEN_PLACE(.threading = FI_THREAD_SAFE);
	shared = OPEN(cntr, place.domain, .wait_obj = FI_WAIT_UNSPEC);
	pthread_t players[PLAYERS], bystanders[2];
	for (uintptr_t i = 0; i < PLAYERS; i++)
		players[i] = start_thread(take_turns, (void *)i);
	for (size_t i = 0; i < COUNT_OF(bystanders); i++)
		bystanders[i] = start_thread(wait_for_the_most, NULL);
	for (size_t i = 0; i < PLAYERS; i++)
		join_thread(players[i]);
	CHECK_EQ(fi_cntr_read(shared), TURNS);
	OK(fi_cntr_adderr(shared, 1));
	for (size_t i = 0; i < COUNT_OF(bystanders); i++)
		RETURNS(join_thread(bystanders[i]), -FI_EAVAIL);
	CLOSE(shared);
	close_place(place);
}

TEST(the_descriptor_reports_each_change, .once = true)
{
	struct place place = OPEN_PLACE();
	struct fid_cntr *counter = OPEN(cntr, place.domain, .wait_obj = FI_WAIT_FD);
	struct fid *fid = &counter->fid;
	for (int round = 0; round < 4; round++) {
		OK(fi_trywait(place.fabric, &fid, 1));
		CHECK(!is_readable(wait_fd_of(fid), 0));
		OK(round % 2 ? fi_cntr_add(counter, 1) : fi_cntr_adderr(counter, 1));
		CHECK(is_readable(wait_fd_of(fid), 0));
		RETURNS(fi_trywait(place.fabric, &fid, 1), -FI_EAGAIN);
	}
	CLOSE(counter);
	close_place(place);
}
