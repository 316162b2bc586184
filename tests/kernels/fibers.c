#include "kernels/fibers.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "cuda/kernels/memory.h"

/* AddressSanitizer must be told of each change of stack. Without it these are NULL. */
// NOLINTBEGIN
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **, const void *, size_t);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *, const void **, size_t *);
// NOLINTEND

/* Unlike swapcontext(), a jump makes no system call. AddressSanitizer makes the C library's jumps
 * ten times slower, but Clang has its own only for some processors. */
#ifdef __x86_64__
#define SAVE(registers) __builtin_setjmp((void **)(registers))
#define RESTORE(registers) __builtin_longjmp((void **)(registers), 1)
#else
#define SAVE(registers) _setjmp(registers)
#define RESTORE(registers) _longjmp(registers, 1)
#endif
#define UNSANITIZED __attribute__((noinline, no_sanitize("address", "thread")))

enum { STACK_BYTES = 128 * 1024 };
enum stop { AT_WARP, AT_BARRIER, AT_END };

struct context {
    jmp_buf registers;
    const void *stack;
    size_t stack_bytes;
    void *fake_stack;
    enum stop stop;
};

static struct context scheduler, fibers[LP_JOB_THREADS];
static unsigned running;
static void (*body)(void);
static int32_t offered[LP_WARP], exchanged[LP_WARP];

void emulator_fail(const char *why)
{
    fprintf(stderr, "emulated kernel: %s\n", why);
    abort();
}

static void depart(struct context *from, const struct context *to)
{
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&from->fake_stack, to->stack, to->stack_bytes);
}

static void arrive(const struct context *here, struct context *from)
{
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(here->fake_stack, &from->stack, &from->stack_bytes);
}

static UNSANITIZED void jump(struct context *from, struct context *to)
{
    depart(from, to);
    RESTORE(to->registers);
}

static UNSANITIZED void change(struct context *from, struct context *to)
{
    if (SAVE(from->registers) == 0)
        jump(from, to);
    arrive(from, to);
}

static void wait_at(enum stop stop)
{
    fibers[running].stop = stop;
    change(&fibers[running], &scheduler);
}

static void fiber_main(void)
{
    arrive(&fibers[running], &scheduler);
    for (;;) {
        wait_at(AT_END);
        body();
    }
}

static void create_fiber(struct context *fiber)
{
    void *stack =
        mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucontext_t start;
    if (stack == MAP_FAILED || getcontext(&start) != 0)
        emulator_fail("cannot create a fiber");
    fiber->stack = start.uc_stack.ss_sp = stack;
    fiber->stack_bytes = start.uc_stack.ss_size = STACK_BYTES;
    start.uc_link = NULL;
    makecontext(&start, fiber_main, 0);
    if (SAVE(scheduler.registers) == 0) {
        depart(&scheduler, fiber);
        setcontext(&start);
    }
    arrive(&scheduler, fiber);
}

/* Turn i goes to (first + i * stride) modulo a power of two. */
struct turns {
    unsigned first, stride;
};

static struct turns turns_in(enum emulator_order order)
{
    static uint64_t draws;
    if (order == EMULATOR_SHUFFLED) {
        uint64_t random = lp_hash(0, draws++);
        return (struct turns){(unsigned)random, (unsigned)(random >> 32) | 1};
    }
    return order == EMULATOR_ASCENDING ? (struct turns){0, 1} : (struct turns){~0U, ~0U};
}

/* Up to the next barrier, or the end. */
static enum stop run_warp(unsigned warp, enum emulator_order order)
{
    const struct context *lanes = &fibers[warp * LP_WARP];
    do {
        struct turns turns = turns_in(order);
        for (unsigned i = 0; i < LP_WARP; i++) {
            running = warp * LP_WARP + (turns.first + i * turns.stride) % LP_WARP;
            change(&scheduler, &fibers[running]);
        }
        for (unsigned lane = 0; lane < LP_WARP; lane++) {
            if (lanes[lane].stop != lanes[0].stop)
                emulator_fail("the lanes of a warp wait for different things");
            exchanged[lane] = offered[lane];
        }
    } while (lanes[0].stop == AT_WARP);
    return lanes[0].stop;
}

void fibers_run(void (*thread)(void), enum emulator_order order)
{
    for (running = 0; running < LP_JOB_THREADS; running++) {
        if (!fibers[running].stack)
            create_fiber(&fibers[running]);
    }
    body = thread;
    unsigned ended = 0;
    while (ended == 0) {
        struct turns turns = turns_in(order);
        for (unsigned i = 0; i < LP_WARPS; i++)
            ended += run_warp((turns.first + i * turns.stride) % LP_WARPS, order) == AT_END;
    }
    if (ended < LP_WARPS)
        emulator_fail("some warps ended while others wait at a barrier");
}

unsigned fiber_index(void)
{
    return running;
}

void fiber_sync_block(void)
{
    wait_at(AT_BARRIER);
}

const int32_t *fiber_warp_exchange(int32_t value)
{
    offered[running % LP_WARP] = value;
    wait_at(AT_WARP);
    return exchanged;
}
