#include "engine/copies.h"

_Static_assert((int)LP_MOST_COPIES <= (int)LP_MOST_OPEN_FRAMES, "a link can defer them all");

static struct lp_copy *oldest(struct lp_copies *copies)
{
    return &copies->at[copies->committed % LP_MOST_COPIES];
}

static void run_copy(struct lp_pool_job *job, size_t part, struct lp_scratch *scratch)
{
    (void)part;
    (void)scratch;
    lp_iovec_gather(&((struct lp_copy *)job)->iovec, NULL);
    job->unfinished = 0;
}

void lp_copies_add(struct lp_copies *copies, struct lp_thread_pool *pool, struct lp_links *links,
                   int peer, size_t bytes, const struct lp_iovec *iovec)
{
    struct lp_copy *copy = &copies->at[copies->added++ % LP_MOST_COPIES];
    copy->peer = peer;
    lp_iovec_init(&copy->iovec, 0);
    copy->iovec.count = iovec ? iovec->count : 0;
    for (int i = 0; i < copy->iovec.count; i++)
        copy->iovec.at[i] = iovec->at[i];
    lp_link_defer(links, peer, bytes, &copy->iovec);
    if (copy->iovec.count == 0)
        return;
    copy->job.run = run_copy;
    copy->job.unfinished = 1;
    lp_thread_pool_add(pool, LP_POOL_URGENT, &copy->job, 0);
    lp_thread_pool_flush(pool);
}

bool lp_copies_commit(struct lp_copies *copies, struct lp_links *links)
{
    uint64_t before = copies->committed;
    for (; lp_copies_are_pending(copies) && lp_pool_job_is_done(&oldest(copies)->job);
         copies->committed++)
        lp_link_commit_deferred(links, oldest(copies)->peer);
    return copies->committed > before;
}

void lp_copies_abandon(struct lp_copies *copies, struct lp_thread_pool *pool,
                       struct lp_scratch *scratch)
{
    for (; lp_copies_are_pending(copies); copies->committed++)
        lp_thread_pool_finish(pool, &oldest(copies)->job, scratch);
}
