/* Frames on the pair's TCP connection, each behind its length. `ipoib` is the same transport on a
 * connection that runs over an InfiniBand interface.
 *
 * The kernel's socket buffers are the credits. A frame stays here only while it is part of the way
 * into or out of a socket, so a few packets serve any number of peers. A peer holds at most one in
 * each direction, and with independent peers every one of them may. A frame that has come whole
 * takes its packet along, until it is released. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/socket.h"
#include "base/util.h"
#include "transport/tcp/batch.h"
#include "transport/table.h"

enum {
    POOL_PACKETS = LP_MOST_SEND_EVENTS, /* in each direction */
    /* A read takes this much past the frame's end, which saves a system call for the next frame's
     * length, and brings small frames in whole. */
    READ_AHEAD_BYTES = 1024,
};

struct packet {
    STAILQ_ENTRY(packet) link;
    _Alignas(16) uint64_t frame_bytes; /* from here on, it travels */
    _Alignas(16) unsigned char frame[LP_FRAME_MAX_BYTES];
};

STAILQ_HEAD(packets, packet);

enum { PREFIX_BYTES = offsetof(struct packet, frame) - offsetof(struct packet, frame_bytes) };

/* A packet on its way into or out of a socket. */
struct transfer {
    LIST_ENTRY(transfer) link;
    int peer;
    size_t moved;
    struct packet *packet;  /* NULL between frames */
    struct lp_batch *batch; /* outgoing frames that come before the packet; or NULL */
};

/* Those that are under way in one direction. */
struct transfers {
    LIST_HEAD(, transfer) list;
    int count;
};

struct connection {
    int fd;
    struct transfer out, in;
    bool is_cut_off;           /* frames are missing, so no later one may follow */
    struct packets lent;       /* oldest first */
    bool is_busy, has_run_dry; /* its latest frame was large; its latest read fell short */
    size_t placed;             /* receive_into() has dealt with so many bytes of the latest frame */
    size_t ahead_bytes;
    unsigned char ahead[READ_AHEAD_BYTES];
};

struct tcp {
    struct lp_transport base;
    int rank;
    int size;
    bool independent_peers;
    struct connection *connections; /* by peer */
    struct transfers out, in;
    struct packet *next_out; /* what acquire() lends: the last one sent, in cache; or NULL */
    struct packets spare;    /* the one that was released last, and is in cache, first */
    int spare_count;
};

static struct tcp *tcp_of(struct lp_transport *self)
{
    return (struct tcp *)self;
}

static size_t remaining(const struct transfer *transfer)
{
    return PREFIX_BYTES + transfer->packet->frame_bytes - transfer->moved;
}

static unsigned char *position(struct transfer *transfer)
{
    return (unsigned char *)&transfer->packet->frame_bytes + transfer->moved;
}

/* For a send or receive that returned `moved`, zero or less. */
static lpcoll_result stalled_or_broken(const struct tcp *tcp, int peer, ssize_t moved)
{
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        return LPCOLL_PENDING;
    const char *how = "was closed";
    const char *cause = "";
    if (moved < 0 && lp_socket_was_reset(errno)) {
        how = "was reset";
    } else if (moved < 0 && errno != EPIPE) {
        how = "failed: ";
        cause = strerror(errno);
    }
    return lp_fail(LPCOLL_ERROR_PEER, peer, "the connection between ranks %d and %d %s%s",
                   LP_MIN(tcp->rank, peer), LP_MAX(tcp->rank, peer), how, cause);
}

/* ---- Packets ---- */

static lpcoll_result take_packet(struct tcp *tcp, struct packet **packet)
{
    *packet = STAILQ_FIRST(&tcp->spare);
    if (*packet) {
        STAILQ_REMOVE_HEAD(&tcp->spare, link);
        tcp->spare_count--;
        return LPCOLL_SUCCESS;
    }
    /* Unlike lp_allocate, this leaves the pages alone, of which small frames touch only one. */
    *packet = calloc(1, sizeof **packet);
    if (*packet)
        return LPCOLL_SUCCESS;
    lp_fail_errno("cannot allocate a buffer for TCP (see ulimit -v and the job's memory limit)");
    return LPCOLL_ERROR_SYSTEM;
}

