/* Waiting for a GPU. The driver's own waits cannot be ended, so these poll. */
#ifndef LP_CUDA_WAIT_H
#define LP_CUDA_WAIT_H

#include "control/wait.h"
#include "cuda/driver.h"

/* For work on a GPU outside any communicator. */
static inline struct lp_waiter lp_cuda_lone_waiter(const lpcoll_options *options)
{
    return (struct lp_waiter){options, LP_NO_RANK, .interruptible = true};
}

/* LPCOLL_PENDING until the work before the event has ended. */
lpcoll_result lp_cuda_test_event(lp_cu_event event);

/* `awaited` completes "has waited for". */
lpcoll_result lp_cuda_await_event(lp_cu_event event, struct lp_waiter *waiter, const char *awaited);
lpcoll_result lp_cuda_await_stream(lp_cu_stream stream, struct lp_waiter *waiter,
                                   const char *awaited);

/* For a stream that holds only lpcoll's own work, after a failure. Returns false if the device has
 * neither run that work nor dropped it within seconds. It records no error. */
bool lp_cuda_drain_stream(lp_cu_stream stream);

#endif
