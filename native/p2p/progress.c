#include "p2p/progress.h"

#include <stdlib.h>

#include "base/clock.h"

enum { SENDS_FOR_EACH_PASS = 16 };

/* One caller's turn. */
struct caller {
    struct lp_p2p *p2p;
    const struct lp_p2p_request *request;
};

static struct lp_p2p_links *links_of(struct lp_p2p *p2p)
{
    return &p2p->server.matching.wire.links;
}

/* ---- Waiting ---- */

static lpcoll_result serve_request(void *context, struct lp_attempt *attempt)
{
    const struct caller *caller = context;
    struct lp_p2p_server *server = &caller->p2p->server;
    attempt->untimed = true;
    if (!lp_p2p_server_collect(server, true))
        return LPCOLL_SUCCESS;
    LP_TRY(lp_p2p_server_advance(server, caller->request, attempt));
    return caller->request->has_ended ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

static lpcoll_result arm(void *context, struct lp_events *events)
{
    return lp_p2p_links_arm(links_of(((struct caller *)context)->p2p), events);
}

static void disarm(void *context, const struct lp_events *events)
{
    lp_p2p_links_disarm(links_of(((struct caller *)context)->p2p), events);
}

static lpcoll_result make_pass(struct lp_p2p *p2p, const struct lp_p2p_request *request)
{
    return serve_request(&(struct caller){p2p, request}, &(struct lp_attempt){0});
}

static lpcoll_result wait_for(struct lp_p2p *p2p, const struct lp_p2p_request *request)
{
    static const struct lp_wait_ops ops = {.attempt = serve_request, .arm = arm, .disarm = disarm};
    if (p2p->leases.work_left_at > 0)
        lp_lease_note_wait(&p2p->leases, lp_now());
    if (request->has_ended)
        return LPCOLL_SUCCESS;
    return lp_wait(&p2p->waiter, &ops, &(struct caller){p2p, request}, p2p->events);
}

/* ---- Leaving ---- */

static bool is_failure(lpcoll_result result)
{
    return result != LPCOLL_SUCCESS && result != LPCOLL_PENDING;
}

static void leave(struct lp_p2p *p2p, lpcoll_result result, double lease_until, bool has_changed)
{
    if (is_failure(result)) {
        p2p->server.failure = *lp_error_last();
        lp_turn_add_reservations(&p2p->server.turn, 1);
    }
    lp_turn_leave(&p2p->server.turn, lease_until, has_changed);
}

/* A sleep would bring them, but a run of calls may never sleep. */
static lpcoll_result check_hang_ups(struct lp_p2p *p2p, double now)
{
    if (now < p2p->next_hang_up_check)
        return LPCOLL_SUCCESS;
    p2p->next_hang_up_check = now + LP_INTERRUPT_SECONDS;
    struct lp_events events = {p2p->events, 0};
    lpcoll_result result = lp_p2p_links_arm(links_of(p2p), &events);
    poll(events.at, events.count, 0);
    lp_p2p_links_disarm(links_of(p2p), &events);
    return result;
}

/* Callers earn a lease by doing the p2p thread's work. */
static void leave_with_lease(struct lp_p2p *p2p, const struct lp_p2p_request *request,
                             lpcoll_result result)
{
    const struct lp_matching *matching = &p2p->server.matching;
    double now = lp_now();
    p2p->sends_in_a_row = 0;
    double renewal = lp_lease_renewal(&p2p->leases, p2p->server.turn.lease_until, now,
                                      !lp_p2p_pending_first(&matching->pending));
    if (renewal > 0 && !is_failure(result))
        result = check_hang_ups(p2p, now);
    if (renewal > 0 && !is_failure(result))
        result = make_pass(p2p, request);
    leave(p2p, result, lp_lease_grant(&p2p->leases, renewal, matching->is_moving), true);
}

/* A send that ends at once has read nothing, and leaves that to whoever did before. But the gaps in
 * a run of them are too short for the p2p thread to get the turn, or a shared processor. */
static void leave_after_send(struct lp_p2p *p2p, const struct lp_p2p_request *request,
                             bool has_changed)
{
    struct lp_attempt attempt = {0};
    lpcoll_result result = LPCOLL_SUCCESS;
    if (++p2p->sends_in_a_row % SENDS_FOR_EACH_PASS == 0)
        result = serve_request(&(struct caller){p2p, request}, &attempt);
    leave(p2p, result, 0, has_changed || attempt.progressed || attempt.poll_seconds > 0);
}

/* ---- Calls ---- */

/* Where the transport allows it, peers then no longer wake the p2p thread. */
static void stop_listening(struct lp_p2p *p2p)
{
    lp_links_disarm(&links_of(p2p)->set);
}

/* False if the request is to be posted. */
static bool take_turn_to_start(struct lp_p2p *p2p, const struct lp_p2p_request *request,
                               bool blocking)
{
    struct lp_p2p_server *server = &p2p->server;
    if (lp_p2p_request_needs_thread(request) ||
        !lp_turn_take(&server->turn, blocking ? LP_TURN_CLAIM : LP_TURN_IF_FREE))
        return false;
    if (lp_p2p_server_collect(server, true)) /* this thread's earlier requests may be among them */
        return true;
    lp_turn_leave(&server->turn, 0, false);
    return false;
}

void lp_p2p_start(struct lp_p2p *p2p, struct lp_p2p_request *request, bool blocking)
{
    if (!take_turn_to_start(p2p, request, blocking)) {
        lp_p2p_server_post(&p2p->server, request);
        return;
    }
    /* Or else a write may move others too. */
    bool is_alone = TAILQ_EMPTY(&p2p->server.collected) && !p2p->server.matching.is_moving &&
                    p2p->server.matching.sends.unsent == 0;
    lpcoll_result result = lp_p2p_server_start(&p2p->server, request);
    if (is_failure(result)) {
        leave(p2p, result, 0, true);
        return;
    }
    if (request->sends && request->has_ended) {
        leave_after_send(p2p, request, !is_alone);
        return;
    }
    stop_listening(p2p);
    if (blocking)
        leave_with_lease(p2p, request, wait_for(p2p, request));
    else if (!request->sends && lp_p2p_request_bytes_left(request) <= LP_P2P_EAGER_BYTES)
        leave_with_lease(p2p, request, result); /* its message can wait on the link */
    else
        leave(p2p, result,
              lp_lease_after_start(&p2p->leases, p2p->server.turn.lease_until, lp_now()), true);
}

void lp_p2p_serve(struct lp_p2p *p2p, const struct lp_p2p_request *request)
{
    if (!lp_turn_take(&p2p->server.turn, LP_TURN_CLAIM))
        return;
    stop_listening(p2p);
    leave_with_lease(p2p, request, wait_for(p2p, request));
}

/* It renews no lease, so that a loop of tests cannot keep the p2p thread from timing out. */
void lp_p2p_poll(struct lp_p2p *p2p, const struct lp_p2p_request *request)
{
    if (lp_turn_take(&p2p->server.turn, LP_TURN_IF_LEASED))
        leave(p2p, make_pass(p2p, request), 0, true);
}

/* ---- Set-up ---- */

lpcoll_result lp_p2p_open(struct lp_p2p *p2p, const struct lp_engine *engine,
                          struct lp_p2p_listener listener)
{
    if (engine->topology.size == 1) /* a mistake should not wait for the big run */
        return lp_p2p_read_early_bytes(&(uint64_t){0});
    p2p->backoff.crowding = engine->backoff.crowding;
    p2p->waiter =
        (struct lp_waiter){&engine->options, engine->rank, .monitor = engine->monitor,
                           .backoff = &p2p->backoff, .longest_seconds = LP_INTERRUPT_SECONDS};
    LP_TRY(lp_p2p_server_init(&p2p->server, engine, listener));
    p2p->events = lp_p2p_links_allocate_events(links_of(p2p));
    if (!p2p->events)
        return LPCOLL_ERROR_SYSTEM;
    return lp_p2p_thread_start(&p2p->thread, &p2p->server);
}

static bool was_opened(const struct lp_p2p *p2p)
{
    return p2p->waiter.options != NULL;
}

void lp_p2p_close(struct lp_p2p *p2p)
{
    if (!was_opened(p2p))
        return;
    lp_p2p_thread_stop(&p2p->thread);
    lp_p2p_server_close(&p2p->server);
    free(p2p->events);
}

void lp_p2p_destroy(struct lp_p2p *p2p)
{
    if (was_opened(p2p))
        lp_p2p_server_destroy(&p2p->server);
}
