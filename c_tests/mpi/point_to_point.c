#include "checks.h"

typedef int (*start_send)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static int count_of(const MPI_Status *status)
{
	int count;
	MPI_Get_count(status, MPI_INT, &count);
	return count;
}

static void ring(start_send send, bool probe_first)
{
	FOR_EACH_COUNT(count) {
		int *sent = numbers(count, rank), *received = numbers(count + 1, -1);
		MPI_Request request;
		MPI_Status status;
		send(sent, count, MPI_INT, next, 5, WORLD, &request);
		if (probe_first) {
			MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
			CHECK(count_of(&status) == count && status.MPI_TAG == 5);
		}
		MPI_Recv(received, count + 1, MPI_INT, previous, MPI_ANY_TAG, WORLD, &status);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
		CHECK(status.MPI_SOURCE == previous && count_of(&status) == count);
		CHECK(holds(received, count, previous));
		free(sent);
		free(received);
	}
}

static void matched_probe(void)
{
	FOR_EACH_COUNT(count) {
		int *first = numbers(count, 1), *second = numbers(count, 2), *received = numbers(count, -1);
		MPI_Request requests[2];
		MPI_Status statuses[2];
		MPI_Message message;
		MPI_Isend(first, count, MPI_INT, next, 1, WORLD, &requests[0]);
		MPI_Isend(second, count, MPI_INT, next, 1, WORLD, &requests[1]);
		MPI_Mprobe(previous, 1, WORLD, &message, MPI_STATUS_IGNORE);
		MPI_Recv(received, count, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE);
		CHECK(holds(received, count, 2));
		MPI_Mrecv(received, count, MPI_INT, &message, MPI_STATUS_IGNORE);
		CHECK(holds(received, count, 1));
		MPI_Waitall(2, requests, statuses);
		free(first);
		free(second);
		free(received);
	}
}

static void last_message_first(void)
{
	enum { MESSAGES = 2000, COUNT = 2000 };
	static MPI_Request requests[MESSAGES];
	static MPI_Status statuses[MESSAGES];
	int *sent = numbers(COUNT + MESSAGES, 0), received[COUNT];
	for (int tag = 0; tag < MESSAGES; tag++)
		MPI_Isend(sent + tag, COUNT, MPI_INT, next, tag, WORLD, &requests[tag]);
	for (int tag = MESSAGES - 1; tag >= 0; tag--) {
		MPI_Recv(received, COUNT, MPI_INT, previous, tag, WORLD, MPI_STATUS_IGNORE);
		CHECK(!memcmp(received, sent + tag, sizeof received));
	}
	MPI_Waitall(MESSAGES, requests, statuses);
	free(sent);
}

static void any_source_keeps_each_senders_order(void)
{
	enum { MESSAGES = 1000 };
	int expected[ranks], value;
	MPI_Status status;
	memset(expected, 0, sizeof expected);
	for (value = 0; rank && value < MESSAGES; value++)
		MPI_Send(&value, 1, MPI_INT, 0, value % 3, WORLD);
	for (int i = 0; !rank && i < MESSAGES * (ranks - 1); i++) {
		MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
		CHECK(value == expected[status.MPI_SOURCE]++);
	}
}

static void strided(void)
{
	enum { COUNT = 50000 };
	int *sent = numbers(3 * COUNT, 0), *received = numbers(COUNT, -1);
	MPI_Datatype every_third;
	MPI_Type_vector(COUNT, 1, 3, MPI_INT, &every_third);
	MPI_Type_commit(&every_third);
	MPI_Sendrecv(sent, 1, every_third, next, 0, received, COUNT, MPI_INT, previous, 0, WORLD,
		     MPI_STATUS_IGNORE);
	for (int i = 0; i < COUNT; i++)
		CHECK(received[i] == sent[3 * i]);
	MPI_Type_free(&every_third);
	free(sent);
	free(received);
}

static void cancel_and_truncate(void)
{
	int sent[100] = {0}, received[10], cancelled, class;
	MPI_Request request;
	MPI_Status status;
	MPI_Irecv(received, 10, MPI_INT, previous, 9, WORLD, &request);
	MPI_Cancel(&request);
	MPI_Wait(&request, &status);
	MPI_Test_cancelled(&status, &cancelled);
	CHECK(cancelled);
	MPI_Barrier(WORLD);

	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	MPI_Isend(sent, 100, MPI_INT, next, 9, WORLD, &request);
	MPI_Error_class(MPI_Recv(received, 10, MPI_INT, previous, 9, WORLD, &status), &class);
	CHECK(class == MPI_ERR_TRUNCATE);
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
}

void point_to_point(void)
{
	void (*const steps[])(void) = {matched_probe, last_message_first, strided,
				       any_source_keeps_each_senders_order, cancel_and_truncate};
	ring(MPI_Isend, false);
	ring(MPI_Isend, true);
	ring(MPI_Issend, true);
	for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
		MPI_Barrier(WORLD);
		steps[i]();
	}
}
