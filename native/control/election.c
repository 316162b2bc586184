#include "control/election.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/socket.h"
#include "base/stream.h"
#include "base/util.h"
#include "control/membership.h"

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

/* Ranks start a timeout apart at most. */
double lp_election_step_seconds(const struct lp_election *election)
{
    return election->timeout + slack_seconds;
}

/* For a rank that may itself have to wait in so many steps first. */
static double deadline_after(const struct lp_election *election, int steps)
{
    return lp_running_time() + steps * lp_election_step_seconds(election) + slack_seconds;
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
                            ? lp_stream_send(fd, transfer->rest, transfer->bytes_left)
                            : lp_stream_receive(fd, transfer->rest, transfer->bytes_left);
        if (moved < 0 && errno == EAGAIN)
            break;
        if (moved < 0 && errno == EBADMSG)
            return lp_tls_fail_corrupt(transfer->election->rank, transfer->peer);
        if (moved <= 0)
            return lp_fail(LPCOLL_ERROR_PEER, transfer->peer,
                           "cannot shrink: rank %d has lost its connection to rank %d, which may "
                           "have gone on without it",
                           transfer->election->rank, transfer->peer);
        transfer->rest += moved;
        transfer->bytes_left -= (size_t)moved;
    }
    if (transfer->bytes_left == 0)
        return LPCOLL_SUCCESS;
    if (lp_running_time() > transfer->deadline)
        return lp_fail(LPCOLL_ERROR_TIMEOUT, transfer->peer,
                       "cannot shrink: rank %d has fallen silent", transfer->peer);
    attempt->poll_seconds = LP_INTERRUPT_SECONDS;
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

/* Sends to every rank that it has a socket to. One that cannot be told is missed in the next step,
 * but what it has sent before its end is still read, so that all ranks judge it alike. */
static lpcoll_result announce(struct lp_election *election, void *data, size_t bytes)
{
    double deadline = deadline_after(election, 0);
    for (int peer = 0; peer < election->size; peer++) {
        if (election->sockets[peer] < 0)
            continue;
        lpcoll_result result = move(election, peer, POLLOUT, data, bytes, deadline);
        if (result == LPCOLL_ERROR_ABORTED)
            return result;
        if (result == LPCOLL_ERROR_TIMEOUT) /* in the middle of the message */
            lp_fd_close(&election->sockets[peer]);
    }
    return LPCOLL_SUCCESS;
}

/* Closes the socket of a rank that does not send it in time. Only an interrupt is an error. */
static lpcoll_result receive_or_drop(struct lp_election *election, int peer, void *data,
                                     size_t bytes, double deadline)
{
    if (election->sockets[peer] < 0)
        return LPCOLL_SUCCESS;
    lpcoll_result result = move(election, peer, POLLIN, data, bytes, deadline);
    if (result != LPCOLL_SUCCESS)
        lp_fd_close(&election->sockets[peer]);
    return result == LPCOLL_ERROR_ABORTED ? result : LPCOLL_SUCCESS;
}

/* Tells every rank a number, and hears theirs. For those that are not heard, it is this rank's. */
static lpcoll_result exchange(struct lp_election *election, int32_t own)
{
    LP_TRY(announce(election, &own, sizeof own));
    double deadline = deadline_after(election, 1);
    for (int rank = 0; rank < election->size; rank++) {
        int32_t theirs = own;
        LP_TRY(receive_or_drop(election, rank, &theirs, sizeof theirs, deadline));
        election->heard[rank] = election->sockets[rank] >= 0 ? theirs : own;
    }
    return LPCOLL_SUCCESS;
}

/* This rank will be in no group with that one. */
static void forget(struct lp_election *election, int peer)
{
    lp_socket_close(&election->sockets[peer]);
    election->reached.bits[peer / 8] &= (uint8_t) ~(1U << peer % 8);
}

/* As move, with the leader. LPCOLL_PENDING if that is lost, which calls for another round. */
static lpcoll_result move_with_leader(struct lp_election *election, short direction, void *data,
                                      size_t bytes, double deadline)
{
    if (election->sockets[election->leader] >= 0) {
        lpcoll_result result = move(election, election->leader, direction, data, bytes, deadline);
        if (result == LPCOLL_SUCCESS || result == LPCOLL_ERROR_ABORTED)
            return result;
    }
    forget(election, election->leader);
    return LPCOLL_PENDING;
}

