#include "exchange/admission.h"

#include "codec/family.h"
#include "exchange/exchanger.h"

lpcoll_result lp_exchange_check(const struct lp_call *call, const struct lp_segment *segment,
                                int device)
{
    (void)call;
    const struct lp_codec *codec = &segment->codec;
    if (codec->family->tile->expected_bytes)
        return lp_fail_argument("the size of codec %s depends on the values, and a process group "
                                "must know it beforehand",
                                codec->name);
    if (codec->prepass)
        return lp_fail_argument("codec %s needs a pre-pass, in which the ranks agree on a scale",
                                codec->name);
    if (device != LP_EXCHANGE_HOST)
        return lp_fail_argument("no GPU kernel serves codec %s", codec->name);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_exchange_admit(const char *codec, lpcoll_dtype dtype, int device,
                                const lpcoll_options *options)
{
    (void)options;
    lpcoll_array array = {.dtype = dtype, .codec = codec};
    struct lp_arguments arguments = {LP_ALLREDUCE, &array, 1, .op = LPCOLL_SUM};
    struct lp_context context = {0, &(struct lp_topology){.size = 1}, .algorithm = &lp_direct};
    struct lp_call call;
    struct lp_segment segment;
    LP_TRY(lp_call_init(&call, &segment, &arguments, &context));
    return lp_exchange_check(&call, &segment, device);
}
