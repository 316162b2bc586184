#include "control/liveness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/socket.h"
#include "base/util.h"

/* In set-up, how long the other end has to dial before this one does too. */
static const double second_dial_delay = 0.3;
static const double first_request_delay = 1.0;
static const double request_period = 0.5;
/* How long a connection has to come back, if the peer's end closed it, or else once dials are
 * refused. */
static const double closed_seconds = 1.0;
static const double refused_seconds = 2.0;
/* At the end of a job, the others are about to leave as well. */
static const double search_delay = 0.5;

enum { LONGEST_PROBE_SECONDS = 5, WARNING_SECONDS = 20 };

/* ---- For all dials ---- */

void lp_request_dial_if_due(struct lp_gossip *gossip, struct lp_connection connection,
                            struct lp_dial_status status, double *next_request)
{
    bool in_vain = status.failed || (!status.accepted && status.seconds > first_request_delay);
    double now = lp_running_time();
    if (in_vain && now >= *next_request) {
        *next_request = now + request_period;
        lp_gossip_request_dial(gossip, connection.peer, (int)connection.channel);
    }
}

void lp_report_unreachable(struct lp_gossip *gossip, const struct lp_dial *dial)
{
    lp_dial_explain(dial);
    lp_fail(LPCOLL_ERROR_PEER, lpcoll_last_error_rank(),
            "%s, and has no connection from it; if it is still running, set LPCOLL_INTERFACE, or "
            "LPCOLL_ADVERTISE behind NAT",
            lpcoll_last_error());
    lp_gossip_report_loss(gossip, lp_error_last());
}

/* ---- The neighbours ---- */

static struct lp_neighbour *find(const struct lp_liveness *liveness, int rank)
{
    struct lp_neighbour *neighbour = TAILQ_FIRST(&liveness->gossip->neighbours);
    while (neighbour && neighbour->rank != rank)
        neighbour = TAILQ_NEXT(neighbour, link);
    return neighbour;
}

/* NULL, with the error recorded, if memory is short. */
static struct lp_neighbour *find_or_add(struct lp_liveness *liveness, int rank)
{
    struct lp_neighbour *neighbour = find(liveness, rank);
    if (!neighbour && (neighbour = lp_allocate(1, sizeof *neighbour))) {
        neighbour->rank = rank;
        neighbour->fd = -1;
        TAILQ_INSERT_TAIL(&liveness->gossip->neighbours, neighbour, link);
    }
    return neighbour;
}

static void forget(struct lp_liveness *liveness, struct lp_neighbour *neighbour)
{
    lp_connector_cancel(&neighbour->watch.dial);
    lp_socket_close(&neighbour->fd);
    TAILQ_REMOVE(&liveness->gossip->neighbours, neighbour, link);
    free(neighbour);
}

static lpcoll_result dial(struct lp_liveness *liveness, struct lp_neighbour *neighbour)
{
    return lp_connector_dial(liveness->connector, neighbour->rank, LP_CONTROL_CHANNEL,
                             &neighbour->watch.dial);
}

lpcoll_result lp_liveness_start(struct lp_liveness *liveness)
{
    int rank = liveness->peers->rank;
    int size = liveness->peers->size;
    for (int distance = 1; distance < size; distance *= 2) {
        struct lp_neighbour *ahead = find_or_add(liveness, (rank + distance) % size);
        if (!ahead || !find_or_add(liveness, (rank + size - distance) % size))
            return LPCOLL_ERROR_SYSTEM;
        int way_back = size - distance;
        bool peer_dials_too = (way_back & (way_back - 1)) == 0;
        if (!peer_dials_too || rank > ahead->rank)
            LP_TRY(dial(liveness, ahead));
    }
    return LPCOLL_SUCCESS;
}

void lp_liveness_close(struct lp_liveness *liveness)
{
    lp_connector_cancel(&liveness->search.dial);
    struct lp_neighbour *next = NULL;
    for (struct lp_neighbour *neighbour = TAILQ_FIRST(&liveness->gossip->neighbours); neighbour;
         neighbour = next) {
        next = TAILQ_NEXT(neighbour, link);
        forget(liveness, neighbour);
    }
}

/* Returns the interval. */
static int probe_often(const lpcoll_options *options, int fd)
{
    double limit = options->peer_timeout > 0 ? options->peer_timeout / 10 : INFINITY;
    int seconds = (int)LP_MAX(LP_MIN(limit, LONGEST_PROBE_SECONDS), 1);
    int on_all_sockets = lp_socket_keep_alive(fd, (int)options->keepalive);
    return lp_socket_keep_alive(fd, LP_MIN(seconds, on_all_sockets));
}

