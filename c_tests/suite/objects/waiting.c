/* Blocking reads, descriptors, signals, wait sets and poll sets. */
#include "place.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/time.h>

static const enum fi_wait_obj BLOCKING[] = {FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_POLLFD,
					    FI_WAIT_YIELD};
/* Long enough for a thread to stop polling and go to sleep. */
static const double NAP = 0.02;

static int try_wait(struct fid_fabric *fabric, struct fid *object)
{
	return fi_trywait(fabric, &object, 1);
}

static void *read_one(void *queue)
{
	return (void *)fi_cq_sread(queue, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1);
}

TEST(a_blocking_read_lasts_its_timeout, .quick = true)
{
	for (size_t i = 0; i < COUNT_OF(BLOCKING); i++) {
		struct node *node = OPEN_NODE(.wait = BLOCKING[i]);
		struct fi_cq_tagged_entry entry;
		RETURNS(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 0), -FI_EAGAIN);
		double start = now();
		RETURNS(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 30), -FI_EAGAIN);
		CHECK(now() - start >= 0.03);
	}
}

TEST(an_idle_reader_sleeps)
{
	OPEN_PAIR(a, b, .wait = FI_WAIT_UNSPEC);
	struct rusage before, after;
	TRANSFER(a, b, 8);
	OK(getrusage(RUSAGE_THREAD, &before));
	RETURNS(fi_cq_sread(b->rx_cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 200), -FI_EAGAIN);
	OK(getrusage(RUSAGE_THREAD, &after));
	long sleeps = after.ru_nvcsw - before.ru_nvcsw;
	CHECK(sleeps >= 1 && sleeps < 50);
}

static void send_late(struct peer parent, void *count)
{
	struct node *node = OPEN_NODE();
	fi_addr_t other = meet(parent, node);
	for (uintptr_t i = 0; i < (uintptr_t)count; i++) {
		barrier(parent);
		sleep_for(NAP);
		SEND(node, other, i % 2 ? MIB : 8, i);
	}
	barrier(parent);
}

/* Receives from another process, by `await`, which returns once the entry can be read or was. */
static void receive_by(struct node *node, void (*await)(struct node *))
{
	enum { COUNT = 3 };
	struct peer peer = start_peer(send_late, (void *)COUNT);
	char *buffer = buffer_of(MIB);
	meet(peer, node);
	for (uint64_t tag = 0; tag < COUNT; tag++) {
		barrier(peer);
		POST(fi_trecv(node->ep, buffer, MIB, NULL, FI_ADDR_UNSPEC, tag, 0, buffer));
		await(node);
		CHECK_PATTERN(buffer, tag % 2 ? MIB : 8, tag);
	}
	barrier(peer);
	join_peer(peer);
}

static void await_in_library(struct node *node)
{
	RETURNS((intptr_t)read_one(node->rx_cq), 1);
}

static void await_on_descriptor(struct node *node)
{
	int fd = wait_fd_of(&node->rx_cq->fid);
	while (fi_cq_read(node->rx_cq, &(struct fi_cq_tagged_entry){0}, 1) != 1)
		if (try_wait(node->fabric, &node->rx_cq->fid) == 0)
			CHECK(is_readable(fd, scaled(WAIT_SECONDS)));
}

TEST(a_message_wakes_a_blocked_reader, .quick = true)
{
	for (size_t i = 0; i < COUNT_OF(BLOCKING); i++)
		receive_by(OPEN_NODE(.wait = BLOCKING[i]), await_in_library);
}

TEST(a_message_wakes_a_reader_beside_the_progress_thread)
{
	receive_by(OPEN_NODE(.wait = FI_WAIT_UNSPEC, .progress = FI_PROGRESS_AUTO), await_in_library);
	receive_by(OPEN_NODE(.wait = FI_WAIT_FD, .progress = FI_PROGRESS_AUTO), await_on_descriptor);
}

TEST(the_descriptor_alone_reports_connections_and_messages, .quick = true)
{
	receive_by(OPEN_NODE(.wait = FI_WAIT_FD), await_on_descriptor);
}

