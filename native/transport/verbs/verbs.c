/* Frames over InfiniBand and RoCE: the transport's functions, and what its links share. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/util.h"
#include "transport/table.h"
#include "transport/verbs/arrays.h"
#include "transport/verbs/describe.h"
#include "transport/verbs/link.h"
#include "transport/verbs/memlock.h"

enum { COMPLETION_BATCH = 16 };

/* Enough for the acknowledgements that are on their way. */
static const double brief_linger_seconds = 1;

struct peer {
    struct lp_verbs_link link;
    bool unsettled;  /* progress() cannot succeed because of this link */
    uint64_t ticket; /* its place in the queue for a slot; 0 if it wants none */
};

struct verbs {
    struct lp_transport base;
    unsigned fork_generation;
    int rank;
    int size;
    struct lp_verbs_card card;
    struct lp_verbs_arrays arrays;
    struct peer *peers; /* by rank */
    int unsettled_peers;
    bool any_failure;

    struct lp_pages pool;
    uint32_t acquired_offset;
    struct lp_verbs_overflow *acquired_overflow; /* or NULL */

    struct peer *slot_holders[LP_VERBS_MOST_SLOTS]; /* NULL if free */
    int free_slots;
    int peers_waiting;
    uint64_t last_ticket;
    struct peer *awaited;

    bool independent_peers;
    struct lp_verbs_overflows overflows_out, overflows_in;

    bool armed;
};

static struct verbs *verbs_of(struct lp_transport *self)
{
    return (struct verbs *)self;
}

/* ---- Keeping the links going ---- */

static void update_summary(struct verbs *verbs, struct peer *peer, bool unsettled)
{
    const struct lp_verbs_link *link = &peer->link;
    verbs->unsettled_peers += unsettled - peer->unsettled;
    peer->unsettled = unsettled;
    verbs->any_failure |= link->failure != NULL;

    bool wants_slot = !link->failure && link->in.grants_made < link->in.requests_received;
    if (wants_slot != (peer->ticket != 0)) {
        verbs->peers_waiting += wants_slot ? 1 : -1;
        peer->ticket = wants_slot ? ++verbs->last_ticket : 0;
    }
}

/* Follows every change to a link. */
static void serve(struct verbs *verbs, struct peer *peer)
{
    update_summary(verbs, peer, !lp_verbs_link_transmit(&peer->link));
}

static void grant_slot(struct verbs *verbs, struct peer *peer)
{
    int slot = 0;
    while (verbs->slot_holders[slot])
        slot++;
    verbs->slot_holders[slot] = peer;
    verbs->free_slots--;
    lp_verbs_link_grant(&peer->link, slot);
    peer->ticket = ++verbs->last_ticket;
    serve(verbs, peer);
}

static void grant_overflow(struct verbs *verbs, struct peer *peer)
{
    struct lp_verbs_overflow *overflow = lp_verbs_overflow_take(&verbs->overflows_in);
    if (!overflow)
        return;
    lp_verbs_link_grant_overflow(&peer->link, overflow);
    serve(verbs, peer);
}

static void free_slot(struct verbs *verbs, int slot)
{
    verbs->slot_holders[slot] = NULL;
    verbs->free_slots++;
}

static struct peer *first_waiting(struct verbs *verbs)
{
    if (verbs->awaited && verbs->awaited->ticket)
        return verbs->awaited;
    struct peer *first = NULL;
    for (struct peer *peer = verbs->peers; peer < verbs->peers + verbs->size; peer++)
        if (peer->ticket && (!first || peer->ticket < first->ticket))
            first = peer;
    return first;
}

/* These slots may hold frames that are not needed for a long time, so the last is kept back. */
static void grant_spare_slots(struct verbs *verbs)
{
    while (verbs->peers_waiting > 0 && verbs->free_slots > 1)
        grant_slot(verbs, first_waiting(verbs));
}

