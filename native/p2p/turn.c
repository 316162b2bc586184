#include "p2p/turn.h"

#include <math.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "control/wait.h"

lpcoll_result lp_turn_init(struct lp_turn *turn, int doorbell)
{
    *turn = (struct lp_turn){.doorbell = doorbell, .thread = LP_THREAD_SERVING};
    pthread_mutex_init(&turn->lock, NULL);
    lp_cond_init(&turn->for_claimant);
    turn->timer = lp_fd_adopt(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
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

/* During a caller's turn it runs on, which saves a system call for each. */
static void set_timer(struct lp_turn *turn)
{
    double due = when_due(turn);
    if (turn->thread != LP_THREAD_PARKED || isinf(due) || due == turn->timer_due)
        return;
    turn->timer_due = due;
    /* All zero would stop it. */
    struct timespec time = {(time_t)due, (long)fmax(1e9 * (due - floor(due)), 1)};
    timerfd_settime(turn->timer, TFD_TIMER_ABSTIME, &(struct itimerspec){.it_value = time}, NULL);
}

static bool is_leased(const struct lp_turn *turn)
{
    return turn->thread == LP_THREAD_PARKED && lp_now() < when_due(turn);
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
    set_timer(turn); /* after a claim that came to nothing */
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
    set_timer(turn);
    pthread_mutex_unlock(&turn->lock);
}

void lp_turn_add_sleepers(struct lp_turn *turn, int count)
{
    pthread_mutex_lock(&turn->lock);
    turn->sleepers += count;
    set_timer(turn);
    pthread_mutex_unlock(&turn->lock);
}

void lp_turn_add_reservations(struct lp_turn *turn, int count)
{
    pthread_mutex_lock(&turn->lock);
    atomic_fetch_add(&turn->reservations, count);
    pthread_cond_signal(&turn->for_claimant);
    set_timer(turn);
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
    while (lp_now() < when_due(turn)) {
        turn->timer_due = INFINITY;
        set_timer(turn);
        pthread_mutex_unlock(&turn->lock);
        uint64_t expirations = 0;
        (void)!read(turn->timer, &expirations, sizeof expirations);
        pthread_mutex_lock(&turn->lock);
    }
    turn->thread = LP_THREAD_SERVING;
    pthread_mutex_unlock(&turn->lock);
}
