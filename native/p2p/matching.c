#include "p2p/matching.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "codec/arith.h"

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

lpcoll_result lp_exchange_init(struct lp_exchange *exchange, struct lp_queue *queue)
{
    exchange->queue = queue;
    exchange->courier.patience =
        (struct lp_cuda_patience){&queue->engine->options, .mail_monitor = queue->engine->monitor};
    TAILQ_INIT(&exchange->letters);
    TAILQ_INIT(&exchange->early);
    exchange->blocked = lp_allocate((size_t)queue->engine->topology.size, sizeof(bool));
    return exchange->blocked ? lp_lines_init(&exchange->lines, queue->engine) : LPCOLL_ERROR_SYSTEM;
}

void lp_exchange_close(struct lp_exchange *exchange)
{
    struct lp_early_frame *next = NULL;
    for (struct lp_early_frame *early = TAILQ_FIRST(&exchange->early); early; early = next) {
        next = TAILQ_NEXT(early, link);
        free(early);
    }
    lp_courier_close(&exchange->courier);
    lp_lines_close(&exchange->lines);
    free(exchange->blocked);
}

static uint64_t bytes_left(const struct lp_letter *letter)
{
    return letter->count * lp_dtype_info(letter->dtype)->size - letter->moved;
}

static lpcoll_result malformed(int peer)
{
    return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent a malformed message", peer);
}

/* ---- Frames that arrive ---- */

static lpcoll_result take_bytes(struct lp_letter *letter, struct lp_bytes body)
{
    if (body.size > bytes_left(letter))
        return malformed(letter->peer);
    if (body.size > 0 && letter->parcel.visit)
        LP_TRY(lp_parcel_write(&letter->parcel, letter->data, letter->moved, body));
    else if (body.size > 0)
        memcpy(letter->data + letter->moved, body.data, body.size);
    letter->moved += body.size;
    return LPCOLL_SUCCESS;
}

static bool matches(const struct lp_letter *letter, int sender, const struct envelope *envelope)
{
    return !letter->sends && letter->phase == LP_LETTER_NEW && letter->tag == envelope->tag &&
           (letter->peer == sender || letter->peer == LPCOLL_ANY_RANK);
}

static lpcoll_result match(const struct lp_exchange *exchange, struct lp_letter *letter, int sender,
                           const struct envelope *envelope, struct lp_bytes body)
{
    const struct lp_dtype_info *sent = lp_dtype_info((lpcoll_dtype)envelope->dtype);
    if (!sent)
        return malformed(sender);
    if ((lpcoll_dtype)envelope->dtype != letter->dtype || envelope->count != letter->count)
        return lp_fail(LPCOLL_ERROR_MISMATCH, sender,
                       "ranks disagree on a message with tag %" PRId64 ": rank %d sends %" PRIu64
                       " %s, rank %d expects %" PRIu64 " %s",
                       letter->tag, sender, envelope->count, sent->name,
                       exchange->queue->engine->rank, letter->count,
                       lp_dtype_info(letter->dtype)->name);
    letter->peer = sender;
    letter->number = envelope->number;
    LP_TRY(take_bytes(letter, body));
    letter->phase = bytes_left(letter) > 0 ? LP_LETTER_MATCHING : LP_LETTER_MOVING;
    return LPCOLL_SUCCESS;
}

static lpcoll_result keep_early(struct lp_exchange *exchange, int sender,
                                const struct envelope *envelope, struct lp_bytes body)
{
    struct lp_early_frame *early = malloc(sizeof *early + body.size);
    if (!early)
        return lp_fail_errno("cannot keep a message that came before its receive");
    *early = (struct lp_early_frame){.sender = sender, .envelope = *envelope, .bytes = body.size};
    memcpy(early->data, body.data, body.size);
    TAILQ_INSERT_TAIL(&exchange->early, early, link);
    return LPCOLL_SUCCESS;
}

