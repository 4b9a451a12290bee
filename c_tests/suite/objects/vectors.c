/* Address vectors. */
#include "addresses.h"

#include <malloc.h>

/* The numbered names from 0, packed at an odd address. */
static char *packed_names(size_t count)
{
	size_t len = numbered_name(0).len;
	char *packed = (char *)buffer_of(count * len + 1) + 1;
	for (size_t i = 0; i < count; i++)
		memcpy(packed + i * len, numbered_name(i).bytes, len);
	return packed;
}

static const char *text_at(struct fid_av *vector, fi_addr_t addr)
{
	static char text[128];
	struct name name = {.len = sizeof name.bytes};
	OK(fi_av_lookup(vector, addr, name.bytes, &name.len));
	return fi_av_straddr(vector, name.bytes, text, &(size_t){sizeof text});
}
#define CHECK_TEXT(vector, addr, expected) CHECK(!strcmp(text_at(vector, addr), expected))

TEST(indices_are_dense_and_the_lowest_free_one_is_reused, .quick = true)
{
	struct place place = open_place_for_numbered_names();
	for (enum fi_av_type type = FI_AV_UNSPEC; type <= FI_AV_TABLE; type++) {
		struct fi_av_attr attr = {.type = type, .count = 2};
		struct fid_av *vector;
		fi_addr_t addrs[6];
		OK(fi_av_open(place.domain, &attr, &vector, NULL));
		CHECK_EQ(attr.type, type == FI_AV_MAP ? FI_AV_MAP : FI_AV_TABLE);
		RETURNS(fi_av_insert(vector, packed_names(6), 6, addrs, FI_MORE, NULL), 6);
		for (size_t i = 0; i < 6; i++)
			CHECK(addrs[i] == i && holds_number(vector, i, i));
		RETURNS(fi_av_remove(vector, (fi_addr_t[]){4, 99, 1}, 3, 0), -FI_EINVAL);
		RETURNS(fi_av_lookup(vector, 1, NULL, &(size_t){0}), -FI_EINVAL);
		CHECK_EQ(insert_number(vector, 10), 1);
		CHECK_EQ(insert_number(vector, 1), 4);
		CHECK_EQ(insert_number(vector, 4), 6);
		CLOSE(vector);
	}
	close_place(place);
}

TEST(an_address_inserted_twice_has_one_index_and_needs_two_removals, .once = true)
{
	struct place place = open_place_for_numbered_names();
	struct fid_av *vector = OPEN(av, place.domain);
	CHECK(insert_number(vector, 5) == 0 && insert_number(vector, 5) == 0);
	OK(fi_av_remove(vector, &(fi_addr_t){0}, 1, 0));
	CHECK(holds_number(vector, 0, 5));
	OK(fi_av_remove(vector, &(fi_addr_t){0}, 1, 0));
	RETURNS(fi_av_remove(vector, &(fi_addr_t){0}, 1, 0), -FI_EINVAL);
	CLOSE(vector);
	close_place(place);
}

static size_t heap_in_use(void)
{
	struct mallinfo2 heap = mallinfo2();
	return heap.uordblks + heap.hblkhd;
}

TEST(a_hundred_thousand_addresses_take_64_bytes_each_at_most)
{
	enum { COUNT = 100000 };
	struct node *node = OPEN_NODE();
	char *packed = packed_names(COUNT);
	size_t before = heap_in_use();
	RETURNS(fi_av_insert(node->av, packed, COUNT, NULL, 0, NULL), COUNT);
	drive();
	CHECK(heap_in_use() - before <= 64 * COUNT);
	CHECK(holds_number(node->av, COUNT - 1, COUNT - 1));
}

/* Three names, of which the second is malformed. */
static char *good_bad_good(void)
{
	char *packed = packed_names(3);
	memset(packed + numbered_name(0).len, '?', 2);
	return packed;
}

