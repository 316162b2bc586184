#include "control/gossip.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "base/fd.h"

enum kind { PING = 1, ACK, FAILURE, DEPARTURE, LOSS, LEAVE };

enum { SILENT_AFTER_ROUNDS = 2, MAX_HOPS = LP_MAX_NEIGHBOURS / 2 };

_Static_assert(1 << LP_MAX_NEIGHBOURS / 2 >= LPCOLL_MAX_RANKS, "two links per power of two");

static const struct lp_suspect nobody = {.rank = LP_NO_RANK};

int lp_gossip_degree(int size)
{
    int degree = 0;
    while (1 << degree < size)
        degree++;
    return degree;
}

void lp_gossip_init(struct lp_gossip *gossip, int rank, int size)
{
    *gossip = (struct lp_gossip){.rank = rank, .size = size, .suspect = nobody};
    strcpy(gossip->history[0].collective, "set-up");
}

/* ---- Sending ---- */

/* A link has one open ping and a few notices at most, so the socket always has room. If it is
 * broken, reading will find out. */
static void send_message(const struct lp_neighbour *neighbour, enum kind kind, const void *body,
                         size_t bytes)
{
    struct lp_gossip_message message;
    memset(&message, 0, sizeof message);
    message.kind = kind;
    if (body)
        memcpy(&message.notice, body, bytes);
    if (neighbour->fd >= 0)
        send(neighbour->fd, &message, sizeof message, MSG_NOSIGNAL);
}

static void send_status(const struct lp_gossip *gossip, const struct lp_neighbour *neighbour,
                        enum kind kind)
{
    struct lp_status status = {gossip->history[gossip->call % LP_CALLS_REMEMBERED],
                               gossip->suspect};
    send_message(neighbour, kind, &status, sizeof status);
}

static struct lp_notice *known_notice(struct lp_gossip *gossip, enum kind kind)
{
    if (kind == FAILURE)
        return &gossip->failure;
    return kind == DEPARTURE ? &gossip->departure : &gossip->loss;
}

static void spread(struct lp_gossip *gossip, enum kind kind, const struct lp_notice *notice)
{
    struct lp_notice *known = known_notice(gossip, kind);
    if (lp_notice_ends_call(known, notice->from_call))
        return;
    *known = *notice;
    for (int i = 0; i < gossip->neighbour_count; i++)
        send_message(&gossip->neighbours[i], kind, notice, sizeof *notice);
}

void lp_gossip_report_failure(struct lp_gossip *gossip, const struct lp_notice *failure)
{
    spread(gossip, FAILURE, failure);
}

void lp_gossip_report_loss(struct lp_gossip *gossip, const struct lp_error *error)
{
    spread(gossip, LOSS, &(struct lp_notice){.error = *error});
}

void lp_gossip_add_neighbour(struct lp_gossip *gossip, int rank, int fd)
{
    if (gossip->neighbour_count == LP_MAX_NEIGHBOURS) {
        lp_fd_close(&fd);
        return;
    }
    struct lp_neighbour *neighbour = &gossip->neighbours[gossip->neighbour_count++];
    *neighbour = (struct lp_neighbour){.fd = fd, .rank = rank, .status.suspect = nobody};
    for (enum kind kind = FAILURE; kind <= LOSS; kind++) {
        const struct lp_notice *known = known_notice(gossip, kind);
        if (lp_notice_is_set(known))
            send_message(neighbour, kind, known, sizeof *known);
    }
}

int lp_gossip_missing_neighbour(const struct lp_gossip *gossip, int excused)
{
    int size = gossip->size;
    int missing = LP_NO_RANK;
    bool counted[LP_MAX_NEIGHBOURS] = {false}; /* two ranks may be linked both ways */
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
    return missing;
}

void lp_gossip_leave(struct lp_gossip *gossip, uint64_t next_call)
{
    struct lp_notice departure = {{LPCOLL_ERROR_PEER, gossip->rank, ""}, .from_call = next_call};
    snprintf(departure.error.message, sizeof departure.error.message,
             "rank %d closed its communicator, or exited, before call %" PRIu64, gossip->rank,
             next_call);
    spread(gossip, DEPARTURE, &departure);
    for (int i = 0; i < gossip->neighbour_count; i++) {
        send_message(&gossip->neighbours[i], LEAVE, NULL, 0);
        lp_fd_close(&gossip->neighbours[i].fd);
    }
}

static bool has_left(const struct lp_gossip *gossip, int rank)
{
    for (int i = 0; i < gossip->neighbour_count; i++) {
        if (gossip->neighbours[i].rank == rank && gossip->neighbours[i].left)
            return true;
    }
    return false;
}

bool lp_gossip_is_alone(const struct lp_gossip *gossip)
{
    for (int rank = 0; rank < gossip->size; rank++) {
        if (rank != gossip->rank && !has_left(gossip, rank))
            return false;
    }
    return true;
}

/* ---- Comparing calls ---- */

void lp_gossip_enter(struct lp_gossip *gossip, const struct lp_signature *signature)
{
    gossip->call = signature->call;
    gossip->history[signature->call % LP_CALLS_REMEMBERED] = *signature;
    gossip->suspect = nobody;
}

/* NULL if this rank has not made that call yet, or made it long ago. */
static const struct lp_signature *find_signature(const struct lp_gossip *gossip, uint64_t call)
{
    const struct lp_signature *signature = &gossip->history[call % LP_CALLS_REMEMBERED];
    return signature->call == call ? signature : NULL;
}

