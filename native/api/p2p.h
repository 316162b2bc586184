/* For the Python package: lpcoll_send and lpcoll_recv on a GPU's memory or, without a device_op,
 * the host's. The device_op outlives the call. */
#ifndef LP_API_P2P_H
#define LP_API_P2P_H

#include "cuda/device_op.h"

lpcoll_result lp_send(lpcoll_comm *comm, struct lp_device_op *device_op, const void *input,
                      uint64_t count, lpcoll_dtype dtype, int destination, int64_t tag,
                      lpcoll_request **request);
lpcoll_result lp_recv(lpcoll_comm *comm, struct lp_device_op *device_op, void *output,
                      uint64_t count, lpcoll_dtype dtype, int source, int64_t tag, int *sender,
                      lpcoll_request **request);

#endif
