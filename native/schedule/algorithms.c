/* The table of algorithms. */
#include <string.h>

#include "base/error.h"
#include "schedule/schedule.h"

/* Of two that cost the same, `auto` takes the earlier. */
const struct lp_algorithm *const lp_algorithms[LP_ALGORITHM_COUNT] = {
    &lp_direct, &lp_hierarchical, &lp_doubling, &lp_tree, &lp_ring,
};

lpcoll_result lp_algorithm_find(const char *name, const struct lp_algorithm **algorithm)
{
    *algorithm = NULL;
    if (strcmp(name, "auto") == 0)
        return LPCOLL_SUCCESS;
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++) {
        if (strcmp(name, lp_algorithms[i]->name) == 0) {
            *algorithm = lp_algorithms[i];
            return LPCOLL_SUCCESS;
        }
    }
    lp_fail_argument("unknown algorithm \"%.40s\"; use auto", name);
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++)
        lp_fail_argument("%s, %s", lpcoll_last_error(), lp_algorithms[i]->name);
    return LPCOLL_ERROR_ARGUMENT;
}
