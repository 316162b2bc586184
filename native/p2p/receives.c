#include "p2p/receives.h"

#include <inttypes.h>
#include <stdlib.h>

struct reply {
    STAILQ_ENTRY(reply) link;
    struct lp_p2p_header header;
};

struct lp_source {
    struct lp_p2p_requests moving;
    /* In one order, so that a query never overtakes the refusal that it is to undo. */
    STAILQ_HEAD(, reply) replies;
    size_t reply_count;
    size_t refused_count; /* of messages that have not come again */
    bool needs_query_all;
    LIST_ENTRY(lp_source) refused_link;
};

lpcoll_result lp_receives_init(struct lp_receives *receives, struct lp_p2p_wire *wire,
                               struct lp_p2p_pending *pending, int rank)
{
    int size = wire->links.set.size;
    *receives = (struct lp_receives){wire, pending, rank,
                                     .from = lp_allocate((size_t)size, sizeof *receives->from)};
    if (!receives->from)
        return LPCOLL_ERROR_SYSTEM;
    for (struct lp_source *from = receives->from; from < receives->from + size; from++) {
        TAILQ_INIT(&from->moving);
        STAILQ_INIT(&from->replies);
    }
    LP_TRY(lp_table_init(&receives->by_tag));
    LP_TRY(lp_table_init(&receives->by_number));
    return lp_early_init(&receives->early);
}

static void drop_oldest_reply(struct lp_source *from)
{
    struct reply *oldest = STAILQ_FIRST(&from->replies);
    STAILQ_REMOVE_HEAD(&from->replies, link);
    from->reply_count--;
    free(oldest);
}

void lp_receives_close(struct lp_receives *receives)
{
    for (int peer = 0; receives->from && peer < receives->wire->links.set.size; peer++) {
        while (receives->from[peer].reply_count > 0)
            drop_oldest_reply(&receives->from[peer]);
    }
    lp_early_close(&receives->early);
    lp_table_close(&receives->by_tag);
    lp_table_close(&receives->by_number);
    free(receives->from);
}

/* ---- Replies ---- */

static lpcoll_result queue_reply(struct lp_source *from, struct lp_p2p_header header)
{
    struct reply *reply = malloc(sizeof *reply);
    if (!reply)
        return lp_fail_errno("cannot reply to a message");
    reply->header = header;
    STAILQ_INSERT_TAIL(&from->replies, reply, link);
    from->reply_count++;
    return LPCOLL_SUCCESS;
}

/* Once more replies wait than messages, it is less work to have all of those sent again. So queries
 * do not pile up for a sender that has stopped. */
static lpcoll_result query(struct lp_source *from, int64_t tag)
{
    if (from->refused_count == 0)
        return LPCOLL_SUCCESS;
    from->needs_query_all |= from->reply_count > from->refused_count;
    if (from->needs_query_all)
        return LPCOLL_SUCCESS;
    return queue_reply(from, (struct lp_p2p_header){LP_P2P_QUERY, .tag = tag});
}

static lpcoll_result answer(struct lp_receives *receives, const struct lp_p2p_message *message,
                            bool refuses)
{
    struct lp_source *from = &receives->from[message->sender];
    if (message->header.was_refused && from->refused_count == 0)
        return lp_p2p_malformed(message->sender);
    if (message->header.was_refused && --from->refused_count == 0) {
        LIST_REMOVE(from, refused_link);
        from->needs_query_all = false;
    }
    if (refuses && from->refused_count++ == 0)
        LIST_INSERT_HEAD(&receives->refused, from, refused_link);
    return queue_reply(from, (struct lp_p2p_header){refuses ? LP_P2P_REFUSED : LP_P2P_ACCEPTED,
                                                    .number = message->header.number});
}

lpcoll_result lp_receives_on_credit_request(struct lp_receives *receives, int peer)
{
    return queue_reply(&receives->from[peer], (struct lp_p2p_header){.kind = LP_P2P_CREDIT});
}

lpcoll_result lp_receives_write_reply(struct lp_receives *receives, int peer)
{
    struct lp_source *from = &receives->from[peer];
    if (from->reply_count > 0) {
        LP_TRY(lp_p2p_wire_write(receives->wire, peer, STAILQ_FIRST(&from->replies)->header));
        drop_oldest_reply(from);
        return LPCOLL_SUCCESS;
    }
    if (from->needs_query_all) {
        LP_TRY(lp_p2p_wire_write(receives->wire, peer,
                                 (struct lp_p2p_header){.kind = LP_P2P_QUERY_ALL}));
        from->needs_query_all = false;
        return LPCOLL_SUCCESS;
    }
    if (from->refused_count > 0 && receives->wire->credit[peer].owed > 0)
        return lp_p2p_wire_write(receives->wire, peer,
                                 (struct lp_p2p_header){.kind = LP_P2P_CREDIT});
    return LPCOLL_PENDING;
}

