/* libcuda, opened at run time so that lpcoll works on hosts without it. */
#ifndef LP_CUDA_DRIVER_H
#define LP_CUDA_DRIVER_H

#include <stdint.h>

#include "base/error.h"
#include "cuda/abi.h"

struct lp_cu_driver {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): they are parts of a declaration */
#define LP_CU_MEMBER(member, symbol, parameters) lp_cu_status(*member) parameters;
    LP_CU_FUNCTIONS(LP_CU_MEMBER)
#undef LP_CU_MEMBER
};

/* Valid once lp_cu_load() has succeeded. The library is never unloaded. */
extern struct lp_cu_driver lp_cu;

/* Also initializes the driver. */
lpcoll_result lp_cu_load(void);

/* Puts a failure into words. `action` completes "CUDA cannot". */
lpcoll_result lp_cu_check(lp_cu_status status, const char *action);

/* Each makes one in the current context, unless it is there already. None is ever given back. */
lpcoll_result lp_cu_need_stream(lp_cu_stream *stream);
lpcoll_result lp_cu_need_event(lp_cu_event *event);
lpcoll_result lp_cu_need_pinned(char **memory, size_t bytes);

/* The host and its devices share one address space, pinned memory included. */
static inline lp_cu_address lp_cu_address_of(const void *memory)
{
    return (uintptr_t)memory;
}

#endif
