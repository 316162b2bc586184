#include "codec/fingerprint.h"

#include "base/util.h"
#include "codec/kernels/kernels.h"

uint64_t lp_fingerprint_part(const void *part, size_t bytes, size_t offset)
{
    const struct lp_kernels *kernels = lp_kernels();
    uint64_t sum = 0;
    for (size_t at = 0; at < bytes; at += LP_FINGERPRINT_CHUNK)
        sum += kernels->fingerprint((const uint8_t *)part + at,
                                    LP_MIN(bytes - at, (size_t)LP_FINGERPRINT_CHUNK),
                                    (offset + at) / LP_FINGERPRINT_CHUNK);
    return sum;
}

uint64_t lp_fingerprint(const void *data, size_t bytes)
{
    return lp_fingerprint_part(data, bytes, 0);
}
