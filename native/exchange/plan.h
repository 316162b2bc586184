/* A list of calls, and where each of their tiles lies in the buffers that travel.
 *
 * A tile travels in a slot: a report, then its record (call/message.h), padded to the largest that
 * its codec makes. So every size is known before any value is. A rank's chunk of the all-to-all, or
 * row of the all-gather, has the slots of one shard of each call in turn. */
#ifndef LP_EXCHANGE_PLAN_H
#define LP_EXCHANGE_PLAN_H

#include "cuda/kernels/job.h"
#include "exchange/exchanger.h"

enum { LP_SLOT_ALIGNMENT = 16 };

struct lp_exchange_slot {
    size_t offset, bytes; /* no bytes, no slot */
};

struct lp_planned_tile {
    struct lp_span span;
    struct lp_exchange_slot partial; /* in a chunk for the shard's owner */
    struct lp_exchange_slot result;  /* in the owner's row */
};

struct lp_planned_call {
    struct lp_call call;
    const struct lp_schedule *schedule;
    bool scatters, gathers; /* its partial sums travel; its results do */
    size_t *first_tile;     /* in the plan: by shard, and one past the last */
};

/* What the carrier of the bytes needs to know. */
struct lp_plan_sizes {
    /* By rank: what each other rank sends to it in the all-to-all. A rank's buffers hold the chunks
     * in the order of the ranks, with none for itself. */
    uint64_t *chunk_bytes;
    uint64_t send_bytes; /* all those chunks of this rank */
    uint64_t row_bytes;
    uint64_t *bytes_sent; /* by call: to other ranks, padding included */
    bool scatters, gathers;
};

struct lp_plan {
    struct lp_exchanger *exchanger;
    int device; /* or LP_EXCHANGE_HOST */
    struct lp_signature signature;
    struct lp_plan_sizes sizes;
    uint64_t *chunk_offsets; /* by rank, in what this rank sends */
    uint64_t row_padding;    /* at the end of this rank's row, which is as long as the longest */

    struct lp_planned_call *calls;
    size_t call_count;
    struct lp_planned_tile *tiles;
    size_t tile_count;
    struct lp_segment *segments;
    size_t *first_tiles;
};

/* The arrays are on `device`, where lp_exchange_admit() has admitted their codecs. Free the plan
 * even after a failure. */
lpcoll_result lp_plan_create(struct lp_exchanger *exchanger, const struct lp_arguments *calls,
                             size_t count, int device, struct lp_plan **plan);
void lp_plan_free(struct lp_plan *plan);

const struct lp_plan_sizes *lp_plan_sizes(const struct lp_plan *plan);

/* Equal on ranks whose plans fit together. */
const struct lp_signature *lp_plan_signature(const struct lp_plan *plan);
uint64_t lp_plan_hash(const struct lp_plan *plan);

/* Where a step of that role finds the tile from `sender`, in the buffer that its phase reads. */
struct lp_exchange_slot lp_plan_slot_from(const struct lp_plan *plan, enum lp_role role,
                                          const struct lp_planned_tile *tile, int sender);

/* Where the step puts the tile, in the buffer that its phase writes. */
struct lp_exchange_slot lp_plan_slot_for(const struct lp_plan *plan, const struct lp_step *step,
                                         const struct lp_planned_tile *tile);

#endif