TEST(a_bad_address_fails_alone)
{
	struct place place = open_place_for_numbered_names();
	struct fid_av *vector = OPEN(av, place.domain);
	fi_addr_t addrs[3];
	int errors[3] = {-1, -1, -1};
	RETURNS(fi_av_insert(vector, good_bad_good(), 3, addrs, FI_SYNC_ERR, errors), 2);
	CHECK(addrs[0] == 0 && addrs[1] == FI_ADDR_NOTAVAIL && holds_number(vector, addrs[2], 2));
	CHECK(errors[0] == 0 && errors[1] == FI_EINVAL && errors[2] == 0);
	const char *strangers[] = {"fi_sockaddr_in://127.0.0.1:0", "fi_sockaddr_in://0.0.0.0:9",
				   provider_is("shm") ? "fi_sockaddr_in://127.0.0.1:9" : "fi_shm://x"};
	for (size_t i = 0; i < COUNT_OF(strangers); i++) {
		RETURNS(fi_av_insertsvc(vector, strangers[i], NULL, addrs, FI_SYNC_ERR, errors), 0);
		CHECK_EQ(errors[0], FI_EADDRNOTAVAIL);
	}
	CLOSE(vector);
	close_place(place);
}

TEST(insertions_can_be_reported_as_events, .quick = true)
{
	struct place place = open_place_for_numbered_names();
	struct fid_av *vector = OPEN(av, place.domain, .flags = FI_EVENT);
	struct fid_eq *queue = OPEN(eq, place.fabric);
	struct fi_eq_err_entry error = {0};
	struct fi_eq_entry entry;
	fi_addr_t addrs[3];
	uint32_t kind;
	RETURNS(fi_av_insert(vector, good_bad_good(), 3, addrs, 0, addrs), -FI_ENOEQ);
	OK(fi_av_bind(vector, &queue->fid, 0));
	OK(fi_av_insert(vector, good_bad_good(), 3, addrs, 0, addrs));
	RETURNS(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), -FI_EAVAIL);
	RETURNS(fi_eq_readerr(queue, &error, FI_PEEK), sizeof error);
	RETURNS(fi_eq_readerr(queue, &error, 0), sizeof error);
	CHECK(error.fid == &vector->fid && error.context == addrs);
	CHECK(error.data == 1 && error.err == FI_EINVAL);
	CHECK_CONTAINS(fi_eq_strerror(queue, error.prov_errno, error.err_data, NULL, 0), "address 1");
	RETURNS(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), sizeof entry);
	CHECK(kind == FI_AV_COMPLETE && entry.fid == &vector->fid && entry.context == addrs);
	CHECK(entry.data == 2 && addrs[2] == 1);
	RETURNS(fi_close(&queue->fid), -FI_EBUSY);
	CLOSE(vector);
	CLOSE(queue);
	close_place(place);
}

/* Also for a format that fi_getinfo would not answer with. */
static struct place open_place_in_format(uint32_t format)
{
	struct place place = open_place_for_numbered_names();
	CLOSE(place.domain);
	place.info->addr_format = format;
	OK(fi_domain(place.fabric, place.info, &place.domain, NULL));
	return place;
}

TEST(text_addresses_come_packed_or_as_pointers, .quick = true)
{
	struct place place = open_place_in_format(FI_ADDR_STR);
	struct fid_av *vector = OPEN(av, place.domain);
	const char *shm[] = {"fi_shm://a", "fi_shm://longer:7"};
	const char *ip[] = {"fi_sockaddr_in://127.0.0.1:9", "fi_sockaddr_in6://[::1]:9"};
	const char **names = provider_is("shm") ? shm : ip;
	char *packed = buffer_of(100);
	fi_addr_t addrs[2];
	strcpy(stpcpy(packed, names[1]) + 1, names[0]);
	RETURNS(fi_av_insert(vector, names, 2, NULL, 0, NULL), 2);
	RETURNS(fi_av_insert(vector, packed, 2, addrs, 0, NULL), 2);
	CHECK(addrs[0] == 1 && addrs[1] == 0);
	CHECK_TEXT(vector, 0, names[0]);
	CHECK_TEXT(vector, 1, names[1]);
	RETURNS(fi_av_insert(vector, strcpy(buffer_of(16), "no scheme://x"), 1, NULL, 0, NULL), 0);
	CLOSE(vector);
	close_place(place);
}

