#include "control/membership.h"

#include <stdlib.h>

/* Adds `change` for each member that has no link to `rank`. */
static void count_gaps(const struct lp_rank_set *views, int size, const uint8_t *is_member,
                       int rank, int change, int *gaps)
{
    for (int other = 0; other < size; other++) {
        if (other != rank && is_member[other] && !lp_ranks_are_linked(views, rank, other))
            gaps[other] += change;
    }
}

lpcoll_result lp_membership_choose(const struct lp_rank_set *views, int size, uint8_t *is_member)
{
    int *gaps = lp_allocate((size_t)size, sizeof *gaps);
    if (!gaps)
        return LPCOLL_ERROR_SYSTEM;
    for (int rank = 0; rank < size; rank++) {
        if (is_member[rank])
            count_gaps(views, size, is_member, rank, 1, gaps);
    }
    for (;;) {
        int worst = 0;
        for (int rank = 1; rank < size; rank++)
            worst = gaps[rank] >= gaps[worst] ? rank : worst;
        if (gaps[worst] == 0)
            break;
        is_member[worst] = false;
        gaps[worst] = 0;
        count_gaps(views, size, is_member, worst, -1, gaps);
    }
    free(gaps);
    return LPCOLL_SUCCESS;
}
