#include "control/monitor.h"

#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/fd.h"
#include "base/thread.h"

/* How long a call may stand still after a rank has vanished, in case that rank's frames are still
 * arriving. */
static const double loss_grace = 1.0;

/* How long word of a death may take to arrive, and how often to look for it. */
enum { NEWS_MILLISECONDS = 300, NEWS_STEP_MILLISECONDS = 10 };

struct connection {
    int fd;
    bool dialled;
};

struct lp_monitor {
    const struct lp_peers *peers;
    pthread_t thread;
    bool has_thread;
    int thread_doorbell;
    int doorbells[LP_PAYLOAD_CHANNELS];
    atomic_bool alarmed;         /* there is bad news, so checks must take the lock */
    _Atomic uint64_t unfinished; /* the first call that this rank has not finished */

    pthread_mutex_t lock; /* guards the rest */
    bool stopping;
    struct lp_connector *connector;
    struct lp_gossip gossip;
    struct connection (*connections)[LP_PAYLOAD_CHANNELS]; /* by peer */
    struct lp_roll_entry *roll;                            /* by peer */
    struct lp_error failure;
};

/* ---- Failure; these need the lock ---- */

static void sound_alarm(struct lp_monitor *monitor)
{
    atomic_store(&monitor->alarmed, true);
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
    lp_gossip_declare(&monitor->gossip, &notice);
    sound_alarm(monitor);
}

static bool ends_call(const struct lp_notice *notice, uint64_t call)
{
    return notice->error.code != LPCOLL_SUCCESS && notice->from_call <= call;
}

static lpcoll_result judge(struct lp_monitor *monitor, double stalled_for, bool for_p2p)
{
    const struct lp_gossip *gossip = &monitor->gossip;
    bool stuck = stalled_for >= loss_grace;
    if (ends_call(&gossip->verdict, for_p2p && stuck ? UINT64_MAX : gossip->call)) {
        struct lp_error verdict = lp_gossip_verdict(gossip);
        fail_with(monitor, &verdict);
    } else if (gossip->loss.error.code != LPCOLL_SUCCESS && stuck) {
        fail_with(monitor, &gossip->loss.error);
    } else if (ends_call(&gossip->departure, gossip->call)) {
        fail_with(monitor, &gossip->departure.error);
    }
    return monitor->failure.code ? lp_error_raise(&monitor->failure) : LPCOLL_SUCCESS;
}

/* ---- The thread ---- */

/* Only the higher rank dials, so that a pair never has two connections. Needs the lock. */
static lpcoll_result dial(struct lp_monitor *monitor, int peer, enum lp_channel channel)
{
    struct connection *connection = &monitor->connections[peer][channel];
    if (connection->dialled || connection->fd >= 0)
        return LPCOLL_SUCCESS;
    connection->dialled = true;
    return lp_connector_dial(monitor->connector, peer,
                             peer < monitor->gossip.rank ? channel : LP_CALL_BACK_CHANNEL);
}

static void on_connected(void *context, int peer, enum lp_channel channel, int fd, bool dialled)
{
    struct lp_monitor *monitor = context;
    if (channel == LP_CONTROL_CHANNEL) {
        lp_gossip_add_neighbour(&monitor->gossip, peer, fd);
        lp_doorbell_ring(monitor->doorbells[LP_DATA_CHANNEL]);
    } else if (channel == LP_ROLL_CALL_CHANNEL) {
        lp_roll_entry_connect(&monitor->roll[peer], fd, dialled);
    } else if ((int)channel < LP_PAYLOAD_CHANNELS && monitor->connections[peer][channel].fd < 0) {
        monitor->connections[peer][channel].fd = fd;
        lp_doorbell_ring(monitor->doorbells[channel]);
    } else {
        lp_fd_close(&fd);
    }
    if (channel == LP_CALL_BACK_CHANNEL && !dialled &&
        dial(monitor, peer, LP_P2P_CHANNEL) != LPCOLL_SUCCESS)
        fail_with(monitor, lp_error_last());
}

