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
#include "control/monitor_state.h"

/* At the end of a job, every rank has news of every other. */
static const double changes_period = 0.1;

/* ---- The thread ---- */

static void fail_unless(struct lp_monitor *monitor, lpcoll_result result)
{
    if (result != LPCOLL_SUCCESS)
        lp_failure_set(monitor, lp_error_last());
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
    lp_failure_set(context, lp_error_last());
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
    lp_gossip_serve_tree(gossip, &seconds);
    lp_sockets_advance(&monitor->sockets);
    lp_connector_start_attempts(monitor->connector);
    spread_changes(monitor, &seconds);
    lp_failure_advance(monitor, &seconds);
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
    return peers->size > 1 || peers->port ? start_thread(created) : LPCOLL_SUCCESS;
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

static lpcoll_result open_port(struct lp_monitor *monitor, struct lp_peers *peers)
{
    if (monitor->stopping)
        return lp_fail_argument("the communicator is closed");
    LP_TRY(lp_peers_open_port(peers, monitor->options));
    if (monitor->has_thread)
        return lp_connector_watch_listeners(monitor->connector);
    /* A lone rank has had nobody to listen to. */
    lpcoll_result result = start_thread(monitor);
    if (result != LPCOLL_SUCCESS) {
        lp_connector_destroy(monitor->connector);
        free(monitor->events);
        monitor->connector = NULL;
        monitor->events = NULL;
    }
    return result;
}

lpcoll_result lp_monitor_open_port(struct lp_monitor *monitor, struct lp_peers *peers,
                                   struct lp_port **port)
{
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = open_port(monitor, peers);
    *port = result == LPCOLL_SUCCESS ? lp_port_retain(peers->port) : NULL;
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

struct lp_port *lp_monitor_port(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    bool is_open = !monitor->stopping && monitor->has_thread;
    struct lp_port *port = is_open ? lp_port_retain(monitor->peers->port) : NULL;
    pthread_mutex_unlock(&monitor->lock);
    return port;
}

/* ---- Calls ---- */

void lp_monitor_finish(struct lp_monitor *monitor, double now)
{
    atomic_store_explicit(&monitor->gossip.recorder.finished_at, now, memory_order_relaxed);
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

bool lp_monitor_has_ended(struct lp_monitor *monitor, int peer)
{
    pthread_mutex_lock(&monitor->lock);
    bool gone = lp_rank_set_has(&monitor->gossip.absences.gone, peer);
    pthread_mutex_unlock(&monitor->lock);
    return gone;
}

uint64_t lp_monitor_first_departure(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    const struct lp_notice *departure = &monitor->gossip.departure;
    uint64_t call = lp_notice_is_set(departure) ? departure->from_call : LP_NO_DEPARTURE;
    pthread_mutex_unlock(&monitor->lock);
    return call;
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

/* ---- The flight recorder ---- */

void lp_monitor_note_message(struct lp_monitor *monitor, const char *description)
{
    pthread_mutex_lock(&monitor->lock);
    lp_recorder_note_message(&monitor->gossip.recorder, description);
    pthread_mutex_unlock(&monitor->lock);
}

void lp_monitor_explain_stall(struct lp_monitor *monitor, const struct lp_suspect *suspect,
                              char *text, size_t bytes)
{
    bool has_position = suspect->rank != LP_NO_RANK && !suspect->silent;
    pthread_mutex_lock(&monitor->lock);
    lp_recorder_explain_stall(&monitor->gossip.recorder, monitor->gossip.rank, suspect->rank,
                              has_position ? &suspect->position : NULL, text, bytes);
    pthread_mutex_unlock(&monitor->lock);
}

/* ---- Surveys and clocks ---- */

const struct lp_survey *lp_monitor_survey(const struct lp_monitor *monitor)
{
    return &monitor->gossip.survey;
}

void lp_monitor_begin_survey(struct lp_monitor *monitor, uint64_t call)
{
    pthread_mutex_lock(&monitor->lock);
    lp_survey_begin(&monitor->gossip.survey, call);
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
}

void lp_monitor_report(struct lp_monitor *monitor, const struct lp_report *report)
{
    pthread_mutex_lock(&monitor->lock);
    lp_survey_add(&monitor->gossip.survey, report);
    if (monitor->gossip.rank != 0)
        lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
}

struct lp_clock_offset lp_monitor_clock_offset(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    struct lp_clock_sync *sync = &monitor->gossip.clock;
    lp_clock_sync_renew(sync);
    if (sync->questions_left > 0)
        lp_doorbell_ring(monitor->thread_doorbell);
    struct lp_clock_offset offset = sync->offset;
    pthread_mutex_unlock(&monitor->lock);
    return offset;
}
