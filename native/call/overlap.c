#include "call/overlap.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

struct extent {
    uintptr_t begin, end;
    bool written;
};

enum { EXTENTS_PER_SEGMENT = 4, FEW_SEGMENTS = 16, FEW_EXTENTS = 8 };

static int by_address(const void *a, const void *b)
{
    uintptr_t left = ((const struct extent *)a)->begin;
    uintptr_t right = ((const struct extent *)b)->begin;
    return (left > right) - (left < right);
}

/* qsort takes longer to start than this does to finish. */
static void sort_few(struct extent *extents, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        struct extent next = extents[i];
        size_t place = i;
        for (; place > 0 && extents[place - 1].begin > next.begin; place--)
            extents[place] = extents[place - 1];
        extents[place] = next;
    }
}

/* `latest` is the last of its kind, which grows if this follows it, as an array's slices do. */
static void add_extent(struct extent *extents, size_t *count, struct extent **latest,
                       const void *memory, uint64_t bytes, bool written)
{
    uintptr_t begin = (uintptr_t)memory;
    if (!memory || bytes == 0)
        return;
    if (*latest && (*latest)->end == begin) {
        (*latest)->end += bytes;
        return;
    }
    *latest = &extents[(*count)++];
    **latest = (struct extent){begin, begin + bytes, written};
}

static bool writes_overlap(const struct lp_segment *segments, size_t segment_count,
                           struct extent *extents)
{
    size_t count = 0;
    struct extent *output = NULL;
    struct extent *input = NULL;
    struct extent *residual = NULL;
    struct extent *base = NULL;
    for (size_t i = 0; i < segment_count; i++) {
        const struct lp_segment *segment = &segments[i];
        uint64_t bytes = segment->count * segment->value_bytes;
        add_extent(extents, &count, &output, segment->output, bytes, true);
        if (segment->input != segment->output)
            add_extent(extents, &count, &input, segment->input, bytes, false);
        if (segment->base != segment->output)
            add_extent(extents, &count, &base, segment->base, bytes, false);
        add_extent(extents, &count, &residual, segment->residual, segment->count * sizeof(float),
                   true);
    }
    if (count <= FEW_EXTENTS)
        sort_few(extents, count);
    else
        qsort(extents, count, sizeof *extents, by_address);

    uintptr_t used_until = 0;
    uintptr_t written_until = 0;
    for (const struct extent *extent = extents; extent < extents + count; extent++) {
        if (extent->begin < (extent->written ? used_until : written_until))
            return true;
        used_until = LP_MAX(used_until, extent->end);
        if (extent->written)
            written_until = extent->end;
    }
    return false;
}

lpcoll_result lp_check_overlap(const struct lp_segment *segments, size_t segment_count)
{
    struct extent few[FEW_SEGMENTS * EXTENTS_PER_SEGMENT];
    struct extent *extents = few;
    if (segment_count > FEW_SEGMENTS)
        extents = lp_allocate(segment_count, EXTENTS_PER_SEGMENT * sizeof *extents);
    if (!extents)
        return LPCOLL_ERROR_SYSTEM;
    bool overlap = writes_overlap(segments, segment_count, extents);
    if (extents != few)
        free(extents);
    if (overlap)
        return lp_fail_argument("the arrays overlap: an output must be either its own input or "
                                "base, or apart from every other array of the call");
    return LPCOLL_SUCCESS;
}
