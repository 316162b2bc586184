#include "cuda/offload.h"

#include <string.h>

#include "cuda/module.h"
#include "transport/transport.h"

enum { PAYLOAD_ALIGNMENT = 16 };

/* The layout of a slot. The kernels' codecs have payloads of a fixed size, so those of a piece fit
 * into a frame. */
struct launch {
    struct lp_job jobs[LP_MOST_TILES_PER_PIECE];
    struct lp_job_report reports[LP_MOST_TILES_PER_PIECE];
    _Alignas(128) char received[LP_FRAME_MAX_BYTES];
    _Alignas(128) char produced[LP_FRAME_MAX_BYTES];
};

_Static_assert(sizeof(struct launch) <= LP_CUDA_LAUNCH_SLOT_BYTES, "a slot holds a launch");

static struct launch *launch_in(const struct lp_cuda_slot *slot)
{
    return (struct launch *)slot->memory;
}

/* ---- From a task to a job, as lp_task_run would do it ---- */

static enum lp_job_form form_of(enum lp_tile_format format, const struct lp_segment *segment)
{
    if (format == LP_TILE_CODED)
        return LP_FORM_CODED;
    return lp_job_form_of(format == LP_TILE_WIDE ? segment->wide : segment->value);
}

static enum lp_tile_format produced_format(const struct lp_work *work,
                                           const struct lp_segment *segment)
{
    return work->step->exact ? lp_plain_format(work, segment) : LP_TILE_CODED;
}

static void receive(struct lp_job *job, const struct lp_work *work, const struct lp_task *task,
                    const char *payload)
{
    job->received = lp_cu_address_of(payload);
    job->received_bytes = (uint32_t)task->received.size;
    job->received_key = lp_task_key(work, task, work->received_stream);
    job->received_form = form_of(task->received_format, task->span.segment);
}

static void store(struct lp_job *job, const struct lp_work *work, const struct lp_task *task)
{
    job->output = lp_cu_address_of(task->output);
    job->output_form = lp_job_form_of(task->span.segment->value);
    job->saturates_to = lp_saturation_limit(work, task->span.segment);
}

static void load(struct lp_job *job, const struct lp_work *work, const struct lp_task *task,
                 lp_cu_address sum)
{
    job->residual = lp_cu_address_of(task->residual);
    if (!work->first) {
        job->input = sum;
        job->input_form = LP_FORM_FLOAT32;
    } else if (work->step->adds_input) {
        job->input = lp_cu_address_of(task->input);
        job->input_form = lp_job_form_of(task->span.segment->value);
        job->headroom = (float)task->span.segment->headroom;
        job->flags |= task->residual ? LP_JOB_TAKES_RESIDUAL : 0;
    }
}

static void finish(struct lp_job *job, const struct lp_work *work, const struct lp_task *task,
                   char *payload)
{
    const struct lp_step *step = work->step;
    const struct lp_segment *segment = task->span.segment;
    if (step->role == LP_RESULT) {
        double divisor = lp_final_divisor(work->call, segment);
        job->divisor = divisor != 1 || step->exact ? (float)divisor : 0;
        job->flags |= LP_JOB_MEASURES_NORM;
        store(job, work, task);
    }
    if (task->produced)
        job->produced = lp_cu_address_of(payload);
    job->produced_form = form_of(produced_format(work, segment), segment);
    if (!step->exact) {
        job->produced_key = lp_task_key(work, task, work->stream);
        job->residual_factor = (float)lp_residual_factor(work, segment);
    }
}

static struct lp_job job_for(const struct lp_work *work, const struct lp_task *task,
                             const char *received, lp_cu_address sum, char *produced)
{
    struct lp_job job = {.count = (uint32_t)task->span.count};
    if (work->step->source_count > 0)
        receive(&job, work, task, received);
    if (work->step->role == LP_RELAY) {
        job.flags = task->received_format == LP_TILE_CODED ? 0 : LP_JOB_COPIES;
        store(&job, work, task);
        return job;
    }
    load(&job, work, task, sum);
    if (work->last) {
        finish(&job, work, task, produced);
    } else {
        job.produced = sum;
        job.produced_form = LP_FORM_FLOAT32;
    }
    return job;
}

