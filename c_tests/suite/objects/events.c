/* Event queues. */
#include "place.h"

TEST(written_events_come_back_whole_and_in_order, .once = true, .quick = true)
{
	struct place place = OPEN_PLACE();
	struct fid_eq *queue = OPEN(eq, place.fabric, .size = 2, .flags = FI_WRITE);
	char buffer[200];
	uint32_t kind;
	for (size_t len = 1; len <= 100; len++)
		RETURNS(fi_eq_write(queue, 100 + len, pattern_of(len, len), len, 0), len);
	for (size_t len = 1; len <= 100; len++) {
		RETURNS(fi_eq_read(queue, &kind, buffer, len - 1, 0), -FI_ETOOSMALL);
		RETURNS(fi_eq_readerr(queue, &(struct fi_eq_err_entry){0}, 0), -FI_EAGAIN);
		RETURNS(fi_eq_read(queue, &kind, buffer, len, FI_PEEK), len);
		RETURNS(fi_eq_read(queue, &kind, buffer, sizeof buffer, 0), len);
		CHECK_EQ(kind, 100 + len);
		CHECK_PATTERN(buffer, len, len);
	}
	RETURNS(fi_eq_read(queue, &kind, buffer, sizeof buffer, 0), -FI_EAGAIN);
	CLOSE(queue);
	close_place(place);
}

TEST(unread_events_are_bounded, .once = true)
{
	struct place place = OPEN_PLACE();
	struct fid_eq *queue = OPEN(eq, place.fabric, .flags = FI_WRITE);
	for (int i = 0; i < 1 << 16; i++)
		OK(fi_eq_write(queue, FI_NOTIFY, NULL, 0, 0));
	RETURNS(fi_eq_write(queue, FI_NOTIFY, NULL, 0, 0), -FI_EAGAIN);
	OK(fi_eq_read(queue, &(uint32_t){0}, NULL, 0, 0));
	OK(fi_eq_write(queue, FI_NOTIFY, NULL, 0, 0));
	CLOSE(queue);
	close_place(place);
}

static void *read_one(void *queue)
{
	return (void *)fi_eq_sread(queue, &(uint32_t){0}, &(char){0}, 1, -1, 0);
}

TEST(each_event_wakes_a_blocked_reader, .once = true)
{
	struct place place = OPEN_PLACE();
	struct fid_eq *queue = OPEN(eq, place.fabric, .flags = FI_WRITE, .wait_obj = FI_WAIT_UNSPEC);
	pthread_t readers[3];
	RETURNS(fi_eq_sread(queue, &(uint32_t){0}, NULL, 0, 5, 0), -FI_EAGAIN);
	for (size_t i = 0; i < COUNT_OF(readers); i++)
		readers[i] = start_thread(read_one, queue);
	sleep_for(0.02);
	for (size_t i = 0; i < COUNT_OF(readers); i++)
		RETURNS(fi_eq_write(queue, FI_NOTIFY, "x", 1, 0), 1);
	for (size_t i = 0; i < COUNT_OF(readers); i++)
		RETURNS(join_thread(readers[i]), 1);
	CLOSE(queue);
	close_place(place);
}

TEST(bad_arguments, .once = true)
{
	struct place place = OPEN_PLACE();
	struct fid_eq *queue = OPEN(eq, place.fabric);
	uint32_t kind;
	RETURNS(TRY_OPEN(eq, place.fabric, .flags = BAD_FLAG), -FI_EBADFLAGS);
	RETURNS(fi_eq_open(place.fabric, NULL, &queue, NULL), -FI_EINVAL);
	RETURNS(fi_eq_write(queue, FI_NOTIFY, NULL, 1, 0), -FI_EINVAL);
	RETURNS(fi_eq_read(queue, &kind, NULL, 1, 0), -FI_EINVAL);
	RETURNS(fi_eq_read(queue, &kind, NULL, 0, BAD_FLAG), -FI_EBADFLAGS);
	RETURNS(fi_eq_readerr(queue, NULL, 0), -FI_EINVAL);
	RETURNS((intptr_t)read_one(queue), -FI_ENOSYS);
	CLOSE(queue);
	close_place(place);
}
