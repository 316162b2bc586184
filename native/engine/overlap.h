#ifndef LP_ENGINE_OVERLAP_H
#define LP_ENGINE_OVERLAP_H

#include "engine/call.h"

/* Refuses a call that would write memory which it also uses for something else. */
lpcoll_result lp_check_overlap(const struct lp_call *call);

#endif
