/* A call: the caller's arguments, checked and resolved into what the engine runs. */
#ifndef LP_ENGINE_CALL_H
#define LP_ENGINE_CALL_H

#include "codec/codec.h"
#include "control/signature.h"
#include "schedule/schedule.h"

/* One array. It is counted in values, of which a complex element has two. */
struct lp_segment {
    const char *input;
    char *output;
    float *residual; /* or NULL */
    uint64_t count;
    lpcoll_dtype dtype, value, wide; /* as in lp_dtype_info */
    size_t value_bytes, wide_bytes;
    struct lp_codec codec;
    /* For avg, inputs are divided by this power of two first, so that no sum overflows. */
    double headroom;
    int shift; /* scale=aps, once the ranks have agreed */
    /* Where it starts when the call's segments are laid end to end. */
    uint64_t first_value, first_tile;
};

struct lp_call {
    struct lp_signature signature; /* its number is set when it starts to run */
    const struct lp_algorithm *algorithm;
    lpcoll_op op;
    int size; /* ranks */
    struct lp_segment *segments;
    size_t segment_count;
    uint64_t values;
    bool lossy, aps; /* in any segment */
};

/* What a call falls back on. */
struct lp_defaults {
    struct lp_codec codec;
    const struct lp_algorithm *algorithm; /* NULL for auto */
    const struct lp_topology *topology;
};

/* The arguments of a collective. */
struct lp_arguments {
    const char *collective;
    const lpcoll_array *arrays;
    size_t array_count;
    lpcoll_op op;
    const char *algorithm;
};

/* `segments` has room for one per array, and must outlive the call. */
lpcoll_result lp_call_init(struct lp_call *call, struct lp_segment *segments,
                           const struct lp_arguments *arguments,
                           const struct lp_defaults *defaults);

void lp_call_clear_residuals(const struct lp_call *call);

#endif