/* ---- A receive that has its message ---- */

static lpcoll_result ask_for_data(struct lp_receives *receives, struct lp_p2p_request *request)
{
    struct lp_source *from = &receives->from[request->peer];
    request->phase = LP_P2P_MOVING;
    TAILQ_INSERT_TAIL(&from->moving, request, phase_link);
    lp_table_append(&receives->by_number, &request->entry, request->peer, request->number);
    return queue_reply(from, (struct lp_p2p_header){LP_P2P_MATCHED, .count = request->speculates,
                                                    .number = request->number});
}

static lpcoll_result complete(struct lp_receives *receives, struct lp_p2p_request *request)
{
    lp_p2p_pending_set_moved(receives->pending, request);
    if (lp_p2p_request_awaits_stream(request))
        return LPCOLL_SUCCESS;
    return lp_p2p_pending_finish(receives->pending, request);
}

static lpcoll_result check_agreement(const struct lp_receives *receives,
                                     const struct lp_p2p_request *request,
                                     const struct lp_p2p_message *message)
{
    const struct lp_p2p_header *header = &message->header;
    const struct lp_dtype_info *sent = lp_dtype_info((lpcoll_dtype)header->dtype);
    if (!sent)
        return lp_p2p_malformed(message->sender);
    if ((lpcoll_dtype)header->dtype != request->dtype || header->count != request->count)
        return lp_fail(LPCOLL_ERROR_MISMATCH, message->sender,
                       "ranks disagree on a message with tag %" PRId64 ": rank %d sends %" PRIu64
                       " %s, rank %d expects %" PRIu64 " %s",
                       request->tag, message->sender, header->count, sent->name, receives->rank,
                       request->count, lp_dtype_info(request->dtype)->name);
    uint64_t bytes = header->kind == LP_P2P_EAGER ? lp_p2p_request_bytes_left(request) : 0;
    return message->body.size == bytes ? LPCOLL_SUCCESS : lp_p2p_malformed(message->sender);
}

static uint64_t credit_of(const struct lp_p2p_message *message)
{
    return message->header.kind == LP_P2P_PROBE ? 0 : lp_p2p_cost(message->body.size);
}

static lpcoll_result match(struct lp_receives *receives, struct lp_p2p_request *request,
                           const struct lp_p2p_message *message)
{
    LP_TRY(check_agreement(receives, request, message));
    lp_p2p_pending_set_peer(receives->pending, request, message->sender);
    request->number = message->header.number;
    receives->wire->credit[message->sender].owed += credit_of(message);
    LP_TRY(lp_p2p_pending_write(request, message->body));

    uint64_t left = lp_p2p_request_bytes_left(request);
    if (left == 0)
        return complete(receives, request);
    /* A small message can be staged, so that its sender need not wait for this rank's stream. */
    if (left <= LP_P2P_EAGER_BYTES || !lp_p2p_request_awaits_stream(request))
        return ask_for_data(receives, request);
    request->phase = LP_P2P_MATCHING;
    return LPCOLL_SUCCESS;
}

/* ---- Events ---- */

