/* Private namespaces, so that cases neither meet each other nor reach a real network. */
#pragma once

#include <stdbool.h>

bool can_isolate(void);
/* Moves this process to a network with only loopback, and gives it an empty /dev/shm. */
void isolate(void);
