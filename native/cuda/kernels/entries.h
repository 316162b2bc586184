/* The kernels. They are C, which nvcc compiles for a GPU and the tests for the host. The including
 * file supplies:
 *
 *   KERNEL, STAGE                            mark an entry, and a function that is not inlined
 *   thread_index, block_index, block_count
 *   shared_memory, global_memory(address)
 *   prefetch_line(address)                   into the cache, with no wait
 *   sync_block                               a barrier
 *   warp_read(value, lane), warp_sum, warp_max    which all 32 lanes must call
 *   to_nearest, to_truncated                 as in codec/kernels/lanes.h
 *   widen_half, narrow_to_half               float16 conversions, which may give any NaN */
#ifndef LP_CUDA_KERNELS_ENTRIES_H
#define LP_CUDA_KERNELS_ENTRIES_H

/* First, since the codecs build on it. */
#include "cuda/kernels/lane.h"

#include "cuda/kernels/record.h"
#include "cuda/kernels/strided.h"

LP_INLINE void begin_job(const struct lp_job_list *list)
{
    enum { WORDS = sizeof(struct lp_job) / sizeof(uint64_t) };
    const struct lp_job *job = (const struct lp_job *)global_memory(list->jobs) + block_index();
    if (thread_index() < WORDS)
        ((uint64_t *)&block_memory()->job)[thread_index()] =
            ((const uint64_t *)job)[thread_index()];
    find_runs(&job->dealing);
    if (thread_index() == 0)
        block_memory()->report = (struct lp_job_report){0, 0, 0, 0, 0, 0, 0, 0};
    sync_block();
}

/* ---- Taking values in ---- */

/* Then the residual need not be cleared and read again, unless the rounding does not happen. */
LP_INLINE bool replaces_residual(const struct lp_job *job)
{
    return (job->flags & LP_JOB_TAKES_RESIDUAL) && job->residual_factor != 0;
}

LP_INLINE void load_input(const struct lp_job *job)
{
    if (job->flags & LP_JOB_TAKES_RESIDUAL)
        prefetch_residual();
    load_values(job->input, job->flags & LP_JOB_LOADS_SUM ? DENSE : DEALT, job->input_form,
                REPLACE);
    if (job->flags & LP_JOB_MEASURES_INPUT) {
        clear_padding();
        double squared_input = sum_squares();
        if (thread_index() == 0)
            block_memory()->report.squared_input = squared_input;
    }
    if (job->flags & LP_JOB_TAKES_RESIDUAL) {
        load_values(job->residual, DEALT, LP_FORM_FLOAT32, ADD);
        if (!replaces_residual(job))
            clear_residual();
    }
    if (job->headroom > 1)
        divide_values(job->headroom);
}

/* Each of these three is false if a payload is malformed. */
LP_INLINE bool add_payload(const struct lp_opened_source *source, enum landing landing)
{
    if (source->format == LP_TILE_CODED) {
        if (!fetch_payload(source->payload, source->bytes))
            return false;
        decode_payload(source->key, landing);
        return true;
    }
    if (source->bytes != tile_count() * form_bytes(plain_form(source->format)))
        return false;
    load_values(source->payload, DENSE, plain_form(source->format), landing);
    return true;
}

LP_INLINE bool copy_payload(const struct lp_job *job, const struct lp_opened_source *source)
{
    if (source->bytes != job->count * form_bytes(job->native_form))
        return false;
    if (job->output && job->dealing.runs)
        scatter_bits(job->output, source->payload, job->native_form);
    else if (job->output)
        block_copy(global_memory(job->output + job->dealing.first * form_bytes(job->native_form)),
                   global_memory(source->payload), source->bytes);
    return true;
}

/* Widening and narrowing would change the bits of a NaN. */
LP_INLINE bool only_copies(const struct lp_job *job)
{
    return (job->flags & LP_JOB_RELAYS) && block_memory()->sources[0].format != LP_TILE_CODED;
}

