/* For the benchmark: how long the kernels take on their own, with everything on the device. */
#ifndef LP_CUDA_TIMING_H
#define LP_CUDA_TIMING_H

#include "lpcoll.h"

/* Gives the mean seconds, on `count` float32 values, of a copy within the device, an encode, a
 * decode that adds, and a decode. `values` and `spare` are arrays of that size on the device. */
lpcoll_result lp_cuda_time_kernels(int ordinal, const lpcoll_options *options, const char *codec,
                                   const float *values, float *spare, uint64_t count, int repeats,
                                   double seconds[4]);

#endif
