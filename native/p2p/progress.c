#include "p2p/progress.h"

#include <inttypes.h>
#include <math.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/thread.h"

static int doorbell_of(const struct lp_p2p *p2p)
{
    return lp_monitor_doorbell(p2p->matching.engine->monitor, LP_P2P_CHANNEL);
}

void lp_p2p_post(struct lp_p2p *p2p, struct lp_p2p_request *request)
{
    pthread_mutex_lock(&p2p->lock);
    if (TAILQ_EMPTY(&p2p->posted))
        lp_doorbell_ring(doorbell_of(p2p));
    TAILQ_INSERT_TAIL(&p2p->posted, request, link);
    pthread_mutex_unlock(&p2p->lock);
}

/* False once it is time to stop. */
static bool collect(struct lp_p2p *p2p)
{
    pthread_mutex_lock(&p2p->lock);
    TAILQ_CONCAT(&p2p->collected, &p2p->posted, link);
    bool stopping = p2p->stopping;
    pthread_mutex_unlock(&p2p->lock);
    return !stopping;
}

static struct lp_p2p_request *next_collected(struct lp_p2p *p2p)
{
    struct lp_p2p_request *request = TAILQ_FIRST(&p2p->collected);
    if (request)
        TAILQ_REMOVE(&p2p->collected, request, link);
    return request;
}

/* ---- Serving ---- */

struct server {
    struct lp_p2p *p2p;
    bool was_idle;
    uint64_t collectives; /* their progress, at the latest attempt */
    double warned_stall;  /* the start of the latest that got a warning */
};

/* A receive from one rank learns from its link that the rank has left. One from any rank has none.
 */
static lpcoll_result check_senders_remain(const struct lp_matching *matching)
{
    const struct lp_engine *engine = matching->engine;
    int broken = lp_p2p_links_find_broken(&matching->wire.links);
    if (broken != LP_NO_RANK)
        return lp_p2p_links_explain(&matching->wire.links, broken);
    /* A message may arrive long after its sender's goodbye. */
    if (!lp_monitor_is_alone(engine->monitor) || lp_p2p_links_are_open(&matching->wire.links))
        return LPCOLL_SUCCESS;
    int one_of_them = engine->rank == 0;
    return lp_fail(LPCOLL_ERROR_PEER, one_of_them,
                   "rank %d waits for a message, but all others have closed their communicators or "
                   "take no connections",
                   engine->rank);
}

/* The one to name in a warning or a timeout; NULL if none is pending. */
static const struct lp_p2p_request *awaited(const struct lp_matching *matching)
{
    const struct lp_p2p_request *stalled = matching->longest_stall.request;
    return stalled ? stalled : lp_p2p_pending_first(&matching->pending);
}

static void describe(void *context, char *text, size_t bytes)
{
    const struct lp_p2p_request *request = awaited(&((struct server *)context)->p2p->matching);
    snprintf(text, bytes, "a %s with tag %" PRId64, request->sends ? "send" : "recv", request->tag);
}

/* lp_wait times out only if nothing moves at all. But traffic with the others must not hide a peer
 * that has stopped in the middle of a message. */
static lpcoll_result check_stall(struct server *server, bool others_progressed)
{
    const struct lp_engine *engine = server->p2p->matching.engine;
    struct lp_p2p_stall stall = server->p2p->matching.longest_stall;
    double seconds = stall.request ? lp_running_time() - stall.since : 0;
    double timeout = lp_monitor_timeout(engine->monitor);
    bool warns = others_progressed && seconds >= lp_warning_seconds(timeout) &&
                 stall.since != server->warned_stall;
    if (!stall.request || (!warns && seconds < timeout))
        return LPCOLL_SUCCESS;

    char activity[64];
    char text[192];
    describe(server, activity, sizeof activity);
    snprintf(text, sizeof text, "rank %d has waited %.1f s in %s for rank %d", engine->rank,
             seconds, activity, stall.request->peer);
    if (seconds >= timeout)
        return lp_fail(LPCOLL_ERROR_TIMEOUT, stall.request->peer,
                       "timed out: %s; the timeout is %g s", text, timeout);
    server->warned_stall = stall.since;
    lp_log(&engine->options, LPCOLL_LOG_WARNING, "%s; the timeout is %g s", text, timeout);
    return LPCOLL_SUCCESS;
}

