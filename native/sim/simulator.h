/* An all-reduce of many ranks in one process, on the real schedules, reducer and codecs. */
#ifndef LP_SIM_SIMULATOR_H
#define LP_SIM_SIMULATOR_H

#include "lpcoll.h"

enum { LP_MAX_SIMULATED_RANKS = 1024 };

/* `arrays` holds `array_count` for each rank, rank after rank; all ranks name the same outputs.
 * `host_ids` may be NULL for one host. `call` counts the communicator's earlier collectives.
 * `accumulate` is "wide", as in a real run, "low" or "kahan". The stats' bytes are the mean over
 * the ranks. */
lpcoll_result lp_simulate(const lpcoll_array *arrays, size_t array_count, int size,
                          const uint64_t *host_ids, const char *link, lpcoll_op op,
                          const char *algorithm, uint64_t call, const char *accumulate,
                          lpcoll_stats *stats);

#endif
