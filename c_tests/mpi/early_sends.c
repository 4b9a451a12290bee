/* Sends that start long before their receives. A correct program may have any number of them. */
#include "checks.h"

#include <fcntl.h>
#include <unistd.h>

enum { SENDER, RECEIVER };

/* The receiver makes no MPI call until the sender has posted everything and removed a file. */
static void send_to_computing_receiver(int messages, int bytes)
{
	char path[] = "/tmp/weft-computing-XXXXXX";
	char *expected = (char *)numbers(messages + bytes, bytes), *received = malloc(bytes);
	MPI_Request *requests = calloc(messages, sizeof *requests);
	MPI_Status *statuses = calloc(messages, sizeof *statuses);
	int file = rank == SENDER ? mkstemp(path) : -1;
	CHECK(received && requests && statuses && (rank != SENDER || file >= 0));
	MPI_Bcast(path, sizeof path, MPI_CHAR, SENDER, WORLD);
	MPI_Barrier(WORLD);
	if (rank == SENDER) {
		/* The receiver writes to the file once it has left MPI. */
		for (int found; !lseek(file, 0, SEEK_END); usleep(100))
			MPI_Iprobe(RECEIVER, 0, WORLD, &found, MPI_STATUS_IGNORE);
		for (int i = 0; i < messages; i++)
			MPI_Isend(expected + i, bytes, MPI_BYTE, RECEIVER, 0, WORLD, &requests[i]);
		CHECK(!unlink(path) && !close(file));
		MPI_Waitall(messages, requests, statuses);
	} else if (rank == RECEIVER) {
		CHECK((file = open(path, O_WRONLY)) >= 0 && write(file, "", 1) == 1 && !close(file));
		for (int waited_ms = 0; !access(path, F_OK); waited_ms++, usleep(1000))
			if (waited_ms == 20000 && !unlink(path))
				fail(__FILE__, __LINE__, "\"MPI_Isend returns while the receiver computes\"");
		for (int i = 0; i < messages; i++) {
			MPI_Recv(received, bytes, MPI_BYTE, SENDER, 0, WORLD, MPI_STATUS_IGNORE);
			CHECK(!memcmp(received, expected + i, bytes));
		}
	}
	free(expected);
	free(received);
	free(requests);
	free(statuses);
}

/* MPIs inject what has up to 4,096 bytes. */
void computing_receiver(void)
{
	const int sizes[] = {8, 100, 1000, 4000, 4095, 4096, 4097, 8193, 70000, 600000};
	for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
		send_to_computing_receiver(500, sizes[i]);
}

/* The barrier's own messages travel behind them all. */
void early_sends(void)
{
	enum { MESSAGES = 150000 };
	static MPI_Request requests[MESSAGES];
	static MPI_Status statuses[MESSAGES];
	int *sent = numbers(MESSAGES, SENDER), *received = numbers(MESSAGES, -1);
	for (int i = 0; rank == SENDER && i < MESSAGES; i++)
		MPI_Isend(&sent[i], 1, MPI_INT, RECEIVER, 0, WORLD, &requests[i]);
	MPI_Barrier(WORLD);
	for (int i = 0; rank == RECEIVER && i < MESSAGES; i++)
		MPI_Recv(&received[i], 1, MPI_INT, SENDER, 0, WORLD, MPI_STATUS_IGNORE);
	if (rank == SENDER)
		MPI_Waitall(MESSAGES, requests, statuses);
	CHECK(rank != RECEIVER || holds(received, MESSAGES, SENDER));
	free(sent);
	free(received);
}
