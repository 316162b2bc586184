#include "cuda/offload.h"

#include <string.h>

#include "cuda/jobs.h"
#include "transport/transport.h"

/* The layout of a slot. The kernels' codecs have payloads of a fixed size, so those of a piece fit
 * into a frame. */
struct launch {
    struct lp_job jobs[LP_MOST_TILES_PER_PIECE];
    struct lp_job_source sources[LP_MOST_TILES_PER_PIECE];
    struct lp_job_report reports[LP_MOST_TILES_PER_PIECE];
    _Alignas(128) char received[LP_FRAME_MAX_BYTES];
    _Alignas(128) char produced[LP_FRAME_MAX_BYTES];
};

_Static_assert(sizeof(struct launch) <= LP_CUDA_LAUNCH_SLOT_BYTES, "a slot holds a launch");

static struct launch *launch_in(const struct lp_cuda_slot *slot)
{
    return (struct launch *)slot->memory;
}

static struct lp_job_source copy_record(char *record, const struct lp_work *work,
                                        const struct lp_task *task)
{
    struct lp_tile_prefix prefix = {task->received.size, task->received_format};
    memcpy(record, &prefix, sizeof prefix);
    memcpy(record + sizeof prefix, task->received.data, task->received.size);
    return (struct lp_job_source){
        .record = lp_cu_address_of(record),
        .key = lp_task_key(work, task, work->received_stream),
        .record_bytes = (uint32_t)lp_tile_record_bytes(task->received.size),
    };
}

/* The jobs are the offloaded tasks, up to the first whose payload is too long to be well formed. */
static struct lp_job_table write_jobs(struct launch *launch, const struct lp_work *work,
                                      const struct lp_task *tasks, size_t count, lp_cu_address sums)
{
    for (size_t i = 0; i < count; i++)
        launch->reports[i] = (struct lp_job_report){.malformed = true};
    struct lp_job_table table = lp_job_table_in(launch->jobs, LP_MOST_TILES_PER_PIECE);
    size_t received = 0;
    size_t produced = 0;
    for (const struct lp_task *task = tasks; task < tasks + count; task++) {
        if (!task->offloaded)
            continue;
        if (lp_tile_record_bytes(task->received.size) > sizeof launch->received - received)
            break;
        struct lp_job_source source = {0};
        struct lp_job_places places = {.sources = &source,
                                       .source_count = work->step->source_count > 0,
                                       .sum = sums + task->sum_offset,
                                       .report =
                                           lp_cu_address_of(&launch->reports[table.job_count])};
        if (places.source_count > 0)
            source = copy_record(launch->received + received, work, task);
        if (task->produced) {
            places.record = lp_cu_address_of(launch->produced + produced);
            places.record_bytes = lp_job_record_bytes(work, task);
        }
        lp_jobs_add_task(&table, work, task, &places);
        received += source.record_bytes;
        produced += places.record_bytes;
    }
    return table;
}

lpcoll_result lp_offload_launch(struct lp_stream_context *stream, const struct lp_work *work,
                                const struct lp_task *tasks, size_t count,
                                struct lp_cuda_slot **launch)
{
    LP_TRY(lp_slot_take(stream, &stream->launches, launch));
    struct lp_job_table table = write_jobs(launch_in(*launch), work, tasks, count, stream->sums);
    LP_TRY(lp_jobs_launch(stream->device, stream->handle, &table, lp_cu_address_of(table.jobs)));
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
        LP_TRY(lp_job_collect(&done->reports[next++], work, task));
        if (task->malformed || !task->produced)
            continue;
        const char *record = done->produced + (job->record - lp_cu_address_of(done->produced));
        memcpy(task->produced, record + sizeof(struct lp_tile_prefix), task->produced_bytes);
    }
    return LPCOLL_SUCCESS;
}
