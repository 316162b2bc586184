#include "transport/verbs/link.h"

#include <arpa/inet.h>
#include <errno.h>

#include "base/error.h"
#include "base/util.h"
#include "transport/verbs/library.h"

enum { CREDIT_BATCH = LP_VERBS_CELLS / 2 }; /* fewer credits wait for a message to ride on */

/* Each message uses up a receive. A peer can be ahead by one for each cell and slot that it may
 * fill, each request and grant that it may make, and each batch of credits. */
_Static_assert(LP_VERBS_CELLS + LP_VERBS_SLOTS + LP_VERBS_QUEUED_FRAMES + LP_VERBS_SLOTS +
                       LP_VERBS_CELLS / CREDIT_BATCH <=
                   LP_VERBS_RECEIVE_DEPTH,
               "the receive queue never runs dry");

/* ---- The immediate word ---- */

struct message {
    uint32_t frame_bytes; /* 0 for no frame */
    uint32_t credits;     /* cells released */
    uint32_t requests;    /* further large frames that wait for a slot */
    int grant;            /* a slot, or LP_VERBS_NO_SLOT */
};

enum { LENGTH_BITS = 20, COUNT_BITS = 4, COUNT_MASK = (1 << COUNT_BITS) - 1 };

_Static_assert(LP_FRAME_MAX_BYTES < 1 << LENGTH_BITS && (int)LP_VERBS_CELLS <= COUNT_MASK &&
                   (int)LP_VERBS_QUEUED_FRAMES <= COUNT_MASK && (int)LP_VERBS_SLOTS <= COUNT_MASK,
               "a message fits in 32 bits");

static uint32_t pack(struct message message)
{
    uint32_t counts = (uint32_t)(message.grant + 1) << 2 * COUNT_BITS |
                      message.requests << COUNT_BITS | message.credits;
    return htonl(counts << LENGTH_BITS | message.frame_bytes);
}

static struct message unpack(uint32_t immediate)
{
    uint32_t word = ntohl(immediate);
    uint32_t counts = word >> LENGTH_BITS;
    return (struct message){
        .frame_bytes = word & ((1U << LENGTH_BITS) - 1),
        .credits = counts & COUNT_MASK,
        .requests = counts >> COUNT_BITS & COUNT_MASK,
        .grant = (int)(counts >> 2 * COUNT_BITS) - 1,
    };
}

/* ---- Work requests ---- */

/* A failed completion has no valid opcode, so the kind of work travels in its id. */
enum work { RECEIVE, SEND_FRAME, SEND_CONTROL, KINDS_OF_WORK };

static uint64_t work_id(const struct lp_verbs_link *link, enum work work)
{
    return (uint64_t)link->peer * KINDS_OF_WORK + work;
}

int lp_verbs_completion_peer(const struct lp_ibv_wc *completion)
{
    return (int)(completion->wr_id / KINDS_OF_WORK);
}

/* A write with immediate needs a receive, but puts no data in it. */
static int post_receive(struct lp_verbs_link *link)
{
    struct lp_ibv_recv_wr work = {.wr_id = work_id(link, RECEIVE)};
    struct lp_ibv_recv_wr *refused = NULL;
    return link->card->context->post_recv(link->pair.handle, &work, &refused);
}

static bool is_inline(const struct lp_verbs_link *link, uint32_t frame_bytes)
{
    return frame_bytes > 0 && frame_bytes <= link->pair.inline_bytes;
}

static int post_write(struct lp_verbs_link *link, struct message message, uint32_t pool_offset,
                      uint64_t destination)
{
    const struct lp_verbs_region *pool = &link->card->outgoing;
    bool has_frame = message.frame_bytes > 0;
    struct lp_ibv_sge source = {
        .addr = (uintptr_t)(pool->memory + pool_offset),
        .length = message.frame_bytes,
        .lkey = pool->keys->lkey,
    };
    struct lp_ibv_send_wr work = {
        .wr_id = work_id(link, has_frame ? SEND_FRAME : SEND_CONTROL),
        .sg_list = &source,
        .num_sge = has_frame, /* some cards take an entry of length 0 to mean 2 GiB */
        .opcode = LP_IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = is_inline(link, message.frame_bytes) ? LP_IBV_SEND_INLINE : 0,
        .imm_data = pack(message),
        .remote_addr = destination,
        .rkey = link->theirs.key,
    };
    struct lp_ibv_send_wr *refused = NULL;
    link->sends_in_flight++;
    return link->card->context->post_send(link->pair.handle, &work, &refused);
}

