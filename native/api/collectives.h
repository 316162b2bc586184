/* Only for tests/cuda/test_without_kernels.c, until it calls lp_submit itself. */
#include "api/submit.h"

#define lp_cuda_collective(comm, arrays, collective, device_op, count, op, algorithm, root, sent,  \
                           received, request)                                                      \
    lp_submit(comm,                                                                                \
              &(struct lp_submission){.arguments = {collective, arrays, count, op, algorithm,      \
                                                    root, sent, received, device_op}},             \
              request)
