/* The one way to wait: attempt, back off, arm, attempt again, and sleep. Bad news from the monitor,
 * an interrupt or the timeout ends the wait, and the error names whoever held it up. */
#ifndef LP_CONTROL_WAIT_H
#define LP_CONTROL_WAIT_H

#include <poll.h>

#include "control/backoff.h"
#include "control/monitor.h"

/* How often a waiting caller is asked whether it has been interrupted. */
#define LP_INTERRUPT_SECONDS 0.1

/* For lp_attempt.poll_seconds, where a device or other threads of this rank are at work. */
#define LP_LOCAL_POLL_SECONDS 1e-3

/* After how many seconds without progress a wait is worth a warning. */
double lp_warning_seconds(double timeout);

/* A time in which a wait made no progress. */
struct lp_pause {
    double since, until;
    int peer; /* that it awaited last; LP_NO_RANK for work of this rank's own */
};

/* Who waits. One may serve many waits, also one within another. */
struct lp_waiter {
    const lpcoll_options *options;
    int rank;                             /* or LP_NO_RANK */
    bool interruptible;                   /* it is on a caller's thread */
    struct lp_monitor *monitor;           /* or NULL */
    const struct lp_signature *signature; /* of a collective; with a monitor, NULL means p2p */
    struct lp_backoff *backoff;           /* or NULL, to sleep at once */
    /* A shorter timeout, for a wait that a rank holds up by not answering; or 0. */
    double outage_seconds;
    /* If not 0, a wait returns LPCOLL_PENDING after about so long. */
    double longest_seconds;
    /* Optional. Is told of the pauses, a few short ones at a time. */
    void (*on_pause)(void *observer, struct lp_pause pause);
    void *observer;

    double next_interrupt_check; /* 0 at first */
};

/* What an attempt has done or, if nothing, what it waits for. All but `peer` is zero before it. */
struct lp_attempt {
    bool progressed;        /* which restarts the timeout */
    int peer;               /* LP_NO_RANK before it; left so, it means any rank */
    const char *local_work; /* in place of a peer: completes "has waited for" */
    bool is_unreachable;    /* that peer, so far */
    bool peer_is_reading;   /* this rank's memory, now or soon */
    bool untimed;           /* neither the timeout nor bad news is to end the wait */
    /* If no descriptor will tell when to try again, the longest pause between attempts. Pauses
     * start short, and grow with the wait. */
    double poll_seconds;
    double longest_sleep; /* or 0; it does not affect the pauses before a sleep */
};

struct lp_events {
    struct pollfd *at; /* with room for all that is armed, and one more */
    size_t count;
};

struct lp_wait_ops {
    /* Never blocks. Any result but LPCOLL_PENDING ends the wait. */
    lpcoll_result (*attempt)(void *context, struct lp_attempt *attempt);
    /* The rest are optional. Arm appends what to sleep on; disarm follows it in any case. */
    lpcoll_result (*arm)(void *context, struct lp_events *events);
    void (*disarm)(void *context, const struct lp_events *events);
    /* Completes "has waited in", if the waiter has no signature. */
    void (*describe)(void *context, char *text, size_t bytes);
    /* Both or neither: around each sleep, so that other threads may make attempts meanwhile. */
    void (*unlock)(void *context);
    void (*relock)(void *context);
};

/* `events` is as in lp_events, and may be NULL if nothing arms. */
lpcoll_result lp_wait(struct lp_waiter *waiter, const struct lp_wait_ops *ops, void *context,
                      struct pollfd *events);

/* Asks the caller, at most every LP_INTERRUPT_SECONDS, and not the first time. */
lpcoll_result lp_waiter_check_interrupt(struct lp_waiter *waiter);

/* Ends the communicator with this thread's latest error, and raises the error that ended it.
 *
 * A broken link or a foreign frame shows that something is wrong, but not always whose fault it
 * is. So for those, the control links first get a moment to bring the better explanation. */
lpcoll_result lp_waiter_fail(struct lp_waiter *waiter);

/* For trouble with a peer that would also follow from a death: waits a moment for the notice of
 * one, and fails with that. It fails at once if the communicator has. */
lpcoll_result lp_rule_out_loss(struct lp_monitor *monitor);

#endif
