/* The requests that have not ended, whatever their phase, and their arrays. */
#ifndef LP_P2P_PENDING_H
#define LP_P2P_PENDING_H

#include "p2p/links.h"
#include "p2p/request.h"

struct lp_p2p_pending {
    struct lp_p2p_listener listener;
    const struct lp_links *links;
    struct lp_p2p_staging staging;

    struct lp_p2p_requests named;    /* that have a peer, in the order in which they got it */
    struct lp_p2p_requests from_any; /* the other receives, oldest first */
    size_t *needing;                 /* by peer: how many need more of it */
    struct lp_p2p_requests awaiting_stream;
    size_t awaiting_stream_count;
};

/* The pointers must outlive it. Close it even after a failure. */
lpcoll_result lp_p2p_pending_init(struct lp_p2p_pending *pending, const struct lp_links *links,
                                  struct lp_waiter *waiter, struct lp_p2p_listener listener);
void lp_p2p_pending_close(struct lp_p2p_pending *pending);

void lp_p2p_pending_add(struct lp_p2p_pending *pending, struct lp_p2p_request *request);

/* For a receive that is matched. */
void lp_p2p_pending_set_peer(struct lp_p2p_pending *pending, struct lp_p2p_request *request,
                             int peer);
void lp_p2p_pending_set_moved(struct lp_p2p_pending *pending, struct lp_p2p_request *request);

/* The oldest that has a peer, or else the oldest; NULL if there is none. */
struct lp_p2p_request *lp_p2p_pending_first(const struct lp_p2p_pending *pending);

/* For one that has a peer. */
static inline bool lp_p2p_pending_is_only(const struct lp_p2p_pending *pending,
                                          const struct lp_p2p_request *request)
{
    return TAILQ_FIRST(&pending->named) == request && !TAILQ_NEXT(request, link) &&
           TAILQ_EMPTY(&pending->from_any);
}

/* The oldest that needs more of `peer`, or NULL. If there is one, this takes a search. */
struct lp_p2p_request *lp_p2p_pending_needing(const struct lp_p2p_pending *pending, int peer);

/* Of a request that awaits its stream. LPCOLL_PENDING while it still does; it then goes last among
 * those. */
lpcoll_result lp_p2p_pending_test_stream(struct lp_p2p_pending *pending,
                                         struct lp_p2p_request *request);

/* These two move the next bytes of a request's array. The first may add them to `iovec`, in place
 * of a copy. */
lpcoll_result lp_p2p_pending_read(struct lp_p2p_pending *pending, struct lp_p2p_request *request,
                                  void *to, size_t bytes, struct lp_iovec *iovec);
lpcoll_result lp_p2p_pending_write(struct lp_p2p_request *request, struct lp_bytes from);

/* Once its bytes have moved. If this succeeds, the request is gone. */
lpcoll_result lp_p2p_pending_finish(struct lp_p2p_pending *pending, struct lp_p2p_request *request);

/* Ends all of them with this thread's latest error. Whatever else lists them is void from then on.
 */
void lp_p2p_pending_fail(struct lp_p2p_pending *pending);

#endif
