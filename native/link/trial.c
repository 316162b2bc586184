#include "link/trial.h"

#include "base/clock.h"
#include "base/error.h"

/* More than any path's MTU, so that a switch with a smaller one fails the probe. */
enum { PROBE_BYTES = 12 * 1024 };

/* A stage takes milliseconds where all is well. While other paths wait for their turn, one that
 * leads nowhere has to be given up soon. */
static const double brief_seconds = 3.0;
static const double probe_seconds = 10.0;
static const double connect_seconds = 35.0; /* a card's address may not resolve in 30 attempts */

static double allowed_seconds(const struct lp_trial *trial)
{
    bool connects = trial->stage == LP_TRIAL_CONNECT;
    if (trial->is_last_chance)
        return connects ? connect_seconds : probe_seconds;
    return connects && trial->is_matched ? probe_seconds : brief_seconds;
}

static void enter(struct lp_trial *trial, enum lp_trial_stage stage)
{
    trial->stage = stage;
    trial->started = false;
    trial->deadline = lp_running_time() + allowed_seconds(trial);
}

void lp_trial_begin(struct lp_trial *trial)
{
    enter(trial, trial->connection.rail > 0 ? LP_TRIAL_DIAL : LP_TRIAL_OFFER);
}

void lp_trial_next_stage(struct lp_trial *trial, const struct lp_offer *theirs)
{
    if (trial->stage == LP_TRIAL_OFFER)
        trial->theirs = *theirs;
    /* A further socket may connect, and then lose all but small packets. */
    bool skips_probe = trial->stage == LP_TRIAL_CONNECT && trial->connection.rail == 0 &&
                       !trial->rail.transport->ops->needs_probe;
    enter(trial, skips_probe ? LP_TRIAL_PASSED : trial->stage + 1);
}

/* ---- The stages; one that is pending records what it lacks ---- */

static const struct lp_address *address_of(const struct lp_trial *trial, int rank,
                                           const struct lp_path *path)
{
    return &trial->peers->info[rank].addresses.at[path->address % LP_MAX_ADDRESSES];
}

static lpcoll_result dial(struct lp_trial *trial)
{
    int peer = trial->connection.peer;
    const struct lp_address *mine = address_of(trial, trial->peers->rank, &trial->rail.mine);
    if (!trial->started)
        LP_TRY(lp_monitor_dial_rail(trial->monitor, trial->connection, mine,
                                    address_of(trial, peer, &trial->rail.theirs)));
    trial->started = true;
    trial->socket.infiniband = mine->flags & LP_INFINIBAND;
    lpcoll_result result =
        lp_monitor_rail_socket(trial->monitor, trial->connection, &trial->socket.fd);
    if (result == LPCOLL_SUCCESS)
        return result;
    return lp_fail(result, peer, "no connection could be made");
}

static lpcoll_result offer(struct lp_trial *trial)
{
    struct lp_transport *transport = trial->rail.transport;
    LP_TRY(transport->ops->offer(transport, trial->connection.peer, &trial->socket, &trial->mine));
    trial->offered = true;
    return LPCOLL_SUCCESS;
}

/* One frame each way. This end's may need its help until it has left. */
static lpcoll_result swap_test_frames(struct lp_trial *trial)
{
    struct lp_transport *transport = trial->rail.transport;
    const struct lp_transport_ops *ops = transport->ops;
    int peer = trial->connection.peer;
    if (!trial->started) {
        void *mine = NULL;
        LP_TRY(ops->acquire(transport, peer, PROBE_BYTES, &mine));
        memset(mine, 0, PROBE_BYTES);
        LP_TRY(ops->commit(transport, peer, PROBE_BYTES));
        trial->started = true;
    }
    if (!trial->answered) {
        LP_TRY(ops->receive(transport, peer, 0, &(const void *){NULL}, &(size_t){0}));
        LP_TRY(ops->release(transport, peer));
        trial->answered = true;
    }
    if (ops->progress(transport) > LPCOLL_PENDING && lpcoll_last_error_rank() == peer)
        return LPCOLL_ERROR_PEER;
    return ops->is_drained(transport, peer) ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

static lpcoll_result probe(struct lp_trial *trial)
{
    lpcoll_result result = swap_test_frames(trial);
    if (result != LPCOLL_PENDING)
        return result;
    return lp_fail(result, trial->connection.peer,
                   "a test frame of %d KiB did not get through (check the cables, and the MTU of "
                   "every switch on the way)",
                   PROBE_BYTES / 1024);
}

static lpcoll_result do_stage(struct lp_trial *trial)
{
    struct lp_transport *transport = trial->rail.transport;
    switch (trial->stage) {
    case LP_TRIAL_DIAL:
        return dial(trial);
    case LP_TRIAL_OFFER:
        return offer(trial);
    case LP_TRIAL_CONNECT:
        return transport->ops->connect(transport, trial->connection.peer, &trial->theirs);
    default:
        return probe(trial);
    }
}

lpcoll_result lp_trial_advance(struct lp_trial *trial)
{
    lpcoll_result result = do_stage(trial);
    if (result != LPCOLL_PENDING || lp_running_time() < trial->deadline)
        return result;
    return lp_fail(LPCOLL_ERROR_PEER, trial->connection.peer, "after %g s, %s",
                   allowed_seconds(trial), lpcoll_last_error());
}

lpcoll_result lp_trial_arm(const struct lp_trial *trial, struct pollfd *event)
{
    struct lp_transport *transport = trial->rail.transport;
    *event = (struct pollfd){.fd = -1}; /* the monitor's doorbell announces a socket */
    if (trial->stage == LP_TRIAL_PROBE)
        return transport->ops->arm_receive(transport, trial->connection.peer, event);
    if (trial->stage == LP_TRIAL_CONNECT && transport->ops->arm_connect)
        *event = transport->ops->arm_connect(transport, trial->connection.peer);
    return LPCOLL_SUCCESS;
}

void lp_trial_withdraw(struct lp_trial *trial)
{
    struct lp_transport *transport = trial->rail.transport;
    if (trial->offered && transport->ops->withdraw)
        transport->ops->withdraw(transport, trial->connection.peer);
    trial->offered = false;
}
