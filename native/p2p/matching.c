#include "p2p/matching.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"

enum { FIRST_FRAME_BYTES = 64 * 1024, LATER_FRAME_BYTES = 128 * 1024 };

enum kind { FIRST = 1, MATCHED, LATER };

struct envelope {
    uint32_t kind;
    int32_t dtype;
    uint64_t count;
    int64_t tag;
    uint64_t number;
};

/* A first frame whose receive has not been posted. */
struct lp_early_frame {
    TAILQ_ENTRY(lp_early_frame) link;
    int sender;
    struct envelope envelope;
    size_t bytes;
    char data[];
};

lpcoll_result lp_matching_init(struct lp_matching *matching, const struct lp_engine *engine,
                               struct lp_p2p_listener listener)
{
    matching->engine = engine;
    matching->listener = listener;
    matching->waiter =
        (struct lp_waiter){&engine->options, engine->rank, .monitor = engine->monitor};
    matching->staging.waiter = &matching->waiter;
    TAILQ_INIT(&matching->requests);
    TAILQ_INIT(&matching->early);
    matching->blocked = lp_allocate((size_t)engine->topology.size, sizeof(bool));
    return matching->blocked ? lp_p2p_links_init(&matching->links, engine) : LPCOLL_ERROR_SYSTEM;
}

void lp_matching_close(struct lp_matching *matching)
{
    struct lp_early_frame *next = NULL;
    for (struct lp_early_frame *early = TAILQ_FIRST(&matching->early); early; early = next) {
        next = TAILQ_NEXT(early, link);
        free(early);
    }
    lp_p2p_staging_close(&matching->staging);
    lp_p2p_links_close(&matching->links);
    free(matching->blocked);
}

static uint64_t bytes_left(const struct lp_p2p_request *request)
{
    return request->count * lp_dtype_info(request->dtype)->size - request->moved;
}

static lpcoll_result malformed(int peer)
{
    return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent a malformed message", peer);
}

/* ---- Frames that arrive ---- */

static lpcoll_result take_bytes(struct lp_p2p_request *request, struct lp_bytes body)
{
    if (body.size > bytes_left(request))
        return malformed(request->peer);
    if (body.size > 0 && request->array.device_op)
        LP_TRY(lp_p2p_array_write(&request->array, request->data, request->moved, body));
    else if (body.size > 0)
        memcpy(request->data + request->moved, body.data, body.size);
    request->moved += body.size;
    return LPCOLL_SUCCESS;
}

static bool matches(const struct lp_p2p_request *request, int sender,
                    const struct envelope *envelope)
{
    return !request->sends && request->phase == LP_P2P_NEW && request->tag == envelope->tag &&
           (request->peer == sender || request->peer == LPCOLL_ANY_RANK);
}

static lpcoll_result match(const struct lp_matching *matching, struct lp_p2p_request *request,
                           int sender, const struct envelope *envelope, struct lp_bytes body)
{
    const struct lp_dtype_info *sent = lp_dtype_info((lpcoll_dtype)envelope->dtype);
    if (!sent)
        return malformed(sender);
    if ((lpcoll_dtype)envelope->dtype != request->dtype || envelope->count != request->count)
        return lp_fail(LPCOLL_ERROR_MISMATCH, sender,
                       "ranks disagree on a message with tag %" PRId64 ": rank %d sends %" PRIu64
                       " %s, rank %d expects %" PRIu64 " %s",
                       request->tag, sender, envelope->count, sent->name, matching->engine->rank,
                       request->count, lp_dtype_info(request->dtype)->name);
    request->peer = sender;
    request->number = envelope->number;
    LP_TRY(take_bytes(request, body));
    request->phase = bytes_left(request) > 0 ? LP_P2P_MATCHING : LP_P2P_MOVING;
    return LPCOLL_SUCCESS;
}

