/* What a job must produce, by the CPU's codecs and arithmetic. */
#ifndef LP_TESTS_KERNELS_REFERENCE_H
#define LP_TESTS_KERNELS_REFERENCE_H

#include "kernels/trial.h"

static size_t dropped; /* payloads that did not fit */

static inline void expect_stored(const struct lp_job *job, const float *values, unsigned form,
                                 void *out)
{
    static float saturated[LP_TILE_VALUES];
    for (size_t i = 0; i < job->count; i++) {
        bool saturates = form == LP_FORM_FLOAT16 && fabsf(values[i]) > 65504 &&
                         fabsf(values[i]) <= job->saturates_to;
        saturated[i] = saturates ? copysignf(65504, values[i]) : values[i];
    }
    lp_convert(LPCOLL_FLOAT32, saturated, dtypes[form], out, job->count);
}

static inline struct lp_tile_prefix prefix_of(const struct buffer *record)
{
    struct lp_tile_prefix prefix = {0, LP_TILE_FORMATS};
    if (record->bytes >= sizeof prefix)
        memcpy(&prefix, on_host(record), sizeof prefix);
    return prefix;
}

static inline void *payload_of(const struct buffer *record)
{
    return (char *)on_host(record) + sizeof(struct lp_tile_prefix);
}

static inline bool is_copy(const struct trial *trial)
{
    return trial->job.flags & LP_JOB_RELAYS &&
           prefix_of(&trial->buffers[SOURCES]).format != LP_TILE_CODED;
}

static inline bool expect_source(const struct trial *trial, uint32_t index, float *values)
{
    static float term[LP_TILE_VALUES];
    const struct lp_job *job = &trial->job;
    const struct buffer *record = &trial->buffers[SOURCES + index];
    struct lp_tile_prefix prefix = prefix_of(record);
    if (prefix.format >= LP_TILE_FORMATS || prefix.payload_bytes > record->bytes - sizeof prefix)
        return false;
    bool adds = job->input || index > 0;
    if (prefix.format == LP_TILE_CODED) {
        struct lp_tile tile = tile_of(job, trial->sources[index].key);
        return trial->codec->coded && prefix.payload_bytes <= bound_of(trial) &&
               lp_codec_decode(trial->codec, &tile, payload_of(record), prefix.payload_bytes,
                               adds ? values : NULL, values);
    }
    unsigned form = is_copy(trial) ? job->native_form : form_of(job, prefix.format);
    if (prefix.payload_bytes != job->count * form_bytes(form))
        return false;
    if (is_copy(trial))
        memcpy(on_host(&trial->buffers[OUTPUT]), payload_of(record), prefix.payload_bytes);
    lp_convert(dtypes[form], payload_of(record), LPCOLL_FLOAT32, adds ? term : values, job->count);
    if (adds)
        lp_combine(LPCOLL_FLOAT32, LPCOLL_SUM, values, term, values, job->count);
    return true;
}

static inline struct lp_job_report expect_sources(const struct trial *trial, float *values,
                                                  double squared_input)
{
    struct lp_job_report report = {.squared_input = squared_input};
    for (uint32_t i = 0; i < trial->job.source_count; i++) {
        struct lp_job_report earlier = {0};
        if (trial->sources[i].report)
            earlier = trial->source_reports[i];
        if (earlier.malformed)
            return (struct lp_job_report){.malformed = true, .culprit = earlier.culprit};
        if (!expect_source(trial, i, values))
            return (struct lp_job_report){.malformed = true, .culprit = trial->sources[i].sender};
        report.squared_error += earlier.squared_error;
        report.squared_input += earlier.squared_input;
        report.sources_error = report.squared_error;
        if (trial->job.flags & LP_JOB_RELAYS) {
            report.sources_error = earlier.sources_error;
            report.squared_norm = earlier.squared_norm;
        }
    }
    return report;
}

