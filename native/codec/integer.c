/* int2 to int16: symmetric integers, with a bfloat16 step per block. */
#include <string.h>

#include "codec/packed.h"

static bool match(const char *name, struct lp_codec *codec)
{
    if (strncmp(name, "int", 3) != 0)
        return false;
    name += 3;
    int width = lp_read_digits(&name);
    if (*name || width < 2 || width > 16)
        return false;
    codec->width = width;
    codec->significant_bits = width - 1;
    return true;
}

static size_t bound(const struct lp_codec *codec, size_t count)
{
    return lp_packed_bound(codec, LP_INTEGER_SCALE_BYTES, count);
}

static size_t encode(const struct lp_codec *codec, const struct lp_pass *pass, const float *values,
                     uint8_t *payload, double *squared_error)
{
    return lp_packed_encode(codec, LP_INTEGER_SCALE_BYTES, codec->kernels->integer_encode, pass,
                            values, payload, squared_error);
}

static size_t decode(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out)
{
    return lp_packed_decode(codec, LP_INTEGER_SCALE_BYTES, codec->kernels->integer_decode, pass,
                            payload, bytes, addend, out);
}

static const struct lp_pass_coder pass_coder = {bound, encode, decode};

const struct lp_family lp_integer_family = {
    .forms = "int2 to int16",
    .match = match,
    .options = {&lp_block_option, &lp_rounding_option, &lp_seed_option, &lp_refine_option},
    .tile = &lp_refined_passes,
    .pass = &pass_coder,
    .gpu_family = LP_GPU_INTEGER,
    .speed = {13e9, 15e9},
    .measured = {24e9, 22e9},
};
