#include "control/wait.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/util.h"

static const double question_seconds = 1.0;
static const double warning_seconds = 60.0;
static const double broken_link_seconds = 1.0;
static const double foreign_frame_seconds = 3.0;
static const double loss_notice_seconds = 0.3;
static const double verdict_seconds = 1.8; /* more, while a rank may soon count as lost */

/* A GPU's copy or kernel takes less than the spin. After it, a pause is a small share of the time
 * already spent. */
static const double poll_spin_seconds = 100e-6;
static const double pause_share = 1.0 / 16;

/* Before this, a backoff only spins, so the next attempt follows at once. */
static const double spin_only_seconds = 2e-6;

enum { ATTEMPTS_BETWEEN_CHECKS = 32 };

/* The time since the latest progress. */
struct stall {
    unsigned attempts;    /* if 0, the rest is not set */
    double since, lasted; /* by lp_now(), for the pauses */
    struct lp_pause untold;
    double began, seconds; /* in running time, from the first sleep on, for the deadlines */
    double next_question;
    bool warned;
    struct lp_suspect suspect;
};

struct wait {
    struct lp_waiter *waiter;
    const struct lp_wait_ops *ops;
    void *context;
    struct lp_attempt attempt; /* the latest */
    struct stall stall;
    double until; /* of longest_seconds; 0 at first */
};

double lp_warning_seconds(double timeout)
{
    return LP_MIN(warning_seconds, timeout / 2);
}

static double timeout_of(const struct lp_waiter *waiter)
{
    return waiter->monitor ? lp_monitor_timeout(waiter->monitor) : waiter->options->timeout;
}

static enum lp_channel channel_of(const struct lp_waiter *waiter)
{
    return waiter->signature ? LP_DATA_CHANNEL : LP_P2P_CHANNEL;
}

/* ---- What ends a wait ---- */

lpcoll_result lp_waiter_check_interrupt(struct lp_waiter *waiter)
{
    const lpcoll_options *options = waiter->options;
    if (!waiter->interruptible || !options->interrupted)
        return LPCOLL_SUCCESS;
    double now = lp_now();
    if (now < waiter->next_interrupt_check)
        return LPCOLL_SUCCESS;
    bool first = waiter->next_interrupt_check == 0; /* short calls never pay for the callback */
    waiter->next_interrupt_check = now + LP_INTERRUPT_SECONDS;
    if (!first && options->interrupted(options->context))
        return lp_fail(LPCOLL_ERROR_ABORTED, waiter->rank, "the call was interrupted");
    return LPCOLL_SUCCESS;
}

/* Short waits never read the clock for this. */
static double seconds_left(struct wait *wait)
{
    if (wait->waiter->longest_seconds == 0)
        return INFINITY;
    double now = lp_now();
    if (wait->until == 0)
        wait->until = now + wait->waiter->longest_seconds;
    return LP_MAX(wait->until - now, 0);
}

static lpcoll_result check_news(const struct wait *wait, double stalled_for)
{
    const struct lp_waiter *waiter = wait->waiter;
    if (!waiter->monitor || wait->attempt.untimed)
        return LPCOLL_SUCCESS;
    if (waiter->predecessor)
        LP_TRY(lp_monitor_check_running(waiter->predecessor));
    /* A rank that has gone may have finished the call, while this one's own work is slow. */
    bool awaits_peer = !wait->attempt.local_work;
    if (waiter->signature)
        LP_TRY(lp_monitor_check(waiter->monitor, awaits_peer ? stalled_for : 0));
    else
        LP_TRY(lp_monitor_check_p2p(waiter->monitor, stalled_for));
    return lp_monitor_check_awaited(waiter->monitor, awaits_peer ? wait->attempt.peer : LP_NO_RANK,
                                    channel_of(waiter), stalled_for);
}

static void describe_activity(const struct wait *wait, char *text, size_t bytes)
{
    const struct lp_signature *signature = wait->waiter->signature;
    char what[256] = "";
    if (signature) {
        lp_signature_describe(signature, what, sizeof what);
        snprintf(text, bytes, " in call %" PRIu64 ", %s,", signature->call, what);
    } else if (wait->ops->describe) {
        wait->ops->describe(wait->context, what, sizeof what);
        snprintf(text, bytes, " in %s", what);
    }
}

