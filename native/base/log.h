#ifndef LP_BASE_LOG_H
#define LP_BASE_LOG_H

#include "base/error.h"

/* To the options' log callback or, without one, warnings to standard error. */
void lp_log(const lpcoll_options *options, lpcoll_log_level level, const char *format, ...)
    LP_PRINTF(3, 4);

#endif
