/* A rank about to sleep raises a flag and looks once more; its peer publishes and then looks at the
 * flag. All four accesses are sequentially consistent, so one of the two sees the other. */
#include "transport/shm/frames.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"

static void wake(const struct peer *peer, atomic_bool *sleeps)
{
    if (atomic_load(sleeps) && atomic_exchange(sleeps, false))
        lp_doorbell_ring(peer->region.files.doorbell);
}

/* Where a frame is that is too large for its cell. */
static char *place_of(const struct shm *shm, const struct lp_shm_region *senders,
                      ptrdiff_t receiver, size_t offset)
{
    return offset == IN_OVERFLOW ? (char *)senders->memory + overflow_offset(shm, receiver)
                                 : (char *)layout_of(senders)->pool + offset;
}

/* NULL if the frame is in its cell. */
static struct lp_reference *reference_of(struct cell *cell)
{
    bool in_cell = atomic_load_explicit(&cell->offset, memory_order_relaxed) == IN_CELL;
    return in_cell ? NULL : &cell->reference;
}

/* ---- Sending ---- */

static void reclaim_up_to(struct shm *shm, struct peer *peer, uint64_t frames)
{
    for (; peer->reclaimed < frames; peer->reclaimed++) {
        size_t place = peer->reclaimed % CELLS;
        lp_pages_free(&shm->pages, peer->extents[place]);
        if (peer->copies[place].is_timed)
            lp_copier_learn(
                &peer->copier, peer->copies[place],
                atomic_load_explicit(&peer->out->read_costs[place], memory_order_relaxed));
    }
    peer->settled = LP_MAX(peer->settled, peer->reclaimed);
}

static void reclaim(struct shm *shm, struct peer *peer)
{
    if (peer->reclaimed == peer->sent)
        return;
    uint64_t released = atomic_load(&peer->out->released);
    reclaim_up_to(shm, peer, LP_MIN(released, peer->sent));
}

static bool is_full(const struct peer *peer)
{
    return peer->sent - peer->reclaimed == CELLS;
}

static int find_pool_space(struct shm *shm, struct peer *receiver, size_t bytes)
{
    reclaim(shm, receiver);
    int offset = lp_pages_find(&shm->pages, bytes);
    if (offset != LP_NO_ROOM)
        return offset;
    for (int i = 0; i < shm->local_size; i++)
        reclaim(shm, &shm->peers[i]);
    return lp_pages_find(&shm->pages, bytes);
}

static lpcoll_result acquire_overflow(struct shm *shm, struct peer *peer, size_t capacity,
                                      void **frame)
{
    if (!shm->independent_peers || peer->reclaimed < peer->sent)
        return LPCOLL_PENDING;
    size_t offset = overflow_offset(shm, peer - shm->peers);
    if (capacity > peer->overflow_bytes) {
        LP_TRY(lp_shm_region_allocate(&shm->region, offset, capacity));
        peer->overflow_bytes = capacity;
    }
    shm->acquired_offset = IN_OVERFLOW;
    *frame = (char *)shm->region.memory + offset;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_shm_acquire(struct lp_transport *self, int rank, size_t capacity, void **frame)
{
    struct shm *shm = shm_of(self);
    struct peer *peer = shm->peer_of[rank];
    if (is_full(peer))
        reclaim(shm, peer);
    if (is_full(peer))
        return LPCOLL_PENDING;

    if (capacity <= CELL_FRAME_BYTES) {
        shm->acquired_offset = IN_CELL;
        *frame = peer->out->cells[peer->sent % CELLS].frame;
        return LPCOLL_SUCCESS;
    }
    int offset = find_pool_space(shm, peer, capacity);
    if (offset == LP_NO_ROOM)
        return acquire_overflow(shm, peer, capacity, frame);
    shm->acquired_offset = (uint32_t)offset;
    *frame = layout_of(&shm->region)->pool + offset;
    return LPCOLL_SUCCESS;
}

static struct cell *fill_cell(struct lp_transport *self, int rank, size_t bytes)
{
    struct shm *shm = shm_of(self);
    struct peer *peer = shm->peer_of[rank];
    struct cell *cell = &peer->out->cells[peer->sent % CELLS];
    struct lp_extent *extent = &peer->extents[peer->sent % CELLS];
    *extent = (struct lp_extent){0};
    if (shm->acquired_offset < LP_POOL_BYTES) {
        *extent = (struct lp_extent){shm->acquired_offset, (uint32_t)bytes};
        lp_pages_take(&shm->pages, *extent);
    }
    atomic_store_explicit(&cell->offset, shm->acquired_offset, memory_order_relaxed);
    atomic_store_explicit(&cell->bytes, (uint32_t)bytes, memory_order_relaxed);
    if (shm->acquired_offset != IN_CELL)
        lp_reference_clear(&cell->reference);
    peer->copies[peer->sent++ % CELLS].is_timed = false;
    return cell;
}

void lp_shm_defer(struct lp_transport *self, int rank, size_t bytes, struct lp_iovec *iovec)
{
    (void)iovec;
    fill_cell(self, rank, bytes);
}

void lp_shm_commit_deferred(struct lp_transport *self, int rank)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    struct cell *cell = &peer->out->cells[peer->published % CELLS];
    atomic_store(&cell->number, ++peer->published);
    wake(peer, &peer->out->receiver_sleeps);
}

