/* The one place that decides whether, and how, a communicator has failed. */
#ifndef LP_CONTROL_FAILURE_H
#define LP_CONTROL_FAILURE_H

#include "base/error.h"
#include "bootstrap/connector.h"
#include "control/signature.h"

struct lp_monitor;

/* ---- From any thread ---- */

/* Fails if the communicator has, or if it is known that this call cannot succeed. */
lpcoll_result lp_monitor_enter(struct lp_monitor *monitor, const struct lp_signature *signature,
                               double now);

/* As lp_monitor_enter, within a call that has made no progress for so many seconds. Cheap while all
 * is well.
 */
lpcoll_result lp_monitor_check(struct lp_monitor *monitor, double stalled_for);

/* Fails if a call waits in vain for a rank that is gone with no notice to say so. That does
 * not end the communicator. `peer` may be LP_NO_RANK. */
lpcoll_result lp_monitor_check_awaited(struct lp_monitor *monitor, int peer,
                                       enum lp_channel channel, double stalled_for);

/* As lp_monitor_check for sends and receives, which go on after a third rank has left in good
 * order. */
lpcoll_result lp_monitor_check_p2p(struct lp_monitor *monitor, double stalled_for);

/* Fails if the communicator has, or if a rank is known to have vanished. */
lpcoll_result lp_monitor_check_loss(struct lp_monitor *monitor);

/* For a rank that waits for the others elsewhere. Sleeps until any rank has failed or vanished, and
 * raises that error, but ends nothing. A loss that was only inferred may be taken back afterwards.
 * A rank that has left in good order is no failure. Succeeds after `seconds`, which may be 0 or
 * infinite, or once the monitor has stopped. */
lpcoll_result lp_monitor_await_failure(struct lp_monitor *monitor, double seconds);

/* The same at once, for work on the communicator's behalf. It fails after the stop too. */
lpcoll_result lp_monitor_check_running(struct lp_monitor *monitor);

bool lp_monitor_has_failed(struct lp_monitor *monitor);

/* Ends the communicator on every rank with this thread's latest error, unless it has ended already.
 * Either way, raises the error that ended it. */
lpcoll_result lp_monitor_fail(struct lp_monitor *monitor);

/* ---- From the monitor's thread, which holds the lock ---- */

/* Ends the communicator on every rank, unless it has ended already. */
void lp_failure_set(struct lp_monitor *monitor, const struct lp_error *error);

/* Takes in what gossip has brought, and wakes the calls that it may end. Lowers *seconds to when it
 * must run again. */
void lp_failure_advance(struct lp_monitor *monitor, double *seconds);

#endif