/* Empties the completion queue, so that whatever happens next raises an event. */
static lpcoll_result poll_card(struct verbs *verbs)
{
    struct lp_verbs_card *card = &verbs->card;
    struct lp_ibv_wc completions[COMPLETION_BATCH];
    for (int count = COMPLETION_BATCH; count == COMPLETION_BATCH;) {
        count = card->context->poll_cq(card->completions, COMPLETION_BATCH, completions);
        if (count < 0)
            return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                           "the completion queue of %s failed; see the kernel's log",
                           card->choice.device);
        for (int i = 0; i < count; i++) {
            struct peer *peer = &verbs->peers[lp_verbs_completion_peer(&completions[i])];
            const struct lp_ibv_qp *handle = peer->link.pair.handle;
            if (!handle || handle->qp_num != completions[i].qp_num)
                continue; /* left over from a withdrawn link */
            lp_verbs_link_complete(&peer->link, &completions[i]);
            serve(verbs, peer);
        }
    }
    grant_spare_slots(verbs);
    return LPCOLL_SUCCESS;
}

/* ---- Set-up ---- */

/* Half of what may be pinned is left to the rank's other communicators. */
static int verbs_most_rails(int size)
{
    lp_memlock_raise();
    size_t each = lp_verbs_sizes_with(size - 1, LP_VERBS_FEWEST_SLOTS).locked_bytes;
    size_t rails = lp_memlock_available() / 2 / each;
    return (int)LP_MIN(LP_MAX(rails, 1), LP_MOST_RAILS);
}

static void verbs_withdraw(struct lp_transport *self, int rank)
{
    struct verbs *verbs = verbs_of(self);
    struct peer *peer = &verbs->peers[rank];
    lp_verbs_link_close(&peer->link);
    update_summary(verbs, peer, false);
    for (int slot = 0; slot < verbs->card.sizes.slots; slot++)
        if (verbs->slot_holders[slot] == peer)
            free_slot(verbs, slot);
}

static bool has_frames_in_flight(const struct verbs *verbs)
{
    for (const struct peer *peer = verbs->peers; peer < verbs->peers + verbs->size; peer++)
        if (!peer->link.failure && peer->link.out.completed < peer->link.out.posted)
            return true;
    return false;
}

/* Destroying a queue pair drops what the card has not sent yet, or has to send again after an
 * outage. */
static void linger(struct verbs *verbs)
{
    double deadline = lp_running_time() + brief_linger_seconds;
    if (!verbs->base.abandoned)
        deadline += (verbs->card.retry.count + 1) * lp_verbs_attempt_seconds(verbs->card.retry);
    while (has_frames_in_flight(verbs) && lp_running_time() < deadline) {
        if (lp_verbs_card_notify(&verbs->card) != LPCOLL_SUCCESS ||
            poll_card(verbs) != LPCOLL_SUCCESS)
            return;
        if (has_frames_in_flight(verbs))
            poll(&(struct pollfd){.fd = verbs->card.channel->fd, .events = POLLIN}, 1, 100);
    }
}

static void verbs_close(struct lp_transport *self)
{
    struct verbs *verbs = verbs_of(self);
    /* A forked child shares the parent's handles, and would destroy the parent's connections. */
    if (verbs->peers && verbs->fork_generation == lp_fork_generation()) {
        linger(verbs);
        for (int rank = 0; rank < verbs->size; rank++)
            lp_verbs_link_close(&verbs->peers[rank].link);
        lp_verbs_overflow_return(&verbs->acquired_overflow);
        lp_verbs_overflows_trim(&verbs->overflows_out, 0);
        lp_verbs_overflows_trim(&verbs->overflows_in, 0);
        lp_verbs_arrays_clear(&verbs->arrays);
        lp_verbs_card_close(&verbs->card);
    }
    free(verbs->peers);
    free(verbs);
}

