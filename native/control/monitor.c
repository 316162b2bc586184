#include "control/monitor.h"

#include <math.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/thread.h"
#include "base/util.h"
#include "control/liveness.h"

/* How long a call may stand still after a rank has vanished, in case that rank's frames are still
 * arriving. */
static const double loss_grace = 1.0;
/* At the end of a job, every rank has news of every other. */
static const double changes_period = 0.1;

struct lp_monitor {
    const struct lp_peers *peers;
    const lpcoll_options *options;
    struct pollfd *events; /* the thread's */
    pthread_t thread;
    bool has_thread;
    bool thread_frees;
    int thread_doorbell;
    int doorbells[LP_PAYLOAD_CHANNELS];
    atomic_bool has_notice;      /* so checks must take the lock */
    _Atomic uint64_t unfinished; /* the first call that this rank has not finished */
    atomic_bool is_in_doubt;
    _Atomic uint64_t moves;
    _Atomic double timeout;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t news;  /* of a notice, or of the stop */
    bool stopping;
    struct lp_connector *connector;
    struct lp_gossip gossip;
    double next_changes;
    struct lp_liveness liveness;
    struct lp_sockets sockets;
    struct lp_notice inferred_loss; /* while a rank seems lost */
    struct lp_error failure;
};

/* ---- Failure; these need the lock ---- */

static void wake_waiters(struct lp_monitor *monitor)
{
    atomic_store(&monitor->has_notice, true);
    pthread_cond_broadcast(&monitor->news);
    for (int channel = 0; channel < LP_PAYLOAD_CHANNELS; channel++)
        lp_doorbell_ring(monitor->doorbells[channel]);
}

/* What is this rank's own trouble is, to the others, the loss of a peer. */
static struct lp_notice notice_of(const struct lp_monitor *monitor, const struct lp_error *error)
{
    int rank = monitor->gossip.rank;
    struct lp_notice notice = {*error, atomic_load(&monitor->unfinished), .other_rank = rank};
    if (error->code < LPCOLL_ERROR_MISMATCH || error->code > LPCOLL_ERROR_TIMEOUT) {
        notice.error = (struct lp_error){.code = LPCOLL_ERROR_PEER, .rank = rank};
        snprintf(notice.error.message, sizeof notice.error.message, "rank %d failed: %.960s", rank,
                 error->message);
    }
    return notice;
}

static void fail_with(struct lp_monitor *monitor, const struct lp_error *error)
{
    if (monitor->failure.code != LPCOLL_SUCCESS)
        return;
    monitor->failure = *error;
    struct lp_notice notice = notice_of(monitor, error);
    lp_gossip_report_failure(&monitor->gossip, &notice);
    wake_waiters(monitor);
    lp_doorbell_ring(monitor->thread_doorbell); /* for what a full socket has not taken */
}

static const struct lp_notice *known_loss(const struct lp_monitor *monitor)
{
    return lp_notice_is_set(&monitor->gossip.loss) ? &monitor->gossip.loss
                                                   : &monitor->inferred_loss;
}

/* The notice that ends the current call, or a send or receive; NULL if it may go on. */
static const struct lp_notice *find_fatal_notice(const struct lp_monitor *monitor, bool stalled,
                                                 bool for_p2p)
{
    const struct lp_gossip *gossip = &monitor->gossip;
    if (lp_notice_ends_call(&gossip->failure, gossip->call))
        return &gossip->failure;
    /* A message belongs to no call, so once it has stalled, a later call's failure ends it too. */
    if (for_p2p && stalled && lp_notice_is_set(&gossip->failure))
        return &gossip->failure;
    if (stalled && lp_notice_is_set(known_loss(monitor)))
        return known_loss(monitor);
    if (lp_notice_ends_call(&gossip->departure, gossip->call))
        return &gossip->departure;
    return NULL;
}

static lpcoll_result check_notices(struct lp_monitor *monitor, double stalled_for, bool for_p2p)
{
    const struct lp_notice *notice = find_fatal_notice(monitor, stalled_for >= loss_grace, for_p2p);
    if (notice) {
        struct lp_error error = lp_gossip_error(&monitor->gossip, notice);
        fail_with(monitor, &error);
    }
    return monitor->failure.code ? lp_error_raise(&monitor->failure) : LPCOLL_SUCCESS;
}

/* ---- The thread ---- */

