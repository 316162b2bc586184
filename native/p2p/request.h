/* One send or receive. */
#ifndef LP_P2P_REQUEST_H
#define LP_P2P_REQUEST_H

#include <stdbool.h>
#include <sys/queue.h>

#include "cuda/p2p_staging.h"

struct lp_p2p_request {
    bool sends;
    char *data;
    uint64_t count;
    lpcoll_dtype dtype;
    int peer; /* of a receive, LPCOLL_ANY_RANK until it is matched */
    int64_t tag;
    int *sender;               /* or NULL */
    struct lp_p2p_array array; /* it has a device op if the data is on a GPU */

    /* Zero at first. */
    enum { LP_P2P_NEW, LP_P2P_MATCHING, LP_P2P_MOVING } phase;
    uint64_t number;       /* among its sender's */
    uint64_t moved;        /* bytes */
    const char *transport; /* that carried it, once it has succeeded */
    TAILQ_ENTRY(lp_p2p_request) link;
};

TAILQ_HEAD(lp_p2p_requests, lp_p2p_request);

/* Is told when a request has ended. A failure is the calling thread's latest error. */
struct lp_p2p_listener {
    void (*finished)(void *context, struct lp_p2p_request *request, lpcoll_result result);
    void *context;
};

/* Its array is on a GPU, and the caller's stream has not come far enough. */
static inline bool lp_p2p_request_awaits_stream(const struct lp_p2p_request *request)
{
    return request->array.device_op && !request->array.stream;
}

#endif
