#include "cuda/kernels/catalog.h"

#include <assert.h>

#include "codec/family.h"
#include "cuda/kernels/memory.h"

#ifdef LP_CUDA_FATBIN

__asm__(".pushsection .rodata\n"
        ".globl lp_cuda_fatbin, lp_cuda_fatbin_bytes\n"
        ".hidden lp_cuda_fatbin, lp_cuda_fatbin_bytes\n"
        ".balign 64\n"
        "lp_cuda_fatbin: .incbin \"" LP_CUDA_FATBIN "\"\n"
        "1: .balign 4\n"
        "lp_cuda_fatbin_bytes: .long 1b - lp_cuda_fatbin\n"
        ".popsection");
extern const char lp_cuda_fatbin[] __attribute__((visibility("hidden")));
extern const uint32_t lp_cuda_fatbin_bytes __attribute__((visibility("hidden")));

const void *lp_cuda_image(void)
{
    return lp_cuda_fatbin_bytes > 0 ? lp_cuda_fatbin : NULL; /* it is empty if nvcc failed */
}

#else

const void *lp_cuda_image(void)
{
    return NULL;
}

#endif

#define PLUS_ONE(row) +1 /* NOLINT(bugprone-macro-parentheses): a term of the sum below */
static_assert(LP_FAMILIES(PLUS_ONE) <= LP_CUDA_MAX_KERNELS, "each family may have a kernel");

const char *lp_cuda_kernel_name(size_t index)
{
    for (const struct lp_family *const *family = lp_families; *family; family++)
        if ((*family)->gpu_kernel && index-- == 0)
            return (*family)->gpu_kernel;
    return NULL;
}

static int kernel_index(const struct lp_family *wanted)
{
    int index = 0;
    for (const struct lp_family *const *family = lp_families; *family != wanted; family++)
        index += (*family)->gpu_kernel != NULL;
    return index;
}

/* A kernel makes one pass over float32 values, with no pre-pass. */
static bool is_served(const struct lp_codec *codec, lpcoll_dtype value)
{
    bool sums_in_float32 =
        value == LPCOLL_FLOAT32 || value == LPCOLL_FLOAT16 || value == LPCOLL_BFLOAT16;
    return codec->family->gpu_kernel && sums_in_float32 && !codec->refine && !codec->prepass &&
           codec->width <= LP_CUDA_MAX_WIDTH && codec->block <= LP_CUDA_MAX_BLOCK;
}

bool lp_cuda_kernel_for(const struct lp_codec *codec, lpcoll_dtype value,
                        struct lp_cuda_kernel *kernel)
{
    if (!is_served(codec, value))
        return false;

    size_t bound = lp_codec_bound(codec, LPCOLL_FLOAT32, LP_TILE_VALUES);
    bool is_adaptive = codec->width == 0; /* its widths vary, so it keeps a plan and no scales */
    size_t codes = is_adaptive ? lp_round_up(bound, 16) : LP_TILE_VALUES / 8 * (size_t)codec->width;
    size_t rest = is_adaptive ? sizeof(struct lp_adaptive_memory) : lp_round_up(bound - codes, 16);
    *kernel = (struct lp_cuda_kernel){
        .name = codec->family->gpu_kernel,
        .index = kernel_index(codec->family),
        .shared_bytes = sizeof(struct lp_block_memory) + codes + rest,
        .codec = {.bits = codec->bits,
                  .seed = codec->seed,
                  .block_shift = __builtin_ctz(codec->block),
                  .width = codec->width,
                  .mantissa_bits = codec->mantissa_bits,
                  .scaling = codec->scaling,
                  .rounding = codec->rounding,
                  .code_capacity = codes},
    };
    return true;
}
