/* Which codecs and dtypes an exchange serves. Both functions refuse with LPCOLL_ERROR_ARGUMENT, and
 * the message is the reason. */
#ifndef LP_EXCHANGE_ADMISSION_H
#define LP_EXCHANGE_ADMISSION_H

#include "call/call.h"

/* All that can be told without a GPU. `device` is an ordinal, or LP_EXCHANGE_HOST. */
lpcoll_result lp_exchange_check(const struct lp_call *call, const struct lp_segment *segment,
                                int device);

/* On a GPU, also loads and tests the kernels, which waits for it the first time. */
lpcoll_result lp_exchange_admit(const char *codec, lpcoll_dtype dtype, int device,
                                const lpcoll_options *options);

#endif
