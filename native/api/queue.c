#include "api/queue.h"

#include <math.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "control/wait.h"

void lp_queue_init(struct lp_queue *queue, struct lp_engine *engine, struct lp_p2p *p2p)
{
    *queue = (struct lp_queue){
        .engine = engine,
        .p2p = p2p,
        .fork_generation = lp_fork_generation(),
        .latest = {.size = sizeof(lpcoll_stats), .algorithm = "none", .transport = "none"},
    };
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->work, NULL);
    lp_cond_init(&queue->finished);
    TAILQ_INIT(&queue->waiting);
    TAILQ_INIT(&queue->failed);
}

bool lp_queue_is_inherited(const struct lp_queue *queue)
{
    return queue->fork_generation != lp_fork_generation();
}

static lpcoll_result refuse_child(void)
{
    return lp_fail_argument("a communicator works only in the process that created it, not in "
                            "the child of a fork");
}

/* ---- Running; these need the lock ---- */

static bool is_idle(const struct lp_queue *queue)
{
    return !queue->running && TAILQ_EMPTY(&queue->waiting);
}

/* As when a signal handler runs within a call's `interrupted` callback. */
static bool is_inside_call(const struct lp_queue *queue)
{
    return queue->running && pthread_equal(queue->runner, pthread_self());
}

static bool is_drained(const struct lp_queue *queue)
{
    return is_idle(queue) && queue->p2p_count == 0;
}

static void publish_failures(struct lp_queue *queue)
{
    for (lpcoll_request *request; (request = TAILQ_FIRST(&queue->failed));) {
        TAILQ_REMOVE(&queue->failed, request, link);
        atomic_store_explicit(&request->result, request->error.code, memory_order_release);
    }
}

/* Where every call finishes. A failure, which is this thread's latest error, ends all other calls
 * too, and is told only when they have. So whoever sees an error has all their memory back. */
static void finish(struct lp_queue *queue, lpcoll_request *request, lpcoll_result result)
{
    bool is_awaited = request->is_awaited; /* once it has its result, it may be freed */
    if (request->is_p2p)
        queue->p2p_count--;
    else
        queue->running = false;
    if (result == LPCOLL_SUCCESS) {
        if (!request->is_p2p)
            queue->latest = request->stats;
        atomic_store_explicit(&request->result, result, memory_order_release);
    } else {
        request->error = *lp_error_last();
        TAILQ_INSERT_TAIL(&queue->failed, request, link);
    }
    if (is_drained(queue))
        publish_failures(queue);
    if (is_awaited || is_drained(queue))
        pthread_cond_broadcast(&queue->finished);
}

/* False if this thread is itself inside the call that it would wait for. */
static bool abort_and_drain(struct lp_queue *queue, const char *why)
{
    atomic_store(&queue->cancelled, true);
    lp_fail(LPCOLL_ERROR_ABORTED, queue->engine->rank, "%s", why);
    lp_monitor_fail(queue->engine->monitor);
    if (is_inside_call(queue))
        return false;
    while (!is_drained(queue))
        pthread_cond_wait(&queue->finished, &queue->lock);
    return true;
}

static lpcoll_result check_usable(const struct lp_queue *queue)
{
    if (queue->closed && queue->has_grown)
        return lp_fail_argument("the communicator is closed; use the one that grow returned");
    if (queue->closed)
        return lp_fail_argument("the communicator is closed; %s",
                                queue->seized
                                    ? "use the one that shrink returned, or create a new one"
                                    : "create a new one");
    if (is_inside_call(queue))
        return lp_fail_argument("a call cannot start inside another, as from a signal handler; set "
                                "a flag there and start it afterwards");
    return LPCOLL_SUCCESS;
}

static void run(struct lp_queue *queue, lpcoll_request *request, bool on_callers_thread)
{
    queue->running = true;
    queue->runner = pthread_self();
    pthread_mutex_unlock(&queue->lock);
    lpcoll_result result =
        lp_engine_run(queue->engine, &request->call, on_callers_thread, &request->stats);
    pthread_mutex_lock(&queue->lock);
    finish(queue, request, result);
    if (!TAILQ_EMPTY(&queue->waiting))
        pthread_cond_signal(&queue->work);
}

