/* A family of codecs, such as int2 to int16: one row that says all that is true of them. */
#ifndef LP_CODEC_FAMILY_H
#define LP_CODEC_FAMILY_H

#include "codec/codec.h"
#include "codec/option.h"

/* Each row is defined in its codec's file. Of those that fit a string, the last one gets it. */
#define LP_FAMILIES(ROW)                                                                           \
    ROW(lp_exact_family)                                                                           \
    ROW(lp_lossless_family)                                                                        \
    ROW(lp_integer_family)                                                                         \
    ROW(lp_bf16_family)                                                                            \
    ROW(lp_minifloat_family)                                                                       \
    ROW(lp_microscaling_family)                                                                    \
    ROW(lp_nvfp4_family)                                                                           \
    ROW(lp_adaptive_family)                                                                        \
    ROW(lp_tolerance_family)                                                                       \
    ROW(lp_absolute_family)                                                                        \
    ROW(lp_topk_family)

enum { LP_MAX_OPTIONS = 8, LP_DEFAULT_BLOCK = 64 };

/* lp_codec_bound and its siblings, which codec.h specifies. */
struct lp_tile_coder {
    size_t (*bound)(const struct lp_codec *codec, lpcoll_dtype wide, size_t count);
    /* NULL if it is the bound. */
    size_t (*expected_bytes)(const struct lp_codec *codec, lpcoll_dtype wide, size_t count);
    size_t (*encode)(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                     uint8_t *payload, double *squared_error);
    bool (*decode)(const struct lp_codec *codec, const struct lp_tile *tile, const uint8_t *payload,
                   size_t bytes, const void *addend, void *out);
    /* Optional: whether decode would succeed, with or without a base. */
    bool (*check)(const struct lp_codec *codec, const struct lp_tile *tile, bool has_base,
                  const uint8_t *payload, size_t bytes);
};

/* Advice for names that match a shell pattern, and are no codec. */
struct lp_hint {
    const char *pattern, *advice;
};

/* Bytes of float32 a second on one core, from bench/codec_speed.sh. */
struct lp_speed {
    double encode, decode;
};

/* A row needs forms, a name or match, tile and speed. */
struct lp_family {
    const char *forms; /* its strings, for error messages */
    const char *name;
    /* In place of `name`, for several: sets what follows from one of them, or returns false. It
     * replaces an alias in codec->name. */
    bool (*match)(const char *name, struct lp_codec *codec);
    const struct lp_hint *hints; /* ends with an empty one */

    const struct lp_option *options[LP_MAX_OPTIONS]; /* in the order of canonical names */
    const struct lp_option *required;                /* one of those, which selects this row */
    /* Checks the options against each other, and sets what follows from them. */
    lpcoll_result (*complete)(struct lp_codec *codec);

    bool lossless;
    bool any_dtype;  /* if not, floats and complex numbers */
    bool any_op;     /* if not, sum and avg */
    bool takes_base; /* its tiles honour lp_tile.base */
    bool deals;      /* its tiles have equal budgets; its passes must honour lp_tile.runs */
    bool sparsifies; /* it drops most values, so no sum may be encoded: schedule/sparse.c */

    uint16_t payload_version; /* the least that holds its tiles as they are coded now; 0 for any */
    bool bounds_each_value;   /* its tolerance is an absolute one */

    const struct lp_prepass *prepass;
    const struct lp_tile_coder *tile;
    const struct lp_pass_coder *pass; /* for tile coders that build on passes.h */
    enum lp_gpu_family gpu_family;    /* without one, the CPU stands in */

    /* `auto` chooses by this, and the algorithm decides the bits. So it is the same on every
     * processor, and stays as it was when the family was released. */
    struct lp_speed speed;
    struct lp_speed measured; /* optional: that of today's kernels, for all else */
};

static inline struct lp_speed lp_family_speed(const struct lp_family *family)
{
    return family->measured.encode > 0 ? family->measured : family->speed;
}

#define LP_DECLARE_FAMILY(row) extern const struct lp_family row;
LP_FAMILIES(LP_DECLARE_FAMILY)

/* Ends with NULL. */
extern const struct lp_family *const lp_families[];

/* What the row expects, which lp_codec_expected_bytes caps at the bound. */
size_t lp_family_expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count);

/* out = addend + decoded, where `addend` may be NULL. */
void lp_deliver(lpcoll_dtype wide, const void *decoded, const void *addend, void *out,
                size_t count);

/* Reads a decimal number of one or two digits at *text and moves past it; -1 if there is none. */
int lp_read_digits(const char **text);

#endif