/* ---- The probe ---- */

struct probe {
    struct lp_election *election;
    struct lp_monitor *monitor;
    double start;
    bool warned;
    struct lp_rank_set present;
};

/* Whether to go on waiting for a rank. Its background thread makes the connection, and it sends one
 * byte once it takes part. */
static bool is_awaited(struct probe *probe, int peer, double waited)
{
    struct lp_election *election = probe->election;
    if (peer == election->rank || lp_rank_set_has(&probe->present, peer))
        return false;
    int *fd = &election->sockets[peer];
    if (*fd < 0) {
        *fd = lp_monitor_take_socket(probe->monitor, peer, LP_MEMBERSHIP_CHANNEL);
        if (*fd < 0)
            return waited <= answer_seconds &&
                   !lp_monitor_is_unreachable(probe->monitor, peer, LP_MEMBERSHIP_CHANNEL);
        lp_rank_set_add(&election->reached, peer);
        lp_stream_send(*fd, &(char){0}, 1);
    }
    if (lp_stream_receive(*fd, &(char){0}, 1) != 1)
        return !lp_socket_is_exhausted(*fd) && !lp_tls_is_corrupt(*fd);
    lp_rank_set_add(&probe->present, peer);
    return false;
}

/* Ends once every rank has taken part or gone, or has had its time to. */
static lpcoll_result attempt_probe(void *context, struct lp_attempt *attempt)
{
    struct probe *probe = context;
    const struct lp_election *election = probe->election;
    double waited = lp_running_time() - probe->start;
    int awaited = LP_NO_RANK;
    for (int peer = election->size - 1; peer >= 0; peer--) {
        if (is_awaited(probe, peer, waited))
            awaited = peer;
    }
    if (awaited == LP_NO_RANK || waited > election->timeout)
        return LPCOLL_SUCCESS;
    if (!probe->warned && waited > lp_warning_seconds(election->timeout)) {
        probe->warned = true;
        lp_log(election->options, LPCOLL_LOG_WARNING,
               "rank %d waits in shrink for rank %d, which %s; the timeout is %g s", election->rank,
               awaited, election->sockets[awaited] < 0 ? "it cannot reach" : "has not called it",
               election->timeout);
    }
    attempt->poll_seconds = probe_poll_seconds;
    return keep_waiting(election, attempt);
}

/* Leaves sockets only to the ranks that take part. */
static lpcoll_result probe_members(struct lp_election *election, struct lp_monitor *monitor)
{
    static const struct lp_wait_ops ops = {.attempt = attempt_probe};
    for (int peer = 0; peer < election->size; peer++) {
        if (peer != election->rank)
            LP_TRY(lp_monitor_dial(monitor, peer, LP_MEMBERSHIP_CHANNEL));
    }
    struct probe probe = {election, monitor, .start = lp_running_time()};
    LP_TRY(lp_wait(&election->waiter, &ops, &probe, NULL));
    for (int peer = 0; peer < election->size; peer++) {
        if (!lp_rank_set_has(&probe.present, peer) ||
            lp_socket_has_hung_up(election->sockets[peer]))
            lp_fd_close(&election->sockets[peer]);
    }
    return LPCOLL_SUCCESS;
}

/* ---- The vote ---- */

/* Comes before each round, and after the all-gather. Since it is the same step in both places,
 * ranks that have lost their leader at different points meet here. */
static lpcoll_result agree_on_round(struct lp_election *election, bool *is_needed)
{
    LP_TRY(exchange(election, *is_needed));
    for (int rank = 0; rank < election->size; rank++)
        *is_needed |= election->heard[rank] != 0;
    return LPCOLL_SUCCESS;
}

/* Of those that have found most, the lowest. Leaves sockets only to those with the same leader, so
 * that no leader waits for the others. */
