#include "job.h"

#include <stdlib.h>
#include <unistd.h>

struct lp_job lp_job = {.min_count = INT64_MAX};

lpcoll_result lp_job_connect(int rank, int size, lpcoll_allgather_fn allgather, void *context,
                             lpcoll_comm **comm)
{
    lpcoll_options options = LPCOLL_OPTIONS_INIT;
    options.codec = lp_job.settings.codec;
    options.timeout = 365 * 24 * 3600; /* in MPI, a rank may be as late as it likes */
    return lpcoll_comm_create(rank, size, allgather, context, &options, comm);
}

void lp_job_progress(void)
{
    /* MPICH makes progress only for a probe that misses, and not on MPI_COMM_SELF. */
    int found = 0;
    lp_mpi.Iprobe(MPI_ANY_SOURCE, 0, lp_job.world, &found, MPI_STATUS_IGNORE);
}

void lp_job_abort(const char *why)
{
    lp_say("rank %d: %s", lp_job.rank, why);
    usleep(200 * 1000); /* MPICH's launcher drops the output that it has not yet read */
    lp_mpi.Abort(lp_mpi.comm_world, EXIT_FAILURE);
    exit(EXIT_FAILURE);
}

void *lp_job_allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        lp_job_abort("out of memory");
    return memory;
}
