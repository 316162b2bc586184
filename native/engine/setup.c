#include "engine/setup.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "engine/connect.h"
#include "engine/window.h"

static const double linger_seconds = 2.5;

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

static lpcoll_result agree_on_window(struct lp_engine *engine, struct lp_waiter *waiter)
{
    double round_trip = lp_longest_round_trip(engine->monitor, engine->topology.size);
    LP_TRY(lp_engine_agree(engine, waiter, &round_trip, 1, LPCOLL_MAX, &(uint64_t){0}));
    engine->memory.window_bytes = lp_window_bytes(&engine->model.network, round_trip);
    lp_log(&engine->options, LPCOLL_LOG_INFO,
           "rank %d has a window of %zu KiB, for round trips of up to %.3f ms", engine->rank,
           engine->memory.window_bytes / 1024, 1e3 * round_trip);
    return LPCOLL_SUCCESS;
}

/* Where only some pairs connect, an all-reduce keeps every rank here until all of them have, so
 * that set-up fails on all ranks or on none. */
static lpcoll_result connect_ranks(struct lp_engine *engine, struct lp_waiter *waiter)
{
    LP_TRY(lp_links_init(&engine->links, &engine->peers, engine->topology.host_of, engine->monitor,
                         LP_DATA_CHANNEL));
    LP_TRY(lp_connect_first_pairs(&engine->links, &engine->topology, waiter, &engine->log));
    if (engine->topology.host_count > 1)
        return agree_on_window(engine, waiter);
    if (engine->topology.size <= LP_MOST_RANKS_FULLY_CONNECTED)
        return LPCOLL_SUCCESS;
    return lp_engine_agree(engine, waiter, &(double){0}, 1, LPCOLL_MAX, &(uint64_t){0});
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
    return missing != LP_NO_RANK && lp_now() < lingering->deadline ? LPCOLL_PENDING
                                                                   : LPCOLL_SUCCESS;
}

/* A rank that fails in set-up stays for its slower neighbours, so that they learn why. */
static lpcoll_result fail_and_linger(struct lp_waiter *waiter)
{
    static const struct lp_wait_ops ops = {.attempt = await_neighbours};
    lp_waiter_fail(waiter);
    struct lp_error error = *lp_error_last();
    struct lingering lingering = {waiter->monitor, error.rank, lp_now() + linger_seconds};
    if (error.code != LPCOLL_ERROR_ABORTED)
        lp_wait(waiter, &ops, &lingering, NULL);
    return lp_error_raise(&error);
}

lpcoll_result lp_engine_open(struct lp_engine *engine, int rank, int size,
                             lpcoll_allgather_fn allgather, void *context)
{
    engine->rank = rank;
    allow_descriptors();
    LP_TRY(lp_peers_exchange(&engine->peers, rank, size, &engine->options, allgather, context));
    engine->log = (struct lp_engine_log){&engine->options, .peers = &engine->peers};
    lp_log_addresses(&engine->log);
    engine->backoff.crowding = lp_peers_crowding(&engine->peers);
    LP_TRY(map_hosts(engine));
    LP_TRY(lp_model_init(&engine->model, &engine->topology, engine->options.link));
    engine->memory.window_bytes = LP_NARROWEST_WINDOW;
    LP_TRY(lp_cpu_open(&engine->cpu, engine->options.threads));
    lp_log_threads(&engine->log, lp_thread_pool_threads(engine->cpu.pool));
    LP_TRY(lp_monitor_start(&engine->peers, &engine->monitor));

    static const struct lp_signature set_up = {.collective = "set-up"};
    struct lp_waiter waiter = lp_engine_waiter(engine, &set_up, true);
    if (connect_ranks(engine, &waiter) != LPCOLL_SUCCESS)
        return fail_and_linger(&waiter);
    lp_monitor_finish(engine->monitor);
    return LPCOLL_SUCCESS;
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
    if (engine->cuda_executor)
        engine->cuda_executor->ops->destroy(engine->cuda_executor);
    engine->cuda_executor = NULL;
    lp_cpu_close(&engine->cpu);
}

void lp_engine_free(struct lp_engine *engine)
{
    lp_monitor_destroy(engine->monitor);
    lp_topology_free(&engine->topology);
}
