/* The executor that spreads the tiles of many pieces over a pool. The caller only opens and closes
 * a piece, so that it is free for the network. */
#ifndef LP_REDUCE_POOL_EXECUTOR_H
#define LP_REDUCE_POOL_EXECUTOR_H

#include "reduce/executor.h"
#include "reduce/thread_pool.h"

enum {
    /* A thread takes so many neighbours at once, since kernels fetch the next tile ahead. */
    LP_POOL_TILES_PER_PART = 4,
    /* So many that can run at once keep a thread busy while others finish theirs unevenly. */
    LP_POOL_PARTS_PER_THREAD = 3,
    LP_POOL_TILES_PER_THREAD = LP_POOL_TILES_PER_PART * LP_POOL_PARTS_PER_THREAD,
};

/* Returns NULL for lack of memory. */
struct lp_executor *lp_pool_executor_create(struct lp_reducer_memory *memory,
                                            struct lp_thread_pool *pool, bool spreads_exact_calls);

#endif
