/* Random jobs for the CUDA kernels, some with damaged sources. */
#ifndef LP_TESTS_KERNELS_TRIAL_H
#define LP_TESTS_KERNELS_TRIAL_H

#include <float.h>
#include <math.h>
#include <string.h>

#include "codec/arith.h"
#include "codec/kernels/float_bits.h"
#include "cuda/jobs.h"
#include "native/check.h"

enum { GARBAGE = 0xa5 };

static const lpcoll_dtype dtypes[] = {LPCOLL_FLOAT32, LPCOLL_FLOAT16, LPCOLL_BFLOAT16};
static _Alignas(64) char scratch[LP_CODEC_SCRATCH_BYTES];

static inline uint64_t next_random(void)
{
    static uint64_t draws;
    return lp_hash(9, draws++);
}

static inline uint32_t below(size_t limit)
{
    return (uint32_t)(next_random() % limit);
}

#define ONE_OF(array) (array)[below(LP_LENGTH(array))]

/* ---- Values ---- */

static inline float bell(void)
{
    uint64_t random = next_random();
    return (float)((int16_t)random + (int16_t)(random >> 16) + (int16_t)(random >> 32)) / 32768;
}

static inline float any_bits(void)
{
    return lp_float_from((uint32_t)next_random());
}

enum texture { BELL, SPARSE, TIES, CONSTANT, ZEROS, EDGES, ANY_BITS, TEXTURES };

static inline float value_of(enum texture texture, float scale)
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
static inline void fill(float *values, size_t count)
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

static inline struct buffer buffer_of(size_t bytes, size_t alignment)
{
    struct buffer buffer = {.offset = below(2) ? 16 : alignment * below(16), .bytes = bytes};
    buffer.device = malloc(buffer.offset + bytes + (buffer.offset + bytes == 0));
    buffer.host = malloc(buffer.offset + bytes + 1);
    CHECK(buffer.device && buffer.host, "out of memory");
    memset(buffer.host, GARBAGE, buffer.offset + bytes);
    return buffer;
}

static inline void *on_host(const struct buffer *buffer)
{
    return buffer->host + buffer->offset;
}

static inline uint64_t upload(const struct buffer *buffer)
{
    if (!buffer->host)
        return 0;
    memcpy(buffer->device, buffer->host, buffer->offset + buffer->bytes);
    return (uintptr_t)(buffer->device + buffer->offset);
}

static inline size_t form_bytes(unsigned form)
{
    return lp_dtype_info(dtypes[form])->size;
}

static inline struct buffer array_of(unsigned form, size_t count)
{
    return buffer_of(count * form_bytes(form), form_bytes(form));
}

static inline void fill_array(unsigned form, void *array, size_t count)
{
    static float values[LP_TILE_VALUES];
    fill(values, count);
    lp_convert(LPCOLL_FLOAT32, values, dtypes[form], array, count);
    /* Converting leaves only the canonical NaN. */
    if (form != LP_FORM_FLOAT32 && below(4) == 0)
        ((uint16_t *)array)[below(count)] = 0xff81 + below(127);
}

static inline struct buffer filled_array(unsigned form, size_t count)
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

static inline struct lp_tile tile_of(const struct lp_job *job, uint64_t key)
{
    return (struct lp_tile){
        .count = job->count, .wide = LPCOLL_FLOAT32, .key = key, .scratch = scratch};
}

static inline size_t bound_of(const struct trial *trial)
{
    return lp_codec_bound(trial->codec, LPCOLL_FLOAT32, trial->job.count);
}

static inline unsigned form_of(const struct lp_job *job, uint64_t format)
{
    return format == LP_TILE_WIDE ? LP_FORM_FLOAT32 : job->native_form;
}

static inline size_t damage_payload(uint8_t *payload, size_t bytes)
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
static inline size_t damage_prefix(struct lp_tile_prefix *prefix, size_t record_bytes)
{
    static const uint64_t excess[] = {1ULL << 32, 1ULL << 63, -16ULL};
    unsigned damage = below(4);
    if (damage == 0)
        prefix->format = below(2) ? below(LP_TILE_FORMATS + 1) : prefix->format + ONE_OF(excess);
    else if (damage == 1)
        prefix->payload_bytes += ONE_OF(excess);
    return damage == 2 ? record_bytes - 16 : damage == 3 ? 0 : record_bytes;
}

static inline struct buffer record_for(const struct trial *trial, uint64_t key, bool is_damaged)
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

static inline uint32_t any_count(void)
{
    static const uint32_t counts[] = {1,  3,  15,  16,  17,  31,   33,   63,
                                      64, 65, 255, 256, 513, 8192, 8193, 16383};
    unsigned kind = below(8);
    return kind < 2   ? LP_TILE_VALUES
           : kind < 5 ? ONE_OF(counts)
                      : 1 + below(kind == 5 ? LP_TILE_VALUES : 2000);
}

static inline void choose_sources(struct trial *trial, uint32_t count)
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
                                                          .sources_error = below(100),
                                                          .squared_norm = below(100),
                                                          .squared_input = below(100),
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

static inline void choose_terms(struct trial *trial)
{
    struct lp_job *job = &trial->job;
    unsigned terms = below(3);
    if (terms != 0) {
        job->input_form = below(2) ? job->output_form : LP_FORM_FLOAT32;
        job->headroom = below(2) ? (float)(1 << below(7)) : 0;
        trial->buffers[INPUT] = filled_array(job->input_form, job->count);
        job->flags |= below(3) == 0 ? LP_JOB_TAKES_RESIDUAL : 0;
        job->flags |= below(2) ? LP_JOB_MEASURES_INPUT : 0;
    }
    if (terms != 1)
        choose_sources(trial, 1 + below(below(16) ? 2 : MOST_SOURCES));
}

static inline void choose_results(struct trial *trial)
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

static inline void choose_trial(struct trial *trial, const struct lp_codec *codec)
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

#endif
