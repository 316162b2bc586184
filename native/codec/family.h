/* A family of lossy codecs, such as int2 to int16. Each is one file, and one row in parse.c.
 *
 * A family codes one pass over float32 values. tile.c adds float64 and refinement on top. */
#ifndef LP_CODEC_FAMILY_H
#define LP_CODEC_FAMILY_H

#include "base/util.h"
#include "codec/codec.h"

/* The options that a name takes, as bits. */
enum {
    LP_OPTION_BITS = 1 << 0,
    LP_OPTION_TOL = 1 << 1,
    LP_OPTION_BLOCK = 1 << 2,
    LP_OPTION_SCALE = 1 << 3,
    LP_OPTION_ROUNDING = 1 << 4,
    LP_OPTION_SEED = 1 << 5,
    LP_OPTION_REFINE = 1 << 6,
    LP_OPTIONS_COMMON = LP_OPTION_ROUNDING | LP_OPTION_SEED | LP_OPTION_REFINE,
};

enum {
    LP_PASS_SCRATCH_BYTES = 3 * 4 * LP_TILE_VALUES,
    /* Kernels count the error in their padding too, so that of a shorter tile is measured. */
    LP_SHORT_TILE = 64,
};

struct lp_pass {
    size_t count;
    uint64_t noise; /* the key of its random numbers */
    int shift;      /* as in lp_tile */
    void *scratch;  /* LP_PASS_SCRATCH_BYTES on a cache line */
};

/* The noise of pass number `index` of the tile with this key. */
static inline LP_PORTABLE uint64_t lp_pass_noise(uint64_t seed, uint64_t key, int index)
{
    return lp_hash(lp_hash(lp_hash(0, seed), key), (uint64_t)index);
}

struct lp_family {
    const char *forms; /* its names, for error messages */
    /* Returns the options that `name` takes and sets their defaults, or 0 for another's name. */
    unsigned (*match)(const char *name, struct lp_codec *codec);
    size_t (*bound)(const struct lp_codec *codec, size_t count);
    /* Returns the bytes written, and adds to *squared_error. */
    size_t (*encode)(const struct lp_codec *codec, const struct lp_pass *pass, const float *values,
                     uint8_t *payload, double *squared_error);
    /* Returns how many of `bytes` the pass takes, or 0 if they do not hold a valid one. */
    size_t (*decode)(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out);
};

extern const struct lp_family lp_integer_family, lp_minifloat_family, lp_adaptive_family;

extern const struct lp_prepass lp_aps_prepass;

/* out = addend + decoded, where `addend` may be NULL. */
void lp_deliver(lpcoll_dtype wide, const void *decoded, const void *addend, void *out,
                size_t count);

/* Reads a decimal number of one or two digits at *text and moves past it; -1 if there is none. */
int lp_read_digits(const char **text);

#endif