static lpcoll_result keep_early(struct lp_matching *matching, int sender,
                                const struct envelope *envelope, struct lp_bytes body)
{
    struct lp_early_frame *early = malloc(sizeof *early + body.size);
    if (!early)
        return lp_fail_errno("cannot keep a message that came before its receive");
    *early = (struct lp_early_frame){.sender = sender, .envelope = *envelope, .bytes = body.size};
    memcpy(early->data, body.data, body.size);
    TAILQ_INSERT_TAIL(&matching->early, early, link);
    return LPCOLL_SUCCESS;
}

static lpcoll_result deliver(struct lp_matching *matching, int sender, struct lp_bytes frame)
{
    struct envelope envelope;
    if (frame.size < sizeof envelope)
        return malformed(sender);
    memcpy(&envelope, frame.data, sizeof envelope);
    struct lp_bytes body = {(const char *)frame.data + sizeof envelope,
                            frame.size - sizeof envelope};

    struct lp_p2p_request *request = NULL;
    TAILQ_FOREACH (request, &matching->requests, link) {
        bool same = request->peer == sender && request->number == envelope.number;
        if (envelope.kind == FIRST && matches(request, sender, &envelope))
            return match(matching, request, sender, &envelope, body);
        if (envelope.kind == LATER && same && !request->sends && request->phase == LP_P2P_MOVING)
            return take_bytes(request, body);
        if (envelope.kind == MATCHED && same && request->sends &&
            request->phase == LP_P2P_MATCHING) {
            request->phase = LP_P2P_MOVING;
            return LPCOLL_SUCCESS;
        }
    }
    return envelope.kind == FIRST ? keep_early(matching, sender, &envelope, body)
                                  : malformed(sender);
}

static lpcoll_result drain_link(struct lp_matching *matching, int peer, bool *progressed)
{
    struct lp_bytes frame = {NULL, 0};
    lpcoll_result result = lp_p2p_links_receive(&matching->links, peer, &frame, progressed);
    if (result != LPCOLL_SUCCESS)
        return result == LPCOLL_PENDING ? LPCOLL_SUCCESS : result;
    LP_TRY(deliver(matching, peer, frame));
    return lp_link_release(&matching->links.set, peer);
}

/* ---- Requests; each of these returns LPCOLL_PENDING if it could do nothing ---- */

static lpcoll_result post_frame(struct lp_matching *matching, struct lp_p2p_request *request,
                                enum kind kind, size_t most_bytes)
{
    struct lp_links *links = &matching->links.set;
    if (links->to[request->peer].state != LP_LINK_READY)
        return LPCOLL_PENDING;
    struct envelope envelope = {kind, (int32_t)request->dtype, request->count, request->tag,
                                request->number};
    size_t bytes = LP_MIN(bytes_left(request), most_bytes);
    void *frame = NULL;
    LP_TRY(lp_link_acquire(links, request->peer, sizeof envelope + bytes, &frame));
    memcpy(frame, &envelope, sizeof envelope);
    if (bytes > 0 && request->array.device_op)
        LP_TRY(lp_p2p_array_read(&matching->staging, &request->array, request->data,
                                 request->moved + bytes_left(request), request->moved,
                                 (char *)frame + sizeof envelope, bytes));
    else if (bytes > 0)
        memcpy((char *)frame + sizeof envelope, request->data + request->moved, bytes);
    request->moved += bytes;
    return lp_link_commit(links, request->peer, sizeof envelope + bytes, NULL);
}

static lpcoll_result advance_send(struct lp_matching *matching, struct lp_p2p_request *request)
{
    if (request->phase == LP_P2P_MOVING && bytes_left(request) > 0)
        return post_frame(matching, request, LATER, LATER_FRAME_BYTES);
    matching->blocked[request->peer] |= lp_p2p_request_awaits_stream(request);
    if (request->phase != LP_P2P_NEW || matching->blocked[request->peer])
        return LPCOLL_PENDING;
    request->number = matching->messages_sent + 1;
    lpcoll_result result = post_frame(matching, request, FIRST, FIRST_FRAME_BYTES);
    matching->blocked[request->peer] = result != LPCOLL_SUCCESS;
    if (result == LPCOLL_SUCCESS) {
        matching->messages_sent++;
        request->phase = bytes_left(request) > 0 ? LP_P2P_MATCHING : LP_P2P_MOVING;
    }
    return result;
}

