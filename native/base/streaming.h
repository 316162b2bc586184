/* Copies whose stores go straight to memory, past the caches. */
#ifndef LP_BASE_STREAMING_H
#define LP_BASE_STREAMING_H

#include <stdbool.h>
#include <string.h>

/* An array so large leaves the caches before it is read, so it is better not brought into them. */
enum { LP_LEAST_STREAMED_BYTES = 16 * 1024 * 1024 };

/* If not, the next is memcpy(). */
bool lp_can_stream(void);

/* Its stores are ordered before any that follow. */
void lp_copy_streaming(void *target, const void *source, size_t bytes);

static inline void lp_copy(void *target, const void *source, size_t bytes, bool streams)
{
    if (streams)
        lp_copy_streaming(target, source, bytes);
    else
        memcpy(target, source, bytes);
}

#endif
