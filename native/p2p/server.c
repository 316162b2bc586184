#include "p2p/server.h"

#include <math.h>

#include "base/fd.h"

/* ---- Requests come and go ---- */

static void on_finished(void *context, struct lp_p2p_request *request, lpcoll_result result)
{
    struct lp_p2p_server *server = context;
    if (lp_p2p_request_needs_thread(request))
        lp_turn_add_reservations(&server->turn, -1);
    request->has_ended = true;
    server->has_progressed = true;
    server->listener.finished(server->listener.context, request, result);
}

void lp_p2p_server_post(struct lp_p2p_server *server, struct lp_p2p_request *request)
{
    if (lp_p2p_request_needs_thread(request))
        lp_turn_add_reservations(&server->turn, 1);
    pthread_mutex_lock(&server->lock);
    if (TAILQ_EMPTY(&server->posted)) {
        atomic_store(&server->has_posted, true);
        lp_doorbell_ring(server->turn.doorbell);
    }
    TAILQ_INSERT_TAIL(&server->posted, request, link);
    pthread_mutex_unlock(&server->lock);
}

bool lp_p2p_server_collect(struct lp_p2p_server *server, bool is_caller)
{
    if (!atomic_load(&server->has_posted))
        return !is_caller || !lp_turn_is_reserved(&server->turn);
    pthread_mutex_lock(&server->lock);
    bool may_collect = !is_caller || !lp_turn_is_reserved(&server->turn);
    if (may_collect) {
        TAILQ_CONCAT(&server->collected, &server->posted, link);
        atomic_store(&server->has_posted, false);
    }
    pthread_mutex_unlock(&server->lock);
    return may_collect;
}

static struct lp_p2p_request *next_collected(struct lp_p2p_server *server)
{
    struct lp_p2p_request *request = TAILQ_FIRST(&server->collected);
    if (request)
        TAILQ_REMOVE(&server->collected, request, link);
    return request;
}

void lp_p2p_server_refuse(struct lp_p2p_server *server)
{
    for (struct lp_p2p_request *request; (request = next_collected(server));)
        lp_p2p_pending_add(&server->matching.pending, request);
    lp_links_unpin(&server->matching.wire.links.set); /* no peer may read the arrays any more */
    lp_p2p_pending_fail(&server->matching.pending);
}

/* ---- Serving ---- */

/* After bad news, what is on its way may still arrive, but nothing new may leave. */
static lpcoll_result check_news(const struct lp_matching *matching)
{
    return lp_monitor_check_p2p(matching->engine->monitor,
                                matching->sends.unsent > 0 ? INFINITY : 0);
}

static lpcoll_result start_collected(struct lp_p2p_server *server, bool *progressed)
{
    struct lp_matching *matching = &server->matching;
    while (!TAILQ_EMPTY(&server->collected)) {
        LP_TRY(check_news(matching)); /* a receive may finish as it is posted */
        LP_TRY(lp_matching_post(matching, next_collected(server), progressed));
    }
    return lp_p2p_pending_first(&matching->pending) ? check_news(matching) : LPCOLL_SUCCESS;
}

lpcoll_result lp_p2p_server_start(struct lp_p2p_server *server, struct lp_p2p_request *request)
{
    TAILQ_INSERT_TAIL(&server->collected, request, link);
    LP_TRY(start_collected(server, &server->has_progressed));
    if (request->has_ended || request->peer == LPCOLL_ANY_RANK)
        return LPCOLL_SUCCESS;
    return lp_matching_write(&server->matching, request->peer, &server->has_progressed);
}

/* Only the p2p thread warns and times out, so a run of calls must not keep it away from a stall. */
static void note_overdue(struct lp_p2p_server *server)
{
    struct lp_p2p_stall stall = server->matching.longest_stall;
    const struct lp_monitor *monitor = server->matching.engine->monitor;
    bool is_overdue =
        stall.request && stall.seconds >= lp_warning_seconds(lp_monitor_timeout(monitor));
    if (is_overdue != server->is_overdue)
        lp_turn_add_reservations(&server->turn, is_overdue ? 1 : -1);
    server->is_overdue = is_overdue;
}

lpcoll_result lp_p2p_server_advance(struct lp_p2p_server *server,
                                    const struct lp_p2p_request *awaited,
                                    struct lp_attempt *attempt)
{
    struct lp_matching *matching = &server->matching;
    LP_TRY(start_collected(server, &attempt->progressed));
    LP_TRY(lp_matching_advance(matching, awaited, &attempt->progressed));
    server->has_progressed |= attempt->progressed;
    note_overdue(server);
    attempt->peer_is_reading = lp_links_are_read(&matching->wire.links.set);
    if (matching->wire.links.set.negotiations > 0)
        attempt->poll_seconds = LP_INTERRUPT_SECONDS;
    if (matching->pending.awaiting_stream_count > 0)
        attempt->poll_seconds = LP_LOCAL_POLL_SECONDS;
    return LPCOLL_SUCCESS;
}

/* ---- Set-up ---- */

lpcoll_result lp_p2p_server_init(struct lp_p2p_server *server, const struct lp_engine *engine,
                                 struct lp_p2p_listener listener)
{
    server->listener = listener;
    pthread_mutex_init(&server->lock, NULL);
    TAILQ_INIT(&server->posted);
    TAILQ_INIT(&server->collected);
    LP_TRY(lp_turn_init(&server->turn, lp_monitor_doorbell(engine->monitor, LP_P2P_CHANNEL)));
    return lp_matching_init(&server->matching, engine,
                            (struct lp_p2p_listener){on_finished, server});
}

void lp_p2p_server_close(struct lp_p2p_server *server)
{
    lp_turn_close(&server->turn);
    if (server->matching.engine)
        lp_matching_close(&server->matching);
}

void lp_p2p_server_destroy(struct lp_p2p_server *server)
{
    pthread_mutex_destroy(&server->lock);
    lp_turn_destroy(&server->turn);
}
