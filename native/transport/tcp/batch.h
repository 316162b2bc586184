/* Frames that go into a socket in one system call, from where their parts lie.
 *
 * Each call ends in a short packet, and deals with the acknowledgements that came meanwhile. With
 * one call for each frame, that adds a third to the time of a long transfer. */
#ifndef LP_TRANSPORT_TCP_BATCH_H
#define LP_TRANSPORT_TCP_BATCH_H

#include <sys/uio.h>

#include "transport/iovec.h"

enum {
    LP_BATCH_FRAMES = 8,
    LP_BATCH_HEADER_BYTES = 256, /* of a frame, outside its iovec */
    LP_FRAME_PLACES = 2 * LP_IOVEC_MOST_PARTS + 1,
};

struct lp_batch {
    size_t frames;
    size_t next, count; /* of the places */
    bool has_begun;     /* to be sent, so it takes no more frames */
    struct iovec places[LP_BATCH_FRAMES * LP_FRAME_PLACES];
    char headers[LP_BATCH_FRAMES][LP_BATCH_HEADER_BYTES];
};

/* Where the bytes of a frame are, in order: by turns in it and in a source. Returns how many places
 * there are, at most LP_FRAME_PLACES. */
size_t lp_list_sources(void *frame, size_t bytes, const struct lp_iovec *iovec,
                       struct iovec *places);

/* Whether the sources last, and the frame has little else. */
bool lp_batch_takes(size_t bytes, const struct lp_iovec *iovec);

/* NULL if there is no memory; free() it. */
struct lp_batch *lp_batch_create(void);

/* The frame's own memory is free again afterwards. */
void lp_batch_add(struct lp_batch *batch, void *frame, size_t bytes, const struct lp_iovec *iovec);

/* Returns what sendmsg() does. */
ssize_t lp_batch_send(struct lp_batch *batch, int fd);

static inline bool lp_batch_is_sent(const struct lp_batch *batch)
{
    return batch->next == batch->count;
}

#endif
