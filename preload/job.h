/* What a rank keeps from MPI_Init to MPI_Finalize. */
#ifndef LP_PRELOAD_JOB_H
#define LP_PRELOAD_JOB_H

#include <lpcoll.h>

#include "library.h"
#include "settings.h"

extern struct lp_job {
    /* A smaller count is passed on at once. While nothing is to be taken, it is INT64_MAX. */
    int64_t min_count;
    struct lp_settings settings;
    int rank, size;
    MPI_Comm world, self; /* duplicates, which the program's messages cannot reach */
    lpcoll_comm *lpcoll;  /* of the world */
} lp_job __attribute__((visibility("hidden")));

static inline bool lp_job_is_active(void)
{
    return lp_job.min_count != INT64_MAX;
}

/* Collective: an lpcoll communicator with the job's settings. */
lpcoll_result lp_job_connect(int rank, int size, lpcoll_allgather_fn allgather, void *context,
                             lpcoll_comm **comm);

/* Lets MPI move its messages. A peer may need one before it can make the call that we wait in. */
void lp_job_progress(void);

/* Says why, and ends all ranks. */
_Noreturn void lp_job_abort(const char *why);

/* Zeroed memory. A rank without it ends the job: it can neither take a call nor pass it on alone.
 */
void *lp_job_allocate(size_t bytes);

#endif
