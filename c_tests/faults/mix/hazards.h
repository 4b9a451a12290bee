/* The trouble that a life makes for itself. Stops and deaths come from mix.c. */
#pragma once

/* Interrupts system calls about once a millisecond, from now on. */
void start_signals(void);
void stop_signals(void);
/* Now and then resets a connection, or takes descriptors away or gives them back. */
void risk_damage(void);
void restore_descriptors(void);
