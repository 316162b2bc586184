#include "engine/engine.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "codec/arith.h"
#include "cuda/device_op.h"
#include "engine/connect.h"
#include "engine/log.h"
#include "engine/window.h"
#include "reduce/prepass.h"

static const double linger_seconds = 2.5;
enum { LINGER_MILLISECONDS = 20 }; /* at a time */

/* ---- Calls ---- */

static struct lp_watch watch_for(const struct lp_engine *engine,
                                 const struct lp_signature *signature, bool on_callers_thread)
{
    return (struct lp_watch){.monitor = engine->monitor,
                             .options = &engine->options,
                             .signature = signature,
                             .rank = engine->rank,
                             .on_callers_thread = on_callers_thread};
}

static struct lp_wire wire_for(struct lp_engine *engine, struct lp_watch *watch)
{
    return (struct lp_wire){.links = &engine->links,
                            .host_of = engine->topology.host_of,
                            .watch = watch,
                            .patience = &engine->patience};
}

static lpcoll_result find_schedule(struct lp_engine *engine, const struct lp_call *call,
                                   struct lp_watch *watch, struct lp_schedule **schedule)
{
    for (int i = 0; i < LP_SCHEDULES_KEPT; i++) {
        *schedule = &engine->schedules[i];
        if ((*schedule)->algorithm == call->algorithm && (*schedule)->root == call->root)
            return LPCOLL_SUCCESS;
    }
    *schedule = &engine->schedules[engine->schedules_built++ % LP_SCHEDULES_KEPT];
    lp_schedule_free(*schedule);
    LP_TRY(
        lp_schedule_build(*schedule, call->algorithm, &engine->topology, engine->rank, call->root));
    return lp_connect_peers(engine, *schedule, watch);
}

static lpcoll_result run_phase(struct lp_engine *engine, const struct lp_call *call,
                               struct lp_wire *wire, double *relative_error)
{
    struct lp_schedule *schedule = NULL;
    LP_TRY(find_schedule(engine, call, wire->watch, &schedule));
    return lp_pipeline_run(call, schedule, wire, &engine->memory, relative_error);
}

/* A phase of whatever call the wire belongs to. */
static lpcoll_result agree_on_maxima(struct lp_engine *engine, int32_t *numbers, size_t count,
                                     struct lp_wire *wire)
{
    lpcoll_array array = {NULL, NULL, count, LPCOLL_INT32, NULL, NULL};
    array.input = array.output = numbers;
    struct lp_arguments arguments = {LP_ALLREDUCE, &array, 1, .op = LPCOLL_MAX};
    struct lp_context context = {engine->rank, &engine->topology, &engine->model,
                                 .algorithm = &lp_doubling};
    struct lp_call exchange;
    struct lp_segment segment;
    double no_error = 0;
    LP_TRY(lp_call_init(&exchange, &segment, &arguments, &context));
    return run_phase(engine, &exchange, wire, &no_error);
}

static lpcoll_result agree_on_shifts(struct lp_engine *engine, struct lp_call *call,
                                     struct lp_wire *wire)
{
    int32_t *exponents = lp_aps_exponents(call);
    if (!exponents)
        return LPCOLL_ERROR_SYSTEM;
    lpcoll_result result = lp_aps_propose(call, engine->memory.workspace, exponents);
    if (result == LPCOLL_SUCCESS)
        result = agree_on_maxima(engine, exponents, call->signature.arrays, wire);
    if (result == LPCOLL_SUCCESS)
        lp_aps_apply(call, exponents);
    free(exponents);
    /* The exponents count as bytes, but they are not the caller's values. */
    wire->traffic = (struct lp_traffic){.bytes = wire->traffic.bytes};
    return result;
}

static lpcoll_result run_phases(struct lp_engine *engine, struct lp_call *call,
                                struct lp_wire *wire, double *relative_error)
{
    uint64_t callers_mode = lp_float_mode_enter();
    lpcoll_result result = call->aps ? agree_on_shifts(engine, call, wire) : LPCOLL_SUCCESS;
    if (result == LPCOLL_SUCCESS)
        result = run_phase(engine, call, wire, relative_error);
    lp_float_mode_leave(callers_mode);
    return result == LPCOLL_SUCCESS ? result : lp_watch_fail(wire->watch);
}

static lpcoll_result run_phases_on_gpu(struct lp_engine *engine, struct lp_call *call,
                                       struct lp_wire *wire, double *relative_error)
{
    struct lp_cuda_patience patience = {&engine->options, .watch = wire->watch};
    lpcoll_result result = lp_device_op_begin(call->device_op, patience) == LPCOLL_SUCCESS
                               ? run_phases(engine, call, wire, relative_error)
                               : lp_watch_fail(wire->watch);
    if (result == LPCOLL_SUCCESS && lp_device_op_finish(call->device_op) != LPCOLL_SUCCESS)
        result = lp_watch_fail(wire->watch);
    lp_device_op_end(call->device_op);
    return result;
}

lpcoll_result lp_engine_run(struct lp_engine *engine, struct lp_call *call, bool on_callers_thread,
                            lpcoll_stats *stats)
{
    call->signature.call = engine->calls + 1;
    if (engine->options.log_level >= LPCOLL_LOG_INFO)
        lp_log_call(engine, &call->signature);
    struct lp_watch watch = watch_for(engine, &call->signature, on_callers_thread);
    struct lp_wire wire = wire_for(engine, &watch);
    double relative_error = 0;
    lpcoll_result result = lp_monitor_enter(engine->monitor, &call->signature);
    if (result == LPCOLL_SUCCESS)
        result = call->device_op ? run_phases_on_gpu(engine, call, &wire, &relative_error)
                                 : run_phases(engine, call, &wire, &relative_error);
    if (result != LPCOLL_SUCCESS) {
        (call->device_op ? lp_cuda_clear_residuals : lp_call_clear_residuals)(call);
        return result;
    }

    lp_monitor_finish(engine->monitor);
    engine->bytes_sent += wire.traffic.bytes;
    *stats = (lpcoll_stats){
        .size = sizeof *stats,
        .algorithm = call->algorithm->name,
        .transport = lp_transport_names(wire.kinds),
        .bytes_sent = wire.traffic.bytes,
        .bits_per_value = lp_traffic_bits_per_value(&wire.traffic),
        .relative_error = relative_error,
        .calls = ++engine->calls,
        .total_bytes_sent = engine->bytes_sent,
    };
    return LPCOLL_SUCCESS;
}

