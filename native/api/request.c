/* The public functions on requests and statistics. */
#include <stdlib.h>

#include "api/comm.h"

lpcoll_result lpcoll_request_wait(lpcoll_request *request)
{
    return request ? lp_queue_wait(request) : lp_fail_argument("request is NULL");
}

lpcoll_result lpcoll_request_test(lpcoll_request *request)
{
    return request && request->result == LPCOLL_PENDING ? LPCOLL_PENDING
                                                        : lpcoll_request_wait(request);
}

void lpcoll_request_free(lpcoll_request *request)
{
    if (request && request->result == LPCOLL_PENDING)
        lp_queue_wait(request);
    free(request);
}

static lpcoll_result write_stats(lpcoll_stats *stats, lpcoll_stats value)
{
    if (!stats || stats->size < sizeof value)
        return lp_fail_argument("stats.size is not set; start from LPCOLL_STATS_INIT");
    *stats = value;
    return LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_comm_stats(lpcoll_comm *comm, lpcoll_stats *stats)
{
    if (!comm)
        return lp_fail_argument("comm is NULL");
    return write_stats(stats, lp_queue_latest(&comm->queue));
}

lpcoll_result lpcoll_request_stats(lpcoll_request *request, lpcoll_stats *stats)
{
    LP_TRY(lpcoll_request_test(request));
    return write_stats(stats, request->stats);
}