static lpcoll_result deliver(struct lp_exchange *exchange, int sender, struct lp_bytes frame)
{
    struct envelope envelope;
    if (frame.size < sizeof envelope)
        return malformed(sender);
    memcpy(&envelope, frame.data, sizeof envelope);
    struct lp_bytes body = {(const char *)frame.data + sizeof envelope,
                            frame.size - sizeof envelope};

    lpcoll_request *request = NULL;
    TAILQ_FOREACH (request, &exchange->letters, link) {
        struct lp_letter *letter = &request->letter;
        bool same = letter->peer == sender && letter->number == envelope.number;
        if (envelope.kind == FIRST && matches(letter, sender, &envelope))
            return match(exchange, letter, sender, &envelope, body);
        if (envelope.kind == LATER && same && !letter->sends && letter->phase == LP_LETTER_MOVING)
            return take_bytes(letter, body);
        if (envelope.kind == MATCHED && same && letter->sends &&
            letter->phase == LP_LETTER_MATCHING) {
            letter->phase = LP_LETTER_MOVING;
            return LPCOLL_SUCCESS;
        }
    }
    return envelope.kind == FIRST ? keep_early(exchange, sender, &envelope, body)
                                  : malformed(sender);
}

static lpcoll_result drain_line(struct lp_exchange *exchange, int peer, bool *progressed)
{
    struct lp_bytes frame = {NULL, 0};
    lpcoll_result result = lp_lines_receive(&exchange->lines, peer, &frame, progressed);
    if (result != LPCOLL_SUCCESS)
        return result == LPCOLL_PENDING ? LPCOLL_SUCCESS : result;
    LP_TRY(deliver(exchange, peer, frame));
    struct lp_transport *transport = exchange->lines.links.to[peer].transport;
    return transport->ops->release(transport, peer);
}

/* ---- Letters; each of these returns LPCOLL_PENDING if it could do nothing ---- */

static lpcoll_result post_frame(struct lp_exchange *exchange, struct lp_letter *letter,
                                enum kind kind, size_t most_bytes)
{
    const struct lp_link *line = &exchange->lines.links.to[letter->peer];
    if (line->state != LP_LINK_READY)
        return LPCOLL_PENDING;
    struct envelope envelope = {kind, (int32_t)letter->dtype, letter->count, letter->tag,
                                letter->number};
    size_t bytes = LP_MIN(bytes_left(letter), most_bytes);
    void *frame = NULL;
    LP_TRY(line->transport->ops->acquire(line->transport, letter->peer, sizeof envelope + bytes,
                                         &frame));
    memcpy(frame, &envelope, sizeof envelope);
    if (bytes > 0 && letter->parcel.visit)
        LP_TRY(lp_parcel_read(&exchange->courier, &letter->parcel, letter->data,
                              letter->moved + bytes_left(letter), letter->moved,
                              (char *)frame + sizeof envelope, bytes));
    else if (bytes > 0)
        memcpy((char *)frame + sizeof envelope, letter->data + letter->moved, bytes);
    letter->moved += bytes;
    return line->transport->ops->commit(line->transport, letter->peer, sizeof envelope + bytes);
}

static lpcoll_result advance_send(struct lp_exchange *exchange, struct lp_letter *letter)
{
    if (letter->phase == LP_LETTER_MOVING && bytes_left(letter) > 0)
        return post_frame(exchange, letter, LATER, LATER_FRAME_BYTES);
    exchange->blocked[letter->peer] |= lp_letter_awaits_stream(letter);
    if (letter->phase != LP_LETTER_NEW || exchange->blocked[letter->peer])
        return LPCOLL_PENDING;
    letter->number = exchange->letters_sent + 1;
    lpcoll_result result = post_frame(exchange, letter, FIRST, FIRST_FRAME_BYTES);
    exchange->blocked[letter->peer] = result != LPCOLL_SUCCESS;
    if (result == LPCOLL_SUCCESS) {
        exchange->letters_sent++;
        letter->phase = bytes_left(letter) > 0 ? LP_LETTER_MATCHING : LP_LETTER_MOVING;
    }
    return result;
}

