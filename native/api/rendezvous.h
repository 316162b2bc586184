/* The all-gather of a rendezvous at an address, which needs no launcher. */
#ifndef LP_API_RENDEZVOUS_H
#define LP_API_RENDEZVOUS_H

#include <stdbool.h>

#include "lpcoll.h"

/* For a lone rank too, which has no rendezvous: a mistake should not wait for the big run. */
lpcoll_result lp_rendezvous_check_address(const char *address);

/* As an lpcoll_allgather_fn. Of `options`, the timeout, the key and the callbacks count.
 * `everywhere` has rank 0 listen on all interfaces, whatever the address. */
lpcoll_result lp_rendezvous_allgather(const char *address, bool everywhere, int rank, int size,
                                      const lpcoll_options *options, const void *mine, void *all,
                                      size_t bytes);

#endif
