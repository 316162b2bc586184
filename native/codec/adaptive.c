/* adaptive: a width for each block, so that the bits go where the energy is. This file chooses the
 * level from which the widths follow, and lays out the pass: header, symbols, codes. */
#include "codec/adaptive.h"

#include <assert.h>
#include <string.h>

#include "base/util.h"
#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"

enum {
    SMALL_TILE = 256, /* below this many values, the headers come on top of bits= */
    BYTES_PER_WIDTH = LP_ADAPTIVE_BLOCK / 8,
    MAX_SYMBOL_WIDTH = 12,
    SCALES = 1 << (MAX_SYMBOL_WIDTH - 1),
    SCALE_BITS = 12,
    LEVEL_BITS = 28,
};

struct header {
    uint16_t limit;  /* the top half of a float32 whose other bits are all set */
    uint16_t scale;  /* top_scale in SCALE_BITS, below symbol_width */
    uint32_t widths; /* level in LEVEL_BITS, below least_width */
};

struct staging {
    float padded[LP_TILE_VALUES];
    float rotated[LP_TILE_VALUES];
    struct lp_adaptive_plan plan;
    uint8_t payload[sizeof(struct header) + 2 * LP_ADAPTIVE_BLOCKS + 2 * LP_TILE_VALUES +
                    4 * LP_CODE_SLACK];
};
static_assert(sizeof(struct staging) <= LP_PASS_SCRATCH_BYTES, "staging must fit the scratch");

static unsigned match(const char *name, struct lp_codec *codec)
{
    (void)codec;
    return strcmp(name, "adaptive") == 0 ? LP_OPTION_BITS | LP_OPTION_TOL | LP_OPTIONS_COMMON : 0;
}

static size_t bytes_for(const struct lp_codec *codec, size_t count)
{
    return (size_t)(codec->bits * (double)count / 8);
}

static size_t bound(const struct lp_codec *codec, size_t count)
{
    if (count >= SMALL_TILE)
        return bytes_for(codec, count);
    size_t generous =
        sizeof(struct header) + bytes_for(codec, lp_round_up(count, LP_ADAPTIVE_BLOCK));
    return LP_MIN(generous, bytes_for(codec, SMALL_TILE));
}

static size_t codes_offset(const struct lp_adaptive_plan *plan)
{
    return sizeof(struct header) + lp_divide_up(plan->count * plan->symbol_width, 8);
}

static size_t size_of(const struct lp_codec *codec, const struct lp_adaptive_plan *plan)
{
    return codes_offset(plan) + codec->kernels->adaptive_code_bytes(plan);
}

/* Starts the plan. Returns the values, padded to whole groups of blocks. */
static const float *survey(const struct lp_codec *codec, const struct lp_pass *pass,
                           const float *values)
{
    struct staging *staging = pass->scratch;
    size_t padded = lp_round_up(pass->count, LP_GROUP * LP_ADAPTIVE_BLOCK);
    if (padded != pass->count) {
        memcpy(staging->padded, values, pass->count * sizeof(float));
        memset(staging->padded + pass->count, 0, (padded - pass->count) * sizeof(float));
        values = staging->padded;
    }
    staging->plan.count = lp_divide_up(pass->count, LP_ADAPTIVE_BLOCK);
    codec->kernels->adaptive_survey(values, staging->rotated, &staging->plan);
    return values;
}

/* Rotating back can overshoot, and a 16-bit array must not overflow for that. A cut at the peak
 * would bias random rounding, so that is cut only where float16 or bfloat16 ends. */
static uint16_t limit_for(const struct lp_codec *codec, float peak)
{
    enum { FLOAT16_END = 0x477e, BFLOAT16_END = 0x7f7e };
    uint16_t limit = (uint16_t)(lp_float_bits(peak) >> 16);
    if (codec->rounding == LP_NEAREST)
        return limit;
    return peak <= 0x1p15F ? FLOAT16_END : LP_MAX(limit, BFLOAT16_END);
}

