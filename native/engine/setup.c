#include "engine/setup.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "engine/connect.h"
#include "engine/window.h"
#include "reduce/pool_executor.h"

static const double linger_seconds = 2.5;
/* Bit/s that a rank sends in an exact call through shared memory, at the least. */
static const double shared_memory_rate = 30e9;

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

/* What the ranks have found: each is the greatest of any. */
enum { ROUND_TRIP, FOUND_RATE, USABLE_RATE, AUTO_CPUS, FINDINGS };

/* A rank whose own links are all within its host has none of its own to go by. */
static void find_own(const struct lp_engine *engine, double findings[FINDINGS])
{
    const struct lp_network *network = &engine->model.network;
    struct lp_capacity capacity = lp_links_capacity(&engine->links);
    double ranks_per_host = (double)engine->topology.size / engine->topology.host_count;
    bool goes_by_network = network->declared || capacity.bits_per_second == 0;
    double rate =
        goes_by_network ? network->bits_per_second / ranks_per_host : capacity.bits_per_second;
    findings[ROUND_TRIP] = lp_longest_round_trip(engine->monitor, engine->topology.size);
    findings[FOUND_RATE] = capacity.bits_per_second;
    findings[USABLE_RATE] = capacity.has_links ? lp_usable_rate(rate, capacity.on_sockets) : 0;
    findings[AUTO_CPUS] = engine->options.threads == 0 ? lp_peers_own_cpus(&engine->peers) : 1;
}

static lpcoll_result agree_on_link(struct lp_engine *engine, struct lp_waiter *waiter,
                                   double findings[FINDINGS])
{
    find_own(engine, findings);
    LP_TRY(lp_engine_agree(engine, waiter, findings, FINDINGS, LPCOLL_MAX, NULL));
    const struct lp_network *network = &engine->model.network;
    engine->memory.window_bytes =
        lp_window_bytes(network, findings[ROUND_TRIP], findings[FOUND_RATE]);
    lp_log(&engine->options, LPCOLL_LOG_INFO,
           "rank %d has a window of %zu KiB, for round trips of up to %.3f ms", engine->rank,
           engine->memory.window_bytes / 1024, 1e3 * findings[ROUND_TRIP]);
    bool is_known = network->declared || findings[FOUND_RATE] > 0;
    engine->usable_rate = is_known ? findings[USABLE_RATE] : 0;
    return LPCOLL_SUCCESS;
}

/* On one host nothing has been found, and "auto" is one thread: no codec pays there. */
static lpcoll_result take_threads(struct lp_engine *engine, const double findings[FINDINGS])
{
    double rate = findings[USABLE_RATE];
    int most = lp_threads_for(rate, (int)findings[AUTO_CPUS]);
    for (int rank = 0; rank < engine->peers.size; rank++)
        most = LP_MAX(most, engine->peers.info[rank].threads);
    engine->pool_window_tiles =
        most > 1 ? LP_MIN(LP_POOL_TILES_PER_THREAD * (size_t)most, LP_GATHERING_WINDOW_TILES) : 0;

    int asked = engine->options.threads;
    int threads = asked > 0 ? asked : lp_threads_for(rate, lp_peers_own_cpus(&engine->peers));
    LP_TRY(lp_cpu_add_threads(&engine->cpu, threads, lp_links_capacity(&engine->links).numa_node,
                              asked > 0 || lp_exact_needs_threads(rate)));
    lp_log_threads(&engine->log, lp_thread_pool_threads(engine->cpu.pool));
    /* A job that uses no codec, or GPUs, may never need those of "auto". */
    return asked > 0 ? lp_thread_pool_start(engine->cpu.pool) : LPCOLL_SUCCESS;
}

/* Where only some pairs connect, an all-reduce keeps every rank here until all of them have, so
 * that set-up fails on all ranks or on none. */
static lpcoll_result connect_ranks(struct lp_engine *engine, struct lp_waiter *waiter)
{
    LP_TRY(lp_links_init(&engine->links, &engine->peers, engine->topology.host_of, engine->monitor,
                         LP_DATA_CHANNEL));
    LP_TRY(lp_connect_first_pairs(&engine->links, &engine->topology, waiter, &engine->log));
    double findings[FINDINGS] = {0};
    const struct lp_network *network = &engine->model.network;
    engine->usable_rate = network->declared ? LP_MIN(network->bits_per_second, shared_memory_rate)
                                            : shared_memory_rate;
    if (engine->topology.host_count > 1)
        LP_TRY(agree_on_link(engine, waiter, findings));
    else if (engine->topology.size > LP_MOST_RANKS_FULLY_CONNECTED)
        LP_TRY(lp_engine_agree(engine, waiter, &(double){0}, 1, LPCOLL_MAX, NULL));
    return take_threads(engine, findings);
}

