/* Connects some of the job's ranks, through messages on the world's lpcoll communicator.
 *
 * MPI cannot carry these: a nonblocking sum must complete while the program's thread is blocked
 * in another call, and no other thread may call MPI. */
#ifndef LP_PRELOAD_RENDEZVOUS_H
#define LP_PRELOAD_RENDEZVOUS_H

#include <lpcoll.h>

#include "log.h"

struct lp_members {
    int rank, size;
    int *world_ranks;
    int64_t tag; /* the same on all of them, and of no other communicator that two of them share */
};

/* Collective among the members. If it fails, it sets `error` and returns NULL. */
lpcoll_comm *lp_rendezvous(const struct lp_members *members, char error[LP_MESSAGE_BYTES]);

#endif
