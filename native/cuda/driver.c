#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "base/symbols.h"
#include "base/util.h"

struct lp_cu_driver lp_cu;

#define FUNCTION(member, symbol, parameters) {#symbol, &lp_cu.member},

static const struct lp_symbol functions[] = {LP_CU_FUNCTIONS(FUNCTION)};

static struct lp_error outcome;

static lpcoll_result load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "cannot load the CUDA driver (%s); install NVIDIA's driver, or give the "
                       "container its GPUs",
                       dlerror());
    const char *missing = lp_symbols_bind(library, functions, LP_LENGTH(functions));
    if (missing)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "this CUDA driver has no %s; install one for CUDA 11.2 or later", missing);
    return lp_cu_check(lp_cu.init(0), "start");
}

static void load_and_remember(void)
{
    if (load() != LPCOLL_SUCCESS)
        outcome = *lp_error_last();
}

lpcoll_result lp_cu_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_and_remember);
    return outcome.code == LPCOLL_SUCCESS ? LPCOLL_SUCCESS : lp_error_raise(&outcome);
}

static const char *advice_for(lp_cu_status status)
{
    switch (status) {
    case LP_CUDA_ERROR_NOT_INITIALIZED:
        return "; CUDA does not work in the child of a fork, so spawn the ranks";
    case LP_CUDA_ERROR_NO_DEVICE:
        return "; check CUDA_VISIBLE_DEVICES";
    case LP_CUDA_ERROR_ILLEGAL_ADDRESS:
    case LP_CUDA_ERROR_ASSERT:
        return "; any kernel of this process may be the cause, and CUDA_LAUNCH_BLOCKING=1 shows "
               "which";
    default:
        return "";
    }
}

lpcoll_result lp_cu_check(lp_cu_status status, const char *action)
{
    if (status == LP_CUDA_SUCCESS)
        return LPCOLL_SUCCESS;
    const char *name = NULL;
    const char *text = NULL;
    if (lp_cu.error_name(status, &name) != LP_CUDA_SUCCESS ||
        lp_cu.error_text(status, &text) != LP_CUDA_SUCCESS)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "CUDA cannot %s: error %u", action, status);
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "CUDA cannot %s: %s (%s)%s", action, text, name,
                   advice_for(status));
}

lpcoll_result lp_cu_need_stream(lp_cu_stream *stream)
{
    /* The driver clamps this to its highest priority: other ranks are waiting for this work. */
    enum { URGENT = -100 };
    if (*stream)
        return LPCOLL_SUCCESS;
    return lp_cu_check(lp_cu.stream_create(stream, LP_CU_STREAM_NON_BLOCKING, URGENT),
                       "create a stream");
}

lpcoll_result lp_cu_need_event(lp_cu_event *event)
{
    if (*event)
        return LPCOLL_SUCCESS;
    return lp_cu_check(lp_cu.event_create(event, LP_CU_EVENT_DISABLE_TIMING), "create an event");
}

lpcoll_result lp_cu_need_pinned(char **memory, size_t bytes)
{
    void *pinned = *memory;
    if (!pinned)
        LP_TRY(lp_cu_check(lp_cu.allocate_pinned(&pinned, bytes, LP_CU_MEMHOSTALLOC_DEVICEMAP),
                           "allocate pinned host memory"));
    *memory = pinned;
    return LPCOLL_SUCCESS;
}
