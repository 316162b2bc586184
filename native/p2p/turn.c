#include "p2p/turn.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "control/wait.h"

void lp_turn_init(struct lp_turn *turn, int doorbell)
{
    *turn = (struct lp_turn){.doorbell = doorbell, .thread = LP_THREAD_SERVING};
    pthread_mutex_init(&turn->lock, NULL);
    lp_cond_init(&turn->for_thread);
    lp_cond_init(&turn->for_claimant);
}

void lp_turn_destroy(struct lp_turn *turn)
{
    pthread_cond_destroy(&turn->for_claimant);
    pthread_cond_destroy(&turn->for_thread);
    pthread_mutex_destroy(&turn->lock);
}

/* ---- These need the lock ---- */

static bool is_thread_needed(const struct lp_turn *turn)
{
    return turn->sleepers > 0 || lp_turn_is_reserved(turn);
}

static bool is_wanted_by_caller(const struct lp_turn *turn)
{
    return turn->is_with_caller || lp_turn_is_claimed(turn);
}

static void wake_thread_if_due(struct lp_turn *turn)
{
    bool is_due = turn->thread == LP_THREAD_WAITING ||
                  (turn->thread == LP_THREAD_RESTING && is_thread_needed(turn));
    if (is_due && !is_wanted_by_caller(turn))
        pthread_cond_signal(&turn->for_thread);
}

/* The thread may be held up in the log's callback, so this gives up in time for an interrupt. */
static void claim(struct lp_turn *turn)
{
    double until = lp_now() + LP_INTERRUPT_SECONDS;
    atomic_store(&turn->is_claimed, true);
    while (turn->thread == LP_THREAD_SERVING && !lp_turn_is_reserved(turn) &&
           lp_cond_wait_until(&turn->for_claimant, &turn->lock, until))
        continue;
    atomic_store(&turn->is_claimed, false);
}

static bool take(struct lp_turn *turn, enum lp_turn_wish wish)
{
    if (is_wanted_by_caller(turn) || lp_turn_is_reserved(turn))
        return false;
    if (wish == LP_TURN_IF_LEASED && turn->thread != LP_THREAD_RESTING)
        return false;
    if (wish == LP_TURN_CLAIM && turn->thread == LP_THREAD_SERVING)
        claim(turn);
    turn->is_with_caller = turn->thread != LP_THREAD_SERVING && !lp_turn_is_reserved(turn);
    wake_thread_if_due(turn); /* after a claim that came to nothing */
    return turn->is_with_caller;
}

/* ---- Callers ---- */

bool lp_turn_take(struct lp_turn *turn, enum lp_turn_wish wish)
{
    pthread_mutex_lock(&turn->lock);
    bool is_taken = take(turn, wish);
    pthread_mutex_unlock(&turn->lock);
    return is_taken;
}

void lp_turn_leave(struct lp_turn *turn, double renewed_at, bool has_changed)
{
    pthread_mutex_lock(&turn->lock);
    turn->is_with_caller = false;
    if (renewed_at > 0)
        turn->lease_until = renewed_at + LP_LEASE_SECONDS;
    /* A caller that has slept may also have cleared a ring that was meant for the thread. */
    if (turn->thread == LP_THREAD_LISTENING && (has_changed || lp_turn_is_reserved(turn)))
        lp_doorbell_ring(turn->doorbell);
    wake_thread_if_due(turn);
    pthread_mutex_unlock(&turn->lock);
}

void lp_turn_add_sleepers(struct lp_turn *turn, int count)
{
    pthread_mutex_lock(&turn->lock);
    turn->sleepers += count;
    wake_thread_if_due(turn);
    pthread_mutex_unlock(&turn->lock);
}

void lp_turn_add_reservations(struct lp_turn *turn, int count)
{
    pthread_mutex_lock(&turn->lock);
    atomic_fetch_add(&turn->reservations, count);
    pthread_cond_signal(&turn->for_claimant);
    wake_thread_if_due(turn);
    pthread_mutex_unlock(&turn->lock);
}

/* ---- The p2p thread ---- */

void lp_turn_release(struct lp_turn *turn)
{
    pthread_mutex_lock(&turn->lock);
    turn->thread = LP_THREAD_LISTENING;
    pthread_cond_signal(&turn->for_claimant);
    pthread_mutex_unlock(&turn->lock);
}

void lp_turn_await(struct lp_turn *turn)
{
    pthread_mutex_lock(&turn->lock);
    while (true) {
        if (!is_thread_needed(turn) && lp_now() < turn->lease_until) {
            turn->thread = LP_THREAD_RESTING;
            lp_cond_wait_until(&turn->for_thread, &turn->lock, turn->lease_until);
        } else if (is_wanted_by_caller(turn)) {
            turn->thread = LP_THREAD_WAITING;
            pthread_cond_wait(&turn->for_thread, &turn->lock);
        } else {
            break;
        }
    }
    turn->thread = LP_THREAD_SERVING;
    pthread_mutex_unlock(&turn->lock);
}
