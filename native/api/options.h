/* A communicator's options: the caller's, completed from the environment and the defaults. */
#ifndef LP_API_OPTIONS_H
#define LP_API_OPTIONS_H

#include "lpcoll.h"

/* `given` may be NULL. The strings of `options` are copies in `*storage`, because split and shrink
 * use them when the caller's are gone. */
lpcoll_result lp_options_resolve(const lpcoll_options *given, lpcoll_options *options,
                                 char **storage);

/* The option, or else the variable; NULL for none. */
const char *lp_options_key(const lpcoll_options *options);

/* Wipes the key as well. `storage` may be NULL. */
void lp_options_free(char *storage);

#endif