struct lingering {
    struct lp_monitor *monitor;
    int failed_rank;
    double deadline;
};

static lpcoll_result await_neighbours(void *context, struct lp_attempt *attempt)
{
    const struct lingering *lingering = context;
    attempt->untimed = true;
    attempt->poll_seconds = LP_INTERRUPT_SECONDS;
    int missing = lp_monitor_missing_neighbour(lingering->monitor, lingering->failed_rank);
    return missing != LP_NO_RANK && lp_running_time() < lingering->deadline ? LPCOLL_PENDING
                                                                            : LPCOLL_SUCCESS;
}

/* A rank that fails in set-up stays for its slower neighbours, so that they learn why. */
static lpcoll_result fail_and_linger(struct lp_waiter *waiter)
{
    static const struct lp_wait_ops ops = {.attempt = await_neighbours};
    lp_waiter_fail(waiter);
    struct lp_error error = *lp_error_last();
    struct lingering lingering = {waiter->monitor, error.rank, lp_running_time() + linger_seconds};
    if (error.code != LPCOLL_ERROR_ABORTED)
        lp_wait(waiter, &ops, &lingering, NULL);
    return lp_error_raise(&error);
}

lpcoll_result lp_engine_open(struct lp_engine *engine, int rank, int size,
                             lpcoll_allgather_fn allgather, void *context, struct lp_setup setup)
{
    engine->rank = rank;
    allow_descriptors();
    LP_TRY(lp_telemetry_init(&engine->telemetry, rank, size));
    LP_TRY(lp_peers_exchange(&engine->peers, rank, size, &engine->options, setup.port, allgather,
                             context));
    engine->log = (struct lp_engine_log){&engine->options, .peers = &engine->peers};
    lp_log_addresses(&engine->log);
    engine->backoff.crowding = lp_peers_crowding(&engine->peers);
    LP_TRY(map_hosts(engine));
    LP_TRY(lp_model_init(&engine->model, &engine->topology, engine->options.link));
    LP_TRY(lp_pipeline_memory_init(&engine->memory, size));
    LP_TRY(lp_cpu_open(&engine->cpu));
    LP_TRY(lp_monitor_start(&engine->peers, &engine->options, &engine->monitor));

    static const struct lp_signature set_up = {.collective = "set-up"};
    struct lp_waiter waiter = lp_engine_waiter(engine, &set_up, true);
    waiter.outage_seconds = setup.outage_seconds;
    if (setup.timeout > 0)
        lp_monitor_set_timeout(engine->monitor, setup.timeout);
    if (connect_ranks(engine, &waiter) != LPCOLL_SUCCESS ||
        lp_telemetry_open(&engine->telemetry, &engine->links, &engine->topology, &waiter) !=
            LPCOLL_SUCCESS)
        return fail_and_linger(&waiter);
    lp_monitor_set_timeout(engine->monitor, engine->options.timeout);
    lp_monitor_finish(engine->monitor, lp_now());
    return LPCOLL_SUCCESS;
}

void lp_engine_close(struct lp_engine *engine)
{
    lp_telemetry_close(&engine->telemetry);
    lp_links_close(&engine->links);
    if (engine->monitor)
        lp_monitor_stop(engine->monitor);
    lp_peers_free(&engine->peers);
    for (int i = 0; i < LP_SCHEDULES_KEPT; i++)
        lp_schedule_free(&engine->schedules[i]);
    lp_pipeline_memory_free(&engine->memory);
    if (engine->cuda_executor)
        engine->cuda_executor->ops->destroy(engine->cuda_executor);
    engine->cuda_executor = NULL;
    lp_cpu_close(&engine->cpu);
}

void lp_engine_free(struct lp_engine *engine)
{
    lp_monitor_destroy(engine->monitor);
    lp_telemetry_free(&engine->telemetry);
    lp_topology_free(&engine->topology);
}
