#include "call/workload.h"

#include "base/dtype.h"
#include "codec/family.h"

static double bytes_per_value(const struct lp_codec *codec, size_t value_bytes)
{
    lpcoll_dtype wide = value_bytes == sizeof(double) ? LPCOLL_FLOAT64 : LPCOLL_FLOAT32;
    return (double)lp_family_expected_bytes(codec, wide, LP_TILE_VALUES) / LP_TILE_VALUES;
}

void lp_workload_add(struct lp_workload *workload, const struct lp_codec *codec, uint64_t count,
                     size_t value_bytes)
{
    double values = (double)count;
    double bytes = values * (double)value_bytes;
    workload->bytes += bytes;
    /* The algorithm decides the order of additions, so `lossless` must get that of `exact`. */
    if (codec->lossless) {
        workload->rounded_bytes += bytes;
        workload->uncoded_bytes += bytes;
        return;
    }
    double coded = values * sizeof(float) * (codec->refine + 1);
    workload->lossy = true;
    workload->rounded_bytes += values * bytes_per_value(codec, value_bytes);
    workload->encode_seconds += coded / codec->family->speed.encode;
    workload->decode_seconds += coded / codec->family->speed.decode;
}

static bool is_same(const struct lp_workload *a, const struct lp_workload *b)
{
    return a->lossy == b->lossy && a->bytes == b->bytes && a->rounded_bytes == b->rounded_bytes &&
           a->uncoded_bytes == b->uncoded_bytes && a->encode_seconds == b->encode_seconds &&
           a->decode_seconds == b->decode_seconds;
}

/* A program makes the same call over and over, and choosing is a tenth of a small one's work. */
const struct lp_algorithm *lp_workload_algorithm(const struct lp_workload *workload,
                                                 const struct lp_model *model)
{
    static _Thread_local struct choice {
        uint64_t model;
        struct lp_workload workload;
        const struct lp_algorithm *algorithm;
    } last;
    if (last.model != model->serial || !is_same(&last.workload, workload))
        last = (struct choice){model->serial, *workload, lp_model_choose(model, workload)};
    return last.algorithm;
}
