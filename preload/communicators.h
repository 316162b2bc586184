/* What is known of each of the program's communicators, in an attribute of it. */
#ifndef LP_PRELOAD_COMMUNICATORS_H
#define LP_PRELOAD_COMMUNICATORS_H

#include "worker.h"

struct lp_communicator {
    MPI_Comm handle; /* once the program has freed it, the world's */
    atomic_int references;
    /* Its ranks derive this alike from its parent's, with no message. 0 if they cannot. */
    uint64_t id;
    uint64_t children;
    bool is_left_to_mpi;
    struct lp_worker *worker; /* from the first sum that is taken */
};

/* Begins with MPI_COMM_WORLD. */
void lp_communicators_start(void);

/* For a large sum on an intracommunicator. All its ranks get one with a worker, or all get NULL.
 * It waits for other ranks only if `may_block`. */
struct lp_communicator *lp_communicator_for_sum(MPI_Comm comm, bool may_block);

/* Gives up one of its references. */
void lp_communicator_release(struct lp_communicator *communicator);

#endif