static lpcoll_result verbs_open(const struct lp_transport_config *config,
                                struct lp_transport **self)
{
    struct verbs *verbs = lp_allocate(1, sizeof *verbs);
    if (!verbs)
        return LPCOLL_ERROR_SYSTEM;
    *verbs = (struct verbs){
        .base.ops = &lp_transport_verbs,
        .fork_generation = lp_fork_generation(),
        .rank = config->rank,
        .size = config->size,
        .peers = lp_allocate((size_t)config->size, sizeof(struct peer)),
        .independent_peers = config->independent_peers,
        .overflows_out = {&verbs->card, .access = LP_IBV_ACCESS_LOCAL_WRITE},
        .overflows_in = {&verbs->card,
                         .access = LP_IBV_ACCESS_LOCAL_WRITE | LP_IBV_ACCESS_REMOTE_WRITE},
    };
    lpcoll_result result =
        verbs->peers ? lp_verbs_card_open(&verbs->card, config) : LPCOLL_ERROR_SYSTEM;
    verbs->free_slots = verbs->card.sizes.slots;
    verbs->pool.count = verbs->card.sizes.pool_bytes / LP_PAGE_BYTES;
    if (result == LPCOLL_SUCCESS)
        *self = &verbs->base;
    else
        verbs_close(&verbs->base);
    return result;
}

static lpcoll_result verbs_offer(struct lp_transport *self, int rank,
                                 const struct lp_pair_socket *socket, struct lp_offer *mine)
{
    (void)socket;
    struct verbs *verbs = verbs_of(self);
    const struct lp_verbs_region *incoming = &verbs->card.incoming;
    const struct lp_verbs_sizes *sizes = &verbs->card.sizes;
    unsigned char *all_cells = incoming->memory + (size_t)sizes->slots * LP_FRAME_MAX_BYTES;
    size_t place = (size_t)(rank < verbs->rank ? rank : rank - 1);
    struct lp_verbs_link *link = &verbs->peers[rank].link;
    *link = (struct lp_verbs_link){
        .peer = rank,
        .card = &verbs->card,
        .pool = &verbs->pool,
        .cells = all_cells +
                 place * (LP_VERBS_CELLS * (size_t)sizes->cell_bytes + LP_VERBS_ADDRESS_BYTES),
        .cell_bytes = sizes->cell_bytes,
    };
    lpcoll_result result = lp_verbs_link_open(link);
    if (result != LPCOLL_SUCCESS) {
        lp_verbs_link_close(link);
        return result;
    }
    struct lp_verbs_offer offer = {
        .endpoint = link->pair.endpoint,
        .memory.slots = (uintptr_t)incoming->memory,
        .memory.cells = (uintptr_t)link->cells,
        .memory.cell_bytes = link->cell_bytes,
        .memory.key = incoming->keys->rkey,
        .memory.slot_count = sizes->slots,
        .memory.depth = sizes->depth,
    };
    memcpy(mine->bytes, &offer, sizeof offer);
    return LPCOLL_SUCCESS;
}

static lpcoll_result verbs_connect(struct lp_transport *self, int rank,
                                   const struct lp_offer *theirs)
{
    struct lp_verbs_offer offer;
    memcpy(&offer, theirs->bytes, sizeof offer);
    return lp_verbs_link_connect(&verbs_of(self)->peers[rank].link, &offer);
}

/* ---- Frames ---- */

static lpcoll_result acquire_overflow(struct verbs *verbs, const struct lp_verbs_link *link,
                                      void **frame)
{
    if (verbs->independent_peers && link->out.completed == link->out.deferred)
        verbs->acquired_overflow = lp_verbs_overflow_take(&verbs->overflows_out);
    if (!verbs->acquired_overflow)
        return LPCOLL_PENDING;
    verbs->acquired_offset = 0;
    *frame = verbs->acquired_overflow->region.memory;
    return LPCOLL_SUCCESS;
}

static lpcoll_result verbs_acquire(struct lp_transport *self, int rank, size_t capacity,
                                   void **frame)
{
    struct verbs *verbs = verbs_of(self);
    const struct lp_verbs_link *link = &verbs->peers[rank].link;
    lp_verbs_overflow_return(&verbs->acquired_overflow); /* if it was never committed */
    LP_TRY(poll_card(verbs));
    if (link->failure)
        return lp_verbs_link_raise(link);
    if (lp_verbs_link_is_full(link))
        return LPCOLL_PENDING;
    int offset = lp_pages_find(&verbs->pool, capacity);
    if (offset == LP_NO_ROOM)
        return acquire_overflow(verbs, link, frame);
    verbs->acquired_offset = (uint32_t)offset;
    *frame = verbs->card.outgoing.memory + offset;
    return LPCOLL_SUCCESS;
}

