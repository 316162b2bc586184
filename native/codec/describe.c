#include "codec/describe.h"

#include <stdio.h>

#include "base/error.h"
#include "codec/family.h"

lpcoll_result lp_codec_canonical(const char *text, uint64_t seed_mask, char *name, size_t capacity)
{
    struct lp_codec codec;
    LP_TRY(lp_codec_parse_reseeded(text, seed_mask, &codec));
    snprintf(name, capacity, "%s", codec.name);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_codec_describe(const char *text, struct lp_codec_traits *traits)
{
    struct lp_codec codec;
    LP_TRY(lp_codec_parse(text, &codec));
    *traits = (struct lp_codec_traits){
        .lossless = codec.lossless,
        .bounds_error = codec.tolerance > 0,
        .has_prepass = codec.prepass != NULL,
        .is_random = codec.rounding != LP_NEAREST,
        .sparsifies = codec.family->sparsifies,
        .significant_bits = codec.significant_bits,
        .more_result_bits = codec.result_bits > 0 ? codec.result_bits - codec.bits : 0,
    };
    return LPCOLL_SUCCESS;
}
