#include "cuda/quantize.h"

#include "codec/array.h"
#include "cuda/approval.h"
#include "cuda/jobs.h"
#include "cuda/kernels/catalog.h"

enum { MOST_JOBS = LP_CUDA_COPY_SLOT_BYTES / sizeof(struct lp_job) };

static lpcoll_result round_tiles(struct lp_stream_context *stream,
                                 const struct lp_array_coder *coder, const char *input,
                                 const char *output)
{
    enum lp_job_form form = lp_job_form_of(coder->dtype->value);
    for (size_t first = 0; first < coder->tiles; first += MOST_JOBS) {
        struct lp_cuda_slot *slot = NULL;
        LP_TRY(lp_slot_take(stream, &stream->copies, &slot));
        size_t count = LP_MIN(coder->tiles - first, (size_t)MOST_JOBS);
        struct lp_job_table table = lp_job_table_in(slot->memory, count);
        for (size_t tile = first; tile < first + count; tile++) {
            struct lp_job job = {
                .count = (uint16_t)lp_array_tile_values(coder, tile),
                .flags = LP_JOB_ENCODES | LP_JOB_FINISHES,
                .dealing = lp_array_dealing(coder, tile),
                .input = lp_cu_address_of(input),
                .input_form = form,
                .key = tile,
                .output = lp_cu_address_of(output),
                .output_form = form,
            };
            lp_jobs_add(&table, job, &coder->codec, NULL);
        }
        LP_TRY(
            lp_jobs_launch(stream->device, stream->handle, &table, lp_cu_address_of(table.jobs)));
        LP_TRY(lp_slot_mark(stream, slot));
        lp_slot_release(slot);
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_cuda_quantize(struct lp_device_op *device_op, const lpcoll_options *options,
                               const void *input, void *output, uint64_t count, lpcoll_dtype dtype,
                               const char *codec, bool *done)
{
    struct lp_array_coder coder;
    *done = false;
    LP_TRY(lp_array_describe(&coder, count, dtype, codec));
    if (!coder.codec.coded || !lp_cuda_serves(&coder.codec, coder.dtype->value))
        return LPCOLL_SUCCESS;
    if (coder.codec.uses_array_peak && coder.tiles > 1) /* a job sees only its tile */
        return LPCOLL_SUCCESS;
    struct lp_waiter waiter = lp_cuda_lone_waiter(options);
    lpcoll_result result = lp_device_op_begin(device_op, &waiter);
    if (result == LPCOLL_SUCCESS)
        result = lp_cuda_approve_codec(device_op->stream, &coder.codec, coder.dtype->value, done);
    if (result == LPCOLL_SUCCESS && *done)
        result = round_tiles(device_op->stream, &coder, input, output);
    if (result == LPCOLL_SUCCESS)
        result = lp_device_op_finish(device_op);
    lp_device_op_end(device_op);
    return result;
}
