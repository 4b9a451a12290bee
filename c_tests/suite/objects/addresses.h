/* Made-up peers for the tests of address vectors. Nothing is ever sent to them. */
#pragma once

#include "place.h"

#include <arpa/inet.h>

/* Every number gives a different address, all of one length. */
static inline struct name numbered_name(uint32_t number)
{
	struct name name = {.len = sizeof(struct sockaddr_in)};
	struct sockaddr_in socket = {.sin_family = AF_INET, .sin_port = htons(9),
				     .sin_addr = {htonl(INADDR_LOOPBACK + number)}};
	if (provider_is("shm"))
		name.len = snprintf(name.bytes, sizeof name.bytes, "fi_shm://%016x", number) + 1;
	else
		memcpy(name.bytes, &socket, sizeof socket);
	return name;
}

static inline struct place open_place_for_numbered_names(void)
{
	return OPEN_PLACE(.addr_format = provider_is("shm") ? FI_ADDR_STR : FI_SOCKADDR_IN);
}

static inline fi_addr_t insert_number(struct fid_av *vector, uint32_t number)
{
	fi_addr_t addr;
	RETURNS(fi_av_insert(vector, numbered_name(number).bytes, 1, &addr, 0, NULL), 1);
	return addr;
}

static inline bool holds_number(struct fid_av *vector, fi_addr_t addr, uint32_t number)
{
	struct name expected = numbered_name(number), found = {.len = sizeof found.bytes};
	return fi_av_lookup(vector, addr, found.bytes, &found.len) == 0 &&
	       found.len == expected.len && !memcmp(found.bytes, expected.bytes, found.len);
}

/* Gives the node a new endpoint that is bound to `vector`. */
static inline void replace_vector(struct node *node, struct fid_av *vector)
{
	CLOSE(node->ep);
	CLOSE(node->av);
	node->av = vector;
	OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
	OK(fi_ep_bind(node->ep, &vector->fid, 0));
	OK(fi_ep_bind(node->ep, &node->rx_cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(node->ep));
}
