/* The table of algorithms, and the choice among them. */
#include <string.h>

#include "base/error.h"
#include "schedule/schedule.h"

const struct lp_algorithm *const lp_algorithms[LP_ALGORITHM_COUNT] = {
    &lp_ring, &lp_tree, &lp_direct, &lp_doubling, &lp_hierarchical,
};

enum {
    /* Up to here, the number of round trips matters more than the bytes sent. */
    LATENCY_BOUND_BYTES = 16 * 1024,
    /* Below this, the cost of a message exceeds that of its bytes. */
    WORTHWHILE_MESSAGE_BYTES = 32 * 1024,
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

const struct lp_algorithm *lp_algorithm_choose(const struct lp_topology *topology, uint64_t bytes,
                                               bool lossy)
{
    if (!lossy && bytes <= LATENCY_BOUND_BYTES)
        return &lp_doubling;
    if (topology->host_count > 1 && topology->host_count < topology->size)
        return &lp_hierarchical;
    /* The others round at every hop, so a lossy call never trades accuracy for latency. */
    if (lossy || bytes / (uint64_t)topology->size >= WORTHWHILE_MESSAGE_BYTES)
        return &lp_direct;
    return topology->size <= 4 ? &lp_doubling : &lp_tree;
}
