/* Frames between the ranks of one host.
 *
 * A rank writes frames into its own region and peers read them there. The region holds a pool
 * that serves all peers, then one channel for each. A channel is a queue of cells; a small frame
 * sits in its cell, and the cell of a larger one points into the pool. With independent peers, an
 * overflow buffer for each follows the channels. It takes memory only as far as it has been used.
 *
 * A rank about to sleep raises a flag and looks once more; its peer publishes and then looks at the
 * flag. All four accesses are sequentially consistent, so one of the two sees the other. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/util.h"
#include "transport/pages.h"
#include "transport/shm/copier.h"
#include "transport/shm/handshake.h"
#include "transport/table.h"

enum {
    CELLS = 15,
    CELL_FRAME_BYTES = 240,
    OVERFLOW_BYTES = LP_FRAME_PAGES * LP_PAGE_BYTES,
    LINE_PAIR = 128, /* processors fetch cache lines in pairs */
};

/* In place of an offset in the pool. */
enum { IN_CELL = LP_POOL_BYTES, IN_OVERFLOW };

struct cell {
    _Atomic uint64_t number; /* of the frame, from 1; written last */
    _Atomic uint32_t offset;
    _Atomic uint32_t bytes;
    unsigned char frame[CELL_FRAME_BYTES];
};

struct channel {
    _Alignas(LINE_PAIR) _Atomic uint64_t released; /* frames that the receiver is done with */
    _Alignas(LINE_PAIR) atomic_bool receiver_sleeps;
    atomic_bool sender_sleeps;
    _Alignas(LINE_PAIR) struct cell cells[CELLS];
};

struct layout {
    unsigned char pool[LP_POOL_BYTES];
    struct channel channels[]; /* by the receiver's place among the host's ranks */
};

_Static_assert(sizeof(struct channel) == LP_PAGE_BYTES, "a channel fills one page");
_Static_assert(64 * (sizeof(struct layout) + 65 * sizeof(struct channel)) <= 64000000,
               "64 ranks fit in 64 MB");
_Static_assert(sizeof(struct lp_shm_address) <= LP_OFFER_BYTES, "an address fits in an offer");

/* Another rank on this host. */
struct peer {
    int rank;
    struct lp_shm_handshake handshake; /* from the offer until the pair has connected */
    struct lp_shm_region region;
    struct channel *out; /* in this rank's region */
    struct channel *in;  /* in the peer's; NULL until connected */
    uint64_t sent;       /* frames that have a cell */
    uint64_t published;  /* all of them but the deferred ones */
    uint64_t reclaimed;  /* sent frames known to be released */
    uint64_t received;
    size_t overflow_bytes; /* allocated so far */
    struct lp_copier copier;
    struct lp_extent extents[CELLS]; /* the pool space behind each cell of `out`; may be empty */
};

struct shm {
    struct lp_transport base;
    unsigned fork_generation;
    int local_rank;
    int local_size;
    bool independent_peers;
    struct peer *peers;    /* by place on the host */
    struct peer **peer_of; /* by rank; NULL for other hosts */
    struct lp_shm_region region;
    struct lp_pages pages;
    uint32_t acquired_offset;
    bool armed;
};

static struct shm *shm_of(struct lp_transport *self)
{
    return (struct shm *)self;
}

static struct layout *layout_of(const struct lp_shm_region *region)
{
    return region->memory;
}

static size_t layout_bytes(int local_size)
{
    return sizeof(struct layout) + (size_t)local_size * sizeof(struct channel);
}

/* In a sender's region, by the receiver's place on the host. */
static size_t overflow_offset(const struct shm *shm, ptrdiff_t place)
{
    return layout_bytes(shm->local_size) + (size_t)place * OVERFLOW_BYTES;
}

static size_t region_bytes(const struct shm *shm)
{
    return overflow_offset(shm, shm->independent_peers ? shm->local_size : 0);
}

/* ---- Set-up ---- */

static void shm_close(struct lp_transport *self)
{
    struct shm *shm = shm_of(self);
    /* A forked child has neither the mappings nor the descriptors. */
    if (shm->fork_generation == lp_fork_generation()) {
        for (int i = 0; i < shm->local_size; i++) {
            lp_shm_handshake_close(&shm->peers[i].handshake);
            lp_shm_region_close(&shm->peers[i].region);
        }
        lp_shm_region_close(&shm->region);
    }
    free(shm->peers);
    free(shm->peer_of);
    free(shm);
}

