/* The CUDA kernels, run on the host, against the CPU's codecs and arithmetic on its fastest path.
 *
 *     test_kernels [LAUNCHES]      for each codec */
#include <float.h>
#include <math.h>
#include <string.h>

#include "codec/arith.h"
#include "codec/kernels/float_bits.h"
#include "cuda/jobs.h"
#include "cuda/kernels/catalog.h"
#include "kernels/emulator.h"
#include "native/check.h"

enum { JOBS = 6, GARBAGE = 0xa5 };

static const lpcoll_dtype dtypes[] = {LPCOLL_FLOAT32, LPCOLL_FLOAT16, LPCOLL_BFLOAT16};
static _Alignas(64) char scratch[LP_CODEC_SCRATCH_BYTES];
static size_t refused, accepted_though_damaged, dropped;

static uint64_t next_random(void)
{
    static uint64_t draws;
    return lp_hash(9, draws++);
}

static uint32_t below(size_t limit)
{
    return (uint32_t)(next_random() % limit);
}

#define ONE_OF(array) (array)[below(LP_LENGTH(array))]

/* ---- Values ---- */

static float bell(void)
{
    uint64_t random = next_random();
    return (float)((int16_t)random + (int16_t)(random >> 16) + (int16_t)(random >> 32)) / 32768;
}

static float any_bits(void)
{
    return lp_float_from((uint32_t)next_random());
}

enum texture { BELL, SPARSE, TIES, CONSTANT, ZEROS, EDGES, ANY_BITS, TEXTURES };

static float value_of(enum texture texture, float scale)
{
    static const float edges[] = {0,     0x1p-149F, FLT_MIN, 1e-30F,  0x1p-24F, 1,  448,
                                  65504, 65520,     1e30F,   FLT_MAX, INFINITY, NAN};
    float sign = below(2) ? 1 : -1;
    switch (texture) {
    case SPARSE:
        return below(20) ? 0 : bell() * scale;
    case TIES:
        return sign * (float)below(255) / 2;
    case CONSTANT:
        return scale;
    case ZEROS:
        return sign * 0;
    case EDGES:
        return below(24) ? bell() * scale : sign * ONE_OF(edges);
    case ANY_BITS:
        return any_bits();
    default:
        return bell() * scale;
    }
}

/* A tile is like a gradient, or of one texture, or a patchwork of all textures and magnitudes. */
static void fill(float *values, size_t count)
{
    static const float scales[] = {1e-42F, 1e-38F, 1e-30F, 1e-6F, 1, 1, 3e4F, 1e30F, FLT_MAX / 4};
    unsigned style = below(4);
    enum texture texture = style == 1 ? below(TEXTURES) : BELL;
    float scale = ONE_OF(scales);
    for (size_t at = 0; at < count;) {
        if (style == 2) {
            texture = below(TEXTURES);
            scale = ONE_OF(scales);
        }
        float local = style == 1 ? scale : scale / (float)(1 << below(8));
        for (size_t end = at + 1 + below(300); at < LP_MIN(end, count); at++)
            values[at] = value_of(texture, local);
    }
}

/* ---- Buffers ---- */

/* The kernel gets one copy and the reference the other. Each ends where its allocation does, for
 * AddressSanitizer to guard. */
struct buffer {
    uint8_t *device, *host;
    size_t offset, bytes;
};

static struct buffer buffer_of(size_t bytes, size_t alignment)
{
    struct buffer buffer = {.offset = below(2) ? 16 : alignment * below(16), .bytes = bytes};
    buffer.device = malloc(buffer.offset + bytes + (buffer.offset + bytes == 0));
    buffer.host = malloc(buffer.offset + bytes + 1);
    CHECK(buffer.device && buffer.host, "out of memory");
    memset(buffer.host, GARBAGE, buffer.offset + bytes);
    return buffer;
}

static void *on_host(const struct buffer *buffer)
{
    return buffer->host + buffer->offset;
}

static uint64_t upload(const struct buffer *buffer)
{
    if (!buffer->host)
        return 0;
    memcpy(buffer->device, buffer->host, buffer->offset + buffer->bytes);
    return (uintptr_t)(buffer->device + buffer->offset);
}

