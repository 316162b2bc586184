#include "control/failure.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "base/util.h"
#include "control/monitor_state.h"

/* How long a call may stand still after a rank has vanished, in case that rank's frames are still
 * arriving. */
static const double loss_grace = 1.0;

/* ---- With the lock held ---- */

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

void lp_failure_set(struct lp_monitor *monitor, const struct lp_error *error)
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
    if (lp_notice_ends_call(&gossip->failure, gossip->recorder.call))
        return &gossip->failure;
    /* A message belongs to no call, so once it has stalled, a later call's failure ends it too. */
    if (for_p2p && stalled && lp_notice_is_set(&gossip->failure))
        return &gossip->failure;
    if (stalled && lp_notice_is_set(known_loss(monitor)))
        return known_loss(monitor);
    if (lp_notice_ends_call(&gossip->departure, gossip->recorder.call))
        return &gossip->departure;
    return NULL;
}

static lpcoll_result check_notices(struct lp_monitor *monitor, double stalled_for, bool for_p2p)
{
    const struct lp_notice *notice = find_fatal_notice(monitor, stalled_for >= loss_grace, for_p2p);
    if (notice) {
        struct lp_error error = lp_gossip_error(&monitor->gossip, notice);
        lp_failure_set(monitor, &error);
    }
    return monitor->failure.code ? lp_error_raise(&monitor->failure) : LPCOLL_SUCCESS;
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

void lp_failure_advance(struct lp_monitor *monitor, double *seconds)
{
    const struct lp_gossip *gossip = &monitor->gossip;
    infer_loss(monitor, seconds);
    if (lp_notice_is_set(&gossip->failure) || lp_notice_is_set(known_loss(monitor)) ||
        lp_notice_is_set(&gossip->departure))
        wake_waiters(monitor);
}

/* ---- From any thread ---- */

lpcoll_result lp_monitor_enter(struct lp_monitor *monitor, const struct lp_signature *signature,
                               double now)
{
    pthread_mutex_lock(&monitor->lock);
    if (monitor->failure.code == LPCOLL_SUCCESS)
        lp_gossip_enter(&monitor->gossip, signature, now);
    lpcoll_result result = check_notices(monitor, 0, false);
    pthread_mutex_unlock(&monitor->lock);
    return result;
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

lpcoll_result lp_monitor_check_running(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    lpcoll_result result = raise_known_failure(monitor);
    if (result == LPCOLL_SUCCESS && monitor->stopping)
        result = lp_fail(LPCOLL_ERROR_ABORTED, monitor->gossip.rank,
                         "the communicator was closed during a call");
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

lpcoll_result lp_monitor_fail(struct lp_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    lp_failure_set(monitor, lp_error_last());
    lpcoll_result result = lp_error_raise(&monitor->failure);
    pthread_mutex_unlock(&monitor->lock);
    return result;
}
