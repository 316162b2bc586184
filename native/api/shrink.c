/* Shrinking a communicator. The survivors find each other through its listeners, and then hold the
 * rendezvous over the connections that their election leaves. */
#include <stdlib.h>

#include "api/comm.h"
#include "base/log.h"
#include "control/election.h"

struct shrink {
    struct lp_election election;
    struct lp_error rendezvous; /* how that went */
    struct lp_port *port;       /* or NULL */
};

static int allgather_survivors(void *context, const void *mine, void *all, size_t bytes)
{
    struct shrink *shrink = context;
    if (lp_election_allgather(&shrink->election, mine, all, bytes) == LPCOLL_SUCCESS)
        return 0;
    shrink->rendezvous = *lp_error_last();
    return 1;
}

static lpcoll_result create_smaller(struct shrink *shrink, lpcoll_comm **smaller)
{
    const struct lp_election *election = &shrink->election;
    struct lp_lineage lineage = {.lost_ranks = lp_allocate((size_t)election->size, sizeof(int)),
                                 .completed = election->completed};
    if (!lineage.lost_ranks)
        return LPCOLL_ERROR_SYSTEM;
    int rank = election->rank;
    for (int old = 0; old < election->size; old++) {
        if (!election->is_member[old]) {
            lineage.lost_ranks[lineage.lost_count++] = old;
            rank -= old < election->rank;
        }
    }
    int size = election->size - lineage.lost_count;
    lp_log(election->options, LPCOLL_LOG_INFO, "rank %d of %d becomes rank %d of %d",
           election->rank, election->size, rank, size);

    struct lp_setup setup = {lp_election_step_seconds(election), .port = shrink->port};
    lpcoll_result result =
        lp_comm_create(rank, size, allgather_survivors, shrink, election->options, setup, smaller);
    if (result == LPCOLL_SUCCESS) {
        (*smaller)->lineage = lineage;
        return result;
    }
    free(lineage.lost_ranks);
    if (shrink->rendezvous.code != LPCOLL_SUCCESS)
        return lp_error_raise(&shrink->rendezvous);

    /* The caller knows the ranks only by their old numbers. */
    int blamed = lpcoll_last_error_rank();
    if (blamed == LP_NO_RANK)
        return result;
    int old = 0;
    for (int before = blamed; !election->is_member[old] || before-- > 0;)
        old++;
    return lp_fail(result, old, "cannot shrink because of rank %d, which was to be rank %d: %s",
                   old, blamed, lpcoll_last_error());
}

lpcoll_result lpcoll_comm_shrink(lpcoll_comm *comm, double timeout, lpcoll_comm **smaller)
{
    if (!comm || !smaller)
        return lp_fail_argument("comm and smaller may not be NULL");
    *smaller = NULL;
    if (!(timeout >= 0))
        return lp_fail_argument("the timeout is %g; give a positive number of seconds", timeout);
    LP_TRY(lp_queue_seize(&comm->queue));

    struct lp_engine *engine = &comm->engine;
    struct shrink shrink = {
        .election = {&engine->options, &comm->queue.cancelled, engine->rank, engine->topology.size,
                     .timeout = timeout > 0 ? timeout : engine->options.timeout}};
    lpcoll_result result = lp_election_hold(&shrink.election, engine->monitor, engine->calls);

    /* The new communicator may need the old one's port, descriptors and locked memory. */
    lp_queue_release(&comm->queue);
    struct lp_error error = *lp_error_last();
    shrink.port = lp_monitor_port(engine->monitor);
    lp_comm_close(comm);
    result = result == LPCOLL_SUCCESS ? create_smaller(&shrink, smaller) : lp_error_raise(&error);
    lp_port_release(shrink.port);
    lp_election_free(&shrink.election);
    return result;
}

int lpcoll_comm_lost_ranks(const lpcoll_comm *comm, const int **ranks)
{
    if (ranks)
        *ranks = comm->lineage.lost_ranks;
    return comm->lineage.lost_count;
}

uint64_t lpcoll_comm_completed(const lpcoll_comm *comm)
{
    return comm->lineage.completed;
}
