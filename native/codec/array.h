/* A whole array as a sequence of tiles, coded as by a single rank. */
#ifndef LP_CODEC_ARRAY_H
#define LP_CODEC_ARRAY_H

#include "base/util.h"
#include "codec/arith.h"
#include "codec/dealing.h"

struct lp_array_coder {
    struct lp_codec codec;
    const struct lp_dtype_info *dtype;
    lpcoll_dtype wide; /* its tiles' type: a lossless codec gets the values' own */
    size_t bytes;      /* of the array */
    size_t values;     /* its real values: two per complex element */
    size_t tiles;
    int shift;        /* from the codec's pre-pass */
    float peak;       /* as in lp_tile */
    const void *base; /* NULL, or the array's earlier values */
    /* These two are valid from open to close. */
    struct lp_array_buffers *buffers;
    uint64_t callers_mode;
};

static inline bool lp_overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes &&
           (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* Checks the arguments, and sets all that follows from them. */
lpcoll_result lp_array_describe(struct lp_array_coder *coder, uint64_t count, lpcoll_dtype dtype,
                                const char *codec);

static inline size_t lp_array_tile_values(const struct lp_array_coder *coder, size_t index)
{
    return LP_MIN(coder->values - index * LP_TILE_VALUES, (size_t)LP_TILE_VALUES);
}

/* Where a tile starts in an array that is not dealt, in bytes. */
static inline size_t lp_array_tile_offset(const struct lp_array_coder *coder, size_t index)
{
    return index * LP_TILE_VALUES * lp_dtype_info(coder->dtype->value)->size;
}

static inline struct lp_dealing lp_array_dealing(const struct lp_array_coder *coder, size_t index)
{
    return lp_dealing_for(&coder->codec, coder->values, index * LP_TILE_VALUES);
}

/* In the array's type. */
static inline size_t lp_array_tile_bytes(const struct lp_array_coder *coder, size_t index)
{
    return lp_array_tile_values(coder, index) * lp_dtype_info(coder->dtype->value)->size;
}

/* The functions below are for coded arrays. Open allocates and sets the float mode. `input` gives
 * the shift and the peak, and is NULL when decoding. */
lpcoll_result lp_array_open(struct lp_array_coder *coder, const void *input);
void lp_array_close(struct lp_array_coder *coder);

/* Returns the payload of tile `index` of `input`, which is valid until the next call. */
const void *lp_array_encode_tile(struct lp_array_coder *coder, const void *input, size_t index,
                                 size_t *bytes);

/* Whether lp_array_decode_tile would succeed. It is true if the family cannot tell. */
bool lp_array_check_tile(struct lp_array_coder *coder, const void *payload, size_t bytes,
                         size_t index, bool has_base);

/* Writes tile `index` of `output`. Returns false if the payload is malformed. */
bool lp_array_decode_tile(struct lp_array_coder *coder, const void *payload, size_t bytes,
                          size_t index, void *output);

/* Returns what the payload that lp_array_encode_tile has just returned decodes to, in the array's
 * type. It is valid as long as that. */
const void *lp_array_decoded_tile(struct lp_array_coder *coder, size_t bytes, size_t index);

#endif
