/* Parts of a frame whose bytes are still elsewhere. A transport that copies frames anyway, as into
 * a socket, can take them from where they lie. */
#ifndef LP_TRANSPORT_IOVEC_H
#define LP_TRANSPORT_IOVEC_H

#include <string.h>

/* A frame has at most eight whole tiles that travel as they are. */
enum { LP_IOVEC_MOST_PARTS = 8, LP_IOVEC_SMALLEST_PART = 8192 };

struct lp_iovec_part {
    char *place; /* in the frame */
    const char *source;
    size_t bytes;
};

struct lp_iovec {
    int count;
    struct lp_iovec_part at[LP_IOVEC_MOST_PARTS]; /* in the frame's order */
};

/* In place of memcpy into a frame. */
static inline void lp_iovec_add(struct lp_iovec *iovec, void *place, const void *source,
                                size_t bytes)
{
    if (bytes >= LP_IOVEC_SMALLEST_PART && iovec->count < LP_IOVEC_MOST_PARTS)
        iovec->at[iovec->count++] = (struct lp_iovec_part){place, source, bytes};
    else
        memcpy(place, source, bytes);
}

/* Completes the frame from `start` on; all of it, for NULL. */
static inline void lp_iovec_gather(const struct lp_iovec *iovec, const void *start)
{
    for (const struct lp_iovec_part *part = iovec->at; part < iovec->at + iovec->count; part++) {
        size_t skipped = start && (const char *)start > part->place
                             ? (size_t)((const char *)start - part->place)
                             : 0;
        if (skipped < part->bytes)
            memcpy(part->place + skipped, part->source + skipped, part->bytes - skipped);
    }
}

#endif
