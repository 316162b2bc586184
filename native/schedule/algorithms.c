/* The table of algorithms. */
#include "base/error.h"
#include "base/text.h"
#include "schedule/schedule.h"

#define ADDRESS(row) &(row),
const struct lp_algorithm *const lp_algorithms[LP_ALGORITHM_COUNT] = {LP_ALGORITHMS(ADDRESS)};

lpcoll_result lp_algorithm_find(const char *name, const struct lp_algorithm **algorithm)
{
    *algorithm = NULL;
    if (lp_text_is(name, "auto"))
        return LPCOLL_SUCCESS;
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++) {
        if (lp_text_is(name, lp_algorithms[i]->name)) {
            *algorithm = lp_algorithms[i];
            return LPCOLL_SUCCESS;
        }
    }
    lp_fail_argument("unknown algorithm \"%.40s\"; use auto", name);
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++)
        lp_fail_argument("%s, %s", lpcoll_last_error(), lp_algorithms[i]->name);
    return LPCOLL_ERROR_ARGUMENT;
}
