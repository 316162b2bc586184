/* What the tasks of a piece have in common, at one source of a step. */
#ifndef LP_REDUCE_WORK_H
#define LP_REDUCE_WORK_H

#include "call/call.h"

struct lp_work {
    const struct lp_call *call;
    const struct lp_schedule *schedule;
    const struct lp_step *step;
    bool first, last;                 /* of the step's sources; both, if it has none */
    uint32_t received_stream, stream; /* of that source's message, and of the one produced */
    char *sums;                       /* these last from one source to the next */
    struct lp_adder *adder;           /* or NULL */
};

#endif
