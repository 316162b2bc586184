/* How a step rounds, which may depend on where it stands in the schedule. */
#ifndef LP_REDUCE_STEP_CODEC_H
#define LP_REDUCE_STEP_CODEC_H

#include "call/call.h"

/* The codec with which a step encodes. The segment's own decodes its payloads, and bounds them. */
struct lp_codec lp_step_codec(const struct lp_call *call, const struct lp_step *step,
                              const struct lp_segment *segment);

#endif
