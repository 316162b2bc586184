/* Reads and writes the records of call/message.h in global memory. */
#ifndef LP_CUDA_KERNELS_RECORD_H
#define LP_CUDA_KERNELS_RECORD_H

#include "cuda/kernels/families.h"

enum { PREFIX_BYTES = sizeof(struct lp_tile_prefix) };

LP_INLINE unsigned plain_form(unsigned format)
{
    unsigned native = block_memory()->job.native_form;
    return format == LP_TILE_WIDE && native != LP_FORM_BITS16 ? (unsigned)LP_FORM_FLOAT32 : native;
}

/* ---- Reading ---- */

LP_INLINE struct lp_opened_source open_source(struct lp_job_source source)
{
    struct lp_tile_prefix prefix = {0, LP_TILE_FORMATS};
    struct lp_job_report report = {0, 0, 0, 0, 0, 0, 0, 0};
    if (source.record_bytes >= PREFIX_BYTES)
        prefix = *(const struct lp_tile_prefix *)global_memory(source.record);
    if (source.report)
        report = *(const struct lp_job_report *)global_memory(source.report);
    bool is_sound = prefix.format < LP_TILE_FORMATS && !report.malformed &&
                    prefix.payload_bytes <= source.record_bytes - PREFIX_BYTES;
    return (struct lp_opened_source){
        .payload = source.record + PREFIX_BYTES,
        .key = source.key,
        .squared_error = report.squared_error,
        .sources_error = report.sources_error,
        .squared_norm = report.squared_norm,
        .squared_input = report.squared_input,
        .bytes = (uint32_t)prefix.payload_bytes,
        .format = is_sound ? (uint32_t)prefix.format : (uint32_t)LP_TILE_FORMATS,
        .culprit = report.malformed ? report.culprit : source.sender,
    };
}

LP_INLINE const struct lp_job_source *job_source(uint64_t list, uint32_t index)
{
    return (const struct lp_job_source *)global_memory(list) + block_memory()->job.first_source +
           index;
}

/* A thread for each of the job's sources from `first` on, so that their loads overlap. There is no
 * barrier. */
LP_INLINE void open_sources(uint64_t list, uint32_t first)
{
    uint32_t index = first + thread_index();
    if (thread_index() < LP_SOURCES_AT_ONCE && index < block_memory()->job.source_count)
        block_memory()->sources[thread_index()] = open_source(*job_source(list, index));
}

/* It need not wait for the prefix. */
LP_INLINE void prefetch_first_source(uint64_t list)
{
    if (block_memory()->job.source_count > 0)
        block_prefetch(job_source(list, 0)->record, job_source(list, 0)->record_bytes);
}

/* If the job has that source, and it was opened with the one before it. */
LP_INLINE void prefetch_later_source(uint32_t index)
{
    const struct lp_opened_source *source = &block_memory()->sources[index % LP_SOURCES_AT_ONCE];
    if (index < block_memory()->job.source_count && index % LP_SOURCES_AT_ONCE != 0 &&
        source->format != LP_TILE_FORMATS)
        block_prefetch(source->payload, source->bytes);
}

/* ---- Writing ---- */

/* Writes what surrounds a payload: the prefix, and the zeros after it. */
STAGE void close_record(uint32_t payload_bytes, uint32_t format)
{
    const struct lp_job *job = &block_memory()->job;
    uint8_t *record = global_memory(job->record);
    if (thread_index() == 0) {
        *(struct lp_tile_prefix *)record = (struct lp_tile_prefix){payload_bytes, format};
        block_memory()->report.produced_bytes = payload_bytes;
        block_memory()->report.produced_format = format;
    }
    uint32_t end = PREFIX_BYTES + payload_bytes, odd_bytes = -end % sizeof(struct four_words);
    if (thread_index() < odd_bytes)
        record[end + thread_index()] = 0;
    struct four_words zeros = {{0}};
    NOT_UNROLLED for (uint32_t at = end + odd_bytes + thread_index() * sizeof zeros;
                      at < job->record_bytes; at += LP_JOB_THREADS * sizeof zeros)
    {
        *(struct four_words *)(record + at) = zeros;
    }
}

LP_INLINE void write_coded_record(void)
{
    uint32_t code_bytes = block_memory()->code_bytes, other_bytes = block_memory()->other_bytes;
    uint8_t *payload = global_memory(block_memory()->job.record + PREFIX_BYTES);
    block_copy(payload + (starts_with_codes() ? 0 : other_bytes), shared_codes(), code_bytes);
    block_copy(payload + (starts_with_codes() ? code_bytes : 0), after_codes(), other_bytes);
    close_record(code_bytes + other_bytes, LP_TILE_CODED);
}

LP_INLINE void write_plain_record(void)
{
    const struct lp_job *job = &block_memory()->job;
    store_values(job->record + PREFIX_BYTES, DENSE, plain_form(job->plain_format));
    close_record(job->count * form_bytes(plain_form(job->plain_format)), job->plain_format);
}

#endif
