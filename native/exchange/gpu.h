/* The phases of an exchange on a GPU: one launch each, on the caller's stream. */
#ifndef LP_EXCHANGE_GPU_H
#define LP_EXCHANGE_GPU_H

#include "exchange/phase.h"
#include "exchange/pinned.h"

/* All zero at first. */
struct lp_gpu_run {
    /* The reports, and then each phase's jobs, which the kernel reads where they are. */
    struct lp_pinned_block *block;
    size_t used_bytes;
};

/* Queues the phase, and sets its `reports`. They are the host's to read once the run has ended. */
lpcoll_result lp_gpu_run_phase(struct lp_gpu_run *run, struct lp_phase *phase, uintptr_t stream);

/* After a phase: whether all so far have run, as LPCOLL_PENDING or not. A waiter waits for it. */
lpcoll_result lp_gpu_run_test(struct lp_gpu_run *run, struct lp_waiter *waiter);

/* At any time, also twice. The reports go with it. */
void lp_gpu_run_release(struct lp_gpu_run *run);

#endif