/* A socket that input keeps coming on is set up for polling, which a sleep must undo. */
TEST(one_byte_reaches_the_descriptor_after_a_long_exchange)
{
	struct pollfd awaited = {.events = POLLIN};
	OPEN_PAIR(a, b, .wait = FI_WAIT_FD);
	struct fid *queue = &b->rx_cq->fid;
	OK(fi_control(queue, FI_GETWAIT, &awaited.fd));
	for (int i = 0; i < 300; i++)
		TRANSFER(a, b, 8);
	WAIT_UNTIL(!fi_trywait(b->fabric, &queue, 1));
	OK(fi_tinject(a->ep, "x", 1, b->addr, 1));
	CHECK_EQ(poll(&awaited, 1, scaled(500)), 1);
	AWAIT_ARRIVAL(b, 1);
}

TEST(a_signal_releases_every_blocked_reader_or_else_the_next, .once = true)
{
	struct place place = OPEN_PLACE(.threading = FI_THREAD_SAFE);
	for (size_t i = 0; i < COUNT_OF(BLOCKING); i++) {
		struct fid_cq *queue = OPEN(cq, place.domain, .wait_obj = BLOCKING[i]);
		OK(fi_cq_signal(queue));
		RETURNS((intptr_t)read_one(queue), -FI_EAGAIN);
		pthread_t readers[3];
		for (size_t j = 0; j < COUNT_OF(readers); j++)
			readers[j] = start_thread(read_one, queue);
		sleep_for(scaled(0.2));
		for (size_t j = 0; j < COUNT_OF(readers); j++)
			RETURNS(pthread_tryjoin_np(readers[j], NULL), EBUSY);
		OK(fi_cq_signal(queue));
		for (size_t j = 0; j < COUNT_OF(readers); j++)
			RETURNS(join_thread(readers[j]), -FI_EAGAIN);
		CLOSE(queue);
	}
	close_place(place);
}

TEST(a_signal_reaches_the_descriptor_once, .once = true)
{
	struct place place = OPEN_PLACE();
	struct fid_cq *queue = OPEN(cq, place.domain, .wait_obj = FI_WAIT_FD);
	int fd = wait_fd_of(&queue->fid);
	OK(try_wait(place.fabric, &queue->fid));
	CHECK(!is_readable(fd, 0));
	OK(fi_cq_signal(queue));
	CHECK(is_readable(fd, 0));
	RETURNS(try_wait(place.fabric, &queue->fid), -FI_EAGAIN);
	OK(try_wait(place.fabric, &queue->fid));
	CHECK(!is_readable(fd, 0));
	CLOSE(queue);
	close_place(place);
}

static void ignore(int signal)
{
	(void)signal;
}

TEST(a_signal_handler_ends_a_read_but_not_a_counters_wait, .once = true)
{
	struct place place = OPEN_PLACE();
	struct fid_cq *queue = OPEN(cq, place.domain, .wait_obj = FI_WAIT_UNSPEC);
	struct fid_cntr *counter = OPEN(cntr, place.domain, .wait_obj = FI_WAIT_UNSPEC);
	SYSTEM(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
	timer_t timer;
	struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
	SYSTEM(timer_create(CLOCK_MONOTONIC, &event, &timer));
	SYSTEM(timer_settime(timer, 0, &(struct itimerspec){{0, 10000000}, {0, 10000000}}, NULL));
	RETURNS((intptr_t)read_one(queue), -FI_EAGAIN);
	double start = now();
	RETURNS(fi_cntr_wait(counter, 1, 100), -FI_ETIMEDOUT);
	CHECK(now() - start >= 0.1);
	SYSTEM(timer_delete(timer));
	CLOSE(queue);
	CLOSE(counter);
	close_place(place);
}

enum { READERS = 4, ROUNDS = 400 };
static atomic_int entries_read;

static void *read_a_share(void *queue)
{
	for (int round = 0; round < ROUNDS; round++, entries_read++)
		RETURNS(fi_cq_sread(queue, &(struct fi_cq_tagged_entry){0}, 1, NULL, long_timeout()), 1);
	return NULL;
}

TEST(no_reader_of_a_shared_queue_misses_its_wake_up)
{
	OPEN_PAIR(a, b, .threading = FI_THREAD_SAFE, .wait = FI_WAIT_UNSPEC);
	uint64_t seed = 1;
	pthread_t readers[READERS];
	b->paused = true;
	for (int i = 0; i < READERS; i++)
		readers[i] = start_thread(read_a_share, b->rx_cq);
	for (int sent = 1; sent <= READERS * ROUNDS; sent++) {
		POST(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, b));
		POST(fi_inject(a->ep, NULL, 0, b->addr));
		if (random_below(&seed, 3))
			continue;
		/* Pauses on either side of the time for which a reader polls. */
		WAIT_WITHIN(WAIT_SECONDS / 2, entries_read == sent);
		usleep(random_below(&seed, 120));
	}
	WAIT_UNTIL(entries_read == READERS * ROUNDS);
	for (int i = 0; i < READERS; i++)
		join_thread(readers[i]);
}