static lpcoll_result find_peers(struct shm *shm, const struct lp_transport_config *config)
{
    int host = config->host_of[config->rank];
    size_t count = 0;
    for (int rank = 0; rank < config->size; rank++)
        count += config->host_of[rank] == host;
    shm->peers = lp_allocate(count, sizeof(struct peer));
    shm->peer_of = lp_allocate((size_t)config->size, sizeof(struct peer *));
    if (!shm->peers || !shm->peer_of)
        return LPCOLL_ERROR_SYSTEM;

    for (int rank = 0; rank < config->size; rank++) {
        if (config->host_of[rank] != host)
            continue;
        if (rank == config->rank)
            shm->local_rank = shm->local_size;
        shm->peer_of[rank] = &shm->peers[shm->local_size++];
        shm->peer_of[rank]->rank = rank;
        lp_shm_handshake_init(&shm->peer_of[rank]->handshake);
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_open_transport(const struct lp_transport_config *config,
                                        struct lp_transport **self)
{
    struct shm *shm = lp_allocate(1, sizeof *shm);
    if (!shm)
        return LPCOLL_ERROR_SYSTEM;
    shm->base.ops = &lp_transport_shm;
    shm->fork_generation = lp_fork_generation();
    shm->independent_peers = config->independent_peers;
    shm->pages.count = LP_POOL_PAGES;
    lpcoll_result result = find_peers(shm, config);
    if (result == LPCOLL_SUCCESS && shm->local_size > 1)
        result =
            lp_shm_region_create(region_bytes(shm), layout_bytes(shm->local_size), &shm->region);
    if (result == LPCOLL_SUCCESS)
        *self = &shm->base;
    else
        shm_close(&shm->base);
    return result;
}

/* The lower rank, since it is mostly the second to offer, and so listens only for a moment. */
static bool listens_for(const struct shm *shm, const struct peer *peer)
{
    return shm->local_rank < peer - shm->peers;
}

static lpcoll_result shm_offer(struct lp_transport *self, int rank,
                               const struct lp_pair_socket *socket, struct lp_offer *mine)
{
    struct shm *shm = shm_of(self);
    struct peer *peer = shm->peer_of[rank];
    if (!peer)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "the ranks are on different hosts");
    if (!listens_for(shm, peer))
        return LPCOLL_SUCCESS;
    lpcoll_result result = lp_shm_handshake_listen(&peer->handshake, socket->same_stack);
    if (result == LPCOLL_SUCCESS)
        memcpy(mine->bytes, &peer->handshake.address, sizeof peer->handshake.address);
    else
        lp_shm_handshake_close(&peer->handshake);
    return result;
}

static lpcoll_result shm_connect(struct lp_transport *self, int rank, const struct lp_offer *theirs)
{
    struct shm *shm = shm_of(self);
    struct peer *peer = shm->peer_of[rank];
    struct lp_shm_handshake *handshake = &peer->handshake;
    if (!listens_for(shm, peer)) {
        memcpy(&handshake->address, theirs->bytes, sizeof handshake->address);
        handshake->address.name.text[sizeof handshake->address.name.text - 1] = '\0';
    }
    LP_TRY(lp_shm_handshake_advance(handshake, &shm->region.files));
    LP_TRY(lp_shm_region_attach(shm->region.bytes, &handshake->theirs, &peer->region));
    lp_shm_handshake_close(handshake);
    peer->out = &layout_of(&shm->region)->channels[peer - shm->peers];
    peer->in = &layout_of(&peer->region)->channels[shm->local_rank];
    return LPCOLL_SUCCESS;
}

static struct pollfd shm_arm_connect(struct lp_transport *self, int rank)
{
    return lp_shm_handshake_event(&shm_of(self)->peer_of[rank]->handshake);
}

static void reclaim_up_to(struct shm *shm, struct peer *peer, uint64_t frames)
{
    for (; peer->reclaimed < frames; peer->reclaimed++)
        lp_pages_free(&shm->pages, peer->extents[peer->reclaimed % CELLS]);
}

static void shm_withdraw(struct lp_transport *self, int rank)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    reclaim_up_to(shm_of(self), peer, peer->sent);
    lp_shm_handshake_close(&peer->handshake);
    lp_shm_region_close(&peer->region);
    peer->in = NULL;
}

/* ---- Frames ---- */

static void wake(const struct peer *peer, atomic_bool *sleeps)
{
    if (atomic_load(sleeps) && atomic_exchange(sleeps, false))
        lp_doorbell_ring(peer->region.files.doorbell);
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

static lpcoll_result shm_acquire(struct lp_transport *self, int rank, size_t capacity, void **frame)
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

static void fill_cell(struct lp_transport *self, int rank, size_t bytes)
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
    peer->sent++;
}

static void shm_defer(struct lp_transport *self, int rank, size_t bytes, struct lp_iovec *iovec)
{
    (void)iovec;
    fill_cell(self, rank, bytes);
}

static void shm_commit_deferred(struct lp_transport *self, int rank)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    struct cell *cell = &peer->out->cells[peer->published % CELLS];
    atomic_store(&cell->number, ++peer->published);
    wake(peer, &peer->out->receiver_sleeps);
}

