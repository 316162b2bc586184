#include "reduce/step_codec.h"

#include "base/util.h"
#include "codec/family.h"

/* One rank shows what the format itself does, and so does the study of narrow accumulators. */
static bool is_wide_sum(const struct lp_work *work)
{
    return work->call->spec.reduces && work->call->spec.size > 1 && !work->adder;
}

/* Whole bits per value, or 0 under an error bound, which narrows the steps as a chain grows. */
static int bits_of(const struct lp_codec *codec)
{
    return (codec->width ? codec->width : (int)codec->bits) * (codec->refine + 1);
}

/* Without bias, each rounding adds its error to the sum's norm. After about 4^bits of them that
 * outgrows the sum, and then grows exponentially: a sum that shrinks is the smaller harm. */
static bool would_diverge(const struct lp_work *work, const struct lp_codec *codec)
{
    int bits = bits_of(codec);
    return bits > 0 && work->schedule->roundings > 1 << 2 * LP_MIN(bits, 15);
}

/* A term that is small beside the sum's step is lost when the sum is rounded to nearest again, and
 * alike on every hop. This many roundings keep the loss within about 2%. */
static int most_roundings_to_nearest(const struct lp_codec *codec)
{
    /* The sums of a few such values are often ties, which go the same way. */
    if (codec->mantissa_bits > 0 && codec->mantissa_bits <= 2 && !codec->refine)
        return codec->significant_bits;
    int significant_bits = codec->significant_bits * (codec->refine + 1);
    /* An integer's step grows with its block's peak, and takes the other values along. */
    int least = codec->width && !codec->mantissa_bits ? 8 : 4;
    return LP_MAX((1 << LP_MIN(significant_bits, 30)) / 16, least);
}

/* A sum of only rounded values is often a tie, and a coarse format has too few of those for the
 * even and the odd ones to cancel. Under mxfp4, so is three times a value. */
static bool meets_ties(const struct lp_work *work, const struct lp_codec *codec)
{
    if (codec->width < 4 || codec->significant_bits > 3 || codec->refine)
        return false;
    if (work->step->role != LP_RESULT)
        return !work->step->adds_input;
    if (codec->scaling == LP_SCALE_MX && work->schedule->roundings > 2)
        return true;
    /* nvfp4's result comes from unequal parts, so its scales are no multiples of theirs. */
    return !work->step->adds_input && !codec->uses_array_peak;
}

enum lp_rounding lp_schedule_rounding(const struct lp_work *work, const struct lp_codec *codec)
{
    /* At 2 bits, random rounding's error is as large as the values. */
    if (codec->rounding != LP_NEAREST || !is_wide_sum(work) || bits_of(codec) < 3 ||
        work->schedule->roundings <= most_roundings_to_nearest(codec) || would_diverge(work, codec))
        return codec->rounding;
    /* Dither has half the squared error, but moves values that a fixed format holds exactly. */
    return codec->width ? LP_STOCHASTIC_BY_VALUE : LP_DITHER;
}

/* The next call then makes up for a bias. Only some ranks may have a residual, so this must not
 * decide a rounding that several make alike; one that adds the rank's own input is never such. */
static bool is_fed_back(const struct lp_work *work, const struct lp_segment *segment)
{
    return segment->residual && work->step->adds_input;
}

struct lp_codec lp_role_codec(const struct lp_call *call, enum lp_role role,
                              const struct lp_segment *segment)
{
    struct lp_codec codec = segment->codec;
    if (codec.result_bits > 0 && call->spec.reduces && role == LP_RESULT)
        codec.bits = codec.result_bits;
    codec.result_bits = 0;
    return codec;
}

struct lp_codec lp_step_codec(const struct lp_work *work, const struct lp_segment *segment)
{
    struct lp_codec codec = lp_role_codec(work->call, work->step->role, segment);
    codec.rounding = lp_schedule_rounding(work, &segment->codec);
    if (!is_wide_sum(work) || segment->codec.rounding != LP_NEAREST)
        return codec;
    bool diverges = would_diverge(work, &segment->codec);
    if (!diverges && codec.width && codec.rounding == LP_NEAREST && is_fed_back(work, segment))
        return codec;
    codec.bias = diverges ? LP_BIAS_KEPT : LP_BIAS_AVOIDED;
    codec.log2_terms = lp_floor_log2(work->call->spec.size - 1) + 1;
    if (codec.rounding == LP_NEAREST && meets_ties(work, &codec))
        codec.rounding = LP_STOCHASTIC_BY_VALUE; /* which decodes alike */
    return codec;
}

/* Absolute errors add up. A result crosses as many links as all its partial sums do, so the fewest
 * bits are sent if it gets half of the tolerance. */
static double absolute_share(const struct lp_work *work, const struct lp_segment *segment)
{
    const struct lp_schedule *schedule = work->schedule;
    double share = segment->codec.tolerance;
    if (!work->call->spec.reduces)
        return share;
    share *= 1 - 0x1p-7; /* sums, and 16-bit results, are rounded with these errors in them */
    if (schedule->rounds_result && schedule->rounded_partials > 0)
        share /= 2;
    if (work->step->role == LP_RESULT)
        return share;
    return share / LP_MAX(schedule->rounded_partials, 1) * lp_final_divisor(work->call, segment);
}

/* With a share of t at each of n roundings, the error is at most (1 + t)^n - 1 of the inputs'
 * norms, and this t keeps that below the tolerance. */
static double relative_share(const struct lp_work *work, const struct lp_segment *segment)
{
    double tolerance = segment->codec.tolerance;
    return tolerance / (1 + tolerance) / work->schedule->roundings;
}

double lp_step_tolerance(const struct lp_work *work, const struct lp_segment *segment)
{
    return segment->codec.family->bounds_each_value ? absolute_share(work, segment)
                                                    : relative_share(work, segment);
}