TEST(each_kind_of_wait_object_describes_itself, .once = true)
{
	struct place place = OPEN_PLACE();
	const struct {
		enum fi_wait_obj asked, told;
		int get_wait, try_wait;
	} kinds[] = {
		{FI_WAIT_NONE, FI_WAIT_NONE, -FI_ENODATA, -FI_EINVAL},
		{FI_WAIT_UNSPEC, FI_WAIT_FD, 0, 0},
		{FI_WAIT_FD, FI_WAIT_FD, 0, 0},
		{FI_WAIT_YIELD, FI_WAIT_YIELD, -FI_ENODATA, -FI_EINVAL},
		{FI_WAIT_POLLFD, FI_WAIT_POLLFD, -FI_ETOOSMALL, 0},
	};
	for (size_t i = 0; i < COUNT_OF(kinds); i++) {
		struct fid *objects[] = {&OPEN(cq, place.domain, .wait_obj = kinds[i].asked)->fid,
					 &OPEN(cntr, place.domain, .wait_obj = kinds[i].asked)->fid,
					 &OPEN(eq, place.fabric, .wait_obj = kinds[i].asked)->fid};
		RETURNS(fi_trywait(place.fabric, objects, COUNT_OF(objects)), kinds[i].try_wait);
		for (size_t j = 0; j < COUNT_OF(objects); j++) {
			enum fi_wait_obj told;
			struct pollfd fd = {.fd = -1};
			struct fi_wait_pollfd list = {.fd = &fd};
			note("kind %zu, object %zu", i, j);
			OK(fi_control(objects[j], FI_GETWAITOBJ, &told));
			CHECK_EQ(told, kinds[i].told);
			RETURNS(fi_control(objects[j], FI_GETWAITOBJ, NULL), -FI_EINVAL);
			RETURNS(fi_control(objects[j], FI_GETWAIT, &list), kinds[i].get_wait);
			if (told == FI_WAIT_POLLFD) {
				OK(fi_control(objects[j], FI_GETWAIT, &list));
				CHECK(list.nfds == 1 && fd.fd >= 0 && poll(&fd, 1, 0) == 0);
			}
			OK(fi_close(objects[j]));
		}
	}
	RETURNS(try_wait(place.fabric, &place.domain->fid), -FI_EINVAL);
	RETURNS(try_wait(place.fabric, NULL), -FI_EINVAL);
	RETURNS(fi_trywait(place.fabric, NULL, 1), -FI_EINVAL);
	close_place(place);
}

