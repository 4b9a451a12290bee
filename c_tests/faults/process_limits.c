/* A resource limit gives an error, never a signal or an abort. Memory is given back. */
#include "plain_user.h"
#include "settings.h"
#include "support.h"

#include <sys/resource.h>

/* Returns the limit that was in force. */
static rlim_t limit(int resource, rlim_t most)
{
	struct rlimit before;
	SYSTEM(getrlimit(resource, &before));
	SYSTEM(setrlimit(resource, &(struct rlimit){most, before.rlim_max}));
	return before.rlim_cur;
}

TEST(a_thread_that_cannot_start_fails_its_call, ONLY_ON("hybrid tcp shm", "root has no such limit"))
{
	if (!getenv(PLAIN_USER_VARIABLE))
		skip("needs a plain user: run it as one, or allow user namespaces");
	struct node *node = OPEN_NODE(.progress = FI_PROGRESS_AUTO, .disabled = true);
	struct fid_av *vector;
	rlim_t usual = limit(RLIMIT_NPROC, 0);
	RETURNS(fi_enable(node->ep), -FI_ENOMEM);
	RETURNS(fi_av_open(node->domain, &(struct fi_av_attr){.name = "no thread"}, &vector, NULL),
		-FI_ENOMEM);
	limit(RLIMIT_NPROC, usual);
	OK(fi_enable(node->ep));
	node->addr = insert_name(node, name_of(node));
	TRANSFER(node, node, 8);
}

TEST(a_shared_vector_above_the_file_size_limit_is_refused, .once = true)
{
	struct node *node = OPEN_NODE();
	struct fid_av *vector;
	limit(RLIMIT_FSIZE, 4 * MIB);
	RETURNS(fi_av_open(node->domain, &(struct fi_av_attr){.name = "too long"}, &vector, NULL),
		-EFBIG);
}

static struct node *open_self_sender(void)
{
	struct node *node = OPEN_NODE();
	node->addr = insert_name(node, name_of(node));
	TRANSFER(node, node, 8);
	return node;
}

/* Leaves one entry unread for each message, until `most` or a lasting refusal. */
static size_t fill_queue(struct node *node, size_t most)
{
	static char bytes[8];
	for (size_t count = 0; count < most; count++) {
		ssize_t result = fi_trecv(node->ep, bytes, 8, NULL, FI_ADDR_UNSPEC, 1, 0, (void *)count);
		if (result == -FI_EAGAIN)
			return count;
		OK(result);
		while ((result = fi_tinject(node->ep, bytes, 8, node->addr, 1)) == -FI_EAGAIN)
			fi_cq_read(node->rx_cq, NULL, 0);
		OK(result);
		if (count % 16 == 0)
			fi_cq_read(node->rx_cq, NULL, 0);
	}
	return most;
}

static void empty_queue(struct node *node, size_t count)
{
	struct fi_cq_tagged_entry entry;
	for (size_t i = 0; i < count; i++) {
		ssize_t result;
		while ((result = fi_cq_read(node->rx_cq, &entry, 1)) == -FI_EAGAIN)
			continue;
		RETURNS(result, 1);
		CHECK_EQ(entry.op_context, i);
	}
	RETURNS(fi_cq_read(node->rx_cq, &entry, 1), -FI_EAGAIN);
}

TEST(a_queue_gives_back_what_a_burst_took, .once = true)
{
	enum { BURST = 200000 };
	struct node *node = open_self_sender();
	size_t before = resident_bytes();
	CHECK_EQ(fill_queue(node, BURST), BURST);
	CHECK(resident_bytes() > before + 8 * MIB);
	empty_queue(node, BURST);
	CHECK(resident_bytes() < before + 2 * MIB);
}

/* The sanitizer's own allocator ends the process at this limit. */
#ifndef __SANITIZE_ADDRESS__
static rlim_t leave_address_space(size_t room)
{
	return limit(RLIMIT_AS, mapped_bytes() + room);
}

TEST(entries_that_cannot_be_refused_or_stored_are_an_overrun, .once = true)
{
	enum { RECEIVES = 8192 };
	static char bytes[8];
	struct node *node = open_self_sender();
	struct fi_cq_err_entry failure = {0};
	struct fi_cq_tagged_entry entry;
	size_t kept = 0;
	for (size_t i = 0; i < RECEIVES; i++)
		OK(fi_trecv(node->ep, bytes, 8, NULL, FI_ADDR_UNSPEC, 1, 0, (void *)(i + 1)));
	/* The first moves the receives to a list, which takes memory too. */
	OK(fi_cancel(&node->ep->fid, (void *)1));
	rlim_t usual = leave_address_space(256 * KIB);
	for (size_t i = 1; i < RECEIVES; i++)
		OK(fi_cancel(&node->ep->fid, (void *)(i + 1)));
	limit(RLIMIT_AS, usual);
	for (; fi_cq_read(node->rx_cq, &entry, 1) == -FI_EAVAIL; kept++) {
		RETURNS(fi_cq_readerr(node->rx_cq, &failure, 0), 1);
		CHECK_EQ(failure.err, FI_ECANCELED);
	}
	CHECK(kept > 0 && kept < RECEIVES);
	RETURNS(fi_cq_read(node->rx_cq, &entry, 1), -FI_EAVAIL);
	RETURNS(fi_cq_readerr(node->rx_cq, &failure, 0), 1);
	CHECK_EQ(failure.err, FI_EOVERRUN);
}

TEST(a_queue_that_cannot_grow_refuses_work_and_loses_nothing, .once = true)
{
	struct node *node = open_self_sender();
	size_t room = 3 * MIB;
	rlim_t usual = leave_address_space(room);
	for (int round = 0; round < 2; round++) {
		size_t count = fill_queue(node, room);
		CHECK(count > 1000 && count < room / 32);
		empty_queue(node, count);
	}
	limit(RLIMIT_AS, usual);
}
#endif
