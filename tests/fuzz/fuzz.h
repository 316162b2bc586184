/* What the libFuzzer targets share. */
#ifndef LP_TESTS_FUZZ_H
#define LP_TESTS_FUZZ_H

#include <stdint.h>
#include <string.h>

#include "../native/check.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* A copy with `spare` zeros after it and no more, so that the sanitizer sees any overrun. */
static inline void *copy_of(const void *data, size_t size, size_t spare)
{
    void *copy = calloc(size + spare, 1);
    CHECK(copy, "out of memory");
    return memcpy(copy, data, size);
}

#endif
