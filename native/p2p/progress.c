#include "p2p/progress.h"

#include <inttypes.h>
#include <math.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/thread.h"

enum { TICK_MILLISECONDS = 100, STREAM_TICK_MILLISECONDS = 1, FOR_EVER = -1 };

/* A message may arrive after its sender's goodbye. */
static const double last_words_seconds = 1.0;

static int doorbell_of(const struct lp_p2p *p2p)
{
    return lp_monitor_doorbell(p2p->matching.engine->monitor, LP_P2P_CHANNEL);
}

void lp_p2p_post(struct lp_p2p *p2p, struct lp_p2p_request *request)
{
    pthread_mutex_lock(&p2p->lock);
    TAILQ_INSERT_TAIL(&p2p->posted, request, link);
    lp_doorbell_ring(doorbell_of(p2p));
    pthread_mutex_unlock(&p2p->lock);
}

/* False once it is time to stop. */
static bool collect(struct lp_p2p *p2p)
{
    pthread_mutex_lock(&p2p->lock);
    TAILQ_CONCAT(&p2p->matching.requests, &p2p->posted, link);
    bool stopping = p2p->stopping;
    pthread_mutex_unlock(&p2p->lock);
    return !stopping;
}

/* The time for which requests have been waiting and nothing has moved. Collectives count: a receive
 * may wait for a whole job, as long as the job goes on. */
struct stall {
    double since;       /* 0 while there is none */
    double alone_since; /* 0 while another rank may be left */
    uint64_t call;      /* the first unfinished collective when it began */
    bool warned;
};

/* A receive from one rank learns from its link that the rank has left. One from any rank has none.
 */
static lpcoll_result check_company(const struct lp_engine *engine, struct stall *stall)
{
    if (stall->alone_since == 0 && lp_monitor_is_alone(engine->monitor))
        stall->alone_since = lp_now();
    if (stall->alone_since == 0 || lp_now() - stall->alone_since < last_words_seconds)
        return LPCOLL_SUCCESS;
    int one_of_them = engine->rank == 0;
    return lp_fail(LPCOLL_ERROR_PEER, one_of_them,
                   "rank %d waits for a message, but all others have closed their communicators",
                   engine->rank);
}

static bool has_unsent_request(const struct lp_matching *matching)
{
    const struct lp_p2p_request *request = NULL;
    TAILQ_FOREACH (request, &matching->requests, link) {
        if (request->sends && request->phase == LP_P2P_NEW)
            return true;
    }
    return false;
}

/* For how long to sleep. Nothing rings when a GPU's stream moves on. */
static int patience_of(const struct lp_matching *matching)
{
    const struct lp_p2p_request *request = NULL;
    TAILQ_FOREACH (request, &matching->requests, link) {
        if (lp_p2p_request_awaits_stream(request))
            return STREAM_TICK_MILLISECONDS;
    }
    return TAILQ_EMPTY(&matching->requests) ? FOR_EVER : TICK_MILLISECONDS;
}

static lpcoll_result check_deadline(const struct lp_matching *matching, struct stall *stall)
{
    const struct lp_engine *engine = matching->engine;
    const lpcoll_options *options = &engine->options;
    uint64_t call = lp_monitor_first_unfinished(engine->monitor);
    if (stall->since == 0 || stall->call != call)
        *stall = (struct stall){.since = lp_now(), .call = call};
    double stalled_for = lp_now() - stall->since;
    /* After bad news, what is on its way may still arrive, but nothing new may leave. */
    LP_TRY(lp_monitor_check_p2p(engine->monitor,
                                has_unsent_request(matching) ? INFINITY : stalled_for));
    const struct lp_p2p_request *oldest = TAILQ_FIRST(&matching->requests);
    if (oldest->peer == LPCOLL_ANY_RANK)
        LP_TRY(check_company(engine, stall));
    if (stalled_for < (stall->warned ? options->timeout : lp_warning_seconds(options->timeout)))
        return LPCOLL_SUCCESS;

    char peer[32] = "any rank";
    int culprit = lp_p2p_request_awaits_stream(oldest) ? engine->rank : oldest->peer;
    if (culprit == engine->rank)
        snprintf(peer, sizeof peer, "the work on its CUDA stream");
    else if (culprit != LPCOLL_ANY_RANK)
        snprintf(peer, sizeof peer, "rank %d", oldest->peer);
    char wait[160];
    snprintf(wait, sizeof wait, "rank %d has waited %.1f s in a %s with tag %" PRId64 " for %s",
             engine->rank, stalled_for, oldest->sends ? "send" : "recv", oldest->tag, peer);
    if (stall->warned)
        return lp_fail(LPCOLL_ERROR_TIMEOUT, culprit, "timed out: %s", wait);
    stall->warned = true;
    lp_log(options, LPCOLL_LOG_WARNING, "%s; the timeout is %g s", wait, options->timeout);
    return LPCOLL_SUCCESS;
}

