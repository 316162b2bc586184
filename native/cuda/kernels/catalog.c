#include "cuda/kernels/catalog.h"

#include "codec/family.h"
#include "cuda/kernels/memory.h"

#ifdef LP_CUDA_FATBIN

__asm__(".pushsection .rodata\n"
        ".globl lp_cuda_fatbin, lp_cuda_ptx\n"
        ".hidden lp_cuda_fatbin, lp_cuda_ptx\n"
        ".balign 64\n"
        "lp_cuda_fatbin: .incbin \"" LP_CUDA_FATBIN "\"\n"
        ".balign 64\n"
        "lp_cuda_ptx: .incbin \"" LP_CUDA_PTX "\"\n"
        ".byte 0\n"
        ".popsection");
extern const char lp_cuda_fatbin[] __attribute__((visibility("hidden")));
extern const char lp_cuda_ptx[] __attribute__((visibility("hidden")));

const struct lp_cuda_image *lp_cuda_image(void)
{
    static const struct lp_cuda_image image = {lp_cuda_fatbin, lp_cuda_ptx, LP_CUDA_RELEASE,
                                               LP_CUDA_ARCHITECTURES};
    return lp_cuda_ptx[0] ? &image : NULL; /* it is empty if nvcc failed */
}

#else

const struct lp_cuda_image *lp_cuda_image(void)
{
    return NULL;
}

#endif

/* The kernel makes one pass over float32 values, with no pre-pass. */
bool lp_cuda_serves(const struct lp_codec *codec, lpcoll_dtype value)
{
    if (value != LPCOLL_FLOAT32 && value != LPCOLL_FLOAT16 && value != LPCOLL_BFLOAT16)
        return false;
    return !codec->coded ||
           (codec->family->gpu_family != LP_GPU_NONE && !codec->refine && !codec->prepass &&
            codec->width <= LP_CUDA_MAX_WIDTH && codec->block <= LP_CUDA_MAX_BLOCK);
}

uint32_t lp_cuda_describe_codec(const struct lp_codec *codec, struct lp_job_codec *described)
{
    *described = (struct lp_job_codec){0};
    if (!codec->coded)
        return sizeof(struct lp_block_memory);

    size_t bound = lp_codec_bound(codec, LPCOLL_FLOAT32, LP_TILE_VALUES);
    bool is_adaptive = codec->family->gpu_family == LP_GPU_ADAPTIVE; /* a plan, and no scales */
    size_t codes = is_adaptive ? lp_round_up(bound, 16) : LP_TILE_VALUES / 8 * (size_t)codec->width;
    size_t rest = is_adaptive ? sizeof(struct lp_adaptive_memory) : lp_round_up(bound - codes, 16);
    *described = (struct lp_job_codec){.bits = codec->bits,
                                       .most_bits = LP_MAX(codec->bits, codec->result_bits),
                                       .seed = codec->seed,
                                       .code_capacity = codes,
                                       .family = codec->family->gpu_family,
                                       .block_shift = __builtin_ctz(codec->block),
                                       .width = codec->width,
                                       .mantissa_bits = codec->mantissa_bits,
                                       .scaling = codec->scaling,
                                       .rounding = codec->rounding,
                                       .bias = codec->bias,
                                       .log2_terms = codec->log2_terms};
    return sizeof(struct lp_block_memory) + codes + rest;
}
