#include "call/workload.h"

#include "base/util.h"
#include "codec/family.h"

/* Bytes of float32 a second on one AVX2 core, from bench/codec_speed.sh. They are constants because
 * every rank must choose alike, whatever its processor. */
struct speed {
    double encode, decode;
};

static struct speed speed_of(const struct lp_codec *codec)
{
    if (codec->tolerance > 0)
        return (struct speed){2.6e9, 9.4e9};
    if (codec->family == &lp_adaptive_family)
        return (struct speed){5e9, 10e9};
    if (codec->family == &lp_minifloat_family)
        return (struct speed){8e9, 13e9};
    return (struct speed){13e9, 15e9};
}

static double bytes_per_value(const struct lp_codec *codec)
{
    if (codec->tolerance <= 0)
        return (double)lp_codec_bound(codec, LPCOLL_FLOAT32, LP_TILE_VALUES) / LP_TILE_VALUES;
    /* The size depends on the values; on Gaussian ones it is about this. */
    int bits = 2;
    while (bits < 64 && codec->tolerance * (double)(1ULL << (bits - 2)) < 1)
        bits++;
    return bits / 8.0;
}

void lp_workload_add(struct lp_workload *workload, const struct lp_codec *codec, uint64_t count,
                     size_t value_bytes)
{
    double values = (double)count;
    double bytes = values * (double)value_bytes;
    workload->bytes += bytes;
    if (codec->exact) {
        workload->rounded_bytes += bytes;
        workload->uncoded_bytes += bytes;
        return;
    }
    double coded = values * sizeof(float) * (codec->refine + 1);
    struct speed speed = speed_of(codec);
    workload->lossy = true;
    workload->rounded_bytes += values * bytes_per_value(codec);
    workload->encode_seconds += coded / speed.encode;
    workload->decode_seconds += coded / speed.decode;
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
