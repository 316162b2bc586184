/* Decides whether, and how, a communicator has failed. Other layers ask through monitor.h. These
 * two are for the monitor's thread, which holds the lock. */
#ifndef LP_CONTROL_FAILURE_H
#define LP_CONTROL_FAILURE_H

#include "control/monitor.h"

/* Ends the communicator on every rank, unless it has ended already. */
void lp_failure_set(struct lp_monitor *monitor, const struct lp_error *error);

/* Takes in what gossip has brought, and wakes the calls that it may end. Lowers *seconds to when it
 * must run again. */
void lp_failure_advance(struct lp_monitor *monitor, double *seconds);

#endif