static size_t form_bytes(unsigned form)
{
    return lp_dtype_info(dtypes[form])->size;
}

static struct buffer array_of(unsigned form, size_t count)
{
    return buffer_of(count * form_bytes(form), form_bytes(form));
}

static void fill_array(unsigned form, void *array, size_t count)
{
    static float values[LP_TILE_VALUES];
    fill(values, count);
    lp_convert(LPCOLL_FLOAT32, values, dtypes[form], array, count);
    /* Converting leaves only the canonical NaN. */
    if (form != LP_FORM_FLOAT32 && below(4) == 0)
        ((uint16_t *)array)[below(count)] = 0xff81 + below(127);
}

static struct buffer filled_array(unsigned form, size_t count)
{
    struct buffer buffer = array_of(form, count);
    fill_array(form, on_host(&buffer), count);
    return buffer;
}

/* ---- Jobs ---- */

enum { MOST_SOURCES = 18 }; /* more than twice what a block opens at once */
enum { INPUT, RESIDUAL, RECORD, OUTPUT, SOURCES, BUFFERS = SOURCES + MOST_SOURCES };

struct trial {
    const struct lp_codec *codec;
    struct lp_job job;
    struct lp_job_source sources[MOST_SOURCES];
    struct lp_job_report source_reports[MOST_SOURCES], report;
    struct buffer buffers[BUFFERS];
    bool is_in_place, is_damaged;
};

static struct lp_tile tile_of(const struct lp_job *job, uint64_t key)
{
    return (struct lp_tile){
        .count = job->count, .wide = LPCOLL_FLOAT32, .key = key, .scratch = scratch};
}

static size_t bound_of(const struct trial *trial)
{
    return lp_codec_bound(trial->codec, LPCOLL_FLOAT32, trial->job.count);
}

static unsigned form_of(const struct lp_job *job, uint64_t format)
{
    return format == LP_TILE_WIDE ? LP_FORM_FLOAT32 : job->native_form;
}

static size_t damage_payload(uint8_t *payload, size_t bytes)
{
    unsigned damage = below(5);
    if (damage == 0)
        return below(2) ? bytes - 1 : below(bytes);
    if (damage == 1)
        return bytes + 1 + below(below(2) ? 4 : 60000);
    if (damage == 2)
        payload[below(LP_MIN(bytes, 8))] ^= 1 << below(8);
    /* Changing only the end leaves adaptive's plan valid. */
    for (size_t i = damage == 3 ? 0 : bytes / 2; damage >= 3 && i < bytes; i++)
        payload[i] = (uint8_t)next_random();
    return bytes;
}

/* Returns the bytes of the record that may be read. */
static size_t damage_prefix(struct lp_tile_prefix *prefix, size_t record_bytes)
{
    static const uint64_t excess[] = {1ULL << 32, 1ULL << 63, -16ULL};
    unsigned damage = below(4);
    if (damage == 0)
        prefix->format = below(2) ? below(LP_TILE_FORMATS + 1) : prefix->format + ONE_OF(excess);
    else if (damage == 1)
        prefix->payload_bytes += ONE_OF(excess);
    return damage == 2 ? record_bytes - 16 : damage == 3 ? 0 : record_bytes;
}

