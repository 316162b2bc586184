/* Writes a stream of fields of any widths, from the lowest bit of each byte up. */
#ifndef LP_CODEC_BIT_WRITER_H
#define LP_CODEC_BIT_WRITER_H

#include <stdint.h>
#include <string.h>

struct lp_bit_writer {
    uint8_t *at;
    uint64_t pending;
    unsigned used; /* bits of `pending`, fewer than 8 */
};

/* `width` is at most 56. It overwrites the 8 bytes from the stream's last on. */
static inline void lp_bits_put(struct lp_bit_writer *writer, uint64_t field, unsigned width)
{
    uint64_t pending = writer->pending | field << writer->used;
    unsigned used = writer->used + width;
    memcpy(writer->at, &pending, sizeof pending);
    *writer = (struct lp_bit_writer){writer->at + used / 8, pending >> (used & 56), used % 8};
}

static inline uint8_t *lp_bits_end(const struct lp_bit_writer *writer)
{
    return writer->at + (writer->used > 0);
}

#endif