static lpcoll_result shm_commit(struct lp_transport *self, int rank, size_t bytes)
{
    fill_cell(self, rank, bytes);
    shm_commit_deferred(self, rank);
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_commit_iovec(struct lp_transport *self, int rank, size_t bytes,
                                      const struct lp_iovec *iovec)
{
    lp_copier_fill(&shm_of(self)->peer_of[rank]->copier, iovec);
    return shm_commit(self, rank, bytes);
}

/* NULL if no frame can be there. */
static const void *locate(const struct shm *shm, const struct peer *sender, const struct cell *cell,
                          size_t offset, size_t bytes)
{
    if (bytes == 0 || bytes > LP_FRAME_MAX_BYTES)
        return NULL;
    if (offset == IN_CELL)
        return bytes <= CELL_FRAME_BYTES ? cell->frame : NULL;
    if (offset == IN_OVERFLOW && shm->independent_peers)
        return (char *)sender->region.memory + overflow_offset(shm, shm->local_rank);
    bool in_pool = offset % LP_PAGE_BYTES == 0 && offset + bytes <= LP_POOL_BYTES;
    return in_pool ? layout_of(&sender->region)->pool + offset : NULL;
}

static lpcoll_result shm_receive(struct lp_transport *self, int rank, size_t held,
                                 const void **frame, size_t *bytes)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    struct cell *cell = &peer->in->cells[(peer->received + held) % CELLS];
    if (atomic_load(&cell->number) != peer->received + held + 1)
        return LPCOLL_PENDING;

    size_t offset = atomic_load_explicit(&cell->offset, memory_order_relaxed);
    size_t length = atomic_load_explicit(&cell->bytes, memory_order_relaxed);
    *frame = locate(shm_of(self), peer, cell, offset, length);
    if (!*frame)
        return lp_fail(LPCOLL_ERROR_PEER, rank,
                       "rank %d put an impossible frame in shared memory: %zu bytes at %zu", rank,
                       length, offset);
    *bytes = length;
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_release(struct lp_transport *self, int rank)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    atomic_store(&peer->in->released, ++peer->received);
    wake(peer, &peer->in->sender_sleeps);
    return LPCOLL_SUCCESS;
}

/* A committed frame is already where its peer will read it, and outlives this rank. */
static lpcoll_result shm_progress(struct lp_transport *self)
{
    (void)self;
    return LPCOLL_SUCCESS;
}

static bool shm_is_drained(struct lp_transport *self, int rank)
{
    (void)self, (void)rank;
    return true;
}

/* ---- Sleeping ---- */

/* Asks for a ring from each peer whose release acquire() could be waiting for. */
static bool await_releases(struct shm *shm)
{
    bool pool_is_tight = lp_pages_find(&shm->pages, LP_FRAME_MAX_BYTES) == LP_NO_ROOM;
    bool any = false;
    for (int i = 0; i < shm->local_size; i++) {
        struct peer *peer = &shm->peers[i];
        if (is_full(peer) || (pool_is_tight && peer->reclaimed < peer->sent)) {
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

static lpcoll_result shm_arm_receive(struct lp_transport *self, int rank, struct pollfd *event)
{
    struct shm *shm = shm_of(self);
    atomic_store(&shm->peer_of[rank]->in->receiver_sleeps, true);
    *event = arm_doorbell(shm);
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_arm_send(struct lp_transport *self, struct pollfd *events, size_t *count)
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

static void shm_disarm(struct lp_transport *self)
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

static void shm_describe(FILE *report)
{
    struct lp_shm_region region;
    if (lp_shm_region_create(layout_bytes(2), layout_bytes(2), &region) != LPCOLL_SUCCESS) {
        fprintf(report, "unavailable: %s\n", lpcoll_last_error());
        return;
    }
    lp_shm_region_close(&region);
    fprintf(report,
            "available: %d KiB a rank, and %zu KiB for each rank on its host; not in /dev/shm\n",
            LP_POOL_BYTES / 1024, sizeof(struct channel) / 1024);
}

const struct lp_transport_ops lp_transport_shm = {
    .name = "shm",
    .open = shm_open_transport,
    .offer = shm_offer,
    .connect = shm_connect,
    .arm_connect = shm_arm_connect,
    .withdraw = shm_withdraw,
    .close = shm_close,
    .acquire = shm_acquire,
    .commit = shm_commit,
    .commit_iovec = shm_commit_iovec,
    .receive = shm_receive,
    .release = shm_release,
    .defer = shm_defer,
    .commit_deferred = shm_commit_deferred,
    .progress = shm_progress,
    .is_drained = shm_is_drained,
    .arm_receive = shm_arm_receive,
    .arm_send = shm_arm_send,
    .disarm = shm_disarm,
    .describe = shm_describe,
};
