#include "engine/wire.h"

#include <string.h>

#include "reduce/task.h"

_Static_assert(sizeof(struct lp_message) + sizeof(struct lp_tile_prefix) + LP_TILE_MAX_BYTES <=
                   LP_FRAME_BODY_BYTES,
               "any tile fits into a frame");
_Static_assert(sizeof(struct lp_stamp) + sizeof(struct lp_message) <= LP_FRAME_HEAD_BYTES,
               "a frame's head tells what it holds");

static struct lp_stamp own_stamp(const struct lp_wire *wire)
{
    return (struct lp_stamp){wire->waiter->signature->call, wire->waiter->signature->hash};
}

/* ---- Sending ---- */

void lp_wire_count_sent(struct lp_wire *wire, int peer, const void *message)
{
    wire->kinds |= wire->links->to[peer].kind;
    bool between_hosts = wire->host_of[peer] != wire->host_of[wire->waiter->rank];
    uint64_t bytes = lp_traffic_count_sent(&wire->traffic, message, between_hosts);
    if (wire->peers)
        lp_count_bytes(&wire->peers[peer].collectives, bytes);
}

static bool defers(const struct lp_wire *wire, int peer)
{
    return wire->pool && lp_link_can_defer(wire->links, peer);
}

static lpcoll_result commit_frame(struct lp_wire *wire, int peer, size_t body_bytes,
                                  const struct lp_iovec *iovec)
{
    size_t bytes = sizeof(struct lp_stamp) + body_bytes;
    if (!defers(wire, peer))
        return lp_link_commit(wire->links, peer, bytes, iovec);
    lp_copies_add(&wire->memory->copies, wire->pool, wire->links, peer, bytes, iovec);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_wire_acquire(struct lp_wire *wire, int peer, size_t capacity, void **message)
{
    LP_TRY(lp_wire_await_answer(wire, peer));
    if (defers(wire, peer) && !lp_copies_have_room(&wire->memory->copies))
        return LPCOLL_PENDING;
    struct lp_stamp stamp = own_stamp(wire);
    void *frame = NULL;
    LP_TRY(lp_link_acquire(wire->links, peer, sizeof stamp + capacity, &frame));
    memcpy(frame, &stamp, sizeof stamp);
    *message = (char *)frame + sizeof stamp;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_wire_commit(struct lp_wire *wire, int peer, const void *message,
                             const struct lp_iovec *iovec)
{
    lp_wire_count_sent(wire, peer, message);
    return commit_frame(wire, peer, lp_message_bytes(message), iovec);
}

lpcoll_result lp_wire_send(struct lp_wire *wire, int peer, const void *message)
{
    size_t total = lp_message_bytes(message);
    while (wire->sent < total) {
        size_t bytes = LP_MIN(total - wire->sent, LP_FRAME_BODY_BYTES);
        void *body = NULL;
        LP_TRY(lp_wire_acquire(wire, peer, bytes, &body));
        struct lp_iovec iovec;
        lp_iovec_init(&iovec, 0);
        lp_iovec_add(&iovec, body, (const char *)message + wire->sent, bytes);
        LP_TRY(commit_frame(wire, peer, bytes, &iovec));
        wire->sent += bytes;
    }
    wire->sent = 0;
    lp_wire_count_sent(wire, peer, message);
    return LPCOLL_SUCCESS;
}

/* ---- Receiving ---- */

static lpcoll_result receive_frame(struct lp_wire *wire, int peer, struct lp_bytes *body)
{
    struct lp_bytes frame = {NULL, 0};
    LP_TRY(
        lp_link_receive(wire->links, peer, wire->links->to[peer].held, &frame.data, &frame.size));
    wire->kinds |= wire->links->to[peer].kind;
    struct lp_stamp stamp = own_stamp(wire);
    if (frame.size >= sizeof stamp && memcmp(frame.data, &stamp, sizeof stamp) == 0) {
        *body = lp_bytes_after(frame, sizeof stamp);
        return LPCOLL_SUCCESS;
    }
    char call[256];
    lp_signature_describe(wire->waiter->signature, call, sizeof call);
    lp_fail(LPCOLL_ERROR_MISMATCH, peer,
            "ranks disagree on call %llu: rank %d has %s, rank %d has something else",
            (unsigned long long)stamp.call, wire->waiter->rank, call, peer);
    return LPCOLL_ERROR_MISMATCH;
}

/* Goes on from the frame in hand. The message's last frame stays lent, for the release. */
static lpcoll_result assemble(struct lp_wire *wire, int peer, size_t most_bytes,
                              struct lp_bytes *body)
{
    if (wire->links->to[peer].held > 0) /* frames are released in order */
        return LPCOLL_PENDING;
    struct lp_buffer *assembly = &wire->memory->assembly;
    size_t total = lp_message_bytes(wire->assembled > 0 ? assembly->start : body->data);
    if (total > most_bytes)
        return lp_refuse_frame(peer);
    LP_TRY(lp_buffer_reserve(assembly, total));
    for (;;) {
        if (body->size != LP_MIN(total - wire->assembled, LP_FRAME_BODY_BYTES))
            return lp_refuse_frame(peer);
        memcpy(assembly->start + wire->assembled, body->data, body->size);
        wire->assembled += body->size;
        if (wire->assembled == total)
            break;
        LP_TRY(lp_link_release(wire->links, peer));
        LP_TRY(receive_frame(wire, peer, body));
    }
    wire->assembled = 0;
    *body = (struct lp_bytes){assembly->start, total};
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_wire_receive(struct lp_wire *wire, int peer, size_t most_bytes,
                              struct lp_bytes *message)
{
    LP_TRY(receive_frame(wire, peer, message));
    if (wire->assembled == 0 && message->size < sizeof(struct lp_message))
        return lp_refuse_frame(peer);
    if (wire->assembled > 0 || lp_message_bytes(message->data) > message->size)
        LP_TRY(assemble(wire, peer, most_bytes, message));
    lp_counters_add(&wire->traffic.received, message->data);
    return LPCOLL_SUCCESS;
}

static bool is_whole_message(const struct lp_wire *wire, struct lp_bytes head, size_t bytes)
{
    struct lp_stamp stamp = own_stamp(wire);
    return head.size == sizeof stamp + bytes && memcmp(head.data, &stamp, sizeof stamp) == 0 &&
           lp_message_bytes(lp_bytes_after(head, sizeof stamp).data) == bytes;
}

lpcoll_result lp_wire_receive_into(struct lp_wire *wire, int peer, size_t bytes,
                                   struct lp_scatter *scatter, struct lp_bytes *message,
                                   bool *is_scattered)
{
    struct lp_bytes frame = {NULL, 0};
    LP_TRY(lp_link_peek(wire->links, peer, &frame.data, &frame.size));
    *is_scattered = is_whole_message(wire, frame, bytes);
    if (!*is_scattered)
        return lp_wire_receive(wire, peer, 0, message);
    LP_TRY(lp_link_receive_into(wire->links, peer, scatter, &frame.data));
    wire->kinds |= wire->links->to[peer].kind;
    *message = lp_bytes_after(frame, sizeof(struct lp_stamp));
    lp_counters_add(&wire->traffic.received, message->data);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_wire_release(struct lp_wire *wire, int peer)
{
    return lp_link_release(wire->links, peer);
}

void lp_wire_hold(struct lp_wire *wire, int peer, uint64_t pieces)
{
    struct lp_wire_memory *memory = wire->memory;
    memory->held[memory->held_count++ % LP_MOST_PIECES_LENT] = (struct lp_held_frame){peer, pieces};
    wire->links->to[peer].held++;
}

lpcoll_result lp_wire_release_held(struct lp_wire *wire, uint64_t completed_pieces)
{
    struct lp_wire_memory *memory = wire->memory;
    for (; memory->released_count < memory->held_count; memory->released_count++) {
        struct lp_held_frame frame = memory->held[memory->released_count % LP_MOST_PIECES_LENT];
        if (frame.pieces > completed_pieces)
            break;
        wire->links->to[frame.peer].held--;
        LP_TRY(lp_link_release(wire->links, frame.peer));
    }
    return LPCOLL_SUCCESS;
}

/* ---- The end of a call ---- */

void lp_wire_end(struct lp_wire *wire, bool has_failed, struct lp_scratch *scratch)
{
    if (wire->pool)
        lp_copies_abandon(&wire->memory->copies, wire->pool, scratch);
    if (wire->has_pinned || has_failed) /* after a success, every peer is drained */
        lp_links_unpin(wire->links);
}
