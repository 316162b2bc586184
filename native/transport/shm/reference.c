#include "transport/shm/reference.h"

#include <sys/uio.h>

void lp_reference_make(struct lp_reference *reference, const char *frame,
                       const struct lp_iovec *iovec, const uint64_t *cookie)
{
    struct lp_reference_parts *parts = &reference->parts;
    parts->count = (uint32_t)iovec->count;
    parts->ahead = (uint32_t)iovec->ahead;
    parts->cookie = *cookie;
    parts->cookie_address = cookie;
    for (int i = 0; i < iovec->count; i++)
        parts->at[i] =
            (struct lp_reference_part){(uint32_t)(iovec->at[i].place - frame),
                                       (uint32_t)iovec->at[i].bytes, iovec->at[i].source};
    atomic_store_explicit(&reference->state, LP_REFERENCE_OPEN, memory_order_relaxed);
}

void lp_reference_fill(struct lp_reference *reference, char *frame)
{
    const struct lp_reference_parts *parts = &reference->parts;
    for (uint32_t i = 0; i < parts->count; i++)
        memcpy(frame + parts->at[i].offset, parts->at[i].source, parts->at[i].bytes);
    atomic_store_explicit(&reference->taken_ahead, 0, memory_order_relaxed);
    atomic_store(&reference->state, LP_REFERENCE_RESOLVED);
}

void lp_reference_revoke(struct lp_reference *reference)
{
    uint32_t state = atomic_load(&reference->state);
    while (state != LP_REFERENCE_RESOLVED &&
           !atomic_compare_exchange_weak(&reference->state, &state, LP_REFERENCE_REVOKED)) {
    }
}

/* ---- Reading ---- */

struct ranges {
    size_t count, bytes;
    struct iovec at[1 + LP_IOVEC_MOST_PARTS];
};

/* The kernel looks up the pages of each range apart, so neighbours are joined. */
static void add_range(struct ranges *ranges, const void *start, size_t bytes)
{
    struct iovec *last = &ranges->at[ranges->count - 1];
    if ((uintptr_t)last->iov_base + last->iov_len == (uintptr_t)start)
        last->iov_len += bytes;
    else
        ranges->at[ranges->count++] = (struct iovec){(void *)start, bytes};
    ranges->bytes += bytes;
}

static bool fits(const struct lp_reference_parts *parts, size_t frame_bytes)
{
    bool fit = parts->count > 0 && parts->count <= LP_IOVEC_MOST_PARTS;
    for (uint32_t i = 0; fit && i < parts->count; i++)
        fit = (size_t)parts->at[i].offset + parts->at[i].bytes <= frame_bytes;
    return fit;
}

static bool are_the_same(const struct lp_reference_parts *parts, const struct lp_scatter *scatter)
{
    bool same = parts->count == (uint32_t)scatter->count;
    for (uint32_t i = 0; same && i < parts->count; i++)
        same = parts->at[i].offset == scatter->at[i].offset &&
               parts->at[i].bytes == scatter->at[i].bytes;
    return same;
}

/* Clears parts->ahead unless it reads those bytes too. */
static bool read_parts(struct lp_reference_parts *parts, pid_t sender, char *frame, size_t bytes,
                       const struct lp_scatter *scatter)
{
    if (sender == 0 || !fits(parts, bytes))
        return false;
    bool in_place = are_the_same(parts, scatter);
    if (!in_place || parts->ahead > scatter->ahead)
        parts->ahead = 0;
    uint64_t cookie = ~parts->cookie;
    struct ranges local = {1, sizeof cookie, {{&cookie, sizeof cookie}}};
    struct ranges remote = {1, sizeof cookie, {{(void *)parts->cookie_address, sizeof cookie}}};
    for (uint32_t i = 0; i < parts->count; i++) {
        struct lp_reference_part part = parts->at[i];
        size_t length = (size_t)part.bytes + (i + 1 == parts->count ? parts->ahead : 0);
        add_range(&local, in_place ? scatter->at[i].target : frame + part.offset, length);
        add_range(&remote, part.source, length);
    }
    ssize_t got = process_vm_readv(sender, local.at, local.count, remote.at, remote.count, 0);
    if (got != (ssize_t)local.bytes || cookie != parts->cookie)
        return false;
    if (!in_place)
        lp_scatter_copy(scatter, frame, 0, bytes);
    return true;
}

lpcoll_result lp_reference_read(struct lp_reference *reference, pid_t sender, char *frame,
                                size_t bytes, struct lp_scatter *scatter)
{
    uint32_t state = atomic_load(&reference->state);
    if (state != LP_REFERENCE_OPEN)
        return LPCOLL_PENDING;
    struct lp_reference_parts parts = reference->parts;
    bool was_read = read_parts(&parts, sender, frame, bytes, scatter);
    atomic_store_explicit(&reference->taken_ahead, parts.ahead, memory_order_relaxed);
    bool was_open = atomic_compare_exchange_strong(
        &reference->state, &state, was_read ? LP_REFERENCE_RESOLVED : LP_REFERENCE_REFUSED);
    if (!was_read || !was_open)
        return LPCOLL_PENDING;
    scatter->ahead = parts.ahead;
    return LPCOLL_SUCCESS;
}
