/* The public structs that may grow, as a program built against any lpcoll.h has them.
 *
 * Only the first `size` bytes are read or written. A new field goes at the struct's end, takes zero
 * for its default, and gets an entry in abi.c. */
#ifndef LP_API_ABI_H
#define LP_API_ABI_H

#include "lpcoll.h"

/* Fields that `given` lacks become zero. */
lpcoll_result lp_abi_read_options(const lpcoll_options *given, lpcoll_options *options);

/* `given->size` stays as it is. */
lpcoll_result lp_abi_write_stats(lpcoll_stats *given, lpcoll_stats stats);
lpcoll_result lp_abi_write_peer_stats(lpcoll_peer_stats *given, lpcoll_peer_stats stats);

#endif
