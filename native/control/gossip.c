#include "control/gossip.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/tls.h"
#include "base/util.h"

enum { SILENT_AFTER_ROUNDS = 2, MAX_HOPS = 12 };

_Static_assert(1 << MAX_HOPS >= LPCOLL_MAX_RANKS, "a hop for each power of two");

static const struct lp_suspect nobody = {.rank = LP_NO_RANK};

lpcoll_result lp_gossip_init(struct lp_gossip *gossip, int rank, int size,
                             struct lp_gossip_listener listener)
{
    *gossip =
        (struct lp_gossip){rank, size, listener, .suspect = nobody, .survey = {rank, .size = size}};
    TAILQ_INIT(&gossip->neighbours);
    lp_recorder_init(&gossip->recorder);
    lp_clock_sync_init(&gossip->clock, rank);
    return lp_reachability_init(&gossip->reachability, rank, size);
}

void lp_gossip_free(struct lp_gossip *gossip)
{
    lp_reachability_free(&gossip->reachability);
    lp_survey_free(&gossip->survey);
}

/* ---- Sending ---- */

static struct lp_notice *known_notice(struct lp_gossip *gossip, enum lp_control_kind kind)
{
    if (kind == LP_FAILURE)
        return &gossip->failure;
    return kind == LP_DEPARTURE ? &gossip->departure : &gossip->loss;
}

static void send_status(const struct lp_gossip *gossip, struct lp_neighbour *neighbour,
                        enum lp_control_kind kind)
{
    const struct lp_recorder *recorder = &gossip->recorder;
    struct lp_status status = {*lp_recorder_find(recorder, recorder->call),
                               lp_recorder_position(recorder), gossip->suspect};
    lp_neighbour_send(neighbour, kind, &status, sizeof status);
}

/* A message is made only when the socket has room, so a neighbour that is stopped costs nothing. */
static void send_due(struct lp_gossip *gossip, struct lp_neighbour *neighbour)
{
    unsigned *due = &neighbour->gossip.due;
    while (lp_neighbour_flush(neighbour) && *due) {
        enum lp_control_kind kind = __builtin_ctz(*due);
        *due &= *due - 1;
        if (kind == LP_PING || kind == LP_ACK)
            send_status(gossip, neighbour, kind);
        else if (kind >= LP_EPOCHS)
            lp_neighbour_send(neighbour, kind,
                              gossip->reachability.epochs +
                                  (size_t)(kind - LP_EPOCHS) * LP_PAGE_RANKS,
                              sizeof(struct lp_epochs));
        else if (kind == LP_ABSENCES)
            lp_neighbour_send(neighbour, kind, &gossip->absences, sizeof gossip->absences);
        else
            lp_neighbour_send(neighbour, kind, known_notice(gossip, kind),
                              sizeof(struct lp_notice));
    }
}

static void tell(struct lp_gossip *gossip, struct lp_neighbour *neighbour,
                 enum lp_control_kind kind)
{
    neighbour->gossip.due |= 1U << kind;
    send_due(gossip, neighbour);
}

static void tell_all(struct lp_gossip *gossip, enum lp_control_kind kind)
{
    struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link)
        tell(gossip, neighbour, kind);
}

void lp_gossip_greet(struct lp_gossip *gossip, struct lp_neighbour *neighbour)
{
    neighbour->gossip = (struct lp_link_gossip){.status.suspect = nobody};
    for (enum lp_control_kind kind = LP_FAILURE; kind <= LP_DEPARTURE; kind++)
        neighbour->gossip.due |= (unsigned)lp_notice_is_set(known_notice(gossip, kind)) << kind;
    neighbour->gossip.due |= gossip->reachability.non_zero << LP_EPOCHS;
    tell(gossip, neighbour, LP_ABSENCES);
}

/* ---- Notices ---- */

