#ifndef LP_CALL_OVERLAP_H
#define LP_CALL_OVERLAP_H

#include "call/call.h"

/* Refuses a call that would write memory which it also uses for something else. */
lpcoll_result lp_check_overlap(const struct lp_call *call);

#endif
