#ifndef LP_CALL_OVERLAP_H
#define LP_CALL_OVERLAP_H

#include "call/segment.h"

/* Refuses a call that would write memory which it also uses for something else. */
lpcoll_result lp_check_overlap(const struct lp_segment *segments, size_t segment_count);

#endif
