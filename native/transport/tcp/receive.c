#include "transport/tcp/receive.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/stream.h"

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

/* To read each packet of a long transfer as it comes takes the socket from the next one, and sends
 * more acknowledgements. So a read that falls short is followed by a pause, if much more is due. */
static const double pause_seconds = 25e-6;
enum { LEAST_DUE_FOR_A_PAUSE = 256 * 1024 };

static void note_read(struct connection *connection, bool fell_short)
{
    connection->pause_until = fell_short && connection->is_much_due ? lp_now() + pause_seconds : 0;
}

static bool is_pausing(const struct connection *connection)
{
    return connection->pause_until > 0 && lp_now() < connection->pause_until;
}

/* Reads ahead until it has the next frame's length and head. */
static lpcoll_result read_head(struct tcp *tcp, int peer)
{
    struct connection *connection = &tcp->connections[peer];
    if (!has_head(connection)) {
        if (is_pausing(connection))
            return LPCOLL_PENDING;
        ssize_t got = lp_stream_receive(connection->fd, connection->ahead + connection->ahead_bytes,
                                        READ_AHEAD_BYTES - connection->ahead_bytes);
        note_read(connection, got <= 0);
        if (got <= 0)
            return lp_tcp_stalled_or_broken(tcp, peer, got);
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
    if (!lp_tcp_has_room(tcp, &tcp->in))
        return LPCOLL_PENDING;
    LP_TRY(read_head(tcp, peer));
    struct packet *packet = NULL;
    LP_TRY(lp_tcp_take_packet(tcp, &packet));
    packet->frame_bytes = length_ahead(connection);
    connection->is_much_due = false;
    lp_tcp_begin_transfer(&tcp->in, in, packet);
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
    if (is_pausing(connection))
        return LPCOLL_PENDING;
    struct iovec places[LP_FRAME_PLACES + 1];
    size_t count = list_places(in, scatter, places);
    places[count++] = (struct iovec){connection->ahead, READ_AHEAD_BYTES};
    ssize_t got = lp_stream_receive_parts(connection->fd, places, count);
    note_read(connection, got < (ssize_t)wanted);
    if (got <= 0)
        return lp_tcp_stalled_or_broken(tcp, in->peer, got);
    size_t taken = LP_MIN((size_t)got, wanted);
    in->moved += taken;
    connection->ahead_bytes = (size_t)got - taken;
    return taken == wanted ? LPCOLL_SUCCESS : LPCOLL_PENDING;
}

static struct packet *lend_packet(struct tcp *tcp, struct connection *connection)
{
    struct packet *packet = lp_tcp_end_transfer(&tcp->in, &connection->in);
    STAILQ_INSERT_TAIL(&connection->lent, packet, link);
    return packet;
}

lpcoll_result lp_tcp_receive(struct lp_transport *self, int peer, size_t held, const void **frame,
                             size_t *bytes)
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

lpcoll_result lp_tcp_peek(struct lp_transport *self, int peer, const void **head, size_t *bytes)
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

lpcoll_result lp_tcp_receive_into(struct lp_transport *self, int peer, struct lp_scatter *scatter,
                                  const void **frame)
{
    struct connection *connection = &tcp_of(self)->connections[peer];
    struct transfer *in = &connection->in;
    const struct packet *packet = STAILQ_FIRST(&connection->lent);
    if (packet) {
        lp_scatter_copy(scatter, packet->frame, connection->placed, packet->frame_bytes);
    } else {
        connection->is_much_due = scatter->ahead >= LEAST_DUE_FOR_A_PAUSE;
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

lpcoll_result lp_tcp_release(struct lp_transport *self, int peer)
{
    struct tcp *tcp = tcp_of(self);
    struct packet *oldest = STAILQ_FIRST(&tcp->connections[peer].lent);
    STAILQ_REMOVE_HEAD(&tcp->connections[peer].lent, link);
    lp_tcp_return_packet(tcp, oldest);
    return LPCOLL_SUCCESS;
}

/* While other peers hold every packet, only the rest of their frames can help. */
lpcoll_result lp_tcp_arm_receive(struct lp_transport *self, int peer, struct pollfd *event)
{
    struct tcp *tcp = tcp_of(self);
    if (!tcp->connections[peer].in.packet && !lp_tcp_has_room(tcp, &tcp->in))
        peer = LIST_FIRST(&tcp->in.list)->peer;
    *event = (struct pollfd){tcp->connections[peer].fd, POLLIN, 0};
    return LPCOLL_SUCCESS;
}
