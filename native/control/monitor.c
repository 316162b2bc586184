#include "control/monitor.h"

#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "control/sockets.h"

/* How long a call may stand still after a rank has vanished, in case that rank's frames are still
 * arriving. */
static const double loss_grace = 1.0;

struct lp_monitor {
    const struct lp_peers *peers;
    pthread_t thread;
    bool has_thread;
    int thread_doorbell;
    int doorbells[LP_PAYLOAD_CHANNELS];
    atomic_bool has_notice;      /* so checks must take the lock */
    _Atomic uint64_t unfinished; /* the first call that this rank has not finished */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t news;  /* of a notice, or of the stop */
    bool stopping;
    struct lp_connector *connector;
    struct lp_gossip gossip;
    struct lp_sockets sockets;
    struct lp_membership membership;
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
}

/* The notice that ends the current call, or a send or receive; NULL if it may go on. */
static const struct lp_notice *find_fatal_notice(const struct lp_gossip *gossip, bool stalled,
                                                 bool for_p2p)
{
    if (lp_notice_ends_call(&gossip->failure, gossip->call))
        return &gossip->failure;
    /* A message belongs to no call, so once it has stalled, a later call's failure ends it too. */
    if (for_p2p && stalled && lp_notice_is_set(&gossip->failure))
        return &gossip->failure;
    if (stalled && lp_notice_is_set(&gossip->loss))
        return &gossip->loss;
    if (lp_notice_ends_call(&gossip->departure, gossip->call))
        return &gossip->departure;
    return NULL;
}

static lpcoll_result check_notices(struct lp_monitor *monitor, double stalled_for, bool for_p2p)
{
    const struct lp_notice *notice =
        find_fatal_notice(&monitor->gossip, stalled_for >= loss_grace, for_p2p);
    if (notice) {
        struct lp_error error = lp_gossip_error(&monitor->gossip, notice);
        fail_with(monitor, &error);
    }
    return monitor->failure.code ? lp_error_raise(&monitor->failure) : LPCOLL_SUCCESS;
}

/* ---- The thread ---- */

static void dial_back(struct lp_monitor *monitor, int peer)
{
    lpcoll_result result =
        lp_sockets_dial(&monitor->sockets, monitor->connector, peer, LP_P2P_CHANNEL);
    if (result != LPCOLL_SUCCESS)
        fail_with(monitor, lp_error_last());
}

static void on_connected(void *context, struct lp_connection connection, int fd, bool dialled)
{
    struct lp_monitor *monitor = context;
    int peer = connection.peer;
    enum lp_channel channel = connection.channel;
    if (channel == LP_CONTROL_CHANNEL) {
        lp_gossip_add_neighbour(&monitor->gossip, peer, fd);
        lp_doorbell_ring(monitor->doorbells[LP_DATA_CHANNEL]);
    } else if (channel == LP_MEMBERSHIP_CHANNEL) {
        lp_membership_add_socket(&monitor->membership, peer, fd, dialled);
    } else if (channel == LP_DIAL_BACK_CHANNEL) {
        lp_fd_close(&fd);
        if (!dialled)
            dial_back(monitor, peer);
    } else {
        lp_sockets_add(&monitor->sockets, connection, fd);
        lp_doorbell_ring(monitor->doorbells[channel]);
    }
}

static void on_connection_failed(void *context)
{
    struct lp_monitor *monitor = context;
    const struct lp_error *error = lp_error_last();
    if (error->code != LPCOLL_ERROR_PEER) {
        fail_with(monitor, error);
        return;
    }
    monitor->membership.members[error->rank].unreachable = true;
    if (lp_sockets_need_peer(&monitor->sockets, error->rank))
        lp_gossip_report_loss(&monitor->gossip, error);
}

static void *serve(void *argument)
{
    enum { DOORBELL, CONNECTOR, NEIGHBOURS };
    struct lp_monitor *monitor = argument;
    struct lp_gossip *gossip = &monitor->gossip;
    struct pollfd events[NEIGHBOURS + LP_MAX_NEIGHBOURS] = {
        [DOORBELL] = {monitor->thread_doorbell, POLLIN, 0},
        [CONNECTOR] = {lp_connector_fd(monitor->connector), POLLIN, 0},
    };

    pthread_mutex_lock(&monitor->lock);
    while (!monitor->stopping) {
        int milliseconds = lp_connector_advance(monitor->connector);
        if (lp_notice_is_set(&gossip->failure) || lp_notice_is_set(&gossip->loss) ||
            lp_notice_is_set(&gossip->departure))
            wake_waiters(monitor);
        int neighbours = gossip->neighbour_count;
        for (int i = 0; i < neighbours; i++)
            events[NEIGHBOURS + i] = (struct pollfd){gossip->neighbours[i].fd, POLLIN, 0};

        pthread_mutex_unlock(&monitor->lock);
        poll(events, NEIGHBOURS + (nfds_t)neighbours, milliseconds);
        if (events[DOORBELL].revents)
            lp_doorbell_clear(monitor->thread_doorbell);
        pthread_mutex_lock(&monitor->lock);

        for (int i = 0; i < neighbours; i++) {
            if (events[NEIGHBOURS + i].revents)
                lp_gossip_read(gossip, &gossip->neighbours[i]);
        }
    }
    pthread_mutex_unlock(&monitor->lock);
    return NULL;
}