lpcoll_result lp_shm_commit(struct lp_transport *self, int rank, size_t bytes)
{
    fill_cell(self, rank, bytes);
    lp_shm_commit_deferred(self, rank);
    return LPCOLL_SUCCESS;
}

static char *own_frame(const struct shm *shm, const struct peer *peer, const struct cell *cell)
{
    return place_of(shm, &shm->region, peer - shm->peers,
                    atomic_load_explicit(&cell->offset, memory_order_relaxed));
}

lpcoll_result lp_shm_commit_iovec(struct lp_transport *self, int rank, size_t bytes,
                                  const struct lp_iovec *iovec)
{
    struct shm *shm = shm_of(self);
    struct peer *peer = shm->peer_of[rank];
    struct lp_copy_choice *copy = &peer->copies[peer->sent % CELLS];
    struct cell *cell = fill_cell(self, rank, bytes);
    uint8_t votes = peer->copier.votes;
    *copy = lp_copier_fill(&peer->copier, iovec, peer->cannot_read ? LP_CMA_NEVER : shm->cma,
                           atomic_load_explicit(&peer->in->votes, memory_order_relaxed));
    if (peer->copier.votes != votes)
        atomic_store_explicit(&peer->out->votes, peer->copier.votes, memory_order_relaxed);
    if (copy->way == LP_COPY_BY_READER) {
        lp_reference_make(&cell->reference, own_frame(shm, peer, cell), iovec, &shm->cookie);
        if (peer->settled >= peer->referring)
            peer->settled = peer->sent - 1;
        peer->referring = peer->sent;
        shm->may_refer = true;
    }
    lp_shm_commit_deferred(self, rank);
    return LPCOLL_SUCCESS;
}

/* ---- Frames that refer to this process's memory. Any other is drained once it is committed: it
 * is where its peer will read it, and outlives this rank. ---- */

static bool is_settled(const struct peer *peer)
{
    return peer->settled >= peer->referring;
}

static void settle(struct shm *shm, struct peer *peer)
{
    for (; !is_settled(peer); peer->settled++) {
        struct cell *cell = &peer->out->cells[peer->settled % CELLS];
        struct lp_reference *reference = reference_of(cell);
        if (reference && lp_reference_is_refused(reference)) {
            peer->cannot_read = true;
            peer->copies[peer->settled % CELLS].is_timed = false;
            lp_reference_fill(reference, own_frame(shm, peer, cell));
            wake(peer, &peer->out->receiver_sleeps);
        }
        if (reference && !lp_reference_is_resolved(reference))
            return;
    }
}

lpcoll_result lp_shm_progress(struct lp_transport *self)
{
    struct shm *shm = shm_of(self);
    if (!shm->may_refer)
        return LPCOLL_SUCCESS;
    shm->may_refer = false;
    for (struct peer *peer = shm->peers; peer < shm->peers + shm->local_size; peer++) {
        settle(shm, peer);
        shm->may_refer |= !is_settled(peer);
    }
    return shm->may_refer ? LPCOLL_PENDING : LPCOLL_SUCCESS;
}

