/* Matches sends with receives, and moves their bytes.
 *
 * A message's first frame goes at once, and waits at the receiver if it has to. The rest follows
 * when the receiver has matched it. So every frame can be taken off its link on arrival, and no
 * message holds up another. */
#ifndef LP_P2P_MATCHING_H
#define LP_P2P_MATCHING_H

#include "p2p/links.h"
#include "p2p/request.h"

struct lp_early_frame;

struct lp_matching {
    const struct lp_engine *engine;
    struct lp_p2p_listener listener;
    struct lp_waiter waiter;
    struct lp_p2p_links links;
    struct lp_p2p_requests requests; /* oldest first */
    TAILQ_HEAD(, lp_early_frame) early;
    struct lp_p2p_staging staging;
    uint64_t messages_sent;
    bool *blocked; /* by peer, within a pass: an older message has yet to start */
};

lpcoll_result lp_matching_init(struct lp_matching *matching, const struct lp_engine *engine,
                               struct lp_p2p_listener listener);
void lp_matching_close(struct lp_matching *matching);

/* One pass over all links and requests, which finishes the requests that are done. */
lpcoll_result lp_matching_advance(struct lp_matching *matching, bool *progressed);

#endif
