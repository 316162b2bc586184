#include "api/collectives.h"

lpcoll_result lp_reduce_arrays(lpcoll_comm *comm, const lpcoll_array *arrays, size_t array_count,
                               lpcoll_op op, int root, lpcoll_request **request);
lpcoll_result lp_broadcast_arrays(lpcoll_comm *comm, const lpcoll_array *arrays, size_t array_count,
                                  int root, lpcoll_request **request);