static void spread(struct lp_gossip *gossip, enum lp_control_kind kind,
                   const struct lp_notice *notice)
{
    struct lp_notice *known = known_notice(gossip, kind);
    if (lp_notice_ends_call(known, notice->from_call))
        return;
    *known = *notice;
    tell_all(gossip, kind);
}

void lp_gossip_report_failure(struct lp_gossip *gossip, const struct lp_notice *failure)
{
    spread(gossip, LP_FAILURE, failure);
}

void lp_gossip_report_loss(struct lp_gossip *gossip, const struct lp_error *error)
{
    spread(gossip, LP_LOSS, &(struct lp_notice){.error = *error});
}

/* ---- Absences ---- */

void lp_gossip_note_death(struct lp_gossip *gossip, int rank)
{
    gossip->has_new_absences |= !lp_rank_set_has(&gossip->absences.gone, rank);
    lp_rank_set_add(&gossip->absences.gone, rank);
}

void lp_gossip_spread_changes(struct lp_gossip *gossip)
{
    struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link) {
        neighbour->gossip.due |= (unsigned)gossip->has_new_absences << LP_ABSENCES |
                                 gossip->reachability.changed << LP_EPOCHS;
        send_due(gossip, neighbour);
    }
    gossip->has_new_absences = false;
    gossip->reachability.changed = 0;
}

static void merge_ranks(struct lp_gossip *gossip, struct lp_rank_set *known,
                        const struct lp_rank_set *heard)
{
    for (int i = 0; i < (gossip->size + 7) / 8; i++) {
        gossip->has_new_absences |= (heard->bits[i] & ~known->bits[i]) != 0;
        known->bits[i] |= heard->bits[i];
    }
}

void lp_gossip_leave(struct lp_gossip *gossip, uint64_t next_call)
{
    struct lp_notice departure = {{LPCOLL_ERROR_PEER, gossip->rank, ""}, .from_call = next_call};
    snprintf(departure.error.message, sizeof departure.error.message,
             "rank %d closed its communicator, or exited, before call %" PRIu64, gossip->rank,
             next_call);
    spread(gossip, LP_DEPARTURE, &departure);
    lp_rank_set_add(&gossip->absences.gone, gossip->rank);
    lp_rank_set_add(&gossip->absences.closed, gossip->rank);
    tell_all(gossip, LP_ABSENCES);
}

/* ---- Requests to dial ---- */

static int distance(const struct lp_gossip *gossip, int rank, int other)
{
    int ahead = (other - rank + gossip->size) % gossip->size;
    return LP_MIN(ahead, gossip->size - ahead);
}

/* To the neighbour that is nearest to its goal, other than `sender`. */
static void forward(struct lp_gossip *gossip, struct lp_dial_request request, int sender)
{
    struct lp_neighbour *nearest = NULL;
    struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link) {
        int rank = neighbour->rank;
        if (rank != sender && rank != request.from && lp_neighbour_flush(neighbour) &&
            (!nearest ||
             distance(gossip, rank, request.to) < distance(gossip, nearest->rank, request.to)))
            nearest = neighbour;
    }
    if (nearest && request.hops++ < 2 * MAX_HOPS)
        lp_neighbour_send(nearest, LP_DIAL_REQUEST, &request, sizeof request);
}

void lp_gossip_request_dial(struct lp_gossip *gossip, int peer, int channel)
{
    struct lp_dial_request request = {gossip->rank, peer, channel, 0};
    struct lp_neighbour *first_hop = NULL;
    struct lp_neighbour *neighbour = NULL;
    uint64_t choices = 0;
    gossip->requests_sent++;
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link) {
        if (lp_neighbour_flush(neighbour) &&
            lp_hash(gossip->requests_sent, (uint64_t)neighbour->rank) % ++choices == 0)
            first_hop = neighbour;
    }
    if (first_hop)
        lp_neighbour_send(first_hop, LP_DIAL_REQUEST, &request, sizeof request);
}

/* ---- Comparing calls ---- */

