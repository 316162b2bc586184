/* A newcomer's side of growing. grow.c has the members'. */
#include <string.h>

#include "api/comm.h"
#include "api/options.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/tls.h"
#include "bootstrap/join/application.h"
#include "control/wait.h"
#include "transport/table.h"

static const double dialling_poll_seconds = 0.02;
/* What is more than a job that is late is reported long before the usual warning. */
static const double early_warning_seconds = 3;
/* Members that have lost one of them in a grow give up the larger communicator within this time. */
static const double giving_up_seconds = 5;

struct join {
    lpcoll_options options;
    struct lp_application application;
    struct lp_port *port;
    struct lp_waiter waiter;
    double began; /* in running time, as the others */
    bool has_warned;

    /* Of the current attempt. */
    struct lp_place place;
    double deadline;
    enum lp_join_kind received;
    enum { NO_RENDEZVOUS, RENDEZVOUS_ENDED, RENDEZVOUS_HELD } rendezvous;
    struct lp_error interrupt; /* in the rendezvous */
    lpcoll_comm *comm;
    double abandoned_at, orphaned_at; /* by a rank, and by the sponsor; or 0 */
};

static lpcoll_result arm(void *context, struct lp_events *events)
{
    events->at[events->count++] = lp_join_event(&((struct join *)context)->application.link);
    return LPCOLL_SUCCESS;
}

/* Each wait keeps its own deadline. */
static lpcoll_result await(struct join *join, lpcoll_result (*attempt)(void *, struct lp_attempt *))
{
    struct pollfd events[2];
    return lp_wait(&join->waiter, &(struct lp_wait_ops){attempt, .arm = arm}, join, events);
}

static const char *sponsor_of(const struct join *join)
{
    return join->application.sponsor->endpoint.text;
}

/* ---- Waiting for a place ---- */

/* True if that is worth an early warning. */
static bool explain_wait(const struct join *join, char *text, size_t bytes)
{
    if (join->application.link.fd >= 0) {
        snprintf(text, bytes, "it waits at %s for the members to call grow", sponsor_of(join));
        return false;
    }
    char why[LP_MESSAGE_BYTES / 2];
    bool is_odd = lp_application_explain(&join->application, why, sizeof why);
    snprintf(text, bytes,
             "no member answers (%s); one does once it has called grow, or read its address", why);
    return is_odd;
}

static lpcoll_result check_deadline(struct join *join)
{
    double waited = lp_running_time() - join->began;
    double timeout = join->options.timeout;
    if (waited < LP_MIN(early_warning_seconds, timeout) || (join->has_warned && waited < timeout))
        return LPCOLL_PENDING;
    char why[LP_MESSAGE_BYTES];
    bool is_odd = explain_wait(join, why, sizeof why);
    if (waited >= timeout)
        return lp_fail(LPCOLL_ERROR_TIMEOUT, LP_NO_RANK,
                       "timed out: this process has not been admitted in %.1f s: %s", waited, why);
    if (is_odd || waited > lp_warning_seconds(timeout)) {
        join->has_warned = true;
        lp_log(&join->options, LPCOLL_LOG_WARNING,
               "this process has not been admitted in %.1f s: %s; the timeout is %g s", waited, why,
               timeout);
    }
    return LPCOLL_PENDING;
}

static bool read_place(const struct lp_rendezvous_reader *reader, struct lp_place *place)
{
    if (reader->header.body_bytes != sizeof *place)
        return false;
    memcpy(place, reader->body, sizeof *place);
    return place->members > 0 && place->rank >= place->members && place->size > place->rank &&
           place->size <= LPCOLL_MAX_RANKS && place->seconds > 0;
}

