/* What a call's arrays and codecs amount to, for the cost model. */
#ifndef LP_ENGINE_CARGO_H
#define LP_ENGINE_CARGO_H

#include "codec/codec.h"
#include "schedule/cost.h"

/* `count` values, which take `value_bytes` each where they travel exact. */
void lp_cargo_add(struct lp_cargo *cargo, const struct lp_codec *codec, uint64_t count,
                  size_t value_bytes);

#endif
