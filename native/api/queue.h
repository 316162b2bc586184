/* Runs a communicator's collectives one at a time, in the order they were submitted.
 *
 * A blocking call that finds the queue idle runs on its caller's thread. All others run on a
 * worker thread, which starts when it is first needed. Sends and receives run beside them
 * (p2p/progress.h), but they too start, finish and are aborted here. */
#ifndef LP_API_QUEUE_H
#define LP_API_QUEUE_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "engine/engine.h"
#include "p2p/progress.h"
#include "telemetry/message_timer.h"

struct lpcoll_request {
    TAILQ_ENTRY(lpcoll_request) link;
    struct lp_queue *queue; /* not to be touched once the call has finished: it may be gone */
    bool is_p2p;
    bool is_awaited; /* a thread has slept for it */
    union {
        struct lp_call call;
        struct {
            struct lp_p2p_request p2p;
            struct lp_message_timer timer;
        };
    };
    _Atomic lpcoll_result result; /* LPCOLL_PENDING until then */
    lpcoll_stats stats;           /* if it succeeded */
    struct lp_error error;        /* if it failed */
};

TAILQ_HEAD(lp_requests, lpcoll_request);

struct lp_queue {
    struct lp_engine *engine;
    struct lp_p2p *p2p;
    unsigned fork_generation;

    pthread_mutex_t lock;
    pthread_cond_t work;     /* for the worker */
    pthread_cond_t finished; /* for everyone else */
    struct lp_requests waiting;
    struct lp_requests failed; /* ended, but not yet told to their owners */
    int p2p_count;             /* unfinished */
    bool running;
    pthread_t runner; /* the thread that is running a call, if any is */
    bool has_worker;
    pthread_t worker;
    bool closed;
    bool has_grown;
    bool seized;           /* now or earlier */
    atomic_bool cancelled; /* an abort or a close has come since then */
    lpcoll_stats latest;
};

void lp_queue_init(struct lp_queue *queue, struct lp_engine *engine, struct lp_p2p *p2p);

/* In the child of a fork, the threads and sockets are gone, and the lock may be held for ever. */
bool lp_queue_is_inherited(const struct lp_queue *queue);

/* Fails as the start of a call would: in a child, within another call, or once it is closed. */
lpcoll_result lp_queue_check_usable(struct lp_queue *queue);

/* Where every call starts. The request's `call` or `p2p` is initialized. Unless this fails, the
 * request must outlive the call. */
lpcoll_result lp_queue_submit(struct lp_queue *queue, lpcoll_request *request, bool blocking);
lpcoll_result lp_queue_wait(lpcoll_request *request);

/* LPCOLL_PENDING, or as the wait. */
lpcoll_result lp_queue_test(lpcoll_request *request);

/* The listener of sends and receives, with the queue for its context. */
void lp_queue_finish_p2p(void *context, struct lp_p2p_request *p2p, lpcoll_result result);

lpcoll_stats lp_queue_latest(struct lp_queue *queue);

/* Ends the communicator, and waits until no call is left. */
void lp_queue_abort(struct lp_queue *queue);

/* Aborts, and then keeps the engine for this thread until the release. It works only once. */
lpcoll_result lp_queue_seize(struct lp_queue *queue);
void lp_queue_release(struct lp_queue *queue);

/* For the error that calls get once it is closed. */
void lp_queue_note_growth(struct lp_queue *queue);

/* Refuses new calls and aborts pending ones. True for the one caller who may close the engine. */
bool lp_queue_close(struct lp_queue *queue);
void lp_queue_destroy(struct lp_queue *queue);

#endif
