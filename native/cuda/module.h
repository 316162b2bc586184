/* A device's kernels, which are loaded at first use. */
#ifndef LP_CUDA_MODULE_H
#define LP_CUDA_MODULE_H

#include "cuda/driver.h"
#include "cuda/kernels/catalog.h"

enum { LP_CUDA_TESTS_KEPT = 256 };

struct lp_cuda_module {
    lp_cu_function run_jobs;
    lp_cu_function strided_copy; /* the last to be loaded */
    /* For approval.c. */
    bool copy_passed;
    char rejection[LP_MESSAGE_BYTES];    /* why none is used, for the rest of the process's life */
    uint64_t passed[LP_CUDA_TESTS_KEPT]; /* hashes of a codec and a dtype */
    unsigned passed_count;
};

/* Unless they are loaded already. The context of the GPU `ordinal` is current. */
lpcoll_result lp_cuda_module_load(struct lp_cuda_module *module, int ordinal,
                                  const lpcoll_options *options);

#endif
