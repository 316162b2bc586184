/* Frames whose bytes a pool's threads copy in, for the thread that serves the network. They leave
 * in the order in which they were added. */
#ifndef LP_ENGINE_COPIES_H
#define LP_ENGINE_COPIES_H

#include "link/links.h"
#include "reduce/thread_pool.h"

enum { LP_MOST_COPIES = 64 };

struct lp_copy {
    _Alignas(64) struct lp_pool_job job;
    struct lp_iovec iovec;
    int peer;
};

/* All zero at first. */
struct lp_copies {
    uint64_t added, committed;
    struct lp_copy at[LP_MOST_COPIES];
};

static inline bool lp_copies_are_pending(const struct lp_copies *copies)
{
    return copies->committed < copies->added;
}

static inline bool lp_copies_have_room(const struct lp_copies *copies)
{
    return copies->added - copies->committed < LP_MOST_COPIES;
}

/* In place of lp_link_commit(), on a link that can defer. `iovec` may be NULL. */
void lp_copies_add(struct lp_copies *copies, struct lp_thread_pool *pool, struct lp_links *links,
                   int peer, size_t bytes, const struct lp_iovec *iovec);

/* Lets the frames that are complete go. False if there was none. */
bool lp_copies_commit(struct lp_copies *copies, struct lp_links *links);

/* After a failure: returns once no thread reads their sources. */
void lp_copies_abandon(struct lp_copies *copies, struct lp_thread_pool *pool,
                       struct lp_scratch *scratch);

#endif