/* Returns the rank at fault. */
static int describe_awaited(const struct wait *wait, char *text, size_t bytes)
{
    const struct lp_suspect *suspect = &wait->stall.suspect;
    if (wait->attempt.local_work) {
        snprintf(text, bytes, "%s", wait->attempt.local_work);
        return wait->waiter->rank;
    }
    if (suspect->rank != LP_NO_RANK) {
        snprintf(text, bytes, "rank %d, which %s", suspect->rank,
                 suspect->silent ? "does not answer (stopped, or cut off)"
                                 : "has not made this call");
        return suspect->rank;
    }
    if (wait->attempt.peer == LP_NO_RANK)
        snprintf(text, bytes, "any rank");
    else
        snprintf(text, bytes, "rank %d", wait->attempt.peer);
    return wait->attempt.peer;
}

static void explain_stall(const struct wait *wait, struct lp_error *error)
{
    char who[24] = "this rank";
    char activity[320] = "";
    char awaited[128];
    if (wait->waiter->rank != LP_NO_RANK)
        snprintf(who, sizeof who, "rank %d", wait->waiter->rank);
    describe_activity(wait, activity, sizeof activity);
    error->rank = describe_awaited(wait, awaited, sizeof awaited);
    snprintf(error->message, sizeof error->message, "%s has waited %.1f s%s for %s", who,
             wait->stall.seconds, activity, awaited);
}

/* Even under a short timeout, several rounds of questions come before the warning. */
static void ask_who_is_late(struct wait *wait)
{
    struct stall *stall = &wait->stall;
    double period = LP_MIN(question_seconds, timeout_of(wait->waiter) / 10);
    if (stall->seconds >= LP_MAX(period, stall->next_question)) {
        stall->suspect = lp_monitor_ask(wait->waiter->monitor);
        stall->next_question = stall->seconds + period;
    }
}

static lpcoll_result check_deadline(struct wait *wait)
{
    if (wait->attempt.untimed)
        return LPCOLL_SUCCESS;
    double timeout = timeout_of(wait->waiter);
    if (wait->waiter->signature && !wait->attempt.local_work)
        ask_who_is_late(wait);

    struct lp_error error;
    if (!wait->stall.warned && wait->stall.seconds >= lp_warning_seconds(timeout)) {
        wait->stall.warned = true;
        explain_stall(wait, &error);
        lp_log(wait->waiter->options, LPCOLL_LOG_WARNING, "%s; the timeout is %g s", error.message,
               timeout);
    }
    if (wait->waiter->outage_seconds > 0 &&
        (wait->stall.suspect.silent || wait->attempt.is_unreachable))
        timeout = LP_MIN(timeout, wait->waiter->outage_seconds);
    if (wait->stall.seconds < timeout)
        return LPCOLL_SUCCESS;
    explain_stall(wait, &error);
    if (!wait->waiter->monitor) /* so the timeout is the one that was given */
        return lp_fail(LPCOLL_ERROR_TIMEOUT, error.rank, "timed out: %s", error.message);
    lp_fail(LPCOLL_ERROR_TIMEOUT, error.rank, "timed out: %s; the timeout is %g s", error.message,
            timeout);
    error = *lp_error_last();
    lp_monitor_explain_stall(wait->waiter->monitor, &wait->stall.suspect, error.message,
                             sizeof error.message);
    return lp_error_raise(&error);
}

/* ---- Sleeping ---- */

static double sleep_seconds(const struct wait *wait)
{
    double seconds = wait->waiter->interruptible ? LP_INTERRUPT_SECONDS : INFINITY;
    if (!wait->attempt.untimed)
        seconds = LP_MIN(LP_INTERRUPT_SECONDS, timeout_of(wait->waiter) / 20);
    if (wait->attempt.longest_sleep > 0)
        seconds = LP_MIN(seconds, wait->attempt.longest_sleep);
    if (wait->attempt.poll_seconds == 0)
        return seconds;
    double pause = wait->stall.lasted < poll_spin_seconds ? 0 : pause_share * wait->stall.lasted;
    return LP_MIN(seconds, LP_MIN(pause, wait->attempt.poll_seconds));
}