bool lp_shm_is_drained(struct lp_transport *self, int rank)
{
    return is_settled(shm_of(self)->peer_of[rank]);
}

lpcoll_result lp_shm_taken_ahead(struct lp_transport *self, int rank, size_t *bytes)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    *bytes = 0;
    if (peer->referring < peer->sent)
        return LPCOLL_SUCCESS;
    settle(shm_of(self), peer);
    if (!is_settled(peer))
        return LPCOLL_PENDING;
    struct lp_reference *reference = &peer->out->cells[(peer->sent - 1) % CELLS].reference;
    *bytes = atomic_load_explicit(&reference->taken_ahead, memory_order_relaxed);
    return LPCOLL_SUCCESS;
}

static void revoke_references(struct peer *peer)
{
    for (; !is_settled(peer); peer->settled++) {
        struct lp_reference *reference = reference_of(&peer->out->cells[peer->settled % CELLS]);
        if (reference)
            lp_reference_revoke(reference);
    }
}

void lp_shm_unpin(struct lp_transport *self)
{
    struct shm *shm = shm_of(self);
    for (int i = 0; shm->may_refer && i < shm->local_size; i++)
        revoke_references(&shm->peers[i]);
    shm->may_refer = false;
}

void lp_shm_take_back(struct shm *shm, struct peer *peer)
{
    revoke_references(peer);
    reclaim_up_to(shm, peer, peer->sent);
}

/* ---- Receiving ---- */

struct arrival {
    char *frame;
    size_t bytes;
    struct lp_reference *reference; /* NULL if the frame is whole */
};

static bool is_possible(const struct shm *shm, size_t offset, size_t bytes)
{
    if (bytes == 0 || bytes > LP_FRAME_MAX_BYTES)
        return false;
    if (offset == IN_CELL)
        return bytes <= CELL_FRAME_BYTES;
    if (offset == IN_OVERFLOW)
        return shm->independent_peers;
    return offset % LP_PAGE_BYTES == 0 && offset + bytes <= LP_POOL_BYTES;
}

static lpcoll_result find_arrival(const struct shm *shm, const struct peer *peer, size_t held,
                                  struct arrival *arrival)
{
    struct cell *cell = &peer->in->cells[(peer->received + held) % CELLS];
    if (atomic_load(&cell->number) != peer->received + held + 1)
        return LPCOLL_PENDING;

    size_t offset = atomic_load_explicit(&cell->offset, memory_order_relaxed);
    size_t bytes = atomic_load_explicit(&cell->bytes, memory_order_relaxed);
    if (!is_possible(shm, offset, bytes)) {
        lp_fail(LPCOLL_ERROR_PEER, peer->rank,
                "rank %d put an impossible frame in shared memory: %zu bytes at %zu", peer->rank,
                bytes, offset);
        return LPCOLL_ERROR_PEER;
    }
    if (offset == IN_CELL) {
        for (size_t line = 1; line <= (offsetof(struct cell, frame) + bytes - 1) / LINE_BYTES;
             line++)
            __builtin_prefetch((const char *)cell + line * LINE_BYTES);
        *arrival = (struct arrival){(char *)cell->frame, bytes, NULL};
        return LPCOLL_SUCCESS;
    }
    *arrival =
        (struct arrival){place_of(shm, &peer->region, shm->local_rank, offset), bytes,
                         lp_reference_is_resolved(&cell->reference) ? NULL : &cell->reference};
    return LPCOLL_SUCCESS;
}

static lpcoll_result follow_reference(const struct peer *peer, struct arrival arrival,
                                      struct lp_scatter *scatter)
{
    lpcoll_result result =
        lp_reference_read(arrival.reference, peer->pid, arrival.frame, arrival.bytes, scatter);
    /* Or else nothing has changed, and the two would keep each other awake. */
    if (result == LPCOLL_SUCCESS || lp_reference_is_refused(arrival.reference))
        wake(peer, &peer->in->sender_sleeps);
    return result;
}