static lpcoll_result choose_leader(struct lp_election *election)
{
    struct lp_rank_set found = {0};
    int32_t own_count = 0;
    for (int peer = 0; peer < election->size; peer++) {
        if (election->sockets[peer] >= 0) {
            lp_rank_set_add(&found, peer);
            own_count++;
        }
    }
    LP_TRY(exchange(election, own_count));
    int32_t most = -1;
    for (int rank = 0; rank < election->size; rank++) {
        if ((rank == election->rank || election->sockets[rank] >= 0) &&
            election->heard[rank] > most) {
            most = election->heard[rank];
            election->leader = rank;
        }
    }

    /* One that has died since may have told only some. All choose it, and fail together. */
    LP_TRY(exchange(election, election->leader));
    for (int rank = 0; rank < election->size; rank++) {
        int32_t chosen = election->heard[rank];
        if (chosen >= 0 && chosen < election->size && lp_rank_set_has(&found, chosen) &&
            election->sockets[chosen] < 0)
            election->leader = chosen;
    }

    LP_TRY(exchange(election, election->leader));
    for (int peer = 0; peer < election->size; peer++) {
        if (election->heard[peer] != election->leader)
            lp_socket_close(&election->sockets[peer]);
    }
    return LPCOLL_SUCCESS;
}

struct ballot {
    uint64_t calls_finished;
    struct lp_rank_set reached;
};

static lpcoll_result collect_votes(struct lp_election *election, struct lp_rank_set *views,
                                   uint64_t *calls_finished)
{
    double deadline = deadline_after(election, 1);
    for (int rank = 0; rank < election->size; rank++) {
        struct ballot ballot = {election->calls_finished, election->reached};
        LP_TRY(receive_or_drop(election, rank, &ballot, sizeof ballot, deadline));
        election->is_member[rank] = rank == election->rank || election->sockets[rank] >= 0;
        views[rank] = ballot.reached;
        calls_finished[rank] = ballot.calls_finished;
    }
    return lp_membership_choose(views, election->size, election->is_member);
}

static lpcoll_result lead(struct lp_election *election)
{
    size_t size = (size_t)election->size;
    struct lp_rank_set *views = lp_allocate(size, sizeof *views);
    uint64_t *calls_finished = lp_allocate(size, sizeof *calls_finished);
    lpcoll_result result = views && calls_finished ? collect_votes(election, views, calls_finished)
                                                   : LPCOLL_ERROR_SYSTEM;
    election->completed = UINT64_MAX;
    for (size_t rank = 0; result == LPCOLL_SUCCESS && rank < size; rank++) {
        if (election->is_member[rank])
            election->completed = LP_MIN(election->completed, calls_finished[rank]);
    }
    free(views);
    free(calls_finished);
    LP_TRY(result);

    LP_TRY(announce(election, &election->completed, sizeof election->completed));
    return announce(election, election->is_member, size);
}

static lpcoll_result explain_exclusion(const struct lp_election *election)
{
    for (int rank = 0; rank < election->size; rank++) {
        if (election->is_member[rank] && !lp_rank_set_has(&election->reached, rank))
            return lp_fail(LPCOLL_ERROR_PEER, rank,
                           "cannot shrink: rank %d is left out, since it cannot reach rank %d",
                           election->rank, rank);
    }
    return lp_fail(LPCOLL_ERROR_PEER, election->leader,
                   "cannot shrink: rank %d is left out, since not all others can reach it",
                   election->rank);
}

static lpcoll_result vote(struct lp_election *election)
{
    double deadline = deadline_after(election, 2);
    uint64_t *completed = &election->completed;
    struct ballot ballot = {election->calls_finished, election->reached};
    LP_TRY(move_with_leader(election, POLLOUT, &ballot, sizeof ballot, deadline));
    LP_TRY(move_with_leader(election, POLLIN, completed, sizeof *completed, deadline));
    return move_with_leader(election, POLLIN, election->is_member, (size_t)election->size,
                            deadline);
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
                   "cannot shrink: only %d of %d ranks took part and reach each other, and rank %d "
                   "is the first of the rest; it takes a majority, or half with rank 0",
                   members, election->size, missing);
}

