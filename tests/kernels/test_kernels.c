/* The CUDA kernels, run on the host, against the CPU's codecs and arithmetic on its fastest path.
 *
 *     test_kernels [LAUNCHES]      for each codec */
#include <float.h>
#include <math.h>
#include <string.h>

#include "codec/arith.h"
#include "codec/kernels/float_bits.h"
#include "cuda/kernels/catalog.h"
#include "kernels/emulator.h"
#include "native/check.h"

enum { JOBS = 6, GARBAGE = 0xa5 };

static const lpcoll_dtype dtypes[] = {LPCOLL_FLOAT32, LPCOLL_FLOAT16, LPCOLL_BFLOAT16};
static _Alignas(64) char scratch[LP_CODEC_SCRATCH_BYTES];
static size_t refused, accepted_though_damaged;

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

static struct buffer filled_array(unsigned form, size_t count)
{
    static float values[LP_TILE_VALUES];
    struct buffer buffer = array_of(form, count);
    fill(values, count);
    lp_convert(LPCOLL_FLOAT32, values, dtypes[form], on_host(&buffer), count);
    /* Converting leaves only the canonical NaN. */
    if (form != LP_FORM_FLOAT32 && below(4) == 0)
        ((uint16_t *)on_host(&buffer))[below(count)] = 0xff81 + below(127);
    return buffer;
}

/* ---- Jobs ---- */

enum { INPUT, RESIDUAL, RECEIVED, PRODUCED, OUTPUT, BUFFERS };

