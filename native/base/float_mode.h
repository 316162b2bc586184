/* The processor's floating-point mode, on which the bits of a result must not depend. */
#ifndef LP_BASE_FLOAT_MODE_H
#define LP_BASE_FLOAT_MODE_H

#include <stdint.h>

/* All of lpcoll's arithmetic assumes rounding to nearest and no flush-to-zero. Enter sets that mode
 * and returns the caller's, for leave to restore. */
uint64_t lp_float_mode_enter(void);
void lp_float_mode_leave(uint64_t callers_mode);

#endif
