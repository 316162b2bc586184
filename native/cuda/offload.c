#include "cuda/offload.h"

#include <string.h>

#include "cuda/module.h"
#include "transport/transport.h"

enum { PAYLOAD_ALIGNMENT = 16 };

/* The layout of a slot. Payloads lie no farther apart than in a frame. */
struct launch {
    struct lp_job jobs[LP_OFFLOAD_MOST_TASKS];
    struct lp_job_report reports[LP_OFFLOAD_MOST_TASKS];
    _Alignas(128) char received[LP_FRAME_MAX_BYTES];
    _Alignas(128) char produced[LP_FRAME_MAX_BYTES];
};

_Static_assert(sizeof(struct launch) <= LP_CUDA_LAUNCH_SLOT_BYTES, "a slot holds a launch");

static struct launch *launch_in(const struct lp_cuda_slot *slot)
{
    return (struct launch *)slot->memory;
}

/* ---- From a task to a job, as lp_task_run would do it ---- */

static void hear(struct lp_job *job, const struct lp_work *work, const struct lp_task *task,
                 const char *payload)
{
    job->received = lp_cu_address_of(payload);
    job->received_bytes = (uint32_t)task->received.size;
    job->received_key = lp_task_key(work, task, work->received->stream);
    if (!work->received->exact)
        job->received_form = LP_FORM_CODED;
    else if (task->received.size == task->span.count * sizeof(float))
        job->received_form = LP_FORM_FLOAT32;
    else
        job->received_form = lp_job_form_of(task->span.segment->value);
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
    if (step->role == LP_PARTIAL || lp_step_makes_message(step))
        job->produced = lp_cu_address_of(payload);
    if (!step->exact) {
        job->produced_form = LP_FORM_CODED;
        job->produced_key = lp_task_key(work, task, work->stream);
        job->residual_factor = (float)lp_residual_factor(work, segment);
    } else if (step->role == LP_RESULT || lp_sends_only_input(work, segment)) {
        job->produced_form = lp_job_form_of(segment->value);
    } else {
        job->produced_form = LP_FORM_FLOAT32;
    }
}

static struct lp_job job_for(const struct lp_work *work, const struct lp_task *task,
                             const char *received, lp_cu_address sum, char *made)
{
    struct lp_job job = {.count = (uint32_t)task->span.count};
    if (work->step->source_count > 0)
        hear(&job, work, task, received);
    if (work->step->role == LP_RELAY) {
        job.flags = work->received->exact ? LP_JOB_COPIES : 0;
        store(&job, work, task);
        return job;
    }
    load(&job, work, task, sum);
    if (work->last) {
        finish(&job, work, task, made);
    } else {
        job.produced = sum;
        job.produced_form = LP_FORM_FLOAT32;
    }
    return job;
}

static void write_jobs(struct launch *launch, const struct lp_work *work,
                       const struct lp_task *tasks, size_t count, lp_cu_address sums)
{
    char *received = launch->received;
    char *made = launch->produced;
    for (size_t i = 0; i < count; i++) {
        const struct lp_task *task = &tasks[i];
        launch->jobs[i] = job_for(work, task, received, sums + task->sum_offset, made);
        launch->reports[i] = (struct lp_job_report){0};
        if (task->received.size > 0)
            memcpy(received, task->received.data, task->received.size);
        received += lp_round_up(task->received.size, PAYLOAD_ALIGNMENT);
        if (work->last && work->step->role != LP_RELAY && launch->jobs[i].produced)
            made += lp_round_up(lp_task_bound(work, task), PAYLOAD_ALIGNMENT);
    }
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

static lpcoll_result start_each_codec(struct lp_stream_context *stream, struct launch *launch,
                                      const struct lp_task *tasks, size_t count)
{
    for (size_t first = 0, end = 0; first < count; first = end) {
        const struct lp_segment *segment = tasks[first].span.segment;
        while (end < count && tasks[end].span.segment->codec.digest == segment->codec.digest)
            end++;
        struct lp_cuda_kernel kernel;
        lp_cuda_kernel_for(&segment->codec, segment->value, &kernel);
        LP_TRY(lp_offload_start_jobs(stream, &kernel, launch->jobs + first, launch->reports + first,
                                     end - first));
    }
    return LPCOLL_SUCCESS;
}

/* The launches up to this number have ended. */
static lpcoll_result read_reports(struct lp_offload *offload, uint64_t number)
{
    for (size_t slot = 0; slot < LP_CUDA_SLOTS; slot++) {
        struct lp_unread_launch *unread = &offload->unread[slot];
        const struct launch *launch = launch_in(&offload->stream->launches.slots[slot]);
        for (; unread->number <= number && unread->jobs > 0; unread->jobs--) {
            if (!launch->reports[unread->jobs - 1].is_valid)
                return lp_refuse_frame(unread->peer);
        }
    }
    return LPCOLL_SUCCESS;
}

static struct lp_unread_launch *unread_in(struct lp_offload *offload,
                                          const struct lp_cuda_slot *slot)
{
    return &offload->unread[slot - offload->stream->launches.slots];
}

lpcoll_result lp_offload_launch(struct lp_offload *offload, const struct lp_work *work,
                                const struct lp_task *tasks, size_t count, int peer,
                                struct lp_cuda_slot **launch)
{
    struct lp_stream_context *stream = offload->stream;
    LP_TRY(lp_slot_take(stream, &stream->launches, launch));
    struct lp_unread_launch *unread = unread_in(offload, *launch);
    LP_TRY(read_reports(offload, unread->number));
    write_jobs(launch_in(*launch), work, tasks, count, stream->sums);
    LP_TRY(start_each_codec(stream, launch_in(*launch), tasks, count));
    *unread = (struct lp_unread_launch){++offload->launches, count, peer};
    return lp_slot_mark(stream, *launch);
}

lpcoll_result lp_offload_collect(struct lp_offload *offload, const struct lp_work *work,
                                 struct lp_cuda_slot *launch, struct lp_task *tasks, size_t count)
{
    LP_TRY(lp_slot_await(offload->stream, launch));
    LP_TRY(read_reports(offload, unread_in(offload, launch)->number));
    const struct launch *done = launch_in(launch);
    for (size_t i = 0; i < count; i++) {
        struct lp_task *task = &tasks[i];
        task->produced_bytes = done->reports[i].produced_bytes;
        task->squared_error = done->reports[i].squared_error;
        task->squared_norm = done->reports[i].squared_norm;
        if (!task->produced)
            continue;
        if (task->produced_bytes > lp_task_bound(work, task))
            return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                           "a kernel reports a payload that is larger than its codec allows");
        memcpy(task->produced,
               done->produced + (done->jobs[i].produced - lp_cu_address_of(done->produced)),
               task->produced_bytes);
    }
    lp_slot_release(launch);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_offload_finish(struct lp_offload *offload)
{
    if (offload->launches == 0)
        return LPCOLL_SUCCESS;
    LP_TRY(lp_stream_finish(offload->stream));
    return read_reports(offload, offload->launches);
}
