/* Completion queues: formats, order, and error entries. */
#include "place.h"

static const uint64_t TAG = 0x1234, DATA = 0x5678;

/* An endpoint that talks to itself, at address 0, and reports receives to `queue`. */
static struct fid_ep *endpoint_with(struct node *node, struct fid_cq *queue)
{
	struct fid_ep *ep;
	struct name name = {.len = sizeof name.bytes};
	OK(fi_endpoint(node->domain, node->info, &ep, NULL));
	OK(fi_ep_bind(ep, &node->av->fid, 0));
	OK(fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT));
	OK(fi_ep_bind(ep, &queue->fid, FI_RECV));
	OK(fi_enable(ep));
	OK(fi_getname(&ep->fid, name.bytes, &name.len));
	CHECK_EQ(insert_name(node, name), 0);
	close_with_node(node, &queue->fid);
	close_with_node(node, &ep->fid);
	return ep;
}

/* Receives a message of 8 bytes into `room`. */
static void receive(struct fid_ep *ep, size_t room, uintptr_t context)
{
	static char buffer[8];
	POST(fi_trecv(ep, buffer, room, NULL, FI_ADDR_UNSPEC, TAG, 0, (void *)context));
	POST(fi_tinjectdata(ep, "message", 8, DATA, 0, TAG));
}

