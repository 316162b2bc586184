/* The table of algorithms, and finding one by its name. */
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

/* Only the placement counts, so that a slice's size never changes how it is summed. `direct` sends
 * a slice through a host's link once for each of the host's ranks, and connects every pair. */
static const struct lp_algorithm *best_for_slices(const struct lp_topology *topology)
{
    enum { MANY_RANKS = 128 };
    bool shares_links = topology->host_count > 1 &&
                        (topology->size >= 2 * topology->host_count || topology->largest_host > 2);
    return shares_links || topology->size >= MANY_RANKS ? &lp_hierarchical : &lp_direct;
}

static lpcoll_result find_for_slices(const char *name, const struct lp_algorithm **algorithm)
{
    if (lp_algorithm_find(name, algorithm) == LPCOLL_SUCCESS &&
        (!*algorithm || (*algorithm)->allgather))
        return LPCOLL_SUCCESS;
    lp_fail_argument("reduce_scatter and allgather have no algorithm \"%.40s\"; use auto", name);
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++) {
        if (lp_algorithms[i]->allgather)
            lp_fail_argument("%s, %s", lpcoll_last_error(), lp_algorithms[i]->name);
    }
    return LPCOLL_ERROR_ARGUMENT;
}

lpcoll_result lp_slices_choose(const struct lp_topology *topology, const char *name,
                               const struct lp_algorithm *preferred,
                               const struct lp_algorithm **algorithm)
{
    *algorithm = preferred;
    if (name)
        LP_TRY(find_for_slices(name, algorithm));
    if (!*algorithm || !(*algorithm)->allgather)
        *algorithm = best_for_slices(topology);
    return LPCOLL_SUCCESS;
}
