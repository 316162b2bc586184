/* Frames on the pair's TCP connection, each behind its length. `ipoib` is the same transport on a
 * connection that runs over an InfiniBand interface.
 *
 * The kernel's socket buffers are the credits. So one outgoing and one incoming frame are all the
 * memory that this needs, whatever the number of peers. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/util.h"
#include "transport/transport.h"

enum {
    NO_PEER = -1,
    /* A read takes this much past the frame's end, which saves a system call for the next frame's
     * length, and brings small frames in whole. */
    READ_AHEAD_BYTES = 1024,
};

struct packet {
    uint64_t frame_bytes;
    uint64_t unused; /* aligns the frame */
    unsigned char frame[LP_FRAME_MAX_BYTES];
};

enum { PREFIX_BYTES = offsetof(struct packet, frame) };

struct connection {
    int fd;
    size_t ahead_bytes;
    unsigned char ahead[READ_AHEAD_BYTES];
};

/* A packet on its way into or out of a socket. */
struct transfer {
    int peer; /* NO_PEER while the packet is free */
    size_t moved;
    _Alignas(16) struct packet packet;
};

struct tcp {
    struct lp_transport base;
    struct connection *connections; /* by peer */
    struct transfer out, in;
};

static struct tcp *tcp_of(struct lp_transport *self)
{
    return (struct tcp *)self;
}

static size_t remaining(const struct transfer *transfer)
{
    return PREFIX_BYTES + transfer->packet.frame_bytes - transfer->moved;
}

static unsigned char *position(struct transfer *transfer)
{
    return (unsigned char *)&transfer->packet + transfer->moved;
}

/* For a send or receive that returned `moved`, zero or less. */
static lpcoll_result stalled_or_broken(int peer, ssize_t moved)
{
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        return LPCOLL_PENDING;
    return lp_fail(LPCOLL_ERROR_PEER, peer, "lost the connection to rank %d: %s", peer,
                   moved ? strerror(errno) : "it was closed");
}

/* ---- Set-up ---- */

