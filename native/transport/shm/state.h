/* What the shared-memory transport keeps, in its region and in private.
 *
 * A rank writes frames into its own region and peers read them there. The region holds a pool
 * that serves all peers, then one channel for each. A channel is a queue of cells; a small frame
 * sits in its cell, and the cell of a larger one points into the pool. With independent peers, an
 * overflow buffer for each follows the channels. It takes memory only as far as it has been used.
 */
#ifndef LP_TRANSPORT_SHM_STATE_H
#define LP_TRANSPORT_SHM_STATE_H

#include "transport/pages.h"
#include "transport/shm/copier.h"
#include "transport/shm/handshake.h"
#include "transport/shm/reference.h"

enum {
    CELLS = 15,
    CELL_FRAME_BYTES = 240,
    OVERFLOW_BYTES = LP_FRAME_PAGES * LP_PAGE_BYTES,
    LINE_BYTES = 64,
    LINE_PAIR = 2 * LINE_BYTES, /* processors fetch cache lines in pairs */
};

/* In place of an offset in the pool. */
enum { IN_CELL = LP_POOL_BYTES, IN_OVERFLOW };

struct cell {
    _Atomic uint64_t number; /* of the frame, from 1; written last */
    _Atomic uint32_t offset;
    _Atomic uint32_t bytes;
    union {
        unsigned char frame[CELL_FRAME_BYTES];
        struct lp_reference reference; /* unless the frame is in the cell */
    };
};

struct channel {
    _Alignas(LINE_PAIR) _Atomic uint64_t released; /* frames that the receiver is done with */
    _Atomic float read_costs[CELLS];               /* of those, as lp_copier_learn() takes them */
    _Alignas(LINE_PAIR) atomic_bool receiver_sleeps;
    atomic_bool sender_sleeps;
    _Atomic uint8_t votes; /* of the sender's copier */
    _Alignas(LINE_PAIR) struct cell cells[CELLS];
};

struct layout {
    unsigned char pool[LP_POOL_BYTES];
    struct channel channels[]; /* by the receiver's place among the host's ranks */
};

_Static_assert(sizeof(struct channel) == LP_PAGE_BYTES, "a channel fills one page");
_Static_assert(64 * (sizeof(struct layout) + 65 * sizeof(struct channel)) <= 64000000,
               "64 ranks fit in 64 MB");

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
    uint64_t settled;    /* no earlier frame refers to this process's memory any more */
    uint64_t referring;  /* nor does this one, or a later one */
    uint64_t received;
    float read_costs[CELLS]; /* of the frames that it has yet to release */
    pid_t pid;               /* 0 if this rank is not to read its memory */
    bool cannot_read;        /* this rank's memory */
    size_t overflow_bytes;   /* allocated so far */
    struct lp_copier copier;
    struct lp_extent extents[CELLS]; /* the pool space behind each cell of `out`; may be empty */
    struct lp_copy_choice copies[CELLS];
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
    enum lp_cma cma;
    uint64_t cookie;
    bool may_refer; /* some frame, to this process's memory */
    bool armed;
};

static inline struct shm *shm_of(struct lp_transport *self)
{
    return (struct shm *)self;
}

static inline struct layout *layout_of(const struct lp_shm_region *region)
{
    return region->memory;
}

static inline size_t layout_bytes(int local_size)
{
    return sizeof(struct layout) + (size_t)local_size * sizeof(struct channel);
}

/* In a sender's region, by the receiver's place on the host. */
static inline size_t overflow_offset(const struct shm *shm, ptrdiff_t place)
{
    return layout_bytes(shm->local_size) + (size_t)place * OVERFLOW_BYTES;
}

static inline size_t region_bytes(const struct shm *shm)
{
    return overflow_offset(shm, shm->independent_peers ? shm->local_size : 0);
}

#endif
