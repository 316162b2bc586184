#include "p2p/sends.h"

#include <stdlib.h>

/* This bounds the answers that a receiver keeps for a sender that has stopped. */
enum { MOST_UNANSWERED = 256 };

/* The sends to one peer. */
struct lp_destination {
    struct lp_p2p_requests by_phase[LP_P2P_PHASES];
    int unanswered_count;
    enum { NOT_REQUESTED, REQUESTED, ANSWERED } more_credit; /* since any was last spent */
    bool may_speculate;
    /* The bytes after the latest frame that the peer may read ahead, and whose they are. */
    size_t offered_bytes;
    struct lp_p2p_request *offered;
};

lpcoll_result lp_sends_init(struct lp_sends *sends, struct lp_p2p_wire *wire,
                            struct lp_p2p_pending *pending)
{
    int size = wire->links.set.size;
    *sends = (struct lp_sends){wire, pending, .to = lp_allocate((size_t)size, sizeof *sends->to)};
    if (!sends->to)
        return LPCOLL_ERROR_SYSTEM;
    for (struct lp_destination *to = sends->to; to < sends->to + size; to++) {
        for (int phase = 0; phase < LP_P2P_PHASES; phase++)
            TAILQ_INIT(&to->by_phase[phase]);
    }
    LP_TRY(lp_table_init(&sends->by_tag));
    return lp_table_init(&sends->by_number);
}

void lp_sends_close(struct lp_sends *sends)
{
    lp_table_close(&sends->by_tag);
    lp_table_close(&sends->by_number);
    free(sends->to);
}

/* ---- From phase to phase ---- */

static struct lp_p2p_request *first_in(const struct lp_destination *to, enum lp_p2p_phase phase)
{
    return TAILQ_FIRST(&to->by_phase[phase]);
}

/* A send that is queued again has had its turn, and goes first. In other phases it goes last. */
static void enter(struct lp_sends *sends, struct lp_p2p_request *request, enum lp_p2p_phase phase)
{
    struct lp_destination *to = &sends->to[request->peer];
    TAILQ_REMOVE(&to->by_phase[request->phase], request, phase_link);
    to->unanswered_count += (phase == LP_P2P_UNANSWERED) - (request->phase == LP_P2P_UNANSWERED);
    request->phase = phase;
    if (phase == LP_P2P_QUEUED)
        TAILQ_INSERT_HEAD(&to->by_phase[phase], request, phase_link);
    else
        TAILQ_INSERT_TAIL(&to->by_phase[phase], request, phase_link);
    if (phase == LP_P2P_MOVED)
        lp_p2p_pending_set_moved(sends->pending, request);
}

static struct lp_p2p_request *first_with_tag(const struct lp_sends *sends,
                                             const struct lp_p2p_request *request)
{
    return lp_p2p_request_find(&sends->by_tag, request->peer, request->tag);
}

/* Keeps later sends with its tag behind it. */
static void block_tag(struct lp_sends *sends, struct lp_p2p_request *request)
{
    if (!lp_table_entry_is_used(&request->entry))
        lp_table_append(&sends->by_tag, &request->entry, request->peer, request->tag);
}

static void unblock_tag(struct lp_sends *sends, struct lp_p2p_request *request)
{
    if (!lp_table_entry_is_used(&request->entry))
        return;
    lp_table_remove(&sends->by_tag, &request->entry);
    struct lp_p2p_request *next = first_with_tag(sends, request);
    if (next)
        enter(sends, next, LP_P2P_QUEUED);
}

/* For a message that the receiver has, or is sure to keep. */
static void hand_over(struct lp_sends *sends, struct lp_p2p_request *request)
{
    unblock_tag(sends, request);
    bool has_more = lp_p2p_request_bytes_left(request) > 0;
    enter(sends, request, has_more ? LP_P2P_MATCHING : LP_P2P_MOVED);
    if (has_more)
        lp_table_append(&sends->by_number, &request->entry, request->peer, request->number);
}

/* ---- Events ---- */

void lp_sends_post(struct lp_sends *sends, struct lp_p2p_request *request)
{
    TAILQ_INSERT_TAIL(&sends->to[request->peer].by_phase[LP_P2P_QUEUED], request, phase_link);
    sends->unsent++;
}

