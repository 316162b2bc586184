#include "sim/prices.h"

#include "base/dtype.h"
#include "base/util.h"
#include "codec/family.h"

const struct lp_prices lp_prices = {
    .moved_byte = 0.04e-9,
    .socket_byte = 0.2e-9,
    .converted_value = 0.07e-9,
    .frame = 0.3e-6,
    .socket_frame = 2.4e-6,
    .pool_frame = 2e-6,
    .pool_slowdown = 1.3,
};

static double array_bytes(const struct lp_priced_call *call)
{
    return call->values * (double)lp_dtype_info(call->dtype)->size;
}

static double wide_bytes(const struct lp_priced_call *call)
{
    return call->values * (double)lp_dtype_info(lp_dtype_info(call->dtype)->wide)->size;
}

double lp_lossless_bytes(const struct lp_codec *codec, lpcoll_dtype dtype, double values)
{
    return values * (double)lp_codec_expected_bytes(codec, dtype, LP_TILE_VALUES) / LP_TILE_VALUES;
}

double lp_message_bytes_of(const struct lp_priced_call *call, enum lp_op_kind kind)
{
    const struct lp_codec *codec = kind == LP_LOCAL_EXACT ? &lp_exact_codec : call->codec;
    if (!codec->lossless)
        return call->rounded_bytes;
    /* Partial sums of a 16-bit array travel as float32. */
    double sums = call->profile->sum_share[kind];
    return (1 - sums) * lp_lossless_bytes(codec, call->dtype, call->values) +
           sums * lp_lossless_bytes(codec, lp_dtype_info(call->dtype)->wide, call->values);
}

static double arithmetic_seconds(const struct lp_priced_call *call, const double *ops)
{
    double conversions = 0;
    if (wide_bytes(call) > array_bytes(call))
        conversions = call->codec->coded ? ops[LP_LOADED] + ops[LP_STORED]
                                         : ops[LP_COPIED] + ops[LP_LOADED] - ops[LP_STORED];
    double converting = conversions * call->values * lp_prices.converted_value;
    double adding = array_bytes(call) * lp_prices.moved_byte;
    if (!call->codec->coded)
        return converting + ops[LP_COPIED] * adding;

    struct lp_speed speed = lp_family_speed(call->codec->family);
    double passes = wide_bytes(call) * (call->codec->refine + 1);
    return converting + ops[LP_ADDED] * adding +
           passes * (ops[LP_ENCODED] / speed.encode + ops[LP_DECODED] / speed.decode);
}

struct lp_rank_work lp_price_load(const struct lp_priced_call *call, const struct lp_load *load,
                                  double fraction)
{
    /* Messages count at both ends, and a rank sends as many as it receives. */
    const double *ops = load->op_counts;
    double local_frames = ops[LP_LOCAL_EXACT] + ops[LP_LOCAL_ROUNDED];
    double local = ops[LP_LOCAL_EXACT] * lp_message_bytes_of(call, LP_LOCAL_EXACT) +
                   ops[LP_LOCAL_ROUNDED] * lp_message_bytes_of(call, LP_LOCAL_ROUNDED);
    double remote = ops[LP_REMOTE] * lp_message_bytes_of(call, LP_REMOTE);
    /* The card reads a large call's messages where they lie, unless a GPU has made them, or too
     * many cards would each have to register the whole array. */
    enum { MOST_RAILS_THAT_PIN = 4 };
    bool pins = call->over_rdma && !call->offloaded &&
                (call->codec->coded || call->rails <= MOST_RAILS_THAT_PIN);
    double not_copied = pins ? remote / 2 : 0;

    double frames = local_frames * lp_prices.frame +
                    ops[LP_REMOTE] * (call->over_rdma ? lp_prices.frame : lp_prices.socket_frame);
    if (call->threads > 1)
        frames += (local_frames + ops[LP_REMOTE]) * lp_prices.pool_frame;
    double in_kernel = call->over_rdma ? 0 : remote * lp_prices.socket_byte;
    double into_frames = local / 2 + (call->over_rdma ? remote / 2 - not_copied : 0);
    double arithmetic = call->offloaded ? 0 : arithmetic_seconds(call, ops);

    /* No cache is counted on. A store reads its line first. What crosses between hosts passes
     * memory once for the core and once for the card. */
    double arrays = call->offloaded ? 0 : (ops[LP_LOADED] + 2 * ops[LP_STORED]) * array_bytes(call);
    return (struct lp_rank_work){
        .serial = frames + fraction * in_kernel,
        .parallel = fraction * (arithmetic + into_frames * lp_prices.moved_byte),
        .memory_bytes = fraction * (arrays + local + 2 * remote - not_copied),
    };
}

double lp_shared_seconds(struct lp_rank_work work, int threads)
{
    /* The thread that serves the network takes pieces too, when it has time. */
    return (work.serial + work.parallel * (threads > 1 ? lp_prices.pool_slowdown : 1)) / threads;
}

double lp_rank_seconds(struct lp_rank_work work, int threads)
{
    return LP_MAX(work.serial, lp_shared_seconds(work, threads));
}
