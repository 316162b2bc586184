#include "cuda/self_test.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "codec/arith.h"
#include "cuda/jobs.h"
#include "cuda/move.h"

enum { TILES = 2, VALUES = LP_TILE_VALUES + 1001, RANKS = 3, HEADROOM = 4, SOURCES = RANKS - 1 };

/* No codec of the kernels takes more for a full tile than float32 does. */
enum { RECORD_BYTES = sizeof(struct lp_tile_prefix) + sizeof(float) * LP_TILE_VALUES };

struct record {
    _Alignas(16) struct lp_tile_prefix prefix;
    char payload[RECORD_BYTES - sizeof(struct lp_tile_prefix)];
};

/* What each side writes. Aligned arrays move in quads, as most do; their last value moves alone. */
struct side {
    _Alignas(16) float input[VALUES];
    _Alignas(16) float output[VALUES];
    _Alignas(16) float residual[VALUES];
    struct record produced[TILES];
    float sums[TILES][LP_TILE_VALUES];
};

/* In pinned memory, which both the host and the device can reach. */
struct pinned {
    struct side gpu;
    struct record received[TILES];
    struct lp_job_report reports[TILES];
    _Alignas(
        16) char table[TILES * (sizeof(struct lp_job) + SOURCES * sizeof(struct lp_job_source))];
};

_Static_assert(sizeof(struct pinned) <= LP_CUDA_COPY_SLOT_BYTES, "a slot holds it");

struct test {
    struct lp_scratch scratch;
    struct side cpu;
    struct lp_segment cpu_segment, gpu_segment;
    struct lp_stream_context *stream;
    struct lp_cuda_slot *slot;
    struct pinned *pinned;
};

/* Trials run one after another, each on the records that were made last. */
struct trial {
    struct lp_step step;
    bool is_chained; /* with a launch for each source */
};

static const struct trial sums[] = {
    {.step = {.role = LP_PARTIAL, .adds_input = true}},
    {.step = {.role = LP_RESULT, .adds_input = true, .source_count = SOURCES}},
    {.step = {.role = LP_RELAY, .source_count = 1}},
    {.step = {.role = LP_PARTIAL, .adds_input = true, .source_count = SOURCES, .exact = true},
     .is_chained = true},
    {.step = {.role = LP_RESULT, .source_count = 1, .target_count = 1, .exact = true}},
    {.step = {.role = LP_RELAY, .source_count = 1}},
};

/* For plain bits. */
static const struct trial moves[] = {
    {.step = {.role = LP_RESULT, .adds_input = true, .target_count = 1}},
    {.step = {.role = LP_RELAY, .source_count = 1}},
};

/* Runs of values of one magnitude, from subnormal to huge; a run of zeros; and a few special
 * values. */
static void make_values(float *values)
{
    static const float special_values[] = {INFINITY,     -INFINITY, NAN,  FLT_MAX,
                                           FLT_TRUE_MIN, -0.0F,     65504};
    enum { RUN = 128 };
    for (size_t i = 0; i < VALUES; i++) {
        uint64_t run = lp_hash(1, i / RUN);
        int exponent = run % 4 ? (int)(run / 4 % 16) - 8 : (int)(run / 4 % 270) - 145;
        float unit = (float)(lp_hash(2, i) >> 40) / (1 << 23) - 1;
        values[i] = i / RUN == 1 ? 0 : ldexpf(unit, exponent);
    }
    for (size_t i = 0; i < LP_LENGTH(special_values); i++)
        values[(i + 1) * 2048 + i] = special_values[i];
}

static struct lp_segment prepare(struct side *side, const struct lp_codec *codec,
                                 lpcoll_dtype value)
{
    memset(side, 0, sizeof *side);
    make_values(side->output);
    bool is_float = lp_dtype_info(value)->is_float;
    if (is_float)
        lp_convert(LPCOLL_FLOAT32, side->output, value, side->input, VALUES);
    else /* halves of those values include NaNs of all kinds */
        memcpy(side->input, side->output, sizeof side->input);
    lpcoll_dtype wide = is_float ? LPCOLL_FLOAT32 : value;
    return (struct lp_segment){
        .input = (char *)side->input,
        .output = (char *)side->output,
        .residual = is_float ? side->residual : NULL,
        .count = VALUES,
        .dtype = value,
        .value = value,
        .wide = wide,
        .value_bytes = lp_dtype_info(value)->size,
        .wide_bytes = lp_dtype_info(wide)->size,
        .codec = *codec,
        .headroom = is_float ? HEADROOM : 1,
    };
}

