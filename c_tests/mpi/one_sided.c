#include "checks.h"

enum { INCREMENTS = 50 };

static void put_and_get(int count)
{
	int *exposed = numbers(count, -1), *mine = numbers(count, rank), *fetched = numbers(count, -1);
	MPI_Win window;
	MPI_Win_create(exposed, (count + 1) * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
	MPI_Win_fence(0, window);
	MPI_Put(mine, count, MPI_INT, next, 0, count, MPI_INT, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	CHECK(holds(exposed, count, previous));

	MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
	MPI_Get(fetched, count, MPI_INT, next, 0, count, MPI_INT, window);
	MPI_Win_unlock(next, window);
	CHECK(holds(fetched, count, rank));
	MPI_Win_free(&window);
	free(exposed);
	free(mine);
	free(fetched);
}

static void atomics(void)
{
	enum { TICKETS, SUM, OWNER, UNDER_LOCK, SWAPPED, SLOTS };
	long slots[SLOTS] = {0}, one = 1, zero = 0, me = rank + 1, ticket, last = -1, seen;
	int won, winners;
	MPI_Win window;
	MPI_Win_create(slots, sizeof slots, sizeof(long), MPI_INFO_NULL, WORLD, &window);
	MPI_Win_lock_all(0, window);
	for (int i = 0; i < INCREMENTS; i++) {
		MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, TICKETS, MPI_SUM, window);
		MPI_Accumulate(&me, 1, MPI_LONG, 0, SUM, 1, MPI_LONG, MPI_SUM, window);
		MPI_Win_flush(0, window);
		CHECK(ticket > last);
		last = ticket;
	}
	/* Every rank at once, which can deadlock Open MPI 4's osc pt2pt. */
	for (long expected = 0, added = 0; added < INCREMENTS; expected = seen) {
		long more = expected + 1;
		MPI_Compare_and_swap(&more, &expected, &seen, MPI_LONG, 0, SWAPPED, window);
		MPI_Win_flush(0, window);
		added += seen == expected;
	}
	MPI_Compare_and_swap(&me, &zero, &seen, MPI_LONG, 0, OWNER, window);
	MPI_Win_unlock_all(window);
	won = !seen;
	MPI_Allreduce(&won, &winners, 1, MPI_INT, MPI_SUM, WORLD);
	CHECK(winners == 1);

	for (int i = 0; i < 5; i++) {
		MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
		MPI_Get(&seen, 1, MPI_LONG, 0, UNDER_LOCK, 1, MPI_LONG, window);
		MPI_Win_flush(0, window);
		seen++;
		MPI_Put(&seen, 1, MPI_LONG, 0, UNDER_LOCK, 1, MPI_LONG, window);
		MPI_Win_unlock(0, window);
	}
	MPI_Barrier(WORLD);
	MPI_Win_free(&window);
	if (rank)
		return;
	CHECK(slots[TICKETS] == INCREMENTS * ranks);
	CHECK(slots[SWAPPED] == INCREMENTS * ranks);
	CHECK(slots[SUM] == INCREMENTS * ranks * (ranks + 1) / 2);
	CHECK(slots[UNDER_LOCK] == 5 * ranks);
}

static void dynamic_window(void)
{
	enum { COUNT = 20000 };
	int *exposed = numbers(COUNT, -1), *mine = numbers(COUNT, rank);
	MPI_Aint own, theirs;
	MPI_Win window;
	MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
	MPI_Win_attach(window, exposed, COUNT * sizeof(int));
	MPI_Get_address(exposed, &own);
	MPI_Sendrecv(&own, 1, MPI_AINT, previous, 0, &theirs, 1, MPI_AINT, next, 0, WORLD,
		     MPI_STATUS_IGNORE);
	MPI_Win_fence(0, window);
	MPI_Put(mine, COUNT, MPI_INT, next, theirs, COUNT, MPI_INT, window);
	MPI_Win_fence(0, window);
	CHECK(holds(exposed, COUNT, previous));
	MPI_Win_detach(window, exposed);
	MPI_Win_free(&window);
	free(exposed);
	free(mine);
}

void one_sided(void)
{
	FOR_EACH_COUNT(count)
		put_and_get(count);
	atomics();
	dynamic_window();
}
