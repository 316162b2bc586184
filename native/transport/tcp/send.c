#include "transport/tcp/send.h"

#include "base/error.h"
#include "base/stream.h"

/* A full socket is no failure: progress() sends the rest. */
static lpcoll_result unless_full(const struct tcp *tcp, int peer, ssize_t sent)
{
    lpcoll_result result = lp_tcp_stalled_or_broken(tcp, peer, sent);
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
        lp_tcp_return_packet(tcp, lp_tcp_end_transfer(&tcp->out, out));
    else
        tcp->next_out = lp_tcp_end_transfer(&tcp->out, out);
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
            lp_tcp_end_batch(tcp, out);
    }
    if (out->batch || !out->packet)
        return LPCOLL_SUCCESS;
    return count_sent(tcp, out, lp_stream_send(fd, position(out), remaining(out)));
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

lpcoll_result lp_tcp_progress(struct lp_transport *self)
{
    LP_TRY(send_backlog(tcp_of(self), true));
    return tcp_of(self)->out.count > 0 ? LPCOLL_PENDING : LPCOLL_SUCCESS;
}

bool lp_tcp_is_drained(struct lp_transport *self, int peer)
{
    const struct connection *connection = &tcp_of(self)->connections[peer];
    return !connection->out.packet && !connection->out.batch && !connection->is_cut_off;
}

void lp_tcp_unpin(struct lp_transport *self)
{
    struct tcp *tcp = tcp_of(self);
    struct transfer *next = NULL;
    for (struct transfer *out = LIST_FIRST(&tcp->out.list); out; out = next) {
        next = LIST_NEXT(out, link);
        if (!out->batch)
            continue;
        tcp->connections[out->peer].is_cut_off = true;
        lp_tcp_end_batch(tcp, out);
        if (out->packet)
            lp_tcp_return_packet(tcp, lp_tcp_end_transfer(&tcp->out, out));
    }
}

lpcoll_result lp_tcp_acquire(struct lp_transport *self, int peer, size_t capacity, void **frame)
{
    (void)capacity;
    struct tcp *tcp = tcp_of(self);
    struct transfer *out = &tcp->connections[peer].out;
    if (!has_open_batch(out)) {
        if (!tcp->independent_peers)
            LP_TRY(send_backlog(tcp, !lp_tcp_has_room(tcp, &tcp->out)));
        else if (out->packet ||
                 out->batch) /* others that have stopped would cost a system call each */
            LP_TRY(send_rest(tcp, out));
        if (!lp_tcp_is_drained(self, peer) || !lp_tcp_has_room(tcp, &tcp->out))
            return LPCOLL_PENDING;
    }
    if (!tcp->next_out)
        LP_TRY(lp_tcp_take_packet(tcp, &tcp->next_out));
    *frame = tcp->next_out->frame;
    return LPCOLL_SUCCESS;
}

static struct transfer *begin_sending(struct tcp *tcp, int peer, size_t bytes)
{
    struct transfer *out = &tcp->connections[peer].out;
    lp_tcp_begin_transfer(&tcp->out, out, tcp->next_out);
    tcp->next_out = NULL;
    out->packet->frame_bytes = bytes;
    return out;
}

lpcoll_result lp_tcp_commit(struct lp_transport *self, int peer, size_t bytes)
{
    struct tcp *tcp = tcp_of(self);
    return send_rest(tcp, begin_sending(tcp, peer, bytes));
}

/* False if the frame has to go by itself. */
static bool add_to_batch(struct tcp *tcp, struct transfer *out, size_t bytes,
                         const struct lp_iovec *iovec)
{
    if (!tcp->connections[out->peer].takes_batches || !lp_batch_takes(PREFIX_BYTES + bytes, iovec))
        return false;
    if (!out->batch && iovec->ahead > 0 && (out->batch = lp_batch_create()))
        lp_tcp_list_transfer(&tcp->out, out);
    if (!out->batch)
        return false;
    tcp->next_out->frame_bytes = bytes;
    lp_batch_add(out->batch, &tcp->next_out->frame_bytes, PREFIX_BYTES + bytes, iovec);
    return true;
}

/* Outside a batch, only what the socket does not take at once is copied into the packet. */
lpcoll_result lp_tcp_commit_iovec(struct lp_transport *self, int peer, size_t bytes,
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
        return lp_tcp_commit(self, peer, bytes);
    }

    begin_sending(tcp, peer, bytes);
    struct iovec places[LP_FRAME_PLACES];
    size_t count = lp_list_sources(position(out), remaining(out), iovec, places);
    ssize_t sent = lp_stream_send_parts(tcp->connections[peer].fd, places, count);
    lpcoll_result result = count_sent(tcp, out, sent);
    if (out->packet)
        lp_iovec_gather(iovec, position(out));
    return result;
}

lpcoll_result lp_tcp_arm_send(struct lp_transport *self, struct pollfd *events, size_t *count)
{
    struct tcp *tcp = tcp_of(self);
    const struct transfer *out = NULL;
    LIST_FOREACH (out, &tcp->out.list, link)
        events[(*count)++] = (struct pollfd){tcp->connections[out->peer].fd, POLLOUT, 0};
    return LPCOLL_SUCCESS;
}
