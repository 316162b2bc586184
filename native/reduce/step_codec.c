#include "reduce/step_codec.h"

struct lp_codec lp_step_codec(const struct lp_call *call, const struct lp_step *step,
                              const struct lp_segment *segment)
{
    struct lp_codec codec = segment->codec;
    if (codec.result_bits > 0 && call->spec.reduces && step->role == LP_RESULT)
        codec.bits = codec.result_bits;
    codec.result_bits = 0;
    return codec;
}
