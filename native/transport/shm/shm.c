/* Frames between the ranks of one host.
 *
 * A rank writes frames into its own segment and peers read them there. The segment holds a pool
 * that serves all peers, then one channel for each. A channel is a queue of cells; a small frame
 * sits in its cell, and the cell of a larger one points into the pool.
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
#include "transport/shm/region.h"
#include "transport/transport.h"

enum {
    CELLS = 15,
    CELL_FRAME_BYTES = 240,
    IN_CELL = LP_POOL_BYTES, /* in place of an offset in the pool */
    LINE_PAIR = 128,         /* processors fetch cache lines in pairs */
};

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
struct neighbour {
    int rank;
    struct lp_shm_region segment;
    struct channel *out; /* in this rank's segment */
    struct channel *in;  /* in the neighbour's; NULL until connected */
    uint64_t sent;
    uint64_t reclaimed; /* sent frames known to be released */
    uint64_t received;
    struct lp_copier copier;
    struct lp_extent extents[CELLS]; /* the pool space behind each cell of `out`; may be empty */
};

struct shm {
    struct lp_transport base;
    unsigned fork_generation;
    int local_rank;
    int local_size;
    struct neighbour *neighbours;    /* by place on the host */
    struct neighbour **neighbour_of; /* by rank; NULL for other hosts */
    struct lp_shm_region segment;
    struct lp_shm_address address;
    struct lp_pages pages;
    uint32_t acquired_offset;
    bool armed;
};

static struct shm *shm_of(struct lp_transport *self)
{
    return (struct shm *)self;
}

static struct layout *layout_of(const struct lp_shm_region *segment)
{
    return segment->memory;
}

static size_t segment_bytes(int local_size)
{
    return sizeof(struct layout) + (size_t)local_size * sizeof(struct channel);
}

/* ---- Set-up ---- */

static void shm_close(struct lp_transport *self)
{
    struct shm *shm = shm_of(self);
    /* A forked child has neither the mappings nor the descriptors. */
    if (shm->fork_generation == lp_fork_generation()) {
        for (int i = 0; i < shm->local_size; i++)
            lp_shm_region_close(&shm->neighbours[i].segment);
        lp_shm_region_close(&shm->segment);
    }
    free(shm->neighbours);
    free(shm->neighbour_of);
    free(shm);
}

