/* A sum that lpcoll takes. */
#ifndef LP_PRELOAD_SUM_H
#define LP_PRELOAD_SUM_H

#include <lpcoll.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "library.h"
#include "log.h"

enum lp_collective { LP_ALLREDUCE, LP_REDUCE, LP_REDUCE_SCATTER };

struct lp_sum {
    const char *name; /* of the MPI function */
    enum lp_collective collective;
    int root;
    lpcoll_array array; /* its output is NULL on a rank that gets no result */
    size_t input_bytes, output_bytes;

    /* Copies that stand in for the program's buffers, or NULL. */
    void *staged_input, *staged_output;
    void *recvbuf;

    STAILQ_ENTRY(lp_sum) link; /* in its worker's queue */
    atomic_bool is_finished;   /* from then on, only the program's threads touch it */
    char error[LP_MESSAGE_BYTES];
};

/* On the program's thread: replaces the buffers that lpcoll cannot use by copies. */
void lp_sum_stage(struct lp_sum *sum);

/* On a worker's thread: blocks until this rank's part is done. */
lpcoll_result lp_sum_run(const struct lp_sum *sum, lpcoll_comm *comm);

/* Wakes those who wait. `error` is NULL on success. */
void lp_sum_finish(struct lp_sum *sum, const char *error);

/* Sleeps for a moment, or until the sum has finished, and lets MPI make progress. */
void lp_sum_pause(const struct lp_sum *sum);

/* On the program's thread, once the sum has finished: undoes lp_sum_stage. */
void lp_sum_unstage(struct lp_sum *sum);

/* Prints the sum's error, calls the communicator's error handler, and returns the code. */
int lp_sum_raise(const struct lp_sum *sum, MPI_Comm comm);

#endif