static struct lp_verbs_frame *queue_acquired(struct verbs *verbs, int rank, size_t bytes)
{
    struct lp_extent extent = {verbs->acquired_offset, (uint32_t)bytes};
    struct lp_verbs_overflow *overflow = verbs->acquired_overflow;
    verbs->acquired_overflow = NULL;
    return lp_verbs_link_defer(&verbs->peers[rank].link, extent, overflow);
}

static void verbs_defer(struct lp_transport *self, int rank, size_t bytes, struct lp_iovec *iovec)
{
    struct verbs *verbs = verbs_of(self);
    struct lp_verbs_frame *frame = queue_acquired(verbs, rank, bytes);
    if (!frame->overflow)
        lp_verbs_arrays_list(&verbs->arrays, &verbs->card, iovec, frame);
}

static void verbs_commit_deferred(struct lp_transport *self, int rank)
{
    struct verbs *verbs = verbs_of(self);
    lp_verbs_link_commit(&verbs->peers[rank].link);
    serve(verbs, &verbs->peers[rank]);
}

static lpcoll_result verbs_commit(struct lp_transport *self, int rank, size_t bytes)
{
    queue_acquired(verbs_of(self), rank, bytes);
    verbs_commit_deferred(self, rank);
    return LPCOLL_SUCCESS;
}

static lpcoll_result verbs_commit_iovec(struct lp_transport *self, int rank, size_t bytes,
                                        const struct lp_iovec *iovec)
{
    struct lp_iovec copied = *iovec;
    verbs_defer(self, rank, bytes, &copied);
    lp_iovec_gather(&copied, NULL);
    verbs_commit_deferred(self, rank);
    return LPCOLL_SUCCESS;
}

static lpcoll_result verbs_receive(struct lp_transport *self, int rank, size_t held,
                                   const void **frame, size_t *bytes)
{
    struct verbs *verbs = verbs_of(self);
    struct peer *peer = &verbs->peers[rank];
    const struct lp_verbs_link *link = &peer->link;
    verbs->awaited = peer;
    LP_TRY(poll_card(verbs));
    const struct lp_verbs_arrival *arrival = lp_verbs_link_peek(link, held);
    if (arrival) {
        *frame = arrival->frame;
        *bytes = arrival->bytes;
        return LPCOLL_SUCCESS;
    }
    /* Only the awaited frame itself may have the last slot, which it gives back at once. */
    if (held == 0 && peer->ticket && link->in.grants_filled == link->in.grants_made) {
        if (verbs->free_slots > 0)
            grant_slot(verbs, peer);
        else if (verbs->independent_peers)
            grant_overflow(verbs, peer);
    }
    return link->failure ? lp_verbs_link_raise(link) : LPCOLL_PENDING;
}

static lpcoll_result verbs_release(struct lp_transport *self, int rank)
{
    struct verbs *verbs = verbs_of(self);
    struct peer *peer = &verbs->peers[rank];
    int slot = lp_verbs_link_release(&peer->link);
    if (slot != LP_VERBS_NO_SLOT)
        free_slot(verbs, slot);
    grant_spare_slots(verbs);
    serve(verbs, peer);
    return LPCOLL_SUCCESS;
}

/* A posted frame is the card's business. This waits for its acknowledgement only if the card reads
 * it from the caller's array. */
static lpcoll_result verbs_progress(struct lp_transport *self)
{
    struct verbs *verbs = verbs_of(self);
    LP_TRY(poll_card(verbs));
    if (verbs->unsettled_peers == 0)
        return LPCOLL_SUCCESS;
    for (int rank = 0; verbs->any_failure && rank < verbs->size; rank++)
        if (verbs->peers[rank].unsettled && verbs->peers[rank].link.failure)
            return lp_verbs_link_raise(&verbs->peers[rank].link);
    return LPCOLL_PENDING;
}

