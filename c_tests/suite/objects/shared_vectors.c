/* Named address vectors, which processes share. */
#include "addresses.h"

/* Cases may run side by side in one network namespace. */
static char name[64];

static void choose_name(void)
{
	snprintf(name, sizeof name, "ranks of job %d\n", getpid());
}

TEST(a_name_lasts_as_long_as_any_holder, .quick = true)
{
	struct place place = open_place_for_numbered_names();
	struct fi_av_attr attr = {.name = name, .flags = FI_READ};
	struct fid_av *reader;
	choose_name();
	RETURNS(fi_av_open(place.domain, &attr, &reader, NULL), -FI_ENOENT);
	RETURNS(TRY_OPEN(av, place.domain, .name = name, .flags = FI_AV_USER_ID), -FI_EBADFLAGS);
	struct fid_av *creator = OPEN(av, place.domain, .name = name);
	OK(fi_av_open(place.domain, &attr, &reader, NULL));
	RETURNS(TRY_OPEN(av, place.domain, .name = "another", .flags = FI_READ), -FI_ENOENT);
	CHECK(insert_number(creator, 7) == 0 && insert_number(creator, 8) == 1);
	CHECK(holds_number(reader, ((fi_addr_t *)attr.map_addr)[1], 8));
	RETURNS(fi_av_insert(reader, numbered_name(9).bytes, 1, NULL, 0, NULL), -FI_EACCES);
	RETURNS(fi_av_remove(reader, &(fi_addr_t){0}, 1, 0), -FI_EACCES);
	CLOSE(creator);

	struct fid_av *later = OPEN(av, place.domain, .name = name);
	CHECK(holds_number(later, 0, 7));
	CLOSE(reader);
	CLOSE(later);
	RETURNS(fi_av_open(place.domain, &attr, &reader, NULL), -FI_ENOENT);
	close_place(place);
}

TEST(random_changes_agree_with_a_private_vector)
{
	enum { NUMBERS = 3000 };
	struct place place = open_place_for_numbered_names();
	choose_name();
	struct fid_av *private = OPEN(av, place.domain);
	struct fid_av *shared[] = {OPEN(av, place.domain, .name = name),
				   OPEN(av, place.domain, .name = name)};
	uint64_t seed = 1;
	for (int step = 0; step < 20000; step++) {
		struct fid_av *vector = shared[random_below(&seed, 2)];
		fi_addr_t addr = random_below(&seed, NUMBERS);
		/* Spread out, so that some fall in one bucket. */
		uint32_t number = random_below(&seed, NUMBERS) * 4999;
		if (random_below(&seed, 2)) {
			RETURNS(fi_av_remove(vector, &addr, 1, 0), fi_av_remove(private, &addr, 1, 0));
			continue;
		}
		addr = insert_number(private, number);
		CHECK_EQ(insert_number(vector, number), addr);
		CHECK(holds_number(shared[0], addr, number));
	}
	CLOSE(private);
	CLOSE(shared[0]);
	CLOSE(shared[1]);
	close_place(place);
}

TEST(the_longest_name_fits, ONLY_ON("shm", "only its names are text"))
{
	struct place place = OPEN_PLACE();
	char longest[96] = "fi_shm://", found[sizeof longest];
	choose_name();
	struct fid_av *vector = OPEN(av, place.domain, .name = name);
	memset(longest + strlen(longest), 'x', sizeof longest - 1 - strlen(longest));
	RETURNS(fi_av_insert(vector, longest, 1, NULL, 0, NULL), 1);
	OK(fi_av_lookup(vector, 0, found, &(size_t){sizeof found}));
	CHECK(!strcmp(found, longest));
	CLOSE(vector);
	close_place(place);
}

enum { WRITERS = 3, EACH = 500 };

static void insert_a_share(struct peer parent, void *writer)
{
	struct place place = open_place_for_numbered_names();
	struct fid_av *vector = OPEN(av, place.domain, .name = name);
	for (uint32_t i = 0; i < EACH; i++)
		insert_number(vector, (uintptr_t)writer * EACH + i);
	barrier(parent);
	/* Until it is killed, most likely while it holds the vector's lock. */
	for (;;)
		CHECK(fi_av_remove(vector, &(fi_addr_t){WRITERS * EACH + 100}, 1, 0) == -FI_EINVAL);
}

TEST(writers_race_to_create_it_and_die_without_harm, .once = true)
{
	struct peer writers[WRITERS];
	choose_name();
	for (uintptr_t i = 0; i < WRITERS; i++)
		writers[i] = start_peer(insert_a_share, (void *)i);
	for (size_t i = 0; i < WRITERS; i++)
		barrier(writers[i]);
	struct place place = open_place_for_numbered_names();
	struct fid_av *vector = OPEN(av, place.domain, .name = name);
	for (size_t i = 0; i < WRITERS; i++)
		kill_peer(writers[i]);
	for (uint32_t number = 0; number < WRITERS * EACH; number++)
		CHECK(insert_number(vector, number) < WRITERS * EACH);
	CHECK_EQ(insert_number(vector, WRITERS * EACH), WRITERS * EACH);
	CLOSE(vector);
	RETURNS(TRY_OPEN(av, place.domain, .name = name, .flags = FI_READ), -FI_ENOENT);
	close_place(place);
}

static void send_to_index_zero(struct peer parent, void *argument)
{
	(void)argument;
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_SHARED_AV);
	barrier(parent);
	replace_vector(node, OPEN(av, node->domain, .name = name, .flags = FI_READ));
	for (uint64_t tag = 0; tag < 2; tag++) {
		barrier(parent);
		SEND(node, 0, 100, tag);
	}
	barrier(parent);
}

TEST(a_reader_sends_to_whoever_another_process_put_at_an_index)
{
	choose_name();
	struct peer peer = start_peer(send_to_index_zero, NULL);
	struct node *nodes[] = {OPEN_NODE(), OPEN_NODE()};
	struct fid_av *vector = OPEN(av, nodes[0]->domain, .name = name);
	barrier(peer);
	for (uint64_t tag = 0; tag < 2; tag++) {
		RETURNS(fi_av_insert(vector, name_of(nodes[tag]).bytes, 1, NULL, 0, NULL), 1);
		barrier(peer);
		RECEIVE(nodes[tag], 100, tag);
		OK(fi_av_remove(vector, &(fi_addr_t){0}, 1, 0));
	}
	barrier(peer);
	join_peer(peer);
	CLOSE(vector);
}