void lp_sends_on_stream_ready(struct lp_sends *sends, struct lp_p2p_request *request)
{
    if (request->phase == LP_P2P_BLOCKED && first_with_tag(sends, request) == request)
        enter(sends, request, LP_P2P_QUEUED);
}

static lpcoll_result on_answer(struct lp_sends *sends, int peer, const struct lp_p2p_header *header)
{
    struct lp_p2p_request *request = first_in(&sends->to[peer], LP_P2P_UNANSWERED);
    if (!request || request->number != header->number)
        return lp_p2p_malformed(peer);
    if (header->kind == LP_P2P_ACCEPTED) {
        hand_over(sends, request);
        return LPCOLL_SUCCESS;
    }
    if (!lp_table_entry_is_used(&request->entry)) /* it was no probe */
        return lp_p2p_malformed(peer);
    request->was_refused = true;
    enter(sends, request, LP_P2P_WAITING);
    return LPCOLL_SUCCESS;
}

static lpcoll_result on_matched(struct lp_sends *sends, int peer,
                                const struct lp_p2p_header *header)
{
    struct lp_p2p_request *request = lp_p2p_request_find(&sends->by_number, peer, header->number);
    if (!request)
        return lp_p2p_malformed(peer);
    bool receive_was_first = header->count != 0;
    if (request->speculates && receive_was_first)
        request->moved += LP_P2P_SPECULATIVE_BYTES;
    /* Other messages use the round trip anyway. */
    sends->to[peer].may_speculate = receive_was_first && sends->pending->needing[peer] == 1;
    lp_table_remove(&sends->by_number, &request->entry);
    enter(sends, request, lp_p2p_request_bytes_left(request) > 0 ? LP_P2P_MOVING : LP_P2P_MOVED);
    return LPCOLL_SUCCESS;
}

/* A send in any other phase has yet to reach the receiver, and will find the receive there. */
static void on_query(struct lp_sends *sends, int peer, int64_t tag)
{
    struct lp_p2p_request *request = lp_p2p_request_find(&sends->by_tag, peer, tag);
    if (request && request->phase == LP_P2P_WAITING)
        enter(sends, request, LP_P2P_QUEUED);
}

static void on_query_all(struct lp_sends *sends, int peer)
{
    struct lp_p2p_requests *waiting = &sends->to[peer].by_phase[LP_P2P_WAITING];
    while (!TAILQ_EMPTY(waiting))
        enter(sends, TAILQ_LAST(waiting, lp_p2p_requests), LP_P2P_QUEUED);
}

lpcoll_result lp_sends_on_frame(struct lp_sends *sends, int peer,
                                const struct lp_p2p_header *header)
{
    switch (header->kind) {
    case LP_P2P_ACCEPTED:
    case LP_P2P_REFUSED:
        return on_answer(sends, peer, header);
    case LP_P2P_MATCHED:
        return on_matched(sends, peer, header);
    case LP_P2P_QUERY:
        on_query(sends, peer, header->tag);
        return LPCOLL_SUCCESS;
    case LP_P2P_QUERY_ALL:
        on_query_all(sends, peer);
        return LPCOLL_SUCCESS;
    case LP_P2P_CREDIT:
        sends->to[peer].more_credit = ANSWERED;
        return LPCOLL_SUCCESS;
    default:
        return lp_p2p_malformed(peer);
    }
}

void lp_sends_on_peer_gone(struct lp_sends *sends, int peer)
{
    struct lp_p2p_request *request = NULL;
    while ((request = first_in(&sends->to[peer], LP_P2P_UNANSWERED)) &&
           lp_p2p_request_bytes_left(request) == 0)
        hand_over(sends, request);
}

/* ---- Writing ---- */

static lpcoll_result write_frame(struct lp_sends *sends, struct lp_p2p_request *request,
                                 struct lp_p2p_header header, size_t bytes, struct lp_iovec *iovec)
{
    void *body = NULL;
    LP_TRY(lp_p2p_wire_acquire(sends->wire, request->peer, header, bytes, &body));
    LP_TRY(lp_p2p_pending_read(sends->pending, request, body, bytes, iovec));
    return lp_p2p_wire_commit(sends->wire, request->peer, bytes, iovec);
}

