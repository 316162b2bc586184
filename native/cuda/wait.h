/* Waiting for a GPU. The driver's own waits cannot be ended, so these poll. */
#ifndef LP_CUDA_WAIT_H
#define LP_CUDA_WAIT_H

#include "control/wait.h"
#include "cuda/driver.h"

/* What ends a wait early: the timeout, and the first that there is of the watch, the monitor and
 * the options' `interrupted`. */
struct lp_cuda_patience {
    const lpcoll_options *options;
    struct lp_watch *watch;         /* of a collective */
    struct lp_monitor *p2p_monitor; /* of a send or a receive */
};

/* `awaited` completes "has waited for". */
lpcoll_result lp_cuda_await_event(lp_cu_event event, struct lp_cuda_patience patience,
                                  const char *awaited);
lpcoll_result lp_cuda_await_stream(lp_cu_stream stream, struct lp_cuda_patience patience,
                                   const char *awaited);

/* For a stream that holds only lpcoll's own work, after a failure. Returns false if the device has
 * neither run that work nor dropped it within seconds. It records no error. */
bool lp_cuda_drain_stream(lp_cu_stream stream);

#endif
