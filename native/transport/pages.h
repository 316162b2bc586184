/* Keeps track of which pages of a sender's pool hold frames.
 *
 * Frames are freed in any order, so a slow peer holds only its own. The lowest free pages are used
 * first, which keeps a lightly loaded pool in cache. */
#ifndef LP_TRANSPORT_PAGES_H
#define LP_TRANSPORT_PAGES_H

#include <stddef.h>
#include <stdint.h>

#include "transport/transport.h"

enum {
    LP_PAGE_BYTES = 4096,
    LP_FRAME_PAGES = (LP_FRAME_MAX_BYTES + LP_PAGE_BYTES - 1) / LP_PAGE_BYTES,
    LP_POOL_PAGES = 176, /* five of the largest frames; a pool for a fast card has more */
    LP_MOST_POOL_PAGES = 4096,
    LP_POOL_BYTES = LP_POOL_PAGES * LP_PAGE_BYTES,
    LP_NO_ROOM = -1,
};

struct lp_pages {
    size_t count;
    uint8_t busy[LP_MOST_POOL_PAGES]; /* all zero when the pool is empty */
};

/* The place of one frame in the pool. */
struct lp_extent {
    uint32_t offset;
    uint32_t bytes;
};

/* The offset of a free run of `bytes` bytes, or LP_NO_ROOM. The run stays free until taken. */
int lp_pages_find(const struct lp_pages *pages, size_t bytes);

void lp_pages_take(struct lp_pages *pages, struct lp_extent extent);
void lp_pages_free(struct lp_pages *pages, struct lp_extent extent);

#endif
