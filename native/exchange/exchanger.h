/* Calls whose bytes somebody else carries, with one all-to-all and one all-gather.
 *
 * An exchanger makes plans (plan.h), and a plan is run by any number of exchanges (exchange.h).
 * They give the bits of `direct`, whose schedules they follow. Each must outlive the use of those
 * that come from it, and they may be freed in any order. */
#ifndef LP_EXCHANGE_EXCHANGER_H
#define LP_EXCHANGE_EXCHANGER_H

#include <pthread.h>

#include "base/fd.h"
#include "control/wait.h"
#include "reduce/thread_pool.h"

/* In place of a device's ordinal. */
enum lp_exchange_device { LP_EXCHANGE_HOST = -1 };

enum { LP_EXCHANGE_COLLECTIVES = 3 };

/* What runs a phase on the host. */
struct lp_host_workers {
    struct lp_task_group group;
    struct lp_scratch scratch;
    struct lp_thread_pool *pool;
    size_t group_tiles;
    struct lp_buffer sums; /* LP_WIDE_TILE_BYTES for each of those tiles */
};

/* One rank's share in the exchanges of a group. */
struct lp_exchanger {
    int rank;
    unsigned fork_generation;
    struct lp_topology topology;
    struct lp_schedule schedules[LP_EXCHANGE_COLLECTIVES];
    struct lp_waiter waiter; /* of the communicator that watches over the ranks */

    pthread_mutex_t lock;            /* guards the next */
    struct lp_host_workers *workers; /* NULL until a phase needs them */
};

/* Free it even after a failure. */
lpcoll_result lp_exchanger_create(int rank, int size, const struct lp_waiter *waiter,
                                  struct lp_exchanger **exchanger);
void lp_exchanger_free(struct lp_exchanger *exchanger);

/* In the child of a fork, the threads are gone, and the lock may be held for ever. */
static inline bool lp_exchanger_is_inherited(const struct lp_exchanger *exchanger)
{
    return exchanger->fork_generation != lp_fork_generation();
}

/* NULL if exchanges do not make that collective. */
const struct lp_schedule *lp_exchanger_schedule(const struct lp_exchanger *exchanger,
                                                enum lp_collective collective);

/* Unlock it unless this fails. */
lpcoll_result lp_exchanger_lock_workers(struct lp_exchanger *exchanger,
                                        struct lp_host_workers **workers);
void lp_exchanger_unlock_workers(struct lp_exchanger *exchanger);

#endif
