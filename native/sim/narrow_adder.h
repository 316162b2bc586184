/* Accumulators in the codec's own format, as the APS paper studies them. Only the simulator uses
 * these: a real run always adds in float32 or wider. */
#ifndef LP_SIM_NARROW_ADDER_H
#define LP_SIM_NARROW_ADDER_H

#include "reduce/reducer.h"

/* `name` is "low", "kahan", or "wide", for which *adder is NULL. Release it with free(). */
lpcoll_result lp_narrow_adder_create(const char *name, struct lp_adder **adder);

#endif
