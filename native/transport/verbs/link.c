#include "transport/verbs/link.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "transport/verbs/library.h"

/* ---- The immediate word ---- */

struct message {
    uint32_t frame_bytes; /* 0 for no frame */
    uint32_t credits;     /* cells released */
    uint32_t requests;    /* further large frames that wait for a slot */
    int grant;            /* a slot, or LP_VERBS_NO_SLOT */
};

enum {
    LENGTH_BITS = 18,
    CREDIT_BITS = 4,
    REQUEST_BITS = 3,
    GRANT_BITS = 32 - LENGTH_BITS - CREDIT_BITS - REQUEST_BITS,
    MOST_REQUESTS = (1 << REQUEST_BITS) - 1, /* further ones take further messages */
};

_Static_assert(LP_FRAME_MAX_BYTES < 1 << LENGTH_BITS && LP_VERBS_CELLS < 1 << CREDIT_BITS &&
                   LP_VERBS_OVERFLOW_SLOT + 1 < 1 << GRANT_BITS,
               "a message fits in 32 bits");
_Static_assert((int)LP_VERBS_MOST_SLOTS <= (int)LP_VERBS_GRANT_RING, "all slots can be granted");

static uint32_t pack(struct message message)
{
    uint32_t word = (uint32_t)(message.grant + 1);
    word = word << REQUEST_BITS | message.requests;
    word = word << CREDIT_BITS | message.credits;
    return htonl(word << LENGTH_BITS | message.frame_bytes);
}

static uint32_t take_bits(uint32_t *word, int count)
{
    uint32_t bits = *word & ((1U << count) - 1);
    *word >>= count;
    return bits;
}

