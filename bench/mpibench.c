/* mpibench TEST [N]: prints "VALUE UNIT". Payloads are checked.
 *   lat N      half round trip of N-byte messages between two ranks
 *   rate N     N-byte messages between two ranks, 64 in flight
 *   bw N       the same, as bandwidth
 *   allreduce  the sum of one integer from every rank
 */
#include "ranks.h"

enum { PING_TAG = 1, STREAM_TAG, ACK_TAG };

static int size;
static char *out, *in;

static double ping_pong(long count)
{
	double start = now();
	for (long i = 0; i < count; i++) {
		stamp(out, size, i);
		if (!rank)
			MPI_Send(out, size, MPI_CHAR, 1, PING_TAG, MPI_COMM_WORLD);
		MPI_Recv(in, size, MPI_CHAR, !rank, PING_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		if (rank)
			MPI_Send(out, size, MPI_CHAR, 0, PING_TAG, MPI_COMM_WORLD);
		check_stamp(in, size, i);
	}
	return (now() - start) / count / 2;
}

static double stream(long count)
{
	MPI_Request requests[WINDOW];
	MPI_Status statuses[WINDOW];
	char ack = 0;
	double start = now();
	for (long i = 0; i < count; i++) {
		stamp(out, size, i);
		for (int w = 0; w < WINDOW; w++) {
			if (rank)
				MPI_Irecv(in, size, MPI_CHAR, 0, STREAM_TAG, MPI_COMM_WORLD, &requests[w]);
			else
				MPI_Isend(out, size, MPI_CHAR, 1, STREAM_TAG, MPI_COMM_WORLD, &requests[w]);
		}
		MPI_Waitall(WINDOW, requests, statuses);
		if (rank) {
			check_stamp(in, size, i);
			MPI_Send(&ack, 1, MPI_CHAR, 0, ACK_TAG, MPI_COMM_WORLD);
		} else {
			MPI_Recv(&ack, 1, MPI_CHAR, 1, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		}
	}
	return (now() - start) / count / WINDOW;
}

static double allreduce(long count)
{
	double start = now();
	for (long i = 0; i < count; i++) {
		long sum;
		MPI_Allreduce(&i, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		if (sum != i * ranks)
			DIE("wrong sum");
	}
	return (now() - start) / count;
}

int main(int argc, char **argv)
{
	join_job();
	const char *name = argc > 1 ? argv[1] : "";
	double (*test)(long) = NULL;
	if (is(name, "allreduce"))
		test = allreduce;
	else if (ranks == 2 && is(name, "lat"))
		test = ping_pong;
	else if (ranks == 2 && (is(name, "rate") || is(name, "bw")))
		test = stream;
	size = argc > 2 ? atoi(argv[2]) : 8;
	if (!test || size < 1)
		DIE("usage: mpibench allreduce, or on two ranks mpibench lat|rate|bw [N]");
	out = filled_pages(size, 1);
	in = filled_pages(size, 1);
	double each = measure(test, agree);
	if (!rank)
		report_messages(name, size, each);
	return MPI_Finalize();
}
