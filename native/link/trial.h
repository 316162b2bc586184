/* One end's part in trying one rail. Nothing here blocks.
 *
 * A trial has stages, and the two ends begin each only once both have passed the one before. */
#ifndef LP_LINK_TRIAL_H
#define LP_LINK_TRIAL_H

#include "control/monitor.h"
#include "link/rail.h"

enum lp_trial_stage {
    LP_TRIAL_DIAL, /* for a rail that needs a socket of its own */
    LP_TRIAL_OFFER,
    LP_TRIAL_CONNECT,
    LP_TRIAL_PROBE,
    LP_TRIAL_PASSED,
};

struct lp_trial {
    const struct lp_peers *peers;
    struct lp_monitor *monitor;
    struct lp_connection connection; /* rail 0 is the pair's own socket, which `socket` then is */
    struct lp_pair_socket socket;
    struct lp_rail rail;
    bool is_matched, is_last_chance; /* each gives it longer */

    /* Zero at first. */
    enum lp_trial_stage stage;
    double deadline;
    bool started;  /* the dial, or the test frame */
    bool answered; /* the peer's test frame has come */
    bool offered;  /* and not withdrawn */
    struct lp_offer mine, theirs;
};

void lp_trial_begin(struct lp_trial *trial);

/* Does this end's part in the stage. Call it again while it is pending, at least every
 * LP_INTERRUPT_SECONDS. An error ends the trial, and nothing else. */
lpcoll_result lp_trial_advance(struct lp_trial *trial);

/* `theirs` counts after the offers. */
void lp_trial_next_stage(struct lp_trial *trial, const struct lp_offer *theirs);

/* What a pending stage awaits. The descriptor may be -1. */
lpcoll_result lp_trial_arm(const struct lp_trial *trial, struct pollfd *event);

/* Takes back this end's offer, if one stands. */
void lp_trial_withdraw(struct lp_trial *trial);

#endif
