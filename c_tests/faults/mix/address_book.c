/* A life's address vector. Removals make different peers take turns at one fi_addr_t. */
#include "player.h"

static struct {
	bool is_inserted;
	fi_addr_t fi_addr;
} entries[MAX_LIVES];
static int retiring = NO_ADDRESS;
static double last_change;

fi_addr_t fi_addr_of(int address)
{
	if (address == NO_ADDRESS)
		return FI_ADDR_UNSPEC;
	if (!entries[address].is_inserted) {
		entries[address].fi_addr = insert_name(me.node, ledger->addresses[address].name);
		entries[address].is_inserted = true;
		last_change = moment();
	}
	return entries[address].fi_addr;
}

bool is_retiring(int address)
{
	return address != NO_ADDRESS && address == retiring;
}

void retire_some_address(void)
{
	int address = below(ledger->life_count);
	if (retiring != NO_ADDRESS || !entries[address].is_inserted)
		return;
	retiring = address;
	for (struct pending *slot = me.receives; slot < me.receives + MAX_RECEIVES; slot++)
		if (slot->operation && slot->operation->address == address)
			cancel(slot);
}

static bool uses_retiring(const struct pending *slots, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (slots[i].operation && slots[i].operation->address == retiring)
			return true;
	return false;
}

/* The manual leaves undefined what a removal does to operations under way. */
void remove_retired_address(void)
{
	if (retiring == NO_ADDRESS || uses_retiring(me.transmits, MAX_TRANSMITS) ||
	    uses_retiring(me.receives, MAX_RECEIVES))
		return;
	OK(fi_av_remove(me.node->av, &entries[retiring].fi_addr, 1, 0));
	entries[retiring].is_inserted = false;
	retiring = NO_ADDRESS;
	last_change = moment();
}

void check_source(const struct operation *receive, const struct operation *message, fi_addr_t source)
{
	int sender = ledger->lives[message->life].address;
	fi_addr_t expected = entries[sender].is_inserted ? entries[sender].fi_addr : FI_ADDR_NOTAVAIL;
	REQUIRE(source == expected || last_change > receive->posted, message,
		"the source is %ld, not %ld", source, expected);
}

int address_named_in(const char *text)
{
	for (int address = 0; address < ledger->life_count; address++)
		if (*ledger->addresses[address].text && strstr(text, ledger->addresses[address].text))
			return address;
	return NO_ADDRESS;
}