static lpcoll_result advance_receive(struct lp_exchange *exchange, struct lp_letter *letter)
{
    if (letter->phase == LP_LETTER_MATCHING && !lp_letter_awaits_stream(letter)) {
        LP_TRY(post_frame(exchange, letter, MATCHED, 0));
        letter->phase = LP_LETTER_MOVING;
        return LPCOLL_SUCCESS;
    }
    struct lp_early_frame *early = NULL;
    TAILQ_FOREACH (early, &exchange->early, link) {
        if (matches(letter, early->sender, &early->envelope)) {
            TAILQ_REMOVE(&exchange->early, early, link);
            lpcoll_result result = match(exchange, letter, early->sender, &early->envelope,
                                         (struct lp_bytes){early->data, early->bytes});
            free(early);
            return result;
        }
    }
    return LPCOLL_PENDING;
}

static bool has_moved_all(const struct lp_letter *letter)
{
    return letter->phase == LP_LETTER_MOVING && bytes_left(letter) == 0;
}

static lpcoll_result advance_letter(struct lp_exchange *exchange, struct lp_letter *letter)
{
    if (lp_letter_awaits_stream(letter)) {
        lpcoll_result opened = lp_parcel_open(&exchange->courier, &letter->parcel, letter->data);
        if (opened > LPCOLL_PENDING)
            return opened;
    }
    lpcoll_result result = (letter->sends ? advance_send : advance_receive)(exchange, letter);
    if (result != LPCOLL_PENDING || has_moved_all(letter) || letter->peer == LPCOLL_ANY_RANK)
        return result;
    /* A receive connects too, to learn if its sender has left. */
    LP_TRY(lp_links_want(&exchange->lines.links, letter->peer));
    if (exchange->lines.links.to[letter->peer].state != LP_LINK_GONE)
        return LPCOLL_PENDING;
    return lp_fail(LPCOLL_ERROR_PEER, letter->peer,
                   "rank %d died or closed its communicator before rank %d's %s with tag %" PRId64,
                   letter->peer, exchange->queue->engine->rank, letter->sends ? "send" : "recv",
                   letter->tag);
}

/* ---- A pass ---- */

static void finish(struct lp_exchange *exchange, lpcoll_request *request)
{
    const struct lp_letter *letter = &request->letter;
    if (letter->sender)
        *letter->sender = letter->peer;
    request->stats = (lpcoll_stats){
        .size = sizeof request->stats,
        .algorithm = "direct",
        .transport = exchange->lines.links.to[letter->peer].transport->ops->name,
        .bytes_sent = letter->sends ? letter->moved : 0,
    };
    TAILQ_REMOVE(&exchange->letters, request, link);
    lp_queue_finish_letter(exchange->queue, request, LPCOLL_SUCCESS);
}

/* A send is done only once its frames will arrive even if this rank exits. */
static lpcoll_result finish_letters(struct lp_exchange *exchange)
{
    lpcoll_result result = lp_links_progress(&exchange->lines.links);
    if (result > LPCOLL_PENDING)
        return result;
    bool drained = result == LPCOLL_SUCCESS;
    lpcoll_request *next = NULL;
    for (lpcoll_request *request = TAILQ_FIRST(&exchange->letters); request; request = next) {
        next = TAILQ_NEXT(request, link);
        struct lp_letter *letter = &request->letter;
        if (!has_moved_all(letter) || lp_letter_awaits_stream(letter) ||
            (letter->sends && !drained))
            continue;
        if (letter->parcel.visit)
            LP_TRY(lp_parcel_close(&letter->parcel));
        finish(exchange, request);
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_exchange_advance(struct lp_exchange *exchange, bool *progressed)
{
    const struct lp_engine *engine = exchange->queue->engine;
    memset(exchange->blocked, 0, (size_t)engine->topology.size * sizeof(bool));
    /* Letters first, so that a new receive takes an early frame before any that arrives now. */
    lpcoll_request *request = NULL;
    TAILQ_FOREACH (request, &exchange->letters, link) {
        lpcoll_result result = advance_letter(exchange, &request->letter);
        if (result > LPCOLL_PENDING)
            return result;
        *progressed |= result == LPCOLL_SUCCESS;
    }
    for (int peer = 0; peer < engine->topology.size; peer++) {
        if (peer != engine->rank)
            LP_TRY(drain_line(exchange, peer, progressed));
    }
    return finish_letters(exchange);
}
