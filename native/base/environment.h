#ifndef LP_BASE_ENVIRONMENT_H
#define LP_BASE_ENVIRONMENT_H

#include <stdlib.h>

/* The option, or the variable if that is NULL. An empty string counts as NULL. */
static inline const char *lp_option_or_environment(const char *option, const char *variable)
{
    const char *value = option ? option : getenv(variable);
    return value && *value ? value : NULL;
}

#endif
