#include "p2p/turn.h"

#include <math.h>
#include <sys/timerfd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "control/wait.h"

enum { LEASES_OF_A_RUN = 2 };

lpcoll_result lp_turn_init(struct lp_turn *turn, int doorbell)
{
    *turn =
        (struct lp_turn){.doorbell = doorbell, .timer_due = INFINITY, .thread = LP_THREAD_SERVING};
    pthread_mutex_init(&turn->lock, NULL);
    lp_cond_init(&turn->for_claimant);
    turn->timer = lp_fd_adopt(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    return turn->timer >= 0 ? LPCOLL_SUCCESS : lp_fail_errno("cannot make a timerfd");
}

void lp_turn_close(struct lp_turn *turn)
{
    lp_fd_close(&turn->timer);
}

void lp_turn_destroy(struct lp_turn *turn)
{
    pthread_cond_destroy(&turn->for_claimant);
    pthread_mutex_destroy(&turn->lock);
}

/* ---- These need the lock ---- */

static bool is_wanted_by_caller(const struct lp_turn *turn)
{
    return turn->is_with_caller || lp_turn_is_claimed(turn);
}

/* When the thread is to have the turn, unless something changes. */
static double when_due(const struct lp_turn *turn)
{
    if (is_wanted_by_caller(turn))
        return INFINITY;
    return turn->sleepers > 0 || lp_turn_is_reserved(turn) ? 0 : turn->lease_until;
}

static void set_timer(struct lp_turn *turn, double due)
{
    if (due == turn->timer_due)
        return;
    turn->timer_due = due;
    struct itimerspec setting = {0}; /* which stops it */
    if (!isinf(due))
        setting.it_value = (struct timespec){(time_t)due, (long)fmax(1e9 * (due - floor(due)), 1)};
    timerfd_settime(turn->timer, TFD_TIMER_ABSTIME, &setting, NULL);
}

/* Whether the thread does nothing for the messages until the timer wakes it. */
static bool is_away(const struct lp_turn *turn)
{
    return turn->thread == LP_THREAD_PARKED || turn->is_stale;
}

/* During a caller's turn it runs on, which saves two system calls for each. */
static void update_timer(struct lp_turn *turn)
{
    if (is_away(turn) && !is_wanted_by_caller(turn))
        set_timer(turn, when_due(turn));
}

static bool is_leased(const struct lp_turn *turn)
{
    return is_away(turn) && lp_now() < when_due(turn);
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
    if (wish == LP_TURN_IF_LEASED && !is_leased(turn))
        return false;
    if (wish == LP_TURN_CLAIM && turn->thread == LP_THREAD_SERVING)
        claim(turn);
    turn->is_with_caller = turn->thread != LP_THREAD_SERVING && !lp_turn_is_reserved(turn);
    update_timer(turn); /* after a claim that came to nothing */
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

void lp_turn_leave(struct lp_turn *turn, double lease_until, bool has_changed)
{
    pthread_mutex_lock(&turn->lock);
    turn->is_with_caller = false;
    if (lease_until > 0)
        turn->lease_until = lease_until;
    /* To wake the thread costs more than a single call. But in a run of them it should stop
     * listening, or each message would stir it. */
    if (turn->is_stale && lease_until > 0 && ++turn->stale_leases >= LEASES_OF_A_RUN)
        lp_doorbell_ring(turn->doorbell);
    /* A caller that has slept may also have cleared a ring that was meant for the thread. */
    turn->is_stale |=
        turn->thread == LP_THREAD_LISTENING && (has_changed || lp_turn_is_reserved(turn));
    update_timer(turn);
    pthread_mutex_unlock(&turn->lock);
}

void lp_turn_add_sleepers(struct lp_turn *turn, int count)
{
    pthread_mutex_lock(&turn->lock);
    turn->sleepers += count;
    update_timer(turn);
    pthread_mutex_unlock(&turn->lock);
}

void lp_turn_add_reservations(struct lp_turn *turn, int count)
{
    pthread_mutex_lock(&turn->lock);
    atomic_fetch_add(&turn->reservations, count);
    pthread_cond_signal(&turn->for_claimant);
    update_timer(turn);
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
    turn->thread = LP_THREAD_PARKED;
    turn->is_stale = false;
    turn->stale_leases = 0;
    while (lp_now() < when_due(turn)) {
        set_timer(turn, when_due(turn));
        struct pollfd event = lp_turn_event(turn);
        pthread_mutex_unlock(&turn->lock);
        poll(&event, 1, -1);
        pthread_mutex_lock(&turn->lock);
    }
    set_timer(turn, INFINITY); /* which also makes it unreadable again */
    turn->thread = LP_THREAD_SERVING;
    pthread_mutex_unlock(&turn->lock);
}
