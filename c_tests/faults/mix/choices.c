#include "player.h"

uint64_t below(uint64_t bound)
{
	return random_below(&me.random, bound);
}

bool one_in(uint64_t count)
{
	return !below(count);
}

/* Within a byte of where a protocol changes, and small more often than large. */
size_t some_size(size_t most)
{
	static const size_t edges[] = {
		1, 8, 24, 32, 40, 64, 1000, 3 * KIB, 4 * KIB, 8 * KIB, 16 * KIB, 20 * KIB,
		32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB, MIB, 4 * MIB,
	};
	size_t count = 0;
	while (count < COUNT_OF(edges) && edges[count] <= most)
		count++;
	size_t edge = edges[below(one_in(3) ? count : 1 + below(count))];
	size_t len = one_in(5) ? below(edge) : edge - 1 + below(3);
	return len < most ? len : most;
}

/* It may be this one, or one that has just ended. */
struct life *some_life(void)
{
	return &ledger->lives[ledger->seated[below(SEATS)]];
}
