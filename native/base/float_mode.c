#include "base/float_mode.h"

#if defined(__x86_64__)

#include <xmmintrin.h>

uint64_t lp_float_mode_enter(void)
{
    enum { DEFAULT_MXCSR = 0x1f80, STATUS_FLAGS = 0x3f };
    unsigned callers_mode = _mm_getcsr();
    if ((callers_mode & ~(unsigned)STATUS_FLAGS) != DEFAULT_MXCSR)
        _mm_setcsr(DEFAULT_MXCSR);
    return callers_mode;
}

void lp_float_mode_leave(uint64_t callers_mode)
{
    if (_mm_getcsr() != callers_mode)
        _mm_setcsr((unsigned)callers_mode);
}

#elif defined(__aarch64__)

uint64_t lp_float_mode_enter(void)
{
    uint64_t callers_mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(callers_mode));
    if (callers_mode)
        __asm__ volatile("msr fpcr, xzr" : : : "memory");
    return callers_mode;
}

void lp_float_mode_leave(uint64_t callers_mode)
{
    if (callers_mode)
        __asm__ volatile("msr fpcr, %0" : : "r"(callers_mode) : "memory");
}

#else

#include <fenv.h>

/* Standard C controls the rounding direction, but knows no flush-to-zero mode. */
uint64_t lp_float_mode_enter(void)
{
    int callers_mode = fegetround();
    fesetround(FE_TONEAREST);
    return (uint64_t)callers_mode;
}

void lp_float_mode_leave(uint64_t callers_mode)
{
    fesetround((int)callers_mode);
}

#endif
