/* Copies of strided arrays to dense ones and back, and of residuals to the device. */
#ifndef LP_CUDA_MOVE_H
#define LP_CUDA_MOVE_H

#include "cuda/stream.h"

#define LP_CUDA_MAX_AXES 64

enum lp_cuda_motion {
    LP_CUDA_CLEAR,    /* dense = 0 */
    LP_CUDA_UPLOAD,   /* dense = other, which is dense and on the host */
    LP_CUDA_DOWNLOAD, /* the reverse */
    LP_CUDA_GATHER,   /* dense = other, which is strided, and on the device or pinned */
    LP_CUDA_SCATTER,  /* the reverse */
};

struct lp_cuda_move {
    enum lp_cuda_motion motion;
    char *dense, *other;
    size_t bytes; /* not 0 */

    /* Of a strided array. Its items have 1, 2, 4, 8 or 16 bytes, to which both arrays are aligned.
     * Strides count bytes, and there is at least one axis. */
    size_t item_bytes;
    int axes;
    int64_t shape[LP_CUDA_MAX_AXES], strides[LP_CUDA_MAX_AXES];
};

bool lp_cuda_move_suits_kernel(const struct lp_cuda_move *move);

/* `kernel` copies strided arrays, or is NULL. Only a download is sure to be complete on return. */
lpcoll_result lp_cuda_move(struct lp_stream_context *stream, const struct lp_cuda_move *move,
                           lp_cu_function kernel);

#endif
