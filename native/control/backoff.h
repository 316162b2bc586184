/* What a stalled rank does before it sleeps.
 *
 * It spins for about as long as a wake-up would take, and soon yields between its attempts, in case
 * the rank that it waits for needs this very processor. But beside busy compute threads each yield
 * costs a whole time slice, so after one such it does without them for a while. */
#ifndef LP_CONTROL_BACKOFF_H
#define LP_CONTROL_BACKOFF_H

#include <stdbool.h>

struct lp_backoff {
    double crowding; /* the job's ranks on this machine, for each of its processors */
    double no_yield_until;
};

/* For the stall's attempt number `attempt`, from 0. False if it is time to sleep. While a peer
 * reads this rank's memory, an answer is sure to follow, and worth a longer spin. */
bool lp_backoff_wait(struct lp_backoff *backoff, double stalled_for, unsigned attempt,
                     bool peer_is_reading);

#endif