static void fail_unless(struct lp_monitor *monitor, lpcoll_result result)
{
    if (result != LPCOLL_SUCCESS)
        fail_with(monitor, lp_error_last());
}

static void on_connected(void *context, const struct lp_connected *connected)
{
    struct lp_monitor *monitor = context;
    enum lp_channel channel = connected->connection.channel;
    if (channel == LP_CONTROL_CHANNEL)
        fail_unless(monitor, lp_liveness_add(&monitor->liveness, connected));
    else
        lp_sockets_add(&monitor->sockets, connected);
    lp_doorbell_ring(monitor->doorbells[channel == LP_P2P_CHANNEL ? channel : LP_DATA_CHANNEL]);
}

static void on_limit_hit(void *context)
{
    fail_with(context, lp_error_last());
}

static void on_dial_requested(void *context, int peer, int channel)
{
    struct lp_monitor *monitor = context;
    if (channel == LP_CONTROL_CHANNEL)
        fail_unless(monitor, lp_liveness_reconnect(&monitor->liveness, peer));
    else if (channel >= 0 && channel < LP_PAIR_CHANNELS)
        fail_unless(monitor, lp_sockets_dial_back(&monitor->sockets, peer, channel));
}

static void spread_changes(struct lp_monitor *monitor, double *seconds)
{
    if (!lp_gossip_has_changes(&monitor->gossip))
        return;
    if (lp_now() < monitor->next_changes) {
        *seconds = LP_MIN(*seconds, monitor->next_changes - lp_now());
        return;
    }
    monitor->next_changes = lp_now() + changes_period;
    lp_gossip_spread_changes(&monitor->gossip);
}

static void infer_loss(struct lp_monitor *monitor, double *seconds)
{
    const struct lp_gossip *gossip = &monitor->gossip;
    int lost = LP_NO_RANK;
    bool in_doubt = false;
    const struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link)
        in_doubt |= neighbour->watch.may_be_lost;
    for (int rank = 0; gossip->reachability.non_zero && rank < gossip->size; rank++) {
        if (lp_reachability_is_in_doubt(&gossip->reachability, rank))
            in_doubt = true;
        else if (lp_reachability_get(&gossip->reachability, rank) == LP_LOST &&
                 !lp_gossip_has_closed(gossip, rank))
            lost = rank;
    }
    atomic_store(&monitor->is_in_doubt, in_doubt);
    if (in_doubt)
        *seconds = LP_MIN(*seconds, LP_DIAL_TICK_SECONDS);
    monitor->inferred_loss.error.code = LPCOLL_SUCCESS;
    if (lost == LP_NO_RANK)
        return;
    lp_fail(LPCOLL_ERROR_PEER, lost,
            "lost rank %d: its connections were reset, and it takes no new ones", lost);
    monitor->inferred_loss.error = *lp_error_last();
}

/* Returns the seconds until there is more to do, unless an event comes first. */
static double advance(struct lp_monitor *monitor)
{
    struct lp_gossip *gossip = &monitor->gossip;
    struct lp_neighbour *neighbour = NULL;
    double seconds = INFINITY;
    lp_connector_advance(monitor->connector);
    TAILQ_FOREACH (neighbour, &gossip->neighbours, link)
        lp_gossip_serve(gossip, neighbour);
    fail_unless(monitor, lp_liveness_advance(&monitor->liveness, &seconds));
    lp_sockets_advance(&monitor->sockets);
    lp_connector_start_attempts(monitor->connector);
    spread_changes(monitor, &seconds);
    infer_loss(monitor, &seconds);
    if (lp_notice_is_set(&gossip->failure) || lp_notice_is_set(known_loss(monitor)) ||
        lp_notice_is_set(&gossip->departure))
        wake_waiters(monitor);
    return lp_connector_has_dials(monitor->connector) ? LP_MIN(seconds, LP_DIAL_TICK_SECONDS)
                                                      : seconds;
}

static nfds_t list_events(const struct lp_monitor *monitor)
{
    struct pollfd *event = monitor->events;
    *event++ = (struct pollfd){monitor->thread_doorbell, POLLIN, 0};
    *event++ = (struct pollfd){lp_connector_fd(monitor->connector), POLLIN, 0};
    const struct lp_neighbour *neighbour = NULL;
    TAILQ_FOREACH (neighbour, &monitor->gossip.neighbours, link)
        *event++ =
            (struct pollfd){neighbour->fd, POLLIN | (neighbour->unsent_bytes ? POLLOUT : 0), 0};
    return (nfds_t)(event - monitor->events);
}

