/* The kernels. They are C, which nvcc compiles for a GPU and the tests for the host. The including
 * file supplies:
 *
 *   KERNEL, STAGE                            mark an entry, and a function that is not inlined
 *   thread_index, block_index, block_count
 *   shared_memory, global_memory(address)
 *   sync_block                               a barrier
 *   warp_read(value, lane), warp_sum, warp_max    which all 32 lanes must call
 *   to_nearest, to_truncated                 as in codec/kernels/lanes.h
 *   widen_half, narrow_to_half               float16 conversions, which may give any NaN */
#ifndef LP_CUDA_KERNELS_ENTRIES_H
#define LP_CUDA_KERNELS_ENTRIES_H

/* First, since the codecs build on it. */
#include "cuda/kernels/lane.h"

#include "cuda/kernels/adaptive.h"
#include "cuda/kernels/packed.h"
#include "cuda/kernels/strided.h"

/* As payload.h describes. The calls become direct ones, since run_job() is inlined. */
struct family {
    bool (*fetch)(void);
    void (*decode)(uint64_t key, enum landing landing);
    struct encoded (*encode)(void);
};

LP_INLINE void begin_job(const struct lp_job_list *list)
{
    enum { WORDS = sizeof(struct lp_job) / sizeof(uint64_t) };
    const struct lp_job *job = (const struct lp_job *)global_memory(list->jobs) + block_index();
    if (thread_index() < WORDS)
        ((uint64_t *)&block_memory()->job)[thread_index()] =
            ((const uint64_t *)job)[thread_index()];
    if (thread_index() == 0)
        block_memory()->codec = list->codec;
    sync_block();
}

LP_INLINE void take_input(const struct lp_job *job)
{
    load_values(job->input, job->input_form, REPLACE);
    if (job->flags & LP_JOB_TAKES_RESIDUAL) {
        load_values(job->residual, LP_FORM_FLOAT32, ADD);
        clear_residual();
    }
    if (job->headroom > 1)
        divide_values(job->headroom);
}

LP_INLINE bool take_received(const struct lp_job *job, struct family family)
{
    enum landing landing = job->input ? ADD : REPLACE;
    if (job->received_form == LP_FORM_CODED) {
        if (!family.fetch())
            return false;
        family.decode(job->received_key, landing);
        return true;
    }
    if (job->received_bytes != job->count * form_bytes(job->received_form))
        return false;
    load_values(job->received, job->received_form, landing);
    return true;
}

LP_INLINE bool copy_received(const struct lp_job *job)
{
    if (job->received_bytes != job->count * form_bytes(job->output_form))
        return false;
    block_copy(global_memory(job->output), global_memory(job->received), job->received_bytes);
    return true;
}

/* Decoding twice costs less than the shared memory for a second tile would. */
LP_INLINE void make_coded(const struct lp_job *job, struct family family,
                          struct lp_job_report *report)
{
    struct encoded encoded = family.encode();
    if (thread_index() == 0) {
        report->squared_error = encoded.squared_error;
        report->produced_bytes = encoded.bytes;
    }
    if (job->residual_factor != 0 || job->count < LP_SHORT_TILE)
        family.decode(job->produced_key, SUBTRACT);
    if (job->residual_factor != 0)
        add_to_residual();
    if (job->count < LP_SHORT_TILE) {
        clear_padding();
        double measured = sum_squares();
        if (thread_index() == 0 && measured < INFINITY)
            report->squared_error = measured;
    }
    if (job->output)
        family.decode(job->produced_key, REPLACE);
}

LP_INLINE bool run_stages(const struct lp_job *job, struct family family,
                          struct lp_job_report *report)
{
    if (job->input)
        take_input(job);
    if (job->received && !take_received(job, family))
        return false;
    if (job->divisor != 0)
        divide_values(job->divisor);
    clear_padding();
    if (job->flags & LP_JOB_MEASURES_NORM) {
        double squared_norm = sum_squares();
        if (thread_index() == 0)
            report->squared_norm = squared_norm;
    }
    if (job->produced && job->produced_form == LP_FORM_CODED) {
        make_coded(job, family, report);
    } else if (job->produced) {
        store_values(job->produced, job->produced_form);
        if (thread_index() == 0)
            report->produced_bytes = job->count * form_bytes(job->produced_form);
    }
    if (job->output)
        store_values(job->output, job->output_form);
    return true;
}

LP_INLINE void run_job(const struct lp_job_list *list, struct family family)
{
    begin_job(list);
    const struct lp_job *job = &block_memory()->job;
    /* Only the first thread touches the report. In shared memory it takes up no registers. */
    struct lp_job_report *report = &block_memory()->report;
    if (thread_index() == 0)
        *report = (struct lp_job_report){0, 0, 0, 0};
    bool is_valid =
        job->flags & LP_JOB_COPIES ? copy_received(job) : run_stages(job, family, report);
    if (thread_index() == 0) {
        report->is_valid = is_valid;
        ((struct lp_job_report *)global_memory(list->reports))[block_index()] = *report;
    }
}

KERNEL void lp_integer_jobs(const struct lp_job_list list)
{
    run_job(&list, (struct family){integer_fetch, integer_decode, integer_encode});
}

KERNEL void lp_minifloat_jobs(const struct lp_job_list list)
{
    run_job(&list, (struct family){minifloat_fetch, minifloat_decode, minifloat_encode});
}

KERNEL void lp_adaptive_jobs(const struct lp_job_list list)
{
    run_job(&list, (struct family){adaptive_fetch, adaptive_decode, adaptive_encode});
}

KERNEL void lp_copy_strided(const struct lp_strided_copy copy)
{
    copy_strided(&copy);
}

#endif
