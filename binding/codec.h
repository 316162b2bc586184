/* The parser, through which Python checks a codec and learns what is true of it. */
#include "codec/codec.h"
#include "codec/describe.h"

lpcoll_result lp_codec_canonical(const char *text, uint64_t seed_mask, char *name, size_t capacity);
lpcoll_result lp_codec_describe(const char *text, bool *lossless, bool *bounds_error,
                                bool *has_prepass, bool *is_random, int *significant_bits);
const char *lp_vector_path(void);