static inline void expect_record(const struct trial *trial, const void *payload, size_t bytes,
                                 uint32_t format, struct lp_job_report *report)
{
    const struct buffer *record = &trial->buffers[RECORD];
    if (!record->host)
        return;
    memset(on_host(record), 0, record->bytes);
    memcpy(on_host(record), &(struct lp_tile_prefix){bytes, format}, sizeof(struct lp_tile_prefix));
    memcpy(payload_of(record), payload, bytes);
    report->produced_bytes = (uint32_t)bytes;
    report->produced_format = format;
}

/* False if the payload is dropped. */
static inline bool expect_coded(const struct trial *trial, float *values,
                                struct lp_job_report *report)
{
    static float rounded[LP_TILE_VALUES];
    static _Alignas(8) uint8_t payload[LP_TILE_MAX_BYTES];
    const struct lp_job *job = &trial->job;
    struct lp_tile tile = tile_of(job, job->key);
    double squared_error = 0;
    size_t bytes = lp_codec_encode(trial->codec, &tile, values, payload, &squared_error);
    bool fits = bytes <= job->most_coded_bytes;
    dropped += !fits;
    if (fits)
        expect_record(trial, payload, bytes, LP_TILE_CODED, report);
    else if (!(job->flags & LP_JOB_FINISHES))
        return false;
    CHECK(lp_codec_decode(trial->codec, &tile, payload, bytes, NULL, rounded), "%s",
          trial->codec->name);
    if (job->residual_factor != 0)
        lp_residual_keep(LPCOLL_FLOAT32, values, rounded, job->residual_factor,
                         on_host(&trial->buffers[RESIDUAL]), job->count);
    report->squared_error += squared_error;
    /* Without scales, an overflow hides the errors of a block on the CPU, and of a group here. */
    bool has_scales =
        trial->codec->scaling == LP_SCALE_BLOCK || trial->codec->scaling == LP_SCALE_MX;
    if (!has_scales && !isfinite(lp_sum_squares(LPCOLL_FLOAT32, values, job->count)))
        report->squared_error = NAN;
    memcpy(values, rounded, job->count * sizeof *values);
    return fits;
}

/* Does the job on the host's copies of its buffers. */
static inline struct lp_job_report expect(const struct trial *trial)
{
    static float values[LP_TILE_VALUES], plain[LP_TILE_VALUES];
    const struct lp_job *job = &trial->job;
    const struct buffer *buffers = trial->buffers;
    if (job->input)
        lp_convert(dtypes[job->input_form], on_host(&buffers[INPUT]), LPCOLL_FLOAT32, values,
                   job->count);
    bool measures = job->flags & LP_JOB_MEASURES_INPUT;
    double squared_input = measures ? lp_sum_squares(LPCOLL_FLOAT32, values, job->count) : 0;
    if (job->flags & LP_JOB_TAKES_RESIDUAL)
        lp_residual_take(LPCOLL_FLOAT32, values, 1, on_host(&buffers[RESIDUAL]), values,
                         job->count);
    if (job->headroom > 1)
        lp_divide(LPCOLL_FLOAT32, values, job->headroom, values, job->count);
    struct lp_job_report report = expect_sources(trial, values, squared_input);
    if (report.malformed)
        expect_record(trial, plain, 0, LP_TILE_FORMATS, &report);
    if (report.malformed || is_copy(trial))
        return report;
    if (job->divisor != 0) {
        lp_divide(LPCOLL_FLOAT32, values, job->divisor, values, job->count);
        report.squared_error /= (double)job->divisor * job->divisor;
        report.sources_error = report.squared_error;
    }
    if (job->flags & LP_JOB_MEASURES_NORM)
        report.squared_norm = lp_sum_squares(LPCOLL_FLOAT32, values, job->count);
    if (!(job->flags & LP_JOB_ENCODES) || !expect_coded(trial, values, &report)) {
        unsigned form = form_of(job, job->plain_format);
        expect_stored(job, values, form, plain);
        expect_record(trial, plain, job->count * form_bytes(form), job->plain_format, &report);
    }
    if (job->output)
        expect_stored(job, values, job->output_form,
                      on_host(&buffers[trial->is_in_place ? INPUT : OUTPUT]));
    return report;
}

#endif
