#ifndef LP_BASE_LOG_H
#define LP_BASE_LOG_H

#include "base/error.h"

/* Raises the options' level to that of LPCOLL_LOG. */
void lp_log_read_environment(lpcoll_options *options);

/* To the options' log callback, or else to standard error, if their level asks for it. */
void lp_log(const lpcoll_options *options, lpcoll_log_level level, const char *format, ...)
    LP_PRINTF(3, 4);

#endif