static void compare(struct lp_gossip *gossip, int rank, const struct lp_signature *theirs)
{
    const struct lp_signature *mine = find_signature(gossip, theirs->call);
    if (!mine || mine->hash == theirs->hash)
        return;
    struct lp_notice failure = {.error = {.code = LPCOLL_ERROR_MISMATCH, .rank = rank},
                                .from_call = theirs->call,
                                .blamed_hash = theirs->hash,
                                .other_rank = gossip->rank};
    lp_signature_contrast(rank, theirs, gossip->rank, mine, failure.error.message,
                          sizeof failure.error.message);
    lp_gossip_report_failure(gossip, &failure);
}

struct lp_error lp_gossip_error(const struct lp_gossip *gossip, const struct lp_notice *notice)
{
    struct lp_error error = notice->error;
    const struct lp_signature *mine = find_signature(gossip, notice->from_call);
    bool is_blamed = error.rank == gossip->rank || (mine && mine->hash == notice->blamed_hash);
    if (error.code == LPCOLL_ERROR_MISMATCH && is_blamed)
        error.rank = notice->other_rank;
    return error;
}

/* ---- Finding who is late ---- */

static struct lp_suspect suspect_through(const struct lp_gossip *gossip,
                                         const struct lp_neighbour *neighbour)
{
    if (neighbour->fd >= 0 && neighbour->unanswered >= SILENT_AFTER_ROUNDS)
        return (struct lp_suspect){.rank = neighbour->rank, .silent = true};
    if (neighbour->fd < 0 || neighbour->pinged_in != gossip->call)
        return nobody;

    /* A neighbour that is itself waiting for someone is not to blame. */
    struct lp_suspect theirs = neighbour->status.suspect;
    if (theirs.rank != LP_NO_RANK && theirs.rank != gossip->rank && theirs.hops < MAX_HOPS) {
        theirs.hops++;
        return theirs;
    }
    if (neighbour->unanswered == 0 && neighbour->status.signature.call < gossip->call)
        return (struct lp_suspect){.rank = neighbour->rank};
    return nobody;
}

void lp_gossip_ping(struct lp_gossip *gossip)
{
    gossip->suspect = nobody;
    for (int i = 0; i < gossip->neighbour_count; i++) {
        struct lp_suspect suspect = suspect_through(gossip, &gossip->neighbours[i]);
        if (suspect.rank != LP_NO_RANK &&
            (gossip->suspect.rank == LP_NO_RANK || suspect.hops < gossip->suspect.hops))
            gossip->suspect = suspect;
    }
    for (int i = 0; i < gossip->neighbour_count; i++) {
        struct lp_neighbour *neighbour = &gossip->neighbours[i];
        if (neighbour->unanswered++ == 0) {
            neighbour->pinged_in = gossip->call;
            send_status(gossip, neighbour, PING);
        }
    }
}

/* ---- Receiving ---- */

static bool is_rank(const struct lp_gossip *gossip, int rank)
{
    return rank >= LP_NO_RANK && rank < gossip->size;
}

static bool handle_status(struct lp_gossip *gossip, struct lp_neighbour *neighbour, enum kind kind,
                          struct lp_status *status)
{
    if (!is_rank(gossip, status->suspect.rank))
        return false;
    lp_signature_terminate(&status->signature);
    compare(gossip, neighbour->rank, &status->signature);
    if (kind == PING) {
        send_status(gossip, neighbour, ACK);
    } else {
        neighbour->status = *status;
        neighbour->unanswered = 0;
    }
    return true;
}

static bool handle_notice(struct lp_gossip *gossip, enum kind kind, struct lp_notice *notice)
{
    struct lp_error *error = &notice->error;
    if (error->code < LPCOLL_ERROR_MISMATCH || error->code > LPCOLL_ERROR_TIMEOUT ||
        !is_rank(gossip, error->rank) || !is_rank(gossip, notice->other_rank))
        return false;
    error->message[sizeof error->message - 1] = '\0';
    spread(gossip, kind, notice);
    return true;
}

/* False if the message is malformed. */
static bool handle_message(struct lp_gossip *gossip, struct lp_neighbour *neighbour)
{
    struct lp_gossip_message *message = &neighbour->incoming;
    switch (message->kind) {
    case PING:
    case ACK:
        return handle_status(gossip, neighbour, message->kind, &message->status);
    case FAILURE:
    case DEPARTURE:
    case LOSS:
        return handle_notice(gossip, message->kind, &message->notice);
    case LEAVE:
        neighbour->left = true;
        return true;
    default:
        return false;
    }
}

static void drop_neighbour(struct lp_gossip *gossip, struct lp_neighbour *neighbour,
                           const char *how)
{
    lp_fd_close(&neighbour->fd);
    if (neighbour->left)
        return;
    lp_fail(LPCOLL_ERROR_PEER, neighbour->rank,
            "lost rank %d: it died, or exited without closing its communicator (%s)",
            neighbour->rank, how);
    lp_gossip_report_loss(gossip, lp_error_last());
}

void lp_gossip_read(struct lp_gossip *gossip, struct lp_neighbour *neighbour)
{
    while (neighbour->fd >= 0) {
        ssize_t got = recv(neighbour->fd, (char *)&neighbour->incoming + neighbour->incoming_bytes,
                           sizeof neighbour->incoming - neighbour->incoming_bytes, 0);
        if (got < 0 && errno == EAGAIN)
            return;
        if (got <= 0) {
            drop_neighbour(gossip, neighbour, got ? strerror(errno) : "its connection closed");
            return;
        }
        neighbour->incoming_bytes += (size_t)got;
        if (neighbour->incoming_bytes == sizeof neighbour->incoming) {
            neighbour->incoming_bytes = 0;
            if (!handle_message(gossip, neighbour))
                drop_neighbour(gossip, neighbour, "it sent a malformed message");
        }
    }
}
