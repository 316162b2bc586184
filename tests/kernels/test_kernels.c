/* The CUDA kernels, run on the host, against the CPU's codecs and arithmetic on its fastest path.
 *
 *     test_kernels [LAUNCHES]      for each codec */
#include "cuda/kernels/catalog.h"
#include "kernels/emulator.h"
#include "kernels/reference.h"

enum { JOBS = 6 };

static size_t refused, accepted_though_damaged;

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
    CHECK(is_close(got->squared_input, expected.squared_input, 1e-12) &&
              is_close(got->sources_error, expected.sources_error, 1e-12),
          "%s, %u values", codec, count);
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
    bool is_fixed_and_stochastic = codec.width && codec.rounding == LP_STOCHASTIC;
    for (int launch = 0; launch < launches; launch++) {
        static struct trial trials[JOBS];
        struct lp_job_table table = lp_job_table_in(memory, JOBS);
        uint32_t other = previous.family && launch % 2 ? below(JOBS) : JOBS;
        codec.bias = below(LP_BIAS_KEPT + 1);
        codec.log2_terms = below(11);
        if (is_fixed_and_stochastic)
            codec.rounding = below(2) ? LP_STOCHASTIC : LP_STOCHASTIC_BY_VALUE;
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
                                         "int5:block=256",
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
                                         "nvfp4",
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
