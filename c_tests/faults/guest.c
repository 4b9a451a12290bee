/* The library leaves its process as it found it, and loses nothing on the way out. */
#include "support.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>

/* Uses everything that could start a thread or open a descriptor. */
static struct node *do_everything(void)
{
	struct node *node = OPEN_NODE(.progress = FI_PROGRESS_AUTO, .wait = FI_WAIT_FD);
	struct remote remote = start_remote(node, (struct node_spec){0}, echo_once);
	echo(node, remote.addr);
	for (int i = 0; i < 100; i++)
		POST(fi_tinject(node->ep, "", 1, remote.addr, 1));
	return node;
}

TEST(no_signal_handler_or_mask_is_changed)
{
	struct sigaction before[NSIG] = {0}, after;
	sigset_t mask;
	for (int signal = 1; signal < NSIG; signal++)
		sigaction(signal, NULL, &before[signal]);
	/* A handler that loading the library had installed would be in `before` already. */
	for (int signal = 1; signal < NSIG; signal++)
		CHECK(before[signal].sa_handler == SIG_DFL || before[signal].sa_handler == SIG_IGN);
	do_everything();
	OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
	for (int signal = 1; signal < NSIG; signal++) {
		note("signal %d", signal);
		CHECK(sigaction(signal, NULL, &after) || after.sa_handler == before[signal].sa_handler);
		CHECK(sigismember(&mask, signal) != 1);
	}
}

TEST(the_librarys_threads_take_no_signals)
{
	sigset_t user_signal;
	do_everything();
	CHECK(entries_in("/proc/self/task") > 1);
	sigemptyset(&user_signal);
	sigaddset(&user_signal, SIGUSR1);
	OK(pthread_sigmask(SIG_BLOCK, &user_signal, NULL));
	/* Any thread that did not block it would end the process. */
	SYSTEM(kill(getpid(), SIGUSR1));
	sleep_for(0.05);
	CHECK_EQ(sigtimedwait(&user_signal, NULL, &(struct timespec){0}), SIGUSR1);
}

TEST(writing_to_a_dead_peer_raises_no_signal_and_prints_one_line)
{
	signal(SIGPIPE, SIG_DFL);
	capture_stderr();
	struct node *node = OPEN_NODE();
	struct remote remote = start_remote(node, (struct node_spec){0}, echo_once);
	struct completion ended;
	echo(node, remote.addr);
	kill_peer(remote.peer);
	for (int i = 0; i < 20; i++) {
		fi_tinject(node->ep, "", 1, remote.addr, 1);
		sleep_for(0.002);
	}
	drive_for(0.05);
	while (take_completion(node, ANY_CONTEXT, &ended))
		CHECK(means_peer_is_gone(ended.err));
	close_node(node);
	const char *said = captured_stderr();
	CHECK_CONTAINS(said, "lost the peer");
	CHECK(strchr(said, '\n') == said + strlen(said) - 1);
}

TEST(a_killed_process_leaves_no_files)
{
	require_own_mounts();
	SYSTEM(chdir("/dev/shm"));
	setenv("TMPDIR", "/dev/shm", 1);
	struct node *node = OPEN_NODE();
	struct remote remote = start_remote(node, (struct node_spec){0}, echo_once);
	echo(node, remote.addr);
	kill_peer(remote.peer);
	CHECK_EQ(entries_in("/dev/shm"), 0);
}

TEST(the_socket_file_of_a_killed_peer_is_removed, TESTS_SHM)
{
	require_isolation();
	setenv("FI_SHM_DIR", "/dev/shm", 1);
	struct node *node = OPEN_NODE();
	struct remote remote = start_remote(node, (struct node_spec){0}, echo_once);
	echo(node, remote.addr);
	CHECK_EQ(entries_in("/dev/shm"), 2);
	kill_peer(remote.peer);
	WAIT_WITHIN(PROMPTLY, entries_in("/dev/shm") == 1);
	close_node(node);
	CHECK_EQ(entries_in("/dev/shm"), 0);
}

TEST(every_descriptor_is_close_on_exec)
{
	bool inherited[256];
	for (size_t fd = 0; fd < COUNT_OF(inherited); fd++)
		inherited[fd] = fcntl(fd, F_GETFD) >= 0;
	do_everything();
	for (size_t fd = 0; fd < COUNT_OF(inherited); fd++) {
		note("descriptor %zu", fd);
		CHECK(inherited[fd] || fcntl(fd, F_GETFD) & FD_CLOEXEC);
	}
}

