#include "p2p/thread.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/fd.h"
#include "base/log.h"
#include "base/thread.h"

/* ---- Deadlines ---- */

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
    const struct lp_p2p_thread *thread = context;
    const struct lp_p2p_request *request = awaited(&thread->server->matching);
    snprintf(text, bytes, "a %s with tag %" PRId64, request->sends ? "send" : "recv", request->tag);
}

/* lp_wait times out only if nothing moves at all. But traffic with the others must not hide a peer
 * that has stopped in the middle of a message. */
static lpcoll_result check_stall(struct lp_p2p_thread *thread, bool others_progressed)
{
    const struct lp_engine *engine = thread->server->matching.engine;
    struct lp_p2p_stall stall = thread->server->matching.longest_stall;
    double timeout = lp_monitor_timeout(engine->monitor);
    bool warns = others_progressed && stall.since != thread->warned_stall;
    if (!thread->server->is_overdue || (!warns && stall.seconds < timeout))
        return LPCOLL_SUCCESS;

    char activity[64];
    char text[192];
    describe(thread, activity, sizeof activity);
    snprintf(text, sizeof text, "rank %d has waited %.1f s in %s for rank %d", engine->rank,
             stall.seconds, activity, stall.request->peer);
    if (stall.seconds >= timeout)
        return lp_fail(LPCOLL_ERROR_TIMEOUT, stall.request->peer,
                       "timed out: %s; the timeout is %g s", text, timeout);
    thread->warned_stall = stall.since;
    lp_log(&engine->options, LPCOLL_LOG_WARNING, "%s; the timeout is %g s", text, timeout);
    return LPCOLL_SUCCESS;
}

static lpcoll_result note_awaited(struct lp_p2p_thread *thread, struct lp_attempt *attempt)
{
    struct lp_p2p_server *server = thread->server;
    const struct lp_matching *matching = &server->matching;
    const struct lp_p2p_request *request = awaited(matching);
    /* Collectives count as progress: a receive may wait for a whole job, as long as that goes on.
     */
    uint64_t collectives = lp_monitor_progress(matching->engine->monitor);
    attempt->progressed |= request && (thread->was_idle || server->has_progressed ||
                                       collectives != thread->collectives);
    attempt->untimed = thread->was_idle = !request;
    server->has_progressed = false;
    thread->collectives = collectives;
    if (!request)
        return LPCOLL_SUCCESS;

    attempt->peer = request->peer == LPCOLL_ANY_RANK ? LP_NO_RANK : request->peer;
    if (!matching->longest_stall.request && lp_p2p_request_awaits_stream(request))
        attempt->local_work = "the work on its CUDA stream";
    LP_TRY(check_stall(thread, attempt->progressed));
    if (attempt->progressed || TAILQ_EMPTY(&matching->pending.from_any))
        return LPCOLL_SUCCESS;
    return check_senders_remain(matching);
}

/* ---- Serving ---- */

static void release_turn(void *context)
{
    lp_turn_release(&((struct lp_p2p_thread *)context)->server->turn);
}

static void await_turn(void *context)
{
    lp_turn_await(&((struct lp_p2p_thread *)context)->server->turn);
}

static lpcoll_result serve_requests(void *context, struct lp_attempt *attempt)
{
    struct lp_p2p_thread *thread = context;
    struct lp_p2p_server *server = thread->server;
    if (atomic_load(&thread->is_stopping))
        return LPCOLL_SUCCESS;
    if (server->failure.code != LPCOLL_SUCCESS)
        return lp_error_raise(&server->failure);
    if (lp_turn_is_claimed(&server->turn)) {
        release_turn(thread);
        await_turn(thread);
        /* No sleep may follow, since the caller has undone what was armed. */
        attempt->progressed = attempt->untimed = true;
        return LPCOLL_PENDING;
    }
    lp_p2p_server_collect(server, false);
    LP_TRY(lp_p2p_server_advance(server, NULL, attempt));
    LP_TRY(note_awaited(thread, attempt));
    return LPCOLL_PENDING;
}

static lpcoll_result arm(void *context, struct lp_events *events)
{
    const struct lp_p2p_thread *thread = context;
    events->at[events->count++] = lp_turn_event(&thread->server->turn);
    return lp_p2p_links_arm(&thread->server->matching.wire.links, events);
}

static void disarm(void *context, const struct lp_events *events)
{
    const struct lp_p2p_thread *thread = context;
    lp_p2p_links_disarm(&thread->server->matching.wire.links, events);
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
    struct lp_p2p_thread *thread = context;
    if (atomic_load(&thread->is_stopping))
        return LPCOLL_SUCCESS;
    lp_p2p_server_collect(thread->server, false);
    lp_p2p_server_refuse(thread->server);
    attempt->untimed = true;
    return LPCOLL_PENDING;
}

/* ---- The thread ---- */

static void *serve(void *argument)
{
    static const struct lp_wait_ops serving = {
        serve_requests, arm, disarm, describe, .unlock = release_turn, .relock = await_turn};
    static const struct lp_wait_ops refusing = {.attempt = refuse_requests};
    struct lp_p2p_thread *thread = argument;
    struct lp_matching *matching = &thread->server->matching;
    if (lp_wait(&matching->waiter, &serving, thread, thread->events) != LPCOLL_SUCCESS) {
        lp_turn_add_reservations(&thread->server->turn, 1);
        fail(matching);
        lp_wait(&matching->waiter, &refusing, thread, NULL);
    }
    return NULL;
}

lpcoll_result lp_p2p_thread_start(struct lp_p2p_thread *thread, struct lp_p2p_server *server)
{
    *thread = (struct lp_p2p_thread){
        server, .events = lp_p2p_links_allocate_events(&server->matching.wire.links),
        .was_idle = true};
    if (!thread->events)
        return LPCOLL_ERROR_SYSTEM;
    LP_TRY(lp_thread_start(&thread->handle, "lpcoll-p2p", serve, thread));
    thread->is_running = true;
    return LPCOLL_SUCCESS;
}

/* The thread needs the turn to end, and keeps it. So this also outlasts a caller that has it. */
void lp_p2p_thread_stop(struct lp_p2p_thread *thread)
{
    if (thread->is_running) {
        atomic_store(&thread->is_stopping, true);
        lp_turn_add_reservations(&thread->server->turn, 1);
        lp_doorbell_ring(thread->server->turn.doorbell);
        pthread_join(thread->handle, NULL);
    }
    free(thread->events);
}
