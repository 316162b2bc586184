#include "kernels/emulator.h"

#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <sys/mman.h>

#include "cuda/kernels/catalog.h"
#include "cuda/kernels/memory.h"
#include "kernels/fibers.h"

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static enum emulator_order thread_order = EMULATOR_SHUFFLED;
static struct {
    const void *parameter;
    uint8_t *shared;
    unsigned block, blocks;
} launch;

/* ---- What entries.h asks for ---- */

#define KERNEL static
#define STAGE static __attribute__((noinline))

#define thread_index fiber_index
#define sync_block fiber_sync_block

static unsigned block_index(void)
{
    return launch.block;
}

static unsigned block_count(void)
{
    return launch.blocks;
}

static uint8_t *shared_memory(void)
{
    return launch.shared;
}

static uint8_t *global_memory(uint64_t address)
{
    return (uint8_t *)(uintptr_t)address;
}

/* It reads, so that AddressSanitizer checks the address. */
static void prefetch_line(uint64_t address)
{
    (void)*(volatile uint8_t *)global_memory(address);
}

static int32_t warp_read(int32_t value, unsigned lane)
{
    return fiber_warp_exchange(value)[lane];
}

static int32_t warp_sum(int32_t value)
{
    const int32_t *values = fiber_warp_exchange(value);
    int32_t sum = 0;
    for (int lane = 0; lane < LP_WARP; lane++)
        sum += values[lane];
    return sum;
}

static int32_t warp_max(int32_t value)
{
    const int32_t *values = fiber_warp_exchange(value);
    for (int lane = 0; lane < LP_WARP; lane++)
        value = LP_MAX(value, values[lane]);
    return value;
}

/* Beyond this range a GPU saturates and a processor does not, so the kernels must stay within. */
static int32_t to_truncated(float value)
{
    if (!(fabsf(value) < 0x1p31F))
        emulator_fail("a float does not fit an integer");
    return (int32_t)value;
}

static int32_t to_nearest(float value)
{
    return to_truncated(rintf(value));
}

/* A GPU's NaNs have all the bits of their magnitude set. */
static float widen_half(uint16_t half)
{
    float value = lp_from_float16(half);
    return value == value ? value : lp_float_from(LP_FLOAT_MAGNITUDE);
}

static uint16_t narrow_to_half(float value)
{
    return value == value ? lp_to_float16(value) : 0x7fff;
}

#include "cuda/kernels/entries.h"

/* ---- Launching ---- */

#define THREAD_OF(kernel, type)                                                                    \
    static void thread_of_##kernel(void)                                                           \
    {                                                                                              \
        kernel(*(const type *)launch.parameter);                                                   \
    }
THREAD_OF(lp_run_jobs, struct lp_job_list)
THREAD_OF(lp_copy_strided, struct lp_strided_copy)

static const struct kernel {
    const char *name;
    void (*thread)(void);
} kernels[] = {
    {"lp_run_jobs", thread_of_lp_run_jobs},
    {"lp_copy_strided", thread_of_lp_copy_strided},
};

static const struct kernel *kernel_named(const char *name)
{
    for (size_t i = 0; i < LP_LENGTH(kernels); i++) {
        if (strcmp(name, kernels[i].name) == 0)
            return &kernels[i];
    }
    return NULL;
}

bool emulator_has_kernel(const char *name)
{
    return kernel_named(name) != NULL;
}

/* Shared memory ends where pages begin that cannot be touched. */
static uint8_t *end_of_shared_memory(void)
{
    enum { HALF = 128 * 1024 };
    static_assert((int)HALF >= (int)LP_CUDA_MAX_SHARED_BYTES, "shared memory must fit");
    static uint8_t *start;
    if (!start) {
        start = mmap(NULL, 2 * HALF, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED || mprotect(start, HALF, PROT_READ | PROT_WRITE) != 0)
            emulator_fail("cannot map shared memory");
    }
    return start + HALF;
}

void emulator_launch(const char *name, unsigned blocks, size_t shared_bytes, const void *parameter)
{
    const struct kernel *kernel = kernel_named(name);
    if (!kernel)
        emulator_fail("there is no kernel of that name");
    if (shared_bytes > LP_CUDA_MAX_SHARED_BYTES)
        emulator_fail("some GPUs have less shared memory than that");
    pthread_mutex_lock(&turn);
    fenv_t callers_mode;
    fegetenv(&callers_mode);
    fesetenv(FE_DFL_ENV);
    launch.parameter = parameter;
    launch.shared = end_of_shared_memory() - lp_round_up(shared_bytes, 16);
    launch.blocks = blocks;
    for (unsigned i = 0; i < blocks; i++) {
        launch.block = thread_order == EMULATOR_ASCENDING ? i : blocks - 1 - i;
        /* A block finds whatever the last one left: here NaNs, or large finite values. */
        memset(launch.shared, thread_order == EMULATOR_DESCENDING ? 0x7e : 0xff, shared_bytes);
        fibers_run(kernel->thread, thread_order);
    }
    fesetenv(&callers_mode);
    pthread_mutex_unlock(&turn);
}

void emulator_set_order(enum emulator_order order)
{
    pthread_mutex_lock(&turn);
    thread_order = order;
    pthread_mutex_unlock(&turn);
}
