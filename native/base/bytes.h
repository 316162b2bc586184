#ifndef LP_BASE_BYTES_H
#define LP_BASE_BYTES_H

#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

/* Somebody else's memory. */
struct lp_bytes {
    const void *data;
    size_t size;
};

static inline struct lp_bytes lp_bytes_after(struct lp_bytes bytes, size_t skipped)
{
    return (struct lp_bytes){(const char *)bytes.data + skipped, bytes.size - skipped};
}

/* Memory on a cache line that only grows. All zero at first; free() its start. */
struct lp_buffer {
    char *start;
    size_t bytes;
};

/* Keeps no content, so the old and the new need not fit side by side. It clears none either, so
 * room for a worst case costs nothing until that comes. */
static inline lpcoll_result lp_buffer_reserve(struct lp_buffer *buffer, size_t bytes)
{
    if (bytes <= buffer->bytes)
        return LPCOLL_SUCCESS;
    free(buffer->start);
    buffer->start = aligned_alloc(64, lp_round_up(bytes, 64));
    buffer->bytes = buffer->start ? bytes : 0;
    if (buffer->start)
        return LPCOLL_SUCCESS;
    lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
            "out of memory for %zu bytes; check ulimit -v and the job's memory limit", bytes);
    return LPCOLL_ERROR_SYSTEM;
}

#endif
