#include "transport/pages.h"

#include <string.h>

#include "base/util.h"

int lp_pages_find(const struct lp_pages *pages, size_t bytes)
{
    size_t count = lp_divide_up(bytes, LP_PAGE_BYTES);
    size_t first = 0;
    while (first + count <= pages->count) {
        const uint8_t *obstacle = memrchr(pages->busy + first, 1, count);
        if (!obstacle)
            return (int)(first * LP_PAGE_BYTES);
        first = (size_t)(obstacle - pages->busy) + 1;
    }
    return LP_NO_ROOM;
}

static void mark(struct lp_pages *pages, struct lp_extent extent, uint8_t busy)
{
    memset(pages->busy + extent.offset / LP_PAGE_BYTES, busy,
           lp_divide_up(extent.bytes, LP_PAGE_BYTES));
}

void lp_pages_take(struct lp_pages *pages, struct lp_extent extent)
{
    mark(pages, extent, 1);
}

void lp_pages_free(struct lp_pages *pages, struct lp_extent extent)
{
    mark(pages, extent, 0);
}
