/* adaptive: a width for each block, so that the bits go where the energy is. A pass is a header,
 * the blocks' symbols, and their codes. */
#include "codec/adaptive.h"

#include <assert.h>
#include <string.h>

#include "base/util.h"
#include "codec/adaptive_plan.h"
#include "codec/dealing.h"

enum {
    RUNS_AHEAD = 8, /* how far ahead of itself the decoder prefetches */
    SCALES = 1 << (LP_MAX_SYMBOL_WIDTH - 1),
    MAX_SYMBOL_BYTES = LP_ADAPTIVE_BLOCKS * LP_MAX_SYMBOL_WIDTH / 8,
};

struct staging {
    float padded[LP_TILE_VALUES];
    float rotated[LP_TILE_VALUES];
    int32_t symbols[LP_ADAPTIVE_BLOCKS], priorities[LP_ADAPTIVE_BLOCKS];
    struct lp_adaptive_plan plan;
    struct lp_run_table runs[2];                 /* of values that lie in one stretch */
    const void *const *values, *const *upcoming; /* from the survey to the encoding */
    /* Kernels run past the last symbol, so they get a copy. */
    uint8_t packed_symbols[MAX_SYMBOL_BYTES + LP_CODE_SLACK];
    uint8_t attempt[sizeof(struct lp_adaptive_header) + MAX_SYMBOL_BYTES +
                    LP_TILE_VALUES * LP_ADAPTIVE_MAX_WIDTH / 8];
};
static_assert(sizeof(struct staging) <= LP_PASS_SCRATCH_BYTES, "staging must fit the scratch");

static lpcoll_result complete(struct lp_codec *codec)
{
    codec->significant_bits = (int)codec->bits - 1;
    /* There the gain would add over a tenth to the squared error, which pays only in a sum. */
    codec->bias = codec->bits < 3 ? LP_BIAS_KEPT : LP_BIAS_BY_FORMAT;
    if (codec->result_bits == codec->bits)
        codec->result_bits = 0;
    return LPCOLL_SUCCESS;
}

static size_t bound(const struct lp_codec *codec, size_t count)
{
    return lp_adaptive_bound(LP_MAX(codec->bits, codec->result_bits), count);
}

static const void *const *runs_of(const float *values, struct lp_run_table *runs)
{
    lp_dealing_find_runs((struct lp_dealing){0}, values, sizeof *values, runs);
    return runs->at;
}

/* Starts the plan, on the values padded to whole groups of blocks. */
static void survey(const struct lp_codec *codec, const struct lp_pass *pass, const float *values)
{
    struct staging *staging = pass->scratch;
    size_t padded = lp_round_up(pass->count, LP_GROUP * LP_ADAPTIVE_BLOCK);
    if (padded != pass->count) {
        memcpy(staging->padded, values, pass->count * sizeof(float));
        memset(staging->padded + pass->count, 0, (padded - pass->count) * sizeof(float));
        values = staging->padded;
    }
    staging->values = pass->runs ? pass->runs : runs_of(values, staging->runs);
    staging->upcoming = pass->upcoming ? pass->upcoming : staging->values + LP_TILE_RUNS;
    staging->plan.count = lp_divide_up(pass->count, LP_ADAPTIVE_BLOCK);
    size_t zeros =
        codec->kernels->adaptive_survey(staging->values, staging->upcoming, staging->rotated,
                                        &staging->plan, staging->symbols, staging->priorities);
    staging->plan.is_dense = lp_adaptive_is_dense(zeros, pass->count);
}

/* Carries out the plan. Returns the payload's size. */
static size_t write_pass(const struct lp_codec *codec, const struct lp_pass *pass, uint8_t *payload,
                         double *squared_error)
{
    struct staging *staging = pass->scratch;
    struct lp_adaptive_plan *plan = &staging->plan;
    size_t offset = lp_adaptive_codes_offset(plan);
    size_t code_bytes = codec->kernels->adaptive_code_bytes(plan, staging->priorities);
    bool has_gain = lp_adaptive_has_gain(codec->bits, codec->rounding, codec->bias);
    struct lp_adaptive_sums sums = codec->kernels->adaptive_encode(
        plan, staging->symbols, codec->rounding, has_gain, pass->noise, staging->values,
        staging->upcoming, staging->rotated, payload + offset, code_bytes);
    plan->gain = has_gain ? lp_adaptive_gain_code(sums) : 0;
    *squared_error += lp_adaptive_error_with_gain(plan, sums);

    struct lp_adaptive_header header = lp_adaptive_header_of(plan);
    codec->kernels->pack(staging->symbols, plan->count, plan->symbol_width,
                         staging->packed_symbols);
    memcpy(payload, &header, sizeof header);
    memcpy(payload + sizeof header, staging->packed_symbols, offset - sizeof header);
    return offset + code_bytes;
}