static size_t shared_mappings(void)
{
	char line[512];
	size_t count = 0;
	FILE *maps = fopen("/proc/self/maps", "r");
	while (fgets(line, sizeof line, maps))
		count += !!strstr(line, "/memfd:");
	fclose(maps);
	return count;
}

TEST(closing_gives_back_descriptors_mappings_and_threads)
{
	size_t descriptors = open_descriptors();
	for (int round = 0; round < 10; round++) {
		OPEN_PAIR(a, b, .progress = FI_PROGRESS_AUTO, .wait = FI_WAIT_FD);
		TRANSFER(a, b, MIB);
		close_all_nodes();
	}
	/* The process keeps a spare descriptor, and the thread that flushes tcp with its own. In
	 * place of that one, librdmacm keeps two for the device. */
	size_t kept = provider_is("verbs") ? 3 : 2;
	WAIT_UNTIL(open_descriptors() <= descriptors + kept && entries_in("/proc/self/task") <= 2);
	CHECK_EQ(shared_mappings(), 0);
}

static void use_own_endpoints(struct peer parent, void *argument)
{
	(void)parent, (void)argument;
	OPEN_PAIR(a, b, .progress = FI_PROGRESS_AUTO);
	TRANSFER(a, b, MIB);
}

TEST(a_forked_child_disturbs_nothing_and_can_start_afresh)
{
	OPEN_PAIR(a, b, .progress = FI_PROGRESS_AUTO);
	for (int round = 0; round < 10; round++) {
		char *sent = pattern_of(MIB, 1);
		POST(tagged_send(a, b->addr, sent, MIB, 1, 0));
		for (uint64_t tag = 2; tag < 50; tag++)
			POST(fi_tinject(a->ep, pattern_of(8, tag), 8, b->addr, tag));
		join_peer(start_peer(use_own_endpoints, NULL));
		CHECK_EQ(system("true"), 0);
		RECEIVE(b, MIB, 1);
		for (uint64_t tag = 2; tag < 50; tag++)
			RECEIVE(b, 8, tag);
		AWAIT(a, sent);
		CHECK_EQ(peek(b, FI_ADDR_UNSPEC, 0, ~0ull, 0, b).err, FI_ENOMSG);
	}
}

static void leave_a_child_behind(struct node *node, struct peer parent)
{
	echo_once(node, parent);
	pid_t child = fork();
	SYSTEM(child);
	if (child)
		return;
	tell(parent, "", 1);
	sleep_for(scaled(2 * PROMPTLY));
	_exit(EXIT_SUCCESS);
}

TEST(a_surviving_child_does_not_hide_its_parents_death)
{
	struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_DIRECTED_RECV);
	struct remote remote = start_remote(node, (struct node_spec){0}, leave_a_child_behind);
	char *received = buffer_of(8), byte;
	echo(node, remote.addr);
	POST(tagged_receive(node, remote.addr, received, 8, 1, 0));
	HEAR(remote.peer, byte);
	kill_peer(remote.peer);
	AWAIT_FAILURE(node, received, remote.name);
	CHECK_EQ(refused_send(node, remote.addr).err, FI_ECONNREFUSED);
}

static void *transfer_for_ever(void *argument)
{
	OPEN_PAIR(a, b, .progress = argument ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL);
	for (size_t len = 1;; len = len * 7 % 100000)
		TRANSFER(a, b, len);
	return NULL;
}

static void exit_under_traffic(struct peer parent, void *delay)
{
	(void)parent;
	pthread_t thread;
	for (uintptr_t automatic = 0; automatic < 2; automatic++)
		OK(pthread_create(&thread, NULL, transfer_for_ever, (void *)automatic));
	sleep_for(*(double *)delay);
}

TEST(exit_while_other_threads_are_in_the_library)
{
	for (double delay = 0.001; delay < 0.2; delay *= 2)
		join_peer(start_peer(exit_under_traffic, &delay));
}

TEST(unloading_and_loading_again)
{
	run_command("'%s' '%s' %s", built_file("reload"), library_path(), provider);
}

enum { PARTING_WORDS = 200, WORD_SIZE = 100 };

