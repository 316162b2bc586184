#include "cuda/quantize.h"

#include "codec/array.h"
#include "cuda/approval.h"
#include "cuda/offload.h"

struct launch {
    struct lp_job jobs[LP_MOST_TILES_PER_PIECE];
    struct lp_job_report reports[LP_MOST_TILES_PER_PIECE];
};

_Static_assert(sizeof(struct launch) <= LP_CUDA_LAUNCH_SLOT_BYTES, "a slot holds a launch");

/* Nobody wants the payloads, so each launch writes them over those of the one before. */
static lpcoll_result round_tiles(struct lp_stream_context *stream,
                                 const struct lp_array_coder *coder,
                                 const struct lp_cuda_kernel *kernel, const char *input,
                                 const char *output)
{
    size_t tile_bytes = LP_TILE_VALUES * lp_dtype_info(coder->dtype->value)->size;
    size_t room = lp_round_up(lp_codec_bound(&coder->codec, LPCOLL_FLOAT32, LP_TILE_VALUES), 16);
    size_t most = LP_MIN(LP_ACCUMULATOR_BYTES / room, (size_t)LP_MOST_TILES_PER_PIECE);
    for (size_t first = 0; first < coder->tiles; first += most) {
        struct lp_cuda_slot *slot = NULL;
        LP_TRY(lp_slot_take(stream, &stream->launches, &slot));
        struct launch *launch = (struct launch *)slot->memory;
        size_t count = LP_MIN(coder->tiles - first, most);
        for (size_t tile = first; tile < first + count; tile++)
            launch->jobs[tile - first] = (struct lp_job){
                .count = (uint32_t)LP_MIN(coder->values - tile * LP_TILE_VALUES, LP_TILE_VALUES),
                .input = lp_cu_address_of(input + tile * tile_bytes),
                .input_form = lp_job_form_of(coder->dtype->value),
                .produced = stream->sums + (tile - first) * room,
                .produced_form = LP_FORM_CODED,
                .produced_key = tile,
                .output = lp_cu_address_of(output + tile * tile_bytes),
                .output_form = lp_job_form_of(coder->dtype->value),
            };
        LP_TRY(lp_offload_start_jobs(stream, kernel, launch->jobs, launch->reports, count));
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
    struct lp_cuda_kernel kernel;
    *done = false;
    LP_TRY(lp_array_describe(&coder, count, dtype, codec));
    if (!lp_cuda_kernel_for(&coder.codec, coder.dtype->value, &kernel))
        return LPCOLL_SUCCESS;
    struct lp_waiter waiter = lp_cuda_lone_waiter(options);
    lpcoll_result result = lp_device_op_begin(device_op, &waiter);
    if (result == LPCOLL_SUCCESS)
        result = lp_cuda_approve_codec(device_op->stream, &coder.codec, coder.dtype->value, done);
    if (result == LPCOLL_SUCCESS && *done)
        result = round_tiles(device_op->stream, &coder, &kernel, input, output);
    if (result == LPCOLL_SUCCESS)
        result = lp_device_op_finish(device_op);
    lp_device_op_end(device_op);
    return result;
}
