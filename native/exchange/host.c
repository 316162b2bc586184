#include "exchange/host.h"

#include "base/float_mode.h"

/* Neighbouring tiles of a step, which go through its sources together. */
struct run {
    const struct lp_phase *phase;
    struct lp_task_group *group;
    const struct lp_planned_tile *tiles;
    struct lp_job_report *reports; /* of their sources so far */
};

static void blame(struct lp_job_report *report, int culprit)
{
    if (!report->malformed)
        report->culprit = culprit;
    report->malformed = true;
}

/* Gives the task a slot's payload. One that does not fit is left empty, which no task accepts. */
static void read_slot(const char *slot, size_t bytes, struct lp_task *task,
                      struct lp_job_report *so_far)
{
    struct lp_job_report report;
    struct lp_tile_prefix prefix;
    memcpy(&report, slot, sizeof report);
    memcpy(&prefix, slot + sizeof report, sizeof prefix);
    size_t header = sizeof report + sizeof prefix;
    bool fits = prefix.format < LP_TILE_FORMATS && prefix.payload_bytes <= bytes - header;
    task->received = (struct lp_bytes){slot + header, fits ? prefix.payload_bytes : 0};
    task->received_format = fits ? (enum lp_tile_format)prefix.format : LP_TILE_NATIVE;

    so_far->squared_error += report.squared_error;
    so_far->sources_error += report.sources_error;
    so_far->squared_norm += report.squared_norm;
    so_far->squared_input += report.squared_input;
    if (report.malformed)
        blame(so_far, report.culprit);
}

/* The payload is in place already. */
static void write_slot(char *slot, size_t bytes, const struct lp_job_report *report)
{
    struct lp_tile_prefix prefix = {report->produced_bytes, report->produced_format};
    memcpy(slot, report, sizeof *report);
    memcpy(slot + sizeof *report, &prefix, sizeof prefix);
    size_t used = sizeof *report + sizeof prefix + report->produced_bytes;
    memset(slot + used, 0, bytes - used);
}

static void make_tasks(const struct run *run, int sender)
{
    const struct lp_phase *phase = run->phase;
    const struct lp_work *work = &run->group->reduction.work;
    for (size_t i = 0; i < run->group->reduction.task_count; i++) {
        const struct lp_planned_tile *tile = &run->tiles[i];
        struct lp_task *task = &run->group->tasks[i];
        *task = lp_task_for(tile->span, i * LP_WIDE_TILE_BYTES);
        if (sender != LP_NO_RANK) {
            struct lp_exchange_slot from =
                lp_plan_slot_from(phase->plan, phase->role, tile, sender);
            read_slot(phase->received + from.offset, from.bytes, task, &run->reports[i]);
        }
        struct lp_exchange_slot to = lp_plan_slot_for(phase->plan, work->step, tile);
        if (work->last && to.bytes > 0)
            task->produced = phase->produced + to.offset + sizeof(struct lp_job_report) +
                             sizeof(struct lp_tile_prefix);
    }
}

static void add_source(const struct run *run, int source, struct lp_host_workers *workers)
{
    struct lp_work *work = &run->group->reduction.work;
    const struct lp_step *step = work->step;
    int sender = step->source_count ? lp_phase_sender(work, source) : LP_NO_RANK;
    work->first = source == 0;
    work->last = source + 1 >= step->source_count;
    work->received_stream = step->source_count ? lp_sender_stream(step, sender) : 0;
    make_tasks(run, sender);
    lp_thread_pool_run(workers->pool, run->group, &workers->scratch);
    for (size_t i = 0; i < run->group->reduction.task_count; i++) {
        run->reports[i].squared_input += run->group->tasks[i].squared_input;
        if (run->group->tasks[i].malformed)
            blame(&run->reports[i], sender);
    }
}

static void finish_tile(const struct run *run, size_t index)
{
    const struct lp_work *work = &run->group->reduction.work;
    const struct lp_task *task = &run->group->tasks[index];
    struct lp_job_report *report = &run->reports[index];
    if (work->step->role == LP_RELAY)
        return;
    double divisor = lp_final_divisor(work->call, task->span.segment);
    report->sources_error = report->squared_error / (divisor * divisor);
    report->squared_error = task->squared_error + report->sources_error;
    report->squared_norm = task->squared_norm;
    report->produced_bytes = (uint32_t)task->produced_bytes;
    report->produced_format = task->produced_format;
    struct lp_exchange_slot to = lp_plan_slot_for(run->phase->plan, work->step, &run->tiles[index]);
    if (to.bytes > 0)
        write_slot(run->phase->produced + to.offset, to.bytes, report);
}

static void run_step(void *context, const struct lp_phase *phase, const struct lp_phase_step *step)
{
    struct lp_host_workers *workers = context;
    struct lp_reduction *reduction = &workers->group.reduction;
    reduction->work = step->work;
    reduction->work.sums = workers->sums.start;
    for (size_t first = step->first_tile; first < step->end_tile; first += workers->group_tiles) {
        struct run run = {phase, &workers->group, phase->plan->tiles + first,
                          phase->reports + first};
        reduction->task_count = LP_MIN(step->end_tile - first, workers->group_tiles);
        memset(run.reports, 0, reduction->task_count * sizeof *run.reports);
        for (int source = 0; source < LP_MAX(step->work.step->source_count, 1); source++)
            add_source(&run, source, workers);
        for (size_t i = 0; i < reduction->task_count; i++)
            finish_tile(&run, i);
    }
}

lpcoll_result lp_phase_run_on_host(const struct lp_phase *phase)
{
    struct lp_host_workers *workers = NULL;
    LP_TRY(lp_exchanger_lock_workers(phase->plan->exchanger, &workers));
    uint64_t callers_mode = lp_float_mode_enter();
    lp_phase_visit(phase, run_step, workers);
    lp_float_mode_leave(callers_mode);
    lp_exchanger_unlock_workers(phase->plan->exchanger);
    if (lp_phase_has_empty_row(phase))
        memset(phase->produced, 0, phase->plan->row_padding);
    return LPCOLL_SUCCESS;
}