lpcoll_result lp_liveness_add(struct lp_liveness *liveness, const struct lp_connected *connected)
{
    int fd = connected->fd;
    struct lp_neighbour *neighbour = find_or_add(liveness, connected->connection.peer);
    if (!neighbour || connected->serial < neighbour->serial) {
        lp_fd_close(&fd);
        return neighbour ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
    }
    lp_gossip_serve(liveness->gossip, neighbour); /* a goodbye would not be sent again */
    lp_connector_cancel(&neighbour->watch.dial);
    neighbour->watch = (struct lp_link_watch){.probe_seconds = probe_often(liveness->options, fd),
                                              .warned = neighbour->watch.warned};
    lp_neighbour_attach(neighbour, fd, connected->serial);
    lp_gossip_greet(liveness->gossip, neighbour);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_liveness_reconnect(struct lp_liveness *liveness, int peer)
{
    struct lp_neighbour *neighbour = find(liveness, peer);
    return neighbour ? dial(liveness, neighbour) : LPCOLL_SUCCESS;
}

int lp_liveness_missing_neighbour(const struct lp_liveness *liveness, int excused)
{
    const struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &liveness->gossip->neighbours, link) {
        if (neighbour->serial == 0 && neighbour->rank != excused)
            return neighbour->rank;
    }
    return LP_NO_RANK;
}

/* ---- A link that is down ---- */

/* Whether the neighbour is gone. If that is a loss, it is reported. */
static bool judge(struct lp_liveness *liveness, struct lp_neighbour *neighbour,
                  struct lp_dial_status status, double now)
{
    struct lp_link_watch *watch = &neighbour->watch;
    int rank = neighbour->rank;
    if (neighbour->end == LP_CLOSED_BY_PEER) {
        double allowed = status.accepted ? refused_seconds : closed_seconds;
        if (!status.refused && now - watch->down_since < allowed)
            return false;
        lp_fail(LPCOLL_ERROR_PEER, rank,
                "lost rank %d: it died, or exited without closing its communicator", rank);
        lp_gossip_report_loss(liveness->gossip, lp_error_last());
        return true;
    }

    if (!status.refused || watch->refused_since == 0)
        watch->refused_since = status.refused ? now : 0;
    if (!status.refused || now - watch->refused_since < refused_seconds)
        return false;
    /* A rank that may have closed in good order ends only the calls that still need it. */
    if (neighbour->end == LP_RESET && watch->refused_since - watch->down_since < closed_seconds) {
        lp_dial_explain(watch->dial);
        lp_fail(LPCOLL_ERROR_PEER, rank, "lost rank %d: its connection was reset, and %s", rank,
                lpcoll_last_error());
        lp_gossip_report_loss(liveness->gossip, lp_error_last());
    }
    return true;
}

static lpcoll_result restore(struct lp_liveness *liveness, struct lp_neighbour *neighbour)
{
    struct lp_gossip *gossip = liveness->gossip;
    struct lp_link_watch *watch = &neighbour->watch;
    if (lp_gossip_has_closed(gossip, neighbour->rank)) {
        forget(liveness, neighbour);
        return LPCOLL_SUCCESS;
    }
    double now = lp_running_time();
    if (watch->down_since == 0)
        watch->down_since = now;
    bool is_new = neighbour->end == LP_NEVER_CONNECTED;
    if (is_new && !watch->dial && now - watch->down_since < second_dial_delay)
        return LPCOLL_SUCCESS;

    LP_TRY(dial(liveness, neighbour));
    struct lp_dial_status status = lp_dial_status(watch->dial);
    if (is_new) {
        if (status.failed && now - watch->down_since > LP_DIAL_BACK_SECONDS)
            lp_report_unreachable(gossip, watch->dial);
    } else if (judge(liveness, neighbour, status, now)) {
        lp_gossip_note_gone(gossip, neighbour->rank);
        forget(liveness, neighbour);
    } else { /* the reset may have reached only this end */
        struct lp_connection connection = {neighbour->rank, .channel = LP_CONTROL_CHANNEL};
        lp_request_dial_if_due(gossip, connection, status, &watch->next_request);
    }
    return LPCOLL_SUCCESS;
}

/* ---- Silence ---- */

static bool can_fall_silent(const struct lp_liveness *liveness,
                            const struct lp_neighbour *neighbour)
{
    const union lp_peer_info *info = liveness->peers->info;
    return neighbour->serial > 0 &&
           info[neighbour->rank].stack != info[liveness->peers->rank].stack;
}

static bool has_warned_of_host(const struct lp_liveness *liveness, int rank)
{
    const union lp_peer_info *info = liveness->peers->info;
    const struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &liveness->gossip->neighbours, link) {
        if (neighbour->watch.warned && info[neighbour->rank].host == info[rank].host)
            return true;
    }
    return false;
}

static void warn(struct lp_liveness *liveness, struct lp_neighbour *neighbour)
{
    struct lp_link_watch *watch = &neighbour->watch;
    int rank = liveness->peers->rank;
    const char *host = liveness->peers->info[neighbour->rank].host_name;
    if (watch->warned && watch->silent_seconds == 0) {
        watch->warned = false;
        snprintf(liveness->warning, sizeof liveness->warning,
                 "rank %d hears from rank %d on %s again", rank, neighbour->rank, host);
    } else if (watch->silent_seconds >= WARNING_SECONDS &&
               !has_warned_of_host(liveness, neighbour->rank)) {
        watch->warned = true;
        snprintf(liveness->warning, sizeof liveness->warning,
                 "rank %d has had no packet from rank %d on %s for %d s: that host is down, or the "
                 "network is%s",
                 rank, neighbour->rank, host, watch->silent_seconds,
                 liveness->options->peer_timeout > 0
                     ? ""
                     : "; LPCOLL_PEER_TIMEOUT would make that an error");
    }
}

