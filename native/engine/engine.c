#include "engine/engine.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/float_mode.h"
#include "cuda/executor.h"
#include "engine/bases.h"
#include "engine/connect.h"
#include "engine/window.h"
#include "reduce/prepass.h"

/* Fewer are coded in less time than reading the clock would add. */
enum { LEAST_TIMED_VALUES = 256 };

struct lp_waiter lp_engine_waiter(struct lp_engine *engine, const struct lp_signature *signature,
                                  bool on_callers_thread)
{
    return (struct lp_waiter){.options = &engine->options,
                              .rank = engine->rank,
                              .interruptible = on_callers_thread,
                              .monitor = engine->monitor,
                              .signature = signature,
                              .backoff = &engine->backoff};
}

static struct lp_wire wire_for(struct lp_engine *engine, struct lp_waiter *waiter)
{
    return (struct lp_wire){&engine->links, engine->topology.host_of, waiter,
                            .memory = &engine->memory.wire};
}

static lpcoll_result find_schedule(struct lp_engine *engine, const struct lp_call *call,
                                   struct lp_waiter *waiter, struct lp_schedule **schedule)
{
    bool has_rider = call->sliced && call->rider;
    for (int i = 0; i < LP_SCHEDULES_KEPT; i++) {
        *schedule = &engine->schedules[i];
        if ((*schedule)->algorithm == call->algorithm && (*schedule)->root == call->root &&
            (*schedule)->has_rider == has_rider)
            return LPCOLL_SUCCESS;
    }
    *schedule = &engine->schedules[engine->schedules_built++ % LP_SCHEDULES_KEPT];
    lp_schedule_free(*schedule);
    LP_TRY(
        lp_schedule_build(*schedule, call->algorithm, &engine->topology, engine->rank, call->root));
    if (has_rider)
        LP_TRY(lp_schedule_add_rider(*schedule, engine->topology.size));
    LP_TRY(lp_connect_peers(&engine->links, *schedule, waiter, &engine->log));
    lp_telemetry_note_links(&engine->telemetry);
    return LPCOLL_SUCCESS;
}

