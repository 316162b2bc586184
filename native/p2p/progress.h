/* The thread that serves a communicator's sends and receives. It always listens, because a peer may
 * send before this rank has posted anything. */
#ifndef LP_P2P_PROGRESS_H
#define LP_P2P_PROGRESS_H

#include "p2p/matching.h"

struct lp_mailbox {
    struct lp_exchange exchange; /* the thread's alone */
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* guards the rest */
    struct lp_requests posted;
    bool stopping;
};

/* Once the queue's engine is open. Stop it even after a failure, or if it is still all zero. */
lpcoll_result lp_mailbox_start(struct lp_mailbox *mailbox, struct lp_queue *queue);

/* Once the queue is closed. */
void lp_mailbox_stop(struct lp_mailbox *mailbox);

/* The queue has admitted the request. */
void lp_mailbox_post(struct lp_mailbox *mailbox, lpcoll_request *request);

#endif
