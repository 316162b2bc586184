/* The choice of kernels, made once per process. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/text.h"
#include "codec/kernels/kernels.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct lp_vector_path paths[3];
static size_t path_count;
static const struct lp_vector_path *chosen;
static char refused[64]; /* LPCOLL_VECTOR, if it names none of the paths */

static void offer(const char *name, const struct lp_kernels *kernels)
{
    paths[path_count++] = (struct lp_vector_path){name, kernels};
}

#ifdef __x86_64__
#include <cpuid.h>

/* Not every compiler's __builtin_cpu_supports knows it. */
static bool has_f16c(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

static void choose(void)
{
    offer("scalar", &lp_scalar_kernels);
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c())
        offer("avx2", &lp_avx2_kernels);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        offer("avx512", &lp_avx512_kernels);
#elif defined(__aarch64__)
    offer("neon", &lp_neon_kernels);
#endif
    chosen = &paths[path_count - 1];

    const char *wanted = getenv("LPCOLL_VECTOR");
    if (!wanted || lp_text_is(wanted, ""))
        return;
    for (size_t i = 0; i < path_count; i++) {
        if (lp_text_is(wanted, paths[i].name)) {
            chosen = &paths[i];
            return;
        }
    }
    snprintf(refused, sizeof refused, "%s", wanted);
}

const struct lp_vector_path *lp_vector_paths(size_t *count)
{
    pthread_once(&once, choose);
    *count = path_count;
    return paths;
}

const struct lp_kernels *lp_kernels(void)
{
    pthread_once(&once, choose);
    return chosen->kernels;
}

const char *lp_vector_path(void)
{
    pthread_once(&once, choose);
    return chosen->name;
}

lpcoll_result lp_kernels_check(void)
{
    pthread_once(&once, choose);
    if (!*refused)
        return LPCOLL_SUCCESS;
    char names[64];
    int length = 0;
    for (size_t i = 0; i < path_count; i++)
        length += snprintf(names + length, sizeof names - (size_t)length, "%s%s", i ? ", " : "",
                           paths[i].name);
    return lp_fail_argument("LPCOLL_VECTOR is '%s', which this processor cannot run; unset it, or "
                            "choose from: %s",
                            refused, names);
}