/* Returns the number of jobs. They are the offloaded tasks, up to the first whose payload is too
 * long to be well formed: it and those after it keep reports that are not valid. */
static size_t write_jobs(struct launch *launch, const struct lp_work *work,
                         const struct lp_task *tasks, size_t count, lp_cu_address sums)
{
    memset(launch->reports, 0, count * sizeof *launch->reports);
    size_t jobs = 0;
    size_t received = 0;
    size_t produced = 0;
    for (const struct lp_task *task = tasks; task < tasks + count; task++) {
        if (!task->offloaded)
            continue;
        if (task->received.size > sizeof launch->received - received)
            break;
        launch->jobs[jobs++] = job_for(work, task, launch->received + received,
                                       sums + task->sum_offset, launch->produced + produced);
        if (task->received.size > 0)
            memcpy(launch->received + received, task->received.data, task->received.size);
        received += lp_round_up(task->received.size, PAYLOAD_ALIGNMENT);
        if (task->produced)
            produced += lp_round_up(lp_task_bound(work, task), PAYLOAD_ALIGNMENT);
    }
    return jobs;
}

/* ---- Launches ---- */

lpcoll_result lp_offload_start_jobs(struct lp_stream_context *stream,
                                    const struct lp_cuda_kernel *kernel, const struct lp_job *jobs,
                                    struct lp_job_report *reports, size_t count)
{
    struct lp_job_list list = {lp_cu_address_of(jobs), lp_cu_address_of(reports), kernel->codec};
    void *parameters[] = {&list};
    return lp_cu_check(lp_cu.launch(stream->device->module->codec_kernels[kernel->index],
                                    (unsigned)count, 1, 1, LP_JOB_THREADS, 1, 1,
                                    kernel->shared_bytes, stream->handle, parameters, NULL),
                       "launch a kernel");
}

static const struct lp_task *next_offloaded(const struct lp_task *task)
{
    while (!task->offloaded)
        task++;
    return task;
}

static lpcoll_result start_each_codec(struct lp_stream_context *stream, struct launch *launch,
                                      const struct lp_task *task, size_t jobs)
{
    for (size_t first = 0, end = 0; first < jobs; first = end) {
        const struct lp_segment *segment = next_offloaded(task)->span.segment;
        for (; end < jobs; end++, task++) {
            task = next_offloaded(task);
            if (task->span.segment->codec.digest != segment->codec.digest)
                break;
        }
        struct lp_cuda_kernel kernel;
        lp_cuda_kernel_for(&segment->codec, segment->value, &kernel);
        LP_TRY(lp_offload_start_jobs(stream, &kernel, launch->jobs + first, launch->reports + first,
                                     end - first));
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_offload_launch(struct lp_stream_context *stream, const struct lp_work *work,
                                const struct lp_task *tasks, size_t count,
                                struct lp_cuda_slot **launch)
{
    LP_TRY(lp_slot_take(stream, &stream->launches, launch));
    size_t jobs = write_jobs(launch_in(*launch), work, tasks, count, stream->sums);
    LP_TRY(start_each_codec(stream, launch_in(*launch), tasks, jobs));
    return lp_slot_mark(stream, *launch);
}

lpcoll_result lp_offload_collect(struct lp_cuda_slot *launch, const struct lp_work *work,
                                 struct lp_task *tasks, size_t count)
{
    lp_slot_release(launch);
    const struct launch *done = launch_in(launch);
    size_t next = 0;
    for (struct lp_task *task = tasks; task < tasks + count; task++) {
        if (!task->offloaded)
            continue;
        const struct lp_job *job = &done->jobs[next];
        const struct lp_job_report *report = &done->reports[next++];
        task->malformed = !report->is_valid;
        task->squared_error = report->squared_error;
        task->squared_norm = report->squared_norm;
        if (task->malformed || !task->produced)
            continue;
        if (report->produced_bytes > lp_task_bound(work, task))
            return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                           "a kernel reports a payload that is larger than its codec allows");
        task->produced_format = produced_format(work, task->span.segment);
        task->produced_bytes = report->produced_bytes;
        memcpy(task->produced, done->produced + (job->produced - lp_cu_address_of(done->produced)),
               task->produced_bytes);
    }
    return LPCOLL_SUCCESS;
}