static bool verbs_is_drained(struct lp_transport *self, int rank)
{
    return !verbs_of(self)->peers[rank].unsettled;
}

/* A frame is posted only once the peer has room for it. */
static struct lp_delivery verbs_delivery(struct lp_transport *self, int rank)
{
    const struct lp_verbs_send_state *out = &verbs_of(self)->peers[rank].link.out;
    return (struct lp_delivery){out->completed_bytes, .is_busy = out->completed < out->posted};
}

/* ---- Sending from the caller's arrays ---- */

static void verbs_pin(struct lp_transport *self, const void *memory, size_t bytes, size_t traffic)
{
    struct verbs *verbs = verbs_of(self);
    lp_verbs_arrays_add(&verbs->arrays, &verbs->card, memory, bytes, traffic);
}

/* If the completion queue has failed, progress() says so. */
static bool verbs_is_reading(struct lp_transport *self, int rank, const void *memory, size_t bytes)
{
    struct verbs *verbs = verbs_of(self);
    const struct lp_verbs_link *link = &verbs->peers[rank].link;
    if (!lp_verbs_link_is_reading(link, memory, bytes))
        return false;
    return poll_card(verbs) != LPCOLL_SUCCESS || lp_verbs_link_is_reading(link, memory, bytes);
}

static void verbs_unpin(struct lp_transport *self)
{
    struct verbs *verbs = verbs_of(self);
    for (struct peer *peer = verbs->peers; peer < verbs->peers + verbs->size; peer++) {
        if (peer->link.out.reading > 0) {
            lp_verbs_link_stop_reading(&peer->link);
            serve(verbs, peer);
        }
    }
    lp_verbs_arrays_clear(&verbs->arrays);
}

/* ---- Sleeping ---- */

/* One completion queue serves all peers and both directions. */
static lpcoll_result arm_card(struct verbs *verbs, struct pollfd *event)
{
    if (!verbs->armed)
        LP_TRY(lp_verbs_card_notify(&verbs->card));
    verbs->armed = true;
    *event = (struct pollfd){.fd = verbs->card.channel->fd, .events = POLLIN};
    return LPCOLL_SUCCESS;
}

static lpcoll_result verbs_arm_receive(struct lp_transport *self, int rank, struct pollfd *event)
{
    (void)rank;
    return arm_card(verbs_of(self), event);
}

/* Registering is slow, so while some are in use, as many free ones stay. */
static void trim(struct lp_verbs_overflows *overflows)
{
    lp_verbs_overflows_trim(overflows, overflows->in_use + 1);
}

static lpcoll_result verbs_arm_send(struct lp_transport *self, struct pollfd *events, size_t *count)
{
    trim(&verbs_of(self)->overflows_out);
    trim(&verbs_of(self)->overflows_in);
    return arm_card(verbs_of(self), &events[(*count)++]);
}

static void verbs_disarm(struct lp_transport *self)
{
    verbs_of(self)->armed = false;
}

const struct lp_transport_ops lp_transport_verbs = {
    .name = "verbs",
    .needs_probe = true,
    .list_paths = lp_verbs_list_paths,
    .bypasses_tls = true,
    .has_hardware = lp_verbs_has_hardware,
    .most_rails = verbs_most_rails,
    .open = verbs_open,
    .offer = verbs_offer,
    .connect = verbs_connect,
    .withdraw = verbs_withdraw,
    .close = verbs_close,
    .acquire = verbs_acquire,
    .commit = verbs_commit,
    .commit_iovec = verbs_commit_iovec,
    .pin = verbs_pin,
    .is_reading = verbs_is_reading,
    .unpin = verbs_unpin,
    .receive = verbs_receive,
    .release = verbs_release,
    .defer = verbs_defer,
    .commit_deferred = verbs_commit_deferred,
    .progress = verbs_progress,
    .is_drained = verbs_is_drained,
    .delivery = verbs_delivery,
    .arm_receive = verbs_arm_receive,
    .arm_send = verbs_arm_send,
    .disarm = verbs_disarm,
    .describe = lp_verbs_describe,
};
