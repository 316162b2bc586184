/* The reference kernels, for any processor. */
#include "codec/kernels/scalar.h"

#define KERNELS lp_scalar_kernels
#include "codec/kernels/table.h"