/* Makes the receiver's copy, and times it for the sender. */
static lpcoll_result take(struct peer *peer, size_t held, struct arrival arrival,
                          struct lp_scatter *scatter)
{
    double start = arrival.bytes >= LP_SMALLEST_TIMED_COPY ? lp_now() : 0;
    if (arrival.reference) {
        LP_TRY(follow_reference(peer, arrival, scatter));
    } else {
        lp_scatter_copy(scatter, arrival.frame, 0, arrival.bytes);
        scatter->ahead = 0;
    }
    if (start > 0)
        peer->read_costs[(peer->received + held) % CELLS] =
            (float)((lp_now() - start) / (double)(arrival.bytes + scatter->ahead));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_shm_receive(struct lp_transport *self, int rank, size_t held, const void **frame,
                             size_t *bytes)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    struct arrival arrival;
    LP_TRY(find_arrival(shm_of(self), peer, held, &arrival));
    if (arrival.reference)
        LP_TRY(take(peer, held, arrival, &(struct lp_scatter){0}));
    *frame = arrival.frame;
    *bytes = arrival.bytes;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_shm_peek(struct lp_transport *self, int rank, const void **head, size_t *bytes)
{
    struct arrival arrival;
    LP_TRY(find_arrival(shm_of(self), shm_of(self)->peer_of[rank], 0, &arrival));
    *head = arrival.frame;
    *bytes = arrival.bytes;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_shm_receive_into(struct lp_transport *self, int rank, struct lp_scatter *scatter,
                                  const void **frame)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    struct arrival arrival;
    LP_TRY(find_arrival(shm_of(self), peer, 0, &arrival));
    LP_TRY(take(peer, 0, arrival, scatter));
    *frame = arrival.frame;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_shm_release(struct lp_transport *self, int rank)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    size_t place = peer->received % CELLS;
    atomic_store_explicit(&peer->in->read_costs[place], peer->read_costs[place],
                          memory_order_relaxed);
    peer->read_costs[place] = 0;
    atomic_store(&peer->in->released, ++peer->received);
    wake(peer, &peer->in->sender_sleeps);
    return LPCOLL_SUCCESS;
}

/* ---- Sleeping ---- */

/* Asks for a ring from each peer for which acquire() or progress() could be waiting. */
static bool await_releases(struct shm *shm)
{
    bool pool_is_tight = lp_pages_find(&shm->pages, LP_FRAME_MAX_BYTES) == LP_NO_ROOM;
    bool any = false;
    for (int i = 0; i < shm->local_size; i++) {
        struct peer *peer = &shm->peers[i];
        if (is_full(peer) || !is_settled(peer) || (pool_is_tight && peer->reclaimed < peer->sent)) {
            atomic_store(&peer->out->sender_sleeps, true);
            any = true;
        }
    }
    return any;
}

static struct pollfd arm_doorbell(struct shm *shm)
{
    shm->armed = true;
    return (struct pollfd){.fd = shm->region.files.doorbell, .events = POLLIN};
}

lpcoll_result lp_shm_arm_receive(struct lp_transport *self, int rank, struct pollfd *event)
{
    struct shm *shm = shm_of(self);
    atomic_store(&shm->peer_of[rank]->in->receiver_sleeps, true);
    *event = arm_doorbell(shm);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_shm_arm_send(struct lp_transport *self, struct pollfd *events, size_t *count)
{
    struct shm *shm = shm_of(self);
    if (await_releases(shm))
        events[(*count)++] = arm_doorbell(shm);
    return LPCOLL_SUCCESS;
}

/* Reads first, so that a flag that is down already stays in the peer's cache. */
static void lower(atomic_bool *flag)
{
    if (atomic_load_explicit(flag, memory_order_relaxed))
        atomic_store_explicit(flag, false, memory_order_relaxed);
}

void lp_shm_disarm(struct lp_transport *self)
{
    struct shm *shm = shm_of(self);
    if (!shm->armed)
        return;
    shm->armed = false;
    for (int i = 0; i < shm->local_size; i++) {
        struct peer *peer = &shm->peers[i];
        if (peer->in) {
            lower(&peer->in->receiver_sleeps);
            lower(&peer->out->sender_sleeps);
        }
    }
    lp_doorbell_clear(shm->region.files.doorbell);
}
