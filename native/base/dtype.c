#include "base/dtype.h"

#define FLOAT8(code, name) [code] = {name, 1, false, code, code, .only_moved = true}

const struct lp_dtype_info lp_dtypes[LP_DTYPE_COUNT] = {
    [LPCOLL_FLOAT32] = {"float32", 4, true, LPCOLL_FLOAT32, .wide = LPCOLL_FLOAT32},
    [LPCOLL_FLOAT64] = {"float64", 8, true, LPCOLL_FLOAT64, .wide = LPCOLL_FLOAT64},
    [LPCOLL_FLOAT16] = {"float16", 2, true, LPCOLL_FLOAT16, .wide = LPCOLL_FLOAT32},
    [LPCOLL_BFLOAT16] = {"bfloat16", 2, true, LPCOLL_BFLOAT16, .wide = LPCOLL_FLOAT32},
    [LPCOLL_COMPLEX64] = {"complex64", 8, true, LPCOLL_FLOAT32, .wide = LPCOLL_FLOAT32},
    [LPCOLL_COMPLEX128] = {"complex128", 16, true, LPCOLL_FLOAT64, .wide = LPCOLL_FLOAT64},
    [LPCOLL_INT8] = {"int8", 1, false, LPCOLL_INT8, .wide = LPCOLL_INT8},
    [LPCOLL_INT16] = {"int16", 2, false, LPCOLL_INT16, .wide = LPCOLL_INT16},
    [LPCOLL_INT32] = {"int32", 4, false, LPCOLL_INT32, .wide = LPCOLL_INT32},
    [LPCOLL_INT64] = {"int64", 8, false, LPCOLL_INT64, .wide = LPCOLL_INT64},
    [LPCOLL_UINT8] = {"uint8", 1, false, LPCOLL_UINT8, .wide = LPCOLL_UINT8},
    [LPCOLL_UINT16] = {"uint16", 2, false, LPCOLL_UINT16, .wide = LPCOLL_UINT16},
    [LPCOLL_UINT32] = {"uint32", 4, false, LPCOLL_UINT32, .wide = LPCOLL_UINT32},
    [LPCOLL_UINT64] = {"uint64", 8, false, LPCOLL_UINT64, .wide = LPCOLL_UINT64},
    [LPCOLL_BOOL] = {"bool", 1, false, LPCOLL_BOOL, .wide = LPCOLL_BOOL},
    FLOAT8(LPCOLL_FLOAT8_E3M4, "float8_e3m4"),
    FLOAT8(LPCOLL_FLOAT8_E4M3, "float8_e4m3"),
    FLOAT8(LPCOLL_FLOAT8_E4M3B11FNUZ, "float8_e4m3b11fnuz"),
    FLOAT8(LPCOLL_FLOAT8_E4M3FN, "float8_e4m3fn"),
    FLOAT8(LPCOLL_FLOAT8_E4M3FNUZ, "float8_e4m3fnuz"),
    FLOAT8(LPCOLL_FLOAT8_E5M2, "float8_e5m2"),
    FLOAT8(LPCOLL_FLOAT8_E5M2FNUZ, "float8_e5m2fnuz"),
    FLOAT8(LPCOLL_FLOAT8_E5M3FNU, "float8_e5m3fnu"),
    FLOAT8(LPCOLL_FLOAT8_E8M0FNU, "float8_e8m0fnu"),
};