static struct buffer record_for(const struct trial *trial, uint64_t key, bool is_damaged)
{
    static float values[LP_TILE_VALUES];
    static _Alignas(8) uint8_t record[sizeof(struct lp_tile_prefix) + LP_TILE_MAX_BYTES];
    const struct lp_job *job = &trial->job;
    uint8_t *payload = record + sizeof(struct lp_tile_prefix);
    struct lp_tile_prefix prefix = {0, LP_TILE_CODED};
    if (trial->codec->coded && below(5)) {
        struct lp_tile tile = tile_of(job, key);
        double error = 0;
        fill(values, tile.count);
        prefix.payload_bytes = lp_codec_encode(trial->codec, &tile, values, payload, &error);
    } else {
        prefix.format = below(2) ? LP_TILE_NATIVE : LP_TILE_WIDE;
        unsigned form = job->flags & LP_JOB_RELAYS ? job->native_form : form_of(job, prefix.format);
        fill_array(form, payload, job->count);
        prefix.payload_bytes = job->count * form_bytes(form);
    }
    bool in_prefix = below(3) == 0;
    if (is_damaged && !in_prefix)
        prefix.payload_bytes = damage_payload(payload, prefix.payload_bytes);
    size_t bytes = lp_tile_record_bytes(prefix.payload_bytes);
    bytes = is_damaged && in_prefix ? damage_prefix(&prefix, bytes) : bytes + 16 * below(2);
    memcpy(record, &prefix, sizeof prefix);
    struct buffer buffer = buffer_of(bytes, 16);
    memcpy(on_host(&buffer), record, bytes);
    return buffer;
}

static uint32_t any_count(void)
{
    static const uint32_t counts[] = {1,  3,  15,  16,  17,  31,   33,   63,
                                      64, 65, 255, 256, 513, 8192, 8193, 16383};
    unsigned kind = below(8);
    return kind < 2   ? LP_TILE_VALUES
           : kind < 5 ? ONE_OF(counts)
                      : 1 + below(kind == 5 ? LP_TILE_VALUES : 2000);
}

static void choose_sources(struct trial *trial, uint32_t count)
{
    trial->job.source_count = count;
    trial->is_damaged = count > 0 && below(5) == 0;
    uint32_t damaged = trial->is_damaged ? below(count) : count;
    bool have_reports = below(2);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t key = next_random();
        struct buffer *buffer = &trial->buffers[SOURCES + i];
        *buffer = record_for(trial, key, i == damaged);
        trial->source_reports[i] = (struct lp_job_report){.squared_error = below(100),
                                                          .squared_norm = below(100),
                                                          .malformed = below(60) == 0,
                                                          .culprit = (int32_t)below(100)};
        trial->sources[i] = (struct lp_job_source){
            .record = upload(buffer),
            .key = key,
            .report = have_reports ? (uintptr_t)&trial->source_reports[i] : 0,
            .record_bytes = (uint32_t)buffer->bytes,
            .sender = (int32_t)below(100),
        };
    }
}

static void choose_terms(struct trial *trial)
{
    struct lp_job *job = &trial->job;
    unsigned terms = below(3);
    if (terms != 0) {
        job->input_form = below(2) ? job->output_form : LP_FORM_FLOAT32;
        job->headroom = below(2) ? (float)(1 << below(7)) : 0;
        trial->buffers[INPUT] = filled_array(job->input_form, job->count);
        job->flags |= below(3) == 0 ? LP_JOB_TAKES_RESIDUAL : 0;
    }
    if (terms != 1)
        choose_sources(trial, 1 + below(below(16) ? 2 : MOST_SOURCES));
}

static void choose_results(struct trial *trial)
{
    static const float divisors[] = {0, 0, 1, 2, 0.75F, 3, 1000};
    struct lp_job *job = &trial->job;
    struct buffer *buffers = trial->buffers;
    job->divisor = ONE_OF(divisors);
    job->flags |= (below(2) ? LP_JOB_MEASURES_NORM : 0) | (below(2) ? LP_JOB_FINISHES : 0);
    job->plain_format = below(2) ? LP_TILE_NATIVE : LP_TILE_WIDE;
    size_t room = job->count * form_bytes(form_of(job, job->plain_format));
    bool encodes = trial->codec->coded && below(3);
    if (encodes) {
        job->flags |= LP_JOB_ENCODES;
        job->residual_factor = below(3) == 0 ? (float)(1 + below(6)) : 0;
        bool may_drop = below(5) == 0;
        job->most_coded_bytes = (uint32_t)bound_of(trial) - (may_drop ? 1 : 0);
        room = may_drop ? LP_MAX(room, bound_of(trial)) : bound_of(trial);
    }
    if (below(4)) {
        job->record_bytes = (uint32_t)lp_tile_record_bytes(room) + 16 * below(below(2) ? 1 : 999);
        buffers[RECORD] = buffer_of(job->record_bytes, 16);
    }
    if ((!encodes || job->flags & LP_JOB_FINISHES) && below(4)) {
        trial->is_in_place = buffers[INPUT].host && job->input_form == job->output_form && below(2);
        if (!trial->is_in_place)
            buffers[OUTPUT] = array_of(job->output_form, job->count);
    }
    if (job->native_form == LP_FORM_FLOAT16 && below(2))
        job->saturates_to = 32752.0F * (float)(2 << below(6));
    if ((job->flags & LP_JOB_TAKES_RESIDUAL) || job->residual_factor != 0)
        buffers[RESIDUAL] = filled_array(LP_FORM_FLOAT32, job->count);
}

