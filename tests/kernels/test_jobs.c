/* Random tasks, as jobs on the emulator and by lp_task_run, must have the same outcome. */
#include <math.h>
#include <string.h>

#include "codec/arith.h"
#include "cuda/jobs.h"
#include "kernels/emulator.h"
#include "native/check.h"

enum { TRIALS = 700, MOST_SOURCES = 3, RANKS = 6, LONGEST = 2 * LP_TILE_VALUES + 1700 };

struct record {
    _Alignas(16) struct lp_tile_prefix prefix;
    char payload[LP_TILE_MAX_BYTES];
};

struct arrays {
    float input[LONGEST], output[LONGEST], residual[LONGEST];
    float sum[LP_TILE_VALUES];
    struct record record;
};

static struct lp_scratch scratch;
static struct arrays cpu, gpu;
static struct record received[MOST_SOURCES];
static struct lp_span span; /* of the trial */
static size_t dealt_trials;
static size_t plain_though_encoded[LP_RELAY]; /* by role */

static uint32_t below(size_t limit)
{
    static uint64_t draws;
    return (uint32_t)(lp_hash(13, draws++) % limit);
}

#define ONE_OF(array) (array)[below(LP_LENGTH(array))]

/* Now and then any bits, which include NaNs of all kinds. */
static void fill(void *array, lpcoll_dtype dtype, size_t count)
{
    static const float scales[] = {1e-40F, 1e-3F, 1, 6e4F};
    static float values[LONGEST];
    float scale = ONE_OF(scales);
    for (size_t i = 0; i < count; i++)
        values[i] = ((float)below(1 << 24) / (1 << 23) - 1) * scale;
    bool is_float = lp_dtype_info(dtype)->is_float;
    if (is_float)
        lp_convert(LPCOLL_FLOAT32, values, dtype, array, count);
    for (size_t i = 0, any = !is_float || below(8) == 0; any && i < count; i++)
        ((uint16_t *)array)[i] = (uint16_t)below(1 << 16);
}

static struct lp_task task_in(struct arrays *arrays, struct lp_segment *segment)
{
    struct lp_task task = lp_task_for(span, 0);
    task.input = (char *)arrays->input;
    task.output = (char *)arrays->output;
    task.residual = segment->residual ? arrays->residual : NULL;
    task.produced = arrays->record.payload;
    return task;
}

/* Source i has rounded with the random numbers of stream i. */
static struct lp_task run_on_cpu(struct lp_work work, struct lp_segment *segment)
{
    struct lp_task task = task_in(&cpu, segment);
    work.sums = (char *)cpu.sum;
    for (int source = 0; !work.last; source++) {
        work.first = source == 0;
        work.last = source + 1 >= work.step->source_count;
        work.received_stream = (uint32_t)source;
        const struct record *record = &received[source];
        task.received = (struct lp_bytes){record->payload, record->prefix.payload_bytes};
        task.received_format = (enum lp_tile_format)record->prefix.format;
        lp_task_run(&work, &task, &scratch);
    }
    cpu.record.prefix = (struct lp_tile_prefix){task.produced_bytes, task.produced_format};
    return task;
}

/* The sources are divided among the jobs at random. */
static struct lp_task run_as_jobs(struct lp_work work, struct lp_segment *segment)
{
    static _Alignas(16) char memory[1024];
    struct lp_task task = task_in(&gpu, segment);
    struct lp_job_source sources[MOST_SOURCES];
    struct lp_job_report report;
    for (uint32_t i = 0; i < MOST_SOURCES; i++)
        sources[i] = (struct lp_job_source){.record = (uintptr_t)&received[i],
                                            .key = lp_task_key(&work, &task, i),
                                            .record_bytes = sizeof received[i]};
    for (size_t done = 0, left = (size_t)work.step->source_count; !work.last;) {
        struct lp_job_places places = {.sources = sources + done,
                                       .source_count = left ? 1 + below(left) : 0,
                                       .sum = (uintptr_t)gpu.sum,
                                       .record = (uintptr_t)&gpu.record,
                                       .record_bytes = lp_job_record_bytes(&work, &task),
                                       .report = (uintptr_t)&report};
        work.first = done == 0;
        work.last = places.source_count == left;
        done += places.source_count;
        left -= places.source_count;
        struct lp_job_table table = lp_job_table_in(memory, 1);
        lp_jobs_add_task(&table, &work, &task, &places);
        struct lp_job_list list = {(uintptr_t)table.jobs, (uintptr_t)table.sources};
        emulator_launch(LP_JOBS_KERNEL, 1, table.shared_bytes, &list);
    }
    CHECK_OK(lp_job_collect(&report, &work, &task));
    return task;
}

static struct lp_step any_step(const struct lp_call *call)
{
    struct lp_step step = {.role = below(LP_RELAY + 1), .exact = below(5) == 0, .author = below(2)};
    step.adds_input = step.role != LP_RELAY && below(3);
    step.source_count = !step.adds_input;
    if (call->spec.reduces && step.role != LP_RELAY)
        step.source_count += (int)below(MOST_SOURCES);
    return step;
}

static void make_sources(struct lp_work work, struct lp_segment *segment)
{
    const struct lp_step *step = work.step;
    for (work.stream = 0; work.stream < (uint32_t)step->source_count; work.stream++) {
        struct lp_step before = {.role = step->role == LP_RELAY ? LP_RESULT : LP_PARTIAL,
                                 .adds_input = true,
                                 .exact = below(5) == 0};
        work.step = &before;
        fill(cpu.input, segment->value, segment->count);
        run_on_cpu(work, segment);
        received[work.stream] = cpu.record;
    }
}

