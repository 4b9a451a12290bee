/* Private namespaces, so that cases neither meet each other nor reach a real network. */
#pragma once

#include <stdbool.h>

bool can_isolate(bool with_network);
/* Gives this process an empty /dev/shm and, if asked, a network with only loopback. */
void isolate(bool with_network);
