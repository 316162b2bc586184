/* What the thread that has the turn does, whichever that is: it takes in the requests that others
 * have posted, and makes passes over the links. */
#ifndef LP_P2P_SERVER_H
#define LP_P2P_SERVER_H

#include "p2p/matching.h"
#include "p2p/turn.h"

struct lp_p2p_server {
    struct lp_turn turn;
    struct lp_p2p_listener listener;

    /* These go with the turn. */
    struct lp_matching matching;
    struct lp_p2p_requests collected; /* from `posted`, and not yet passed on */
    bool has_progressed;              /* since the p2p thread last asked */
    bool is_overdue;                  /* a link's stall is worth a warning */
    struct lp_error failure;          /* that a caller has met, for the p2p thread to act on */

    pthread_mutex_t lock; /* guards `posted` */
    struct lp_p2p_requests posted;
    atomic_bool has_posted;
};

/* All zero at first. Close it even after a failure. Callers may ask for the turn until it is
 * destroyed. */
lpcoll_result lp_p2p_server_init(struct lp_p2p_server *server, const struct lp_engine *engine,
                                 struct lp_p2p_listener listener);
void lp_p2p_server_close(struct lp_p2p_server *server);
void lp_p2p_server_destroy(struct lp_p2p_server *server);

/* Without the turn: leaves the request to whoever has it next. */
void lp_p2p_server_post(struct lp_p2p_server *server, struct lp_p2p_request *request);

/* ---- With the turn. After a failure, only the last may be called. ---- */

/* Takes in what is posted. False if a caller may not: the turn is reserved. */
bool lp_p2p_server_collect(struct lp_p2p_server *server, bool is_caller);

/* Starts the request behind all that is collected, and writes what it can to its peer. */
lpcoll_result lp_p2p_server_start(struct lp_p2p_server *server, struct lp_p2p_request *request);

/* Starts all that is collected, makes one pass, and says what it has done or waits for. `awaited`
 * is as in lp_matching_advance(). */
lpcoll_result lp_p2p_server_advance(struct lp_p2p_server *server,
                                    const struct lp_p2p_request *awaited,
                                    struct lp_attempt *attempt);

/* Ends all that is pending or collected with this thread's latest error. */
void lp_p2p_server_refuse(struct lp_p2p_server *server);

#endif
