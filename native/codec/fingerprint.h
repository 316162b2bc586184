/* A 64-bit hash of an array's bytes, at the speed of memory, as docs/payload-format.md specifies
 * it. It tells a wrong base from the right one, and is no defence against a forger. */
#ifndef LP_CODEC_FINGERPRINT_H
#define LP_CODEC_FINGERPRINT_H

#include <stddef.h>
#include <stdint.h>

/* A whole tile of any type is a multiple of it. */
enum { LP_FINGERPRINT_CHUNK = 16384 };

uint64_t lp_fingerprint(const void *data, size_t bytes);

/* The fingerprint of an array is the sum of those of its parts, if each starts at an `offset` that
 * is a multiple of LP_FINGERPRINT_CHUNK. */
uint64_t lp_fingerprint_part(const void *part, size_t bytes, size_t offset);

#endif