static size_t encode(const struct lp_codec *codec, const struct lp_pass *pass, const float *values,
                     uint8_t *payload, double *squared_error)
{
    struct staging *staging = pass->scratch;
    survey(codec, pass, values);
    lp_adaptive_fit_size(&staging->plan, staging->priorities, codec->bits, pass->count,
                         codec->kernels->adaptive_code_bytes);
    return write_pass(codec, pass, payload, squared_error);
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
static void fit_error(struct lp_adaptive_plan *plan, const int32_t *symbols, double goal)
{
    enum { WIDEST_GOAL = 64 };
    struct spectrum spectrum;
    spectrum.depths = (1 << plan->symbol_width) / 2;
    memset(spectrum.energy, 0, (size_t)spectrum.depths * sizeof *spectrum.energy);
    for (size_t i = 0; i < plan->count; i++) {
        if (symbols[i] <= LP_SYMBOL_NAN)
            continue;
        int depth = symbols[i] / 2 - 1;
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
    survey(codec, pass, values);
    staging->plan.least_width = least_width;
    fit_error(&staging->plan, staging->symbols, goal);
    double estimate = 0; /* the caller measures the error itself */
    return (struct lp_adaptive_attempt){
        .payload = staging->attempt,
        .bytes = write_pass(codec, pass, staging->attempt, &estimate),
        .is_capped = staging->plan.level / LP_LEVELS_PER_BIT > LP_ADAPTIVE_MAX_WIDTH,
    };
}

/* Reads the header and the symbols. Returns false if they are malformed or cut short. */
static bool read_plan(const struct lp_codec *codec, const struct lp_pass *pass,
                      const uint8_t *payload, size_t bytes)
{
    struct staging *staging = pass->scratch;
    struct lp_adaptive_plan *plan = &staging->plan;
    struct lp_adaptive_header header;
    if (bytes < sizeof header)
        return false;
    memcpy(&header, payload, sizeof header);
    if (!lp_adaptive_read_header(header, pass->count, bytes, plan))
        return false;

    memcpy(staging->packed_symbols, payload + sizeof header,
           lp_adaptive_codes_offset(plan) - sizeof header);
    codec->kernels->unpack(staging->packed_symbols, plan->count, plan->symbol_width,
                           staging->symbols);
    memset(staging->symbols + plan->count, 0,
           (lp_round_up(plan->count, LP_GROUP) - plan->count) * sizeof *staging->symbols);
    return true;
}

static struct lp_adaptive_target target_for(const struct lp_pass *pass, const float *addend,
                                            float *out)
{
    struct staging *staging = pass->scratch;
    const void *const *first =
        pass->runs ? pass->runs : runs_of(addend ? addend : out, staging->runs);
    return (struct lp_adaptive_target){
        .addend = addend ? first : NULL,
        .out = addend ? runs_of(out, staging->runs + 1) : first,
        .upcoming = pass->upcoming ? pass->upcoming : first + RUNS_AHEAD,
    };
}

static size_t decode(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out)
{
    struct staging *staging = pass->scratch;
    const struct lp_adaptive_plan *plan = &staging->plan;
    if (!read_plan(codec, pass, payload, bytes))
        return 0;
    size_t offset = lp_adaptive_codes_offset(plan);
    bool is_ragged = pass->count % LP_ADAPTIVE_BLOCK != 0;
    struct lp_adaptive_target target =
        is_ragged ? target_for(pass, NULL, staging->padded) : target_for(pass, addend, out);
    size_t size = offset + codec->kernels->adaptive_decode(plan, staging->symbols, codec->rounding,
                                                           pass->noise, payload + offset,
                                                           bytes - offset, &target);
    if (size > bytes)
        return 0;
    if (is_ragged)
        lp_deliver(LPCOLL_FLOAT32, staging->padded, addend, out, pass->count);
    return size;
}

const struct lp_pass_coder lp_adaptive_pass = {bound, encode, decode};

const struct lp_family lp_adaptive_family = {
    .forms = "adaptive:bits=B (B from 2 to 12)",
    .name = "adaptive",
    .options = {&lp_bits_option, &lp_result_bits_option, &lp_rounding_option, &lp_seed_option,
                &lp_refine_option},
    .required = &lp_bits_option,
    .complete = complete,
    .deals = true,
    .payload_version = 3,
    .tile = &lp_refined_passes,
    .pass = &lp_adaptive_pass,
    .gpu_family = LP_GPU_ADAPTIVE,
    .speed = {5e9, 10e9},
    .measured = {13e9, 19e9},
};