/* ---- Set-up ---- */

/* The usual soft limit of 1,024 descriptors exists for select(); the hard one is far higher. */
static void allow_descriptors(void)
{
    enum { AMPLE_DESCRIPTORS = 16 * LPCOLL_MAX_RANKS };
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 &&
        files.rlim_cur < LP_MIN(files.rlim_max, AMPLE_DESCRIPTORS)) {
        files.rlim_cur = LP_MIN(files.rlim_max, AMPLE_DESCRIPTORS);
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static lpcoll_result map_hosts(struct lp_engine *engine)
{
    const struct lp_peers *peers = &engine->peers;
    uint64_t *host_ids = lp_allocate((size_t)peers->size, sizeof *host_ids);
    if (!host_ids)
        return LPCOLL_ERROR_SYSTEM;
    for (int rank = 0; rank < peers->size; rank++)
        host_ids[rank] = peers->info[rank].host;
    lpcoll_result result = lp_topology_init(&engine->topology, peers->size, host_ids);
    free(host_ids);
    return result;
}

static lpcoll_result agree_on_window(struct lp_engine *engine, struct lp_watch *watch)
{
    struct lp_wire wire = wire_for(engine, watch);
    int32_t microseconds =
        (int32_t)(1e6 * lp_longest_round_trip(engine->monitor, engine->topology.size));
    LP_TRY(agree_on_maxima(engine, &microseconds, 1, &wire));
    engine->memory.window_bytes = lp_window_bytes(&engine->model.network, 1e-6 * microseconds);
    lp_log(&engine->options, LPCOLL_LOG_INFO,
           "rank %d has a window of %zu KiB, for round trips of up to %.3f ms", engine->rank,
           engine->memory.window_bytes / 1024, 1e-3 * microseconds);
    return LPCOLL_SUCCESS;
}

/* Where only some pairs connect, an all-reduce keeps every rank here until all of them have, so
 * that set-up fails on all ranks or on none. */
static lpcoll_result join_up(struct lp_engine *engine, struct lp_watch *watch)
{
    LP_TRY(lp_links_init(&engine->links, &engine->peers, engine->topology.host_of, engine->monitor,
                         LP_DATA_CHANNEL));
    LP_TRY(lp_connect_first_pairs(engine, watch));
    if (engine->topology.host_count > 1)
        return agree_on_window(engine, watch);
    if (engine->topology.size <= LP_MOST_RANKS_FULLY_CONNECTED)
        return LPCOLL_SUCCESS;
    struct lp_wire wire = wire_for(engine, watch);
    return agree_on_maxima(engine, &(int32_t){0}, 1, &wire);
}

/* A rank that fails in set-up stays for its slower neighbours, so that they learn why. */
static void linger(const struct lp_engine *engine, const struct lp_error *error)
{
    const lpcoll_options *options = &engine->options;
    double deadline = error->code == LPCOLL_ERROR_ABORTED ? 0 : lp_now() + linger_seconds;
    while (lp_now() < deadline &&
           lp_monitor_missing_neighbour(engine->monitor, error->rank) != LP_NO_RANK &&
           !(options->interrupted && options->interrupted(options->context)))
        poll(NULL, 0, LINGER_MILLISECONDS);
}

lpcoll_result lp_engine_open(struct lp_engine *engine, int rank, int size,
                             lpcoll_allgather_fn allgather, void *context)
{
    engine->rank = rank;
    allow_descriptors();
    LP_TRY(lp_peers_exchange(&engine->peers, rank, size, &engine->options, allgather, context));
    lp_log_addresses(engine);
    engine->patience.crowding = lp_peers_crowding(&engine->peers);
    LP_TRY(map_hosts(engine));
    LP_TRY(lp_model_init(&engine->model, &engine->topology, engine->options.link));
    LP_TRY(lp_pipeline_memory_init(&engine->memory, engine->options.threads));
    lp_log_threads(engine);
    LP_TRY(lp_monitor_start(&engine->peers, &engine->monitor));

    static const struct lp_signature set_up = {.collective = "set-up"};
    struct lp_watch watch = watch_for(engine, &set_up, true);
    if (join_up(engine, &watch) == LPCOLL_SUCCESS) {
        lp_monitor_finish(engine->monitor);
        return LPCOLL_SUCCESS;
    }
    lp_watch_fail(&watch);
    struct lp_error error = *lp_error_last();
    linger(engine, &error);
    return lp_error_raise(&error);
}

void lp_engine_close(struct lp_engine *engine)
{
    lp_links_close(&engine->links);
    if (engine->monitor)
        lp_monitor_stop(engine->monitor);
    lp_peers_free(&engine->peers);
    for (int i = 0; i < LP_SCHEDULES_KEPT; i++)
        lp_schedule_free(&engine->schedules[i]);
    lp_pipeline_memory_free(&engine->memory);
}

void lp_engine_free(struct lp_engine *engine)
{
    lp_monitor_destroy(engine->monitor);
    lp_topology_free(&engine->topology);
}
