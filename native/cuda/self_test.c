#include "cuda/self_test.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "codec/arith.h"
#include "cuda/move.h"
#include "cuda/offload.h"

enum { TILES = 2, VALUES = LP_TILE_VALUES + 1001, RANKS = 3, HEADROOM = 4 };

struct arrays {
    float input[VALUES], output[VALUES], residual[VALUES];
};

_Static_assert(sizeof(struct arrays) <= LP_CUDA_COPY_SLOT_BYTES, "a slot holds the arrays");

struct payloads {
    uint32_t stream;
    enum lp_tile_format format;
    size_t bytes[TILES];
    _Alignas(64) char tiles[TILES][LP_TILE_MAX_BYTES];
};

struct side {
    struct arrays *arrays;
    struct lp_segment segment;
    struct payloads produced;
};

struct test {
    struct lp_scratch scratch;
    _Alignas(64) float sums[TILES * LP_TILE_VALUES];
    struct arrays cpu_arrays;
    struct side cpu, gpu;
    struct payloads received;
    struct lp_stream_context *stream;
};

/* One after another, each on what the one before it made. */
static const struct lp_step steps[] = {
    {.role = LP_PARTIAL, .adds_input = true},
    {.role = LP_RESULT, .adds_input = true, .source_count = 2},
    {.role = LP_RELAY, .source_count = 1},
    {.role = LP_PARTIAL, .adds_input = true, .exact = true},
    {.role = LP_RESULT, .source_count = 1, .target_count = 1, .exact = true},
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

static void prepare(struct side *side, struct arrays *arrays, const struct lp_codec *codec,
                    lpcoll_dtype value)
{
    make_values(arrays->output);
    lp_convert(LPCOLL_FLOAT32, arrays->output, value, arrays->input, VALUES);
    memset(arrays->residual, 0, sizeof arrays->residual);
    side->arrays = arrays;
    side->segment = (struct lp_segment){
        .input = (char *)arrays->input,
        .output = (char *)arrays->output,
        .residual = arrays->residual,
        .count = VALUES,
        .dtype = value,
        .value = value,
        .wide = LPCOLL_FLOAT32,
        .value_bytes = lp_dtype_info(value)->size,
        .wide_bytes = sizeof(float),
        .codec = *codec,
        .headroom = HEADROOM,
    };
}

static void make_tasks(struct side *side, const struct lp_work *work,
                       const struct payloads *received, struct lp_task *tasks)
{
    for (size_t i = 0; i < TILES; i++) {
        size_t offset = i * LP_TILE_VALUES;
        struct lp_span span = {&side->segment, offset, LP_MIN(VALUES - offset, LP_TILE_VALUES)};
        tasks[i] = lp_task_for(span, offset * sizeof(float));
        if (work->step->source_count > 0) {
            tasks[i].received = (struct lp_bytes){received->tiles[i], received->bytes[i]};
            tasks[i].received_format = received->format;
        }
        if (work->last && work->step->role != LP_RELAY)
            tasks[i].produced = side->produced.tiles[i];
    }
}

static bool same_bytes(const void *a, const void *b, size_t bytes)
{
    return memcmp(a, b, bytes) == 0;
}

static lpcoll_result run_on_gpu(struct lp_stream_context *stream, const struct lp_work *work,
                                struct lp_task *tasks)
{
    for (size_t i = 0; i < TILES; i++)
        tasks[i].offloaded = true;
    struct lp_cuda_slot *launch = NULL;
    lpcoll_result result = lp_offload_launch(stream, work, tasks, TILES, &launch);
    if (result == LPCOLL_SUCCESS)
        result = lp_slot_await(stream, launch);
    lp_slot_release(launch);
    return result == LPCOLL_SUCCESS ? lp_offload_collect(launch, work, tasks, TILES) : result;
}

static lpcoll_result run_on_both(struct test *test, const struct lp_work *work, bool *same)
{
    struct lp_task on_cpu[TILES];
    struct lp_task on_gpu[TILES];
    make_tasks(&test->cpu, work, &test->received, on_cpu);
    make_tasks(&test->gpu, work, &test->received, on_gpu);
    LP_TRY(run_on_gpu(test->stream, work, on_gpu));
    *same = true;
    for (size_t i = 0; i < TILES; i++) {
        lp_task_run(work, &on_cpu[i], &test->scratch);
        test->cpu.produced.bytes[i] = on_cpu[i].produced_bytes;
        test->cpu.produced.format = on_cpu[i].produced_format;
        *same &= !on_gpu[i].malformed;
        *same &= !on_cpu[i].produced ||
                 (on_gpu[i].produced_bytes == on_cpu[i].produced_bytes &&
                  same_bytes(on_gpu[i].produced, on_cpu[i].produced, on_cpu[i].produced_bytes));
    }
    const struct arrays *cpu = test->cpu.arrays;
    const struct arrays *gpu = test->gpu.arrays;
    *same &= same_bytes(cpu->residual, gpu->residual, sizeof cpu->residual) &&
             (!work->last || same_bytes(cpu->output, gpu->output, sizeof cpu->output));
    return LPCOLL_SUCCESS;
}

static lpcoll_result run_step(struct test *test, const struct lp_step *step)
{
    static const struct lp_call call = {
        .spec = {true, LPCOLL_AVG, .size = RANKS}, .coded = true, .lossy = true};
    static const struct lp_schedule schedule = {.roundings = 2};
    struct lp_work work = {.call = &call,
                           .schedule = &schedule,
                           .step = step,
                           .received_stream = test->received.stream,
                           .stream = (uint32_t)(step - steps),
                           .sums = (char *)test->sums};
    memset(test->cpu.arrays->output, 0, sizeof test->cpu.arrays->output);
    memset(test->gpu.arrays->output, 0, sizeof test->gpu.arrays->output);
    for (int source = 0; !work.last; source++) {
        work.first = source == 0;
        work.last = source + 1 >= step->source_count;
        bool same = false;
        LP_TRY(run_on_both(test, &work, &same));
        if (!same)
            return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                           "in a self-test of %s on %s, their bytes differ from the CPU's",
                           test->cpu.segment.codec.name,
                           lp_dtype_info(test->cpu.segment.value)->name);
    }
    test->received = test->cpu.produced;
    test->received.stream = work.stream;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_cuda_test_codec(struct lp_stream_context *stream, const struct lp_codec *codec,
                                 lpcoll_dtype value)
{
    struct test *test = lp_allocate(1, sizeof *test);
    if (!test)
        return LPCOLL_ERROR_SYSTEM;
    uint64_t callers_mode = lp_float_mode_enter();
    struct lp_cuda_slot *slot = NULL; /* pinned memory, which both sides can reach */
    lpcoll_result result = lp_slot_take(stream, &stream->copies, &slot);
    if (result == LPCOLL_SUCCESS) {
        test->stream = stream;
        prepare(&test->cpu, &test->cpu_arrays, codec, value);
        prepare(&test->gpu, (struct arrays *)slot->memory, codec, value);
    }
    for (size_t i = 0; i < LP_LENGTH(steps) && result == LPCOLL_SUCCESS; i++)
        result = run_step(test, &steps[i]);
    lp_slot_release(slot);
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