lpcoll_result lp_verbs_link_open(struct lp_verbs_link *link)
{
    LP_TRY(lp_verbs_queue_pair_create(link->card, &link->pair));
    for (int i = 0; i < LP_VERBS_RECEIVE_DEPTH; i++) {
        errno = post_receive(link);
        if (errno != 0)
            return lp_fail_errno("cannot post a receive on %s", link->card->choice.device);
    }
    return LPCOLL_SUCCESS;
}

static void free_frame(struct lp_verbs_link *link, uint64_t number)
{
    struct lp_extent *frame = &link->out.frames[number % LP_VERBS_QUEUED_FRAMES];
    lp_pages_free(link->pool, *frame);
    *frame = (struct lp_extent){0};
}

void lp_verbs_link_close(struct lp_verbs_link *link)
{
    lp_verbs_queue_pair_destroy(&link->pair);
    while (link->out.completed < link->out.committed)
        free_frame(link, link->out.completed++);
    *link = (struct lp_verbs_link){0};
}

lpcoll_result lp_verbs_link_raise(const struct lp_verbs_link *link)
{
    char codes[64] = "";
    if (link->failure_status != LP_IBV_WC_SUCCESS)
        snprintf(codes, sizeof codes, " [completion status %d, vendor code %#x]",
                 link->failure_status, link->failure_vendor_code);
    return lp_fail(
        LPCOLL_ERROR_PEER, link->peer, "the verbs link from %s port %d to rank %d failed: %s%s",
        link->card->choice.device, link->card->choice.port, link->peer, link->failure, codes);
}

/* ---- Sending ---- */

void lp_verbs_link_commit(struct lp_verbs_link *link, struct lp_extent frame)
{
    lp_pages_take(link->pool, frame);
    link->out.frames[link->out.committed++ % LP_VERBS_QUEUED_FRAMES] = frame;
}

static bool needs_slot(const struct lp_verbs_link *link, uint64_t frame)
{
    return link->out.frames[frame % LP_VERBS_QUEUED_FRAMES].bytes > link->theirs.cell_bytes;
}

/* Spends a credit or a grant on the next frame; false if there is no frame or nothing to spend. */
static bool claim_destination(struct lp_verbs_link *link, uint64_t *destination)
{
    struct lp_verbs_send_state *out = &link->out;
    if (out->posted == out->committed)
        return false;
    if (needs_slot(link, out->posted)) {
        if (out->grants_used == out->grants_received)
            return false;
        uint64_t slot = out->grants[out->grants_used++ % LP_VERBS_SLOTS];
        *destination = link->theirs.slots + slot * LP_FRAME_MAX_BYTES;
        return true;
    }
    if (out->cells_written - out->cells_returned == LP_VERBS_CELLS)
        return false;
    uint64_t cell = out->cells_written++ % LP_VERBS_CELLS;
    *destination = link->theirs.cells + cell * link->theirs.cell_bytes;
    return true;
}

/* A request never overtakes a small frame. So a receiver that has nothing else from this link
 * knows that the request is for the very frame that it awaits. */
static uint32_t take_requests(struct lp_verbs_link *link)
{
    struct lp_verbs_send_state *out = &link->out;
    uint64_t first = LP_MAX(out->requested, out->posted);
    out->requested = first;
    while (out->requested < out->committed && needs_slot(link, out->requested))
        out->requested++;
    return (uint32_t)(out->requested - first);
}

static bool owes_message(const struct lp_verbs_receive_state *in)
{
    return in->grants_sent < in->grants_made ||
           in->cells_released - in->cells_returned >= CREDIT_BATCH;
}

/* False if there was nothing worth a message. */
static bool send_message(struct lp_verbs_link *link)
{
    struct lp_verbs_receive_state *in = &link->in;
    struct lp_extent frame = {0};
    uint64_t destination = link->theirs.cells;
    if (claim_destination(link, &destination))
        frame = link->out.frames[link->out.posted++ % LP_VERBS_QUEUED_FRAMES];
    uint32_t requests = take_requests(link);
    if (frame.bytes == 0 && requests == 0 && !owes_message(in))
        return false;

    struct message message = {
        .frame_bytes = frame.bytes,
        .credits = (uint32_t)(in->cells_released - in->cells_returned),
        .requests = requests,
        .grant = LP_VERBS_NO_SLOT,
    };
    in->cells_returned = in->cells_released;
    if (in->grants_sent < in->grants_made)
        message.grant = in->grants[in->grants_sent++ % LP_VERBS_SLOTS];
    if (post_write(link, message, frame.offset, destination) != 0)
        link->failure = "the local card refused a write; see the kernel's log";
    if (is_inline(link, frame.bytes)) /* it has been copied */
        free_frame(link, link->out.posted - 1);
    return true;
}

