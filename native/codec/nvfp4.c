/* nvfp4: NVIDIA's E2M1 with two levels of scales. Every pass carries its global scale, so a tile
 * decodes alone, whether that scale came from its own values or from a whole array's. */
#include "codec/nvfp4.h"

#include <string.h>

#include "codec/packed.h"

static bool match(const char *name, struct lp_codec *codec)
{
    codec->width = LP_NVFP4_WIDTH;
    codec->mantissa_bits = 1;
    codec->significant_bits = 3;
    codec->block = LP_GROUP;
    codec->uses_array_peak = true;
    return strcmp(name, "nvfp4") == 0;
}

static size_t bound(const struct lp_codec *codec, size_t count)
{
    return lp_packed_bound(codec, LP_NVFP4_SCALE_BYTES, count) + sizeof(float);
}

static size_t encode(const struct lp_codec *codec, const struct lp_pass *pass, const float *values,
                     uint8_t *payload, double *squared_error)
{
    struct lp_pass scaled = *pass;
    if (scaled.peak == 0)
        scaled.peak = (float)codec->kernels->max_finite(LPCOLL_FLOAT32, values, pass->count);
    size_t bytes = lp_packed_encode(codec, LP_NVFP4_SCALE_BYTES, codec->kernels->nvfp4_encode,
                                    &scaled, values, payload, squared_error);
    float global_scale = 1 / lp_nvfp4_factor(scaled.peak);
    memcpy(payload + bytes, &global_scale, sizeof global_scale);
    return bytes + sizeof global_scale;
}

static size_t decode(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out)
{
    size_t size = bound(codec, pass->count);
    if (bytes < size)
        return 0;
    struct lp_pass scaled = *pass;
    memcpy(&scaled.global_scale, payload + size - sizeof(float), sizeof(float));
    if (!lp_nvfp4_is_valid(scaled.global_scale))
        return 0;
    lp_packed_decode(codec, LP_NVFP4_SCALE_BYTES, codec->kernels->nvfp4_decode, &scaled, payload,
                     bytes, addend, out);
    return size;
}

const struct lp_family lp_nvfp4_family = {
    .forms = "nvfp4",
    .match = match,
    .options = {&lp_rounding_option, &lp_seed_option, &lp_refine_option},
    .tile = &lp_refined_passes,
    .pass = &(const struct lp_pass_coder){bound, encode, decode},
    .gpu_family = LP_GPU_NVFP4,
    .speed = {8e9, 13e9},
    .measured = {8.8e9, 19e9},
};
