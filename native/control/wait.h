/* Every wait goes through a watch, which ends it on bad news, an interrupt or the deadline. */
#ifndef LP_CONTROL_WAIT_H
#define LP_CONTROL_WAIT_H

#include <poll.h>

#include "control/monitor.h"

/* How often a waiting caller is asked whether it has been interrupted. */
#define LP_INTERRUPT_SECONDS 0.1

/* After how many seconds without progress a wait is worth a warning. */
double lp_warning_seconds(double timeout);

struct lp_watch {
    struct lp_monitor *monitor;
    const lpcoll_options *options;
    const struct lp_signature *signature; /* of the call */
    int rank;
    bool on_callers_thread;

    /* Zero at first. */
    double stalled_since; /* 0 while the call makes progress */
    double next_question;
    double next_interrupt_check;
    bool warned;
    struct lp_suspect suspect;
};

static inline void lp_watch_progress(struct lp_watch *watch)
{
    watch->stalled_since = 0;
}

/* For how long the call has stood still, counted from the first time that anyone asked. */
double lp_watch_stalled_for(struct lp_watch *watch);

/* Fails on bad news or an interrupt. For calls that are busy rather than waiting. */
lpcoll_result lp_watch_check(struct lp_watch *watch);

/* Sleeps until one of the events, news from the monitor, or a short time has passed. `events` has
 * room for one more than `count`. */
lpcoll_result lp_watch_sleep(struct lp_watch *watch, int awaited, struct pollfd *events,
                             size_t count);

/* Ends the communicator with this thread's latest error, and raises the error that ended it.
 *
 * A broken link or a foreign frame shows that something is wrong, but not always whose fault it
 * is. So for those, the control links first get a moment to bring the better explanation. */
lpcoll_result lp_watch_fail(struct lp_watch *watch);

#endif
