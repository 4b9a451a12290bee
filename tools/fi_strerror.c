/* Prints the text of an error code. See fi_strerror(1). */

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fi_errno.h>

static const char usage[] = "Usage: fi_strerror CODE\n\n"
                            "Prints the text of an error code. CODE is a decimal, octal or\n"
                            "hexadecimal number of either sign.\n";

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs(usage, stderr);
        return EXIT_FAILURE;
    }
    if (!strcmp(argv[1], "-h") || !strcmp(argv[1], "--help")) {
        fputs(usage, stdout);
        return EXIT_SUCCESS;
    }
    char *end;
    long code = strtol(argv[1], &end, 0);
    if (end == argv[1] || *end || code < -INT_MAX || code > INT_MAX) {
        fprintf(stderr, "fi_strerror: '%s' is not an error code\n", argv[1]);
        return EXIT_FAILURE;
    }
    puts(fi_strerror((int)labs(code)));
    return EXIT_SUCCESS;
}
