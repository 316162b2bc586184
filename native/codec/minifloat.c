/* Float formats: eXmY, bf16, fp16 and OCP Microscaling, and the arithmetic of scale=aps. */
#include <string.h>

#include "base/util.h"
#include "codec/arith.h"
#include "codec/kernels/float_bits.h"
#include "codec/packed.h"

static const struct {
    const char *name;
    int exponent_bits, mantissa_bits;
    enum lp_scaling scaling;
    uint32_t block;
    unsigned options;
} named_formats[] = {
    {"bf16", 8, 7, LP_SCALE_CLAMP, 64, 0},
    {"fp16", 5, 10, LP_SCALE_BLOCK, 64, LP_OPTION_BLOCK | LP_OPTION_SCALE},
    {"mxfp8", 4, 3, LP_SCALE_MX, 32, LP_OPTION_BLOCK},
    {"mxfp4", 2, 1, LP_SCALE_MX, 32, LP_OPTION_BLOCK},
};

static void set_format(struct lp_codec *codec, int exponent_bits, int mantissa_bits)
{
    codec->width = 1 + exponent_bits + mantissa_bits;
    codec->mantissa_bits = mantissa_bits;
}

static unsigned match(const char *name, struct lp_codec *codec)
{
    for (size_t i = 0; i < LP_LENGTH(named_formats); i++) {
        if (strcmp(name, named_formats[i].name) == 0) {
            set_format(codec, named_formats[i].exponent_bits, named_formats[i].mantissa_bits);
            codec->scaling = named_formats[i].scaling;
            codec->block = named_formats[i].block;
            return named_formats[i].options | LP_OPTIONS_COMMON;
        }
    }
    if (*name++ != 'e')
        return 0;
    int exponent_bits = lp_read_digits(&name);
    if (exponent_bits < 2 || exponent_bits > 8 || *name++ != 'm')
        return 0;
    int mantissa_bits = lp_read_digits(&name);
    if (mantissa_bits < 0 || mantissa_bits > 23 || *name)
        return 0;
    set_format(codec, exponent_bits, mantissa_bits);
    if (exponent_bits == 5 && mantissa_bits == 10)
        strcpy(codec->name, "fp16");
    return LP_OPTION_BLOCK | LP_OPTION_SCALE | LP_OPTIONS_COMMON;
}

static size_t scale_bytes(const struct lp_codec *codec)
{
    return codec->scaling == LP_SCALE_BLOCK || codec->scaling == LP_SCALE_MX;
}

static size_t bound(const struct lp_codec *codec, size_t count)
{
    return lp_packed_bound(codec, scale_bytes(codec), count);
}

static size_t encode(const struct lp_codec *codec, const struct lp_pass *pass, const float *values,
                     uint8_t *payload, double *squared_error)
{
    return lp_packed_encode(codec, scale_bytes(codec), codec->kernels->minifloat_encode, pass,
                            values, payload, squared_error);
}

static size_t decode(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out)
{
    return lp_packed_decode(codec, scale_bytes(codec), codec->kernels->minifloat_decode, pass,
                            payload, bytes, addend, out);
}

const struct lp_family lp_minifloat_family = {
    "bf16, fp16, e4m3, e5m2, eXmY (X from 2 to 8, Y from 0 to 23), mxfp8, mxfp4", match, bound,
    encode, decode};

int32_t lp_aps_exponent(double largest, int terms)
{
    /* Zero gets the lowest exponent, so it neither wins the maximum nor gives an infinite shift. */
    uint64_t bits = lp_double_bits(largest * terms);
    bool is_power_of_two = bits << 12 == 0;
    return (int32_t)(bits >> 52 & 0x7ff) - 1023 + !is_power_of_two;
}

int lp_aps_shift(const struct lp_codec *codec, int32_t exponent)
{
    int exponent_bits = codec->width - 1 - codec->mantissa_bits;
    int64_t shift = (1 << (exponent_bits - 1)) - 1 - (int64_t)exponent;
    return (int)LP_MAX(-LP_MAX_SHIFT, LP_MIN(shift, LP_MAX_SHIFT));
}

static int decide_shift(const struct lp_codec *codec, double largest, int terms)
{
    return lp_aps_shift(codec, lp_aps_exponent(largest, terms));
}

const struct lp_prepass lp_aps_prepass = {LPCOLL_MAX, lp_max_finite, decide_shift};
