/* The collectives that only the Python package uses. */
#ifndef LP_API_COLLECTIVES_H
#define LP_API_COLLECTIVES_H

#include "call/call.h"

/* For its lists: lpcoll_reduce and lpcoll_broadcast on several arrays at once. */
lpcoll_result lp_reduce_arrays(lpcoll_comm *comm, const lpcoll_array *arrays, size_t array_count,
                               lpcoll_op op, int root, lpcoll_request **request);
lpcoll_result lp_broadcast_arrays(lpcoll_comm *comm, const lpcoll_array *arrays, size_t array_count,
                                  int root, lpcoll_request **request);

/* Any collective, on a GPU's arrays; see lp_arguments. The device_op outlives the call. */
lpcoll_result lp_cuda_collective(lpcoll_comm *comm, const lpcoll_array *arrays,
                                 enum lp_collective collective, struct lp_device_op *device_op,
                                 size_t array_count, lpcoll_op op, const char *algorithm, int root,
                                 const uint64_t *send_counts, const uint64_t *recv_counts,
                                 lpcoll_request **request);

#endif