/* The next `bytes` of a large message, with an offer of those that follow. */
static lpcoll_result write_and_offer(struct lp_sends *sends, struct lp_p2p_request *request,
                                     struct lp_p2p_header header, size_t bytes)
{
    uint64_t left = lp_p2p_request_bytes_left(request);
    struct lp_iovec iovec;
    lp_iovec_init(&iovec, request->moved + left);
    if (!request->array.device_op)
        iovec.ahead = LP_MIN(left - bytes, LP_MOST_AHEAD_BYTES);
    iovec.is_one_way = lp_p2p_pending_is_only(sends->pending, request);
    LP_TRY(write_frame(sends, request, header, bytes, &iovec));
    sends->to[request->peer].offered = request;
    sends->to[request->peer].offered_bytes = iovec.ahead;
    return LPCOLL_SUCCESS;
}

static bool has_credit(const struct lp_sends *sends, const struct lp_p2p_request *request)
{
    return lp_p2p_cost(lp_p2p_request_bytes_left(request)) <=
           sends->wire->credit[request->peer].own;
}

static struct lp_p2p_request *next_to_start(struct lp_sends *sends, struct lp_destination *to)
{
    struct lp_p2p_request *request = first_in(to, LP_P2P_WAITING);
    if (request && has_credit(sends, request))
        return request;
    while ((request = first_in(to, LP_P2P_QUEUED))) {
        const struct lp_p2p_request *first = first_with_tag(sends, request);
        if ((!first || first == request) && !lp_p2p_request_awaits_stream(request))
            break;
        block_tag(sends, request);
        enter(sends, request, LP_P2P_BLOCKED);
    }
    return request;
}

/* Right behind the envelope, or not at all. */
static lpcoll_result speculate(struct lp_sends *sends, struct lp_p2p_request *request)
{
    struct lp_destination *to = &sends->to[request->peer];
    if (!to->may_speculate || request->array.device_op)
        return LPCOLL_SUCCESS;
    struct lp_p2p_header header = {LP_P2P_SPECULATIVE, .number = request->number};
    struct lp_iovec iovec;
    lp_iovec_init(&iovec, 0);
    lpcoll_result result =
        lp_link_reads_ahead(&sends->wire->links.set, request->peer)
            ? write_and_offer(sends, request, header, LP_P2P_SPECULATIVE_BYTES)
            : write_frame(sends, request, header, LP_P2P_SPECULATIVE_BYTES, &iovec);
    to->may_speculate = false;
    request->speculates = result == LPCOLL_SUCCESS;
    request->moved = 0; /* until they are known to count */
    return result == LPCOLL_PENDING ? LPCOLL_SUCCESS : result;
}

static lpcoll_result start(struct lp_sends *sends, struct lp_p2p_request *request)
{
    struct lp_destination *to = &sends->to[request->peer];
    uint64_t bytes = lp_p2p_request_bytes_left(request);
    struct lp_p2p_header header = {
        .kind = bytes <= LP_P2P_EAGER_BYTES ? LP_P2P_EAGER : LP_P2P_ENVELOPE,
        .was_refused = request->was_refused,
        .dtype = (uint16_t)request->dtype,
        .count = request->count,
        .tag = request->tag,
        .number = sends->last_number + 1,
    };
    if (!has_credit(sends, request))
        header.kind = LP_P2P_PROBE;
    if (lp_p2p_awaits_answer(&header) && to->unanswered_count == MOST_UNANSWERED)
        return LPCOLL_PENDING;
    struct lp_iovec iovec;
    lp_iovec_init(&iovec, 0); /* an eager send does not wait for a reader */
    LP_TRY(write_frame(sends, request, header, header.kind == LP_P2P_EAGER ? bytes : 0, &iovec));

    request->number = ++sends->last_number;
    sends->unsent -= !request->was_refused;
    if (header.kind == LP_P2P_PROBE) {
        block_tag(sends, request);
    } else {
        sends->wire->credit[request->peer].own -= lp_p2p_cost(bytes);
        to->more_credit = NOT_REQUESTED;
        unblock_tag(sends, request);
    }
    if (lp_p2p_awaits_answer(&header))
        enter(sends, request, LP_P2P_UNANSWERED);
    else
        hand_over(sends, request);
    return header.kind == LP_P2P_ENVELOPE ? speculate(sends, request) : LPCOLL_SUCCESS;
}