static lpcoll_result attempt_place(void *context, struct lp_attempt *attempt)
{
    struct join *join = context;
    struct lp_application *application = &join->application;
    enum lp_join_kind kind = lp_join_receive(&application->link, sizeof join->place);
    if (kind == LP_JOIN_PLACE && read_place(&application->link.reader, &join->place))
        return LPCOLL_SUCCESS;
    if (kind != 0)
        lp_join_close(&application->link);

    bool was_waiting = application->link.fd >= 0;
    LP_TRY(lp_application_advance(application));
    if (!was_waiting && application->link.fd >= 0)
        lp_log(&join->options, LPCOLL_LOG_INFO, "this process waits to join at %s",
               sponsor_of(join));
    attempt->untimed = true;
    attempt->longest_sleep = was_waiting ? LP_INTERRUPT_SECONDS : dialling_poll_seconds;
    return check_deadline(join);
}

/* ---- An attempt ---- */

/* Closes the link if no message comes in time. */
static lpcoll_result attempt_message(void *context, struct lp_attempt *attempt)
{
    struct join *join = context;
    struct lp_join_link *link = &join->application.link;
    join->received = lp_join_receive(link, (size_t)join->place.size * LP_PEER_INFO_BYTES);
    if (join->received == 0 && lp_running_time() > join->deadline)
        lp_join_close(link);
    attempt->untimed = true;
    return join->received != 0 || link->fd < 0 ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

static int allgather_through_sponsor(void *context, const void *mine, void *all, size_t bytes)
{
    struct join *join = context;
    struct lp_join_link *link = &join->application.link;
    join->rendezvous = RENDEZVOUS_ENDED;
    join->deadline = lp_running_time() + lp_attempt_seconds(join->place.seconds);
    lp_join_post(link, LP_JOIN_INFO, "", (struct lp_bytes){mine, bytes});
    if (await(join, attempt_message) != LPCOLL_SUCCESS) {
        join->interrupt = *lp_error_last();
        return 1;
    }
    size_t total = (size_t)join->place.size * bytes;
    if (join->received == LP_JOIN_PEERS && link->reader.header.body_bytes == total) {
        memcpy(all, link->reader.body, total);
        join->rendezvous = RENDEZVOUS_HELD;
        return 0;
    }
    if (join->received != LP_JOIN_POSTPONED)
        lp_join_close(link);
    return 1;
}

static bool is_any_member_left(const struct join *join)
{
    for (int rank = 0; rank < join->place.members; rank++) {
        if (!lp_monitor_has_ended(join->comm->engine.monitor, rank))
            return true;
    }
    return false;
}

/* Once it has said that it is ready, a newcomer may be a rank that the others count on. If its
 * sponsor does not tell, the others show it: unless they have admitted it, they close the larger
 * communicator. */
static lpcoll_result attempt_verdict(void *context, struct lp_attempt *attempt)
{
    struct join *join = context;
    struct lp_join_link *link = &join->application.link;
    join->received = lp_join_receive(link, 0);
    if (join->received != 0)
        return LPCOLL_SUCCESS;

    double now = lp_running_time();
    if (join->abandoned_at == 0 &&
        (lp_monitor_first_departure(join->comm->engine.monitor) != LP_NO_DEPARTURE ||
         !is_any_member_left(join)))
        join->abandoned_at = now;
    if (join->orphaned_at == 0 && link->fd < 0)
        join->orphaned_at = now;
    if (join->abandoned_at > 0 && (link->fd < 0 || now > join->abandoned_at + giving_up_seconds))
        return LPCOLL_SUCCESS;
    if (join->orphaned_at > 0 && now > join->orphaned_at + giving_up_seconds) {
        join->received = LP_JOIN_ADMITTED;
        return LPCOLL_SUCCESS;
    }
    attempt->untimed = true;
    return now > join->deadline + join->options.timeout ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

/* `failure` is that of this process's set-up, if any. */
static lpcoll_result report_and_hear_verdict(struct join *join, const struct lp_error *failure)
{
    struct lp_join_link *link = &join->application.link;
    lp_join_post(link, join->comm ? LP_JOIN_READY : LP_JOIN_FAILED, failure->message,
                 (struct lp_bytes){0});
    lp_log(&join->options, LPCOLL_LOG_INFO, "rank %d of %d awaits its admission", join->place.rank,
           join->place.size);
    join->deadline = lp_running_time() + lp_attempt_seconds(join->place.seconds);
    join->abandoned_at = join->orphaned_at = 0;
    LP_TRY(await(join, join->comm ? attempt_verdict : attempt_message));

    if (join->received == LP_JOIN_ADMITTED && join->comm)
        return LPCOLL_SUCCESS;
    if (join->received == LP_JOIN_REFUSED) {
        bool is_own =
            failure->code == LPCOLL_ERROR_MISMATCH || failure->code == LPCOLL_ERROR_SYSTEM;
        return lp_fail(is_own ? failure->code : LPCOLL_ERROR_PEER, LP_NO_RANK,
                       "cannot join at %s: the members have gone on without this process, which "
                       "was to be rank %d: %s",
                       sponsor_of(join), join->place.rank,
                       is_own ? failure->message : link->reader.header.text);
    }
    if (join->received != LP_JOIN_POSTPONED)
        lp_join_close(link);
    return LPCOLL_PENDING;
}

/* LPCOLL_PENDING if it has to wait for another place. */
static lpcoll_result take_place(struct join *join)
{
    const struct lp_place *place = &join->place;
    lp_application_pause(&join->application);
    lp_log(&join->options, LPCOLL_LOG_INFO, "this process is to be rank %d of %d", place->rank,
           place->size);
    join->rendezvous = NO_RENDEZVOUS;
    struct lp_error failure = {LPCOLL_SUCCESS, LP_NO_RANK, ""};
    if (lp_comm_create(place->rank, place->size, allgather_through_sponsor, join, &join->options,
                       (struct lp_setup){.timeout = place->seconds, .port = join->port},
                       &join->comm) != LPCOLL_SUCCESS)
        failure = *lp_error_last();
    if (join->interrupt.code != LPCOLL_SUCCESS)
        return lp_error_raise(&join->interrupt);
    if (join->rendezvous == NO_RENDEZVOUS || failure.code == LPCOLL_ERROR_ABORTED)
        return lp_error_raise(&failure);
    if (join->rendezvous == RENDEZVOUS_ENDED)
        return LPCOLL_PENDING;

    lpcoll_result result = report_and_hear_verdict(join, &failure);
    if (result == LPCOLL_SUCCESS) {
        join->comm->lineage.new_count = place->size - place->members;
        return result;
    }
    struct lp_error error = *lp_error_last();
    lpcoll_comm_destroy(join->comm);
    join->comm = NULL;
    return result == LPCOLL_PENDING ? result : lp_error_raise(&error);
}

static lpcoll_result run(struct join *join)
{
    /* A mistake in the options should not wait for a grow, nor cost the members any time. */
    struct lp_codec codec;
    const struct lp_algorithm *algorithm = NULL;
    LP_TRY(lp_codec_parse(join->options.codec, &codec));
    LP_TRY(lp_algorithm_find(join->options.algorithm, &algorithm));
    LP_TRY(lp_tls_prepare(join->options.key, &join->application.key));
    LP_TRY(
        lp_transport_check_key(lp_transport_find(join->options.transport), &join->application.key));
    LP_TRY(lp_peers_create_port(&join->options, &join->port));
    join->application.terms = lp_port_terms(join->port);

    lpcoll_result result = LPCOLL_PENDING;
    while (result == LPCOLL_PENDING) {
        join->application.linked_at = lp_running_time();
        LP_TRY(await(join, attempt_place));
        result = take_place(join);
    }
    return result;
}

lpcoll_result lpcoll_comm_join(const char *addresses, const lpcoll_options *options,
                               lpcoll_comm **comm)
{
    if (!comm)
        return lp_fail_argument("comm may not be NULL");
    struct join join = {.waiter = {&join.options, LP_NO_RANK, .interruptible = true},
                        .began = lp_running_time()};
    char *strings = NULL;
    lpcoll_result result = lp_application_init(&join.application, addresses);
    if (result == LPCOLL_SUCCESS)
        result = lp_options_resolve(options, &join.options, &strings);
    if (result == LPCOLL_SUCCESS)
        result = run(&join);
    lp_application_close(&join.application);
    lp_port_release(join.port);
    lp_options_free(strings);
    *comm = join.comm;
    return result;
}
