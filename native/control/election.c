#include "control/election.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/util.h"

/* A background thread accepts the probe, so a rank that takes this long is stopped or cut off,
 * and not merely busy. */
static const double answer_seconds = 10.0;

/* Added to each wait for a message, for the time that it takes to travel. */
static const double slack_seconds = 2.0;

/* No descriptor tells of a change in a rank's presence. */
static const double probe_poll_seconds = 0.01;

/* ---- Waiting ---- */

/* The election keeps its own deadlines, and outlives the failure that the monitor knows of. */
static lpcoll_result keep_waiting(const struct lp_election *election, struct lp_attempt *attempt)
{
    attempt->untimed = true;
    if (atomic_load(election->cancelled))
        return lp_fail(LPCOLL_ERROR_ABORTED, election->rank, "the shrink was interrupted");
    return LPCOLL_PENDING;
}

/* Ranks start a timeout apart at most, so each step that waits for another adds one. */
static double deadline_after(const struct lp_election *election, int steps)
{
    return lp_now() + steps * (election->timeout + slack_seconds);
}

struct transfer {
    const struct lp_election *election;
    int peer;
    struct pollfd socket; /* its events say which way */
    char *rest;
    size_t bytes_left;
    double deadline;
};

static lpcoll_result attempt_transfer(void *context, struct lp_attempt *attempt)
{
    struct transfer *transfer = context;
    int fd = transfer->socket.fd;
    while (transfer->bytes_left > 0) {
        ssize_t moved = transfer->socket.events == POLLOUT
                            ? send(fd, transfer->rest, transfer->bytes_left, MSG_NOSIGNAL)
                            : recv(fd, transfer->rest, transfer->bytes_left, 0);
        if (moved < 0 && errno == EAGAIN)
            break;
        if (moved <= 0)
            return lp_fail(LPCOLL_ERROR_PEER, transfer->peer,
                           "cannot shrink: rank %d died, gave up, or went on without rank %d",
                           transfer->peer, transfer->election->rank);
        transfer->rest += moved;
        transfer->bytes_left -= (size_t)moved;
    }
    if (transfer->bytes_left == 0)
        return LPCOLL_SUCCESS;
    if (lp_now() > transfer->deadline)
        return lp_fail(LPCOLL_ERROR_TIMEOUT, transfer->peer,
                       "cannot shrink: rank %d has fallen silent", transfer->peer);
    return keep_waiting(transfer->election, attempt);
}

static lpcoll_result arm_transfer(void *context, struct lp_events *events)
{
    events->at[events->count++] = ((const struct transfer *)context)->socket;
    return LPCOLL_SUCCESS;
}

static lpcoll_result move(struct lp_election *election, int peer, short direction, void *data,
                          size_t bytes, double deadline)
{
    static const struct lp_wait_ops ops = {.attempt = attempt_transfer, .arm = arm_transfer};
    struct transfer transfer = {election, peer,  {election->sockets[peer], direction, 0},
                                data,     bytes, deadline};
    struct pollfd events[2];
    return lp_wait(&election->waiter, &ops, &transfer, events);
}

/* ---- The probe ---- */

struct probe {
    const struct lp_election *election;
    struct lp_monitor *monitor;
    double start;
    int peer; /* the ranks below it are settled */
    bool warned;
};

/* Whether the rank has taken part or gone, or has had its time to. */
static bool is_settled(const struct probe *probe, int peer, double waited)
{
    if (peer == probe->election->rank || waited > probe->election->timeout)
        return true;
    enum lp_presence presence = lp_monitor_presence(probe->monitor, peer);
    return presence == LP_SILENT ? waited > answer_seconds : presence != LP_ALIVE;
}

static lpcoll_result attempt_probe(void *context, struct lp_attempt *attempt)
{
    struct probe *probe = context;
    const struct lp_election *election = probe->election;
    double waited = lp_now() - probe->start;
    while (probe->peer < election->size && is_settled(probe, probe->peer, waited))
        probe->peer++;
    if (probe->peer == election->size)
        return LPCOLL_SUCCESS;
    if (!probe->warned && waited > lp_warning_seconds(election->timeout)) {
        probe->warned = true;
        lp_log(election->options, LPCOLL_LOG_WARNING,
               "rank %d waits in shrink for rank %d to call it too; the timeout is %g s",
               election->rank, probe->peer, election->timeout);
    }
    attempt->poll_seconds = probe_poll_seconds;
    return keep_waiting(election, attempt);
}

static lpcoll_result probe_members(struct lp_election *election, struct lp_monitor *monitor)
{
    static const struct lp_wait_ops ops = {.attempt = attempt_probe};
    LP_TRY(lp_monitor_probe_members(monitor));
    LP_TRY(lp_wait(&election->waiter, &ops, &(struct probe){election, monitor, .start = lp_now()},
                   NULL));

    /* From the lowest rank up, so that the leader is known before the ranks that vote for it. */
    election->leader = election->rank;
    for (int peer = 0; peer < election->size; peer++) {
        election->is_member[peer] =
            peer == election->rank || lp_monitor_presence(monitor, peer) == LP_PRESENT;
        if (peer == election->rank || !election->is_member[peer] ||
            election->leader != election->rank)
            continue;
        election->leader = LP_MIN(peer, election->rank);
        election->sockets[peer] = lp_monitor_take_member_socket(monitor, peer);
    }
    return LPCOLL_SUCCESS;
}

