#ifndef LP_CODEC_CHECKSUM_H
#define LP_CODEC_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* The CRC-32 of zlib, gzip and PNG. */
uint32_t lp_crc32(const uint8_t *data, size_t bytes);

#endif
