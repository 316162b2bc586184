#include "cuda/jobs.h"

#include "cuda/module.h"
#include "reduce/step_codec.h"

bool lp_jobs_serve(const struct lp_call *call, const struct lp_segment *segment)
{
    if (!call->spec.reduces && !segment->codec.coded)
        return segment->value_bytes == 2 || segment->value_bytes == 4;
    bool sums = call->spec.op == LPCOLL_SUM || call->spec.op == LPCOLL_AVG;
    return sums && lp_cuda_serves(&segment->codec, segment->value);
}

/* ---- Sizes ---- */

static bool encodes(const struct lp_work *work, const struct lp_segment *segment)
{
    return !work->step->exact && segment->codec.coded;
}

static size_t plain_bytes(const struct lp_work *work, const struct lp_task *task)
{
    const struct lp_segment *segment = task->span.segment;
    bool is_wide = lp_plain_format(work, segment) == LP_TILE_WIDE;
    return task->span.count * (is_wide ? segment->wide_bytes : segment->value_bytes);
}

/* A larger payload travels plain. */
static size_t most_coded_bytes(const struct lp_work *work, const struct lp_task *task)
{
    size_t bound = lp_task_bound(work, task);
    return lp_may_exceed_plain(task->span.segment)
               ? LP_MIN(bound, plain_bytes(work, task) + LP_TILE_ALLOWANCE)
               : bound;
}

static size_t most_payload_bytes(const struct lp_work *work, const struct lp_task *task)
{
    return encodes(work, task->span.segment) ? most_coded_bytes(work, task)
                                             : plain_bytes(work, task);
}

size_t lp_job_record_bytes(const struct lp_work *work, const struct lp_task *task)
{
    return lp_tile_record_bytes(most_payload_bytes(work, task));
}

/* ---- From a task to a job, as lp_task_run would do it ---- */

static void load(struct lp_job *job, const struct lp_work *work, const struct lp_task *task,
                 lp_cu_address sum)
{
    job->residual = lp_cu_address_of(task->residual);
    if (!work->first) {
        job->flags |= LP_JOB_LOADS_SUM;
        job->input = sum;
        job->input_form = LP_FORM_FLOAT32;
    } else if (work->step->adds_input) {
        job->input = lp_cu_address_of(task->input);
        job->input_form = job->native_form;
        job->headroom = (float)task->span.segment->headroom;
        job->flags |= task->residual ? LP_JOB_TAKES_RESIDUAL : 0;
        job->flags |= lp_is_measured(work->call, task->span.segment) ? LP_JOB_MEASURES_INPUT : 0;
    }
}

static void store(struct lp_job *job, const struct lp_work *work, const struct lp_task *task)
{
    job->output = lp_cu_address_of(task->output);
    job->output_form = job->native_form;
    job->saturates_to = lp_saturation_limit(work, task->span.segment);
}

static void finish(struct lp_job *job, const struct lp_work *work, const struct lp_task *task)
{
    const struct lp_segment *segment = task->span.segment;
    if (work->step->role == LP_RESULT) {
        double divisor = lp_final_divisor(work->call, segment);
        bool divides = divisor != 1 || (!encodes(work, segment) && !segment->codec.lossless);
        bool measures = work->call->lossy && segment->wide == LPCOLL_FLOAT32;
        job->divisor = divides ? (float)divisor : 0;
        job->flags |= LP_JOB_FINISHES | (measures ? LP_JOB_MEASURES_NORM : 0);
        store(job, work, task);
    }
    job->plain_format = lp_plain_format(work, segment);
    if (encodes(work, segment)) {
        job->flags |= LP_JOB_ENCODES;
        job->key = lp_task_key(work, task, work->stream);
        job->residual_factor = (float)lp_residual_factor(work, segment);
        job->most_coded_bytes = (uint32_t)most_coded_bytes(work, task);
    }
}

/* ---- Tables ---- */

struct lp_job_table lp_job_table_in(void *memory, size_t most_jobs)
{
    struct lp_job *jobs = memory;
    return (struct lp_job_table){.jobs = jobs,
                                 .sources = (struct lp_job_source *)(jobs + most_jobs)};
}

void lp_jobs_add(struct lp_job_table *table, struct lp_job job, const struct lp_codec *codec,
                 const struct lp_job_source *sources)
{
    uint32_t shared_bytes = lp_cuda_describe_codec(codec, &job.codec);
    table->shared_bytes = LP_MAX(table->shared_bytes, shared_bytes);
    job.first_source = (uint32_t)table->source_count;
    table->jobs[table->job_count++] = job;
    for (uint32_t i = 0; i < job.source_count; i++)
        table->sources[table->source_count++] = sources[i];
}

void lp_jobs_add_task(struct lp_job_table *table, const struct lp_work *work,
                      const struct lp_task *task, const struct lp_job_places *places)
{
    struct lp_job job = {.count = (uint16_t)task->span.count,
                         .dealing = task->dealing,
                         .native_form = lp_job_form_of(task->span.segment->value),
                         .source_count = (uint32_t)places->source_count,
                         .report = places->report};
    if (work->step->role == LP_RELAY) {
        job.flags = LP_JOB_RELAYS;
        store(&job, work, task);
    } else if (work->last) {
        load(&job, work, task, places->sum);
        finish(&job, work, task);
        job.record = places->record;
        job.record_bytes = (uint32_t)places->record_bytes;
    } else {
        load(&job, work, task, places->sum);
        job.flags |= LP_JOB_STORES_SUM;
        job.output = places->sum;
        job.output_form = LP_FORM_FLOAT32;
    }
    lp_jobs_add(table, job, &task->span.segment->codec, places->sources);
    struct lp_codec encoder = lp_step_codec(work, task->span.segment);
    struct lp_job_codec *codec = &table->jobs[table->job_count - 1].codec;
    codec->bits = encoder.bits;
    codec->rounding = encoder.rounding;
    codec->bias = encoder.bias;
    codec->log2_terms = encoder.log2_terms;
}

/* ---- Launches ---- */

lpcoll_result lp_jobs_launch(const struct lp_cuda_device *device, lp_cu_stream stream,
                             const struct lp_job_table *table, lp_cu_address copy)
{
    if (table->job_count == 0)
        return LPCOLL_SUCCESS;
    lp_cu_address sources = lp_cu_address_of(table->sources) - lp_cu_address_of(table->jobs);
    struct lp_job_list list = {.jobs = copy, .sources = copy + sources};
    void *parameters[] = {&list};
    return lp_cu_check(lp_cu.launch(device->module->run_jobs, (unsigned)table->job_count, 1, 1,
                                    LP_JOB_THREADS, 1, 1, table->shared_bytes, stream, parameters,
                                    NULL),
                       "launch a kernel");
}

lpcoll_result lp_job_collect(const struct lp_job_report *report, const struct lp_work *work,
                             struct lp_task *task)
{
    task->malformed = report->malformed;
    if (task->malformed)
        return LPCOLL_SUCCESS;
    if (report->produced_bytes > most_payload_bytes(work, task))
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "a kernel reports a payload that is larger than its codec allows");
    task->produced_format = (enum lp_tile_format)report->produced_format;
    task->produced_bytes = report->produced_bytes;
    task->squared_error = report->squared_error;
    task->squared_norm = report->squared_norm;
    task->squared_input = report->squared_input;
    return LPCOLL_SUCCESS;
}