/* The first sources have been opened. */
LP_INLINE bool add_sources(const struct lp_job *job, uint64_t list)
{
    struct lp_job_report *report = &block_memory()->report;
    NOT_UNROLLED for (uint32_t i = 0; i < job->source_count; i++)
    {
        if (i % LP_SOURCES_AT_ONCE == 0) {
            if (i > 0)
                open_sources(list, i);
            sync_block();
        }
        prefetch_later_source(i + 1);
        const struct lp_opened_source *source = &block_memory()->sources[i % LP_SOURCES_AT_ONCE];
        if (thread_index() == 0) {
            bool relays = job->flags & LP_JOB_RELAYS;
            report->squared_error += source->squared_error;
            report->sources_error = relays ? source->sources_error : report->squared_error;
            report->squared_norm = relays ? source->squared_norm : 0;
            report->squared_input += source->squared_input;
        }
        bool is_sound = source->format != LP_TILE_FORMATS &&
                        (only_copies(job) ? copy_payload(job, source)
                                          : add_payload(source, job->input || i ? ADD : REPLACE));
        if (!is_sound) {
            if (thread_index() == 0)
                *report = (struct lp_job_report){0, 0, 0, 0, 0, 0, true, source->culprit};
            return false;
        }
    }
    return true;
}

/* ---- Giving values out ---- */

LP_INLINE void divide_sum(const struct lp_job *job)
{
    divide_values(job->divisor);
    struct lp_job_report *report = &block_memory()->report;
    if (thread_index() == 0)
        report->sources_error = report->squared_error /= (double)job->divisor * job->divisor;
}

LP_INLINE bool payload_fits(const struct lp_job *job)
{
    return block_memory()->code_bytes + block_memory()->other_bytes <= job->most_coded_bytes;
}

/* Returns whether the record carries the payload. Decoding twice costs less than the shared memory
 * for a second tile would. */
LP_INLINE bool round_values(const struct lp_job *job)
{
    struct lp_block_memory *memory = block_memory();
    encode_payload();
    bool fits = payload_fits(job);
    if (!fits && !(job->flags & LP_JOB_FINISHES)) {
        if (replaces_residual(job))
            clear_residual();
        return false;
    }
    if (fits && job->record)
        write_coded_record();

    if (job->residual_factor != 0 || job->count < LP_SHORT_TILE)
        decode_payload(job->key, SUBTRACT);
    if (job->residual_factor != 0)
        add_to_residual();
    if (job->count < LP_SHORT_TILE) {
        clear_padding();
        double measured = sum_squares();
        if (thread_index() == 0 && measured < INFINITY)
            memory->rounding_error = measured;
    }
    if (thread_index() == 0)
        memory->report.squared_error += memory->rounding_error;
    fits = payload_fits(job); /* again, since no register is left to keep it through a decoding */
    if (job->output || !fits)
        decode_payload(job->key, REPLACE);
    return fits;
}

LP_INLINE void finish_values(const struct lp_job *job)
{
    if (job->divisor != 0)
        divide_sum(job);
    clear_padding();
    if (job->flags & LP_JOB_MEASURES_NORM) {
        double squared_norm = sum_squares();
        if (thread_index() == 0)
            block_memory()->report.squared_norm = squared_norm;
    }
    bool is_coded = (job->flags & LP_JOB_ENCODES) && round_values(job);
    if (job->record && !is_coded)
        write_plain_record();
    if (job->output)
        store_values(job->output, job->flags & LP_JOB_STORES_SUM ? DENSE : DEALT, job->output_form);
}

/* ---- Entries ---- */

KERNEL void lp_run_jobs(const struct lp_job_list list)
{
    const struct lp_job *job = &block_memory()->job;
    begin_job(&list);
    prefetch_first_source(list.sources);
    open_sources(list.sources, 0);
    if (job->input)
        load_input(job);
    if (!add_sources(job, list.sources)) {
        if (replaces_residual(job))
            clear_residual();
        if (job->record)
            close_record(0, LP_TILE_FORMATS);
    } else if (!only_copies(job)) {
        finish_values(job);
    }
    if (thread_index() == 0 && job->report)
        *(struct lp_job_report *)global_memory(job->report) = block_memory()->report;
}

KERNEL void lp_copy_strided(const struct lp_strided_copy copy)
{
    copy_strided(&copy);
}

#endif