lpcoll_result lp_receives_post(struct lp_receives *receives, struct lp_p2p_request *request,
                               bool *matched)
{
    struct lp_early_message *early = lp_early_take(&receives->early, request->peer, request->tag);
    if (early) {
        *matched = true;
        lpcoll_result result = match(receives, request, &early->message);
        free(early);
        return result;
    }
    request->sequence = ++receives->last_sequence;
    lp_table_append(&receives->by_tag, &request->entry, request->peer, request->tag);
    if (request->peer != LPCOLL_ANY_RANK)
        return query(&receives->from[request->peer], request->tag);
    struct lp_source *from = NULL;
    LIST_FOREACH (from, &receives->refused, refused_link)
        LP_TRY(query(from, request->tag));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_receives_on_stream_ready(struct lp_receives *receives,
                                          struct lp_p2p_request *request)
{
    if (request->phase == LP_P2P_MATCHING)
        return ask_for_data(receives, request);
    if (request->phase == LP_P2P_MOVED)
        return lp_p2p_pending_finish(receives->pending, request);
    return LPCOLL_SUCCESS;
}

static struct lp_p2p_request *take_oldest_match(struct lp_receives *receives, int sender,
                                                int64_t tag)
{
    struct lp_p2p_request *named = lp_p2p_request_find(&receives->by_tag, sender, tag);
    struct lp_p2p_request *any = lp_p2p_request_find(&receives->by_tag, LPCOLL_ANY_RANK, tag);
    struct lp_p2p_request *oldest =
        !any || (named && named->sequence < any->sequence) ? named : any;
    if (oldest)
        lp_table_remove(&receives->by_tag, &oldest->entry);
    return oldest;
}

lpcoll_result lp_receives_on_message(struct lp_receives *receives,
                                     const struct lp_p2p_message *message)
{
    struct lp_p2p_credit *credit = &receives->wire->credit[message->sender];
    if (message->body.size > LP_P2P_EAGER_BYTES || credit_of(message) > credit->peers)
        return lp_p2p_malformed(message->sender);
    credit->peers -= credit_of(message);

    struct lp_p2p_request *request =
        take_oldest_match(receives, message->sender, message->header.tag);
    bool refuses = !request && message->header.kind == LP_P2P_PROBE;
    if (lp_p2p_awaits_answer(&message->header))
        LP_TRY(answer(receives, message, refuses));
    if (!request)
        return refuses ? LPCOLL_SUCCESS : lp_early_keep(&receives->early, message);
    request->speculates = message->header.kind == LP_P2P_ENVELOPE && !request->array.device_op;
    return match(receives, request, message);
}

/* ---- DATA ---- */

/* NULL if no receive awaits such a frame. */
static struct lp_p2p_request *find_receiver(const struct lp_receives *receives, int sender,
                                            const struct lp_p2p_header *header, size_t bytes)
{
    struct lp_p2p_request *request =
        lp_p2p_request_find(&receives->by_number, sender, header->number);
    return request && bytes == LP_MIN(lp_p2p_request_bytes_left(request), LP_P2P_DATA_BYTES)
               ? request
               : NULL;
}

static lpcoll_result complete_if_full(struct lp_receives *receives, struct lp_p2p_request *request)
{
    if (lp_p2p_request_bytes_left(request) > 0)
        return LPCOLL_SUCCESS;
    lp_table_remove(&receives->by_number, &request->entry);
    TAILQ_REMOVE(&receives->from[request->peer].moving, request, phase_link);
    return complete(receives, request);
}

/* NULL if the bytes of such a frame are to be dropped. */
static struct lp_p2p_request *find_speculator(const struct lp_receives *receives, int sender,
                                              const struct lp_p2p_header *header)
{
    struct lp_p2p_request *request =
        lp_p2p_request_find(&receives->by_number, sender, header->number);
    return request && request->speculates ? request : NULL;
}

static bool is_first_part(const struct lp_p2p_request *request, size_t bytes)
{
    return request->moved == 0 && bytes == LP_P2P_SPECULATIVE_BYTES &&
           bytes < lp_p2p_request_bytes_left(request);
}

lpcoll_result lp_receives_on_speculative(struct lp_receives *receives,
                                         const struct lp_p2p_message *data)
{
    struct lp_p2p_request *request = find_speculator(receives, data->sender, &data->header);
    if (!request)
        return LPCOLL_SUCCESS;
    if (!is_first_part(request, data->body.size))
        return lp_p2p_malformed(data->sender);
    return lp_p2p_pending_write(request, data->body);
}

lpcoll_result lp_receives_on_data(struct lp_receives *receives, const struct lp_p2p_message *data)
{
    struct lp_p2p_request *request =
        find_receiver(receives, data->sender, &data->header, data->body.size);
    if (!request)
        return lp_p2p_malformed(data->sender);
    LP_TRY(lp_p2p_pending_write(request, data->body));
    return complete_if_full(receives, request);
}

lpcoll_result lp_receives_peek(struct lp_receives *receives, int peer, struct lp_p2p_data *data,
                               bool *progressed)
{
    data->request = NULL;
    if (TAILQ_EMPTY(&receives->from[peer].moving))
        return LPCOLL_SUCCESS;
    LP_TRY(lp_p2p_wire_peek(receives->wire, peer, &data->header, &data->bytes, progressed));
    struct lp_p2p_request *request = NULL;
    if (data->header.kind == LP_P2P_DATA)
        request = find_receiver(receives, peer, &data->header, data->bytes);
    else if (data->header.kind == LP_P2P_SPECULATIVE &&
             lp_link_reads_ahead(&receives->wire->links.set, peer))
        request = find_speculator(receives, peer, &data->header);
    if (request && !request->array.device_op &&
        (data->header.kind == LP_P2P_DATA || is_first_part(request, data->bytes)))
        data->request = request;
    return LPCOLL_SUCCESS;
}

bool lp_receives_may_read(const struct lp_receives *receives, const struct lp_p2p_data *data)
{
    return data->header.kind == LP_P2P_DATA || receives->from[data->request->peer].reply_count == 0;
}

lpcoll_result lp_receives_read_in_place(struct lp_receives *receives, struct lp_p2p_data *data,
                                        bool *progressed)
{
    struct lp_p2p_request *request = data->request;
    LP_TRY(lp_p2p_wire_receive_into(receives->wire, request->peer, &data->header,
                                    request->data + request->moved,
                                    lp_p2p_request_bytes_left(request), &data->bytes, progressed));
    request->moved += data->bytes;
    return complete_if_full(receives, request);
}

const struct lp_p2p_request *lp_receives_awaiting_link(const struct lp_receives *receives, int peer)
{
    return TAILQ_FIRST(&receives->from[peer].moving);
}
