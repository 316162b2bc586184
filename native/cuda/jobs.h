/* Turns tasks into jobs for the kernel, and launches a table of them. Nothing here allocates or
 * waits, and the caller owns all memory. */
#ifndef LP_CUDA_JOBS_H
#define LP_CUDA_JOBS_H

#include "cuda/device.h"
#include "cuda/kernels/job.h"
#include "reduce/task.h"

/* The jobs of one launch and their sources, in one run of host memory. That holds no address of
 * itself, so it may be copied to the device. */
struct lp_job_table {
    struct lp_job *jobs; /* the start of the run */
    struct lp_job_source *sources;
    size_t job_count, source_count;
    uint32_t shared_bytes; /* for the most demanding codec so far */
};

/* Where a task's bytes lie for the device, in its own memory or in pinned memory. */
struct lp_job_places {
    /* The step's sources that this job adds, in the schedule's order: from its first if
     * work->first, and up to its last if work->last. Their keys come from lp_task_key(). */
    const struct lp_job_source *sources;
    size_t source_count;
    lp_cu_address sum;    /* a tile of float32; only if not both work->first and work->last */
    lp_cu_address record; /* for the task's own record, or 0; only a step's last job writes it */
    size_t record_bytes;  /* a multiple of 16, and at least lp_job_record_bytes() */
    lp_cu_address report; /* for a struct lp_job_report, or 0 */
};

/* Whether jobs can do the segment's tasks, once lp_cuda_approve_codec() has approved its codec. */
bool lp_jobs_serve(const struct lp_call *call, const struct lp_segment *segment);

/* The largest record that the task makes, prefix included. Its step is no relay. */
size_t lp_job_record_bytes(const struct lp_work *work, const struct lp_task *task);

/* ---- Tables ---- */

static inline size_t lp_job_table_bytes(size_t jobs, size_t sources)
{
    return jobs * sizeof(struct lp_job) + sources * sizeof(struct lp_job_source);
}

/* An empty one. `memory` is aligned to 16 bytes, and has lp_job_table_bytes() for `most_jobs` and
 * for all the sources that will be added. */
struct lp_job_table lp_job_table_in(void *memory, size_t most_jobs);

/* From table->jobs to the end of the last source. */
static inline size_t lp_job_table_used_bytes(const struct lp_job_table *table)
{
    return (size_t)((char *)(table->sources + table->source_count) - (char *)table->jobs);
}

/* Adds the job that does what lp_task_run() would, for all of places->sources. Of the task it reads
 * `span`, `input`, `output` and `residual`. A result whose `output` is NULL is not stored. */
void lp_jobs_add_task(struct lp_job_table *table, const struct lp_work *work,
                      const struct lp_task *task, const struct lp_job_places *places);

/* For work that is no task. It sets the job's `codec` and `first_source`. */
void lp_jobs_add(struct lp_job_table *table, struct lp_job job, const struct lp_codec *codec,
                 const struct lp_job_source *sources);

/* ---- Launches ---- */

/* One launch, or none for an empty table, on any stream of the device, whose context is current.
 * The kernel reads the table's bytes at `copy` while it runs. That is best device memory; pinned
 * memory serves, but each block then waits for the bus twice. */
lpcoll_result lp_jobs_launch(const struct lp_cuda_device *device, lp_cu_stream stream,
                             const struct lp_job_table *table, lp_cu_address copy);

/* Sets the outcome of a task from its job's report, which the host can read by now. Fails if that
 * claims a larger payload than the task can make. */
lpcoll_result lp_job_collect(const struct lp_job_report *report, const struct lp_work *work,
                             struct lp_task *task);

#endif