void lp_gossip_enter(struct lp_gossip *gossip, const struct lp_signature *signature, double now)
{
    lp_recorder_enter(&gossip->recorder, signature, now);
    gossip->suspect.rank = LP_NO_RANK;
    gossip->suspect.silent = false;
}

static void compare(struct lp_gossip *gossip, int rank, const struct lp_signature *theirs)
{
    const struct lp_signature *mine = lp_recorder_find(&gossip->recorder, theirs->call);
    if (!mine || mine->hash == theirs->hash)
        return;
    struct lp_notice failure = {.error = {.code = LPCOLL_ERROR_MISMATCH, .rank = rank},
                                .from_call = theirs->call,
                                .blamed_hash = theirs->hash,
                                .other_rank = gossip->rank};
    lp_signature_contrast(rank, theirs, gossip->rank, mine, failure.error.message,
                          sizeof failure.error.message);
    lp_recorder_explain_mismatch(&gossip->recorder, gossip->rank, rank, theirs,
                                 failure.error.message, sizeof failure.error.message);
    lp_gossip_report_failure(gossip, &failure);
}

struct lp_error lp_gossip_error(const struct lp_gossip *gossip, const struct lp_notice *notice)
{
    struct lp_error error = notice->error;
    const struct lp_signature *mine = lp_recorder_find(&gossip->recorder, notice->from_call);
    bool is_blamed = error.rank == gossip->rank || (mine && mine->hash == notice->blamed_hash);
    if (error.code == LPCOLL_ERROR_MISMATCH && is_blamed)
        error.rank = notice->other_rank;
    return error;
}

/* ---- Finding who is late ---- */

static struct lp_suspect suspect_through(const struct lp_gossip *gossip,
                                         const struct lp_neighbour *neighbour)
{
    const struct lp_link_gossip *link = &neighbour->gossip;
    if (lp_gossip_has_closed(gossip, neighbour->rank))
        return nobody;
    if (link->unanswered >= SILENT_AFTER_ROUNDS)
        return (struct lp_suspect){.rank = neighbour->rank, .silent = true};
    if (neighbour->fd < 0 || link->pinged_in != gossip->recorder.call)
        return nobody;

    /* A neighbour that is itself waiting for someone is not to blame. */
    struct lp_suspect theirs = link->status.suspect;
    if (theirs.rank != LP_NO_RANK && theirs.rank != gossip->rank && theirs.hops < MAX_HOPS) {
        theirs.hops++;
        return theirs;
    }
    const struct lp_position *position = &link->status.position;
    if (link->unanswered == 0 && position->call < gossip->recorder.call)
        return (struct lp_suspect){.rank = neighbour->rank, .position = *position};
    return nobody;
}

void lp_gossip_ping(struct lp_gossip *gossip)
{
    gossip->suspect = nobody;
    struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link) {
        struct lp_suspect suspect = suspect_through(gossip, neighbour);
        if (suspect.rank != LP_NO_RANK &&
            (gossip->suspect.rank == LP_NO_RANK || suspect.hops < gossip->suspect.hops))
            gossip->suspect = suspect;
    }
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link) {
        if (neighbour->gossip.unanswered++ == 0) {
            neighbour->gossip.pinged_in = gossip->recorder.call;
            tell(gossip, neighbour, LP_PING);
        }
    }
}

/* ---- Receiving; each handler returns false if the message is malformed ---- */

static bool is_rank(const struct lp_gossip *gossip, int rank)
{
    return rank >= LP_NO_RANK && rank < gossip->size;
}

static bool handle_status(struct lp_gossip *gossip, struct lp_neighbour *neighbour,
                          enum lp_control_kind kind, struct lp_status *status)
{
    if (!is_rank(gossip, status->suspect.rank))
        return false;
    lp_signature_terminate(&status->signature);
    status->position.awaits[LP_ACTIVITY_BYTES - 1] = '\0';
    status->suspect.position.awaits[LP_ACTIVITY_BYTES - 1] = '\0';
    compare(gossip, neighbour->rank, &status->signature);
    if (kind == LP_PING) {
        tell(gossip, neighbour, LP_ACK);
    } else {
        neighbour->gossip.status = *status;
        neighbour->gossip.unanswered = 0;
    }
    return true;
}