static struct message unpack(uint32_t immediate)
{
    uint32_t word = ntohl(immediate);
    struct message message;
    message.frame_bytes = take_bits(&word, LENGTH_BITS);
    message.credits = take_bits(&word, CREDIT_BITS);
    message.requests = take_bits(&word, REQUEST_BITS);
    message.grant = (int)word - 1;
    return message;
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

static bool is_inline(const struct lp_verbs_link *link, const struct lp_verbs_frame *frame)
{
    return frame && frame->entry_count == 0 && frame->extent.bytes <= link->pair.inline_bytes;
}

static struct lp_ibv_sge entry_in(const struct lp_verbs_region *region, struct lp_extent extent)
{
    return (struct lp_ibv_sge){(uintptr_t)region->memory + extent.offset, extent.bytes,
                               region->keys->lkey};
}

/* What a message carries, which may be nothing. */
static struct lp_ibv_sge payload_of(const struct lp_verbs_link *link, struct message message,
                                    const struct lp_verbs_frame *frame)
{
    if (frame)
        return entry_in(frame->overflow ? &frame->overflow->region : &link->card->outgoing,
                        frame->extent);
    if (message.grant == LP_VERBS_OVERFLOW_SLOT)
        return entry_in(&link->in.overflow->region,
                        (struct lp_extent){LP_FRAME_MAX_BYTES, LP_VERBS_ADDRESS_BYTES});
    return (struct lp_ibv_sge){0};
}

/* `frame` may be NULL. */
static int post_write(struct lp_verbs_link *link, struct message message,
                      struct lp_verbs_frame *frame, struct lp_verbs_address_and_key destination)
{
    struct lp_ibv_sge whole = payload_of(link, message, frame);
    bool has_parts = frame && frame->entry_count > 0;
    struct lp_ibv_send_wr work = {
        .wr_id = work_id(link, frame ? SEND_FRAME : SEND_CONTROL),
        .sg_list = has_parts ? frame->entries : &whole,
        /* Some cards take an entry of length 0 to mean 2 GiB. */
        .num_sge = has_parts ? frame->entry_count : whole.length > 0,
        .opcode = LP_IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = is_inline(link, frame) ? LP_IBV_SEND_INLINE : 0,
        .imm_data = pack(message),
        .remote_addr = destination.address,
        .rkey = (uint32_t)destination.key,
    };
    struct lp_ibv_send_wr *refused = NULL;
    link->sends_in_flight++;
    return link->card->context->post_send(link->pair.handle, &work, &refused);
}

/* ---- Opening and closing ---- */

static size_t arrival_count(const struct lp_verbs_link *link)
{
    return LP_VERBS_CELLS + (size_t)link->card->sizes.slots;
}

lpcoll_result lp_verbs_link_open(struct lp_verbs_link *link)
{
    const struct lp_verbs_sizes *sizes = &link->card->sizes;
    link->out.frames = lp_allocate((size_t)sizes->depth, sizeof *link->out.frames);
    link->in.frames = lp_allocate(arrival_count(link), sizeof *link->in.frames);
    if (!link->out.frames || !link->in.frames)
        return LPCOLL_ERROR_SYSTEM;
    LP_TRY(lp_verbs_queue_pair_create(link->card, &link->pair));
    for (int i = 0; i < sizes->receive_requests; i++) {
        errno = post_receive(link);
        if (errno != 0)
            return lp_fail_errno("cannot post a receive on %s", link->card->choice.device);
    }
    return LPCOLL_SUCCESS;
}

static bool is_possible(const struct lp_verbs_offer *offer)
{
    const struct lp_verbs_remote_memory *memory = &offer->memory;
    int mtu = offer->endpoint.address.mtu;
    return mtu >= LP_IBV_MTU_256 && mtu <= LP_IBV_MTU_4096 && memory->cell_bytes > 0 &&
           memory->cell_bytes <= LP_FRAME_MAX_BYTES && memory->depth >= LP_VERBS_LEAST_DEPTH &&
           memory->slot_count >= LP_VERBS_FEWEST_SLOTS && memory->slot_count <= LP_VERBS_MOST_SLOTS;
}

lpcoll_result lp_verbs_link_connect(struct lp_verbs_link *link, const struct lp_verbs_offer *offer)
{
    if (!is_possible(offer))
        return lp_fail(LPCOLL_ERROR_PEER, link->peer, "rank %d made an impossible verbs offer",
                       link->peer);
    link->theirs = offer->memory;
    link->depth = (uint64_t)LP_MIN(link->card->sizes.depth, offer->memory.depth);
    return lp_verbs_queue_pair_connect(link->card, &link->pair, &offer->endpoint);
}

static struct lp_verbs_frame *frame_at(const struct lp_verbs_link *link, uint64_t number)
{
    return &link->out.frames[number % link->depth];
}

static void free_frame(struct lp_verbs_link *link, struct lp_verbs_frame *frame)
{
    if (frame->overflow)
        lp_verbs_overflow_return(&frame->overflow);
    else
        lp_pages_free(link->pool, frame->extent);
    frame->extent = (struct lp_extent){0};
    link->out.reading -= frame->entry_count > 0;
    frame->entry_count = 0;
}

/* Only a queue pair that is gone is sure to read nothing more. */
static void drop_frames(struct lp_verbs_link *link)
{
    lp_verbs_queue_pair_destroy(&link->pair);
    for (uint64_t number = link->out.completed; number < link->out.deferred; number++)
        free_frame(link, frame_at(link, number));
}

void lp_verbs_link_stop_reading(struct lp_verbs_link *link)
{
    drop_frames(link);
    if (!link->failure)
        link->failure = "a call ended while its array was still being sent";
}

void lp_verbs_link_close(struct lp_verbs_link *link)
{
    drop_frames(link);
    lp_verbs_overflow_return(&link->in.overflow);
    free(link->out.frames);
    free(link->in.frames);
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

struct lp_verbs_frame *lp_verbs_link_defer(struct lp_verbs_link *link, struct lp_extent extent,
                                           struct lp_verbs_overflow *overflow)
{
    if (!overflow)
        lp_pages_take(link->pool, extent);
    struct lp_verbs_frame *frame = frame_at(link, link->out.deferred++);
    frame->extent = extent;
    frame->overflow = overflow;
    return frame;
}

void lp_verbs_link_commit(struct lp_verbs_link *link)
{
    link->out.reading += frame_at(link, link->out.committed++)->entry_count > 0;
}

bool lp_verbs_link_is_reading(const struct lp_verbs_link *link, const void *memory, size_t bytes)
{
    const struct lp_verbs_send_state *out = &link->out;
    uintptr_t start = (uintptr_t)memory;
    for (uint64_t number = out->completed; out->reading > 0 && number < out->committed; number++) {
        const struct lp_verbs_frame *frame = frame_at(link, number);
        for (int i = 0; i < frame->entry_count; i++) {
            const struct lp_ibv_sge *entry = &frame->entries[i];
            if (entry->addr < start + bytes && start < entry->addr + entry->length)
                return true;
        }
    }
    return false;
}

static bool needs_slot(const struct lp_verbs_link *link, uint64_t number)
{
    return frame_at(link, number)->extent.bytes > link->theirs.cell_bytes;
}

/* Spends a credit or a grant on the next frame; false if there is no frame or nothing to spend. */
static bool claim_destination(struct lp_verbs_link *link,
                              struct lp_verbs_address_and_key *destination)
{
    struct lp_verbs_send_state *out = &link->out;
    if (out->posted == out->committed)
        return false;
    if (needs_slot(link, out->posted)) {
        if (out->grants_used == out->grants_received)
            return false;
        uint64_t slot = out->grants[out->grants_used++ % LP_VERBS_GRANT_RING];
        if (slot == LP_VERBS_OVERFLOW_SLOT)
            memcpy(destination, link->cells + (size_t)LP_VERBS_CELLS * link->cell_bytes,
                   sizeof *destination);
        else
            destination->address = link->theirs.slots + slot * LP_FRAME_MAX_BYTES;
        return true;
    }
    if (out->cells_written - out->cells_returned == LP_VERBS_CELLS)
        return false;
    uint64_t cell = out->cells_written++ % LP_VERBS_CELLS;
    destination->address = link->theirs.cells + cell * link->theirs.cell_bytes;
    return true;
}

/* A request never overtakes a small frame. So a receiver that has nothing else from this link
 * knows that the request is for the very frame that it awaits. */
static uint32_t take_requests(struct lp_verbs_link *link)
{
    struct lp_verbs_send_state *out = &link->out;
    uint64_t first = LP_MAX(out->requested, out->posted);
    out->requested = first;
    uint64_t end = LP_MIN(out->committed, first + MOST_REQUESTS);
    while (out->requested < end && needs_slot(link, out->requested))
        out->requested++;
    return (uint32_t)(out->requested - first);
}

static bool owes_message(const struct lp_verbs_receive_state *in)
{
    return in->grants_sent < in->grants_made ||
           in->cells_released - in->cells_returned >= LP_VERBS_CREDIT_BATCH;
}

/* False if there was nothing worth a message. */
static bool send_message(struct lp_verbs_link *link)
{
    struct lp_verbs_receive_state *in = &link->in;
    struct lp_verbs_frame *frame = NULL;
    int grant = in->grants_sent < in->grants_made
                    ? in->grants[in->grants_sent % LP_VERBS_GRANT_RING]
                    : LP_VERBS_NO_SLOT;
    struct lp_verbs_address_and_key destination = {link->theirs.cells, link->theirs.key};
    if (grant == LP_VERBS_OVERFLOW_SLOT)
        destination.address += (uint64_t)LP_VERBS_CELLS * link->theirs.cell_bytes;
    else if (claim_destination(link, &destination))
        frame = frame_at(link, link->out.posted++);
    uint32_t requests = take_requests(link);
    if (!frame && requests == 0 && !owes_message(in))
        return false;

    struct message message = {
        .frame_bytes = frame ? frame->extent.bytes : 0,
        .credits = (uint32_t)(in->cells_released - in->cells_returned),
        .requests = requests,
        .grant = grant,
    };
    in->cells_returned = in->cells_released;
    in->grants_sent += grant != LP_VERBS_NO_SLOT;
    if (post_write(link, message, frame, destination) != 0)
        link->failure = "the local card refused a write; see the kernel's log";
    if (is_inline(link, frame)) /* it has been copied */
        free_frame(link, frame);
    return true;
}

bool lp_verbs_link_transmit(struct lp_verbs_link *link)
{
    int most_sends = link->card->sizes.send_requests;
    while (!link->failure && link->sends_in_flight < most_sends && send_message(link))
        continue;
    /* Credits may well fail to reach a peer that has finished and left; only frames matter. */
    if (link->failure)
        return link->out.completed == link->out.committed;
    return link->out.posted == link->out.committed && link->out.reading == 0 &&
           !owes_message(&link->in);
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
    bool slot_exists =
        message.grant < link->theirs.slot_count || message.grant == LP_VERBS_OVERFLOW_SLOT;
    bool grant_was_requested = slot_exists && out->posted + grants_in_hand < out->requested;
    return frame_has_room && (message.grant == LP_VERBS_NO_SLOT || grant_was_requested) &&
           out->cells_returned + message.credits <= out->cells_written &&
           in->requests_received + message.requests - in->grants_sent <= link->depth;
}

static void accept_frame(struct lp_verbs_link *link, uint32_t bytes)
{
    struct lp_verbs_receive_state *in = &link->in;
    struct lp_verbs_arrival *arrival = &in->frames[in->arrived++ % arrival_count(link)];
    arrival->bytes = bytes;
    if (bytes > link->cell_bytes) {
        arrival->slot = in->grants[in->grants_filled++ % LP_VERBS_GRANT_RING];
        arrival->frame =
            arrival->slot == LP_VERBS_OVERFLOW_SLOT
                ? in->overflow->region.memory
                : link->card->incoming.memory + (size_t)arrival->slot * LP_FRAME_MAX_BYTES;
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
        link->out.grants[link->out.grants_received++ % LP_VERBS_GRANT_RING] =
            (uint8_t)message.grant;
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
    if (work == SEND_FRAME) {
        struct lp_verbs_frame *frame = frame_at(link, link->out.completed++);
        link->out.completed_bytes += frame->extent.bytes;
        free_frame(link, frame);
    }
}

void lp_verbs_link_grant(struct lp_verbs_link *link, int slot)
{
    link->in.grants[link->in.grants_made++ % LP_VERBS_GRANT_RING] = (uint8_t)slot;
}

void lp_verbs_link_grant_overflow(struct lp_verbs_link *link, struct lp_verbs_overflow *overflow)
{
    link->in.overflow = overflow;
    lp_verbs_link_grant(link, LP_VERBS_OVERFLOW_SLOT);
}

const struct lp_verbs_arrival *lp_verbs_link_peek(const struct lp_verbs_link *link, size_t held)
{
    const struct lp_verbs_receive_state *in = &link->in;
    uint64_t number = in->released + held;
    return number < in->arrived ? &in->frames[number % arrival_count(link)] : NULL;
}

int lp_verbs_link_release(struct lp_verbs_link *link)
{
    int slot = lp_verbs_link_peek(link, 0)->slot;
    link->in.released++;
    link->in.cells_released += slot == LP_VERBS_NO_SLOT;
    if (slot != LP_VERBS_OVERFLOW_SLOT)
        return slot;
    lp_verbs_overflow_return(&link->in.overflow);
    return LP_VERBS_NO_SLOT;
}
