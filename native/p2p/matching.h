/* Matches sends with receives and moves their bytes, in passes over the links. A pass takes time
 * for each peer and for each frame that moves, but none for a request that only waits. */
#ifndef LP_P2P_MATCHING_H
#define LP_P2P_MATCHING_H

#include "p2p/receives.h"
#include "p2p/sends.h"

/* A link on which nothing moves, though a request awaits no call by the peer. */
struct lp_p2p_stall {
    const struct lp_p2p_request *request; /* NULL if there is none */
    double since, seconds;
};

struct lp_matching {
    const struct lp_engine *engine;
    struct lp_backoff backoff;
    struct lp_waiter waiter; /* the p2p thread's */
    struct lp_p2p_wire wire;
    struct lp_p2p_pending pending;
    struct lp_sends sends;
    struct lp_receives receives;
    double *stalled_since;             /* by peer; 0 if its link is not stalled */
    struct lp_p2p_stall longest_stall; /* after a pass */
    bool is_moving;                    /* after a pass: a request awaits a link */
};

/* As in lp_backoff, where the p2p thread serves. That keeps two threads of each rank busy. */
static inline double lp_p2p_crowding(const struct lp_engine *engine)
{
    return 2 * engine->backoff.crowding;
}

/* All zero at first. Close it even after a failure. */
lpcoll_result lp_matching_init(struct lp_matching *matching, const struct lp_engine *engine,
                               struct lp_p2p_listener listener);
void lp_matching_close(struct lp_matching *matching);

/* The request is among the pending even if this fails. Sets *progressed if it gets a message. */
lpcoll_result lp_matching_post(struct lp_matching *matching, struct lp_p2p_request *request,
                               bool *progressed);

/* The part of a pass that writes to one peer, and finishes sends to it. */
lpcoll_result lp_matching_write(struct lp_matching *matching, int peer, bool *progressed);

/* One pass, which finishes the requests that are done. It leaves the frames behind the one that
 * ends `awaited` on their link: their receives are likely to come next. `awaited` may be NULL. */
lpcoll_result lp_matching_advance(struct lp_matching *matching,
                                  const struct lp_p2p_request *awaited, bool *progressed);

#endif
