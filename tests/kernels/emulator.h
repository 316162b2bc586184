/* Runs the source of the CUDA kernels on the host, with a fiber for each of a block's threads.
 * Device addresses are the host's. It may be called from several threads, which take turns. */
#ifndef LP_TESTS_KERNELS_EMULATOR_H
#define LP_TESTS_KERNELS_EMULATOR_H

#include <stdbool.h>
#include <stddef.h>

#include "cuda/kernels/job.h"

bool emulator_has_kernel(const char *name);

/* Returns when the whole grid has run. It aborts if there is no such kernel, if threads disagree
 * on a barrier, or if they reach beyond their shared memory. */
void emulator_launch(const char *name, unsigned blocks, size_t shared_bytes, const void *parameter);

/* The order in which threads run between barriers. A kernel without races does not notice. */
enum emulator_order { EMULATOR_ASCENDING, EMULATOR_DESCENDING, EMULATOR_SHUFFLED };
void emulator_set_order(enum emulator_order order);

#endif
