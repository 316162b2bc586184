/* A communicator's options: the caller's, completed from the environment and the defaults. */
#ifndef LP_API_OPTIONS_H
#define LP_API_OPTIONS_H

#include "lpcoll.h"

/* `given` may be NULL. The strings of `options` are copies in `*storage`, for free(), because split
 * and shrink use them when the caller's are gone. */
lpcoll_result lp_options_resolve(const lpcoll_options *given, lpcoll_options *options,
                                 char **storage);

#endif
