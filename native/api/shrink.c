/* Shrinking a communicator. The survivors find each other through its listeners, and then hold the
 * rendezvous over the connections that their election leaves.
 *
 * If a rank is lost in the set-up that follows, the half-made communicator is shrunk in turn. It is
 * the same one that any member whose set-up had ended has returned, and will shrink. */
#include <stdlib.h>

#include "api/comm.h"
#include "base/log.h"
#include "control/election.h"

struct shrink {
    lpcoll_comm *comm; /* the caller's */
    double timeout;
    struct lp_port *port; /* or NULL */
    int *old_ranks; /* the caller's numbers, by rank in the communicator that is being shrunk */

    /* Of that communicator. */
    struct lp_election election;
    struct lp_error rendezvous; /* how that went; LPCOLL_PENDING if a member was lost in it */
};

static lpcoll_result elect(struct shrink *shrink, const struct lp_engine *engine)
{
    lp_election_free(&shrink->election);
    shrink->election =
        (struct lp_election){&shrink->comm->engine.options, &shrink->comm->queue.cancelled,
                             engine->rank, engine->topology.size, .timeout = shrink->timeout};
    return lp_election_hold(&shrink->election, engine->monitor, engine->calls);
}

/* ---- The smaller communicator ---- */

static int count_members_below(const struct lp_election *election, int end)
{
    int count = 0;
    for (int rank = 0; rank < end; rank++)
        count += election->is_member[rank] != 0;
    return count;
}

static int allgather_survivors(void *context, const void *mine, void *all, size_t bytes)
{
    struct shrink *shrink = context;
    lpcoll_result result = lp_election_allgather(&shrink->election, mine, all, bytes);
    if (result == LPCOLL_SUCCESS)
        return 0;
    shrink->rendezvous = *lp_error_last();
    shrink->rendezvous.code = result;
    return 1;
}

/* Sets *smaller once the rendezvous has been held, even if the rest fails. `old_ranks` is then by
 * its ranks. */
static lpcoll_result open_smaller(struct shrink *shrink, lpcoll_comm **smaller)
{
    struct lp_election *election = &shrink->election;
    struct lp_setup setup = {lp_election_step_seconds(election), .port = shrink->port};
    lpcoll_result result = LPCOLL_SUCCESS;
    for (;;) {
        int rank = count_members_below(election, election->rank);
        int size = count_members_below(election, election->size);
        lp_log(election->options, LPCOLL_LOG_INFO, "rank %d of %d becomes rank %d of %d",
               election->rank, election->size, rank, size);
        shrink->rendezvous.code = LPCOLL_SUCCESS;
        result = lp_comm_open(rank, size, allgather_survivors, shrink, election->options, setup,
                              smaller);
        if (shrink->rendezvous.code == LPCOLL_SUCCESS)
            break;
        lpcoll_comm_destroy(*smaller);
        *smaller = NULL;
        if (shrink->rendezvous.code != LPCOLL_PENDING)
            return lp_error_raise(&shrink->rendezvous);
        LP_TRY(lp_election_repeat(election));
    }
    for (int rank = 0, next = 0; rank < election->size; rank++) {
        if (election->is_member[rank])
            shrink->old_ranks[next++] = shrink->old_ranks[rank];
    }
    return result;
}

/* Destroys the communicator, and keeps this thread's latest error. */
static lpcoll_result discard(lpcoll_comm **comm, lpcoll_result result)
{
    struct lp_error error = *lp_error_last();
    lpcoll_comm_destroy(*comm);
    *comm = NULL;
    return result == LPCOLL_SUCCESS ? result : lp_error_raise(&error);
}

static bool has_lost_a_rank(const lpcoll_comm *half_made, lpcoll_result result)
{
    return half_made && half_made->engine.monitor &&
           (result == LPCOLL_ERROR_PEER || result == LPCOLL_ERROR_TIMEOUT);
}

/* The caller knows the ranks only by their old numbers. */
static lpcoll_result blame_old_rank(const struct shrink *shrink, lpcoll_result result)
{
    int blamed = lpcoll_last_error_rank();
    if (blamed == LP_NO_RANK)
        return result;
    int old = shrink->old_ranks[blamed];
    return lp_fail(result, old, "cannot shrink because of rank %d, which was to be rank %d: %s",
                   old, blamed, lpcoll_last_error());
}

static lpcoll_result create_smaller(struct shrink *shrink, struct lp_lineage *lineage,
                                    lpcoll_comm **smaller)
{
    const struct lp_election *election = &shrink->election;
    lpcoll_result result = open_smaller(shrink, smaller);
    if (!*smaller)
        return result;
    /* Later elections do not change it, since some members may have returned it already. */
    lineage->completed = election->completed;

    /* A set-up that fails again, with the same ranks, would do so for ever. */
    for (bool is_smaller = true; is_smaller && has_lost_a_rank(*smaller, result);) {
        lp_log(election->options, LPCOLL_LOG_INFO, "rank %d shrinks again: %s",
               (*smaller)->engine.rank, lpcoll_last_error());
        result = discard(smaller, elect(shrink, &(*smaller)->engine));
        if (result != LPCOLL_SUCCESS)
            break;
        result = open_smaller(shrink, smaller);
        is_smaller = count_members_below(election, election->size) < election->size;
    }
    return result == LPCOLL_SUCCESS ? result : blame_old_rank(shrink, discard(smaller, result));
}

static lpcoll_result create_successor(struct shrink *shrink, lpcoll_comm **smaller)
{
    int size = shrink->election.size;
    struct lp_lineage lineage = {.lost_ranks = lp_allocate((size_t)size, sizeof(int))};
    shrink->old_ranks = lineage.lost_ranks ? lp_allocate((size_t)size, sizeof(int)) : NULL;
    for (int rank = 0; shrink->old_ranks && rank < size; rank++)
        shrink->old_ranks[rank] = rank;
    lpcoll_result result =
        shrink->old_ranks ? create_smaller(shrink, &lineage, smaller) : LPCOLL_ERROR_SYSTEM;
    if (!*smaller) {
        free(lineage.lost_ranks);
        return result;
    }
    for (int old = 0; old < size; old++) {
        int rank = old - lineage.lost_count;
        if (rank == lpcoll_comm_size(*smaller) || shrink->old_ranks[rank] != old)
            lineage.lost_ranks[lineage.lost_count++] = old;
    }
    (*smaller)->lineage = lineage;
    return result;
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
    struct shrink shrink = {comm, .timeout = timeout > 0 ? timeout : engine->options.timeout};
    lpcoll_result result = elect(&shrink, engine);

    /* The new communicator may need the old one's port, descriptors and locked memory. */
    lp_queue_release(&comm->queue);
    struct lp_error error = *lp_error_last();
    shrink.port = lp_monitor_port(engine->monitor);
    lp_comm_close(comm);
    result = result == LPCOLL_SUCCESS ? create_successor(&shrink, smaller) : lp_error_raise(&error);
    lp_port_release(shrink.port);
    lp_election_free(&shrink.election);
    free(shrink.old_ranks);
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
