/* Parts of a frame whose bytes are still elsewhere. A transport that copies frames anyway, as into
 * a socket, can take them from where they lie. */
#ifndef LP_TRANSPORT_IOVEC_H
#define LP_TRANSPORT_IOVEC_H

#include <string.h>

enum { LP_MOST_GAPS = 4, LP_SMALLEST_GAP = 8192 };

struct lp_gap {
    char *place; /* in the frame */
    const char *source;
    size_t bytes;
};

struct lp_gaps {
    int count;
    struct lp_gap at[LP_MOST_GAPS]; /* in the frame's order */
};

/* In place of memcpy into a frame. */
static inline void lp_gaps_leave(struct lp_gaps *gaps, void *place, const void *source,
                                 size_t bytes)
{
    if (bytes >= LP_SMALLEST_GAP && gaps->count < LP_MOST_GAPS)
        gaps->at[gaps->count++] = (struct lp_gap){place, source, bytes};
    else
        memcpy(place, source, bytes);
}

/* Completes the frame from `start` on; all of it, for NULL. */
static inline void lp_gaps_fill(const struct lp_gaps *gaps, const void *start)
{
    for (const struct lp_gap *gap = gaps->at; gap < gaps->at + gaps->count; gap++) {
        size_t skipped = start && (const char *)start > gap->place
                             ? (size_t)((const char *)start - gap->place)
                             : 0;
        if (skipped < gap->bytes)
            memcpy(gap->place + skipped, gap->source + skipped, gap->bytes - skipped);
    }
}

#endif
