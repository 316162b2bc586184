/* Parts of a frame whose bytes come from elsewhere, or belong elsewhere. A transport that copies
 * frames anyway, as through a socket, can take them from where they lie and put them in place. */
#ifndef LP_TRANSPORT_IOVEC_H
#define LP_TRANSPORT_IOVEC_H

#include <stdbool.h>
#include <string.h>

#include "base/streaming.h"
#include "base/util.h"

/* A frame has at most eight whole tiles that travel as they are. */
enum { LP_IOVEC_MOST_PARTS = 8, LP_IOVEC_SMALLEST_PART = 8192 };

/* In an exchange each rank offers more only between its own reads, so each offer costs as long as
 * the slower of two. A read of so many is still too short to delay a signal. */
enum { LP_MOST_AHEAD_BYTES = 16 * 1024 * 1024 };

/* ---- Sending ---- */

struct lp_iovec_part {
    char *place; /* in the frame */
    const char *source;
    size_t bytes;
};

struct lp_iovec {
    int count;
    /* If not 0, the sources stay unchanged until the peer has them, or until unpin(). It is about
     * the size of the transfer that they belong to. */
    size_t transfer_bytes;
    /* The same holds for so many bytes after the last source, which are the next that the peer will
     * store after it. It may take all of them with this frame: see taken_ahead(). Or else their
     * frames follow. */
    size_t ahead;
    bool is_summed;  /* the peer works on the values, and does not just store them */
    bool is_one_way; /* this rank has nothing else to do meanwhile */
    struct lp_iovec_part at[LP_IOVEC_MOST_PARTS]; /* in the frame's order */
};

static inline void lp_iovec_init(struct lp_iovec *iovec, size_t transfer_bytes)
{
    iovec->count = 0;
    iovec->transfer_bytes = transfer_bytes;
    iovec->ahead = 0;
    iovec->is_summed = iovec->is_one_way = false;
}

static inline bool lp_is_worth_a_part(size_t bytes, int parts_so_far)
{
    return bytes >= LP_IOVEC_SMALLEST_PART && parts_so_far < LP_IOVEC_MOST_PARTS;
}

/* In place of memcpy into a frame. */
static inline void lp_iovec_add(struct lp_iovec *iovec, void *place, const void *source,
                                size_t bytes)
{
    if (lp_is_worth_a_part(bytes, iovec->count))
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

/* ---- Receiving ---- */

struct lp_scatter_part {
    size_t offset; /* in the frame */
    size_t bytes;
    char *target;
};

struct lp_scatter {
    int count;
    size_t ahead; /* so many bytes that follow may be put after the last target */
    struct lp_scatter_part at[LP_IOVEC_MOST_PARTS]; /* in the frame's order, and within it */
    bool streams;                                   /* the targets are not wanted in the caches */
};

/* Copies what the parts have of the frame's bytes from `begin` to `end`. */
static inline void lp_scatter_copy(const struct lp_scatter *scatter, const void *frame,
                                   size_t begin, size_t end)
{
    for (const struct lp_scatter_part *part = scatter->at; part < scatter->at + scatter->count;
         part++) {
        size_t from = LP_MAX(begin, part->offset);
        size_t to = LP_MIN(end, part->offset + part->bytes);
        if (from < to)
            lp_copy(part->target + (from - part->offset), (const char *)frame + from, to - from,
                    scatter->streams);
    }
}

#endif