/* Probes would get credit too, but later sends could overtake them. Within the bound none may,
 * since a program may wait only for its last small send, and then close. */
static bool should_request_credit(const struct lp_sends *sends,
                                  const struct lp_p2p_request *request)
{
    const struct lp_destination *to = &sends->to[request->peer];
    bool is_beyond_bound = to->more_credit == ANSWERED || to->unanswered_count > 0 ||
                           first_in(to, LP_P2P_WAITING) || request->was_refused;
    return !has_credit(sends, request) && !is_beyond_bound;
}

lpcoll_result lp_sends_start_next(struct lp_sends *sends, int peer)
{
    struct lp_destination *to = &sends->to[peer];
    struct lp_p2p_request *request = next_to_start(sends, to);
    if (!request || to->more_credit == REQUESTED)
        return LPCOLL_PENDING;
    if (!should_request_credit(sends, request))
        return start(sends, request);
    LP_TRY(lp_p2p_wire_write(sends->wire, peer,
                             (struct lp_p2p_header){.kind = LP_P2P_CREDIT_REQUEST}));
    to->more_credit = REQUESTED;
    return LPCOLL_SUCCESS;
}

/* Messages take turns, so that a long one holds up no other. */
lpcoll_result lp_sends_write_data(struct lp_sends *sends, int peer)
{
    struct lp_p2p_request *request = first_in(&sends->to[peer], LP_P2P_MOVING);
    if (!request)
        return LPCOLL_PENDING;
    struct lp_p2p_header header = {LP_P2P_DATA, .number = request->number};
    uint64_t left = lp_p2p_request_bytes_left(request);
    size_t bytes = LP_MIN(left, LP_P2P_DATA_BYTES);
    LP_TRY(write_and_offer(sends, request, header, bytes));
    enter(sends, request, left > bytes ? LP_P2P_MOVING : LP_P2P_MOVED);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_sends_await_reader(struct lp_sends *sends, int peer, bool *progressed)
{
    struct lp_destination *to = &sends->to[peer];
    if (to->offered_bytes == 0)
        return LPCOLL_SUCCESS;
    size_t taken = 0;
    LP_TRY(lp_link_taken_ahead(&sends->wire->links.set, peer, &taken));
    if (taken != 0 && taken != to->offered_bytes)
        return lp_p2p_malformed(peer);
    to->offered_bytes = 0;
    to->offered->moved += taken;
    if (lp_p2p_request_bytes_left(to->offered) == 0) /* never before its MATCHED */
        enter(sends, to->offered, LP_P2P_MOVED);
    *progressed = true;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_sends_finish(struct lp_sends *sends, int peer, bool *progressed)
{
    struct lp_p2p_requests *moved = &sends->to[peer].by_phase[LP_P2P_MOVED];
    if (!TAILQ_EMPTY(moved) && !lp_link_is_drained(&sends->wire->links.set, peer))
        return LPCOLL_PENDING;
    for (struct lp_p2p_request *request; (request = TAILQ_FIRST(moved));) {
        TAILQ_REMOVE(moved, request, phase_link);
        LP_TRY(lp_p2p_pending_finish(sends->pending, request));
        *progressed = true;
    }
    return LPCOLL_SUCCESS;
}

const struct lp_p2p_request *lp_sends_awaiting_link(const struct lp_sends *sends, int peer)
{
    const struct lp_destination *to = &sends->to[peer];
    static const enum lp_p2p_phase phases[] = {LP_P2P_MOVED, LP_P2P_MOVING, LP_P2P_UNANSWERED,
                                               LP_P2P_QUEUED};
    for (size_t i = 0; i < LP_LENGTH(phases); i++) {
        if (first_in(to, phases[i]))
            return first_in(to, phases[i]);
    }
    return NULL;
}
