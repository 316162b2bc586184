/* For the Python package's lists: lpcoll_reduce and lpcoll_broadcast on several arrays at once. */
#ifndef LP_ENGINE_COLLECTIVES_H
#define LP_ENGINE_COLLECTIVES_H

#include "lpcoll.h"

lpcoll_result lp_reduce_arrays(lpcoll_comm *comm, const lpcoll_array *arrays, size_t array_count,
                               lpcoll_op op, int root, lpcoll_request **request);
lpcoll_result lp_broadcast_arrays(lpcoll_comm *comm, const lpcoll_array *arrays, size_t array_count,
                                  int root, lpcoll_request **request);

#endif
