/* A device's kernels: loaded at first use, and used only once they have given the CPU's bytes. */
#ifndef LP_CUDA_MODULE_H
#define LP_CUDA_MODULE_H

#include "cuda/kernels/catalog.h"
#include "cuda/stream.h"

enum { LP_CUDA_TESTS_KEPT = 256 };

struct lp_cuda_module {
    lp_cu_function codec_kernels[LP_CUDA_MAX_KERNELS];
    lp_cu_function strided_copy; /* the last to be loaded */
    bool copy_passed;
    bool rejected;                       /* for the rest of the process's life */
    uint64_t passed[LP_CUDA_TESTS_KEPT]; /* hashes of a codec and a dtype */
    unsigned passed_count;
};

/* The codec is one that the kernels serve. A rejection is of all kernels, and is logged once. */
lpcoll_result lp_cuda_approve_codec(struct lp_stream_context *stream, const struct lp_codec *codec,
                                    lpcoll_dtype value, bool *approved);

/* Likewise for the kernel that copies strided arrays; NULL if it is not approved. */
lpcoll_result lp_cuda_approve_copy(struct lp_stream_context *stream, lp_cu_function *kernel);

#endif