static struct lp_task task_for(const struct lp_segment *segment, size_t tile)
{
    size_t offset = tile * LP_TILE_VALUES;
    struct lp_span span = {segment, offset, LP_MIN(VALUES - offset, LP_TILE_VALUES)};
    return lp_task_for(span, offset * sizeof(float));
}

static bool same_bytes(const void *a, const void *b, size_t bytes)
{
    return memcmp(a, b, bytes) == 0;
}

static void run_on_cpu(struct test *test, struct lp_work work)
{
    for (size_t tile = 0; tile < TILES; tile++) {
        const struct record *received = &test->pinned->received[tile];
        struct record *produced = &test->cpu.produced[tile];
        struct lp_task task = task_for(&test->cpu_segment, tile);
        task.received = (struct lp_bytes){received->payload, received->prefix.payload_bytes};
        task.received_format = (enum lp_tile_format)received->prefix.format;
        task.produced = produced->payload;
        work.last = false;
        for (int source = 0; !work.last; source++) {
            work.first = source == 0;
            work.last = source + 1 >= work.step->source_count;
            lp_task_run(&work, &task, &test->scratch);
        }
        memset(produced->payload + task.produced_bytes, 0,
               sizeof produced->payload - task.produced_bytes);
        produced->prefix = (struct lp_tile_prefix){task.produced_bytes, task.produced_format};
    }
}

static lpcoll_result launch(struct test *test, const struct lp_work *work, size_t source_count)
{
    struct pinned *pinned = test->pinned;
    struct lp_job_table table = lp_job_table_in(pinned->table, TILES);
    for (size_t tile = 0; tile < TILES; tile++) {
        struct lp_task task = task_for(&test->gpu_segment, tile);
        struct lp_job_source sources[SOURCES];
        for (size_t i = 0; i < SOURCES; i++)
            sources[i] = (struct lp_job_source){
                .record = lp_cu_address_of(&pinned->received[tile]),
                .key = lp_task_key(work, &task, work->received_stream),
                .record_bytes = RECORD_BYTES,
            };
        struct lp_job_places places = {
            .sources = sources,
            .source_count = source_count,
            .sum = lp_cu_address_of(pinned->gpu.sums[tile]),
            .record = lp_cu_address_of(&pinned->gpu.produced[tile]),
            .record_bytes = RECORD_BYTES,
            .report = lp_cu_address_of(&pinned->reports[tile]),
        };
        lp_jobs_add_task(&table, work, &task, &places);
    }
    struct lp_stream_context *stream = test->stream;
    LP_TRY(lp_jobs_launch(stream->device, stream->handle, &table, lp_cu_address_of(table.jobs)));
    LP_TRY(lp_slot_mark(stream, test->slot));
    return lp_slot_await(stream, test->slot);
}