struct trial {
    const struct lp_codec *codec;
    struct lp_job job;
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

static struct buffer payload_for(struct trial *trial)
{
    static float values[LP_TILE_VALUES];
    static _Alignas(8) uint8_t payload[LP_TILE_MAX_BYTES];
    struct lp_tile tile = tile_of(&trial->job, trial->job.received_key);
    double error = 0;
    fill(values, tile.count);
    size_t bytes = lp_codec_encode(trial->codec, &tile, values, payload, &error);
    if (trial->is_damaged) {
        unsigned damage = below(5);
        if (damage == 0)
            bytes = below(2) ? bytes - 1 : below(bytes);
        else if (damage == 1)
            bytes += 1 + below(below(2) ? 4 : 60000);
        else if (damage == 2)
            payload[below(LP_MIN(bytes, 8))] ^= 1 << below(8);
        /* Changing only the end leaves adaptive's plan valid. */
        for (size_t i = damage == 3 ? 0 : bytes / 2; damage >= 3 && i < bytes; i++)
            payload[i] = (uint8_t)next_random();
    }
    struct buffer buffer = buffer_of(bytes, below(4) ? 8 : 1);
    memcpy(on_host(&buffer), payload, bytes);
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

static void choose_sources(struct trial *trial)
{
    struct lp_job *job = &trial->job;
    struct buffer *buffers = trial->buffers;
    unsigned sources = below(3);
    if (sources != 0) {
        job->input_form = below(2) ? job->output_form : LP_FORM_FLOAT32;
        job->headroom = below(2) ? (float)(1 << below(7)) : 0;
        buffers[INPUT] = filled_array(job->input_form, job->count);
        job->flags |= below(3) == 0 ? LP_JOB_TAKES_RESIDUAL : 0;
    }
    if (sources != 1) {
        trial->is_damaged = below(5) == 0;
        job->received_form = below(5) ? LP_FORM_CODED : below(LP_FORM_CODED);
        buffers[RECEIVED] =
            job->received_form == LP_FORM_CODED
                ? payload_for(trial)
                : filled_array(job->received_form,
                               job->count + (trial->is_damaged && job->count > 1 ? -1 : 0));
        job->received_bytes = (uint32_t)buffers[RECEIVED].bytes;
    }
}

static void choose_results(struct trial *trial)
{
    static const float divisors[] = {0, 0, 1, 2, 0.75F, 3, 1000};
    struct lp_job *job = &trial->job;
    struct buffer *buffers = trial->buffers;
    job->divisor = ONE_OF(divisors);
    job->flags |= below(2) ? LP_JOB_MEASURES_NORM : 0;
    unsigned produced = below(6);
    if (produced >= 2) {
        job->produced_form = LP_FORM_CODED;
        job->residual_factor = below(3) == 0 ? (float)(1 + below(6)) : 0;
        buffers[PRODUCED] = buffer_of(bound_of(trial), below(4) ? 8 : 1);
    } else if (produced == 1) {
        job->produced_form = below(2) ? job->output_form : LP_FORM_FLOAT32;
        buffers[PRODUCED] = array_of(job->produced_form, job->count);
    }
    if (produced == 0 || below(2)) {
        trial->is_in_place = buffers[INPUT].host && job->input_form == job->output_form && below(2);
        if (!trial->is_in_place)
            buffers[OUTPUT] = array_of(job->output_form, job->count);
    }
    if (job->output_form == LP_FORM_FLOAT16 && below(2))
        job->saturates_to = 32752.0F * (float)(2 << below(6));
    if ((job->flags & LP_JOB_TAKES_RESIDUAL) || job->residual_factor != 0)
        buffers[RESIDUAL] = filled_array(LP_FORM_FLOAT32, job->count);
}

static void choose_copy(struct trial *trial)
{
    struct lp_job *job = &trial->job;
    job->flags = LP_JOB_COPIES;
    trial->buffers[RECEIVED] = filled_array(job->output_form, job->count);
    trial->buffers[OUTPUT] = array_of(job->output_form, job->count);
    job->received_bytes = (uint32_t)trial->buffers[RECEIVED].bytes - (below(4) == 0);
}

static struct trial any_trial(const struct lp_codec *codec)
{
    struct trial trial = {.codec = codec};
    struct lp_job *job = &trial.job;
    job->count = any_count();
    job->output_form = below(2) ? LP_FORM_FLOAT32 : below(LP_FORM_CODED);
    job->received_key = next_random();
    job->produced_key = next_random();
    if (below(30) == 0) {
        choose_copy(&trial);
    } else {
        choose_sources(&trial);
        choose_results(&trial);
    }
    job->input = upload(&trial.buffers[INPUT]);
    job->residual = upload(&trial.buffers[RESIDUAL]);
    job->received = upload(&trial.buffers[RECEIVED]);
    job->produced = upload(&trial.buffers[PRODUCED]);
    job->output = trial.is_in_place ? job->input : upload(&trial.buffers[OUTPUT]);
    return trial;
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

static bool expect_received(const struct trial *trial, float *values)
{
    static float term[LP_TILE_VALUES];
    const struct lp_job *job = &trial->job;
    const void *received = on_host(&trial->buffers[RECEIVED]);
    if (job->received_form == LP_FORM_CODED) {
        struct lp_tile tile = tile_of(job, job->received_key);
        return job->received_bytes <= bound_of(trial) &&
               lp_codec_decode(trial->codec, &tile, received, job->received_bytes,
                               job->input ? values : NULL, values);
    }
    if (job->received_bytes != job->count * form_bytes(job->received_form))
        return false;
    lp_convert(dtypes[job->received_form], received, LPCOLL_FLOAT32, job->input ? term : values,
               job->count);
    if (job->input)
        lp_combine(LPCOLL_FLOAT32, LPCOLL_SUM, values, term, values, job->count);
    return true;
}

static void expect_coded(const struct trial *trial, float *values, struct lp_job_report *report)
{
    static float rounded[LP_TILE_VALUES];
    static _Alignas(8) uint8_t payload[LP_TILE_MAX_BYTES];
    const struct lp_job *job = &trial->job;
    struct lp_tile tile = tile_of(job, job->produced_key);
    report->produced_bytes =
        (uint32_t)lp_codec_encode(trial->codec, &tile, values, payload, &report->squared_error);
    memcpy(on_host(&trial->buffers[PRODUCED]), payload, report->produced_bytes);
    CHECK(lp_codec_decode(trial->codec, &tile, payload, report->produced_bytes, NULL, rounded),
          "%s", trial->codec->name);
    if (job->residual_factor != 0)
        lp_residual_keep(LPCOLL_FLOAT32, values, rounded, job->residual_factor,
                         on_host(&trial->buffers[RESIDUAL]), job->count);
    /* Without scales, an overflow hides the errors of a block on the CPU, and of a group here. */
    bool has_scales =
        trial->codec->scaling == LP_SCALE_BLOCK || trial->codec->scaling == LP_SCALE_MX;
    if (!has_scales && !isfinite(lp_sum_squares(LPCOLL_FLOAT32, values, job->count)))
        report->squared_error = NAN;
    memcpy(values, rounded, job->count * sizeof *values);
}

/* Does the job on the host's copies of its buffers. */
static struct lp_job_report expect(const struct trial *trial)
{
    static float values[LP_TILE_VALUES];
    const struct lp_job *job = &trial->job;
    const struct buffer *buffers = trial->buffers;
    const struct buffer *output = &buffers[trial->is_in_place ? INPUT : OUTPUT];
    struct lp_job_report report = {0};
    if (job->flags & LP_JOB_COPIES) {
        report.is_valid = job->received_bytes == output->bytes;
        memcpy(on_host(output), on_host(&buffers[RECEIVED]), report.is_valid ? output->bytes : 0);
        return report;
    }
    if (job->input)
        lp_convert(dtypes[job->input_form], on_host(&buffers[INPUT]), LPCOLL_FLOAT32, values,
                   job->count);
    if (job->flags & LP_JOB_TAKES_RESIDUAL)
        lp_residual_take(LPCOLL_FLOAT32, values, on_host(&buffers[RESIDUAL]), values, job->count);
    if (job->headroom > 1)
        lp_divide(LPCOLL_FLOAT32, values, job->headroom, values, job->count);
    if (job->received && !expect_received(trial, values))
        return report;
    if (job->divisor != 0)
        lp_divide(LPCOLL_FLOAT32, values, job->divisor, values, job->count);
    if (job->flags & LP_JOB_MEASURES_NORM)
        report.squared_norm = lp_sum_squares(LPCOLL_FLOAT32, values, job->count);
    if (job->produced && job->produced_form == LP_FORM_CODED) {
        expect_coded(trial, values, &report);
    } else if (job->produced) {
        expect_stored(job, values, job->produced_form, on_host(&buffers[PRODUCED]));
        report.produced_bytes = (uint32_t)buffers[PRODUCED].bytes;
    }
    if (job->output)
        expect_stored(job, values, job->output_form, on_host(output));
    report.is_valid = true;
    return report;
}

/* ---- Tests ---- */

static bool is_close(double got, double expected, double tolerance)
{
    if (!isfinite(expected))
        return lp_double_bits(got) == lp_double_bits(expected);
    return fabs(got - expected) <= tolerance * expected;
}

static void check_trial(const struct trial *trial, const struct lp_job_report *got)
{
    static const char *const names[] = {"input", "residual", "received", "produced", "output"};
    const char *codec = trial->codec->name;
    uint32_t count = trial->job.count;
    struct lp_job_report expected = expect(trial);
    CHECK(got->is_valid == expected.is_valid, "%s, %u values", codec, count);
    CHECK(got->produced_bytes == expected.produced_bytes, "%s, %u values", codec, count);
    for (int i = 0; i < BUFFERS; i++) {
        const struct buffer *buffer = &trial->buffers[i];
        for (size_t at = 0; at < buffer->offset + buffer->bytes; at++)
            CHECK(buffer->device[at] == buffer->host[at],
                  "%s, %u values: byte %td of %s is %#x, not %#x", codec, count,
                  (ptrdiff_t)(at - buffer->offset), names[i], buffer->device[at], buffer->host[at]);
        free(buffer->device);
        free(buffer->host);
    }
    CHECK(is_close(got->squared_norm, expected.squared_norm, 1e-12), "%s, %u values: %g, not %g",
          codec, count, got->squared_norm, expected.squared_norm);
    CHECK(isnan(expected.squared_error) ||
              is_close(got->squared_error, expected.squared_error, 1e-5),
          "%s, %u values: %g, not %g", codec, count, got->squared_error, expected.squared_error);
    refused += !expected.is_valid;
    accepted_though_damaged += expected.is_valid && trial->is_damaged;
}

static void test_codec(const char *text, int launches)
{
    struct lp_codec codec;
    struct lp_cuda_kernel kernel;
    CHECK_OK(lp_codec_parse(text, &codec));
    CHECK(lp_cuda_kernel_for(&codec, ONE_OF(dtypes), &kernel), "%s is not served", text);
    CHECK(kernel.index < LP_CUDA_MAX_KERNELS, "%s", text);
    for (int launch = 0; launch < launches; launch++) {
        struct trial trials[JOBS];
        struct lp_job jobs[JOBS];
        struct lp_job_report reports[JOBS];
        for (int i = 0; i < JOBS; i++) {
            trials[i] = any_trial(&codec);
            jobs[i] = trials[i].job;
        }
        memset(reports, GARBAGE, sizeof reports);
        struct lp_job_list list = {(uintptr_t)jobs, (uintptr_t)reports, kernel.codec};
        emulator_set_order(below(EMULATOR_SHUFFLED + 1));
        emulator_launch(kernel.name, JOBS, kernel.shared_bytes, &list);
        for (int i = 0; i < JOBS; i++)
            check_trial(&trials[i], &reports[i]);
    }
}

static void test_not_served(void)
{
    static const char *const texts[] = {"exact",          "int8:refine=1", "adaptive:tol=1e-3",
                                        "e5m2:scale=aps", "e8m15",         "int8:block=1024"};
    struct lp_codec codec;
    struct lp_cuda_kernel kernel;
    for (size_t i = 0; i < LP_LENGTH(texts); i++) {
        CHECK_OK(lp_codec_parse(texts[i], &codec));
        CHECK(!lp_cuda_kernel_for(&codec, LPCOLL_FLOAT32, &kernel), "%s", texts[i]);
    }
    CHECK_OK(lp_codec_parse("int8", &codec));
    CHECK(!lp_cuda_kernel_for(&codec, LPCOLL_FLOAT64, &kernel), "float64");
    CHECK(!lp_cuda_kernel_for(&codec, LPCOLL_INT32, &kernel), "int32");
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
    CHECK(refused > 0 && accepted_though_damaged > 0, "too few launches to damage a payload");
    return EXIT_SUCCESS;
}