/* Carries out the plan, into the staging's payload. Returns the squared error. */
static double write_pass(const struct lp_codec *codec, const struct lp_pass *pass,
                         const float *values)
{
    struct staging *staging = pass->scratch;
    const struct lp_adaptive_plan *plan = &staging->plan;
    struct header header = {
        .limit = limit_for(codec, plan->limit),
        .scale = (uint16_t)(plan->top_scale | plan->symbol_width << SCALE_BITS),
        .widths = (uint32_t)(plan->level | plan->least_width << LEVEL_BITS),
    };
    memcpy(staging->payload, &header, sizeof header);
    codec->kernels->pack(plan->symbols, plan->count, plan->symbol_width,
                         staging->payload + sizeof header);
    return codec->kernels->adaptive_encode(plan, codec->rounding, pass->noise, values,
                                           staging->rotated, staging->payload + codes_offset(plan));
}

struct probe {
    int64_t level, size;
};

static struct probe probe_at(const struct lp_codec *codec, struct lp_adaptive_plan *plan,
                             int64_t level)
{
    plan->level = (int32_t)level;
    return (struct probe){level, (int64_t)size_of(codec, plan)};
}

/* Sets a level at which the pass comes as close to `budget` bytes as it can, and no further. */
static void fit_size(const struct lp_codec *codec, struct lp_adaptive_plan *plan, int64_t budget)
{
    enum { MAX_SECANTS = 10 };
    budget -= (budget - (int64_t)codes_offset(plan)) % BYTES_PER_WIDTH;
    /* Optimizers such as Adam scale quiet parameters up, so those keep half the mean width. */
    plan->least_width = (int32_t)(codec->bits / 2 + 0.5);
    int64_t last_rank = LP_LEVELS_PER_SCALE / 2 << plan->symbol_width;
    struct probe low = probe_at(codec, plan, plan->least_width * LP_LEVELS_PER_BIT);
    struct probe high =
        probe_at(codec, plan, LP_ADAPTIVE_MAX_WIDTH * LP_LEVELS_PER_BIT + last_rank);
    if (high.size <= budget)
        return;
    /* The size is nearly linear in the level, so secants find it sooner than halving does. */
    struct probe older = high, newer = low;
    for (int step = 0; low.size < budget && high.level - low.level > 1; step++) {
        int64_t level = low.level, rise = newer.size - older.size;
        if (rise != 0 && step < MAX_SECANTS)
            level = newer.level + (budget - newer.size) * (newer.level - older.level) / rise;
        if (level <= low.level || level >= high.level)
            level = (low.level + high.level) / 2;
        older = newer;
        newer = probe_at(codec, plan, level);
        *(newer.size <= budget ? &low : &high) = newer;
    }
    plan->level = (int32_t)low.level;
}

static size_t encode(const struct lp_codec *codec, const struct lp_pass *pass, const float *values,
                     uint8_t *payload, double *squared_error)
{
    struct staging *staging = pass->scratch;
    values = survey(codec, pass, values);
    fit_size(codec, &staging->plan, (int64_t)bound(codec, pass->count));
    *squared_error += write_pass(codec, pass, values);
    size_t size = size_of(codec, &staging->plan);
    memcpy(payload, staging->payload, size);
    return size;
}

/* For each depth below the top scale, the sum of the squared scales of the blocks there. */
struct spectrum {
    double energy[SCALES];
    int depths;
};

/* The squared error to expect if `scales` is the level in whole scales and no width is capped. */
static double expected_error(const struct spectrum *spectrum, int scales, int least_width)
{
    double sum = 0;
    for (int depth = 0; depth < spectrum->depths; depth++) {
        int width = LP_MAX((scales - depth) / LP_SCALES_PER_OCTAVE, least_width);
        sum += spectrum->energy[depth] * lp_double_power(2 - 2 * width);
    }
    return sum * LP_ADAPTIVE_BLOCK / 12; /* a uniform error has a variance of step^2 / 12 */
}

