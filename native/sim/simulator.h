/* A collective of many ranks in one process, on the real schedules, reducer and codecs. */
#ifndef LP_SIM_SIMULATOR_H
#define LP_SIM_SIMULATOR_H

#include "call/call.h"

enum { LP_MAX_SIMULATED_RANKS = 1024 };

/* For an all-reduce, a reduce-scatter or an all-gather. The arguments' `arrays` hold `array_count`
 * for each rank, rank after rank; ranks that get the same result name the same outputs.
 * Their `measures` get the sums over all ranks.
 * `host_ids` may be NULL for one host. `call` counts the communicator's earlier collectives.
 * `accumulate` is "wide", as in a real run, "low" or "kahan". The stats' bytes are the mean over
 * the ranks. `sent` is NULL, or size x size counters that gain what rank i sends to rank j. */
lpcoll_result lp_simulate(const struct lp_arguments *arguments, int size, const uint64_t *host_ids,
                          const char *link, uint64_t call, const char *accumulate, uint64_t *sent,
                          lpcoll_stats *stats);

#endif
