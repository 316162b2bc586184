/* exact: the values themselves. Callers that see that it is not coded may copy them directly. */
#include "base/dtype.h"
#include "codec/family.h"

static size_t bound(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    (void)codec;
    return count * lp_dtype_info(wide)->size;
}

static size_t encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                     uint8_t *payload, double *squared_error)
{
    (void)squared_error;
    lp_deliver(tile->wide, values, NULL, payload, tile->count);
    return bound(codec, tile->wide, tile->count);
}

static bool decode(const struct lp_codec *codec, const struct lp_tile *tile, const uint8_t *payload,
                   size_t bytes, const void *addend, void *out)
{
    if (bytes != bound(codec, tile->wide, tile->count))
        return false;
    lp_deliver(tile->wide, payload, addend, out, tile->count);
    return true;
}

static const struct lp_tile_coder verbatim = {.bound = bound, .encode = encode, .decode = decode};

static const struct lp_hint hints[] = {
    {"none", "use exact for no compression"},
    {"auto", "auto follows gradients from step to step, so it is only the codec= of the training "
             "adapters, such as lpcoll.torch.compress, and of LPCOLL_COMPRESS; here, name one "
             "such as adaptive:bits=8"},
    {"f*32", "use exact to send values as they are"},
    {0},
};

const struct lp_family lp_exact_family = {
    .forms = "exact",
    .name = "exact",
    .hints = hints,
    .lossless = true,
    .any_dtype = true,
    .any_op = true,
    .tile = &verbatim,
};

const struct lp_codec lp_exact_codec = {
    .name = "exact", .family = &lp_exact_family, .lossless = true};