TEST(a_queue_that_never_sleeps_needs_no_descriptor, .once = true)
{
	struct place place = OPEN_PLACE();
	struct rlimit limit;
	OK(getrlimit(RLIMIT_NOFILE, &limit));
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}));
	struct fid_cq *queue = OPEN(cq, place.domain, .wait_obj = FI_WAIT_UNSPEC);
	struct fi_cq_entry entry;
	RETURNS(fi_cq_sread(queue, &entry, 1, NULL, 0), -FI_EAGAIN);
	/* One that must sleep and can have none takes naps. */
	double start = now();
	RETURNS(fi_cq_sread(queue, &entry, 1, NULL, 50), -FI_EAGAIN);
	CHECK(now() - start >= 0.05);
	RETURNS(TRY_OPEN(cq, place.domain, .wait_obj = FI_WAIT_FD), -FI_EMFILE);
	OK(setrlimit(RLIMIT_NOFILE, &limit));
	RETURNS(fi_cq_sread(queue, &entry, 1, NULL, 5), -FI_EAGAIN);
	CLOSE(queue);
	close_place(place);
}

static struct fid_wait *wait_set;
static struct fid_cntr *receives;

static void count_receives_in_a_set(struct node *node)
{
	OK(fi_wait_open(node->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &wait_set));
	close_with_node(node, &wait_set->fid);
	/* A second member that reaches the same endpoint. */
	struct fid_cntr *sends = OPEN(cntr, node->domain, .wait_obj = FI_WAIT_SET, .wait_set = wait_set);
	receives = OPEN(cntr, node->domain, .wait_obj = FI_WAIT_SET, .wait_set = wait_set);
	OK(fi_ep_bind(node->ep, &sends->fid, FI_SEND));
	OK(fi_ep_bind(node->ep, &receives->fid, FI_RECV));
	close_with_node(node, &sends->fid);
	close_with_node(node, &receives->fid);
}

static void await_in_set(struct node *node)
{
	static uint64_t expected;
	OK(fi_wait(wait_set, long_timeout()));
	CHECK_EQ(fi_cntr_read(receives), ++expected);
	AWAIT(node, ANY_CONTEXT);
}

TEST(a_wait_set_drives_and_sleeps_for_its_members)
{
	receive_by(OPEN_NODE(.before_enable = count_receives_in_a_set), await_in_set);
	RETURNS(fi_wait(wait_set, 5), -FI_ETIMEDOUT);
}

TEST(a_wait_sets_descriptor_reports_any_member, .once = true, .quick = true)
{
	struct place place = OPEN_PLACE();
	struct fid_wait *set;
	RETURNS(fi_wait_open(place.fabric, &(struct fi_wait_attr){FI_WAIT_NONE, 0}, &set), -FI_EINVAL);
	RETURNS(fi_wait_open(place.fabric, &(struct fi_wait_attr){FI_WAIT_SET, 0}, &set), -FI_EINVAL);
	RETURNS(fi_wait_open(place.fabric, &(struct fi_wait_attr){FI_WAIT_FD, 1}, &set), -FI_EBADFLAGS);
	OK(fi_wait_open(place.fabric, &(struct fi_wait_attr){FI_WAIT_FD, 0}, &set));
	struct fid_cq *queue = OPEN(cq, place.domain, .wait_obj = FI_WAIT_SET, .wait_set = set);
	struct fid_eq *events = OPEN(eq, place.fabric, .flags = FI_WRITE, .wait_obj = FI_WAIT_SET,
				     .wait_set = set);
	int fd = wait_fd_of(&set->fid);
	RETURNS((intptr_t)read_one(queue), -FI_ENOSYS);
	OK(try_wait(place.fabric, &set->fid));
	CHECK(!is_readable(fd, 0));
	RETURNS(fi_eq_write(events, FI_NOTIFY, "x", 1, 0), 1);
	CHECK(is_readable(fd, 0));
	RETURNS(try_wait(place.fabric, &set->fid), -FI_EAGAIN);
	OK(fi_wait(set, -1));
	CLOSE(events);
	OK(try_wait(place.fabric, &set->fid));
	OK(fi_cq_signal(queue));
	OK(fi_wait(set, -1));
	RETURNS(fi_close(&set->fid), -FI_EBUSY);
	CLOSE(queue);
	CLOSE(set);
	close_place(place);
}