/* Sets the lowest level at which the squared error is expected to be within `goal`. */
static void fit_error(struct lp_adaptive_plan *plan, double goal)
{
    enum { WIDEST_GOAL = 64 };
    struct spectrum spectrum;
    spectrum.depths = (1 << plan->symbol_width) / 2;
    memset(spectrum.energy, 0, (size_t)spectrum.depths * sizeof *spectrum.energy);
    for (size_t i = 0; i < plan->count; i++) {
        if (plan->symbols[i] <= LP_SYMBOL_NAN)
            continue;
        int depth = plan->symbols[i] / 2 - 1;
        double scale = lp_float_from((uint32_t)(plan->top_scale - depth) << LP_SCALE_SHIFT);
        spectrum.energy[depth] += scale * scale;
    }
    int too_low = -1, fits = WIDEST_GOAL * LP_SCALES_PER_OCTAVE;
    while (fits - too_low > 1) {
        int middle = too_low + (fits - too_low) / 2;
        if (expected_error(&spectrum, middle, plan->least_width) <= goal)
            fits = middle;
        else
            too_low = middle;
    }
    plan->level = (fits + 1) * LP_LEVELS_PER_SCALE - 1;
}

struct lp_adaptive_attempt lp_adaptive_attempt(const struct lp_codec *codec,
                                               const struct lp_pass *pass, const float *values,
                                               double goal, int least_width)
{
    struct staging *staging = pass->scratch;
    values = survey(codec, pass, values);
    staging->plan.least_width = least_width;
    fit_error(&staging->plan, goal);
    write_pass(codec, pass, values);
    return (struct lp_adaptive_attempt){
        .payload = staging->payload,
        .bytes = size_of(codec, &staging->plan),
        .is_capped = staging->plan.level / LP_LEVELS_PER_BIT > LP_ADAPTIVE_MAX_WIDTH,
    };
}

/* Reads the header and the symbols. Returns false if they are malformed or cut short. */
static bool read_plan(const struct lp_codec *codec, const struct lp_pass *pass,
                      const uint8_t *payload, size_t bytes)
{
    struct staging *staging = pass->scratch;
    struct lp_adaptive_plan *plan = &staging->plan;
    struct header header;
    if (bytes < sizeof header)
        return false;
    memcpy(&header, payload, sizeof header);
    plan->count = lp_divide_up(pass->count, LP_ADAPTIVE_BLOCK);
    plan->limit = lp_float_from((uint32_t)header.limit << 16 | 0xffff);
    plan->top_scale = header.scale & ((1 << SCALE_BITS) - 1);
    plan->symbol_width = header.scale >> SCALE_BITS;
    plan->level = (int32_t)(header.widths & ((1U << LEVEL_BITS) - 1));
    plan->least_width = (int32_t)(header.widths >> LEVEL_BITS);
    if (header.limit > LP_FLOAT_MAX >> 16 || plan->top_scale > LP_FLOAT_MAX >> LP_SCALE_SHIFT ||
        plan->symbol_width > MAX_SYMBOL_WIDTH || bytes < codes_offset(plan))
        return false;

    /* The kernels read past the last code, so they get a copy. */
    memcpy(staging->payload, payload + sizeof header, codes_offset(plan) - sizeof header);
    codec->kernels->unpack(staging->payload, plan->count, plan->symbol_width, plan->symbols);
    memset(plan->symbols + plan->count, 0,
           (lp_round_up(plan->count, LP_GROUP) - plan->count) * sizeof *plan->symbols);
    return true;
}

static size_t decode(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out)
{
    struct staging *staging = pass->scratch;
    const struct lp_adaptive_plan *plan = &staging->plan;
    if (!read_plan(codec, pass, payload, bytes))
        return 0;
    size_t size = size_of(codec, plan);
    if (size > bytes)
        return 0;
    memcpy(staging->payload, payload + codes_offset(plan), size - codes_offset(plan));
    bool is_ragged = pass->count % LP_ADAPTIVE_BLOCK != 0;
    codec->kernels->adaptive_decode(plan, codec->rounding, pass->noise, staging->payload,
                                    is_ragged ? NULL : addend, is_ragged ? staging->padded : out);
    if (is_ragged)
        lp_deliver(LPCOLL_FLOAT32, staging->padded, addend, out, pass->count);
    return size;
}

const struct lp_family lp_adaptive_family = {"adaptive:bits=B (B from 2 to 12), adaptive:tol=T",
                                             match, bound, encode, decode};