/* It comes before the next attempt, whose work is no part of the pause. */
static void tell_pause(struct wait *wait, double until)
{
    struct lp_pause *pause = &wait->stall.untold;
    pause->until = until;
    if (wait->waiter->on_pause && until > pause->since)
        wait->waiter->on_pause(wait->waiter->observer, *pause);
    pause->since = until;
}

static void sleep_on(struct wait *wait, struct lp_events events)
{
    /* A wait for local work may be within another, for which the doorbell is meant. */
    const struct lp_waiter *waiter = wait->waiter;
    struct pollfd *doorbell = &events.at[events.count];
    *doorbell = (struct pollfd){-1, POLLIN, 0};
    if (waiter->monitor && !wait->attempt.local_work)
        doorbell->fd = lp_monitor_doorbell(waiter->monitor, channel_of(waiter));

    double seconds = fmin(sleep_seconds(wait), seconds_left(wait));
    struct timespec limit = {0, isinf(seconds) ? 0 : (long)(1e9 * seconds)};
    if (wait->ops->unlock)
        wait->ops->unlock(wait->context);
    int ready = ppoll(events.at, events.count + 1, isinf(seconds) ? NULL : &limit, NULL);
    if (wait->ops->relock) /* first, or the ring might be one that another thread needs */
        wait->ops->relock(wait->context);
    tell_pause(wait, lp_now());
    if (ready > 0 && doorbell->revents)
        lp_doorbell_clear(doorbell->fd);
}

/* ---- The loop ---- */

static lpcoll_result attempt(struct wait *wait)
{
    wait->attempt = (struct lp_attempt){.peer = LP_NO_RANK};
    return wait->ops->attempt(wait->context, &wait->attempt);
}

static lpcoll_result arm_and_sleep(struct wait *wait, struct lp_events *events)
{
    if (wait->ops->arm) {
        LP_TRY(wait->ops->arm(wait->context, events));
        lpcoll_result result = attempt(wait); /* for what came before the events were armed */
        if (result != LPCOLL_PENDING || wait->attempt.progressed)
            return result;
    }
    double now = lp_running_time();
    if (wait->stall.began == 0)
        wait->stall.began = now;
    wait->stall.seconds = now - wait->stall.began;
    /* The checks come first, so that whatever arrives in the sleep counts before they do again. */
    LP_TRY(check_news(wait, wait->stall.seconds));
    LP_TRY(lp_waiter_check_interrupt(wait->waiter));
    LP_TRY(check_deadline(wait));
    sleep_on(wait, *events);
    return LPCOLL_PENDING;
}

/* Most stalls are over too soon to afford clearing the whole. */
static void begin_stall(struct stall *stall, double now)
{
    stall->since = stall->untold.since = now;
    stall->began = stall->seconds = stall->next_question = 0;
    stall->warned = false;
    stall->suspect.rank = LP_NO_RANK;
    stall->suspect.silent = false;
}

static void end_stall(struct wait *wait)
{
    if (wait->stall.attempts > 0)
        tell_pause(wait, wait->stall.untold.until);
    wait->stall.attempts = 0;
}

static lpcoll_result pause_stalled(struct wait *wait, struct pollfd *room)
{
    struct stall *stall = &wait->stall;
    double now = lp_now();
    if (stall->attempts == 0)
        begin_stall(stall, now);
    stall->lasted = now - stall->since;
    stall->untold.until = now;
    stall->untold.peer = wait->attempt.local_work ? LP_NO_RANK : wait->attempt.peer;
    unsigned earlier_attempts = stall->attempts;
    stall->attempts += stall->attempts < UINT_MAX;
    struct lp_backoff *backoff = wait->waiter->backoff;
    if (backoff &&
        lp_backoff_wait(backoff, stall->lasted, earlier_attempts, wait->attempt.peer_is_reading)) {
        if (backoff->crowding > 1 || stall->lasted >= spin_only_seconds)
            tell_pause(wait, lp_now());
        return LPCOLL_PENDING;
    }

    tell_pause(wait, now);
    struct pollfd only_doorbell;
    struct lp_events events = {room ? room : &only_doorbell, 0};
    lpcoll_result result = arm_and_sleep(wait, &events);
    if (wait->ops->disarm)
        wait->ops->disarm(wait->context, &events);
    return result;
}

