#include "p2p/matching.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"

enum {
    /* Of one kind, for a peer in a pass, so that a busy link leaves time for the others. */
    MOST_FRAMES = 16,
    MOST_BUSY_STREAMS = 64, /* that a pass tests; the next pass goes on with the others */
};

lpcoll_result lp_matching_init(struct lp_matching *matching, const struct lp_engine *engine,
                               struct lp_p2p_listener listener)
{
    struct lp_p2p_wire *wire = &matching->wire;
    matching->engine = engine;
    matching->waiter = (struct lp_waiter){
        &engine->options, engine->rank, .monitor = engine->monitor, .backoff = &matching->backoff};
    matching->backoff.crowding = lp_p2p_crowding(engine);
    LP_TRY(lp_p2p_wire_init(wire, engine));
    LP_TRY(lp_p2p_pending_init(&matching->pending, &wire->links.set, &matching->waiter, listener));
    LP_TRY(lp_sends_init(&matching->sends, wire, &matching->pending));
    LP_TRY(lp_receives_init(&matching->receives, wire, &matching->pending, engine->rank));
    matching->stalled_since = lp_allocate((size_t)engine->topology.size, sizeof(double));
    return matching->stalled_since ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_matching_close(struct lp_matching *matching)
{
    free(matching->stalled_since);
    lp_receives_close(&matching->receives);
    lp_sends_close(&matching->sends);
    lp_p2p_pending_close(&matching->pending);
    lp_p2p_wire_close(&matching->wire);
}

static lpcoll_result unless_pending(lpcoll_result result)
{
    return result == LPCOLL_PENDING ? LPCOLL_SUCCESS : result;
}

/* ---- Requests ---- */

lpcoll_result lp_matching_post(struct lp_matching *matching, struct lp_p2p_request *request,
                               bool *progressed)
{
    lp_p2p_pending_add(&matching->pending, request);
    if (lp_p2p_request_awaits_stream(request))
        LP_TRY(unless_pending(lp_p2p_pending_test_stream(&matching->pending, request)));
    /* A receive connects too, to learn if its sender has left. */
    if (request->peer != LPCOLL_ANY_RANK)
        LP_TRY(lp_links_want(&matching->wire.links.set, request->peer));
    if (!request->sends)
        return lp_receives_post(&matching->receives, request, progressed);
    lp_sends_post(&matching->sends, request);
    return LPCOLL_SUCCESS;
}

static lpcoll_result test_streams(struct lp_matching *matching)
{
    struct lp_p2p_pending *pending = &matching->pending;
    for (size_t busy = 0; busy < LP_MIN(pending->awaiting_stream_count, MOST_BUSY_STREAMS);) {
        struct lp_p2p_request *request = TAILQ_FIRST(&pending->awaiting_stream);
        lpcoll_result result = lp_p2p_pending_test_stream(pending, request);
        LP_TRY(unless_pending(result));
        if (result == LPCOLL_PENDING)
            busy++;
        else if (request->sends)
            lp_sends_on_stream_ready(&matching->sends, request);
        else
            LP_TRY(lp_receives_on_stream_ready(&matching->receives, request));
    }
    return LPCOLL_SUCCESS;
}

/* ---- One peer ---- */

static lpcoll_result deliver(struct lp_matching *matching, const struct lp_p2p_message *frame)
{
    switch (frame->header.kind) {
    case LP_P2P_EAGER:
    case LP_P2P_ENVELOPE:
    case LP_P2P_PROBE:
        return lp_receives_on_message(&matching->receives, frame);
    case LP_P2P_SPECULATIVE:
        return lp_receives_on_speculative(&matching->receives, frame);
    case LP_P2P_DATA:
        return lp_receives_on_data(&matching->receives, frame);
    case LP_P2P_CREDIT_REQUEST:
        return lp_receives_on_credit_request(&matching->receives, frame->sender);
    default:
        return lp_sends_on_frame(&matching->sends, frame->sender, &frame->header);
    }
}

static lpcoll_result read_frame(struct lp_matching *matching, int peer, bool *progressed)
{
    struct lp_p2p_data data;
    LP_TRY(lp_receives_peek(&matching->receives, peer, &data, progressed));
    /* A read ahead is long. In an exchange, the peer should make its own at the same time. */
    if (data.request && lp_link_reads_ahead(&matching->wire.links.set, peer))
        LP_TRY(lp_matching_write(matching, peer, progressed));
    if (data.request && lp_receives_may_read(&matching->receives, &data))
        return lp_receives_read_in_place(&matching->receives, &data, progressed);
    struct lp_p2p_message frame = {.sender = peer};
    LP_TRY(lp_p2p_wire_receive(&matching->wire, peer, &frame.header, &frame.body, progressed));
    LP_TRY(deliver(matching, &frame));
    return lp_link_release(&matching->wire.links.set, peer);
}

static lpcoll_result read_frames(struct lp_matching *matching, int peer,
                                 const struct lp_p2p_request *awaited, bool *progressed)
{
    bool has_ended = awaited && awaited->has_ended;
    for (int i = 0; i < MOST_FRAMES; i++) {
        LP_TRY(read_frame(matching, peer, progressed));
        if (awaited && awaited->has_ended != has_ended)
            break;
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result write_replies(struct lp_matching *matching, int peer, bool *progressed)
{
    for (int i = 0; i < 2 * MOST_FRAMES; i++) { /* a probe may get two */
        LP_TRY(lp_receives_write_reply(&matching->receives, peer));
        *progressed = true;
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result write_messages(struct lp_matching *matching, int peer, bool *progressed)
{
    /* A link that is kept full never drains, and the sends that await that would not finish. */
    LP_TRY(lp_sends_finish(&matching->sends, peer, progressed));
    for (int i = 0; i < MOST_FRAMES; i++) {
        lpcoll_result started = lp_sends_start_next(&matching->sends, peer);
        LP_TRY(unless_pending(started));
        *progressed |= started == LPCOLL_SUCCESS;
        LP_TRY(lp_sends_await_reader(&matching->sends, peer, progressed));
        lpcoll_result continued = lp_sends_write_data(&matching->sends, peer);
        LP_TRY(unless_pending(continued));
        if (started == LPCOLL_PENDING && continued == LPCOLL_PENDING)
            break;
        *progressed = true;
        LP_TRY(lp_sends_await_reader(&matching->sends, peer, progressed));
    }
    return lp_sends_finish(&matching->sends, peer, progressed);
}

lpcoll_result lp_matching_write(struct lp_matching *matching, int peer, bool *progressed)
{
    if (matching->wire.links.set.to[peer].state != LP_LINK_READY)
        return LPCOLL_SUCCESS;
    lpcoll_result result = lp_sends_await_reader(&matching->sends, peer, progressed);
    if (result != LPCOLL_SUCCESS)
        return unless_pending(result);
    LP_TRY(unless_pending(write_replies(matching, peer, progressed)));
    return unless_pending(write_messages(matching, peer, progressed));
}

static lpcoll_result fail_for_gone_link(const struct lp_matching *matching,
                                        const struct lp_p2p_request *request)
{
    lp_p2p_links_explain(&matching->wire.links, request->peer);
    return lp_fail(LPCOLL_ERROR_PEER, request->peer, "%s, before rank %d's %s with tag %" PRId64,
                   lpcoll_last_error(), matching->engine->rank, request->sends ? "send" : "recv",
                   request->tag);
}

static lpcoll_result serve_peer(struct lp_matching *matching, int peer,
                                const struct lp_p2p_request *awaited, bool *progressed)
{
    LP_TRY(unless_pending(read_frames(matching, peer, awaited, progressed)));
    if (matching->wire.links.set.to[peer].state != LP_LINK_GONE)
        return lp_matching_write(matching, peer, progressed);
    lp_sends_on_peer_gone(&matching->sends, peer);
    LP_TRY(unless_pending(lp_sends_finish(&matching->sends, peer, progressed)));
    const struct lp_p2p_request *request = lp_p2p_pending_needing(&matching->pending, peer);
    return request ? fail_for_gone_link(matching, request) : LPCOLL_SUCCESS;
}

static void note_stall(struct lp_matching *matching, int peer, bool progressed)
{
    const struct lp_p2p_request *request = lp_sends_awaiting_link(&matching->sends, peer);
    if (!request)
        request = lp_receives_awaiting_link(&matching->receives, peer);
    double *since = &matching->stalled_since[peer];
    matching->is_moving |= request != NULL;
    if (progressed || !request) {
        *since = 0;
        return;
    }
    double now = lp_running_time();
    if (*since == 0)
        *since = now;
    if (!matching->longest_stall.request || *since < matching->longest_stall.since)
        matching->longest_stall = (struct lp_p2p_stall){request, *since, now - *since};
}

/* ---- A pass ---- */

lpcoll_result lp_matching_advance(struct lp_matching *matching,
                                  const struct lp_p2p_request *awaited, bool *progressed)
{
    const struct lp_engine *engine = matching->engine;
    matching->longest_stall = (struct lp_p2p_stall){0};
    matching->is_moving = false;
    LP_TRY(test_streams(matching));
    LP_TRY(unless_pending(lp_links_progress(&matching->wire.links.set)));
    for (int peer = 0; peer < engine->topology.size; peer++) {
        if (peer == engine->rank)
            continue;
        bool peer_progressed = false;
        LP_TRY(serve_peer(matching, peer, awaited, &peer_progressed));
        note_stall(matching, peer, peer_progressed);
        *progressed |= peer_progressed;
    }
    return LPCOLL_SUCCESS;
}