static void return_packet(struct tcp *tcp, struct packet *packet)
{
    if (tcp->independent_peers && tcp->spare_count >= 2 * POOL_PACKETS) {
        free(packet);
        return;
    }
    STAILQ_INSERT_HEAD(&tcp->spare, packet, link);
    tcp->spare_count++;
}

static bool has_room(const struct tcp *tcp, const struct transfers *transfers)
{
    return transfers->count < POOL_PACKETS || tcp->independent_peers;
}

static void list_transfer(struct transfers *transfers, struct transfer *transfer)
{
    LIST_INSERT_HEAD(&transfers->list, transfer, link);
    transfers->count++;
}

static void begin_transfer(struct transfers *transfers, struct transfer *transfer,
                           struct packet *packet)
{
    if (!transfer->batch)
        list_transfer(transfers, transfer);
    transfer->packet = packet;
    transfer->moved = 0;
}

static struct packet *end_transfer(struct transfers *transfers, struct transfer *transfer)
{
    struct packet *packet = transfer->packet;
    transfer->packet = NULL;
    LIST_REMOVE(transfer, link);
    transfers->count--;
    return packet;
}

static void end_batch(struct tcp *tcp, struct transfer *out)
{
    free(out->batch);
    out->batch = NULL;
    if (!out->packet)
        end_transfer(&tcp->out, out);
}

static lpcoll_result tcp_release(struct lp_transport *self, int peer)
{
    struct tcp *tcp = tcp_of(self);
    struct packet *oldest = STAILQ_FIRST(&tcp->connections[peer].lent);
    STAILQ_REMOVE_HEAD(&tcp->connections[peer].lent, link);
    return_packet(tcp, oldest);
    return LPCOLL_SUCCESS;
}

/* ---- Set-up ---- */

/* A test frame may have got only half-way. */
static void tcp_withdraw(struct lp_transport *self, int peer)
{
    struct tcp *tcp = tcp_of(self);
    struct connection *connection = &tcp->connections[peer];
    if (connection->out.batch)
        end_batch(tcp, &connection->out);
    if (connection->out.packet)
        return_packet(tcp, end_transfer(&tcp->out, &connection->out));
    if (connection->in.packet)
        return_packet(tcp, end_transfer(&tcp->in, &connection->in));
    while (!STAILQ_EMPTY(&connection->lent))
        tcp_release(self, peer);
}

static void tcp_close(struct lp_transport *self)
{
    struct tcp *tcp = tcp_of(self);
    for (int peer = 0; peer < tcp->size; peer++)
        tcp_withdraw(self, peer);
    for (struct packet *packet; (packet = STAILQ_FIRST(&tcp->spare)); free(packet))
        STAILQ_REMOVE_HEAD(&tcp->spare, link);
    free(tcp->next_out);
    free(tcp->connections);
    free(tcp);
}

static lpcoll_result tcp_open(const struct lp_transport_config *config, struct lp_transport **self)
{
    struct tcp *tcp = lp_allocate(1, sizeof *tcp);
    if (!tcp)
        return LPCOLL_ERROR_SYSTEM;
    tcp->base.ops = &lp_transport_tcp;
    STAILQ_INIT(&tcp->spare);
    tcp->independent_peers = config->independent_peers;
    /* Most pages of these stay untouched in a large job. */
    tcp->connections = calloc((size_t)config->size, sizeof *tcp->connections);
    if (!tcp->connections) {
        lp_fail_errno("cannot allocate buffers for TCP (see ulimit -v and the job's memory limit)");
        free(tcp);
        return LPCOLL_ERROR_SYSTEM;
    }
    tcp->rank = config->rank;
    tcp->size = config->size;
    *self = &tcp->base;
    return LPCOLL_SUCCESS;
}

