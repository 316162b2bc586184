#include "control/liveness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/socket.h"
#include "base/util.h"

/* In set-up, how long the other end has to dial before this one does too. */
static const double second_dial_delay = 0.3;
/* How long a connection has to come back before its end is judged. A box on the way may close one
 * too, so that gets longer, unless the peer refuses dials. */
static const double reset_seconds = 0.3;
static const double closed_seconds = 1.0;
/* In a large job, ranks poll the store slowly, and so leave the rendezvous this much later. */
static const double rendezvous_seconds_per_rank = 1e-3;

enum { LONGEST_PROBE_SECONDS = 5, WARNING_SECONDS = 20 };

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
    return lp_connector_dial(liveness->sockets->connector, neighbour->rank, LP_CONTROL_CHANNEL,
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
    lp_search_end(&liveness->search);
    struct lp_neighbour *next = NULL;
    for (struct lp_neighbour *neighbour = TAILQ_FIRST(&liveness->gossip->neighbours); neighbour;
         neighbour = next) {
        next = TAILQ_NEXT(neighbour, link);
        forget(liveness, neighbour);
    }
}

/* Returns the interval. */
static int probe_often(const lpcoll_options *options, const struct lp_connected *connected)
{
    double limit = options->peer_timeout > 0 ? options->peer_timeout / 10 : INFINITY;
    int seconds = (int)LP_MAX(LP_MIN(limit, LONGEST_PROBE_SECONDS), 1);
    seconds = LP_MIN(seconds, connected->keepalive);
    lp_socket_keep_alive(connected->fd, seconds);
    return seconds;
}

