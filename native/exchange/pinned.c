#include "exchange/pinned.h"

#include <stdlib.h>

#include "base/fd.h"
#include "base/util.h"
#include "cuda/wait.h"

/* The first holds the jobs for about 200 million values. */
enum { FIRST_SLAB_BYTES = 4 << 20, LARGEST_SLAB_BYTES = 32 << 20, PAGE_BYTES = 4096 };

static struct pool {
    TAILQ_HEAD(, lp_pinned_block) idle; /* those that are not busy, then the others by age */
    char *spare;                        /* the rest of the latest slab */
    size_t spare_bytes, pinned_bytes;
} pools[LP_CUDA_MOST_DEVICES];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Slabs grow with the pool, so that it soon has all that a program needs. */
static lpcoll_result reserve(struct pool *pool, size_t bytes)
{
    if (pool->spare_bytes >= bytes)
        return LPCOLL_SUCCESS;
    if (pool->pinned_bytes == 0)
        TAILQ_INIT(&pool->idle);
    size_t usual = LP_MIN(LP_MAX(pool->pinned_bytes, FIRST_SLAB_BYTES), LARGEST_SLAB_BYTES);
    size_t slab_bytes = LP_MAX(usual, bytes);
    char *slab = NULL;
    LP_TRY(lp_cu_need_pinned(&slab, slab_bytes));
    pool->spare = slab;
    pool->spare_bytes = slab_bytes;
    pool->pinned_bytes += slab_bytes;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_pinned_prepare(const struct lp_cuda_device *device)
{
    struct pool *pool = &pools[device->ordinal];
    pthread_mutex_lock(&lock);
    lpcoll_result result = pool->pinned_bytes ? LPCOLL_SUCCESS : reserve(pool, FIRST_SLAB_BYTES);
    pthread_mutex_unlock(&lock);
    return result;
}

static lpcoll_result carve(const struct lp_cuda_device *device, size_t bytes,
                           struct lp_pinned_block **block)
{
    struct pool *pool = &pools[device->ordinal];
    LP_TRY(reserve(pool, bytes));
    struct lp_pinned_block *made = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    *made = (struct lp_pinned_block){.device = device, .memory = pool->spare, .bytes = bytes};
    lpcoll_result result = lp_cu_need_event(&made->event);
    if (result != LPCOLL_SUCCESS) {
        free(made);
        return result;
    }
    pool->spare += bytes;
    pool->spare_bytes -= bytes;
    *block = made;
    return LPCOLL_SUCCESS;
}

/* LPCOLL_PENDING if no block is both free and of about that size. */
static lpcoll_result reuse(struct pool *pool, size_t bytes, struct lp_pinned_block **block)
{
    struct lp_pinned_block *idle = NULL;
    TAILQ_FOREACH (idle, &pool->idle, link) {
        bool fits = idle->bytes >= bytes && idle->bytes <= 2 * bytes;
        lpcoll_result result = fits ? lp_pinned_test(idle) : LPCOLL_PENDING;
        if (result == LPCOLL_PENDING)
            continue;
        LP_TRY(result);
        TAILQ_REMOVE(&pool->idle, idle, link);
        *block = idle;
        return LPCOLL_SUCCESS;
    }
    return LPCOLL_PENDING;
}

lpcoll_result lp_pinned_borrow(const struct lp_cuda_device *device, size_t bytes,
                               struct lp_pinned_block **block)
{
    bytes = lp_round_up(LP_MAX(bytes, 1), PAGE_BYTES);
    pthread_mutex_lock(&lock);
    lpcoll_result result = reuse(&pools[device->ordinal], bytes, block);
    if (result == LPCOLL_PENDING)
        result = carve(device, bytes, block);
    pthread_mutex_unlock(&lock);
    return result;
}

lpcoll_result lp_pinned_mark(struct lp_pinned_block *block, lp_cu_stream stream)
{
    lp_cu_status status = lp_cu.event_record(block->event, stream);
    block->is_busy = true;
    block->is_lost |= status != LP_CUDA_SUCCESS;
    return lp_cu_check(status, "record an event on the caller's stream");
}

lpcoll_result lp_pinned_test(struct lp_pinned_block *block)
{
    if (block->is_busy)
        LP_TRY(lp_cuda_test_event(block->event));
    block->is_busy = false;
    return LPCOLL_SUCCESS;
}

void lp_pinned_return(struct lp_pinned_block *block)
{
    if (block->is_lost || block->device->fork_generation != lp_fork_generation()) {
        free(block);
        return;
    }
    struct pool *pool = &pools[block->device->ordinal];
    pthread_mutex_lock(&lock);
    if (block->is_busy)
        TAILQ_INSERT_TAIL(&pool->idle, block, link);
    else
        TAILQ_INSERT_HEAD(&pool->idle, block, link);
    pthread_mutex_unlock(&lock);
}