static lpcoll_result start_thread(struct lp_monitor *monitor)
{
    const struct lp_peers *peers = monitor->peers;
    struct lp_connector_handler handler = {on_connected, on_connection_failed, monitor};
    LP_TRY(lp_connector_create(peers, handler, &monitor->connector));
    /* Dialling round the circle means that someone notices any rank that died before it dialled. */
    for (int level = 0; level < lp_gossip_degree(peers->size); level++)
        LP_TRY(lp_connector_dial(monitor->connector, (peers->rank + (1 << level)) % peers->size,
                                 LP_CONTROL_CHANNEL));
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

lpcoll_result lp_monitor_start(const struct lp_peers *peers, struct lp_monitor **monitor)
{
    struct lp_monitor *created = *monitor = lp_allocate(1, sizeof *created);
    if (!created)
        return LPCOLL_ERROR_SYSTEM;
    created->peers = peers;
    pthread_mutex_init(&created->lock, NULL);
    lp_cond_init(&created->news);
    lp_gossip_init(&created->gossip, peers->rank, peers->size);
    LP_TRY(open_doorbells(created));
    LP_TRY(lp_sockets_init(&created->sockets, peers->rank, peers->size));
    LP_TRY(lp_membership_init(&created->membership, peers->rank, peers->size));
    return peers->size > 1 ? start_thread(created) : LPCOLL_SUCCESS;
}

void lp_monitor_stop(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    monitor->stopping = true;
    pthread_cond_broadcast(&monitor->news);
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
    if (monitor->has_thread)
        pthread_join(monitor->thread, NULL);
    monitor->has_thread = false;

    pthread_mutex_lock(&monitor->lock);
    lp_gossip_leave(&monitor->gossip, atomic_load(&monitor->unfinished));
    lp_sockets_close(&monitor->sockets);
    lp_membership_close(&monitor->membership);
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
    pthread_cond_destroy(&monitor->news);
    pthread_mutex_destroy(&monitor->lock);
    free(monitor->sockets.to);
    free(monitor->membership.members);
    free(monitor);
}

int lp_monitor_doorbell(const struct lp_monitor *monitor, enum lp_channel channel)
{
    return monitor->doorbells[channel];
}

/* ---- Connections ---- */

int lp_monitor_missing_neighbour(struct lp_monitor *monitor, int excused)
{
    pthread_mutex_lock(&monitor->lock);
    int missing = lp_gossip_missing_neighbour(&monitor->gossip, excused);
    pthread_mutex_unlock(&monitor->lock);
    return missing;
}

lpcoll_result lp_monitor_dial(struct lp_monitor *monitor, int peer, enum lp_channel channel)
{
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = lp_sockets_dial(&monitor->sockets, monitor->connector, peer, channel);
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
    lpcoll_result result = lp_connector_dial_rail(monitor->connector, connection, from, to);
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

/* ---- Membership ---- */

lpcoll_result lp_monitor_probe_members(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = lp_membership_probe(&monitor->membership, monitor->connector);
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

enum lp_presence lp_monitor_presence(struct lp_monitor *monitor, int peer)
{
    pthread_mutex_lock(&monitor->lock);
    enum lp_presence presence = lp_membership_presence(&monitor->membership, peer);
    pthread_mutex_unlock(&monitor->lock);
    return presence;
}

int lp_monitor_take_member_socket(struct lp_monitor *monitor, int peer)
{
    pthread_mutex_lock(&monitor->lock);
    int fd = lp_membership_take_socket(&monitor->membership, peer);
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

uint64_t lp_monitor_first_unfinished(const struct lp_monitor *monitor)
{
    return atomic_load(&monitor->unfinished);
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

lpcoll_result lp_monitor_check_p2p(struct lp_monitor *monitor, double stalled_for)
{
    return check(monitor, stalled_for, true);
}

lpcoll_result lp_monitor_check_loss(struct lp_monitor *monitor)
{
    lpcoll_result result = LPCOLL_SUCCESS;
    pthread_mutex_lock(&monitor->lock);
    if (monitor->failure.code || lp_notice_is_set(&monitor->gossip.loss))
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
        lp_notice_is_set(&gossip->failure) ? &gossip->failure : &gossip->loss;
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

bool lp_monitor_is_alone(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    bool alone = lp_gossip_is_alone(&monitor->gossip);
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
