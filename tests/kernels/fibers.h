/* The threads of one CUDA block, as fibers. Each runs until it must wait, and a warp gets as far
 * ahead of the others as barriers let it. */
#ifndef LP_TESTS_KERNELS_FIBERS_H
#define LP_TESTS_KERNELS_FIBERS_H

#include <stdint.h>

#include "kernels/emulator.h"

void fibers_run(void (*thread)(void), enum emulator_order order);

/* These three are for the running fiber. */
unsigned fiber_index(void);
void fiber_sync_block(void);
/* Returns the values of all 32 lanes, which last until the fiber waits again. */
const int32_t *fiber_warp_exchange(int32_t value);

_Noreturn void emulator_fail(const char *why);

#endif