/* Once a second. Counting, unlike a clock, leaves out the time in which this rank was stopped. */
static lpcoll_result count_silence(struct lp_liveness *liveness, struct lp_neighbour *neighbour)
{
    struct lp_link_watch *watch = &neighbour->watch;
    uint32_t packets = neighbour->fd >= 0 ? lp_socket_packets_received(neighbour->fd) : 0;
    bool has_news = neighbour->fd >= 0 && packets != watch->packets;
    bool accepts = watch->dial && lp_dial_status(watch->dial).accepted;
    watch->packets = packets;
    watch->silent_seconds = has_news || accepts ? 0 : watch->silent_seconds + 1;
    if (has_news && watch->dial && lp_dial_status(watch->dial).seconds > LP_DIAL_BACK_SECONDS)
        lp_connector_cancel(&watch->dial);

    /* Up to an interval of the silence was just the pause between two probes. */
    int overdue = watch->silent_seconds - watch->probe_seconds;
    double limit = liveness->options->peer_timeout;
    if (limit > 0 && overdue > limit) {
        lp_fail(LPCOLL_ERROR_PEER, neighbour->rank,
                "lost rank %d on %s: rank %d has had no packet from it for %d s, and the peer "
                "timeout is %g s",
                neighbour->rank, liveness->peers->info[neighbour->rank].host_name,
                liveness->peers->rank, watch->silent_seconds, limit);
        lp_gossip_report_loss(liveness->gossip, lp_error_last());
    }
    /* A NAT may have forgotten this connection, and after an outage a new one is up sooner. */
    return overdue > 1 ? dial(liveness, neighbour) : LPCOLL_SUCCESS;
}

/* ---- A rank with no neighbour left ---- */

static lpcoll_result search(struct lp_liveness *liveness, double *seconds)
{
    struct lp_search *search = &liveness->search;
    const struct lp_gossip *gossip = liveness->gossip;
    double now = lp_running_time();
    if (search->began == 0)
        search->began = now;
    for (; search->passed < gossip->size - 1; search->passed++) {
        int rank = (gossip->rank + 1 + search->passed) % gossip->size;
        if (!lp_gossip_is_gone(gossip, rank)) {
            if (!search->dial || !lp_dial_status(search->dial).refused) {
                *seconds = LP_MIN(*seconds, LP_DIAL_TICK_SECONDS);
                return now - search->began < search_delay
                           ? LPCOLL_SUCCESS
                           : lp_connector_dial(liveness->connector, rank, LP_CONTROL_CHANNEL,
                                               &search->dial);
            }
            search->ended = now;
        }
        lp_connector_cancel(&search->dial);
    }
    /* One that refused may be a rank that can only dial out, and is searching too. */
    liveness->is_alone = search->ended == 0 || now - search->ended > refused_seconds;
    if (!liveness->is_alone)
        *seconds = LP_MIN(*seconds, LP_DIAL_TICK_SECONDS);
    return LPCOLL_SUCCESS;
}

/* ---- All of it ---- */

static lpcoll_result watch_link(struct lp_liveness *liveness, struct lp_neighbour *neighbour,
                                bool is_count_due, double *seconds)
{
    if (can_fall_silent(liveness, neighbour)) {
        *seconds = LP_MIN(*seconds, liveness->next_count - lp_now());
        if (is_count_due)
            LP_TRY(count_silence(liveness, neighbour));
        if (!liveness->warning[0])
            warn(liveness, neighbour);
    }
    if (neighbour->fd >= 0)
        return LPCOLL_SUCCESS;
    *seconds = LP_MIN(*seconds, LP_DIAL_TICK_SECONDS);
    return restore(liveness, neighbour);
}

lpcoll_result lp_liveness_advance(struct lp_liveness *liveness, double *seconds)
{
    bool is_count_due = lp_now() >= liveness->next_count;
    if (is_count_due)
        liveness->next_count = lp_now() + 1;
    struct lp_neighbours *neighbours = &liveness->gossip->neighbours;
    struct lp_neighbour *next = NULL;
    for (struct lp_neighbour *neighbour = TAILQ_FIRST(neighbours); neighbour; neighbour = next) {
        next = TAILQ_NEXT(neighbour, link);
        LP_TRY(watch_link(liveness, neighbour, is_count_due, seconds));
    }
    if (TAILQ_EMPTY(neighbours) && !lp_notice_is_set(&liveness->gossip->failure))
        return search(liveness, seconds);
    lp_connector_cancel(&liveness->search.dial);
    liveness->search = (struct lp_search){0};
    liveness->is_alone = false;
    return LPCOLL_SUCCESS;
}