TEST(each_format_writes_its_own_fields_and_no_more, .quick = true)
{
	const size_t sizes[] = {
		[FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
		[FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
		[FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
	};
	for (size_t format = 0; format < COUNT_OF(sizes); format++) {
		note("format %zu", format);
		struct node *node = OPEN_NODE(.caps = FI_TAGGED | FI_SOURCE);
		struct fid_cq *queue = OPEN(cq, node->domain, .format = format,
					    .wait_obj = FI_WAIT_UNSPEC, .wait_cond = FI_CQ_COND_THRESHOLD);
		struct fid_ep *ep = endpoint_with(node, queue);
		size_t size = sizes[format];
		char *entries = memset(buffer_of(4 * size), 0xee, 4 * size);
		fi_addr_t sources[4] = {9, 9, 9, 9};
		for (uintptr_t context = 1; context <= 3; context++)
			receive(ep, 8, context);
		RETURNS(fi_cq_sreadfrom(queue, entries, 4, sources, (void *)3, long_timeout()), 3);
		for (size_t i = 0; i < 3; i++) {
			struct fi_cq_tagged_entry got = {0};
			memcpy(&got, entries + i * size, size);
			CHECK_EQ((uintptr_t)got.op_context, i + 1);
			CHECK_EQ(sources[i], 0);
			if (format >= FI_CQ_FORMAT_MSG) {
				CHECK_EQ(got.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
				CHECK_EQ(got.len, 8);
			}
			CHECK_EQ(got.data, format >= FI_CQ_FORMAT_DATA ? DATA : 0);
			CHECK_EQ(got.tag, format >= FI_CQ_FORMAT_TAGGED ? TAG : 0);
		}
		CHECK_FILLED(entries + 3 * size, size, 0xee);
		CHECK_EQ(sources[3], 9);
		close_node(node);
	}
}

TEST(a_queue_grows_past_its_size_and_keeps_failures_in_order)
{
	enum { COUNT = 3000, FAIL_EVERY = 7 };
	struct node *node = OPEN_NODE();
	struct fid_cq *queue = OPEN(cq, node->domain, .size = 2);
	struct fid_ep *ep = endpoint_with(node, queue);
	for (uintptr_t context = 1; context <= COUNT; context++)
		receive(ep, context % FAIL_EVERY ? 8 : 3, context);
	for (uintptr_t next = 1; next <= COUNT;) {
		struct fi_cq_entry entries[4];
		struct fi_cq_err_entry error = {0};
		bool fails = next % FAIL_EVERY == 0;
		RETURNS(RETRY(fi_cq_read(queue, NULL, 0)), fails ? -FI_EAVAIL : 0);
		RETURNS(fi_cq_readerr(queue, &error, 0), fails ? 1 : -FI_EAGAIN);
		if (fails) {
			CHECK_EQ((uintptr_t)error.op_context, next++);
			CHECK(error.err == FI_ETRUNC && error.len == 3 && error.olen == 5);
			continue;
		}
		ssize_t count = fi_cq_read(queue, entries, COUNT_OF(entries));
		CHECK(count > 0);
		for (ssize_t i = 0; i < count; i++)
			CHECK_EQ((uintptr_t)entries[i].op_context, next++);
	}
	RETURNS(fi_cq_read(queue, NULL, 0), -FI_EAGAIN);
}

TEST(a_queue_that_nobody_reads_refuses_new_work_until_it_is_read, .once = true, .seconds = 60)
{
	enum { LIMIT = 1 << 20 };
	struct node *node = OPEN_NODE();
	struct fid_cq *queue = OPEN(cq, node->domain);
	struct fid_ep *ep = endpoint_with(node, queue);
	for (uintptr_t context = 1; context <= LIMIT; context++) {
		POST(fi_trecv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, TAG, 0, (void *)context));
		OK(fi_cancel(&ep->fid, (void *)context));
	}
	RETURNS(fi_trecv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, TAG, 0, NULL), -FI_EAGAIN);
	for (uintptr_t context = 1; context <= LIMIT; context++) {
		struct fi_cq_err_entry error = {0};
		RETURNS(fi_cq_readerr(queue, &error, 0), 1);
		CHECK_EQ((uintptr_t)error.op_context, context);
	}
	receive(ep, 8, 1);
	RETURNS(RETRY(fi_cq_read(queue, &(struct fi_cq_entry){0}, 1)), 1);
}

TEST(a_threshold_gives_way_to_a_timeout_and_to_a_failure)
{
	struct node *node = OPEN_NODE();
	struct fid_cq *queue = OPEN(cq, node->domain, .wait_obj = FI_WAIT_UNSPEC,
				    .wait_cond = FI_CQ_COND_THRESHOLD);
	struct fid_ep *ep = endpoint_with(node, queue);
	struct fi_cq_entry entries[4];
	receive(ep, 8, 1);
	OK(RETRY(fi_cq_read(queue, NULL, 0)));
	double start = now();
	RETURNS(fi_cq_sread(queue, entries, 4, (void *)3, 50), 1);
	CHECK(now() - start >= 0.05);
	receive(ep, 8, 2);
	receive(ep, 1, 3);
	RETURNS(fi_cq_sread(queue, entries, 4, (void *)3, -1), 1);
	RETURNS(fi_cq_sread(queue, entries, 4, (void *)3, -1), -FI_EAVAIL);
}

static void read_truncation(struct fid_ep *ep, struct fid_cq *queue, struct fi_cq_err_entry *error)
{
	receive(ep, 1, 1);
	RETURNS(RETRY(fi_cq_read(queue, NULL, 0)), -FI_EAVAIL);
	/* The header's wrapper would itself write src_addr. */
	RETURNS(queue->ops->readerr(queue, error, 0), 1);
	CHECK_EQ(error->err, FI_ETRUNC);
}

TEST(error_text_goes_to_the_programs_buffer_or_the_queues, .quick = true)
{
	struct node *node = OPEN_NODE();
	struct fid_cq *queue = OPEN(cq, node->domain);
	struct fid_ep *ep = endpoint_with(node, queue);
	struct fi_cq_err_entry error = {0};
	char text[300], small[8];
	read_truncation(ep, queue, &error);
	CHECK(error.err_data && error.err_data_size == strlen(error.err_data) + 1);
	CHECK(fi_cq_strerror(queue, error.prov_errno, error.err_data, text, sizeof text) == text);
	CHECK(strlen(text) > sizeof small && !strcmp(text, error.err_data));
	CHECK(!strcmp(fi_cq_strerror(queue, error.prov_errno, error.err_data, NULL, 0), text));

	/* An entry that is used again points at the queue's buffer, which is not as short as it says. */
	error.err_data_size = 2;
	read_truncation(ep, queue, &error);
	CHECK(!strcmp(error.err_data, text));

	memset(small, 0xee, sizeof small);
	error = (struct fi_cq_err_entry){.err_data = small, .err_data_size = 5};
	read_truncation(ep, queue, &error);
	CHECK(error.err_data == small && error.err_data_size == 5);
	CHECK(strlen(small) == 4 && !memcmp(small, text, 4));
	CHECK_FILLED(small + 5, 3, 0xee);
	CHECK(!strcmp(fi_cq_strerror(queue, FI_ETRUNC, NULL, NULL, 0), fi_strerror(FI_ETRUNC)));
}

static void use_basic_registration(struct fi_info *hints)
{
	hints->domain_attr->mr_mode = FI_MR_BASIC;
}

TEST(an_old_programs_error_entry_is_not_overrun, .once = true)
{
	const struct {
		uint32_t version;
		size_t size;
	} entries[] = {
		{FI_VERSION(1, 4), offsetof(struct fi_cq_err_entry, err_data_size)},
		{FI_VERSION(1, 19), offsetof(struct fi_cq_err_entry, src_addr)},
	};
	for (size_t i = 0; i < COUNT_OF(entries); i++) {
		struct node *node = OPEN_NODE(.version = entries[i].version,
					      .edit_hints = use_basic_registration);
		struct fid_cq *queue = OPEN(cq, node->domain);
		struct fi_cq_err_entry error;
		memset(memset(&error, 0xee, sizeof error), 0, entries[i].size);
		read_truncation(endpoint_with(node, queue), queue, &error);
		CHECK(strlen(error.err_data) > 0);
		CHECK_FILLED((char *)&error + entries[i].size, sizeof error - entries[i].size, 0xee);
	}
}

TEST(bad_arguments, .once = true)
{
	struct place place = OPEN_PLACE();
	struct fi_cq_entry entry;
	RETURNS(TRY_OPEN(cq, place.domain, .format = 99), -FI_EINVAL);
	RETURNS(TRY_OPEN(cq, place.domain, .flags = BAD_FLAG), -FI_EBADFLAGS);
	RETURNS(TRY_OPEN(cq, place.domain, .wait_obj = 99), -FI_EINVAL);
	RETURNS(TRY_OPEN(cq, place.domain, .wait_obj = FI_WAIT_SET), -FI_EINVAL);
	RETURNS(TRY_OPEN(cq, place.domain, .wait_obj = FI_WAIT_MUTEX_COND), -FI_ENOSYS);
	RETURNS(TRY_OPEN(cq, place.domain, .wait_obj = FI_WAIT_FD, .wait_cond = 99), -FI_EINVAL);
	struct fid_cq *queue = OPEN(cq, place.domain, .size = SIZE_MAX, .flags = FI_AFFINITY);
	RETURNS(fi_cq_read(queue, NULL, 1), -FI_EINVAL);
	RETURNS(fi_cq_readerr(queue, NULL, 0), -FI_EINVAL);
	RETURNS(fi_cq_readerr(queue, &(struct fi_cq_err_entry){0}, BAD_FLAG), -FI_EBADFLAGS);
	RETURNS(fi_cq_sread(queue, &entry, 1, NULL, -1), -FI_ENOSYS);
	RETURNS(fi_cq_signal(queue), -FI_ENOSYS);
	CLOSE(queue);
	close_place(place);
}
