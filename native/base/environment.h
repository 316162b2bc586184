/* Settings, which come from an option or from an environment variable. */
#ifndef LP_BASE_ENVIRONMENT_H
#define LP_BASE_ENVIRONMENT_H

#include <stdlib.h>

#include "base/text.h"

/* The option, or the variable if that is NULL. A blank string counts as NULL. */
static inline const char *lp_option_or_environment(const char *option, const char *variable)
{
    const char *value = option ? option : getenv(variable);
    return value && !lp_text_is(value, "") ? value : NULL;
}

/* `text` as a number from 0 to `most`, with any white space around it; -1 if it is not one. */
static inline long lp_parse_number(const char *text, long most)
{
    char *end = NULL;
    long number = strtol(text, &end, 10);
    return end != text && lp_text_is(end, "") && number >= 0 && number <= most ? number : -1;
}

#endif
