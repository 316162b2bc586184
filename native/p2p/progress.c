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

static int doorbell_of(const struct lp_mailbox *mailbox)
{
    return lp_monitor_doorbell(mailbox->exchange.queue->engine->monitor, LP_MAIL_CHANNEL);
}

void lp_mailbox_post(struct lp_mailbox *mailbox, lpcoll_request *request)
{
    pthread_mutex_lock(&mailbox->lock);
    TAILQ_INSERT_TAIL(&mailbox->posted, request, link);
    lp_doorbell_ring(doorbell_of(mailbox));
    pthread_mutex_unlock(&mailbox->lock);
}

/* False once it is time to stop. */
static bool collect(struct lp_mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    TAILQ_CONCAT(&mailbox->exchange.letters, &mailbox->posted, link);
    bool stopping = mailbox->stopping;
    pthread_mutex_unlock(&mailbox->lock);
    return !stopping;
}

/* The time for which letters have been waiting and nothing has moved. Collectives count: a receive
 * may wait for a whole job, as long as the job goes on. */
struct stall {
    double since;       /* 0 while there is none */
    double alone_since; /* 0 while another rank may be left */
    uint64_t call;      /* the first unfinished collective when it began */
    bool warned;
};

/* A receive from one rank learns from its line that the rank has left. One from any rank has none.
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

static bool has_unsent_letter(const struct lp_exchange *exchange)
{
    const lpcoll_request *request = NULL;
    TAILQ_FOREACH (request, &exchange->letters, link) {
        if (request->letter.sends && request->letter.phase == LP_LETTER_NEW)
            return true;
    }
    return false;
}

/* For how long to sleep. Nothing rings when a GPU's stream moves on. */
static int patience_of(const struct lp_exchange *exchange)
{
    const lpcoll_request *request = NULL;
    TAILQ_FOREACH (request, &exchange->letters, link) {
        if (lp_letter_awaits_stream(&request->letter))
            return STREAM_TICK_MILLISECONDS;
    }
    return TAILQ_EMPTY(&exchange->letters) ? FOR_EVER : TICK_MILLISECONDS;
}

static lpcoll_result check_deadline(const struct lp_exchange *exchange, struct stall *stall)
{
    const struct lp_engine *engine = exchange->queue->engine;
    const lpcoll_options *options = &engine->options;
    uint64_t call = lp_monitor_first_unfinished(engine->monitor);
    if (stall->since == 0 || stall->call != call)
        *stall = (struct stall){.since = lp_now(), .call = call};
    double stalled_for = lp_now() - stall->since;
    /* After bad news, what is on its way may still arrive, but nothing new may leave. */
    LP_TRY(lp_monitor_check_mail(engine->monitor,
                                 has_unsent_letter(exchange) ? INFINITY : stalled_for));
    const struct lp_letter *oldest = &TAILQ_FIRST(&exchange->letters)->letter;
    if (oldest->peer == LPCOLL_ANY_RANK)
        LP_TRY(check_company(engine, stall));
    if (stalled_for < (stall->warned ? options->timeout : lp_warning_seconds(options->timeout)))
        return LPCOLL_SUCCESS;

    char peer[32] = "any rank";
    int culprit = lp_letter_awaits_stream(oldest) ? engine->rank : oldest->peer;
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

static lpcoll_result serve_once(struct lp_exchange *exchange, struct stall *stall)
{
    if (!TAILQ_EMPTY(&exchange->letters))
        LP_TRY(check_deadline(exchange, stall));
    bool progressed = false;
    LP_TRY(lp_exchange_advance(exchange, &progressed));
    if (!progressed) {
        LP_TRY(lp_lines_arm(&exchange->lines));
        LP_TRY(lp_exchange_advance(exchange, &progressed));
        lp_lines_sleep(&exchange->lines, progressed ? 0 : patience_of(exchange));
    }
    if (progressed || TAILQ_EMPTY(&exchange->letters))
        *stall = (struct stall){0};
    return LPCOLL_SUCCESS;
}

/* Fails every letter, now and from now on, with the error that ended the communicator. */
static void refuse_letters(struct lp_mailbox *mailbox)
{
    struct lp_exchange *exchange = &mailbox->exchange;
    struct lp_monitor *monitor = exchange->queue->engine->monitor;
    /* If the control links know of a failure, theirs is the better explanation. */
    if (lp_error_last()->code != LPCOLL_ERROR_MISMATCH)
        lp_monitor_rule_out_loss(monitor);
    lp_monitor_check_mail(monitor, INFINITY);
    lpcoll_result failure = lp_monitor_fail(monitor);
    lp_courier_close(&exchange->courier);
    struct pollfd doorbell = {doorbell_of(mailbox), POLLIN, 0};
    while (collect(mailbox)) {
        for (lpcoll_request *request; (request = TAILQ_FIRST(&exchange->letters));) {
            TAILQ_REMOVE(&exchange->letters, request, link);
            lp_parcel_drop(&request->letter.parcel);
            lp_queue_finish_letter(exchange->queue, request, failure);
        }
        poll(&doorbell, 1, FOR_EVER);
        lp_doorbell_clear(doorbell.fd);
    }
}

static void *serve(void *argument)
{
    struct lp_mailbox *mailbox = argument;
    struct stall stall = {0};
    while (collect(mailbox)) {
        if (serve_once(&mailbox->exchange, &stall) != LPCOLL_SUCCESS)
            refuse_letters(mailbox);
    }
    return NULL;
}

lpcoll_result lp_mailbox_start(struct lp_mailbox *mailbox, struct lp_queue *queue)
{
    if (queue->engine->topology.size == 1)
        return LPCOLL_SUCCESS;
    pthread_mutex_init(&mailbox->lock, NULL);
    TAILQ_INIT(&mailbox->posted);
    LP_TRY(lp_exchange_init(&mailbox->exchange, queue));
    LP_TRY(lp_thread_start(&mailbox->thread, "lpcoll-mail", serve, mailbox));
    mailbox->has_thread = true;
    return LPCOLL_SUCCESS;
}

void lp_mailbox_stop(struct lp_mailbox *mailbox)
{
    if (!mailbox->exchange.queue)
        return;
    if (mailbox->has_thread) {
        pthread_mutex_lock(&mailbox->lock);
        mailbox->stopping = true;
        lp_doorbell_ring(doorbell_of(mailbox));
        pthread_mutex_unlock(&mailbox->lock);
        pthread_join(mailbox->thread, NULL);
    }
    lp_exchange_close(&mailbox->exchange);
    pthread_mutex_destroy(&mailbox->lock);
}
