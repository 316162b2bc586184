#include "control/wait.h"

#include <inttypes.h>
#include <math.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/util.h"

static const double question_seconds = 1.0;
static const double warning_seconds = 60.0;
static const double broken_link_seconds = 1.0;
static const double foreign_frame_seconds = 3.0;

double lp_warning_seconds(double timeout)
{
    return LP_MIN(warning_seconds, timeout / 2);
}

double lp_watch_stalled_for(struct lp_watch *watch)
{
    double now = lp_now();
    if (watch->stalled_since == 0) {
        watch->stalled_since = now;
        watch->next_question = 0;
        watch->warned = false;
        watch->suspect.rank = LP_NO_RANK;
    }
    return now - watch->stalled_since;
}

static lpcoll_result check_interrupt(struct lp_watch *watch)
{
    const lpcoll_options *options = watch->options;
    if (!watch->on_callers_thread || !options->interrupted)
        return LPCOLL_SUCCESS;
    double now = lp_now();
    if (now < watch->next_interrupt_check)
        return LPCOLL_SUCCESS;
    bool first = watch->next_interrupt_check == 0; /* short calls never pay for the callback */
    watch->next_interrupt_check = now + LP_INTERRUPT_SECONDS;
    if (!first && options->interrupted(options->context))
        return lp_fail(LPCOLL_ERROR_ABORTED, watch->rank, "the call was interrupted");
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_watch_check(struct lp_watch *watch)
{
    LP_TRY(lp_monitor_check(watch->monitor, 0));
    return check_interrupt(watch);
}

static void explain_stall(const struct lp_watch *watch, int awaited, double seconds,
                          struct lp_error *error)
{
    const char *why = "";
    error->rank = awaited;
    if (watch->suspect.rank != LP_NO_RANK) {
        error->rank = watch->suspect.rank;
        why = watch->suspect.silent ? ", which does not answer (stopped, or cut off)"
                                    : ", which has not made this call";
    }
    char call[256];
    lp_signature_describe(watch->signature, call, sizeof call);
    snprintf(error->message, sizeof error->message,
             "rank %d has waited %.1f s in call %" PRIu64 ", %s, for rank %d%s", watch->rank,
             seconds, watch->signature->call, call, error->rank, why);
}

static lpcoll_result check_deadline(struct lp_watch *watch, int awaited, double stalled_for)
{
    /* Even under a short timeout, several rounds of questions come before the warning. */
    double timeout = watch->options->timeout;
    double question_period = LP_MIN(question_seconds, timeout / 10);
    if (stalled_for >= LP_MAX(question_period, watch->next_question)) {
        watch->suspect = lp_monitor_ask(watch->monitor);
        watch->next_question = stalled_for + question_period;
    }

    struct lp_error error;
    if (!watch->warned && stalled_for >= lp_warning_seconds(timeout)) {
        watch->warned = true;
        explain_stall(watch, awaited, stalled_for, &error);
        lp_log(watch->options, LPCOLL_LOG_WARNING, "%s; the timeout is %g s", error.message,
               timeout);
    }
    if (stalled_for < timeout)
        return LPCOLL_SUCCESS;
    explain_stall(watch, awaited, stalled_for, &error);
    return lp_fail(LPCOLL_ERROR_TIMEOUT, error.rank, "timed out: %s", error.message);
}

static void doze(const struct lp_watch *watch, struct pollfd *events, size_t count)
{
    int doorbell = lp_monitor_doorbell(watch->monitor, LP_DATA_CHANNEL);
    events[count] = (struct pollfd){doorbell, POLLIN, 0};
    double seconds = LP_MIN(LP_INTERRUPT_SECONDS, watch->options->timeout / 20);
    if (poll(events, count + 1, (int)(1000 * seconds) + 1) > 0 && events[count].revents)
        lp_doorbell_clear(doorbell);
}

lpcoll_result lp_watch_sleep(struct lp_watch *watch, int awaited, struct pollfd *events,
                             size_t count)
{
    /* The checks come first, so that whatever arrives in the sleep counts before they do again. */
    double stalled_for = lp_watch_stalled_for(watch);
    LP_TRY(lp_monitor_check(watch->monitor, stalled_for));
    LP_TRY(check_interrupt(watch));
    LP_TRY(check_deadline(watch, awaited, stalled_for));
    doze(watch, events, count);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_watch_fail(struct lp_watch *watch)
{
    struct lp_error error = *lp_error_last();
    double patience = 0;
    if (error.code == LPCOLL_ERROR_PEER) {
        patience = broken_link_seconds;
    } else if (error.code == LPCOLL_ERROR_MISMATCH) {
        patience = foreign_frame_seconds;
        lp_monitor_ask(watch->monitor);
    }
    for (double deadline = lp_now() + patience; lp_now() < deadline;) {
        LP_TRY(lp_monitor_check(watch->monitor, INFINITY));
        if (check_interrupt(watch) != LPCOLL_SUCCESS)
            break;
        struct pollfd doorbell;
        doze(watch, &doorbell, 0);
    }
    lp_error_raise(&error);
    return lp_monitor_fail(watch->monitor);
}