static lpcoll_result run_on_gpu(struct test *test, struct lp_work work, bool is_chained)
{
    memset(test->pinned->gpu.produced, 0xff, sizeof test->pinned->gpu.produced);
    int launches = is_chained ? work.step->source_count : 1;
    for (int i = 0; i < launches; i++) {
        work.first = i == 0;
        work.last = i + 1 == launches;
        LP_TRY(launch(test, &work, (size_t)(work.step->source_count / launches)));
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result compare(const struct test *test, const struct lp_work *work)
{
    const struct side *cpu = &test->cpu;
    const struct side *gpu = &test->pinned->gpu;
    bool same = same_bytes(cpu->residual, gpu->residual, sizeof cpu->residual) &&
                same_bytes(cpu->output, gpu->output, sizeof cpu->output);
    for (size_t tile = 0; tile < TILES; tile++) {
        const struct record *expected = &cpu->produced[tile];
        struct lp_task task = task_for(&test->gpu_segment, tile);
        LP_TRY(lp_job_collect(&test->pinned->reports[tile], work, &task));
        same &= !task.malformed && task.produced_bytes == expected->prefix.payload_bytes;
        if (work->step->role != LP_RELAY)
            same &= same_bytes(expected, &gpu->produced[tile], sizeof *expected);
    }
    if (same)
        return LPCOLL_SUCCESS;
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                   "in a self-test of %s on %s, their bytes differ from the CPU's",
                   test->cpu_segment.codec.name, lp_dtype_info(test->cpu_segment.value)->name);
}

static lpcoll_result run_trials(struct test *test)
{
    bool reduces = lp_dtype_info(test->cpu_segment.value)->is_float;
    const struct trial *trials = reduces ? sums : moves;
    struct lp_call call = {.spec = {reduces, reduces ? LPCOLL_AVG : LPCOLL_SUM, .size = RANKS},
                           .coded = true,
                           .lossy = true};
    static const struct lp_schedule schedule = {.roundings = 2};
    struct lp_work work = {.call = &call, .schedule = &schedule, .sums = (char *)test->cpu.sums};
    memset(test->pinned->received, 0, sizeof test->pinned->received);
    for (uint32_t i = 0; i < (reduces ? LP_LENGTH(sums) : LP_LENGTH(moves)); i++) {
        work.step = &trials[i].step;
        work.stream = i;
        memset(test->cpu.output, 0, sizeof test->cpu.output);
        memset(test->pinned->gpu.output, 0, sizeof test->pinned->gpu.output);
        run_on_cpu(test, work);
        LP_TRY(run_on_gpu(test, work, trials[i].is_chained));
        LP_TRY(compare(test, &work));
        if (work.step->role != LP_RELAY) {
            memcpy(test->pinned->received, test->cpu.produced, sizeof test->cpu.produced);
            work.received_stream = work.stream;
        }
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_cuda_test_codec(struct lp_stream_context *stream, const struct lp_codec *codec,
                                 lpcoll_dtype value)
{
    struct test *test = lp_allocate(1, sizeof *test);
    if (!test)
        return LPCOLL_ERROR_SYSTEM;
    uint64_t callers_mode = lp_float_mode_enter();
    test->stream = stream;
    lpcoll_result result = lp_slot_take(stream, &stream->copies, &test->slot);
    if (result == LPCOLL_SUCCESS) {
        test->pinned = (struct pinned *)test->slot->memory;
        test->cpu_segment = prepare(&test->cpu, codec, value);
        test->gpu_segment = prepare(&test->pinned->gpu, codec, value);
        result = run_trials(test);
    }
    lp_slot_release(test->slot);
    lp_float_mode_leave(callers_mode);
    free(test);
    return result;
}

/* Gathers a transposed matrix whose rows run backwards. */
static lpcoll_result test_items(struct lp_stream_context *stream, lp_cu_function kernel,
                                char *memory, int64_t item)
{
    enum { ROWS = 37, COLUMNS = 29 };
    int64_t bytes = item * ROWS * COLUMNS;
    for (int64_t i = 0; i < 2 * bytes; i++)
        memory[i] = (char)lp_hash((uint64_t)item, (uint64_t)i);
    struct lp_cuda_move move = {.motion = LP_CUDA_GATHER,
                                .dense = memory + bytes,
                                .other = memory + (ROWS - 1) * item,
                                .bytes = (size_t)bytes,
                                .item_bytes = (size_t)item,
                                .axes = 2,
                                .shape = {ROWS, COLUMNS},
                                .strides = {-item, ROWS * item}};
    LP_TRY(lp_cuda_move(stream, &move, kernel));
    LP_TRY(lp_stream_finish(stream));
    for (int64_t i = 0; i < ROWS * COLUMNS; i++) {
        int64_t offset = i / COLUMNS * move.strides[0] + i % COLUMNS * move.strides[1];
        if (!same_bytes(move.dense + i * item, move.other + offset, (size_t)item))
            return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                           "in a self-test of a strided copy, their bytes differ from the CPU's");
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_cuda_test_copy(struct lp_stream_context *stream, lp_cu_function kernel)
{
    struct lp_cuda_slot *slot = NULL;
    lpcoll_result result = lp_slot_take(stream, &stream->copies, &slot);
    for (int64_t item = 1; item <= 16 && result == LPCOLL_SUCCESS; item *= 2)
        result = test_items(stream, kernel, slot->memory, item);
    lp_slot_release(slot);
    return result;
}
