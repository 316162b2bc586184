#include "exchange/gpu.h"

#include "cuda/device_op.h"
#include "cuda/jobs.h"

/* ---- Jobs ---- */

struct builder {
    struct lp_job_table table;
    struct lp_job_source *sources; /* room for one job's */
};

static struct lp_job_source source_for(const struct lp_phase *phase, const struct lp_work *work,
                                       const struct lp_task *task,
                                       const struct lp_planned_tile *tile, int sender)
{
    struct lp_exchange_slot slot = lp_plan_slot_from(phase->plan, phase->role, tile, sender);
    lp_cu_address report = lp_cu_address_of(phase->received) + slot.offset;
    return (struct lp_job_source){
        .record = report + sizeof(struct lp_job_report),
        .record_bytes = (uint32_t)(slot.bytes - sizeof(struct lp_job_report)),
        .report = report,
        .key = lp_task_key(work, task, lp_sender_stream(work->step, sender)),
        .sender = sender,
    };
}

static void add_job(struct builder *builder, const struct lp_phase *phase,
                    const struct lp_phase_step *step, size_t index)
{
    const struct lp_work *work = &step->work;
    const struct lp_planned_tile *tile = &phase->plan->tiles[index];
    struct lp_task task = lp_task_for(tile->span, 0);
    struct lp_job_places places = {builder->sources, (size_t)work->step->source_count,
                                   .report = lp_cu_address_of(&phase->reports[index])};
    for (int i = 0; i < work->step->source_count; i++)
        builder->sources[i] = source_for(phase, work, &task, tile, lp_phase_sender(work, i));
    if (phase->role == LP_PARTIAL || (phase->role == LP_RESULT && step->planned->gathers)) {
        struct lp_exchange_slot slot = lp_plan_slot_for(phase->plan, work->step, tile);
        places.report = lp_cu_address_of(phase->produced) + slot.offset;
        places.record = places.report + sizeof(struct lp_job_report);
        places.record_bytes = slot.bytes - sizeof(struct lp_job_report);
        task.output = NULL; /* see relays_own_row */
    }
    lp_jobs_add_task(&builder->table, work, &task, &places);
}

static void add_jobs(void *context, const struct lp_phase *phase, const struct lp_phase_step *step)
{
    for (size_t index = step->first_tile; index < step->end_tile; index++)
        add_job(context, phase, step, index);
}

/* ---- The pinned block ---- */

struct census {
    size_t jobs, sources;
};

static void count_jobs(void *context, const struct lp_phase *phase,
                       const struct lp_phase_step *step)
{
    (void)phase;
    struct census *census = context;
    size_t jobs = step->end_tile - step->first_tile;
    census->jobs += jobs;
    census->sources += jobs * (size_t)step->work.step->source_count;
}

static struct census census_of(struct lp_phase phase, enum lp_role role)
{
    struct census census = {0};
    phase.role = role;
    lp_phase_visit(&phase, count_jobs, &census);
    return census;
}

static size_t table_bytes(struct census census)
{
    return lp_round_up(lp_job_table_bytes(census.jobs, census.sources), LP_SLOT_ALIGNMENT);
}

static lpcoll_result borrow_block(struct lp_gpu_run *run, const struct lp_cuda_device *device,
                                  const struct lp_phase *phase)
{
    size_t bytes = run->used_bytes = phase->plan->tile_count * sizeof(struct lp_job_report);
    for (enum lp_role role = LP_PARTIAL; role <= LP_RELAY; role++)
        bytes += table_bytes(census_of(*phase, role));
    return lp_pinned_borrow(device, bytes, &run->block);
}

/* ---- The run ---- */

static lpcoll_result launch(struct lp_gpu_run *run, const struct lp_phase *phase,
                            lp_cu_stream stream)
{
    struct census census = census_of(*phase, phase->role);
    if (census.jobs == 0)
        return LPCOLL_SUCCESS;
    char *table = run->block->memory + run->used_bytes;
    struct builder builder = {
        lp_job_table_in(table, census.jobs),
        lp_allocate((size_t)phase->plan->exchanger->topology.size, sizeof *builder.sources)};
    if (!builder.sources)
        return LPCOLL_ERROR_SYSTEM;
    lp_phase_visit(phase, add_jobs, &builder);
    free(builder.sources);
    LP_TRY(lp_jobs_launch(run->block->device, stream, &builder.table, lp_cu_address_of(table)));
    run->used_bytes += table_bytes(census);
    return lp_pinned_mark(run->block, stream);
}

static lpcoll_result queue_phase(struct lp_gpu_run *run, const struct lp_cuda_device *device,
                                 struct lp_phase *phase, lp_cu_stream stream)
{
    LP_TRY(lp_cuda_refuse_capture(stream));
    phase->relays_own_row = true;
    if (!run->block)
        LP_TRY(borrow_block(run, device, phase));
    phase->reports = (struct lp_job_report *)run->block->memory;
    if (lp_phase_has_empty_row(phase))
        LP_TRY(lp_cu_check(
            lp_cu.fill(lp_cu_address_of(phase->produced), 0, phase->plan->row_padding, stream),
            "clear memory"));
    return launch(run, phase, stream);
}

lpcoll_result lp_gpu_run_phase(struct lp_gpu_run *run, struct lp_phase *phase, uintptr_t stream)
{
    struct lp_cuda_device *device = NULL;
    LP_TRY(lp_cuda_device_open(phase->plan->device, &device));
    LP_TRY(lp_cuda_enter(device));
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    lpcoll_result result = queue_phase(run, device, phase, (lp_cu_stream)stream);
    lp_cuda_leave();
    return result;
}

lpcoll_result lp_gpu_run_test(struct lp_gpu_run *run, struct lp_waiter *waiter)
{
    struct lp_pinned_block *block = run->block;
    LP_TRY(lp_cuda_enter(block->device));
    lpcoll_result result = LPCOLL_SUCCESS;
    if (waiter && block->is_busy)
        result = lp_cuda_await_event(block->event, waiter, "its exchange on the GPU");
    if (result == LPCOLL_SUCCESS)
        result = lp_pinned_test(block);
    lp_cuda_leave();
    return result;
}

void lp_gpu_run_release(struct lp_gpu_run *run)
{
    if (run->block)
        lp_pinned_return(run->block);
    run->block = NULL;
}
