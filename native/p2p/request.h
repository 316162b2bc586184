/* One send or receive. */
#ifndef LP_P2P_REQUEST_H
#define LP_P2P_REQUEST_H

#include <stdbool.h>
#include <sys/queue.h>

#include "base/dtype.h"
#include "cuda/p2p_staging.h"
#include "p2p/table.h"

enum lp_p2p_phase {
    LP_P2P_QUEUED,     /* a send awaits its turn on the link, and a receive its message */
    LP_P2P_BLOCKED,    /* a send awaits its stream, or an older send with its tag */
    LP_P2P_UNANSWERED, /* a send awaits ACCEPTED or REFUSED */
    LP_P2P_WAITING,    /* a send was refused, and awaits credit or a query */
    LP_P2P_MATCHING,   /* a send awaits MATCHED, and a receive its stream, before it says so */
    LP_P2P_MOVING,
    LP_P2P_MOVED, /* it needs nothing more of its peer */
    LP_P2P_PHASES,
};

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
    enum lp_p2p_phase phase;
    bool was_refused;
    bool speculates; /* a send has sent SPECULATIVE, or a receive would take it */
    bool has_ended;
    uint64_t sequence;                       /* of a receive: the order of posting */
    int64_t number;                          /* of the message; 0 until it has one */
    uint64_t moved;                          /* bytes */
    const char *transport;                   /* that carried it, once it has succeeded */
    TAILQ_ENTRY(lp_p2p_request) link;        /* among all that are pending */
    TAILQ_ENTRY(lp_p2p_request) phase_link;  /* among its peer's in the same phase */
    TAILQ_ENTRY(lp_p2p_request) stream_link; /* among those that await their streams */
    struct lp_table_entry entry;             /* by tag at first, and then by number */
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

/* Only the p2p thread stages: that waits for the device, where no interrupt would reach a caller.
 */
static inline bool lp_p2p_request_needs_thread(const struct lp_p2p_request *request)
{
    return request->array.device_op != NULL;
}

static inline uint64_t lp_p2p_request_bytes_left(const struct lp_p2p_request *request)
{
    return request->count * lp_dtype_info(request->dtype)->size - request->moved;
}

/* The oldest with that rank and key, or NULL. */
static inline struct lp_p2p_request *lp_p2p_request_find(const struct lp_table *table, int rank,
                                                         int64_t key)
{
    return LP_TABLE_OWNER(lp_table_oldest(table, rank, key), struct lp_p2p_request, entry);
}

#endif
