#include "p2p/pending.h"

#include <stdlib.h>
#include <string.h>

lpcoll_result lp_p2p_pending_init(struct lp_p2p_pending *pending, const struct lp_links *links,
                                  struct lp_waiter *waiter, struct lp_p2p_listener listener)
{
    *pending = (struct lp_p2p_pending){listener, links, .staging.waiter = waiter};
    TAILQ_INIT(&pending->named);
    TAILQ_INIT(&pending->from_any);
    TAILQ_INIT(&pending->awaiting_stream);
    pending->needing = lp_allocate((size_t)links->size, sizeof *pending->needing);
    return pending->needing ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_p2p_pending_close(struct lp_p2p_pending *pending)
{
    lp_p2p_staging_close(&pending->staging);
    free(pending->needing);
}

/* ---- Who needs whom ---- */

static void add_named(struct lp_p2p_pending *pending, struct lp_p2p_request *request)
{
    TAILQ_INSERT_TAIL(&pending->named, request, link);
    pending->needing[request->peer]++;
}

void lp_p2p_pending_add(struct lp_p2p_pending *pending, struct lp_p2p_request *request)
{
    if (request->peer == LPCOLL_ANY_RANK)
        TAILQ_INSERT_TAIL(&pending->from_any, request, link);
    else
        add_named(pending, request);
    if (lp_p2p_request_awaits_stream(request)) {
        TAILQ_INSERT_TAIL(&pending->awaiting_stream, request, stream_link);
        pending->awaiting_stream_count++;
    }
}

void lp_p2p_pending_set_peer(struct lp_p2p_pending *pending, struct lp_p2p_request *request,
                             int peer)
{
    if (request->peer != LPCOLL_ANY_RANK)
        return;
    TAILQ_REMOVE(&pending->from_any, request, link);
    request->peer = peer;
    add_named(pending, request);
}

void lp_p2p_pending_set_moved(struct lp_p2p_pending *pending, struct lp_p2p_request *request)
{
    request->phase = LP_P2P_MOVED;
    pending->needing[request->peer]--;
}

struct lp_p2p_request *lp_p2p_pending_first(const struct lp_p2p_pending *pending)
{
    return TAILQ_FIRST(TAILQ_EMPTY(&pending->named) ? &pending->from_any : &pending->named);
}

struct lp_p2p_request *lp_p2p_pending_needing(const struct lp_p2p_pending *pending, int peer)
{
    if (pending->needing[peer] == 0)
        return NULL;
    struct lp_p2p_request *request = TAILQ_FIRST(&pending->named);
    while (request->peer != peer || request->phase == LP_P2P_MOVED)
        request = TAILQ_NEXT(request, link);
    return request;
}

/* ---- Arrays ---- */

lpcoll_result lp_p2p_pending_test_stream(struct lp_p2p_pending *pending,
                                         struct lp_p2p_request *request)
{
    TAILQ_REMOVE(&pending->awaiting_stream, request, stream_link);
    lpcoll_result result = lp_p2p_array_open(&pending->staging, &request->array, request->data);
    if (result == LPCOLL_PENDING)
        TAILQ_INSERT_TAIL(&pending->awaiting_stream, request, stream_link);
    else
        pending->awaiting_stream_count--;
    return result;
}

lpcoll_result lp_p2p_pending_read(struct lp_p2p_pending *pending, struct lp_p2p_request *request,
                                  void *to, size_t bytes, struct lp_iovec *iovec)
{
    uint64_t total = request->moved + lp_p2p_request_bytes_left(request);
    if (bytes > 0 && request->array.device_op)
        LP_TRY(lp_p2p_array_read(&pending->staging, &request->array, request->data, total,
                                 request->moved, to, bytes));
    else if (bytes > 0)
        lp_iovec_add(iovec, to, request->data + request->moved, bytes);
    request->moved += bytes;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_p2p_pending_write(struct lp_p2p_request *request, struct lp_bytes from)
{
    if (from.size > 0 && request->array.device_op)
        LP_TRY(lp_p2p_array_write(&request->array, request->data, request->moved, from));
    else if (from.size > 0)
        memcpy(request->data + request->moved, from.data, from.size);
    request->moved += from.size;
    return LPCOLL_SUCCESS;
}

/* ---- Ending ---- */

lpcoll_result lp_p2p_pending_finish(struct lp_p2p_pending *pending, struct lp_p2p_request *request)
{
    if (request->array.device_op)
        LP_TRY(lp_p2p_array_close(&request->array));
    if (request->sender)
        *request->sender = request->peer;
    request->transport = lp_link_transport_name(pending->links, request->peer);
    TAILQ_REMOVE(&pending->named, request, link);
    pending->listener.finished(pending->listener.context, request, LPCOLL_SUCCESS);
    return LPCOLL_SUCCESS;
}

void lp_p2p_pending_fail(struct lp_p2p_pending *pending)
{
    lp_p2p_staging_close(&pending->staging);
    TAILQ_INIT(&pending->awaiting_stream);
    TAILQ_CONCAT(&pending->named, &pending->from_any, link);
    for (struct lp_p2p_request *request; (request = TAILQ_FIRST(&pending->named));) {
        TAILQ_REMOVE(&pending->named, request, link);
        lp_p2p_array_drop(&request->array);
        pending->listener.finished(pending->listener.context, request, lp_error_last()->code);
    }
}
