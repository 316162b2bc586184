/* Float formats: eXmY, bf16, fp16 and OCP Microscaling, and the arithmetic of scale=aps. */
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/arith.h"
#include "codec/kernels/float_bits.h"
#include "codec/packed.h"

/* ---- Names and options ---- */

static void set_format(struct lp_codec *codec, int exponent_bits, int mantissa_bits)
{
    codec->width = 1 + exponent_bits + mantissa_bits;
    codec->mantissa_bits = mantissa_bits;
    codec->significant_bits = mantissa_bits + 1;
}

static bool match_bf16(const char *name, struct lp_codec *codec)
{
    if (strcmp(name, "bf16") != 0 && strcmp(name, "bfloat16") != 0)
        return false;
    strcpy(codec->name, "bf16");
    set_format(codec, 8, 7);
    codec->scaling = LP_SCALE_CLAMP;
    return true;
}

static bool match_minifloat(const char *name, struct lp_codec *codec)
{
    if (strcmp(name, "fp16") == 0 || strcmp(name, "float16") == 0 || strcmp(name, "half") == 0)
        name = "e5m10";
    if (*name++ != 'e')
        return false;
    int exponent_bits = lp_read_digits(&name);
    if (exponent_bits < 2 || exponent_bits > 8 || *name++ != 'm')
        return false;
    int mantissa_bits = lp_read_digits(&name);
    if (mantissa_bits < 0 || mantissa_bits > 23 || *name)
        return false;
    set_format(codec, exponent_bits, mantissa_bits);
    if (exponent_bits == 5 && mantissa_bits == 10)
        strcpy(codec->name, "fp16");
    return true;
}

static bool match_microscaling(const char *name, struct lp_codec *codec)
{
    if (strcmp(name, "mxfp8") == 0) {
        set_format(codec, 4, 3);
    } else if (strcmp(name, "mxfp4") == 0) {
        set_format(codec, 2, 1);
        codec->significant_bits = 3;
    } else {
        return false;
    }
    codec->scaling = LP_SCALE_MX;
    codec->block = 32;
    return true;
}

/* A dtype's name, such as float8_e4m3fn, does not say whether the values are to be scaled. */
static const struct lp_hint hints[] = {
    {"*e4m3fn*", "use e4m3, which scales each block, or e4m3:scale=none, a plain cast to e4m3fn"},
    {"f*e4m3*", "use e4m3, which scales each block, or e4m3:scale=none, a plain cast to e4m3fn"},
    {"f*e5m2*", "use e5m2, which scales each block, or e5m2:scale=none, a plain cast"},
    {"f*e[2-8]m[0-9]*", "name a float format by its eXmY alone, such as e2m1 or e3m2"},
    {"f*[pt]8",
     "that is ambiguous: use e4m3, which is more precise, or e5m2, which has more range"},
    {"f*[pt]6",
     "that is ambiguous: use e2m3, which is more precise, or e3m2, which has more range"},
    {"f*[pt]4", "that is ambiguous: use e2m1, or mxfp4 in OCP's blocks, or nvfp4 in NVIDIA's"},
    {0},
};

static const struct lp_option scale_option = {
    .key = "scale",
    .form = "scale=aps|none",
    .values = "block, aps or none",
    .field = LP_FIELD(scaling),
    .kind = LP_WORD,
    .most = LP_SCALE_NONE,
    .words =
        (const char *const[]){
            [LP_SCALE_BLOCK] = "block", [LP_SCALE_APS] = "aps", [LP_SCALE_NONE] = "none"},
};

static lpcoll_result complete_minifloat(struct lp_codec *codec)
{
    if (codec->scaling != LP_SCALE_BLOCK && (codec->block != LP_DEFAULT_BLOCK || codec->refine))
        return lp_fail_argument(
            "scale=%s has no scale per block, so it excludes block= and refine=",
            scale_option.words[codec->scaling]);
    if (codec->scaling != LP_SCALE_APS)
        codec->prepass = NULL;
    return LPCOLL_SUCCESS;
}

/* ---- Auto Precision Scaling ---- */

static int clamp_shift(int shift)
{
    return LP_MAX(-LP_MAX_SHIFT, LP_MIN(shift, LP_MAX_SHIFT));
}

/* Zero gets the lowest, so that it gives no infinite shift. */
static int ceiling_log2(double value)
{
    uint64_t bits = lp_double_bits(value);
    bool is_power_of_two = bits << 12 == 0;
    return (int)(bits >> 52 & 0x7ff) - 1023 + !is_power_of_two;
}

/* The largest with which no sum overflows the format. */
static int decide_shift(const struct lp_codec *codec, double largest, int terms)
{
    int exponent_bits = codec->width - 1 - codec->mantissa_bits;
    int bias = (1 << (exponent_bits - 1)) - 1;
    return clamp_shift(bias - ceiling_log2(largest * terms));
}

static const struct lp_prepass aps_prepass = {LPCOLL_MAX, lp_max_finite, decide_shift};

/* A stored payload can hold any shift. */
static struct lp_pass with_valid_shift(const struct lp_codec *codec, struct lp_pass pass)
{
    pass.shift = codec->scaling == LP_SCALE_APS ? clamp_shift(pass.shift) : 0;
    return pass;
}

/* ---- Passes ---- */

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
    struct lp_pass shifted = with_valid_shift(codec, *pass);
    return lp_packed_encode(codec, scale_bytes(codec), codec->kernels->minifloat_encode, &shifted,
                            values, payload, squared_error);
}

static size_t decode(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out)
{
    struct lp_pass shifted = with_valid_shift(codec, *pass);
    return lp_packed_decode(codec, scale_bytes(codec), codec->kernels->minifloat_decode, &shifted,
                            payload, bytes, addend, out);
}

static const struct lp_pass_coder pass_coder = {bound, encode, decode};

const struct lp_family lp_bf16_family = {
    .forms = "bf16",
    .match = match_bf16,
    .options = {&lp_rounding_option, &lp_seed_option, &lp_refine_option},
    .tile = &lp_refined_passes,
    .pass = &pass_coder,
    .gpu_family = LP_GPU_MINIFLOAT,
    .speed = {8e9, 13e9},
    .measured = {21e9, 23e9},
};

const struct lp_family lp_minifloat_family = {
    .forms = "fp16, e4m3, e5m2, eXmY (X from 2 to 8, Y from 0 to 23)",
    .match = match_minifloat,
    .hints = hints,
    .options = {&lp_block_option, &scale_option, &lp_rounding_option, &lp_seed_option,
                &lp_refine_option},
    .complete = complete_minifloat,
    .prepass = &aps_prepass,
    .tile = &lp_refined_passes,
    .pass = &pass_coder,
    .gpu_family = LP_GPU_MINIFLOAT,
    .speed = {8e9, 13e9},
    .measured = {17e9, 21e9},
};

const struct lp_family lp_microscaling_family = {
    .forms = "mxfp8, mxfp4",
    .match = match_microscaling,
    .options = {&lp_block_option, &lp_rounding_option, &lp_seed_option, &lp_refine_option},
    .tile = &lp_refined_passes,
    .pass = &pass_coder,
    .gpu_family = LP_GPU_MINIFLOAT,
    .speed = {8e9, 13e9},
    .measured = {13e9, 19e9},
};
