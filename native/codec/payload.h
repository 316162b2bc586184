/* lpcoll_decode_ex in two steps, for callers that must write several arrays or none. */
#ifndef LP_CODEC_PAYLOAD_H
#define LP_CODEC_PAYLOAD_H

#include "lpcoll.h"

/* Refuses all that lpcoll_decode_ex would, given `array` as the base and the output, and writes
 * nothing. The payload's codec must be lossless. With a NULL `array`, it checks all but that. */
lpcoll_result lp_payload_check(const void *payload, size_t bytes, const void *array, uint64_t count,
                               lpcoll_dtype dtype);

/* Decodes in place what lp_payload_check has accepted for this array. It computes neither the
 * checksum nor the fingerprint again. */
lpcoll_result lp_payload_apply(const void *payload, size_t bytes, void *array, uint64_t count,
                               lpcoll_dtype dtype);

#endif
