/* The public functions that make and end communicators. */
#include "api/comm.h"

#include <stdlib.h>

#include "api/options.h"

#define STRING(number) #number
#define VERSION(major, minor, patch) STRING(major) "." STRING(minor) "." STRING(patch)

const char *lpcoll_version(void)
{
    return VERSION(LPCOLL_VERSION_MAJOR, LPCOLL_VERSION_MINOR, LPCOLL_VERSION_PATCH);
}

lpcoll_result lp_comm_open(int rank, int size, lpcoll_allgather_fn allgather,
                           void *allgather_context, const lpcoll_options *options,
                           struct lp_setup setup, lpcoll_comm **comm)
{
    lpcoll_comm *made = *comm = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    lp_queue_init(&made->queue, &made->engine, &made->p2p);
    struct lp_engine *engine = &made->engine;
    LP_TRY(lp_options_resolve(options, &engine->options, &made->strings));
    LP_TRY(lp_codec_parse(engine->options.codec, &made->codec));
    made->context =
        (struct lp_context){rank, &engine->topology, &engine->model, .codec = &made->codec};
    LP_TRY(lp_algorithm_find(engine->options.algorithm, &made->context.algorithm));
    LP_TRY(lp_engine_open(engine, rank, size, allgather, allgather_context, setup));
    return lp_p2p_open(&made->p2p, engine,
                       (struct lp_p2p_listener){lp_queue_finish_p2p, &made->queue});
}

lpcoll_result lpcoll_comm_create(int rank, int size, lpcoll_allgather_fn allgather,
                                 void *allgather_context, const lpcoll_options *options,
                                 lpcoll_comm **comm)
{
    return lp_comm_create(rank, size, allgather, allgather_context, options, (struct lp_setup){0},
                          comm);
}

lpcoll_result lp_comm_create(int rank, int size, lpcoll_allgather_fn allgather,
                             void *allgather_context, const lpcoll_options *options,
                             struct lp_setup setup, lpcoll_comm **comm)
{
    if (!comm || (!allgather && size > 1))
        return lp_fail_argument("comm may not be NULL, nor allgather with more than one rank");
    *comm = NULL;
    if (size < 1 || size > LPCOLL_MAX_RANKS)
        return lp_fail_argument("size is %d; a communicator has 1 to %d ranks", size,
                                LPCOLL_MAX_RANKS);
    if (rank < 0 || rank >= size)
        return lp_fail_argument("rank is %d; with size %d it must be 0 to %d", rank, size,
                                size - 1);

    lpcoll_comm *made = NULL;
    if (lp_comm_open(rank, size, allgather, allgather_context, options, setup, &made) !=
        LPCOLL_SUCCESS) {
        struct lp_error error = *lp_error_last();
        lpcoll_comm_destroy(made);
        return lp_error_raise(&error);
    }
    *comm = made;
    return LPCOLL_SUCCESS;
}

void lpcoll_comm_abort(lpcoll_comm *comm)
{
    if (comm)
        lp_queue_abort(&comm->queue);
}

void lp_comm_close(lpcoll_comm *comm)
{
    if (lp_queue_close(&comm->queue)) {
        lp_p2p_close(&comm->p2p);
        lp_engine_close(&comm->engine);
    }
}

void lp_comm_set_nonce(lpcoll_comm *comm, uint64_t nonce)
{
    comm->context.nonce = nonce;
}

lpcoll_result lp_comm_await_failure(lpcoll_comm *comm, double seconds)
{
    if (lp_queue_is_inherited(&comm->queue))
        return LPCOLL_SUCCESS;
    return lp_monitor_await_failure(comm->engine.monitor, seconds);
}

void lp_comm_set_timeout(lpcoll_comm *comm, double seconds)
{
    lp_monitor_set_timeout(comm->engine.monitor, seconds);
}

void lp_comm_limit_timeout(lpcoll_comm *comm, double seconds)
{
    lp_monitor_limit_timeout(comm->engine.monitor, seconds);
}

lpcoll_result lp_comm_exchanger(lpcoll_comm *comm, int rank, int size,
                                struct lp_exchanger **exchanger)
{
    const struct lp_engine *engine = &comm->engine;
    struct lp_waiter waiter = {&engine->options, engine->rank, .interruptible = true,
                               .monitor = engine->monitor};
    return lp_exchanger_create(rank, size, &waiter, exchanger);
}

void lpcoll_comm_destroy(lpcoll_comm *comm)
{
    if (!comm || lp_queue_is_inherited(&comm->queue))
        return;
    lp_comm_close(comm);
    lp_p2p_destroy(&comm->p2p);
    lp_queue_destroy(&comm->queue);
    lp_engine_free(&comm->engine);
    free(comm->lineage.lost_ranks);
    lp_options_free(comm->strings);
    free(comm);
}

int lpcoll_comm_rank(const lpcoll_comm *comm)
{
    return comm->engine.rank;
}

int lpcoll_comm_size(const lpcoll_comm *comm)
{
    return comm->engine.topology.size;
}
