/* What monitor.c and failure.c share. Nothing else includes it. */
#ifndef LP_CONTROL_MONITOR_STATE_H
#define LP_CONTROL_MONITOR_STATE_H

#include <pthread.h>
#include <stdatomic.h>

#include "control/liveness.h"

struct lp_monitor {
    const struct lp_peers *peers;
    const lpcoll_options *options;
    struct pollfd *events; /* the thread's */
    pthread_t thread;
    bool has_thread;
    bool thread_frees;
    int thread_doorbell;
    int doorbells[LP_PAYLOAD_CHANNELS];
    atomic_bool has_notice;      /* so checks must take the lock */
    _Atomic uint64_t unfinished; /* the first call that this rank has not finished */
    atomic_bool is_in_doubt;
    _Atomic uint64_t moves;
    _Atomic double timeout;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t news;  /* of a notice, or of the stop */
    bool stopping;
    struct lp_connector *connector;
    struct lp_gossip gossip;
    double next_changes;
    struct lp_liveness liveness;
    struct lp_sockets sockets;
    struct lp_notice inferred_loss; /* while a rank seems lost */
    struct lp_error failure;
};

#endif