static lpcoll_result find_neighbours(struct shm *shm, const struct lp_transport_config *config)
{
    int host = config->host_of[config->rank];
    size_t count = 0;
    for (int rank = 0; rank < config->size; rank++)
        count += config->host_of[rank] == host;
    shm->neighbours = lp_allocate(count, sizeof(struct neighbour));
    shm->neighbour_of = lp_allocate((size_t)config->size, sizeof(struct neighbour *));
    if (!shm->neighbours || !shm->neighbour_of)
        return LPCOLL_ERROR_SYSTEM;

    for (int rank = 0; rank < config->size; rank++) {
        if (config->host_of[rank] != host)
            continue;
        if (rank == config->rank)
            shm->local_rank = shm->local_size;
        shm->neighbour_of[rank] = &shm->neighbours[shm->local_size++];
        shm->neighbour_of[rank]->rank = rank;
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
    lpcoll_result result = find_neighbours(shm, config);
    if (result == LPCOLL_SUCCESS && shm->local_size > 1)
        result = lp_shm_region_create(segment_bytes(shm->local_size), &shm->segment, &shm->address);
    if (result == LPCOLL_SUCCESS)
        *self = &shm->base;
    else
        shm_close(&shm->base);
    return result;
}

static lpcoll_result shm_offer(struct lp_transport *self, int peer,
                               const struct lp_pair_socket *socket, struct lp_offer *mine)
{
    (void)socket;
    struct shm *shm = shm_of(self);
    if (!shm->neighbour_of[peer])
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "the ranks are on different hosts");
    memcpy(mine->bytes, &shm->address, sizeof shm->address);
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_connect(struct lp_transport *self, int peer, const struct lp_offer *theirs)
{
    struct shm *shm = shm_of(self);
    struct neighbour *neighbour = shm->neighbour_of[peer];
    struct lp_shm_address address;
    memcpy(&address, theirs->bytes, sizeof address);
    LP_TRY(lp_shm_region_attach(shm->segment.bytes, &address, &neighbour->segment));
    neighbour->out = &layout_of(&shm->segment)->channels[neighbour - shm->neighbours];
    neighbour->in = &layout_of(&neighbour->segment)->channels[shm->local_rank];
    return LPCOLL_SUCCESS;
}

static void reclaim_up_to(struct shm *shm, struct neighbour *neighbour, uint64_t frames)
{
    for (; neighbour->reclaimed < frames; neighbour->reclaimed++)
        lp_pages_free(&shm->pages, neighbour->extents[neighbour->reclaimed % CELLS]);
}

static void shm_withdraw(struct lp_transport *self, int peer)
{
    struct neighbour *neighbour = shm_of(self)->neighbour_of[peer];
    reclaim_up_to(shm_of(self), neighbour, neighbour->sent);
    lp_shm_region_close(&neighbour->segment);
    neighbour->in = NULL;
}

/* ---- Frames ---- */

static void wake(const struct neighbour *neighbour, atomic_bool *sleeps)
{
    if (atomic_load(sleeps) && atomic_exchange(sleeps, false))
        lp_shm_region_ring(&neighbour->segment);
}

static void reclaim(struct shm *shm, struct neighbour *neighbour)
{
    if (neighbour->reclaimed == neighbour->sent)
        return;
    uint64_t released = atomic_load(&neighbour->out->released);
    reclaim_up_to(shm, neighbour, LP_MIN(released, neighbour->sent));
}

static bool is_full(const struct neighbour *neighbour)
{
    return neighbour->sent - neighbour->reclaimed == CELLS;
}

static int find_pool_space(struct shm *shm, struct neighbour *receiver, size_t bytes)
{
    reclaim(shm, receiver);
    int offset = lp_pages_find(&shm->pages, bytes);
    if (offset != LP_NO_ROOM)
        return offset;
    for (int i = 0; i < shm->local_size; i++)
        reclaim(shm, &shm->neighbours[i]);
    return lp_pages_find(&shm->pages, bytes);
}

static lpcoll_result shm_acquire(struct lp_transport *self, int peer, size_t capacity, void **frame)
{
    struct shm *shm = shm_of(self);
    struct neighbour *neighbour = shm->neighbour_of[peer];
    if (is_full(neighbour))
        reclaim(shm, neighbour);
    if (is_full(neighbour))
        return LPCOLL_PENDING;

    if (capacity <= CELL_FRAME_BYTES) {
        shm->acquired_offset = IN_CELL;
        *frame = neighbour->out->cells[neighbour->sent % CELLS].frame;
        return LPCOLL_SUCCESS;
    }
    int offset = find_pool_space(shm, neighbour, capacity);
    if (offset == LP_NO_ROOM)
        return LPCOLL_PENDING;
    shm->acquired_offset = (uint32_t)offset;
    *frame = layout_of(&shm->segment)->pool + offset;
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_commit(struct lp_transport *self, int peer, size_t bytes)
{
    struct shm *shm = shm_of(self);
    struct neighbour *neighbour = shm->neighbour_of[peer];
    struct cell *cell = &neighbour->out->cells[neighbour->sent % CELLS];
    struct lp_extent *extent = &neighbour->extents[neighbour->sent % CELLS];
    *extent = (struct lp_extent){0};
    if (shm->acquired_offset != IN_CELL) {
        *extent = (struct lp_extent){shm->acquired_offset, (uint32_t)bytes};
        lp_pages_take(&shm->pages, *extent);
    }
    atomic_store_explicit(&cell->offset, shm->acquired_offset, memory_order_relaxed);
    atomic_store_explicit(&cell->bytes, (uint32_t)bytes, memory_order_relaxed);
    atomic_store(&cell->number, ++neighbour->sent);
    wake(neighbour, &neighbour->out->receiver_sleeps);
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_commit_iovec(struct lp_transport *self, int peer, size_t bytes,
                                      const struct lp_iovec *iovec)
{
    lp_copier_fill(&shm_of(self)->neighbour_of[peer]->copier, iovec);
    return shm_commit(self, peer, bytes);
}

static lpcoll_result shm_receive(struct lp_transport *self, int peer, const void **frame,
                                 size_t *bytes)
{
    struct neighbour *neighbour = shm_of(self)->neighbour_of[peer];
    struct cell *cell = &neighbour->in->cells[neighbour->received % CELLS];
    if (atomic_load(&cell->number) != neighbour->received + 1)
        return LPCOLL_PENDING;

    size_t offset = atomic_load_explicit(&cell->offset, memory_order_relaxed);
    size_t length = atomic_load_explicit(&cell->bytes, memory_order_relaxed);
    bool fits = offset == IN_CELL ? length <= CELL_FRAME_BYTES
                                  : offset % LP_PAGE_BYTES == 0 && offset + length <= LP_POOL_BYTES;
    if (!fits || length == 0 || length > LP_FRAME_MAX_BYTES)
        return lp_fail(LPCOLL_ERROR_PEER, peer,
                       "rank %d put an impossible frame in shared memory: %zu bytes at %zu", peer,
                       length, offset);
    *frame = offset == IN_CELL ? cell->frame : layout_of(&neighbour->segment)->pool + offset;
    *bytes = length;
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_release(struct lp_transport *self, int peer)
{
    struct neighbour *neighbour = shm_of(self)->neighbour_of[peer];
    atomic_store(&neighbour->in->released, ++neighbour->received);
    wake(neighbour, &neighbour->in->sender_sleeps);
    return LPCOLL_SUCCESS;
}

/* A committed frame is already where its peer will read it, and outlives this rank. */
static lpcoll_result shm_progress(struct lp_transport *self)
{
    (void)self;
    return LPCOLL_SUCCESS;
}

/* ---- Sleep ---- */

/* Asks for a ring from each neighbour whose release acquire() could be waiting for. */
static bool await_releases(struct shm *shm)
{
    bool pool_is_tight = lp_pages_find(&shm->pages, LP_FRAME_MAX_BYTES) == LP_NO_ROOM;
    bool any = false;
    for (int i = 0; i < shm->local_size; i++) {
        struct neighbour *neighbour = &shm->neighbours[i];
        if (is_full(neighbour) || (pool_is_tight && neighbour->reclaimed < neighbour->sent)) {
            atomic_store(&neighbour->out->sender_sleeps, true);
            any = true;
        }
    }
    return any;
}

static lpcoll_result shm_arm(struct lp_transport *self, int peer, struct pollfd *event)
{
    struct shm *shm = shm_of(self);
    *event = (struct pollfd){.fd = -1};
    if (peer != LP_SENDING)
        atomic_store(&shm->neighbour_of[peer]->in->receiver_sleeps, true);
    else if (!await_releases(shm))
        return LPCOLL_SUCCESS;
    shm->armed = true;
    *event = (struct pollfd){.fd = shm->segment.doorbell, .events = POLLIN};
    return LPCOLL_SUCCESS;
}

/* Reads first, so that a flag that is down already stays in the neighbour's cache. */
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
        struct neighbour *neighbour = &shm->neighbours[i];
        if (neighbour->in) {
            lower(&neighbour->in->receiver_sleeps);
            lower(&neighbour->out->sender_sleeps);
        }
    }
    lp_shm_region_clear(&shm->segment);
}

static void shm_describe(FILE *report)
{
    struct lp_shm_region segment;
    struct lp_shm_address address;
    if (lp_shm_region_create(segment_bytes(2), &segment, &address) != LPCOLL_SUCCESS) {
        fprintf(report, "unavailable: %s\n", lpcoll_last_error());
        return;
    }
    lp_shm_region_close(&segment);
    fprintf(report,
            "available: %d KiB a rank, and %zu KiB for each rank on its host; not in /dev/shm\n",
            LP_POOL_BYTES / 1024, sizeof(struct channel) / 1024);
}

const struct lp_transport_ops lp_transport_shm = {
    .name = "shm",
    .open = shm_open_transport,
    .offer = shm_offer,
    .connect = shm_connect,
    .withdraw = shm_withdraw,
    .close = shm_close,
    .acquire = shm_acquire,
    .commit = shm_commit,
    .commit_iovec = shm_commit_iovec,
    .receive = shm_receive,
    .release = shm_release,
    .progress = shm_progress,
    .arm = shm_arm,
    .disarm = shm_disarm,
    .describe = shm_describe,
};
