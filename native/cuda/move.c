#include "cuda/move.h"

#include "cuda/kernels/job.h"

/* ---- Strided arrays, without the kernel ---- */

/* The driver's queue is finite, and a thread that finds it full waits beyond any deadline. */
enum { COPIES_BETWEEN_WAITS = 256 };

/* A strided array as stacks of rows, which is the most that one of the driver's copies takes. */
struct stacking {
    size_t row_bytes;
    int axes;       /* those outside a row */
    int stack_axis; /* one of them, or -1 if each row is alone */
    int64_t dense_strides[LP_CUDA_MAX_AXES];
    unsigned copies;
};

static struct stacking stack(const struct lp_cuda_move *move)
{
    struct stacking stacking = {move->item_bytes, move->axes, .stack_axis = -1};
    if (move->strides[move->axes - 1] == (int64_t)move->item_bytes)
        stacking.row_bytes *= (size_t)move->shape[--stacking.axes];
    int64_t stride = (int64_t)stacking.row_bytes;
    for (int axis = stacking.axes - 1; axis >= 0; axis--) {
        stacking.dense_strides[axis] = stride;
        stride *= move->shape[axis];
        if (move->strides[axis] >= (int64_t)stacking.row_bytes &&
            (stacking.stack_axis < 0 || move->shape[axis] > move->shape[stacking.stack_axis]))
            stacking.stack_axis = axis;
    }
    return stacking;
}

static lpcoll_result count_copy(struct lp_stream_context *stream, struct stacking *stacking,
                                lp_cu_status status)
{
    LP_TRY(lp_cu_check(status, "copy a strided array"));
    return ++stacking->copies % COPIES_BETWEEN_WAITS ? LPCOLL_SUCCESS : lp_stream_finish(stream);
}

static lpcoll_result copy_stack(struct lp_stream_context *stream, const struct lp_cuda_move *move,
                                struct stacking *stacking, const char *dense, const char *strided)
{
    int axis = stacking->stack_axis;
    struct lp_cu_rows ends[] = {
        {.memory_type = LP_CU_MEMORYTYPE_UNIFIED,
         .address = lp_cu_address_of(dense),
         .pitch = axis < 0 ? 0 : (size_t)stacking->dense_strides[axis]},
        {.memory_type = LP_CU_MEMORYTYPE_UNIFIED,
         .address = lp_cu_address_of(strided),
         .pitch = axis < 0 ? 0 : (size_t)move->strides[axis]},
    };
    bool gathers = move->motion == LP_CUDA_GATHER;
    struct lp_cu_copy_2d copy = {ends[gathers], ends[!gathers], stacking->row_bytes,
                                 axis < 0 ? 1 : (size_t)move->shape[axis]};
    if (copy.rows > 1) {
        lp_cu_status status = lp_cu.copy_2d(&copy, stream->handle);
        if (status != LP_CUDA_ERROR_INVALID_VALUE) /* a driver may refuse any pitch */
            return count_copy(stream, stacking, status);
    }
    for (size_t row = 0; row < copy.rows; row++)
        LP_TRY(count_copy(stream, stacking,
                          lp_cu.copy(copy.to.address + row * copy.to.pitch,
                                     copy.from.address + row * copy.from.pitch, copy.row_bytes,
                                     stream->handle)));
    return LPCOLL_SUCCESS;
}

static lpcoll_result copy_by_rows(struct lp_stream_context *stream, const struct lp_cuda_move *move)
{
    struct stacking stacking = stack(move);
    size_t stacks = move->bytes / stacking.row_bytes;
    if (stacking.stack_axis >= 0)
        stacks /= (size_t)move->shape[stacking.stack_axis];
    for (size_t i = 0; i < stacks; i++) {
        const char *dense = move->dense;
        const char *strided = move->other;
        int64_t rest = (int64_t)i;
        for (int axis = stacking.axes - 1; axis >= 0; axis--) {
            if (axis == stacking.stack_axis)
                continue;
            dense += rest % move->shape[axis] * stacking.dense_strides[axis];
            strided += rest % move->shape[axis] * move->strides[axis];
            rest /= move->shape[axis];
        }
        LP_TRY(copy_stack(stream, move, &stacking, dense, strided));
    }
    return LPCOLL_SUCCESS;
}

/* ---- Moves ---- */

static lpcoll_result copy_by_kernel(struct lp_stream_context *stream, lp_cu_function kernel,
                                    const struct lp_cuda_move *move)
{
    enum { MOST_BLOCKS = 1024 }; /* enough to fill any card; each then takes several items */
    bool gathers = move->motion == LP_CUDA_GATHER;
    struct lp_strided_copy copy = {
        .to = lp_cu_address_of(gathers ? move->dense : move->other),
        .from = lp_cu_address_of(gathers ? move->other : move->dense),
        .count = move->bytes / move->item_bytes,
        .item_bytes = (uint32_t)move->item_bytes,
        .dimensions = (uint32_t)move->axes,
    };
    int64_t dense_stride = (int64_t)move->item_bytes;
    for (int axis = move->axes - 1; axis >= 0; axis--) {
        copy.shape[axis] = (uint64_t)move->shape[axis];
        copy.to_strides[axis] = gathers ? dense_stride : move->strides[axis];
        copy.from_strides[axis] = gathers ? move->strides[axis] : dense_stride;
        dense_stride *= move->shape[axis];
    }
    unsigned blocks = (unsigned)LP_MIN(lp_divide_up(copy.count, LP_JOB_THREADS), MOST_BLOCKS);
    void *parameters[] = {&copy};
    return lp_cu_check(lp_cu.launch(kernel, blocks, 1, 1, LP_JOB_THREADS, 1, 1, 0, stream->handle,
                                    parameters, NULL),
                       "launch a kernel");
}

bool lp_cuda_move_suits_kernel(const struct lp_cuda_move *move)
{
    if (move->motion != LP_CUDA_GATHER && move->motion != LP_CUDA_SCATTER)
        return false;
    bool is_one_row = move->axes == 1 && move->strides[0] == (int64_t)move->item_bytes;
    return !is_one_row && move->axes <= LP_MAX_DIMENSIONS;
}

lpcoll_result lp_cuda_move(struct lp_stream_context *stream, const struct lp_cuda_move *move,
                           lp_cu_function kernel)
{
    switch (move->motion) {
    case LP_CUDA_CLEAR:
        return lp_cu_check(
            lp_cu.fill(lp_cu_address_of(move->dense), 0, move->bytes, stream->handle),
            "clear a residual");
    case LP_CUDA_UPLOAD:
        return lp_stream_upload(stream, move->dense, move->other, move->bytes);
    case LP_CUDA_DOWNLOAD:
        return lp_stream_download(stream, move->other, move->dense, move->bytes);
    default:
        return kernel ? copy_by_kernel(stream, kernel, move) : copy_by_rows(stream, move);
    }
}