static void choose_trial(struct trial *trial, const struct lp_codec *codec)
{
    *trial = (struct trial){.codec = codec};
    memset(&trial->report, GARBAGE, sizeof trial->report);
    struct lp_job *job = &trial->job;
    job->count = any_count();
    job->native_form = job->output_form = below(2) ? LP_FORM_FLOAT32 : below(LP_LENGTH(dtypes));
    job->key = next_random();
    if (below(8) == 0) {
        job->flags = LP_JOB_RELAYS;
        choose_sources(trial, 1);
        trial->buffers[OUTPUT] = array_of(job->output_form, job->count);
    } else {
        job->output_form = below(8) ? job->output_form : LP_FORM_FLOAT32;
        choose_terms(trial);
        choose_results(trial);
    }
    job->input = upload(&trial->buffers[INPUT]);
    job->residual = upload(&trial->buffers[RESIDUAL]);
    job->record = upload(&trial->buffers[RECORD]);
    job->output = trial->is_in_place ? job->input : upload(&trial->buffers[OUTPUT]);
    job->report = (uintptr_t)&trial->report;
}

/* ---- The reference ---- */

static void expect_stored(const struct lp_job *job, const float *values, unsigned form, void *out)
{
    static float saturated[LP_TILE_VALUES];
    for (size_t i = 0; i < job->count; i++) {
        bool saturates = form == LP_FORM_FLOAT16 && fabsf(values[i]) > 65504 &&
                         fabsf(values[i]) <= job->saturates_to;
        saturated[i] = saturates ? copysignf(65504, values[i]) : values[i];
    }
    lp_convert(LPCOLL_FLOAT32, saturated, dtypes[form], out, job->count);
}

static struct lp_tile_prefix prefix_of(const struct buffer *record)
{
    struct lp_tile_prefix prefix = {0, LP_TILE_FORMATS};
    if (record->bytes >= sizeof prefix)
        memcpy(&prefix, on_host(record), sizeof prefix);
    return prefix;
}

static void *payload_of(const struct buffer *record)
{
    return (char *)on_host(record) + sizeof(struct lp_tile_prefix);
}

static bool is_copy(const struct trial *trial)
{
    return trial->job.flags & LP_JOB_RELAYS &&
           prefix_of(&trial->buffers[SOURCES]).format != LP_TILE_CODED;
}

static bool expect_source(const struct trial *trial, uint32_t index, float *values)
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

static struct lp_job_report expect_sources(const struct trial *trial, float *values)
{
    struct lp_job_report report = {0};
    for (uint32_t i = 0; i < trial->job.source_count; i++) {
        struct lp_job_report earlier = {0};
        if (trial->sources[i].report)
            earlier = trial->source_reports[i];
        if (earlier.malformed)
            return (struct lp_job_report){.malformed = true, .culprit = earlier.culprit};
        if (!expect_source(trial, i, values))
            return (struct lp_job_report){.malformed = true, .culprit = trial->sources[i].sender};
        report.squared_error += earlier.squared_error;
        if (trial->job.flags & LP_JOB_RELAYS)
            report.squared_norm = earlier.squared_norm;
    }
    return report;
}

