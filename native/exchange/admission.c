#include "exchange/admission.h"

#include "base/dtype.h"
#include "codec/family.h"
#include "cuda/approval.h"
#include "cuda/jobs.h"
#include "exchange/exchanger.h"
#include "exchange/pinned.h"

lpcoll_result lp_exchange_check(const struct lp_call *call, const struct lp_segment *segment,
                                int device)
{
    const struct lp_codec *codec = &segment->codec;
    if (codec->family->sparsifies)
        return lp_fail_argument("codec %s needs every rank to add all ranks' selections, and a "
                                "process group's calls would sparsify their sum again",
                                codec->name);
    if (codec->family->tile->expected_bytes)
        return lp_fail_argument("the size of codec %s depends on the values, and a process group "
                                "must know it beforehand",
                                codec->name);
    if (codec->prepass)
        return lp_fail_argument("codec %s needs a pre-pass, in which the ranks agree on a scale",
                                codec->name);
    if (device != LP_EXCHANGE_HOST && !lp_jobs_serve(call, segment))
        return lp_fail_argument("no GPU kernel serves codec %s on %s with op %s", codec->name,
                                lp_dtype_info(segment->dtype)->name, lp_op_name(call->spec.op));
    return LPCOLL_SUCCESS;
}

static lpcoll_result test_kernels(struct lp_cuda_device *device, const struct lp_segment *segment,
                                  const lpcoll_options *options)
{
    struct lp_waiter waiter = lp_cuda_lone_waiter(options);
    struct lp_stream_context *stream = NULL;
    bool approved = false;
    LP_TRY(lp_stream_borrow(device, &waiter, &stream));
    lpcoll_result result =
        lp_cuda_approve_codec(stream, &segment->codec, segment->value, &approved);
    lp_stream_return(stream);
    LP_TRY(result);
    if (!approved)
        return lp_fail_argument("the kernels are not used on GPU %d: %s", device->ordinal,
                                lp_cuda_rejection(device));
    return lp_pinned_prepare(device);
}

static lpcoll_result prepare_gpu(int ordinal, const struct lp_segment *segment,
                                 const lpcoll_options *options)
{
    struct lp_cuda_device *device = NULL;
    LP_TRY(lp_cuda_device_open(ordinal, &device));
    LP_TRY(lp_cuda_enter(device));
    lpcoll_result result = test_kernels(device, segment, options);
    lp_cuda_leave();
    return result;
}

lpcoll_result lp_exchange_admit(const char *codec, lpcoll_dtype dtype, int device,
                                const lpcoll_options *options)
{
    lpcoll_array array = {.dtype = dtype, .codec = codec};
    struct lp_arguments arguments = {LP_ALLREDUCE, &array, 1, .op = LPCOLL_SUM};
    struct lp_context context = {0, &(struct lp_topology){.size = 1}, .algorithm = &lp_direct};
    struct lp_call call;
    struct lp_segment segment;
    LP_TRY(lp_call_init(&call, &segment, &arguments, &context));
    LP_TRY(lp_exchange_check(&call, &segment, device));
    return device == LP_EXCHANGE_HOST ? LPCOLL_SUCCESS : prepare_gpu(device, &segment, options);
}
