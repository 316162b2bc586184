#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

void lp_log(const lpcoll_options *options, lpcoll_log_level level, const char *format, ...)
{
    char message[LP_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (options->log)
        options->log(options->context, level, message);
    else if (level == LPCOLL_LOG_WARNING)
        fprintf(stderr, "lpcoll: %s\n", message);
}