lpcoll_result lp_wait(struct lp_waiter *waiter, const struct lp_wait_ops *ops, void *context,
                      struct pollfd *events)
{
    struct wait wait;
    wait.waiter = waiter;
    wait.ops = ops;
    wait.context = context;
    wait.until = wait.stall.began = 0;
    wait.stall.attempts = 0;
    for (unsigned steps = 0;;) {
        lpcoll_result result = attempt(&wait);
        if (result == LPCOLL_PENDING && !wait.attempt.progressed)
            result = pause_stalled(&wait, events);
        if (result != LPCOLL_PENDING || wait.attempt.progressed)
            end_stall(&wait);
        if (result != LPCOLL_PENDING)
            return result;
        if ((steps > 1 || wait.until > 0) && seconds_left(&wait) == 0)
            return LPCOLL_PENDING;
        if (!wait.attempt.progressed)
            continue;
        bool is_check_due = ++steps % ATTEMPTS_BETWEEN_CHECKS == 0;
        if (waiter->signature && (is_check_due || wait.stall.began > 0))
            lp_monitor_note_progress(waiter->monitor);
        wait.stall.began = 0;
        if (is_check_due) {
            LP_TRY(check_news(&wait, 0));
            LP_TRY(lp_waiter_check_interrupt(waiter));
        }
    }
}

/* ---- Failing ---- */

struct inquiry {
    struct lp_monitor *monitor;
    double deadline;
};

static lpcoll_result keep_inquiring(const struct inquiry *inquiry, struct lp_attempt *attempt)
{
    attempt->untimed = true;
    attempt->poll_seconds = LP_INTERRUPT_SECONDS;
    double extra = lp_monitor_is_in_doubt(inquiry->monitor) ? verdict_seconds : 0;
    return lp_running_time() < inquiry->deadline + extra ? LPCOLL_PENDING : LPCOLL_SUCCESS;
}

static lpcoll_result hear_of_failure(void *context, struct lp_attempt *attempt)
{
    const struct inquiry *inquiry = context;
    LP_TRY(lp_monitor_check(inquiry->monitor, INFINITY));
    return keep_inquiring(inquiry, attempt);
}

lpcoll_result lp_waiter_fail(struct lp_waiter *waiter)
{
    struct lp_error error = *lp_error_last();
    bool foreign_frame = error.code == LPCOLL_ERROR_MISMATCH;
    if (foreign_frame)
        lp_monitor_ask(waiter->monitor);
    if (foreign_frame || error.code == LPCOLL_ERROR_PEER) {
        static const struct lp_wait_ops ops = {.attempt = hear_of_failure};
        double seconds = foreign_frame ? foreign_frame_seconds : broken_link_seconds;
        lp_wait(waiter, &ops, &(struct inquiry){waiter->monitor, lp_running_time() + seconds},
                NULL);
    }
    /* If the monitor has failed meanwhile, its error stands. */
    lp_error_raise(&error);
    return lp_monitor_fail(waiter->monitor);
}

static lpcoll_result await_loss(void *context, struct lp_attempt *attempt)
{
    const struct inquiry *inquiry = context;
    LP_TRY(lp_monitor_check_loss(inquiry->monitor));
    return keep_inquiring(inquiry, attempt);
}

lpcoll_result lp_rule_out_loss(struct lp_monitor *monitor)
{
    static const struct lp_wait_ops ops = {.attempt = await_loss};
    static const lpcoll_options defaults = LPCOLL_OPTIONS_INIT;
    struct lp_waiter waiter = {&defaults, .rank = LP_NO_RANK};
    return lp_wait(&waiter, &ops,
                   &(struct inquiry){monitor, lp_running_time() + loss_notice_seconds}, NULL);
}
