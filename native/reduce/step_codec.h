/* How a step rounds, which may depend on where it stands in the schedule. */
#ifndef LP_REDUCE_STEP_CODEC_H
#define LP_REDUCE_STEP_CODEC_H

#include "reduce/work.h"

/* The codec with which a step encodes. The segment's own bounds its payloads, and decodes them
 * under lp_schedule_rounding(). */
struct lp_codec lp_step_codec(const struct lp_work *work, const struct lp_segment *segment);

/* As much of that as decides the payloads' sizes. */
struct lp_codec lp_role_codec(const struct lp_call *call, enum lp_role role,
                              const struct lp_segment *segment);

/* The rounding of a segment's codec, at all steps of the schedule and on all ranks. */
enum lp_rounding lp_schedule_rounding(const struct lp_work *work, const struct lp_codec *codec);

/* The step's share of tol= or atol=. */
double lp_step_tolerance(const struct lp_work *work, const struct lp_segment *segment);

#endif
