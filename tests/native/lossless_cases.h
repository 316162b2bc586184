/* Values and bases that lead `lossless` to each of its forms. They are the same on any processor.
 */
#ifndef LP_TESTS_LOSSLESS_CASES_H
#define LP_TESTS_LOSSLESS_CASES_H

#include <string.h>

#include "base/util.h"
#include "lpcoll.h"

enum values {
    RANDOM,
    CONSTANT,
    EXPONENTS,
    OUTLIERS,
    SMALL,
    FEW_BITS,
    ROWS,
    SCATTERED,
    VALUE_CASES
};
enum changes { NO_BASE, UNCHANGED, FEW_STEPS, ALL_STEPS, FEW_JUMPS, UNRELATED, CHANGE_CASES };

/* Each size, and each transform. */
static const lpcoll_dtype case_dtypes[] = {LPCOLL_FLOAT8_E5M2, LPCOLL_UINT8,   LPCOLL_BFLOAT16,
                                           LPCOLL_INT16,       LPCOLL_FLOAT32, LPCOLL_UINT32,
                                           LPCOLL_FLOAT64,     LPCOLL_INT64};

static inline uint64_t case_value(enum values values, size_t size, size_t i)
{
    uint64_t random = lp_hash(1, i), other = lp_hash(2, i);
    size_t shift = size == 1 ? 0 : 8 * size - 9; /* of the exponent's top 8 bits */
    uint64_t exponent = 120 - (uint64_t)__builtin_ctzll(other | 1 << 20) - i / 300 % 40;
    if (values == OUTLIERS && other % 97 == 0)
        exponent = other >> 56;
    uint64_t number = (random & ~(UINT64_C(0xff) << shift)) | exponent << shift;
    switch (values) {
    case RANDOM:
        return random;
    case CONSTANT:
        return 0x3f8012345678abcdU;
    case SMALL:
        return random % 23 - 11;
    case FEW_BITS:
        return (random & 0x0100008100124001U) | 0x20;
    case ROWS:
        return lp_hash(3, i / 150) % 4 ? 0 : number;
    case SCATTERED:
        return lp_hash(3, i) % 2 ? 0 : number;
    default:
        return number;
    }
}

static inline void fill_case(enum values values, enum changes changes, size_t size, size_t count,
                             void *array, void *base)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t value = case_value(values, size, i), earlier = value, random = lp_hash(4, i);
        if (changes == ALL_STEPS || (changes == FEW_STEPS && random % 31 == 0))
            earlier += (random >> 32) % 7 - 3;
        if (changes == NO_BASE || changes == UNRELATED || (changes == FEW_JUMPS && i % 50 == 0))
            earlier = i % 3 ? random : value ^ UINT64_C(1) << (8 * size - 1);
        memcpy((char *)array + i * size, &value, size);
        memcpy((char *)base + i * size, &earlier, size);
    }
}

#endif