static bool is_close(double got, double expected)
{
    return isfinite(expected) ? fabs(got - expected) <= 1e-5 * expected : !isfinite(got);
}

static void compare(const struct lp_work *work, struct lp_segment *segment)
{
    fill(cpu.input, segment->value, segment->count);
    fill(cpu.residual, LPCOLL_FLOAT32, segment->count);
    gpu = cpu;
    struct lp_task expected = run_on_cpu(*work, segment);
    struct lp_task got = run_as_jobs(*work, segment);

    char what[256];
    enum lp_role role = work->step->role;
    snprintf(what, sizeof what, "%s on %zu %s, role %d", segment->codec.name,
             (size_t)segment->count, lp_dtype_info(segment->value)->name, role);
    CHECK(!expected.malformed && !got.malformed, "%s", what);
    CHECK(memcmp(gpu.residual, cpu.residual, sizeof cpu.residual) == 0, "%s", what);
    CHECK(memcmp(gpu.output, cpu.output, sizeof cpu.output) == 0, "%s", what);
    CHECK(is_close(got.squared_norm, expected.squared_norm), "%s", what);
    CHECK(is_close(got.squared_error, expected.squared_error), "%s", what);
    if (role == LP_RELAY)
        return;
    CHECK(lp_tile_record_bytes(expected.produced_bytes) <= lp_job_record_bytes(work, &expected),
          "%s", what);
    CHECK(got.produced_bytes == expected.produced_bytes, "%s", what);
    CHECK(got.produced_format == expected.produced_format, "%s", what);
    CHECK(memcmp(&gpu.record, &cpu.record, sizeof cpu.record.prefix + got.produced_bytes) == 0,
          "%s", what);
    plain_though_encoded[role] +=
        segment->codec.coded && !work->step->exact && got.produced_format != LP_TILE_CODED;
}

/* As a shard's edges may cut it. */
static struct lp_span any_tile(const struct lp_segment *segment)
{
    enum { CUT = 64 };
    if (segment->count <= LP_TILE_VALUES)
        return (struct lp_span){segment, 0, segment->count};
    uint64_t begin = (uint64_t)below(lp_divide_up(segment->count, LP_TILE_VALUES)) * LP_TILE_VALUES;
    uint64_t end = LP_MIN(begin + LP_TILE_VALUES, segment->count);
    begin += below(2) ? below((end - begin) / CUT) * CUT : 0;
    return (struct lp_span){segment, begin, end - begin};
}

static void run_trial(void)
{
    static const char *const codecs[] = {"exact", "exact",          "int8", "int2:rounding=dither",
                                         "int16", "int16:block=16", "e4m3", "adaptive:bits=3"};
    static const lpcoll_dtype dtypes[] = {LPCOLL_FLOAT32, LPCOLL_FLOAT16, LPCOLL_BFLOAT16};
    static const uint32_t counts[] = {1, 37, 300, 1001, 2500, 2500, LP_TILE_VALUES};
    /* Longer chains round at random, and the longest not even with a gain. */
    static const int roundings[] = {2, 2, 40, 1000};
    struct lp_schedule schedule = {.roundings = ONE_OF(roundings)};
    bool reduces = below(5);
    struct lp_call call = {
        .spec = {reduces, reduces && below(2) ? LPCOLL_AVG : LPCOLL_SUM, .size = RANKS},
        .nonce = 1 + below(1000)};
    lpcoll_array array = {cpu.input,      cpu.output,
                          ONE_OF(counts), ONE_OF(dtypes),
                          ONE_OF(codecs), reduces && below(2) ? cpu.residual : NULL};
    if (below(6) == 0) {
        array.count = LONGEST;
        array.codec = below(4) ? "adaptive:bits=3" : array.codec;
    }
    struct lp_segment segment = {0};
    CHECK_OK(lp_segment_init(&segment, &array, 1, &call.spec));
    CHECK(lp_jobs_serve(&call, &segment), "%s", array.codec);
    span = any_tile(&segment);
    dealt_trials += lp_span_dealing(span).runs > 0;
    call.lossy = segment.codec.coded || below(2);

    struct lp_step step = any_step(&call);
    struct lp_work work = {.call = &call, .schedule = &schedule, .step = &step, .stream = RANKS};
    make_sources(work, &segment);
    compare(&work, &segment);
}

static void test_not_served(lpcoll_dtype dtype, bool reduces, lpcoll_op op)
{
    struct lp_call call = {.spec = {reduces, op, .size = RANKS}};
    struct lp_segment segment;
    lpcoll_array array = {cpu.input, cpu.output, 1, dtype, "exact", NULL};
    CHECK_OK(lp_segment_init(&segment, &array, 1, &call.spec));
    CHECK(!lp_jobs_serve(&call, &segment), "%s of %s", lp_op_name(op), lp_dtype_info(dtype)->name);
}

int main(void)
{
    test_not_served(LPCOLL_FLOAT32, true, LPCOLL_MAX);
    test_not_served(LPCOLL_UINT32, true, LPCOLL_SUM);
    test_not_served(LPCOLL_FLOAT64, false, LPCOLL_SUM);
    for (int i = 0; i < TRIALS; i++)
        run_trial();
    CHECK(plain_though_encoded[LP_PARTIAL] > 0 && plain_though_encoded[LP_RESULT] > 0,
          "too few trials for a tile to travel plain");
    CHECK(dealt_trials > 0, "too few trials for an array to be dealt");
    return EXIT_SUCCESS;
}