/* ---- The vote ---- */

/* Sends to every voter. One that cannot be told will be missed in the next step. */
static lpcoll_result announce(struct lp_election *election, void *data, size_t bytes)
{
    double deadline = deadline_after(election, 1);
    for (int peer = 0; peer < election->size; peer++) {
        if (election->sockets[peer] >= 0 &&
            move(election, peer, POLLOUT, data, bytes, deadline) == LPCOLL_ERROR_ABORTED)
            return LPCOLL_ERROR_ABORTED;
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result count_votes(struct lp_election *election)
{
    double deadline = deadline_after(election, 1);
    for (int peer = election->rank + 1; peer < election->size; peer++) {
        if (!election->is_member[peer])
            continue;
        uint64_t finished = 0;
        lpcoll_result result = move(election, peer, POLLIN, &finished, sizeof finished, deadline);
        if (result == LPCOLL_ERROR_ABORTED)
            return result;
        election->is_member[peer] = result == LPCOLL_SUCCESS;
        if (result == LPCOLL_SUCCESS)
            election->completed = LP_MIN(election->completed, finished);
        else
            lp_fd_close(&election->sockets[peer]);
    }
    LP_TRY(announce(election, &election->completed, sizeof election->completed));
    return announce(election, election->is_member, (size_t)election->size);
}

static lpcoll_result vote(struct lp_election *election)
{
    int leader = election->leader;
    double deadline = deadline_after(election, 2);
    uint64_t *completed = &election->completed;
    LP_TRY(move(election, leader, POLLOUT, completed, sizeof *completed, deadline));
    LP_TRY(move(election, leader, POLLIN, completed, sizeof *completed, deadline));
    LP_TRY(move(election, leader, POLLIN, election->is_member, (size_t)election->size, deadline));
    if (!election->is_member[election->rank])
        return lp_fail(LPCOLL_ERROR_PEER, leader, "rank %d sent a malformed message", leader);
    return LPCOLL_SUCCESS;
}

static int count_members(const struct lp_election *election)
{
    int members = 0;
    for (int rank = 0; rank < election->size; rank++)
        members += election->is_member[rank] != 0;
    return members;
}

static lpcoll_result check_quorum(const struct lp_election *election)
{
    int members = count_members(election);
    if (2 * members > election->size || (2 * members == election->size && election->is_member[0]))
        return LPCOLL_SUCCESS;
    int missing = 0;
    while (election->is_member[missing])
        missing++;
    return lp_fail(LPCOLL_ERROR_PEER, missing,
                   "cannot shrink: only %d of %d ranks took part, and rank %d is the first that "
                   "did not; it takes a majority, or half with rank 0",
                   members, election->size, missing);
}

lpcoll_result lp_election_hold(struct lp_election *election, struct lp_monitor *monitor,
                               uint64_t calls_finished)
{
    size_t size = (size_t)election->size;
    election->waiter = (struct lp_waiter){election->options, election->rank, .interruptible = true};
    election->completed = calls_finished;
    election->is_member = lp_allocate(size, sizeof *election->is_member);
    election->sockets = election->is_member ? lp_allocate(size, sizeof *election->sockets) : NULL;
    if (!election->sockets)
        return LPCOLL_ERROR_SYSTEM;
    for (int rank = 0; rank < election->size; rank++)
        election->sockets[rank] = -1;

    LP_TRY(probe_members(election, monitor));
    LP_TRY(election->leader == election->rank ? count_votes(election) : vote(election));
    return check_quorum(election);
}

/* ---- Afterwards ---- */

/* The leader's reply starts with the member that failed it, or LP_NO_RANK. */
static lpcoll_result gather_as_leader(struct lp_election *election, char *all, size_t bytes)
{
    double deadline = deadline_after(election, 1);
    int32_t missed = LP_NO_RANK;
    size_t gathered = bytes;
    for (int peer = election->rank + 1; peer < election->size; peer++) {
        if (!election->is_member[peer])
            continue;
        if (move(election, peer, POLLIN, all + gathered, bytes, deadline) != LPCOLL_SUCCESS) {
            struct lp_error error = *lp_error_last();
            missed = error.rank;
            announce(election, &missed, sizeof missed);
            return lp_error_raise(&error);
        }
        gathered += bytes;
    }
    LP_TRY(announce(election, &missed, sizeof missed));
    return announce(election, all, gathered);
}

lpcoll_result lp_election_allgather(struct lp_election *election, const void *mine, void *all,
                                    size_t bytes)
{
    int leader = election->leader;
    memcpy(all, mine, bytes); /* the leader's place, as it is the lowest member */
    if (leader == election->rank)
        return gather_as_leader(election, all, bytes);

    double deadline = deadline_after(election, 2);
    int32_t missed = LP_NO_RANK;
    LP_TRY(move(election, leader, POLLOUT, all, bytes, deadline));
    LP_TRY(move(election, leader, POLLIN, &missed, sizeof missed, deadline));
    if (missed >= 0 && missed < election->size)
        return lp_fail(LPCOLL_ERROR_PEER, missed, "cannot shrink: rank %d was lost as well",
                       missed);
    return move(election, leader, POLLIN, all, (size_t)count_members(election) * bytes, deadline);
}

void lp_election_free(struct lp_election *election)
{
    for (int rank = 0; election->sockets && rank < election->size; rank++)
        lp_fd_close(&election->sockets[rank]);
    free(election->sockets);
    free(election->is_member);
}