static void inject_parting_words(struct node *node, struct peer parent)
{
	barrier(parent);
	for (uint64_t tag = 0; tag < PARTING_WORDS; tag++)
		if (tag % 2)
			SEND(node, 0, WORD_SIZE, tag);
		else
			POST(fi_tinject(node->ep, pattern_of(WORD_SIZE, tag), WORD_SIZE, 0, tag));
	for (uint64_t tag = 0; tag < 20; tag++)
		POST(fi_tinject(node->ep, pattern_of(8, tag), 8, 0, tag));
}

static void say_and_close(struct node *node, struct peer parent)
{
	inject_parting_words(node, parent);
	close_node(node);
	_exit(EXIT_SUCCESS);
}

static void say_and_exit(struct node *node, struct peer parent)
{
	inject_parting_words(node, parent);
	exit(EXIT_SUCCESS);
}

static void say_and_compute(struct node *node, struct peer parent)
{
	inject_parting_words(node, parent);
	node->paused = true;
}

static void hear_parting_words(struct node *node)
{
	for (uint64_t tag = 0; tag < PARTING_WORDS; tag++)
		RECEIVE(node, WORD_SIZE, tag);
	for (uint64_t tag = 0; tag < 20; tag++)
		RECEIVE(node, 8, tag);
}

/* The receiver reads at once, or only after a while; and it may have sent something that the
 * leaver never reads, which makes tcp reset the connection. */
static void lose_nothing(void (*leave)(struct node *node, struct peer parent))
{
	for (int variant = 0; variant < 4; variant++) {
		bool late = variant & 1, unread = variant & 2;
		struct node *node = OPEN_NODE();
		struct remote remote = start_remote(node, (struct node_spec){0}, leave);
		note("late %d, unread %d", late, unread);
		if (unread)
			SEND(node, remote.addr, 1000, 1);
		node->paused = late;
		barrier(remote.peer);
		sleep_for(late * 0.15);
		node->paused = false;
		hear_parting_words(node);
		join_peer(remote.peer);
		close_node(node);
	}
}

TEST(nothing_sent_is_lost_at_close, .quick = true)
{
	lose_nothing(say_and_close);
}

TEST(nothing_sent_is_lost_at_exit)
{
	lose_nothing(say_and_exit);
}

TEST(sends_leave_although_the_sender_makes_no_further_call, .quick = true)
{
	struct node *node = OPEN_NODE();
	struct remote remote = start_remote(node, (struct node_spec){0}, say_and_compute);
	barrier(remote.peer);
	hear_parting_words(node);
	dismiss_remote(remote);
}

TEST(closing_waits_only_so_long_for_a_stopped_peer)
{
	setenv("FI_LINGER", "200", 1);
	struct node *node = OPEN_NODE(.selective = true);
	struct remote remote = start_remote(node, (struct node_spec){0}, NULL);
	char *sent = buffer_of(4096);
	stop_peer(remote.peer);
	for (int i = 0; i < 5000; i++)
		POST(fi_tsend(node->ep, sent, 4096, NULL, remote.addr, 1, NULL));
	double start = now();
	close_node(node);
	CHECK(now() - start < scaled(3));
	resume_peer(remote.peer);
	dismiss_remote(remote);
}

/* The buffers are the program's again, so nothing may read or write them afterwards. */
TEST(closing_with_transfers_in_progress, .quick = true)
{
	size_t len = 4 * MIB;
	/* The other endpoint shares this thread, so it takes nothing during the wait. */
	setenv("FI_LINGER", "50", 1);
	for (int variant = 0; variant < 8; variant++) {
		OPEN_PAIR(a, b);
		bool receiver_closes = variant & 1;
		char *sent = pattern_of(len, 1), *received = buffer_of(len);
		struct completion done;
		TRANSFER(a, b, 8);
		POST(tagged_send(a, b->addr, sent, len, 1, 0));
		AWAIT_ARRIVAL(b, 1);
		POST(tagged_receive(b, FI_ADDR_UNSPEC, received, len, 1, 0));
		for (int i = 0; i < variant / 2; i++)
			drive();
		take_completion(receiver_closes ? b : a, ANY_CONTEXT, &done);
		close_node(receiver_closes ? b : a);
		memset(receiver_closes ? received : sent, 0xee, len);
		done = AWAIT_END(receiver_closes ? a : b, ANY_CONTEXT);
		if (receiver_closes)
			CHECK_FILLED(received, len, 0xee);
		else if (!done.err)
			CHECK_PATTERN(received, len, 1);
		close_all_nodes();
	}
}
