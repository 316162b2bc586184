/* Decides which thread moves a communicator's messages. One at a time has the turn.
 *
 * A caller serves its own call, which spares it two wake-ups. The p2p thread serves whenever no
 * caller does, but not in the short gaps of a run of calls, where it would only take messages and a
 * processor from them. So callers hold a lease, and the thread comes back when that has lapsed. */
#ifndef LP_P2P_TURN_H
#define LP_P2P_TURN_H

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "lpcoll.h"

enum lp_thread_state {
    LP_THREAD_SERVING,   /* it has the turn */
    LP_THREAD_LISTENING, /* it sleeps on the links, the doorbell and the timer */
    LP_THREAD_PARKED,    /* it sleeps on the timer */
};

struct lp_turn {
    int doorbell;
    int timer;          /* a timerfd, which callers can put off without waking the thread */
    double lease_until; /* only the caller that has the turn changes it */

    pthread_mutex_t lock; /* for changes to all of them */
    pthread_cond_t for_claimant;
    double timer_due; /* infinite if it is not set */
    bool is_stale;    /* what the thread listens for is out of date, so the timer must wake it */
    int stale_leases; /* that have begun since it became so */
    enum lp_thread_state thread;
    bool is_with_caller;
    atomic_bool is_claimed; /* a caller waits until the thread gives way */
    int sleepers;           /* callers that leave their requests to others */
    atomic_int reservations;
};

/* The thread has the first turn. Close and destroy it even after a failure. */
lpcoll_result lp_turn_init(struct lp_turn *turn, int doorbell);

/* Once the thread has ended with the turn. Until it is destroyed, callers may still ask for that.
 */
void lp_turn_close(struct lp_turn *turn);
void lp_turn_destroy(struct lp_turn *turn);

/* ---- Callers. They never wait for each other. ---- */

enum lp_turn_wish {
    LP_TURN_IF_LEASED, /* only while a lease keeps the thread away */
    LP_TURN_IF_FREE,
    LP_TURN_CLAIM, /* the thread has to give way, which takes it one pass */
};

bool lp_turn_take(struct lp_turn *turn, enum lp_turn_wish wish);

/* `lease_until` is the end of a new lease, or 0. Set `has_changed` unless the thread, if it is
 * listening, still sleeps on the right events and with the right deadline. */
void lp_turn_leave(struct lp_turn *turn, double lease_until, bool has_changed);

/* While any caller sleeps until another thread ends its request, no lease holds. */
void lp_turn_add_sleepers(struct lp_turn *turn, int count);

/* ---- Any thread ---- */

/* While there is a reservation, callers get no turn, and one that has it should leave. */
void lp_turn_add_reservations(struct lp_turn *turn, int count);

static inline bool lp_turn_is_reserved(const struct lp_turn *turn)
{
    return atomic_load_explicit(&turn->reservations, memory_order_relaxed) > 0;
}

/* ---- The p2p thread ---- */

static inline bool lp_turn_is_claimed(const struct lp_turn *turn)
{
    return atomic_load_explicit(&turn->is_claimed, memory_order_relaxed);
}

/* To be among the events that it sleeps on. */
static inline struct pollfd lp_turn_event(const struct lp_turn *turn)
{
    return (struct pollfd){turn->timer, POLLIN, 0};
}

/* Gives up the turn, to sleep on the links or because it is claimed. */
void lp_turn_release(struct lp_turn *turn);

/* Blocks until the thread has the turn again. */
void lp_turn_await(struct lp_turn *turn);

#endif
