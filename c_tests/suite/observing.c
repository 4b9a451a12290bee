/* What an operator sees: counts, the trace, and the reason for a refused access. */
#include "test.h"

#include <rdma/fi_profile.h>

#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct fid_profile *profile_of(struct node *node)
{
	struct fid_profile *profile = NULL;
	OK(fi_profile_open(&node->ep->fid, 0, &profile, NULL));
	close_with_node(node, &profile->fid);
	return profile;
}

/* The sum of the variables whose names hold `part` and end in `ending`. */
static uint64_t total(struct fid_profile *profile, const char *part, const char *ending)
{
	size_t count = 0;
	uint64_t sum = 0, value;
	RETURNS(fi_profile_query_vars(profile, NULL, &count), 0);
	struct fi_profile_desc *all = buffer_of(count * sizeof *all);
	RETURNS(fi_profile_query_vars(profile, all, &count), count);
	for (size_t i = 0; i < count; i++) {
		const char *found = strstr(all[i].name, ending);
		OK(fi_profile_read_u64(profile, all[i].id, &value));
		if (strstr(all[i].name, part) && found && !strcmp(found, ending))
			sum += value;
	}
	return sum;
}

static void check_one_moved(struct fid_profile *from, struct fid_profile *to, size_t len)
{
	WAIT_UNTIL(total(from, "", "_sent") == 1 && total(to, "", "_received") == 1);
	CHECK_EQ(total(from, "", "_sent_bytes"), len);
	CHECK_EQ(total(to, "", "_received_bytes"), len);
	CHECK_EQ(total(from, "", "_received") + total(to, "", "_sent"), 0);
	static const char *const protocols[] = {"multi", "stream", "cma", "rndv_read", "rdma", "_am"};
	for (size_t i = 0; i < COUNT_OF(protocols); i++)
		CHECK_EQ(total(from, protocols[i], "_sent"), total(to, protocols[i], "_received"));
	fi_profile_reset(from, 0);
	fi_profile_reset(to, 0);
}

TEST(both_ends_count_every_byte_under_one_protocol, .quick = true)
{
	static const size_t sizes[] = {0, 8, 8, 5000, 12 * KIB, 100 * KIB, MIB, 5 * MIB};
	OPEN_PAIR(a, b, .caps = FI_TAGGED | FI_RMA);
	struct fid_profile *at_a = profile_of(a), *at_b = profile_of(b);
	struct region region = new_region(b, 5 * MIB, REMOTE);
	char *bytes = buffer_of(5 * MIB);
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		size_t len = sizes[i];
		note("%zu bytes", len);
		TRANSFER(a, b, len);
		check_one_moved(at_a, at_b, len);
		POST(fi_write(a->ep, bytes, len, NULL, b->addr, region.address, region.key, bytes));
		AWAIT(a, bytes);
		check_one_moved(at_a, at_b, len);
		POST(fi_read(a->ep, bytes, len, NULL, b->addr, region.address, region.key, bytes));
		AWAIT(a, bytes);
		check_one_moved(at_b, at_a, len);
	}
}

TEST(a_medium_message_is_one_frame, ONLY_ON("shm hybrid verbs", "tcp streams it"), .quick = true)
{
	size_t longest = provider_is("verbs") ? 16 * KIB : 32 * KIB;
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 0);
	struct fid_profile *profile = profile_of(b);
	TRANSFER(a, b, longest);
	SEND(a, b->addr, 9 * KIB, 1);
	AWAIT_ARRIVAL(b, 1);
	RECEIVE(b, 9 * KIB, 1);
	TRANSFER(a, b, longest + 1);
	CHECK_EQ(total(profile, "", "eager_received_bytes"), longest + 9 * KIB);
}

TEST(a_burst_is_counted_message_by_message)
{
	enum { BURST = 50 };
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 0);
	struct fid_profile *profile = profile_of(b);
	char *bytes = buffer_of(BURST * 8);
	for (int i = 0; i < BURST; i++)
		POST(fi_trecv(b->ep, bytes + 8 * i, 8, NULL, FI_ADDR_UNSPEC, 1, 0, bytes + 8 * i));
	for (int i = 0; i < BURST; i++)
		POST(fi_tinject(a->ep, "1234567", 8, b->addr, 1));
	for (int i = 0; i < BURST; i++)
		AWAIT(b, bytes + 8 * i);
	CHECK_EQ(total(profile, "eager", "_received"), 1 + BURST);
	CHECK_EQ(total(profile, "eager", "_received_bytes"), 8 * BURST);
}