TEST(a_poll_set_names_the_members_with_news, .quick = true)
{
	OPEN_PAIR(a, b, .separate_queues = true);
	struct fid_poll *set;
	void *found[3];
	OK(fi_poll_open(b->domain, &(struct fi_poll_attr){0}, &set));
	b->paused = true;
	b->rx_cq->fid.context = &b->rx_cq;
	OK(fi_poll_add(set, &b->tx_cq->fid, 0));
	OK(fi_poll_add(set, &b->rx_cq->fid, 0));
	OK(fi_poll_add(set, &b->rx_cq->fid, 0));
	RETURNS(fi_poll(set, found, 3), 0);
	POST(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, b));
	/* A first inject may be refused until its target has made progress, here through the set. */
	POST((CHECK_EQ(fi_poll(set, found, 3), 0), fi_inject(a->ep, NULL, 0, b->addr)));
	WAIT_UNTIL(fi_poll(set, found, 3) == 1);
	CHECK(found[0] == &b->rx_cq);
	RETURNS(fi_poll(set, found, 3), 1);
	b->paused = false;
	AWAIT(b, b);
	RETURNS(fi_poll(set, found, 3), 0);

	RETURNS(fi_poll(set, NULL, 1), -FI_EINVAL);
	RETURNS(fi_poll(set, found, -1), -FI_EINVAL);
	RETURNS(fi_poll_add(set, &b->av->fid, 0), -FI_EINVAL);
	RETURNS(fi_poll_add(set, &b->tx_cq->fid, BAD_FLAG), -FI_EBADFLAGS);
	OK(fi_poll_del(set, &b->rx_cq->fid, 0));
	RETURNS(fi_poll_del(set, &b->rx_cq->fid, 0), -FI_EINVAL);
	RETURNS(fi_close(&set->fid), -FI_EBUSY);
	OK(fi_poll_del(set, &b->tx_cq->fid, 0));
	CLOSE(set);
}

TEST(a_poll_set_tells_of_each_counted_change_once_and_takes_turns)
{
	struct node *node = OPEN_NODE(.disabled = true);
	struct fid_cntr *counters[] = {bind_counter(node, FI_SEND), bind_counter(node, FI_RECV)};
	struct fid_poll *set;
	void *first, *second;
	OK(fi_enable(node->ep));
	node->addr = insert_name(node, name_of(node));
	OK(fi_poll_open(node->domain, &(struct fi_poll_attr){0}, &set));
	for (size_t i = 0; i < COUNT_OF(counters); i++) {
		counters[i]->fid.context = counters[i];
		OK(fi_poll_add(set, &counters[i]->fid, 0));
		OK(fi_cntr_add(counters[i], 5));
	}
	RETURNS(fi_poll(set, &first, 1), 0);
	TRANSFER(node, node, 8);
	RETURNS(fi_poll(set, &first, 1), 1);
	TRANSFER(node, node, 8);
	RETURNS(fi_poll(set, &second, 1), 1);
	CHECK(first != second);
	RETURNS(fi_poll(set, &second, 1), 1);
	CHECK(first == second);
	RETURNS(fi_poll(set, &first, 1), 0);
	for (size_t i = 0; i < COUNT_OF(counters); i++)
		OK(fi_poll_del(set, &counters[i]->fid, 0));
	CLOSE(set);
}

TEST(a_sleep_that_began_before_the_endpoint_was_enabled_misses_no_message)
{
	struct node *node = OPEN_NODE(.wait = FI_WAIT_FD, .disabled = true);
	struct fid *queue = &node->rx_cq->fid;
	struct pollfd wait = {.events = POLLIN};
	OK(fi_control(queue, FI_GETWAIT, &wait.fd));
	OK(fi_trywait(node->fabric, &queue, 1));
	OK(fi_enable(node->ep));
	/* The links were not armed, so the sleeper has to look again. */
	CHECK_EQ(poll(&wait, 1, 0), 1);
}