static bool handle_notice(struct lp_gossip *gossip, enum lp_control_kind kind,
                          struct lp_notice *notice)
{
    struct lp_error *error = &notice->error;
    if (error->code < LPCOLL_ERROR_MISMATCH || error->code > LPCOLL_ERROR_TIMEOUT ||
        !is_rank(gossip, error->rank) || !is_rank(gossip, notice->other_rank))
        return false;
    error->message[sizeof error->message - 1] = '\0';
    spread(gossip, kind, notice);
    return true;
}

static bool handle_dial_request(struct lp_gossip *gossip, int sender,
                                struct lp_dial_request request)
{
    if (request.from < 0 || request.from >= gossip->size || request.to < 0 ||
        request.to >= gossip->size || request.from == request.to || request.hops < 0 ||
        request.hops > 2 * MAX_HOPS)
        return false;
    if (request.to == gossip->rank)
        gossip->listener.dial_requested(gossip->listener.context, request.from, request.channel);
    else
        forward(gossip, request, sender);
    return true;
}

static bool handle_message(struct lp_gossip *gossip, struct lp_neighbour *neighbour,
                           struct lp_control_message *message)
{
    switch (message->kind) {
    case LP_PING:
    case LP_ACK:
        return handle_status(gossip, neighbour, message->kind, &message->status);
    case LP_FAILURE:
    case LP_DEPARTURE:
    case LP_LOSS:
        return handle_notice(gossip, message->kind, &message->notice);
    case LP_ABSENCES:
        merge_ranks(gossip, &gossip->absences.gone, &message->absences.gone);
        merge_ranks(gossip, &gossip->absences.closed, &message->absences.closed);
        return true;
    case LP_DIAL_REQUEST:
        return handle_dial_request(gossip, neighbour->rank, message->dial_request);
    case LP_SURVEY:
        lp_survey_begin(&gossip->survey, message->surveyed_call);
        return true;
    case LP_REPORT:
        return lp_survey_add(&gossip->survey, &message->report);
    case LP_CLOCK_QUESTION:
        lp_clock_sync_answer(&gossip->clock, neighbour, message->clock);
        return true;
    case LP_CLOCK_ANSWER:
        lp_clock_sync_take(&gossip->clock, message->clock);
        return true;
    default:
        if (message->kind - LP_EPOCHS >= lp_divide_up((uint64_t)gossip->size, LP_PAGE_RANKS))
            return false;
        lp_reachability_merge(&gossip->reachability, (int)message->kind - LP_EPOCHS,
                              &message->epochs);
        return true;
    }
}

void lp_gossip_serve(struct lp_gossip *gossip, struct lp_neighbour *neighbour)
{
    for (struct lp_control_message *message; (message = lp_neighbour_receive(neighbour));) {
        if (!handle_message(gossip, neighbour, message)) {
            lp_fail(LPCOLL_ERROR_PEER, neighbour->rank, "rank %d sent a malformed message",
                    neighbour->rank);
            lp_gossip_report_loss(gossip, lp_error_last());
        }
    }
    if (neighbour->cause == EBADMSG) {
        lp_tls_fail_corrupt(gossip->rank, neighbour->rank);
        lp_gossip_report_failure(gossip, &(struct lp_notice){.error = *lp_error_last()});
    }
    send_due(gossip, neighbour);
}

void lp_gossip_serve_tree(struct lp_gossip *gossip, double *seconds)
{
    struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link) {
        lp_survey_serve(&gossip->survey, neighbour);
        lp_clock_sync_serve(&gossip->clock, neighbour, seconds);
    }
}
