#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/util.h"

enum { LEAST_BYTES = 4 << 20 };

void lp_prefer_huge_pages(void *memory, size_t bytes)
{
    if (bytes < LEAST_BYTES)
        return;
    size_t skipped = lp_round_up((uintptr_t)memory, (size_t)getpagesize()) - (uintptr_t)memory;
    madvise((char *)memory + skipped, bytes - skipped, MADV_HUGEPAGE);
}
