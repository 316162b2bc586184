/* A segment: one array of a call, or one slice of it, with the codec that applies to it. */
#ifndef LP_CALL_SEGMENT_H
#define LP_CALL_SEGMENT_H

#include "codec/codec.h"

/* It is counted in values, of which a complex element has two. */
struct lp_segment {
    const char *input; /* each of these three may be NULL, if the schedule does not use it */
    char *output;
    float *residual;
    const char *base; /* NULL, or the earlier values from which only the difference travels */
    uint64_t count;
    lpcoll_dtype dtype, value, wide; /* as in lp_dtype_info; plain bits if they are only moved */
    size_t value_bytes, wide_bytes;
    struct lp_codec codec;
    /* For avg, inputs are divided by this power of two first, so that no sum overflows. */
    double headroom;
    int shift;     /* from the codec's pre-pass, once the ranks have agreed */
    uint64_t salt; /* tells its random numbers from the other segments'; the same at both ends */
    size_t array;  /* which of the call's arrays it is, or is a slice of */
    /* Where it starts when the call's segments are laid end to end. */
    uint64_t first_value, first_tile;
};

/* Its codec only shortens the bytes that `exact` would send, and has no part in the arithmetic. */
static inline bool lp_is_compressed(const struct lp_segment *segment)
{
    return segment->codec.coded && segment->codec.lossless;
}

/* What a collective does with its arrays. */
struct lp_reduce_spec {
    bool reduces;
    lpcoll_op op;                         /* LPCOLL_SUM if it does not reduce */
    int size;                             /* ranks */
    const struct lp_codec *default_codec; /* NULL for exact */
};

/* NULL if `op` is not one of the enum. */
const char *lp_op_name(lpcoll_op op);

/* Checks what holds for any buffer of `count` elements. */
lpcoll_result lp_check_buffer(const void *buffer, uint64_t count, lpcoll_dtype dtype,
                              const char *what);

/* Sets all but the salt and the positions. The array is one of `slices` equal slices, whose total
 * size decides whether a default codec applies. */
lpcoll_result lp_segment_init(struct lp_segment *segment, const lpcoll_array *array,
                              uint64_t slices, const struct lp_reduce_spec *spec);

#endif
