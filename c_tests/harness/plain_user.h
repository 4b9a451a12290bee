/* Puts a process under the limits that the kernel sets for an ordinary user. */
#pragma once

#include <stdbool.h>

enum { PLAIN_DESCRIPTORS = 1024 };

/* Lowers both limits on descriptors, and stops being root. Root becomes an unused user, who is
 * root only in a new user namespace. Returns false, still as root, if it cannot make one. */
bool become_plain_user(void);