static lpcoll_result serve_once(struct lp_matching *matching, struct stall *stall)
{
    if (!TAILQ_EMPTY(&matching->requests))
        LP_TRY(check_deadline(matching, stall));
    bool progressed = false;
    LP_TRY(lp_matching_advance(matching, &progressed));
    if (!progressed) {
        LP_TRY(lp_p2p_links_arm(&matching->links));
        LP_TRY(lp_matching_advance(matching, &progressed));
        lp_p2p_links_sleep(&matching->links, progressed ? 0 : patience_of(matching));
    }
    if (progressed || TAILQ_EMPTY(&matching->requests))
        *stall = (struct stall){0};
    return LPCOLL_SUCCESS;
}

/* Fails every request, now and from now on, with the error that ended the communicator. */
static void refuse_requests(struct lp_p2p *p2p)
{
    struct lp_matching *matching = &p2p->matching;
    struct lp_monitor *monitor = matching->engine->monitor;
    /* If the control links know of a failure, theirs is the better explanation. */
    if (lp_error_last()->code != LPCOLL_ERROR_MISMATCH)
        lp_monitor_rule_out_loss(monitor);
    lp_monitor_check_p2p(monitor, INFINITY);
    lpcoll_result failure = lp_monitor_fail(monitor);
    lp_p2p_staging_close(&matching->staging);
    struct pollfd doorbell = {doorbell_of(p2p), POLLIN, 0};
    while (collect(p2p)) {
        for (struct lp_p2p_request *request; (request = TAILQ_FIRST(&matching->requests));) {
            TAILQ_REMOVE(&matching->requests, request, link);
            lp_p2p_array_drop(&request->array);
            matching->listener.finished(matching->listener.context, request, failure);
        }
        poll(&doorbell, 1, FOR_EVER);
        lp_doorbell_clear(doorbell.fd);
    }
}

static void *serve(void *argument)
{
    struct lp_p2p *p2p = argument;
    struct stall stall = {0};
    while (collect(p2p)) {
        if (serve_once(&p2p->matching, &stall) != LPCOLL_SUCCESS)
            refuse_requests(p2p);
    }
    return NULL;
}

lpcoll_result lp_p2p_start(struct lp_p2p *p2p, const struct lp_engine *engine,
                           struct lp_p2p_listener listener)
{
    if (engine->topology.size == 1)
        return LPCOLL_SUCCESS;
    pthread_mutex_init(&p2p->lock, NULL);
    TAILQ_INIT(&p2p->posted);
    LP_TRY(lp_matching_init(&p2p->matching, engine, listener));
    LP_TRY(lp_thread_start(&p2p->thread, "lpcoll-mail", serve, p2p));
    p2p->has_thread = true;
    return LPCOLL_SUCCESS;
}

void lp_p2p_stop(struct lp_p2p *p2p)
{
    if (!p2p->matching.engine)
        return;
    if (p2p->has_thread) {
        pthread_mutex_lock(&p2p->lock);
        p2p->stopping = true;
        lp_doorbell_ring(doorbell_of(p2p));
        pthread_mutex_unlock(&p2p->lock);
        pthread_join(p2p->thread, NULL);
    }
    lp_matching_close(&p2p->matching);
    pthread_mutex_destroy(&p2p->lock);
}