static lpcoll_result hold_round(struct lp_election *election)
{
    LP_TRY(choose_leader(election));
    LP_TRY(election->leader == election->rank ? lead(election) : vote(election));
    if (!election->is_member[election->rank])
        return explain_exclusion(election);
    for (int rank = 0; rank < election->size; rank++) {
        if (!election->is_member[rank])
            forget(election, rank);
    }
    return check_quorum(election);
}

/* It ends, since some rank has forgotten another before each further round. */
lpcoll_result lp_election_repeat(struct lp_election *election)
{
    for (;;) {
        lpcoll_result result = hold_round(election);
        if (result != LPCOLL_PENDING)
            return result;
        LP_TRY(agree_on_round(election, &(bool){true}));
    }
}

lpcoll_result lp_election_hold(struct lp_election *election, struct lp_monitor *monitor,
                               uint64_t calls_finished)
{
    size_t size = (size_t)election->size;
    election->waiter = (struct lp_waiter){election->options, election->rank, .interruptible = true};
    election->calls_finished = calls_finished;
    election->is_member = lp_allocate(size, sizeof *election->is_member);
    election->heard = election->is_member ? lp_allocate(size, sizeof *election->heard) : NULL;
    election->sockets = election->heard ? lp_allocate(size, sizeof *election->sockets) : NULL;
    if (!election->sockets)
        return LPCOLL_ERROR_SYSTEM;
    for (int rank = 0; rank < election->size; rank++)
        election->sockets[rank] = -1;

    LP_TRY(probe_members(election, monitor));
    LP_TRY(agree_on_round(election, &(bool){true}));
    return lp_election_repeat(election);
}

/* ---- Afterwards ---- */

/* The leader's reply starts with the member that failed it, or LP_NO_RANK. */
static lpcoll_result gather_as_leader(struct lp_election *election, const void *mine, char *all,
                                      size_t bytes)
{
    double deadline = deadline_after(election, 1);
    int32_t missed = LP_NO_RANK;
    size_t gathered = 0;
    for (int peer = 0; peer < election->size; peer++) {
        if (!election->is_member[peer])
            continue;
        LP_TRY(receive_or_drop(election, peer, all + gathered, bytes, deadline));
        if (peer == election->rank)
            memcpy(all + gathered, mine, bytes);
        else if (election->sockets[peer] < 0)
            missed = peer;
        gathered += bytes;
    }
    LP_TRY(announce(election, &missed, sizeof missed));
    if (missed == LP_NO_RANK)
        return announce(election, all, gathered);
    forget(election, missed);
    return LPCOLL_PENDING;
}

static lpcoll_result gather_as_voter(struct lp_election *election, const void *mine, void *all,
                                     size_t bytes)
{
    double deadline = deadline_after(election, 2);
    int32_t missed = LP_NO_RANK;
    LP_TRY(move_with_leader(election, POLLOUT, (void *)mine, bytes, deadline));
    LP_TRY(move_with_leader(election, POLLIN, &missed, sizeof missed, deadline));
    if (missed >= 0 && missed < election->size) {
        forget(election, missed);
        return LPCOLL_PENDING;
    }
    size_t total = (size_t)count_members(election) * bytes;
    return move_with_leader(election, POLLIN, all, total, deadline);
}

lpcoll_result lp_election_allgather(struct lp_election *election, const void *mine, void *all,
                                    size_t bytes)
{
    lpcoll_result result = election->leader == election->rank
                               ? gather_as_leader(election, mine, all, bytes)
                               : gather_as_voter(election, mine, all, bytes);
    if (result == LPCOLL_ERROR_ABORTED)
        return result;
    /* A leader that dies may have answered only some. */
    bool needs_round = result == LPCOLL_PENDING;
    LP_TRY(agree_on_round(election, &needs_round));
    if (needs_round)
        return LPCOLL_PENDING;
    for (int peer = 0; peer < election->size; peer++) /* so no further round waits for this rank */
        lp_socket_close(&election->sockets[peer]);
    return LPCOLL_SUCCESS;
}

void lp_election_free(struct lp_election *election)
{
    for (int rank = 0; election->sockets && rank < election->size; rank++)
        lp_socket_close(&election->sockets[rank]);
    free(election->sockets);
    free(election->heard);
    free(election->is_member);
}