bool lp_verbs_link_transmit(struct lp_verbs_link *link)
{
    while (!link->failure && link->sends_in_flight < LP_VERBS_SEND_DEPTH && send_message(link))
        continue;
    /* Credits may well fail to reach a peer that has finished and left; only frames matter. */
    if (link->failure)
        return link->out.completed == link->out.committed;
    return link->out.posted == link->out.committed && !owes_message(&link->in);
}

/* ---- Receiving ---- */

static bool is_allowed(const struct lp_verbs_link *link, struct message message)
{
    const struct lp_verbs_receive_state *in = &link->in;
    const struct lp_verbs_send_state *out = &link->out;
    bool frame_has_room =
        message.frame_bytes > link->cell_bytes
            ? message.frame_bytes <= LP_FRAME_MAX_BYTES && in->grants_filled < in->grants_sent
            : message.frame_bytes == 0 || in->cells_filled - in->cells_returned < LP_VERBS_CELLS;
    uint64_t grants_in_hand = out->grants_received - out->grants_used;
    bool grant_was_requested = message.grant < LP_VERBS_SLOTS && grants_in_hand < LP_VERBS_SLOTS &&
                               out->posted + grants_in_hand < out->requested;
    return frame_has_room && (message.grant == LP_VERBS_NO_SLOT || grant_was_requested) &&
           out->cells_returned + message.credits <= out->cells_written &&
           in->requests_received + message.requests - in->grants_sent <= LP_VERBS_QUEUED_FRAMES;
}

static void accept_frame(struct lp_verbs_link *link, uint32_t bytes)
{
    struct lp_verbs_receive_state *in = &link->in;
    struct lp_verbs_arrival *arrival = &in->frames[in->arrived++ % LP_LENGTH(in->frames)];
    arrival->bytes = bytes;
    if (bytes > link->cell_bytes) {
        arrival->slot = in->grants[in->grants_filled++ % LP_VERBS_SLOTS];
        arrival->frame = link->card->incoming.memory + (size_t)arrival->slot * LP_FRAME_MAX_BYTES;
    } else {
        arrival->slot = LP_VERBS_NO_SLOT;
        arrival->frame = link->cells + in->cells_filled++ % LP_VERBS_CELLS * link->cell_bytes;
    }
}

static void accept_message(struct lp_verbs_link *link, struct message message)
{
    if (!is_allowed(link, message)) {
        link->failure = "it sent a message that the protocol does not allow";
        return;
    }
    if (message.frame_bytes > 0)
        accept_frame(link, message.frame_bytes);
    link->in.requests_received += message.requests;
    link->out.cells_returned += message.credits;
    if (message.grant != LP_VERBS_NO_SLOT)
        link->out.grants[link->out.grants_received++ % LP_VERBS_SLOTS] = (uint8_t)message.grant;
    if (post_receive(link) != 0)
        link->failure = "the local card refused a receive; see the kernel's log";
}

void lp_verbs_link_complete(struct lp_verbs_link *link, const struct lp_ibv_wc *completion)
{
    if (link->failure)
        return;
    if (completion->status != LP_IBV_WC_SUCCESS) {
        link->failure = lp_ibv_explain(completion->status);
        link->failure_status = completion->status;
        link->failure_vendor_code = completion->vendor_err;
        return;
    }
    enum work work = completion->wr_id % KINDS_OF_WORK;
    if (work == RECEIVE) {
        accept_message(link, unpack(completion->imm_data));
        return;
    }
    link->sends_in_flight--;
    if (work == SEND_FRAME)
        free_frame(link, link->out.completed++);
}

void lp_verbs_link_grant(struct lp_verbs_link *link, int slot)
{
    link->in.grants[link->in.grants_made++ % LP_VERBS_SLOTS] = (uint8_t)slot;
}

const struct lp_verbs_arrival *lp_verbs_link_peek(const struct lp_verbs_link *link)
{
    const struct lp_verbs_receive_state *in = &link->in;
    return in->released < in->arrived ? &in->frames[in->released % LP_LENGTH(in->frames)] : NULL;
}

int lp_verbs_link_release(struct lp_verbs_link *link)
{
    int slot = lp_verbs_link_peek(link)->slot;
    link->in.released++;
    link->in.cells_released += slot == LP_VERBS_NO_SLOT;
    return slot;
}
