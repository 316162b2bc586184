/* The MPI requests of nonblocking sums.
 *
 * They are generalized requests, so a program may mix them with any others. A worker may not call
 * MPI to complete one. So each function that tests or waits does that first, for the sums among its
 * requests that have finished. */
#ifndef LP_PRELOAD_REQUESTS_H
#define LP_PRELOAD_REQUESTS_H

#include "communicators.h"

/* While this is 0, MPI knows all there is to know of every request. */
extern atomic_int lp_open_requests __attribute__((visibility("hidden")));

/* Submits a copy of `sum`. */
MPI_Request lp_request_start(const struct lp_sum *sum, struct lp_communicator *communicator);

struct lp_poll {
    const struct lp_sum *running; /* one that has not finished, or NULL */
    int failed;                   /* the index of one that has failed, or -1 */
};

/* Completes the requests whose sums have succeeded. */
struct lp_poll lp_requests_poll(int count, const MPI_Request requests[]);

/* For a failed request: raises its error, and returns the code. */
int lp_request_raise(MPI_Request request);

/* The same, but it also frees the request, and fills the status. MPI would raise the error of a
 * generalized request on MPI_COMM_WORLD, whichever communicator it belongs to. */
int lp_request_fail(MPI_Request *request, MPI_Status *status);

#endif
