/* A call: the caller's arguments, checked and resolved into what the engine runs. */
#ifndef LP_CALL_CALL_H
#define LP_CALL_CALL_H

#include "call/measures.h"
#include "call/segment.h"
#include "control/signature.h"
#include "schedule/cost.h"

enum lp_collective {
    LP_ALLREDUCE,
    LP_BARRIER,
    LP_REDUCE,
    LP_BROADCAST,
    LP_REDUCE_SCATTER,
    LP_ALLGATHER,
    LP_ALLTOALL,
    LP_GATHER,
    LP_SCATTER,
};

struct lp_call {
    struct lp_signature signature; /* its number is set when it starts to run */
    const struct lp_algorithm *algorithm;
    struct lp_reduce_spec spec;
    int root; /* 0 if the collective has none */
    struct lp_segment *segments;
    size_t segment_count;
    uint64_t values;
    uint64_t nonce;               /* as in lp_context */
    bool sliced;                  /* a shard is one rank's slice of every array */
    size_t segments_per_shard;    /* if it is sliced */
    bool uneven;                  /* a segment's count is known only to the two ranks at its ends */
    bool coded, lossy, has_bases; /* in any segment */
    unsigned prepass_ops;         /* a bit for the op of each pre-pass, on this rank or another */
    size_t window_tiles;          /* the least that its window holds, once the ranks have agreed */
    bool measuring;
    const struct lp_segment *rider; /* the last one, or NULL; see lp_arguments */
    struct lp_measures *measures;   /* as in lp_arguments; an exchange keeps its own */
    /* NULL for the host's arrays. With it, only cuda/ may touch the segments' memory. */
    struct lp_device_op *device_op;
};

/* What a call takes from its communicator. */
struct lp_context {
    int rank;
    const struct lp_topology *topology;
    const struct lp_model *model;
    const struct lp_codec *codec;         /* NULL for exact */
    const struct lp_algorithm *algorithm; /* NULL for auto */
    /* If not 0, selects the random numbers in place of the call's number. With it, a run that is
     * resumed on a new communicator rounds as it would have on the old one. */
    uint64_t nonce;
};

struct lp_arguments {
    enum lp_collective collective;
    const lpcoll_array *arrays;
    size_t array_count; /* 1 for an all-to-all */
    lpcoll_op op;
    const char *algorithm;
    int root;
    const uint64_t *send_counts, *recv_counts;
    /* Where each slice is, by array and then by rank, if an array's do not follow each other. */
    void *const *input_slices, *const *output_slices;
    /* With either, their counts, if those differ by rank. All ranks pass the same. A residual has
     * its array's slices end to end in any case. */
    const uint64_t *slice_counts;
    struct lp_device_op *device_op;
    struct lp_measures *measures; /* NULL, or one for each array, which the call adds to */
    /* The last array is a few exact values that are all-reduced on the way, also in a
     * reduce-scatter. It has no say in the algorithm, the shards or the error estimate, so the
     * others keep their bits. */
    bool has_rider;
    /* Of a broadcast: NULL, or for each array NULL or the earlier values that all ranks hold. */
    const void *const *bases;
    uint64_t keys; /* 0, or a hash of the arrays' names and ties, for the ranks to compare */
};

static inline bool lp_is_measured(const struct lp_call *call, const struct lp_segment *segment)
{
    return call->measuring && !segment->codec.lossless;
}

/* Its partial sums carry sketches. With fewer ranks, errors cannot add up to twice the estimate. */
static inline bool lp_is_sketched(const struct lp_call *call)
{
    return call->lossy && call->spec.reduces && call->spec.size >= 4;
}

/* What a finished sum is divided by. */
double lp_final_divisor(const struct lp_call *call, const struct lp_segment *segment);

size_t lp_call_segment_count(const struct lp_arguments *arguments, int size);

/* `segments` has room for that many, and must outlive the call. */
lpcoll_result lp_call_init(struct lp_call *call, struct lp_segment *segments,
                           const struct lp_arguments *arguments, const struct lp_context *context);

#endif