static void expect_record(const struct trial *trial, const void *payload, size_t bytes,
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
static bool expect_coded(const struct trial *trial, float *values, struct lp_job_report *report)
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
static struct lp_job_report expect(const struct trial *trial)
{
    static float values[LP_TILE_VALUES], plain[LP_TILE_VALUES];
    const struct lp_job *job = &trial->job;
    const struct buffer *buffers = trial->buffers;
    if (job->input)
        lp_convert(dtypes[job->input_form], on_host(&buffers[INPUT]), LPCOLL_FLOAT32, values,
                   job->count);
    if (job->flags & LP_JOB_TAKES_RESIDUAL)
        lp_residual_take(LPCOLL_FLOAT32, values, on_host(&buffers[RESIDUAL]), values, job->count);
    if (job->headroom > 1)
        lp_divide(LPCOLL_FLOAT32, values, job->headroom, values, job->count);
    struct lp_job_report report = expect_sources(trial, values);
    if (report.malformed)
        expect_record(trial, plain, 0, LP_TILE_FORMATS, &report);
    if (report.malformed || is_copy(trial))
        return report;
    if (job->divisor != 0) {
        lp_divide(LPCOLL_FLOAT32, values, job->divisor, values, job->count);
        report.squared_error /= (double)job->divisor * job->divisor;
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

/* ---- Tests ---- */

static bool is_close(double got, double expected, double tolerance)
{
    if (!isfinite(expected))
        return lp_double_bits(got) == lp_double_bits(expected);
    return fabs(got - expected) <= tolerance * expected;
}

static void check_trial(const struct trial *trial)
{
    static const char *const names[] = {"input", "residual", "record", "output", "a source"};
    const char *codec = trial->codec->name;
    uint32_t count = trial->job.count;
    const struct lp_job_report *got = &trial->report;
    struct lp_job_report expected = expect(trial);
    CHECK(got->malformed == expected.malformed && got->culprit == expected.culprit, "%s, %u values",
          codec, count);
    CHECK(got->produced_bytes == expected.produced_bytes &&
              got->produced_format == expected.produced_format,
          "%s, %u values", codec, count);
    for (int i = 0; i < BUFFERS; i++) {
        const struct buffer *buffer = &trial->buffers[i];
        for (size_t at = 0; at < buffer->offset + buffer->bytes; at++)
            CHECK(buffer->device[at] == buffer->host[at],
                  "%s, %u values: byte %td of %s is %#x, not %#x", codec, count,
                  (ptrdiff_t)(at - buffer->offset), names[LP_MIN(i, SOURCES)], buffer->device[at],
                  buffer->host[at]);
        free(buffer->device);
        free(buffer->host);
    }
    CHECK(is_close(got->squared_norm, expected.squared_norm, 1e-12), "%s, %u values: %g, not %g",
          codec, count, got->squared_norm, expected.squared_norm);
    CHECK(isnan(expected.squared_error) ||
              is_close(got->squared_error, expected.squared_error, 1e-5),
          "%s, %u values: %g, not %g", codec, count, got->squared_error, expected.squared_error);
    refused += expected.malformed;
    accepted_though_damaged += !expected.malformed && trial->is_damaged;
}

/* In every other launch, one job has the codec that was tested before. */
static void test_codec(const char *text, int launches)
{
    static struct lp_codec previous;
    struct lp_codec codec;
    CHECK_OK(lp_codec_parse(text, &codec));
    CHECK(lp_cuda_serves(&codec, ONE_OF(dtypes)), "%s is not served", text);
    void *memory = malloc(lp_job_table_bytes(JOBS, JOBS * MOST_SOURCES));
    CHECK(memory, "out of memory");
    for (int launch = 0; launch < launches; launch++) {
        static struct trial trials[JOBS];
        struct lp_job_table table = lp_job_table_in(memory, JOBS);
        uint32_t other = previous.family && launch % 2 ? below(JOBS) : JOBS;
        for (uint32_t i = 0; i < JOBS; i++) {
            choose_trial(&trials[i], i == other ? &previous : &codec);
            lp_jobs_add(&table, trials[i].job, trials[i].codec, trials[i].sources);
        }
        struct lp_job_list list = {(uintptr_t)table.jobs, (uintptr_t)table.sources};
        emulator_set_order(below(EMULATOR_SHUFFLED + 1));
        emulator_launch(LP_JOBS_KERNEL, JOBS, table.shared_bytes, &list);
        for (int i = 0; i < JOBS; i++)
            check_trial(&trials[i]);
    }
    free(memory);
    previous = codec;
}

static void test_not_served(void)
{
    static const char *const texts[] = {"int8:refine=1", "adaptive:tol=1e-3", "e5m2:scale=aps",
                                        "e8m15", "int8:block=1024"};
    struct lp_codec codec;
    for (size_t i = 0; i < LP_LENGTH(texts); i++) {
        CHECK_OK(lp_codec_parse(texts[i], &codec));
        CHECK(!lp_cuda_serves(&codec, LPCOLL_FLOAT32), "%s", texts[i]);
    }
    CHECK_OK(lp_codec_parse("int8", &codec));
    CHECK(!lp_cuda_serves(&codec, LPCOLL_FLOAT64), "float64");
    CHECK(!lp_cuda_serves(&lp_exact_codec, LPCOLL_INT32), "int32");
}

/* Transposes an array, and reverses its middle axis. */
static void test_strided_copy(int64_t item)
{
    enum { A = 7, B = 11, C = 29, ITEMS = A * B * C };
    static _Alignas(16) uint8_t from[16 * ITEMS], to[16 * ITEMS];
    for (size_t i = 0; i < sizeof from; i++)
        from[i] = (uint8_t)next_random();
    struct lp_strided_copy copy = {
        .to = (uintptr_t)(to + (B - 1) * A * item),
        .from = (uintptr_t)from,
        .count = ITEMS,
        .item_bytes = (uint32_t)item,
        .dimensions = 3,
        .shape = {A, B, C},
        .to_strides = {item, -A * item, A * B * item},
        .from_strides = {B * C * item, C * item, item},
    };
    emulator_launch(LP_STRIDED_COPY_KERNEL, 2, 0, &copy);
    for (int i = 0; i < ITEMS; i++) {
        int a = i / (B * C), b = i / C % B, c = i % C;
        CHECK(memcmp(to + ((c * B + B - 1 - b) * A + a) * item, from + i * item, (size_t)item) == 0,
              "item %d of %d bytes", i, (int)item);
    }
}

int main(int argc, char **argv)
{
    static const char *const common[] = {"int8", "int4", "e4m3", "adaptive:bits=4.5"};
    static const char *const others[] = {"int2",
                                         "int3:block=16",
                                         "int7:block=512",
                                         "int12:block=32",
                                         "int16:block=16",
                                         "e5m2:block=128",
                                         "e2m0",
                                         "e3m3:block=16",
                                         "e8m3",
                                         "e4m3:scale=none",
                                         "e5m0:scale=none",
                                         "bf16",
                                         "fp16",
                                         "mxfp8",
                                         "mxfp4",
                                         "adaptive:bits=2",
                                         "adaptive:bits=3.3",
                                         "adaptive:bits=8",
                                         "adaptive:bits=12"};
    int launches = argc > 1 ? atoi(argv[1]) : 6;
    test_not_served();
    for (int64_t item = 1; item <= 16; item *= 2)
        test_strided_copy(item);
    test_codec("exact", 6 * launches);
    for (size_t i = 0; i < LP_LENGTH(common) + LP_LENGTH(others); i++) {
        bool is_common = i < LP_LENGTH(common);
        const char *name = is_common ? common[i] : others[i - LP_LENGTH(common)];
        char text[LP_CODEC_NAME_BYTES];
        test_codec(name, is_common ? 12 * launches : 2 * launches);
        snprintf(text, sizeof text, "%s:rounding=stochastic", name);
        test_codec(text, launches);
        snprintf(text, sizeof text, "%s:rounding=dither:seed=7", name);
        test_codec(text, launches);
    }
    CHECK(refused > 0 && accepted_though_damaged > 0 && dropped > 0, "too few launches");
    return EXIT_SUCCESS;
}
