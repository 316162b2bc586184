#include "reduce/cpu_executor.h"

#include <stdlib.h>

#include "reduce/host_arrays.h"
#include "reduce/pool_executor.h"

/* ---- One thread ---- */

struct serial_executor {
    struct lp_executor base;
    struct lp_reducer_memory *memory;
};

static lpcoll_result run_at_once(struct lp_executor *self, struct lp_reducer *reducer,
                                 const struct lp_piece *piece)
{
    return lp_reducer_run(reducer, piece, ((struct serial_executor *)self)->memory);
}

static void destroy_serial(struct lp_executor *self)
{
    free(self);
}

static const struct lp_executor_ops serial_ops = {
    .scan = lp_host_scan,
    .submit = run_at_once,
    .clear_residuals = lp_host_clear_residuals,
    .destroy = destroy_serial,
};

static struct lp_executor *create_serial(const struct lp_cpu *cpu)
{
    struct serial_executor *executor = lp_allocate(1, sizeof *executor);
    if (executor)
        *executor = (struct serial_executor){{.ops = &serial_ops}, cpu->memory};
    return (struct lp_executor *)executor;
}

/* ---- One thread or several ---- */

lpcoll_result lp_cpu_open(struct lp_cpu *cpu)
{
    cpu->memory = lp_allocate(1, sizeof *cpu->memory);
    if (!cpu->memory)
        return LPCOLL_ERROR_SYSTEM;
    LP_TRY(lp_thread_pool_create(1, -1, &cpu->pool));
    cpu->executor = create_serial(cpu);
    return cpu->executor ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

lpcoll_result lp_cpu_add_threads(struct lp_cpu *cpu, int threads, int numa_node,
                                 bool spreads_exact_calls)
{
    lp_thread_pool_destroy(cpu->pool);
    LP_TRY(lp_thread_pool_create(threads, numa_node, &cpu->pool));
    if (lp_thread_pool_threads(cpu->pool) == 1)
        return LPCOLL_SUCCESS;
    cpu->executor->ops->destroy(cpu->executor);
    cpu->executor = lp_pool_executor_create(cpu->memory, cpu->pool, spreads_exact_calls);
    return cpu->executor ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_cpu_close(struct lp_cpu *cpu)
{
    if (cpu->executor)
        cpu->executor->ops->destroy(cpu->executor);
    lp_thread_pool_destroy(cpu->pool);
    free(cpu->memory);
    *cpu = (struct lp_cpu){0};
}
