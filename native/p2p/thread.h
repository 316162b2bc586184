/* The p2p thread, which serves while no caller does. It always listens, because a peer may send
 * before this rank has posted anything. It alone keeps the deadlines, logs, stages GPU arrays and
 * acts on a failure. */
#ifndef LP_P2P_THREAD_H
#define LP_P2P_THREAD_H

#include "p2p/server.h"

struct lp_p2p_thread {
    struct lp_p2p_server *server;
    pthread_t handle;
    bool is_running;
    atomic_bool is_stopping;

    struct pollfd *events; /* its own, since callers sleep on the links while it does */
    bool was_idle;
    uint64_t collectives; /* their progress, at the latest attempt */
    double warned_stall;  /* the start of the latest that got a warning */
};

/* Stop it even after a failure, or if it is still all zero. */
lpcoll_result lp_p2p_thread_start(struct lp_p2p_thread *thread, struct lp_p2p_server *server);

/* Once every request has ended. From then on, nobody has the turn or gets it. */
void lp_p2p_thread_stop(struct lp_p2p_thread *thread);

#endif
