#include "codec/packed.h"

#include <assert.h>
#include <string.h>

#include "base/util.h"

/* Kernels take whole groups and may run past the last code. A tile that does not allow for that
 * goes through these padded copies. */
struct staging {
    float values[LP_TILE_VALUES];
    uint8_t codes[4 * LP_TILE_VALUES + LP_CODE_SLACK];
    uint8_t scales[2 * LP_TILE_VALUES / LP_GROUP];
};
static_assert(sizeof(struct staging) <= LP_PASS_SCRATCH_BYTES, "staging must fit the scratch");

struct layout {
    size_t codes, scales; /* bytes of each */
    size_t padded_count;
    bool staged;
};

static struct layout layout_of(const struct lp_codec *codec, size_t scale_bytes, size_t count)
{
    struct lp_packed_sizes sizes =
        lp_packed_sizes_of(codec->width, codec->block, scale_bytes, count);
    struct layout layout = {
        .codes = sizes.codes,
        .scales = sizes.scales,
        .padded_count = lp_round_up(count, LP_GROUP),
    };
    bool has_slack = layout.scales >= LP_CODE_SLACK || codec->width == 8 || codec->width == 16;
    layout.staged = layout.padded_count != count || !has_slack;
    return layout;
}

size_t lp_packed_bound(const struct lp_codec *codec, size_t scale_bytes, size_t count)
{
    struct layout layout = layout_of(codec, scale_bytes, count);
    return layout.codes + layout.scales;
}

size_t lp_packed_encode(const struct lp_codec *codec, size_t scale_bytes, lp_encode_kernel *kernel,
                        const struct lp_pass *pass, const float *values, uint8_t *payload,
                        double *squared_error)
{
    struct layout layout = layout_of(codec, scale_bytes, pass->count);
    struct staging *staging = pass->scratch;
    if (layout.staged) {
        struct lp_pass padded = *pass;
        padded.count = layout.padded_count;
        memcpy(staging->values, values, pass->count * sizeof(float));
        memset(staging->values + pass->count, 0, (padded.count - pass->count) * sizeof(float));
        *squared_error += kernel(codec, &padded, staging->values, staging->codes, staging->scales);
        memcpy(payload, staging->codes, layout.codes);
    } else {
        *squared_error += kernel(codec, pass, values, payload, staging->scales);
    }
    memcpy(payload + layout.codes, staging->scales, layout.scales);
    return layout.codes + layout.scales;
}

size_t lp_packed_decode(const struct lp_codec *codec, size_t scale_bytes, lp_decode_kernel *kernel,
                        const struct lp_pass *pass, const uint8_t *payload, size_t bytes,
                        const float *addend, float *out)
{
    struct layout layout = layout_of(codec, scale_bytes, pass->count);
    if (bytes < layout.codes + layout.scales)
        return 0;
    const uint8_t *scales = payload + layout.codes;
    if (layout.staged) {
        struct staging *staging = pass->scratch;
        struct lp_pass padded = *pass;
        padded.count = layout.padded_count;
        memcpy(staging->codes, payload, layout.codes);
        memset(staging->codes + layout.codes, 0,
               padded.count * codec->width / 8 + LP_CODE_SLACK - layout.codes);
        kernel(codec, &padded, staging->codes, scales, NULL, staging->values);
        lp_deliver(LPCOLL_FLOAT32, staging->values, addend, out, pass->count);
    } else {
        kernel(codec, pass, payload, scales, addend, out);
    }
    return layout.codes + layout.scales;
}
