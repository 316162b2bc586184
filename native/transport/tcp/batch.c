#include "transport/tcp/batch.h"

#include <stdlib.h>

#include "base/stream.h"

size_t lp_list_sources(void *frame, size_t bytes, const struct lp_iovec *iovec,
                       struct iovec *places)
{
    size_t count = 0;
    char *next = frame;
    for (const struct lp_iovec_part *part = iovec->at; part < iovec->at + iovec->count; part++) {
        places[count++] = (struct iovec){next, (size_t)(part->place - next)};
        places[count++] = (struct iovec){(void *)part->source, part->bytes};
        next = part->place + part->bytes;
    }
    places[count++] = (struct iovec){next, (size_t)((char *)frame + bytes - next)};
    return count;
}

bool lp_batch_takes(size_t bytes, const struct lp_iovec *iovec)
{
    for (int i = 0; i < iovec->count; i++)
        bytes -= iovec->at[i].bytes;
    return iovec->transfer_bytes > 0 && bytes <= LP_BATCH_HEADER_BYTES;
}

struct lp_batch *lp_batch_create(void)
{
    return calloc(1, sizeof(struct lp_batch));
}

void lp_batch_add(struct lp_batch *batch, void *frame, size_t bytes, const struct lp_iovec *iovec)
{
    struct iovec *places = batch->places + batch->count;
    size_t count = lp_list_sources(frame, bytes, iovec, places);
    char *header = batch->headers[batch->frames++];
    for (size_t i = 0; i < count; i += 2) {
        places[i].iov_base = memcpy(header, places[i].iov_base, places[i].iov_len);
        header += places[i].iov_len;
    }
    batch->count += count;
}

ssize_t lp_batch_send(struct lp_batch *batch, int fd)
{
    batch->has_begun = true;
    ssize_t sent =
        lp_stream_send_parts(fd, batch->places + batch->next, batch->count - batch->next);
    for (size_t left = sent > 0 ? (size_t)sent : 0; !lp_batch_is_sent(batch); batch->next++) {
        struct iovec *place = &batch->places[batch->next];
        if (place->iov_len > left) {
            *place = (struct iovec){(char *)place->iov_base + left, place->iov_len - left};
            break;
        }
        left -= place->iov_len;
    }
    return sent;
}