lpcoll_result lp_liveness_add(struct lp_liveness *liveness, const struct lp_connected *connected)
{
    int fd = connected->fd;
    struct lp_neighbour *neighbour = find_or_add(liveness, connected->connection.peer);
    if (!neighbour || connected->serial < neighbour->serial) {
        lp_socket_abort(&fd);
        return neighbour ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
    }
    lp_gossip_serve(liveness->gossip, neighbour); /* a goodbye would not be sent again */
    lp_connector_cancel(&neighbour->watch.dial);
    neighbour->watch =
        (struct lp_link_watch){.probe_seconds = probe_often(liveness->options, connected),
                               .warned = neighbour->watch.warned};
    lp_neighbour_attach(neighbour, fd, connected->serial);
    lp_reachability_set(&liveness->gossip->reachability, neighbour->rank, LP_REACHABLE);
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

/* Whether a probe has gone unanswered. */
static bool is_overdue(const struct lp_link_watch *watch)
{
    return watch->silent_seconds > watch->probe_seconds + 1;
}

static bool has_died(const struct lp_neighbour *neighbour, struct lp_dial_status status,
                     double down_for)
{
    /* What accepts may be another job, which has taken the port. */
    double allowed = status.accepted ? 2 * closed_seconds : closed_seconds;
    return neighbour->end == LP_CLOSED_BY_PEER && (status.refused || down_for > allowed);
}

/* A process that ends takes all its sockets along. While one is open, it is there or its kernel
 * still delivers what it has sent. */
static void judge(struct lp_liveness *liveness, struct lp_neighbour *neighbour,
                  struct lp_dial_status status)
{
    struct lp_link_watch *watch = &neighbour->watch;
    struct lp_reachability *reachability = &liveness->gossip->reachability;
    int rank = neighbour->rank;
    if (status.accepted) {
        if (watch->has_verdict)
            lp_reachability_set(reachability, rank, LP_REACHABLE);
        watch->has_verdict = false;
    } else if (!watch->has_verdict) { /* so one that the rank has refuted is not repeated */
        bool hung_up = lp_sockets_have_hung_up(liveness->sockets, rank);
        watch->has_verdict =
            status.refused || (hung_up && lp_sockets_exist(liveness->sockets, rank));
        if (watch->has_verdict)
            lp_reachability_set(reachability, rank,
                                watch->may_be_lost && hung_up ? LP_LOST : LP_UNREACHABLE);
    }
}

static lpcoll_result connect_first(struct lp_liveness *liveness, struct lp_neighbour *neighbour,
                                   double down_for)
{
    if (!neighbour->watch.dial && down_for < second_dial_delay)
        return LPCOLL_SUCCESS;
    LP_TRY(dial(liveness, neighbour));
    if (lp_dial_status(neighbour->watch.dial).failed &&
        down_for > LP_DIAL_BACK_SECONDS + rendezvous_seconds_per_rank * liveness->peers->size)
        lp_report_unreachable(liveness->gossip, neighbour->watch.dial);
    return LPCOLL_SUCCESS;
}

static lpcoll_result restore(struct lp_liveness *liveness, struct lp_neighbour *neighbour)
{
    struct lp_gossip *gossip = liveness->gossip;
    struct lp_link_watch *watch = &neighbour->watch;
    int rank = neighbour->rank;
    if (lp_rank_set_has(&gossip->absences.gone, rank)) {
        forget(liveness, neighbour);
        return LPCOLL_SUCCESS;
    }
    if (watch->down_since == 0) {
        watch->down_since = lp_running_time();
        watch->may_be_lost = neighbour->end == LP_RESET && !is_overdue(watch);
    }
    double down_for = lp_running_time() - watch->down_since;
    if (neighbour->end == LP_NEVER_CONNECTED)
        return connect_first(liveness, neighbour, down_for);

    LP_TRY(dial(liveness, neighbour));
    struct lp_dial_status status = lp_dial_status(watch->dial);
    if (has_died(neighbour, status, down_for)) {
        lp_fail(LPCOLL_ERROR_PEER, rank,
                "lost rank %d: it died, or exited without closing its communicator", rank);
        lp_gossip_report_loss(gossip, lp_error_last());
        lp_gossip_note_death(gossip, rank);
        forget(liveness, neighbour);
        return LPCOLL_SUCCESS;
    }
    watch->may_be_lost &= down_for < 2 * closed_seconds;
    if (down_for > reset_seconds)
        judge(liveness, neighbour, status);
    /* The reset may have reached only this end. */
    if (!lp_gossip_is_gone(gossip, rank))
        lp_request_dial_if_due(gossip, watch->dial->connection, status, &watch->next_request);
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
               !(watch->has_verdict && lp_dial_status(watch->dial).refused) && /* the host is up */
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
    double limit = liveness->options->peer_timeout;
    if (limit > 0 && watch->silent_seconds - watch->probe_seconds > limit) {
        lp_fail(LPCOLL_ERROR_PEER, neighbour->rank,
                "lost rank %d on %s: rank %d has had no packet from it for %d s, and the peer "
                "timeout is %g s",
                neighbour->rank, liveness->peers->info[neighbour->rank].host_name,
                liveness->peers->rank, watch->silent_seconds, limit);
        lp_gossip_report_loss(liveness->gossip, lp_error_last());
    }
    /* A NAT may have forgotten this connection, and after an outage a new one is up sooner. */
    return is_overdue(watch) ? dial(liveness, neighbour) : LPCOLL_SUCCESS;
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

static bool has_neighbours(const struct lp_liveness *liveness)
{
    const struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &liveness->gossip->neighbours, link) {
        if (neighbour->fd >= 0 || !lp_gossip_is_gone(liveness->gossip, neighbour->rank))
            return true;
    }
    return false;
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
    if (has_neighbours(liveness) || lp_notice_is_set(&liveness->gossip->failure)) {
        lp_search_end(&liveness->search);
        return LPCOLL_SUCCESS;
    }
    LP_TRY(lp_search_advance(&liveness->search, liveness->sockets));
    if (!liveness->search.is_alone)
        *seconds = LP_MIN(*seconds, LP_DIAL_TICK_SECONDS);
    return LPCOLL_SUCCESS;
}