TEST(reads_between_start_and_end_see_one_moment)
{
	uint64_t count;
	size_t events = 9;
	OPEN_PAIR(a, b);
	struct fid_profile *profile = profile_of(b);
	fi_profile_start_reads(profile, 0);
	SEND(a, b->addr, 8, 1);
	drive_for(0.02);
	OK(fi_profile_read_u64(profile, FI_VAR_UNEXP_MSG_CNT, &count));
	CHECK_EQ(count, 0);
	fi_profile_end_reads(profile, 0);
	WAIT_UNTIL(total(profile, "", "unexp_msg_cnt") == 1);
	RETURNS(fi_profile_read_u64(profile, FI_VAR_OFI_MEM, &count), -FI_EINVAL);
	RETURNS(fi_profile_query_events(profile, NULL, &events), 0);
	CHECK_EQ(events, 0);
	RETURNS(fi_profile_register_callback(profile, FI_EVENT_UNEXP_MSG_RECVD, NULL, NULL), -FI_EINVAL);
	RETURNS(fi_profile_open(&b->domain->fid, 0, &profile, NULL), -FI_ENOSYS);
}

TEST(the_summary_includes_bytes_that_no_frame_carried, ONLY_ON("shm hybrid", "only local peers copy directly"))
{
	size_t sent = 0;
	setenv("FI_STATS", "1", 1);
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 3 * MIB);
	capture_stderr();
	close_node(a);
	const char *said = captured_stderr();
	CHECK_CONTAINS(said, " on shm: sent 1 (3145728 bytes), received 0 (0 bytes)");
	CHECK(sscanf(strstr(said, "bytes sent"), "bytes sent %zu", &sent) == 1 && sent >= 3 * MIB);
}

TEST(the_trace_has_each_call_and_completion)
{
	char bytes[4];
	setenv("FI_HOOK", "trace", 1);
	OPEN_PAIR(a, b, .wait = FI_WAIT_UNSPEC);
	capture_stderr();
	struct fi_msg_tagged receive = {&(struct iovec){bytes, 4}, NULL, 1, FI_ADDR_UNSPEC,
					.tag = 0x70, .ignore = 0xf, .context = (void *)0xabc};
	POST(fi_trecvmsg(b->ep, &receive, 0));
	POST(fi_tinject(a->ep, "hi", 2, b->addr, 0x71));
	AWAIT(b, receive.context);
	POST(fi_recv(b->ep, bytes, 1, NULL, FI_ADDR_UNSPEC, (void *)0xdef));
	POST(fi_inject(a->ep, "hi", 2, b->addr));
	AWAIT_ERROR(b, (void *)0xdef, FI_ETRUNC);
	RETURNS(fi_tsendmsg(a->ep, NULL, 0), -FI_EINVAL);
	/* A peek's memory may be left unset. */
	receive.msg_iov = (void *)1;
	POST(fi_trecvmsg(b->ep, &receive, FI_PEEK));
	AWAIT_ERROR(b, receive.context, FI_ENOMSG);
	const char *said = captured_stderr();
	CHECK_CONTAINS(said, "fi_trecvmsg len=4 peer=any tag=0x70 ignore=0xf flags=0x0 context=0xabc\n");
	CHECK_CONTAINS(said, "fi_tinject len=2 dest_addr=1 tag=0x71\n");
	CHECK_CONTAINS(said, "completion of=recv len=2 tag=0x71 context=0xabc\n");
	CHECK_CONTAINS(said, "completion of=recv len=1 error=");
	CHECK_CONTAINS(said, "fi_tsendmsg flags=0x0 refused=");
}

TEST(a_refused_access_is_logged_with_the_regions_bounds)
{
	char bytes[16] = {0}, *expected;
	setenv("FI_LOG_LEVEL", "warn", 1);
	OPEN_PAIR(a, b, .caps = FI_RMA);
	struct region region = new_region(b, 64, FI_REMOTE_WRITE);
	capture_stderr();
	POST(fi_write(a->ep, bytes, 16, NULL, b->addr, region.address + 56, region.key, bytes));
	AWAIT_ERROR(a, bytes, FI_EACCES);
	POST(fi_read(a->ep, bytes, 16, NULL, b->addr, region.address, region.key + 1, bytes));
	AWAIT_ERROR(a, bytes, FI_ENOKEY);
	const char *said = captured_stderr();
	SYSTEM(asprintf(&expected, "key 0x%lx, address 0x%lx, length 16, for writing", region.key,
			region.address + 56));
	CHECK_CONTAINS(said, expected);
	free(expected);
	SYSTEM(asprintf(&expected, "from 0x%lx to 0x%lx (64 bytes), and allows writing", region.address,
			region.address + 64));
	CHECK_CONTAINS(said, expected);
	free(expected);
	CHECK_CONTAINS(said, "no region has that key");
}
