#include "sim/narrow_adder.h"

#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "codec/arith.h"

struct narrow_adder {
    struct lp_adder base;
    bool compensates;
    const struct lp_codec *codec; /* these two are those of the addition in hand */
    struct lp_tile tile;
    _Alignas(64) char term[LP_WIDE_TILE_BYTES];
    char negated[LP_WIDE_TILE_BYTES];
    char before[LP_WIDE_TILE_BYTES];
    char payload[LP_TILE_MAX_BYTES];
    char excess[LP_ACCUMULATOR_BYTES]; /* by how much each sum is too large, for Kahan's method */
};

static void round_to_format(struct narrow_adder *adder, const void *values, void *out)
{
    double ignored = 0;
    adder->tile.key = lp_hash(adder->tile.key, 1);
    size_t bytes = lp_codec_encode(adder->codec, &adder->tile, values, adder->payload, &ignored);
    lp_codec_decode(adder->codec, &adder->tile, adder->payload, bytes, NULL, out);
}

static void add_rounded(struct narrow_adder *adder, const void *a, const void *b, void *out)
{
    lp_combine(adder->tile.wide, LPCOLL_SUM, a, b, out, adder->tile.count);
    round_to_format(adder, out, out);
}

static void subtract_rounded(struct narrow_adder *adder, const void *a, const void *b, void *out)
{
    lp_divide(adder->tile.wide, b, -1, adder->negated, adder->tile.count);
    add_rounded(adder, a, adder->negated, out);
}

static void add(struct lp_adder *self, const struct lp_codec *codec, const struct lp_tile *tile,
                size_t offset, bool first, const void *left, const void *term, void *sum)
{
    struct narrow_adder *adder = (struct narrow_adder *)self;
    adder->codec = codec;
    adder->tile = *tile;
    size_t bytes = tile->count * lp_dtype_info(tile->wide)->size;
    char *excess = adder->excess + offset;
    if (first) {
        memset(excess, 0, bytes);
        if (left)
            round_to_format(adder, left, sum);
        else
            memset(sum, 0, bytes);
    }
    round_to_format(adder, term, adder->term);
    if (!adder->compensates) {
        add_rounded(adder, sum, adder->term, sum);
        return;
    }
    memcpy(adder->before, sum, bytes);
    subtract_rounded(adder, adder->term, excess, adder->term);
    add_rounded(adder, sum, adder->term, sum);
    subtract_rounded(adder, sum, adder->before, excess);
    subtract_rounded(adder, excess, adder->term, excess);
}

lpcoll_result lp_narrow_adder_create(const char *name, struct lp_adder **adder)
{
    *adder = NULL;
    if (lp_text_is(name, "wide"))
        return LPCOLL_SUCCESS;
    if (!lp_text_is(name, "low") && !lp_text_is(name, "kahan"))
        return lp_fail_argument("unknown accumulator \"%.40s\"; use wide, low or kahan", name);
    struct narrow_adder *made = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->base.add = add;
    made->compensates = lp_text_is(name, "kahan");
    *adder = &made->base;
    return LPCOLL_SUCCESS;
}
