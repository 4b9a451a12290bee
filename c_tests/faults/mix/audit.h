/* The rules that only the whole history can judge. */
#pragma once

#include "ledger.h"

/* A message that should have arrived by the end and has not yet, or NULL. */
const struct operation *find_missing_message(void);
/* Checks every rule, once all lives have ended. Gives how many messages arrived. */
size_t audit(void);