static lpcoll_result tcp_open(const struct lp_transport_config *config, struct lp_transport **self)
{
    struct tcp *tcp = lp_allocate(1, sizeof *tcp);
    struct connection *connections = lp_allocate((size_t)config->size, sizeof *connections);
    if (!tcp || !connections) {
        free(tcp);
        free(connections);
        return LPCOLL_ERROR_SYSTEM;
    }
    tcp->base.ops = &lp_transport_tcp;
    tcp->connections = connections;
    tcp->out.peer = tcp->in.peer = NO_PEER;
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
    tcp_of(self)->connections[peer].fd = socket->fd;
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_connect(struct lp_transport *self, int peer, const struct lp_offer *theirs)
{
    (void)self, (void)peer, (void)theirs;
    return LPCOLL_SUCCESS;
}

static void tcp_close(struct lp_transport *self)
{
    free(tcp_of(self)->connections);
    free(self);
}

/* ---- Sending ---- */

static lpcoll_result count_sent(struct transfer *out, ssize_t sent)
{
    if (sent <= 0)
        return stalled_or_broken(out->peer, sent);
    out->moved += (size_t)sent;
    if (remaining(out) > 0)
        return LPCOLL_PENDING;
    out->peer = NO_PEER;
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_progress(struct lp_transport *self)
{
    struct tcp *tcp = tcp_of(self);
    struct transfer *out = &tcp->out;
    if (out->peer == NO_PEER)
        return LPCOLL_SUCCESS;
    int fd = tcp->connections[out->peer].fd;
    return count_sent(out, send(fd, position(out), remaining(out), MSG_NOSIGNAL));
}

static lpcoll_result tcp_acquire(struct lp_transport *self, int peer, size_t capacity, void **frame)
{
    (void)peer, (void)capacity;
    *frame = tcp_of(self)->out.packet.frame;
    return tcp_progress(self);
}

static struct transfer *begin_sending(struct tcp *tcp, int peer, size_t bytes)
{
    tcp->out.peer = peer;
    tcp->out.moved = 0;
    tcp->out.packet.frame_bytes = bytes;
    return &tcp->out;
}

static lpcoll_result tcp_commit(struct lp_transport *self, int peer, size_t bytes)
{
    begin_sending(tcp_of(self), peer, bytes);
    lpcoll_result result = tcp_progress(self);
    return result == LPCOLL_PENDING ? LPCOLL_SUCCESS : result;
}

/* Only what the socket does not take at once is copied into the packet. */
static lpcoll_result tcp_commit_iovec(struct lp_transport *self, int peer, size_t bytes,
                                      const struct lp_iovec *iovec)
{
    struct transfer *out = begin_sending(tcp_of(self), peer, bytes);
    struct iovec parts[2 * LP_IOVEC_MOST_PARTS + 1];
    struct msghdr message = {.msg_iov = parts};
    char *next = (char *)position(out);
    char *end = next + remaining(out);
    for (const struct lp_iovec_part *gap = iovec->at; gap < iovec->at + iovec->count; gap++) {
        parts[message.msg_iovlen++] = (struct iovec){next, (size_t)(gap->place - next)};
        parts[message.msg_iovlen++] = (struct iovec){(void *)gap->source, gap->bytes};
        next = gap->place + gap->bytes;
    }
    parts[message.msg_iovlen++] = (struct iovec){next, (size_t)(end - next)};

    ssize_t sent = sendmsg(tcp_of(self)->connections[peer].fd, &message, MSG_NOSIGNAL);
    lpcoll_result result = count_sent(out, sent);
    lp_iovec_gather(iovec, position(out));
    return result == LPCOLL_PENDING ? LPCOLL_SUCCESS : result;
}

/* ---- Receiving ---- */

/* Starts the incoming packet from what has been read ahead, once that includes its length. */
static lpcoll_result begin_packet(struct tcp *tcp, int peer)
{
    struct connection *connection = &tcp->connections[peer];
    if (connection->ahead_bytes < PREFIX_BYTES) {
        ssize_t got = recv(connection->fd, connection->ahead + connection->ahead_bytes,
                           READ_AHEAD_BYTES - connection->ahead_bytes, 0);
        if (got <= 0)
            return stalled_or_broken(peer, got);
        connection->ahead_bytes += (size_t)got;
        if (connection->ahead_bytes < PREFIX_BYTES)
            return LPCOLL_PENDING;
    }

    struct transfer *in = &tcp->in;
    memcpy(&in->packet.frame_bytes, connection->ahead, sizeof in->packet.frame_bytes);
    if (in->packet.frame_bytes == 0 || in->packet.frame_bytes > LP_FRAME_MAX_BYTES)
        return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent a frame of impossible length", peer);
    in->peer = peer;
    in->moved = LP_MIN(connection->ahead_bytes, PREFIX_BYTES + in->packet.frame_bytes);
    memcpy(&in->packet, connection->ahead, in->moved);
    connection->ahead_bytes -= in->moved;
    memmove(connection->ahead, connection->ahead + in->moved, connection->ahead_bytes);
    return LPCOLL_SUCCESS;
}

static lpcoll_result continue_packet(struct tcp *tcp)
{
    struct transfer *in = &tcp->in;
    struct connection *connection = &tcp->connections[in->peer];
    size_t wanted = remaining(in);
    if (wanted == 0)
        return LPCOLL_SUCCESS;
    struct iovec parts[] = {{position(in), wanted}, {connection->ahead, READ_AHEAD_BYTES}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = LP_LENGTH(parts)};
    ssize_t got = recvmsg(connection->fd, &message, 0);
    if (got <= 0)
        return stalled_or_broken(in->peer, got);
    size_t taken = LP_MIN((size_t)got, wanted);
    in->moved += taken;
    connection->ahead_bytes = (size_t)got - taken;
    return taken == wanted ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

static lpcoll_result tcp_receive(struct lp_transport *self, int peer, const void **frame,
                                 size_t *bytes)
{
    struct tcp *tcp = tcp_of(self);
    if (tcp->in.peer == NO_PEER)
        LP_TRY(begin_packet(tcp, peer));
    if (tcp->in.peer != peer) /* another peer's frame is half way in */
        return LPCOLL_PENDING;
    LP_TRY(continue_packet(tcp));
    *frame = tcp->in.packet.frame;
    *bytes = tcp->in.packet.frame_bytes;
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_release(struct lp_transport *self, int peer)
{
    (void)peer;
    tcp_of(self)->in.peer = NO_PEER;
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_arm(struct lp_transport *self, int peer, struct pollfd *event)
{
    struct tcp *tcp = tcp_of(self);
    bool sending = peer == LP_SENDING;
    if (sending)
        peer = tcp->out.peer;
    else if (tcp->in.peer != NO_PEER)
        peer = tcp->in.peer;
    *event = (struct pollfd){peer == NO_PEER ? -1 : tcp->connections[peer].fd,
                             sending ? POLLOUT : POLLIN, 0};
    return LPCOLL_SUCCESS;
}

static void ipoib_describe(FILE *report)
{
    fputs("needs an interface that is marked (InfiniBand) below; if the host has a card but no "
          "such interface, load ib_ipoib and give ib0 an address\n",
          report);
}

#define TCP_FUNCTIONS                                                                              \
    .offer = tcp_offer, .connect = tcp_connect, .close = tcp_close, .acquire = tcp_acquire,        \
    .commit = tcp_commit, .commit_iovec = tcp_commit_iovec, .receive = tcp_receive,                \
    .release = tcp_release, .progress = tcp_progress, .arm = tcp_arm

const struct lp_transport_ops lp_transport_tcp = {"tcp", tcp_open, TCP_FUNCTIONS};
const struct lp_transport_ops lp_transport_ipoib = {"ipoib", ipoib_open, TCP_FUNCTIONS,
                                                    .describe = ipoib_describe};