static void on_connection_failed(void *context)
{
    struct lp_monitor *monitor = context;
    const struct lp_error *error = lp_error_last();
    if (error->code != LPCOLL_ERROR_PEER) {
        fail_with(monitor, error);
        return;
    }
    monitor->roll[error->rank].unreachable = true;
    /* A peer may connect, send and leave while it is still being asked to call back. */
    const struct connection *data = &monitor->connections[error->rank][LP_DATA_CHANNEL];
    if (monitor->connections[error->rank][LP_P2P_CHANNEL].fd < 0 || (data->dialled && data->fd < 0))
        lp_gossip_report_loss(&monitor->gossip, error);
}

static void *serve(void *argument)
{
    enum { DOORBELL, SWITCHBOARD, NEIGHBOURS };
    struct lp_monitor *monitor = argument;
    struct lp_gossip *gossip = &monitor->gossip;
    struct pollfd events[NEIGHBOURS + LP_MAX_NEIGHBOURS] = {
        [DOORBELL] = {monitor->thread_doorbell, POLLIN, 0},
        [SWITCHBOARD] = {lp_connector_fd(monitor->connector), POLLIN, 0},
    };

    pthread_mutex_lock(&monitor->lock);
    while (!monitor->stopping) {
        int milliseconds = lp_connector_advance(monitor->connector);
        if (gossip->verdict.error.code || gossip->loss.error.code || gossip->departure.error.code)
            sound_alarm(monitor);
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
    /* Dialling round the circle means that someone notices any rank that died before it called. */
    for (int level = 0; level < lp_gossip_degree(peers->size); level++)
        LP_TRY(lp_connector_dial(monitor->connector, (peers->rank + (1 << level)) % peers->size,
                                 LP_CONTROL_CHANNEL));
    LP_TRY(lp_thread_start(&monitor->thread, "lpcoll-control", serve, monitor));
    monitor->has_thread = true;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_monitor_start(const struct lp_peers *peers, struct lp_monitor **monitor)
{
    struct lp_monitor *made = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->connections = lp_allocate((size_t)peers->size, sizeof *made->connections);
    made->roll = lp_allocate((size_t)peers->size, sizeof *made->roll);
    if (!made->connections || !made->roll) {
        free(made->connections);
        free(made->roll);
        free(made);
        return LPCOLL_ERROR_SYSTEM;
    }
    made->peers = peers;
    pthread_mutex_init(&made->lock, NULL);
    lp_gossip_init(&made->gossip, peers->rank, peers->size);
    made->thread_doorbell = lp_doorbell_open();
    bool has_doorbells = made->thread_doorbell >= 0;
    for (int channel = 0; channel < LP_PAYLOAD_CHANNELS; channel++) {
        made->doorbells[channel] = lp_doorbell_open();
        has_doorbells &= made->doorbells[channel] >= 0;
        for (int peer = 0; peer < peers->size; peer++)
            made->connections[peer][channel].fd = -1;
    }
    for (int peer = 0; peer < peers->size; peer++)
        lp_roll_entry_init(&made->roll[peer]);
    *monitor = made;
    if (!has_doorbells)
        return lp_fail_errno("cannot make an eventfd");
    return peers->size > 1 ? start_thread(made) : LPCOLL_SUCCESS;
}

void lp_monitor_stop(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    monitor->stopping = true;
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
    if (monitor->has_thread)
        pthread_join(monitor->thread, NULL);
    monitor->has_thread = false;

    pthread_mutex_lock(&monitor->lock);
    lp_gossip_leave(&monitor->gossip, atomic_load(&monitor->unfinished));
    for (int channel = 0; channel < LP_PAYLOAD_CHANNELS; channel++) {
        for (int peer = 0; peer < monitor->gossip.size; peer++)
            lp_fd_close(&monitor->connections[peer][channel].fd);
        lp_fd_close(&monitor->doorbells[channel]);
    }
    for (int peer = 0; peer < monitor->gossip.size; peer++)
        lp_roll_entry_close(&monitor->roll[peer]);
    lp_connector_destroy(monitor->connector);
    monitor->connector = NULL;
    lp_fd_close(&monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
}

void lp_monitor_destroy(struct lp_monitor *monitor)
{
    if (!monitor)
        return;
    pthread_mutex_destroy(&monitor->lock);
    free(monitor->connections);
    free(monitor->roll);
    free(monitor);
}

int lp_monitor_doorbell(const struct lp_monitor *monitor, enum lp_channel channel)
{
    return monitor->doorbells[channel];
}

/* ---- Connections ---- */

int lp_monitor_missing_neighbour(struct lp_monitor *monitor, int excused)
{
    const struct lp_gossip *gossip = &monitor->gossip;
    int size = gossip->size;
    int missing = LP_NO_RANK;
    bool counted[LP_MAX_NEIGHBOURS] = {false}; /* two ranks may be linked both ways */
    pthread_mutex_lock(&monitor->lock);
    for (int link = 0; link < 2 * lp_gossip_degree(size); link++) {
        int distance = 1 << link / 2;
        int peer = (gossip->rank + (link % 2 ? size - distance : distance)) % size;
        int i = 0;
        while (i < gossip->neighbour_count && (counted[i] || gossip->neighbours[i].rank != peer))
            i++;
        if (i < gossip->neighbour_count)
            counted[i] = true;
        else if (peer != excused)
            missing = peer;
    }
    pthread_mutex_unlock(&monitor->lock);
    return missing;
}

lpcoll_result lp_monitor_dial(struct lp_monitor *monitor, int peer, enum lp_channel channel)
{
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = dial(monitor, peer, channel);
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

int lp_monitor_socket(struct lp_monitor *monitor, int peer, enum lp_channel channel)
{
    pthread_mutex_lock(&monitor->lock);
    int fd = monitor->connections[peer][channel].fd;
    pthread_mutex_unlock(&monitor->lock);
    return fd;
}

/* ---- The roll call ---- */

lpcoll_result lp_monitor_call_roll(struct lp_monitor *monitor)
{
    lpcoll_result result = LPCOLL_SUCCESS;
    pthread_mutex_lock(&monitor->lock);
    for (int peer = 0; peer < monitor->gossip.size && result == LPCOLL_SUCCESS; peer++) {
        monitor->roll[peer].unreachable = false;
        if (peer != monitor->gossip.rank)
            result = lp_connector_dial(monitor->connector, peer, LP_ROLL_CALL_CHANNEL);
    }
    lp_doorbell_ring(monitor->thread_doorbell);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}

enum lp_presence lp_monitor_presence(struct lp_monitor *monitor, int peer)
{
    pthread_mutex_lock(&monitor->lock);
    enum lp_presence presence = lp_roll_entry_presence(&monitor->roll[peer]);
    pthread_mutex_unlock(&monitor->lock);
    return presence;
}

int lp_monitor_take_roll_socket(struct lp_monitor *monitor, int peer)
{
    pthread_mutex_lock(&monitor->lock);
    struct lp_roll_entry *entry = &monitor->roll[peer];
    int *place = peer < monitor->gossip.rank ? &entry->dialled : &entry->accepted;
    int fd = *place;
    *place = -1;
    pthread_mutex_unlock(&monitor->lock);
    return fd;
}

/* ---- Calls ---- */

lpcoll_result lp_monitor_enter(struct lp_monitor *monitor, const struct lp_signature *signature)
{
    pthread_mutex_lock(&monitor->lock);
    if (monitor->failure.code == LPCOLL_SUCCESS)
        lp_gossip_enter(&monitor->gossip, signature);
    lpcoll_result result = judge(monitor, 0, false);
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
    if (!atomic_load_explicit(&monitor->alarmed, memory_order_relaxed))
        return LPCOLL_SUCCESS;
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = judge(monitor, stalled_for, for_p2p);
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

lpcoll_result lp_monitor_rule_out_loss(struct lp_monitor *monitor)
{
    lpcoll_result result = LPCOLL_SUCCESS;
    for (int waited = 0; result == LPCOLL_SUCCESS && waited < NEWS_MILLISECONDS;
         waited += NEWS_STEP_MILLISECONDS) {
        poll(NULL, 0, waited ? NEWS_STEP_MILLISECONDS : 0);
        pthread_mutex_lock(&monitor->lock);
        if (monitor->failure.code || monitor->gossip.loss.error.code)
            result = judge(monitor, loss_grace, true);
        pthread_mutex_unlock(&monitor->lock);
    }
    return result;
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
    lp_gossip_ask(&monitor->gossip);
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
