/* Peer info is mostly zeros, and rank 0 sends all of it to every rank. So it travels as runs: a
 * byte that counts zeros, a byte that counts other bytes, and those bytes. */
#ifndef LP_BOOTSTRAP_RENDEZVOUS_RUNS_H
#define LP_BOOTSTRAP_RENDEZVOUS_RUNS_H

#include <stdbool.h>

#include "base/bytes.h"

/* The most that so many bytes can become. */
size_t lp_runs_bound(size_t bytes);

/* Returns the number of bytes written. */
size_t lp_runs_pack(struct lp_bytes plain, void *packed);

/* False unless it gives exactly so many bytes. */
bool lp_runs_unpack(struct lp_bytes packed, void *plain, size_t bytes);

#endif
