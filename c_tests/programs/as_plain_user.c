/* as_plain_user COMMAND...: runs it as the runner runs a C case: see harness/plain_user.h. */
#include "plain_user.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc < 2) {
		fputs("usage: as_plain_user COMMAND...\n", stderr);
	} else if (!become_plain_user()) {
		fputs("as_plain_user: root cannot make a user namespace here\n", stderr);
	} else {
		execvp(argv[1], argv + 1);
		perror(argv[1]);
	}
	return EXIT_FAILURE;
}
