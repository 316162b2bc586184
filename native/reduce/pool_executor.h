/* The executor that spreads the tiles of many pieces over a pool. The caller only opens and closes
 * a piece, so that it is free for the network. */
#ifndef LP_REDUCE_POOL_EXECUTOR_H
#define LP_REDUCE_POOL_EXECUTOR_H

#include "reduce/cpu_executor.h"

/* So many tiles that can run at once keep a thread busy while others finish theirs unevenly. */
enum { LP_POOL_TILES_PER_THREAD = 4 };

/* Returns NULL for lack of memory. */
struct lp_executor *lp_pool_executor_create(const struct lp_cpu *cpu, bool spreads_exact_calls);

#endif