static lpcoll_result advance_receive(struct lp_matching *matching, struct lp_p2p_request *request)
{
    if (request->phase == LP_P2P_MATCHING && !lp_p2p_request_awaits_stream(request)) {
        LP_TRY(post_frame(matching, request, MATCHED, 0));
        request->phase = LP_P2P_MOVING;
        return LPCOLL_SUCCESS;
    }
    struct lp_early_frame *early = NULL;
    TAILQ_FOREACH (early, &matching->early, link) {
        if (matches(request, early->sender, &early->envelope)) {
            TAILQ_REMOVE(&matching->early, early, link);
            lpcoll_result result = match(matching, request, early->sender, &early->envelope,
                                         (struct lp_bytes){early->data, early->bytes});
            free(early);
            return result;
        }
    }
    return LPCOLL_PENDING;
}

static bool has_moved_all(const struct lp_p2p_request *request)
{
    return request->phase == LP_P2P_MOVING && bytes_left(request) == 0;
}

static lpcoll_result advance_request(struct lp_matching *matching, struct lp_p2p_request *request)
{
    if (lp_p2p_request_awaits_stream(request)) {
        lpcoll_result opened =
            lp_p2p_array_open(&matching->staging, &request->array, request->data);
        if (opened > LPCOLL_PENDING)
            return opened;
    }
    lpcoll_result result = (request->sends ? advance_send : advance_receive)(matching, request);
    if (result != LPCOLL_PENDING || has_moved_all(request) || request->peer == LPCOLL_ANY_RANK)
        return result;
    /* A receive connects too, to learn if its sender has left. */
    LP_TRY(lp_links_want(&matching->links.set, request->peer));
    if (matching->links.set.to[request->peer].state != LP_LINK_GONE)
        return LPCOLL_PENDING;
    return lp_fail(LPCOLL_ERROR_PEER, request->peer,
                   "rank %d died or closed its communicator before rank %d's %s with tag %" PRId64,
                   request->peer, matching->engine->rank, request->sends ? "send" : "recv",
                   request->tag);
}

/* ---- A pass ---- */

static void finish(struct lp_matching *matching, struct lp_p2p_request *request)
{
    if (request->sender)
        *request->sender = request->peer;
    request->transport = lp_link_transport_name(&matching->links.set, request->peer);
    TAILQ_REMOVE(&matching->requests, request, link);
    matching->listener.finished(matching->listener.context, request, LPCOLL_SUCCESS);
}

/* A send is done only once its frames will arrive even if this rank exits. */
static lpcoll_result finish_requests(struct lp_matching *matching)
{
    lpcoll_result result = lp_links_progress(&matching->links.set);
    if (result > LPCOLL_PENDING)
        return result;

    struct lp_p2p_request *next = NULL;
    for (struct lp_p2p_request *request = TAILQ_FIRST(&matching->requests); request;
         request = next) {
        next = TAILQ_NEXT(request, link);
        if (!has_moved_all(request) || lp_p2p_request_awaits_stream(request) ||
            (request->sends && !lp_link_is_drained(&matching->links.set, request->peer)))
            continue;
        if (request->array.device_op)
            LP_TRY(lp_p2p_array_close(&request->array));
        finish(matching, request);
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_matching_advance(struct lp_matching *matching, bool *progressed)
{
    const struct lp_engine *engine = matching->engine;
    memset(matching->blocked, 0, (size_t)engine->topology.size * sizeof(bool));
    /* Requests first, so that a new receive takes an early frame before any that arrives now. */
    struct lp_p2p_request *request = NULL;
    TAILQ_FOREACH (request, &matching->requests, link) {
        lpcoll_result result = advance_request(matching, request);
        if (result > LPCOLL_PENDING)
            return result;
        *progressed |= result == LPCOLL_SUCCESS;
    }
    for (int peer = 0; peer < engine->topology.size; peer++) {
        if (peer != engine->rank)
            LP_TRY(drain_link(matching, peer, progressed));
    }
    return finish_requests(matching);
}
