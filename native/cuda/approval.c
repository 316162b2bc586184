#include "cuda/approval.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/text.h"
#include "cuda/module.h"
#include "cuda/self_test.h"

static bool is_switched_off(void)
{
    const char *setting = getenv("LPCOLL_CUDA_KERNELS");
    return setting && lp_text_is(setting, "0");
}

static lpcoll_result test_codec(struct lp_stream_context *stream, const struct lp_codec *codec,
                                lpcoll_dtype value)
{
    struct lp_cuda_module *module = stream->device->module;
    uint64_t hash = lp_hash(codec->digest, value);
    for (unsigned i = 0; i < LP_MIN(module->passed_count, LP_CUDA_TESTS_KEPT); i++) {
        if (module->passed[i] == hash)
            return LPCOLL_SUCCESS;
    }
    LP_TRY(lp_cuda_module_load(module, stream->device->ordinal, stream->waiter->options));
    LP_TRY(lp_cuda_test_codec(stream, codec, value));
    module->passed[module->passed_count++ % LP_CUDA_TESTS_KEPT] = hash;
    return LPCOLL_SUCCESS;
}

static lpcoll_result test_copy(struct lp_stream_context *stream)
{
    struct lp_cuda_module *module = stream->device->module;
    if (module->copy_passed)
        return LPCOLL_SUCCESS;
    LP_TRY(lp_cuda_module_load(module, stream->device->ordinal, stream->waiter->options));
    LP_TRY(lp_cuda_test_copy(stream, module->strided_copy));
    module->copy_passed = true;
    return LPCOLL_SUCCESS;
}

static void reject(struct lp_cuda_module *module, const char *reason)
{
    snprintf(module->rejection, sizeof module->rejection, "%s", reason);
}

/* Locks the device's module. False if it is not to be used; unlock it in any case. */
static bool lock_module(struct lp_cuda_device *device)
{
    pthread_mutex_lock(&device->module_lock);
    if (!device->module && (device->module = calloc(1, sizeof *device->module)) &&
        is_switched_off())
        reject(device->module, "LPCOLL_CUDA_KERNELS is 0");
    return device->module && !device->module->rejection[0];
}

/* An interrupt or a lost peer ends a test, but says nothing about the kernels. */
static lpcoll_result unlock_module(struct lp_stream_context *stream, lpcoll_result test)
{
    struct lp_cuda_device *device = stream->device;
    bool rejects = test == LPCOLL_ERROR_SYSTEM && lp_error_last()->rank == LP_NO_RANK;
    if (rejects)
        reject(device->module, lpcoll_last_error());
    pthread_mutex_unlock(&device->module_lock);
    if (!rejects)
        return test;
    lp_log(stream->waiter->options, LPCOLL_LOG_WARNING,
           "the kernels are not used on GPU %d, so its arrays take a slower way, staged through "
           "the host, with the same results: %s",
           device->ordinal, lpcoll_last_error());
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_cuda_approve_codec(struct lp_stream_context *stream, const struct lp_codec *codec,
                                    lpcoll_dtype value, bool *approved)
{
    bool usable = lock_module(stream->device);
    lpcoll_result test = usable ? test_codec(stream, codec, value) : LPCOLL_SUCCESS;
    *approved = usable && test == LPCOLL_SUCCESS;
    return unlock_module(stream, test);
}

lpcoll_result lp_cuda_approve_copy(struct lp_stream_context *stream, lp_cu_function *kernel)
{
    bool usable = lock_module(stream->device);
    lpcoll_result test = usable ? test_copy(stream) : LPCOLL_SUCCESS;
    *kernel = usable && test == LPCOLL_SUCCESS ? stream->device->module->strided_copy : NULL;
    return unlock_module(stream, test);
}

const char *lp_cuda_rejection(const struct lp_cuda_device *device)
{
    return device->module ? device->module->rejection : "the host has no memory left";
}
