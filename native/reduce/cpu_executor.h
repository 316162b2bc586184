/* The executor for arrays on the host. One thread runs each piece at once, from frame to frame. A
 * pool works on several pieces while the caller serves the network. */
#ifndef LP_REDUCE_CPU_EXECUTOR_H
#define LP_REDUCE_CPU_EXECUTOR_H

#include "reduce/executor.h"
#include "reduce/thread_pool.h"

/* A GPU's executor borrows the first two, for the tasks that it leaves to the host. */
struct lp_cpu {
    struct lp_reducer_memory *memory;
    struct lp_thread_pool *pool;
    struct lp_executor *executor;
};

/* With one thread. `cpu` is all zero. Close it even after a failure. */
lpcoll_result lp_cpu_open(struct lp_cpu *cpu);
void lp_cpu_close(struct lp_cpu *cpu);

/* At most once, before the pool has been borrowed. See lp_thread_pool_create(). */
lpcoll_result lp_cpu_add_threads(struct lp_cpu *cpu, int threads, int numa_node,
                                 bool spreads_exact_calls);

#endif
