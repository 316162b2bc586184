/* Which of the ranks that take part in a shrink go on: ranks that can all reach each other. */
#ifndef LP_CONTROL_MEMBERSHIP_H
#define LP_CONTROL_MEMBERSHIP_H

#include "control/messages.h"

/* Whether two ranks have a connection. `views` is by rank. */
static inline bool lp_ranks_are_linked(const struct lp_rank_set *views, int rank, int other)
{
    return lp_rank_set_has(&views[rank], other) && lp_rank_set_has(&views[other], rank);
}

/* Takes ranks out of `is_member` until every pair that is left is linked: each time the one that
 * lacks the most links, and of several such the highest. So one that lacks none stays. */
lpcoll_result lp_membership_choose(const struct lp_rank_set *views, int size, uint8_t *is_member);

#endif