static lpcoll_result ipoib_open(const struct lp_transport_config *config,
                                struct lp_transport **self)
{
    LP_TRY(tcp_open(config, self));
    (*self)->ops = &lp_transport_ipoib;
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_offer(struct lp_transport *self, int peer,
                               const struct lp_pair_socket *socket, struct lp_offer *mine)
{
    (void)mine;
    if (self->ops == &lp_transport_ipoib && !socket->infiniband)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "the pair is not connected through an InfiniBand interface");
    struct connection *connection = &tcp_of(self)->connections[peer];
    *connection = (struct connection){socket->fd, .out.peer = peer, .in.peer = peer};
    STAILQ_INIT(&connection->lent);
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_connect(struct lp_transport *self, int peer, const struct lp_offer *theirs)
{
    (void)self, (void)peer, (void)theirs;
    return LPCOLL_SUCCESS;
}

/* ---- Sending ---- */

/* A full socket is no failure: progress() sends the rest. */
static lpcoll_result unless_full(const struct tcp *tcp, int peer, ssize_t sent)
{
    lpcoll_result result = stalled_or_broken(tcp, peer, sent);
    return result == LPCOLL_PENDING ? LPCOLL_SUCCESS : result;
}

static lpcoll_result count_sent(struct tcp *tcp, struct transfer *out, ssize_t sent)
{
    if (sent <= 0)
        return unless_full(tcp, out->peer, sent);
    out->moved += (size_t)sent;
    if (remaining(out) > 0)
        return LPCOLL_SUCCESS;
    if (tcp->next_out)
        return_packet(tcp, end_transfer(&tcp->out, out));
    else
        tcp->next_out = end_transfer(&tcp->out, out);
    return LPCOLL_SUCCESS;
}

static lpcoll_result send_rest(struct tcp *tcp, struct transfer *out)
{
    int fd = tcp->connections[out->peer].fd;
    if (out->batch) {
        ssize_t sent = lp_batch_send(out->batch, fd);
        if (sent <= 0)
            return unless_full(tcp, out->peer, sent);
        if (lp_batch_is_sent(out->batch))
            end_batch(tcp, out);
    }
    if (out->batch || !out->packet)
        return LPCOLL_SUCCESS;
    return count_sent(tcp, out, send(fd, position(out), remaining(out), MSG_NOSIGNAL));
}

static bool has_open_batch(const struct transfer *out)
{
    return out->batch && !out->batch->has_begun;
}

static lpcoll_result send_backlog(struct tcp *tcp, bool also_open_batches)
{
    struct transfer *next = NULL;
    for (struct transfer *out = LIST_FIRST(&tcp->out.list); out; out = next) {
        next = LIST_NEXT(out, link);
        if (also_open_batches || !has_open_batch(out))
            LP_TRY(send_rest(tcp, out));
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_progress(struct lp_transport *self)
{
    LP_TRY(send_backlog(tcp_of(self), true));
    return tcp_of(self)->out.count > 0 ? LPCOLL_PENDING : LPCOLL_SUCCESS;
}

static bool tcp_is_drained(struct lp_transport *self, int peer)
{
    const struct connection *connection = &tcp_of(self)->connections[peer];
    return !connection->out.packet && !connection->out.batch && !connection->is_cut_off;
}

static void tcp_unpin(struct lp_transport *self)
{
    struct tcp *tcp = tcp_of(self);
    struct transfer *next = NULL;
    for (struct transfer *out = LIST_FIRST(&tcp->out.list); out; out = next) {
        next = LIST_NEXT(out, link);
        if (!out->batch)
            continue;
        tcp->connections[out->peer].is_cut_off = true;
        end_batch(tcp, out);
        if (out->packet)
            return_packet(tcp, end_transfer(&tcp->out, out));
    }
}

static lpcoll_result tcp_acquire(struct lp_transport *self, int peer, size_t capacity, void **frame)
{
    (void)capacity;
    struct tcp *tcp = tcp_of(self);
    struct transfer *out = &tcp->connections[peer].out;
    if (!has_open_batch(out)) {
        if (!tcp->independent_peers)
            LP_TRY(send_backlog(tcp, !has_room(tcp, &tcp->out)));
        else if (out->packet ||
                 out->batch) /* others that have stopped would cost a system call each */
            LP_TRY(send_rest(tcp, out));
        if (!tcp_is_drained(self, peer) || !has_room(tcp, &tcp->out))
            return LPCOLL_PENDING;
    }
    if (!tcp->next_out)
        LP_TRY(take_packet(tcp, &tcp->next_out));
    *frame = tcp->next_out->frame;
    return LPCOLL_SUCCESS;
}

static struct transfer *begin_sending(struct tcp *tcp, int peer, size_t bytes)
{
    struct transfer *out = &tcp->connections[peer].out;
    begin_transfer(&tcp->out, out, tcp->next_out);
    tcp->next_out = NULL;
    out->packet->frame_bytes = bytes;
    return out;
}

static lpcoll_result tcp_commit(struct lp_transport *self, int peer, size_t bytes)
{
    struct tcp *tcp = tcp_of(self);
    return send_rest(tcp, begin_sending(tcp, peer, bytes));
}

/* False if the frame has to go by itself. */
static bool add_to_batch(struct tcp *tcp, struct transfer *out, size_t bytes,
                         const struct lp_iovec *iovec)
{
    if (!lp_batch_takes(PREFIX_BYTES + bytes, iovec))
        return false;
    if (!out->batch && iovec->ahead > 0 && (out->batch = lp_batch_create()))
        list_transfer(&tcp->out, out);
    if (!out->batch)
        return false;
    tcp->next_out->frame_bytes = bytes;
    lp_batch_add(out->batch, &tcp->next_out->frame_bytes, PREFIX_BYTES + bytes, iovec);
    return true;
}

/* Outside a batch, only what the socket does not take at once is copied into the packet. */
static lpcoll_result tcp_commit_iovec(struct lp_transport *self, int peer, size_t bytes,
                                      const struct lp_iovec *iovec)
{
    struct tcp *tcp = tcp_of(self);
    struct transfer *out = &tcp->connections[peer].out;
    if (add_to_batch(tcp, out, bytes, iovec)) {
        bool waits = iovec->ahead > 0 && out->batch->frames < LP_BATCH_FRAMES;
        return waits ? LPCOLL_SUCCESS : send_rest(tcp, out);
    }
    if (out->batch) {
        lp_iovec_gather(iovec, NULL);
        return tcp_commit(self, peer, bytes);
    }

    begin_sending(tcp, peer, bytes);
    struct iovec places[LP_FRAME_PLACES];
    struct msghdr message = {.msg_iov = places,
                             .msg_iovlen =
                                 lp_list_sources(position(out), remaining(out), iovec, places)};
    ssize_t sent = sendmsg(tcp->connections[peer].fd, &message, MSG_NOSIGNAL);
    lpcoll_result result = count_sent(tcp, out, sent);
    if (out->packet)
        lp_iovec_gather(iovec, position(out));
    return result;
}

/* ---- Receiving ---- */

static uint64_t length_ahead(const struct connection *connection)
{
    uint64_t frame_bytes = 0;
    memcpy(&frame_bytes, connection->ahead, sizeof frame_bytes);
    return frame_bytes;
}

static bool has_head(const struct connection *connection)
{
    return connection->ahead_bytes >= PREFIX_BYTES &&
           connection->ahead_bytes - PREFIX_BYTES >=
               LP_MIN(length_ahead(connection), LP_FRAME_HEAD_BYTES);
}

/* A read takes the socket's lock, which the packets of a long transfer need as they come. poll()
 * does not, but would delay a small frame by a second system call. */
static bool is_still_empty(const struct connection *connection)
{
    return connection->is_busy && connection->has_run_dry &&
           poll(&(struct pollfd){connection->fd, POLLIN, 0}, 1, 0) == 0;
}

/* Reads ahead until it has the next frame's length and head. */
static lpcoll_result read_head(struct tcp *tcp, int peer)
{
    struct connection *connection = &tcp->connections[peer];
    if (!has_head(connection)) {
        if (is_still_empty(connection))
            return LPCOLL_PENDING;
        ssize_t got = recv(connection->fd, connection->ahead + connection->ahead_bytes,
                           READ_AHEAD_BYTES - connection->ahead_bytes, 0);
        connection->has_run_dry = got <= 0;
        if (got <= 0)
            return stalled_or_broken(tcp, peer, got);
        connection->ahead_bytes += (size_t)got;
        if (connection->ahead_bytes < PREFIX_BYTES)
            return LPCOLL_PENDING;
    }
    if (length_ahead(connection) == 0 || length_ahead(connection) > LP_FRAME_MAX_BYTES)
        return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent a frame of impossible length", peer);
    return has_head(connection) ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

/* Starts the incoming packet from what has been read ahead, unless it has begun. */
static lpcoll_result begin_packet(struct tcp *tcp, int peer)
{
    struct connection *connection = &tcp->connections[peer];
    struct transfer *in = &connection->in;
    if (in->packet)
        return LPCOLL_SUCCESS;
    if (!has_room(tcp, &tcp->in))
        return LPCOLL_PENDING;
    LP_TRY(read_head(tcp, peer));
    struct packet *packet = NULL;
    LP_TRY(take_packet(tcp, &packet));
    packet->frame_bytes = length_ahead(connection);
    connection->is_busy = packet->frame_bytes >= LP_IOVEC_SMALLEST_PART;
    begin_transfer(&tcp->in, in, packet);
    size_t taken = LP_MIN(connection->ahead_bytes, remaining(in));
    memcpy(position(in), connection->ahead, taken);
    in->moved = taken;
    connection->placed = 0;
    connection->ahead_bytes -= in->moved;
    memmove(connection->ahead, connection->ahead + in->moved, connection->ahead_bytes);
    return LPCOLL_SUCCESS;
}

/* Where the rest of the frame goes. Returns how many places there are. */
static size_t list_places(const struct transfer *in, const struct lp_scatter *scatter,
                          struct iovec *places)
{
    size_t count = 0;
    size_t next = in->moved - PREFIX_BYTES;
    for (const struct lp_scatter_part *part = scatter->at; part < scatter->at + scatter->count;
         part++) {
        if (next < part->offset) {
            places[count++] = (struct iovec){in->packet->frame + next, part->offset - next};
            next = part->offset;
        }
        size_t done = next - part->offset;
        if (done < part->bytes) {
            places[count++] = (struct iovec){part->target + done, part->bytes - done};
            next = part->offset + part->bytes;
        }
    }
    places[count++] = (struct iovec){in->packet->frame + next, in->packet->frame_bytes - next};
    return count;
}

static lpcoll_result read_rest(struct tcp *tcp, struct transfer *in,
                               const struct lp_scatter *scatter)
{
    struct connection *connection = &tcp->connections[in->peer];
    size_t wanted = remaining(in);
    if (wanted == 0)
        return LPCOLL_SUCCESS;
    if (is_still_empty(connection))
        return LPCOLL_PENDING;
    struct iovec places[LP_FRAME_PLACES + 1];
    struct msghdr message = {.msg_iov = places, .msg_iovlen = list_places(in, scatter, places)};
    places[message.msg_iovlen++] = (struct iovec){connection->ahead, READ_AHEAD_BYTES};
    ssize_t got = recvmsg(connection->fd, &message, 0);
    connection->has_run_dry = got < (ssize_t)wanted;
    if (got <= 0)
        return stalled_or_broken(tcp, in->peer, got);
    size_t taken = LP_MIN((size_t)got, wanted);
    in->moved += taken;
    connection->ahead_bytes = (size_t)got - taken;
    return taken == wanted ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

static struct packet *lend_packet(struct tcp *tcp, struct connection *connection)
{
    struct packet *packet = end_transfer(&tcp->in, &connection->in);
    STAILQ_INSERT_TAIL(&connection->lent, packet, link);
    return packet;
}

static lpcoll_result tcp_receive(struct lp_transport *self, int peer, size_t held,
                                 const void **frame, size_t *bytes)
{
    static const struct lp_scatter no_parts = {0};
    struct tcp *tcp = tcp_of(self);
    struct connection *connection = &tcp->connections[peer];
    struct packet *packet = STAILQ_FIRST(&connection->lent);
    for (; held > 0; held--)
        packet = STAILQ_NEXT(packet, link);
    if (!packet) {
        LP_TRY(begin_packet(tcp, peer));
        LP_TRY(read_rest(tcp, &connection->in, &no_parts));
        packet = lend_packet(tcp, connection);
    }
    *frame = packet->frame;
    *bytes = packet->frame_bytes;
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_peek(struct lp_transport *self, int peer, const void **head, size_t *bytes)
{
    struct connection *connection = &tcp_of(self)->connections[peer];
    const struct packet *packet = STAILQ_FIRST(&connection->lent);
    if (!packet) {
        LP_TRY(begin_packet(tcp_of(self), peer));
        packet = connection->in.packet;
    }
    *head = packet->frame;
    *bytes = packet->frame_bytes;
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_receive_into(struct lp_transport *self, int peer,
                                      struct lp_scatter *scatter, const void **frame)
{
    struct connection *connection = &tcp_of(self)->connections[peer];
    struct transfer *in = &connection->in;
    const struct packet *packet = STAILQ_FIRST(&connection->lent);
    if (packet) {
        lp_scatter_copy(scatter, packet->frame, connection->placed, packet->frame_bytes);
    } else {
        lp_scatter_copy(scatter, in->packet->frame, connection->placed, in->moved - PREFIX_BYTES);
        lpcoll_result result = read_rest(tcp_of(self), in, scatter);
        connection->placed = in->moved - PREFIX_BYTES;
        LP_TRY(result);
        packet = lend_packet(tcp_of(self), connection);
    }
    scatter->ahead = 0;
    *frame = packet->frame;
    return LPCOLL_SUCCESS;
}

/* ---- Sleeping ---- */

/* While other peers hold every packet, only the rest of their frames can help. */
static lpcoll_result tcp_arm_receive(struct lp_transport *self, int peer, struct pollfd *event)
{
    struct tcp *tcp = tcp_of(self);
    if (!tcp->connections[peer].in.packet && !has_room(tcp, &tcp->in))
        peer = LIST_FIRST(&tcp->in.list)->peer;
    *event = (struct pollfd){tcp->connections[peer].fd, POLLIN, 0};
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_arm_send(struct lp_transport *self, struct pollfd *events, size_t *count)
{
    struct tcp *tcp = tcp_of(self);
    const struct transfer *out = NULL;
    LIST_FOREACH (out, &tcp->out.list, link)
        events[(*count)++] = (struct pollfd){tcp->connections[out->peer].fd, POLLOUT, 0};
    return LPCOLL_SUCCESS;
}

static void ipoib_describe(FILE *report)
{
    fputs("needs an interface that is marked (InfiniBand) below; if the host has a card but no "
          "such interface, load ib_ipoib and give ib0 an address\n",
          report);
}

#define TCP_FUNCTIONS                                                                              \
    .sends_on_socket = true, .offer = tcp_offer, .connect = tcp_connect, .withdraw = tcp_withdraw, \
    .close = tcp_close, .acquire = tcp_acquire, .commit = tcp_commit,                              \
    .commit_iovec = tcp_commit_iovec, .receive = tcp_receive, .release = tcp_release,              \
    .unpin = tcp_unpin, .peek = tcp_peek, .receive_into = tcp_receive_into,                        \
    .progress = tcp_progress, .is_drained = tcp_is_drained, .arm_receive = tcp_arm_receive,        \
    .arm_send = tcp_arm_send

const struct lp_transport_ops lp_transport_tcp = {
    .name = "tcp",
    .fabric = LP_AVOID_INFINIBAND,
    .open = tcp_open,
    TCP_FUNCTIONS,
};
const struct lp_transport_ops lp_transport_ipoib = {
    .name = "ipoib",
    .fabric = LP_ONLY_INFINIBAND,
    .open = ipoib_open,
    .describe = ipoib_describe,
    TCP_FUNCTIONS,
};
