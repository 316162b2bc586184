#include "log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void lp_say(const char *format, ...)
{
    char message[2 * LP_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "lpcoll: %s\n", message);
}