static lpcoll_result note_awaited(struct server *server, struct lp_attempt *attempt)
{
    const struct lp_matching *matching = &server->p2p->matching;
    const struct lp_p2p_request *request = awaited(matching);
    /* Collectives count as progress: a receive may wait for a whole job, as long as that goes on.
     */
    uint64_t collectives = lp_monitor_progress(matching->engine->monitor);
    attempt->progressed |= request && (server->was_idle || collectives != server->collectives);
    attempt->untimed = server->was_idle = !request;
    server->collectives = collectives;
    if (matching->wire.links.set.negotiations > 0)
        attempt->poll_seconds = LP_INTERRUPT_SECONDS;
    if (!request)
        return LPCOLL_SUCCESS;

    attempt->peer = request->peer == LPCOLL_ANY_RANK ? LP_NO_RANK : request->peer;
    if (!matching->longest_stall.request && lp_p2p_request_awaits_stream(request))
        attempt->local_work = "the work on its CUDA stream";
    if (matching->pending.awaiting_stream_count > 0)
        attempt->poll_seconds = LP_LOCAL_POLL_SECONDS;
    LP_TRY(check_stall(server, attempt->progressed));
    if (attempt->progressed || TAILQ_EMPTY(&matching->pending.from_any))
        return LPCOLL_SUCCESS;
    return check_senders_remain(matching);
}

/* After bad news, what is on its way may still arrive, but nothing new may leave. */
static lpcoll_result check_news(const struct lp_matching *matching)
{
    return lp_monitor_check_p2p(matching->engine->monitor,
                                matching->sends.unsent > 0 ? INFINITY : 0);
}

static lpcoll_result serve_requests(void *context, struct lp_attempt *attempt)
{
    struct server *server = context;
    struct lp_p2p *p2p = server->p2p;
    struct lp_matching *matching = &p2p->matching;
    if (!collect(p2p))
        return LPCOLL_SUCCESS;
    while (!TAILQ_EMPTY(&p2p->collected)) {
        LP_TRY(check_news(matching)); /* a receive may finish as it is posted */
        LP_TRY(lp_matching_post(matching, next_collected(p2p), &attempt->progressed));
    }
    if (lp_p2p_pending_first(&matching->pending))
        LP_TRY(check_news(matching));
    LP_TRY(lp_matching_advance(matching, &attempt->progressed));
    LP_TRY(note_awaited(server, attempt));
    return LPCOLL_PENDING;
}

static lpcoll_result arm(void *context, struct lp_events *events)
{
    return lp_p2p_links_arm(&((struct server *)context)->p2p->matching.wire.links, events);
}

static void disarm(void *context, const struct lp_events *events)
{
    lp_p2p_links_disarm(&((struct server *)context)->p2p->matching.wire.links, events);
}

/* ---- After a failure ---- */

/* Ends the communicator, and leaves the error that ended it as this thread's latest. */
static void fail(struct lp_matching *matching)
{
    struct lp_monitor *monitor = matching->engine->monitor;
    /* If the control links know of a failure, theirs is the better explanation. */
    if (lp_error_last()->code != LPCOLL_ERROR_MISMATCH)
        lp_rule_out_loss(monitor);
    lp_monitor_check_p2p(monitor, INFINITY);
    lp_monitor_fail(monitor);
}

static lpcoll_result refuse_requests(void *context, struct lp_attempt *attempt)
{
    struct lp_p2p *p2p = context;
    struct lp_matching *matching = &p2p->matching;
    if (!collect(p2p))
        return LPCOLL_SUCCESS;
    for (struct lp_p2p_request *request; (request = next_collected(p2p));)
        lp_p2p_pending_add(&matching->pending, request);
    lp_p2p_pending_fail(&matching->pending);
    attempt->untimed = true;
    return LPCOLL_PENDING;
}

/* ---- The thread ---- */

static void *serve(void *argument)
{
    static const struct lp_wait_ops serving = {serve_requests, arm, disarm, describe};
    static const struct lp_wait_ops refusing = {.attempt = refuse_requests};
    struct lp_p2p *p2p = argument;
    struct lp_matching *matching = &p2p->matching;
    struct server server = {p2p, .was_idle = true};
    if (lp_wait(&matching->waiter, &serving, &server, matching->wire.links.events) !=
        LPCOLL_SUCCESS) {
        fail(matching);
        lp_wait(&matching->waiter, &refusing, p2p, NULL);
    }
    return NULL;
}

lpcoll_result lp_p2p_start(struct lp_p2p *p2p, const struct lp_engine *engine,
                           struct lp_p2p_listener listener)
{
    if (engine->topology.size == 1) /* a mistake should not wait for the big run */
        return lp_p2p_read_early_bytes(&(uint64_t){0});
    pthread_mutex_init(&p2p->lock, NULL);
    TAILQ_INIT(&p2p->posted);
    TAILQ_INIT(&p2p->collected);
    LP_TRY(lp_matching_init(&p2p->matching, engine, listener));
    LP_TRY(lp_thread_start(&p2p->thread, "lpcoll-p2p", serve, p2p));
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
