/* The thread that serves a communicator's sends and receives. It always listens, because a peer may
 * send before this rank has posted anything. */
#ifndef LP_P2P_PROGRESS_H
#define LP_P2P_PROGRESS_H

#include "p2p/matching.h"

struct lp_p2p {
    /* These two are the thread's alone. */
    struct lp_matching matching;
    struct lp_p2p_requests collected; /* from `posted`, and not yet passed on */

    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* guards the rest */
    struct lp_p2p_requests posted;
    bool stopping;
};

/* Once the engine is open. Stop it even after a failure, or if it is still all zero. */
lpcoll_result lp_p2p_start(struct lp_p2p *p2p, const struct lp_engine *engine,
                           struct lp_p2p_listener listener);

/* Once every request has ended. */
void lp_p2p_stop(struct lp_p2p *p2p);

/* The request must last until the listener has been told of its end. */
void lp_p2p_post(struct lp_p2p *p2p, struct lp_p2p_request *request);

#endif
