#include "cuda/wait.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/util.h"

/* A piece's copy or kernel takes less than the spin. After it, a nap is a small share of the time
 * already spent. */
static const double spin_seconds = 100e-6;
static const double nap_share = 1.0 / 16;
static const double longest_nap_seconds = 1e-3;
static const double drain_seconds = 10;

static void pause_after(double waited)
{
    if (waited < spin_seconds)
        return;
    struct timespec nap = {0, (long)(1e9 * LP_MIN(waited * nap_share, longest_nap_seconds))};
    nanosleep(&nap, NULL);
}

static lpcoll_result check_deadline(struct lp_cuda_patience patience, const char *awaited,
                                    double waited, bool *warned)
{
    double timeout = patience.options->timeout;
    if (waited < (*warned ? timeout : lp_warning_seconds(timeout)))
        return LPCOLL_SUCCESS;
    const struct lp_watch *watch = patience.watch;
    char wait[256];
    if (watch)
        snprintf(wait, sizeof wait, "rank %d has waited %.1f s in call %" PRIu64 " for %s",
                 watch->rank, waited, watch->signature->call, awaited);
    else
        snprintf(wait, sizeof wait, "this rank has waited %.1f s for %s", waited, awaited);
    if (*warned)
        return lp_fail(LPCOLL_ERROR_TIMEOUT, watch ? watch->rank : LP_NO_RANK, "timed out: %s",
                       wait);
    *warned = true;
    lp_log(patience.options, LPCOLL_LOG_WARNING, "%s; the timeout is %g s", wait, timeout);
    return LPCOLL_SUCCESS;
}

static lpcoll_result check_news(struct lp_cuda_patience patience, double waited,
                                double *next_interrupt_check)
{
    if (patience.watch)
        return lp_watch_check(patience.watch);
    if (patience.p2p_monitor)
        return lp_monitor_check_p2p(patience.p2p_monitor, 0);
    const lpcoll_options *options = patience.options;
    if (!options->interrupted || waited < *next_interrupt_check)
        return LPCOLL_SUCCESS;
    *next_interrupt_check = waited + LP_INTERRUPT_SECONDS;
    return options->interrupted(options->context)
               ? lp_fail(LPCOLL_ERROR_ABORTED, LP_NO_RANK, "the call was interrupted")
               : LPCOLL_SUCCESS;
}

/* For the event or, if there is none, the stream. */
static lpcoll_result await(lp_cu_event event, lp_cu_stream stream, struct lp_cuda_patience patience,
                           const char *awaited)
{
    bool warned = false;
    double next_interrupt_check = LP_INTERRUPT_SECONDS;
    for (double start = lp_now();;) {
        lp_cu_status status = event ? lp_cu.event_query(event) : lp_cu.stream_query(stream);
        if (status != LP_CUDA_ERROR_NOT_READY)
            return lp_cu_check(status, "finish the work on the GPU");
        double waited = lp_now() - start;
        LP_TRY(check_news(patience, waited, &next_interrupt_check));
        LP_TRY(check_deadline(patience, awaited, waited, &warned));
        pause_after(waited);
    }
}

lpcoll_result lp_cuda_await_event(lp_cu_event event, struct lp_cuda_patience patience,
                                  const char *awaited)
{
    return await(event, NULL, patience, awaited);
}

lpcoll_result lp_cuda_await_stream(lp_cu_stream stream, struct lp_cuda_patience patience,
                                   const char *awaited)
{
    return await(NULL, stream, patience, awaited);
}

bool lp_cuda_drain_stream(lp_cu_stream stream)
{
    for (double start = lp_now(); lp_cu.stream_query(stream) == LP_CUDA_ERROR_NOT_READY;) {
        double waited = lp_now() - start;
        if (waited >= drain_seconds)
            return false;
        pause_after(waited);
    }
    return true;
}
