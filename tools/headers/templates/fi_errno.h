// Error codes, which calls return negated. See fi_errno(3).

#include <errno.h>

@types errno

const char *fi_strerror(int errnum);