/* Without the lock, since the callback may call lpcoll. */
static void log_warning(struct lp_monitor *monitor)
{
    char warning[sizeof monitor->liveness.warning];
    memcpy(warning, monitor->liveness.warning, sizeof warning);
    monitor->liveness.warning[0] = '\0';
    pthread_mutex_unlock(&monitor->lock);
    lp_log(monitor->options, LPCOLL_LOG_WARNING, "%s", warning);
    pthread_mutex_lock(&monitor->lock);
}

static void sleep_for(struct lp_monitor *monitor, double seconds)
{
    nfds_t count = list_events(monitor);
    pthread_mutex_unlock(&monitor->lock);
    poll(monitor->events, count, isinf(seconds) ? -1 : (int)ceil(1e3 * LP_MAX(seconds, 0)));
    if (monitor->events[0].revents)
        lp_doorbell_clear(monitor->thread_doorbell);
    pthread_mutex_lock(&monitor->lock);
}

static void free_monitor(struct lp_monitor *monitor)
{
    pthread_cond_destroy(&monitor->news);
    pthread_mutex_destroy(&monitor->lock);
    free(monitor->sockets.to);
    free(monitor->events);
    lp_gossip_free(&monitor->gossip);
    free(monitor);
}

static void *serve(void *argument)
{
    struct lp_monitor *monitor = argument;
    pthread_mutex_lock(&monitor->lock);
    while (!monitor->stopping) {
        double seconds = advance(monitor);
        if (monitor->liveness.warning[0])
            log_warning(monitor);
        else
            sleep_for(monitor, seconds);
    }
    pthread_mutex_unlock(&monitor->lock);
    if (monitor->thread_frees)
        free_monitor(monitor);
    return NULL;
}

/* False within the log's callback, where a garbage collector may end the communicator. */
static bool join_thread(struct lp_monitor *monitor)
{
    if (monitor->has_thread && !pthread_equal(monitor->thread, pthread_self())) {
        pthread_join(monitor->thread, NULL);
        monitor->has_thread = false;
    }
    return !monitor->has_thread;
}

static lpcoll_result start_thread(struct lp_monitor *monitor)
{
    struct lp_connector_handler handler = {on_connected, on_limit_hit, monitor};
    LP_TRY(lp_connector_create(monitor->peers, (int)monitor->options->keepalive, handler,
                               &monitor->connector));
    monitor->sockets.connector = monitor->connector;
    LP_TRY(lp_liveness_start(&monitor->liveness));
    monitor->events = lp_allocate((size_t)monitor->peers->size + 1, sizeof *monitor->events);
    if (!monitor->events)
        return LPCOLL_ERROR_SYSTEM;
    LP_TRY(lp_thread_start(&monitor->thread, "lpcoll-control", serve, monitor));
    monitor->has_thread = true;
    return LPCOLL_SUCCESS;
}

static lpcoll_result open_doorbells(struct lp_monitor *monitor)
{
    monitor->thread_doorbell = lp_doorbell_open();
    bool all_open = monitor->thread_doorbell >= 0;
    for (int channel = 0; channel < LP_PAYLOAD_CHANNELS; channel++) {
        monitor->doorbells[channel] = lp_doorbell_open();
        all_open &= monitor->doorbells[channel] >= 0;
    }
    return all_open ? LPCOLL_SUCCESS : lp_fail_errno("cannot make an eventfd");
}

lpcoll_result lp_monitor_start(const struct lp_peers *peers, const lpcoll_options *options,
                               struct lp_monitor **monitor)
{
    struct lp_monitor *created = *monitor = lp_allocate(1, sizeof *created);
    if (!created)
        return LPCOLL_ERROR_SYSTEM;
    created->peers = peers;
    created->options = options;
    atomic_init(&created->timeout, options->timeout);
    pthread_mutex_init(&created->lock, NULL);
    lp_cond_init(&created->news);
    struct lp_gossip_listener listener = {on_dial_requested, created};
    lpcoll_result gossip = lp_gossip_init(&created->gossip, peers->rank, peers->size, listener);
    created->liveness =
        (struct lp_liveness){peers, options, &created->gossip, .sockets = &created->sockets};
    LP_TRY(open_doorbells(created)); /* in any case, as the stop closes them */
    LP_TRY(gossip);
    LP_TRY(lp_sockets_init(&created->sockets, &created->gossip));
    return peers->size > 1 ? start_thread(created) : LPCOLL_SUCCESS;
}

