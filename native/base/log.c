#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/environment.h"
#include "base/util.h"

void lp_log_read_environment(lpcoll_options *options)
{
    static const char *const names[] = {
        [LPCOLL_LOG_WARNING] = "warning", [LPCOLL_LOG_INFO] = "info", [LPCOLL_LOG_DEBUG] = "debug"};
    const char *name = lp_option_or_environment(NULL, "LPCOLL_LOG");
    if (!name)
        return;
    for (lpcoll_log_level level = 0; level < LP_LENGTH(names); level++) {
        if (lp_text_is(name, names[level])) {
            options->log_level = LP_MAX(options->log_level, level);
            return;
        }
    }
    lp_log(options, LPCOLL_LOG_WARNING, "ignoring LPCOLL_LOG=%.40s; use warning, info or debug",
           name);
}

void lp_log(const lpcoll_options *options, lpcoll_log_level level, const char *format, ...)
{
    if (level > options->log_level)
        return;
    char message[LP_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (options->log)
        options->log(options->context, level, message);
    else
        fprintf(stderr, "lpcoll: %s\n", message);
}