static void *work(void *argument)
{
    struct lp_queue *queue = argument;
    pthread_mutex_lock(&queue->lock);
    while (!queue->closed || !TAILQ_EMPTY(&queue->waiting)) {
        lpcoll_request *request = TAILQ_FIRST(&queue->waiting);
        if (!request || queue->running) {
            pthread_cond_wait(&queue->work, &queue->lock);
            continue;
        }
        TAILQ_REMOVE(&queue->waiting, request, link);
        run(queue, request, false);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static lpcoll_result enqueue(struct lp_queue *queue, lpcoll_request *request)
{
    if (!queue->has_worker &&
        lp_thread_start(&queue->worker, "lpcoll-worker", work, queue) != LPCOLL_SUCCESS)
        return lp_monitor_fail(queue->engine->monitor);
    queue->has_worker = true;
    TAILQ_INSERT_TAIL(&queue->waiting, request, link);
    pthread_cond_signal(&queue->work);
    return LPCOLL_SUCCESS;
}

static void admit_p2p(struct lp_queue *queue, lpcoll_request *request, bool blocking)
{
    const struct lp_p2p_request *p2p = &request->p2p;
    request->timer.message = (struct lp_traced_message){0, p2p->sends, p2p->peer, p2p->tag,
                                                        lp_p2p_request_bytes_left(p2p)};
    lp_message_timer_start(&request->timer, &queue->engine->telemetry, blocking);
    queue->p2p_count++;
}

static lpcoll_result start(struct lp_queue *queue, lpcoll_request *request, bool blocking)
{
    LP_TRY(check_usable(queue));
    request->queue = queue;
    request->is_awaited = false;
    atomic_init(&request->result, LPCOLL_PENDING);
    if (request->is_p2p)
        admit_p2p(queue, request, blocking);
    else if (blocking && is_idle(queue))
        run(queue, request, true);
    else
        return enqueue(queue, request);
    return LPCOLL_SUCCESS;
}

/* ---- Submitting and waiting ---- */

void lp_queue_finish_p2p(void *context, struct lp_p2p_request *p2p, lpcoll_result result)
{
    struct lp_queue *queue = context;
    lpcoll_request *request = (lpcoll_request *)((char *)p2p - offsetof(lpcoll_request, p2p));
    request->stats = (lpcoll_stats){
        .size = sizeof request->stats,
        .algorithm = "direct",
        .transport = p2p->transport,
        .bytes_sent = p2p->sends ? p2p->moved : 0,
    };
    pthread_mutex_lock(&queue->lock);
    lp_message_timer_stop(&request->timer, &queue->engine->telemetry, p2p->peer,
                          result == LPCOLL_SUCCESS ? &request->stats : NULL);
    finish(queue, request, result);
    pthread_mutex_unlock(&queue->lock);
}

static void abort_for(struct lp_queue *queue, const char *why)
{
    pthread_mutex_lock(&queue->lock);
    abort_and_drain(queue, why);
    pthread_mutex_unlock(&queue->lock);
}

/* LPCOLL_PENDING if the time for an interrupt check comes before the request's end. */
static lpcoll_result await(struct lp_queue *queue, lpcoll_request *request)
{
    double until = lp_now() + LP_INTERRUPT_SECONDS;
    if (is_inside_call(queue)) { /* which cannot end before this wait does */
        publish_failures(queue);
        if (request->result == LPCOLL_PENDING && !request->is_p2p)
            return lp_fail_argument("a call cannot be awaited inside an earlier one, as from a "
                                    "signal handler; set a flag there and wait afterwards");
    }
    request->is_awaited = true;
    while (request->result == LPCOLL_PENDING) {
        if (!lp_cond_wait_until(&queue->finished, &queue->lock, until))
            return LPCOLL_PENDING;
    }
    return LPCOLL_SUCCESS;
}

/* The p2p thread finishes many a request in less time than it would take to wake this one. */
static void back_off(const struct lp_queue *queue, const lpcoll_request *request)
{
    static _Thread_local struct lp_backoff backoff;
    backoff.crowding = lp_p2p_crowding(queue->engine);
    double since = lp_now();
    for (unsigned attempt = 0; request->result == LPCOLL_PENDING; attempt++) {
        if (!lp_backoff_wait(&backoff, lp_now() - since, attempt, false))
            return;
    }
}

static lpcoll_result sleep_until_finished(struct lp_queue *queue, lpcoll_request *request)
{
    struct lp_waiter waiter = {&queue->engine->options, queue->engine->rank, .interruptible = true};
    lpcoll_result result = LPCOLL_PENDING;
    while (result == LPCOLL_PENDING) {
        if (lp_waiter_check_interrupt(&waiter) != LPCOLL_SUCCESS)
            abort_for(queue, lpcoll_last_error());
        pthread_mutex_lock(&queue->lock);
        result = await(queue, request);
        if (request->is_p2p && request->result == LPCOLL_PENDING)
            lp_message_timer_note_stall(&request->timer, &queue->engine->telemetry);
        pthread_mutex_unlock(&queue->lock);
    }
    return result;
}

/* For a call that another thread runs. */
static lpcoll_result wait_until_finished(struct lp_queue *queue, lpcoll_request *request)
{
    if (!request->is_p2p)
        return sleep_until_finished(queue, request);
    lp_message_timer_await(&request->timer);
    lp_p2p_begin_sleep(queue->p2p);
    back_off(queue, request);
    lpcoll_result result = sleep_until_finished(queue, request);
    lp_p2p_end_sleep(queue->p2p);
    return result;
}

static lpcoll_result wait_for_result(lpcoll_request *request)
{
    if (request->result == LPCOLL_PENDING)
        LP_TRY(wait_until_finished(request->queue, request));
    return request->result == LPCOLL_SUCCESS ? LPCOLL_SUCCESS : lp_error_raise(&request->error);
}

lpcoll_result lp_queue_check_usable(struct lp_queue *queue)
{
    if (lp_queue_is_inherited(queue))
        return refuse_child();
    pthread_mutex_lock(&queue->lock);
    lpcoll_result result = check_usable(queue);
    pthread_mutex_unlock(&queue->lock);
    return result;
}

lpcoll_result lp_queue_submit(struct lp_queue *queue, lpcoll_request *request, bool blocking)
{
    if (lp_queue_is_inherited(queue))
        return refuse_child();
    pthread_mutex_lock(&queue->lock);
    lpcoll_result result = start(queue, request, blocking);
    pthread_mutex_unlock(&queue->lock);
    LP_TRY(result);
    if (request->is_p2p) /* outside the lock, which is needed to finish a request */
        lp_p2p_start(queue->p2p, &request->p2p, blocking);
    return blocking ? wait_for_result(request) : LPCOLL_SUCCESS;
}

lpcoll_result lp_queue_wait(lpcoll_request *request)
{
    if (request->result == LPCOLL_PENDING) {
        if (lp_queue_is_inherited(request->queue))
            return refuse_child();
        if (request->is_p2p) {
            lp_message_timer_await(&request->timer);
            lp_p2p_serve(request->queue->p2p, &request->p2p);
        }
    }
    return wait_for_result(request);
}

lpcoll_result lp_queue_test(lpcoll_request *request)
{
    if (request->result == LPCOLL_PENDING && request->is_p2p &&
        !lp_queue_is_inherited(request->queue))
        lp_p2p_poll(request->queue->p2p, &request->p2p);
    return request->result == LPCOLL_PENDING ? LPCOLL_PENDING : wait_for_result(request);
}

lpcoll_stats lp_queue_latest(struct lp_queue *queue)
{
    if (lp_queue_is_inherited(queue))
        return queue->latest;
    pthread_mutex_lock(&queue->lock);
    lpcoll_stats stats = queue->latest;
    pthread_mutex_unlock(&queue->lock);
    return stats;
}

/* ---- Ending ---- */

void lp_queue_abort(struct lp_queue *queue)
{
    if (!lp_queue_is_inherited(queue))
        abort_for(queue, "the communicator was aborted");
}

lpcoll_result lp_queue_seize(struct lp_queue *queue)
{
    if (lp_queue_is_inherited(queue))
        return refuse_child();
    pthread_mutex_lock(&queue->lock);
    lpcoll_result result = check_usable(queue);
    if (result == LPCOLL_SUCCESS && queue->seized)
        result = lp_fail_argument("another thread is shrinking the communicator");
    if (result == LPCOLL_SUCCESS) {
        queue->seized = true;
        /* If a rank is known to be lost, that is what the others should hear. */
        lp_monitor_check(queue->engine->monitor, INFINITY);
        abort_and_drain(queue, "the communicator is being shrunk");
        result = check_usable(queue); /* the lock was free meanwhile */
    }
    if (result == LPCOLL_SUCCESS) {
        atomic_store(&queue->cancelled, false);
        queue->running = true;
        queue->runner = pthread_self();
    }
    pthread_mutex_unlock(&queue->lock);
    return result;
}

void lp_queue_release(struct lp_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->running = false;
    if (is_drained(queue))
        publish_failures(queue);
    pthread_cond_signal(&queue->work);
    pthread_cond_broadcast(&queue->finished);
    pthread_mutex_unlock(&queue->lock);
}

void lp_queue_note_growth(struct lp_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->has_grown = true;
    pthread_mutex_unlock(&queue->lock);
}

bool lp_queue_close(struct lp_queue *queue)
{
    if (lp_queue_is_inherited(queue))
        return false;
    pthread_mutex_lock(&queue->lock);
    bool drained =
        is_drained(queue) || abort_and_drain(queue, "the communicator was closed during a call");
    bool closes = drained && !queue->closed;
    queue->closed |= closes;
    pthread_cond_signal(&queue->work);
    pthread_mutex_unlock(&queue->lock);
    if (closes && queue->has_worker)
        pthread_join(queue->worker, NULL);
    return closes;
}

void lp_queue_destroy(struct lp_queue *queue)
{
    pthread_cond_destroy(&queue->finished);
    pthread_cond_destroy(&queue->work);
    pthread_mutex_destroy(&queue->lock);
}