static lpcoll_result agree(struct lp_engine *engine, struct lp_waiter *waiter, lpcoll_array array,
                           lpcoll_op op, struct lp_wire *counted)
{
    struct lp_arguments arguments = {LP_ALLREDUCE, &array, 1, .op = op};
    struct lp_context context = {engine->rank, &engine->topology, &engine->model,
                                 .algorithm = &lp_doubling};
    struct lp_call call;
    struct lp_segment segment;
    LP_TRY(lp_call_init(&call, &segment, &arguments, &context));
    struct lp_wire wire = wire_for(engine, waiter);
    wire.peers = counted ? counted->peers : NULL;
    struct lp_schedule *schedule = NULL;
    LP_TRY(find_schedule(engine, &call, waiter, &schedule));
    LP_TRY(lp_pipeline_run(&call, schedule, engine->cpu.executor, &wire, &engine->memory,
                           &(struct lp_pipeline_report){0}));
    if (counted)
        counted->traffic.bytes += wire.traffic.bytes;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_engine_agree(struct lp_engine *engine, struct lp_waiter *waiter, double *numbers,
                              size_t count, lpcoll_op op, struct lp_wire *counted)
{
    lpcoll_array array = {NULL, NULL, count, LPCOLL_FLOAT64, NULL, NULL};
    array.input = array.output = numbers;
    return agree(engine, waiter, array, op, counted);
}

static lpcoll_result compare_bases(struct lp_engine *engine, struct lp_call *call,
                                   struct lp_executor *executor, struct lp_wire *wire)
{
    size_t count = call->segment_count;
    struct lp_base_claim *own = lp_allocate(2 * count, sizeof *own);
    if (!own)
        return LPCOLL_ERROR_SYSTEM;
    lpcoll_array claims = {own, own + count, count * LP_BASE_CLAIM_WORDS, .dtype = LPCOLL_UINT64};
    double start = lp_now();
    lpcoll_result result = lp_bases_claim(call, engine->rank, executor, own);
    lp_telemetry_note_codec(&engine->telemetry, start, lp_now());
    if (result == LPCOLL_SUCCESS)
        result = agree(engine, wire->waiter, claims, LPCOLL_MAX, wire);
    if (result == LPCOLL_SUCCESS)
        lp_bases_settle(call, own, own + count, &engine->log);
    free(own);
    return result;
}

static lpcoll_result run_prepass(struct lp_engine *engine, struct lp_call *call, lpcoll_op op,
                                 struct lp_executor *executor, struct lp_wire *wire)
{
    size_t count = call->signature.arrays;
    double *measures = lp_allocate(count, sizeof *measures);
    if (!measures)
        return LPCOLL_ERROR_SYSTEM;
    double start = lp_now();
    lpcoll_result result =
        lp_prepass_measure(call, op, executor, &engine->cpu.memory->scratch, measures);
    lp_telemetry_note_codec(&engine->telemetry, start, lp_now());
    if (result == LPCOLL_SUCCESS)
        result = lp_engine_agree(engine, wire->waiter, measures, count, op, wire);
    if (result == LPCOLL_SUCCESS)
        lp_prepass_apply(call, op, measures);
    free(measures);
    return result;
}

/* Any rank may have its arrays on a GPU in any call, so the ranks have to ask each other. */
static lpcoll_result agree_on_window(struct lp_engine *engine, struct lp_call *call,
                                     const struct lp_executor *executor, struct lp_waiter *waiter)
{
    double tiles = executor->gathers ? LP_GATHERING_WINDOW_TILES : 0;
    LP_TRY(lp_engine_agree(engine, waiter, &tiles, 1, LPCOLL_MAX, NULL));
    if (tiles > 0)
        call->window_tiles = LP_GATHERING_WINDOW_TILES;
    return LPCOLL_SUCCESS;
}

static lpcoll_result run_phases(struct lp_engine *engine, struct lp_call *call,
                                struct lp_executor *executor, struct lp_wire *wire,
                                struct lp_pipeline_report *report)
{
    const struct lp_executor_ops *ops = executor->ops;
    if (ops->begin)
        LP_TRY(ops->begin(executor, call, wire->waiter));
    if (call->device_op)
        lp_telemetry_note_arrival(&engine->telemetry);
    for (lpcoll_op op = LPCOLL_SUM; call->prepass_ops >> op; op++) {
        if (call->prepass_ops >> op & 1)
            LP_TRY(run_prepass(engine, call, op, executor, wire));
    }
    if (call->has_bases)
        LP_TRY(compare_bases(engine, call, executor, wire));
    call->window_tiles = call->coded ? engine->pool_window_tiles : 0;
    if (lp_window_may_widen(call, engine->memory.window_bytes))
        LP_TRY(agree_on_window(engine, call, executor, wire->waiter));
    struct lp_schedule *schedule = NULL;
    LP_TRY(find_schedule(engine, call, wire->waiter, &schedule));
    bool is_timed = call->coded && call->values >= LEAST_TIMED_VALUES;
    report->codec_timer = is_timed ? &engine->telemetry : NULL;
    report->sampler = lp_telemetry_sampler(&engine->telemetry, schedule);
    LP_TRY(lp_pipeline_run(call, schedule, executor, wire, &engine->memory, report));
    return ops->finish ? ops->finish(executor) : LPCOLL_SUCCESS;
}

static lpcoll_result execute(struct lp_engine *engine, struct lp_call *call,
                             struct lp_executor *executor, struct lp_wire *wire,
                             struct lp_pipeline_report *report)
{
    LP_TRY(lp_monitor_enter(engine->monitor, &call->signature, engine->telemetry.start));
    uint64_t callers_mode = lp_float_mode_enter();
    lpcoll_result result = run_phases(engine, call, executor, wire, report);
    lp_float_mode_leave(callers_mode);
    if (result != LPCOLL_SUCCESS)
        result = lp_waiter_fail(wire->waiter);
    if (executor->ops->end)
        executor->ops->end(executor);
    lp_wire_end(wire, result != LPCOLL_SUCCESS, &engine->cpu.memory->scratch);
    return result;
}

/* One rank's word will do. In a short call, latency hides the arithmetic. */
static bool watches_speed(const struct lp_engine *engine, const struct lp_call *call)
{
    enum { LEAST_VALUES = 1024 * 1024 };
    return engine->rank == 0 && engine->usable_rate > 0 && call->coded && !call->device_op &&
           call->values >= LEAST_VALUES;
}

static void note_speed(struct lp_engine *engine, const struct lp_call *call,
                       const struct lp_traffic *traffic, struct lp_call_times times)
{
    bool has_hosts = engine->topology.host_count > 1;
    uint64_t values = has_hosts ? traffic->between_hosts.values : traffic->within_host.values;
    times.exact = 8.0 * (double)(values * call->segments[0].value_bytes) / engine->usable_rate;
    if (values > 0 && lp_slowness_add(&engine->slowness, times))
        lp_log_slow_codec(&engine->log, &call->signature, &engine->slowness,
                          lp_thread_pool_threads(engine->cpu.pool), has_hosts);
}

/* NULL if the GPU's cannot be made. */
static struct lp_executor *find_executor(struct lp_engine *engine, const struct lp_call *call)
{
    if (!call->device_op)
        return engine->cpu.executor;
    if (!engine->cuda_executor)
        lp_cuda_executor_create(&engine->cpu, &engine->cuda_executor);
    return engine->cuda_executor;
}

lpcoll_result lp_engine_run(struct lp_engine *engine, struct lp_call *call, bool on_callers_thread,
                            lpcoll_stats *stats)
{
    call->signature.call = engine->calls + 1;
    if (engine->options.log_level >= LPCOLL_LOG_INFO)
        lp_log_call(&engine->log, &call->signature);
    struct lp_executor *executor = find_executor(engine, call);
    if (!executor)
        return lp_monitor_fail(engine->monitor);
    struct lp_waiter waiter = lp_engine_waiter(engine, &call->signature, on_callers_thread);
    waiter.on_pause = lp_telemetry_note_pause;
    waiter.observer = &engine->telemetry;
    struct lp_wire wire = wire_for(engine, &waiter);
    wire.peers = engine->telemetry.peers;
    struct lp_pipeline_report report = {0};
    lp_telemetry_begin(&engine->telemetry, &call->signature, lp_now());
    lpcoll_result result = execute(engine, call, executor, &wire, &report);
    if (result != LPCOLL_SUCCESS) {
        executor->ops->clear_residuals(call);
        lp_telemetry_fail(&engine->telemetry, call->signature.call);
        return result;
    }

    double end = lp_now();
    lp_monitor_finish(engine->monitor, end);
    engine->bytes_sent += wire.traffic.bytes;
    *stats = (lpcoll_stats){
        .size = sizeof *stats,
        .algorithm = call->algorithm->name,
        .transport = lp_transport_names(wire.kinds),
        .bytes_sent = wire.traffic.bytes,
        .bits_per_value = lp_traffic_bits_per_value(&wire.traffic),
        .relative_error = report.relative_error,
        .calls = ++engine->calls,
        .total_bytes_sent = engine->bytes_sent,
    };
    lp_telemetry_end(&engine->telemetry, stats, end);
    if (watches_speed(engine, call))
        note_speed(engine, call, &wire.traffic,
                   (struct lp_call_times){stats->seconds, .busy = stats->codec_seconds});
    return LPCOLL_SUCCESS;
}
