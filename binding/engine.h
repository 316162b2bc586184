#include <stdlib.h>

#include "api/comm.h"
#include "api/describe.h"
#include "sim/simulator.h"

void free(void *memory);
void lp_comm_close(lpcoll_comm *comm);
void lp_comm_set_nonce(lpcoll_comm *comm, uint64_t nonce);
char *lp_describe_host(void);
char *lp_describe_link(const lpcoll_comm *comm, int peer);
lpcoll_result lp_simulate(const lpcoll_array *arrays, size_t array_count, int size,
                          const uint64_t *host_ids, const char *link, lpcoll_op op,
                          const char *algorithm, uint64_t call, const char *accumulate,
                          lpcoll_stats *stats);