TEST(generic_socket_addresses_may_mix_families, .providers = NETWORK_PROVIDERS)
{
	struct place place = OPEN_PLACE(.addr_format = FI_SOCKADDR_IN);
	struct place generic = open_place_in_format(FI_SOCKADDR);
	struct {
		struct sockaddr_in6 first;
		struct sockaddr_in second;
	} both = {{.sin6_family = AF_INET6, .sin6_port = htons(9), .sin6_addr = IN6ADDR_LOOPBACK_INIT},
		  {.sin_family = AF_INET, .sin_port = htons(8), .sin_addr = {htonl(INADDR_LOOPBACK)}}};
	struct fid_av *either = OPEN(av, generic.domain), *narrow = OPEN(av, place.domain);
	RETURNS(fi_av_insert(either, &both, 2, NULL, 0, NULL), 2);
	CHECK_TEXT(either, 0, "fi_sockaddr_in6://[::1]:9");
	CHECK_TEXT(either, 1, "fi_sockaddr_in://127.0.0.1:8");
	RETURNS(fi_av_insert(narrow, &both, 1, NULL, 0, NULL), 0);
	CLOSE(either);
	CLOSE(narrow);
	close_place(generic);
	close_place(place);
}

TEST(nodes_and_services_are_resolved_and_counted_through)
{
	struct place place = open_place_for_numbered_names();
	struct fid_av *vector = OPEN(av, place.domain);
	bool is_shm = provider_is("shm");
	RETURNS(fi_av_insertsym(vector, "127.0.0.255", 2, "5000", 2, NULL, 0, NULL), 4);
	RETURNS(fi_av_insertsvc(vector, "localhost", "7", NULL, 0, NULL), 1);
	CHECK_CONTAINS(text_at(vector, 0), "://127.0.0.255:5000");
	CHECK_CONTAINS(text_at(vector, 1), "://127.0.0.255:5001");
	CHECK_CONTAINS(text_at(vector, 3), "://127.0.1.0:5001");
	CHECK_TEXT(vector, 4, is_shm ? "fi_shm://localhost:7" : "fi_sockaddr_in://127.0.0.1:7");
	RETURNS(fi_av_insertsym(vector, "127.0.0.1", 1, "65535", 2, NULL, 0, NULL), is_shm ? 2 : 1);
	RETURNS(fi_av_insertsym(vector, "localhost", 2, "7", 1, NULL, 0, NULL), -FI_EINVAL);
	RETURNS(fi_av_insertsym(vector, "127.0.0.1", 0, "7", 0, NULL, 0, NULL), 0);
	RETURNS(fi_av_insertsvc(vector, NULL, NULL, NULL, 0, NULL), -FI_EINVAL);
	CLOSE(vector);
	close_place(place);
}

TEST(a_short_buffer_is_filled_and_learns_the_length)
{
	struct place place = open_place_for_numbered_names();
	struct fid_av *vector = OPEN(av, place.domain, .rx_ctx_bits = 4);
	struct name name = numbered_name(0);
	char buffer[8];
	size_t len = 4;
	CHECK(holds_number(vector, fi_rx_addr(insert_number(vector, 0), 3, 4), 0));
	OK(fi_av_lookup(vector, 0, memset(buffer, 0xee, sizeof buffer), &len));
	CHECK(len == name.len && !memcmp(buffer, name.bytes, 4));
	len = 4;
	CHECK(fi_av_straddr(vector, name.bytes, buffer, &len) == buffer);
	CHECK(len == strlen(text_at(vector, 0)) + 1 && !strcmp(buffer, "fi_"));
	CHECK_FILLED(buffer + 4, 4, 0xee);
	CLOSE(vector);
	close_place(place);
}

static fi_addr_t reported_source(struct node *from, struct node *to)
{
	POST(fi_recv(to->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, to));
	POST(fi_inject(from->ep, NULL, 0, 0));
	return AWAIT(to, to).source;
}

