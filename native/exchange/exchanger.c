#include "exchange/exchanger.h"

/* Few enough that a thread's sums stay in its cache from one source to the next. */
enum { GROUP_TILES_PER_THREAD = 8 };

static const struct {
    enum lp_collective collective;
    const struct lp_algorithm *algorithm;
} served[LP_EXCHANGE_COLLECTIVES] = {
    {LP_ALLREDUCE, &lp_direct},
    {LP_REDUCE_SCATTER, &lp_reduce_scatter},
    {LP_ALLGATHER, &lp_allgather},
};

lpcoll_result lp_exchanger_create(int rank, int size, const struct lp_waiter *waiter,
                                  struct lp_exchanger **exchanger)
{
    *exchanger = NULL;
    if (rank < 0 || rank >= size || size > LPCOLL_MAX_RANKS)
        return lp_fail_argument("rank %d of %d cannot be: size is 1 to %d, and rank is 0 to size "
                                "- 1",
                                rank, size, LPCOLL_MAX_RANKS);
    struct lp_exchanger *made = *exchanger = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    *made = (struct lp_exchanger){rank, lp_fork_generation(), .waiter = *waiter};
    pthread_mutex_init(&made->lock, NULL);
    LP_TRY(lp_topology_init(&made->topology, size, NULL));
    for (size_t i = 0; i < LP_LENGTH(served); i++)
        LP_TRY(
            lp_schedule_build(&made->schedules[i], served[i].algorithm, &made->topology, rank, 0));
    return LPCOLL_SUCCESS;
}

const struct lp_schedule *lp_exchanger_schedule(const struct lp_exchanger *exchanger,
                                                enum lp_collective collective)
{
    for (size_t i = 0; i < LP_LENGTH(served); i++) {
        if (served[i].collective == collective)
            return &exchanger->schedules[i];
    }
    return NULL;
}

/* ---- The host's workers ---- */

static void free_workers(struct lp_host_workers *workers)
{
    if (!workers)
        return;
    lp_thread_pool_destroy(workers->pool);
    free(workers->sums.start);
    free(workers);
}

static lpcoll_result start_workers(struct lp_host_workers *workers, int threads)
{
    LP_TRY(lp_thread_pool_create(threads, -1, &workers->pool));
    workers->group_tiles = GROUP_TILES_PER_THREAD * (size_t)lp_thread_pool_threads(workers->pool);
    return lp_buffer_reserve(&workers->sums, workers->group_tiles * LP_WIDE_TILE_BYTES);
}

/* The communicator's own threads will not do: they serve whichever thread runs its calls. */
static lpcoll_result create_workers(struct lp_exchanger *exchanger)
{
    struct lp_host_workers *workers = lp_allocate(1, sizeof *workers);
    if (!workers)
        return LPCOLL_ERROR_SYSTEM;
    lpcoll_result result = start_workers(workers, exchanger->waiter.options->threads);
    if (result == LPCOLL_SUCCESS)
        exchanger->workers = workers;
    else
        free_workers(workers);
    return result;
}

lpcoll_result lp_exchanger_lock_workers(struct lp_exchanger *exchanger,
                                        struct lp_host_workers **workers)
{
    pthread_mutex_lock(&exchanger->lock);
    lpcoll_result result = exchanger->workers ? LPCOLL_SUCCESS : create_workers(exchanger);
    *workers = exchanger->workers;
    if (result != LPCOLL_SUCCESS)
        pthread_mutex_unlock(&exchanger->lock);
    return result;
}

void lp_exchanger_unlock_workers(struct lp_exchanger *exchanger)
{
    pthread_mutex_unlock(&exchanger->lock);
}

void lp_exchanger_free(struct lp_exchanger *exchanger)
{
    if (!exchanger || lp_exchanger_is_inherited(exchanger))
        return;
    free_workers(exchanger->workers);
    pthread_mutex_destroy(&exchanger->lock);
    for (size_t i = 0; i < LP_LENGTH(served); i++)
        lp_schedule_free(&exchanger->schedules[i]);
    lp_topology_free(&exchanger->topology);
    free(exchanger);
}