void lp_monitor_stop(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    monitor->stopping = true;
    pthread_cond_broadcast(&monitor->news);
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
    join_thread(monitor);

    pthread_mutex_lock(&monitor->lock);
    lp_gossip_leave(&monitor->gossip, atomic_load(&monitor->unfinished));
    lp_liveness_close(&monitor->liveness);
    lp_sockets_close(&monitor->sockets);
    for (int channel = 0; channel < LP_PAYLOAD_CHANNELS; channel++)
        lp_fd_close(&monitor->doorbells[channel]);
    lp_connector_destroy(monitor->connector);
    monitor->connector = NULL;
    lp_fd_close(&monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
}

void lp_monitor_destroy(struct lp_monitor *monitor)
{
    if (!monitor)
        return;
    if (join_thread(monitor)) {
        free_monitor(monitor);
    } else {
        monitor->thread_frees = true;
        pthread_detach(monitor->thread);
    }
}

int lp_monitor_doorbell(const struct lp_monitor *monitor, enum lp_channel channel)
{
    return monitor->doorbells[channel];
}

/* ---- Connections ---- */

int lp_monitor_missing_neighbour(struct lp_monitor *monitor, int excused)
{
    pthread_mutex_lock(&monitor->lock);
    int missing = lp_liveness_missing_neighbour(&monitor->liveness, excused);
    pthread_mutex_unlock(&monitor->lock);
    return missing;
}

lpcoll_result lp_monitor_dial(struct lp_monitor *monitor, int peer, enum lp_channel channel)
{
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = lp_sockets_dial(&monitor->sockets, peer, channel);
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

int lp_monitor_socket(struct lp_monitor *monitor, int peer, enum lp_channel channel)
{
    pthread_mutex_lock(&monitor->lock);
    int fd = monitor->sockets.to[peer][channel].fd;
    pthread_mutex_unlock(&monitor->lock);
    return fd;
}

lpcoll_result lp_monitor_dial_rail(struct lp_monitor *monitor, struct lp_connection connection,
                                   const struct lp_address *from, const struct lp_address *to)
{
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = lp_sockets_dial_rail(&monitor->sockets, connection, from, to);
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

lpcoll_result lp_monitor_rail_socket(struct lp_monitor *monitor, struct lp_connection connection,
                                     int *fd)
{
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = lp_sockets_find_rail(&monitor->sockets, connection, fd);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

bool lp_monitor_is_unreachable(struct lp_monitor *monitor, int peer, enum lp_channel channel)
{
    pthread_mutex_lock(&monitor->lock);
    bool unreachable = monitor->sockets.to[peer][channel].is_unreachable;
    pthread_mutex_unlock(&monitor->lock);
    return unreachable;
}

int lp_monitor_take_socket(struct lp_monitor *monitor, int peer, enum lp_channel channel)
{
    pthread_mutex_lock(&monitor->lock);
    int fd = monitor->sockets.to[peer][channel].fd;
    monitor->sockets.to[peer][channel].fd = -1;
    pthread_mutex_unlock(&monitor->lock);
    return fd;
}

/* ---- Calls ---- */

lpcoll_result lp_monitor_enter(struct lp_monitor *monitor, const struct lp_signature *signature)
{
    pthread_mutex_lock(&monitor->lock);
    if (monitor->failure.code == LPCOLL_SUCCESS)
        lp_gossip_enter(&monitor->gossip, signature);
    lpcoll_result result = check_notices(monitor, 0, false);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

void lp_monitor_finish(struct lp_monitor *monitor)
{
    atomic_fetch_add(&monitor->unfinished, 1);
}

void lp_monitor_note_progress(struct lp_monitor *monitor)
{
    atomic_fetch_add_explicit(&monitor->moves, 1, memory_order_relaxed);
}

uint64_t lp_monitor_progress(const struct lp_monitor *monitor)
{
    return atomic_load(&monitor->unfinished) + atomic_load(&monitor->moves);
}

double lp_monitor_timeout(const struct lp_monitor *monitor)
{
    return atomic_load(&monitor->timeout);
}

void lp_monitor_set_timeout(struct lp_monitor *monitor, double seconds)
{
    atomic_store(&monitor->timeout, seconds);
}

void lp_monitor_limit_timeout(struct lp_monitor *monitor, double seconds)
{
    if (seconds < lp_monitor_timeout(monitor))
        lp_monitor_set_timeout(monitor, seconds);
}

static lpcoll_result check(struct lp_monitor *monitor, double stalled_for, bool for_p2p)
{
    if (!atomic_load_explicit(&monitor->has_notice, memory_order_relaxed))
        return LPCOLL_SUCCESS;
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = check_notices(monitor, stalled_for, for_p2p);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

lpcoll_result lp_monitor_check(struct lp_monitor *monitor, double stalled_for)
{
    return check(monitor, stalled_for, false);
}

lpcoll_result lp_monitor_check_awaited(struct lp_monitor *monitor, int peer,
                                       enum lp_channel channel, double stalled_for)
{
    if (peer == LP_NO_RANK || stalled_for < loss_grace)
        return LPCOLL_SUCCESS;
    pthread_mutex_lock(&monitor->lock);
    bool in_vain = lp_gossip_is_gone(&monitor->gossip, peer) &&
                   !lp_gossip_has_closed(&monitor->gossip, peer) &&
                   lp_sockets_are_exhausted(&monitor->sockets, peer, channel);
    pthread_mutex_unlock(&monitor->lock);
    if (!in_vain)
        return LPCOLL_SUCCESS;
    return lp_fail(LPCOLL_ERROR_PEER, peer,
                   "lost rank %d: its connections have ended, and it takes no new ones", peer);
}

lpcoll_result lp_monitor_check_p2p(struct lp_monitor *monitor, double stalled_for)
{
    return check(monitor, stalled_for, true);
}

lpcoll_result lp_monitor_check_loss(struct lp_monitor *monitor)
{
    lpcoll_result result = LPCOLL_SUCCESS;
    pthread_mutex_lock(&monitor->lock);
    if (monitor->failure.code || lp_notice_is_set(known_loss(monitor)))
        result = check_notices(monitor, loss_grace, true);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

/* Raises the error that has ended the communicator, or that will end its next call. */
static lpcoll_result raise_known_failure(const struct lp_monitor *monitor)
{
    if (monitor->failure.code != LPCOLL_SUCCESS)
        return lp_error_raise(&monitor->failure);
    const struct lp_gossip *gossip = &monitor->gossip;
    const struct lp_notice *notice =
        lp_notice_is_set(&gossip->failure) ? &gossip->failure : known_loss(monitor);
    if (!lp_notice_is_set(notice))
        return LPCOLL_SUCCESS;
    struct lp_error error = lp_gossip_error(gossip, notice);
    return lp_error_raise(&error);
}

lpcoll_result lp_monitor_await_failure(struct lp_monitor *monitor, double seconds)
{
    double until = lp_now() + seconds;
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = raise_known_failure(monitor);
    while (result == LPCOLL_SUCCESS && !monitor->stopping &&
           lp_cond_wait_until(&monitor->news, &monitor->lock, until))
        result = raise_known_failure(monitor);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

bool lp_monitor_has_failed(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    bool failed = monitor->failure.code != LPCOLL_SUCCESS;
    pthread_mutex_unlock(&monitor->lock);
    return failed;
}

bool lp_monitor_has_ended(struct lp_monitor *monitor, int peer)
{
    pthread_mutex_lock(&monitor->lock);
    bool gone = lp_rank_set_has(&monitor->gossip.absences.gone, peer);
    pthread_mutex_unlock(&monitor->lock);
    return gone;
}

bool lp_monitor_is_in_doubt(const struct lp_monitor *monitor)
{
    return atomic_load(&monitor->is_in_doubt);
}

bool lp_monitor_is_alone(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    bool alone = monitor->liveness.search.is_alone;
    pthread_mutex_unlock(&monitor->lock);
    return alone;
}

struct lp_suspect lp_monitor_ask(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    lp_gossip_ping(&monitor->gossip);
    struct lp_suspect suspect = monitor->gossip.suspect;
    pthread_mutex_unlock(&monitor->lock);
    return suspect;
}

lpcoll_result lp_monitor_fail(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    fail_with(monitor, lp_error_last());
    lpcoll_result result = lp_error_raise(&monitor->failure);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}