TEST(a_user_id_given_on_insertion_is_the_source)
{
	struct node *a = OPEN_NODE(), *b = OPEN_NODE(.caps = FI_MSG | FI_SOURCE | FI_AV_USER_ID);
	fi_addr_t addr = 77;
	insert_name(a, name_of(b));
	RETURNS(fi_av_insert(b->av, name_of(a).bytes, 1, &addr, FI_AV_USER_ID, NULL), 1);
	CHECK_EQ(addr, 0);
	CHECK_EQ(reported_source(a, b), 77);
	RETURNS(fi_av_set_user_id(b->av, addr, 5, 0), -FI_EINVAL);
	OK(fi_av_remove(b->av, &addr, 1, 0));
	insert_name(b, name_of(a));
	CHECK_EQ(reported_source(a, b), 0);
}

TEST(a_vector_opened_for_user_ids_reports_only_those)
{
	struct node *a = OPEN_NODE();
	struct node *b = OPEN_NODE(.caps = FI_MSG | FI_SOURCE | FI_AV_USER_ID);
	replace_vector(b, OPEN(av, b->domain, .flags = FI_AV_USER_ID));
	insert_name(a, name_of(b));
	fi_addr_t addr = insert_name(b, name_of(a));
	CHECK_EQ(reported_source(a, b), FI_ADDR_NOTAVAIL);
	OK(fi_av_set_user_id(b->av, addr, 88, 0));
	CHECK_EQ(reported_source(a, b), 88);
	RETURNS(fi_av_set_user_id(b->av, addr + 1, 88, 0), -FI_EINVAL);
	RETURNS(fi_av_insert(b->av, name_of(b).bytes, 1, &addr, FI_AV_USER_ID, NULL), -FI_EBADFLAGS);
}

TEST(bad_arguments, .once = true)
{
	struct place place = open_place_for_numbered_names();
	struct fid_av *vector = OPEN(av, place.domain, .count = SIZE_MAX, .flags = FI_SYMMETRIC);
	char *name = packed_names(1), text[8];
	fi_addr_t addr = insert_number(vector, 0);
	RETURNS(TRY_OPEN(av, place.domain, .type = 99), -FI_EINVAL);
	RETURNS(TRY_OPEN(av, place.domain, .rx_ctx_bits = -1), -FI_EINVAL);
	RETURNS(TRY_OPEN(av, place.domain, .rx_ctx_bits = 64), -FI_EINVAL);
	RETURNS(TRY_OPEN(av, place.domain, .flags = FI_READ), -FI_EBADFLAGS);
	RETURNS(TRY_OPEN(av, place.domain, .flags = BAD_FLAG), -FI_EBADFLAGS);
	RETURNS(fi_av_open(place.domain, NULL, &vector, NULL), -FI_EINVAL);
	RETURNS(fi_av_insert(vector, NULL, 0, NULL, 0, NULL), 0);
	RETURNS(fi_av_insert(vector, NULL, 1, NULL, 0, NULL), -FI_EINVAL);
	RETURNS(fi_av_insert(vector, name, SIZE_MAX, NULL, 0, NULL), -FI_EINVAL);
	RETURNS(fi_av_insert(vector, name, 1, NULL, BAD_FLAG, NULL), -FI_EBADFLAGS);
	RETURNS(fi_av_insert(vector, name, 1, NULL, FI_SYNC_ERR, NULL), -FI_EINVAL);
	RETURNS(fi_av_insert(vector, name, 1, NULL, FI_AV_USER_ID, NULL), -FI_EINVAL);
	RETURNS(fi_av_remove(vector, NULL, 1, 0), -FI_EINVAL);
	RETURNS(fi_av_remove(vector, &addr, 1, BAD_FLAG), -FI_EBADFLAGS);
	RETURNS(fi_av_lookup(vector, addr, text, NULL), -FI_EINVAL);
	RETURNS(fi_av_lookup(vector, addr, NULL, &(size_t){8}), -FI_EINVAL);
	RETURNS(fi_av_lookup(vector, 1ULL << 32, text, &(size_t){8}), -FI_EINVAL);
	CHECK(!fi_av_straddr(vector, NULL, text, &(size_t){8}));
	CHECK(!fi_av_straddr(vector, name, text, NULL));
	CLOSE(vector);
	close_place(place);
}
