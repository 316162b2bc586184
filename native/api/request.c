/* The public functions on requests and statistics. */
#include <stdlib.h>

#include "api/abi.h"
#include "api/comm.h"

lpcoll_result lpcoll_request_wait(lpcoll_request *request)
{
    return request ? lp_queue_wait(request) : lp_fail_argument("request is NULL");
}

lpcoll_result lpcoll_request_test(lpcoll_request *request)
{
    return request ? lp_queue_test(request) : lp_fail_argument("request is NULL");
}

void lpcoll_request_free(lpcoll_request *request)
{
    if (request && request->result == LPCOLL_PENDING)
        lp_queue_wait(request);
    if (request && request->result != LPCOLL_PENDING) /* the wait may have been refused */
        free(request);
}

lpcoll_result lpcoll_comm_stats(lpcoll_comm *comm, lpcoll_stats *stats)
{
    if (!comm)
        return lp_fail_argument("comm is NULL");
    return lp_abi_write_stats(stats, lp_queue_latest(&comm->queue));
}

lpcoll_result lpcoll_request_stats(lpcoll_request *request, lpcoll_stats *stats)
{
    LP_TRY(lpcoll_request_test(request));
    return lp_abi_write_stats(stats, request->stats);
}

lpcoll_result lpcoll_comm_peer_stats(lpcoll_comm *comm, int peer, lpcoll_peer_stats *stats)
{
    if (!comm)
        return lp_fail_argument("comm is NULL");
    int size = comm->engine.topology.size;
    if (peer < 0 || peer >= size)
        return lp_fail_argument("peer is %d; it must be a rank from 0 to %d", peer, size - 1);
    return lp_abi_write_peer_stats(stats,
                                   lp_peer_counters_read(&comm->engine.telemetry.peers[peer]));
}
