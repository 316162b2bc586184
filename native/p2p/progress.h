/* A communicator's sends and receives, as their callers see them. A caller moves messages itself
 * where it can have the turn (turn.h), and else leaves that to the p2p thread (thread.h).
 *
 * It runs none of the program's callbacks during its turn, since those may call lpcoll. So it also
 * leaves a wait to the p2p thread once it is time to check for an interrupt. */
#ifndef LP_P2P_PROGRESS_H
#define LP_P2P_PROGRESS_H

#include "p2p/lease.h"
#include "p2p/thread.h"

struct lp_p2p {
    struct lp_p2p_server server;
    struct lp_p2p_thread thread;

    /* The callers'. They go with the turn. */
    struct lp_backoff backoff;
    struct lp_waiter waiter;
    struct pollfd *events;
    double next_hang_up_check;
    unsigned sends_in_a_row; /* that have ended at once */
    struct lp_lease_policy leases;
};

/* Once the engine is open. Close and destroy it even after a failure, or if it is still all zero.
 */
lpcoll_result lp_p2p_open(struct lp_p2p *p2p, const struct lp_engine *engine,
                          struct lp_p2p_listener listener);

/* Once every request has ended. Other threads may still be in the functions below. */
void lp_p2p_close(struct lp_p2p *p2p);
void lp_p2p_destroy(struct lp_p2p *p2p);

/* The request must last until this has returned, and the listener has been told of its end. With
 * `blocking`, this goes on as lp_p2p_serve(). */
void lp_p2p_start(struct lp_p2p *p2p, struct lp_p2p_request *request, bool blocking);

/* Moves messages until the request has ended, or another thread has to go on with it. */
void lp_p2p_serve(struct lp_p2p *p2p, const struct lp_p2p_request *request);

/* Makes one pass, unless another thread is looking after the messages. */
void lp_p2p_poll(struct lp_p2p *p2p, const struct lp_p2p_request *request);

/* Around a wait for another thread to end a request. */
static inline void lp_p2p_begin_sleep(struct lp_p2p *p2p)
{
    lp_turn_add_sleepers(&p2p->server.turn, 1);
}

static inline void lp_p2p_end_sleep(struct lp_p2p *p2p)
{
    lp_turn_add_sleepers(&p2p->server.turn, -1);
}

#endif
