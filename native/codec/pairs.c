/* Each number is a class, in unary, and its offset in that class. The first four classes have 2^k
 * numbers, as in a Rice code, which suits the gaps between random positions. Each later one has
 * twice as many as the last, so that an outlier costs little. */
#include "codec/pairs.h"

#include <string.h>

#include "base/util.h"
#include "codec/bit_writer.h"
#include "codec/kernels/float_bits.h"
#include "codec/varint.h"

enum {
    LAST_EVEN_CLASS = 3,
    MAX_WIDTH = 63,
    MAX_CLASSES = LAST_EVEN_CLASS + 1 + MAX_WIDTH,
    WORD_WIDTH = 56, /* the most that one unaligned word holds at any bit */
    FIRST_KS = 16,   /* the first numbers count a tile's values, so their k is below this */
    SAMPLES = 128,
};

static inline unsigned log2_down(uint64_t number)
{
    return 63 ^ (unsigned)__builtin_clzll(number);
}

static inline unsigned class_of(uint64_t number, unsigned k)
{
    uint64_t high = number >> k, even = LP_MIN(high, (uint64_t)LAST_EVEN_CLASS);
    return (unsigned)even + log2_down(high - even + 1);
}

static inline unsigned width_of(unsigned class_id, unsigned k)
{
    return k + LP_MAX(class_id, (unsigned)LAST_EVEN_CLASS) - LAST_EVEN_CLASS;
}

/* Of the classes up to a column's largest. */
struct code {
    uint64_t least[MAX_CLASSES], mask[MAX_CLASSES];
    unsigned width[MAX_CLASSES];
};

struct column {
    unsigned k, largest_class;
    size_t class_sum, offset_bits;
};

static struct column survey(const uint8_t *classes, size_t count, unsigned k)
{
    uint8_t largest = 0;
    uint32_t sum = 0, excess = 0;
    for (size_t i = 0; i < count; i++) {
        largest = LP_MAX(largest, classes[i]);
        sum += classes[i];
        excess += (uint8_t)(LP_MAX(classes[i], (uint8_t)LAST_EVEN_CLASS) - LAST_EVEN_CLASS);
    }
    return (struct column){k, largest, sum, count * k + excess};
}

static void make_code(struct column column, struct code *code)
{
    uint64_t least = 0;
    for (unsigned class_id = 0; class_id <= column.largest_class; class_id++) {
        code->width[class_id] = width_of(class_id, column.k);
        code->mask[class_id] = (UINT64_C(1) << code->width[class_id]) - 1;
        code->least[class_id] = least;
        least += code->mask[class_id] + 1;
    }
}

/* ---- Writing ---- */

/* The better, on a sample, of the two that lie around the numbers' mean width. */
static unsigned choose_k(const uint64_t *numbers, size_t count)
{
    size_t step = lp_divide_up(count, SAMPLES), samples = lp_divide_up(count, step), widths = 0;
    for (size_t i = 0; i < count; i += step)
        widths += log2_down(numbers[i] | 1) + (numbers[i] > 0);
    unsigned higher = (unsigned)LP_MIN(LP_MAX((widths + samples / 2) / samples, 1U), MAX_WIDTH);
    size_t bits[2] = {0};
    for (size_t i = 0; i < count; i += step) {
        for (unsigned less = 0; less < 2; less++) {
            unsigned class_id = class_of(numbers[i], higher - less);
            bits[less] += class_id + width_of(class_id, higher - less);
        }
    }
    return higher - (bits[1] < bits[0]);
}

static struct column classify(const uint64_t *restrict numbers, size_t count,
                              uint8_t *restrict classes)
{
    unsigned k = choose_k(numbers, count);
    for (size_t i = 0; i < count; i++)
        classes[i] = (uint8_t)class_of(numbers[i], k);
    return survey(classes, count, k);
}

static struct lp_bit_writer put_offsets(struct lp_bit_writer writer, struct column column,
                                        const uint64_t *numbers, const uint8_t *classes,
                                        size_t count)
{
    struct code code;
    make_code(column, &code);
    for (size_t i = 0; i < count; i++) {
        uint64_t offset = numbers[i] - code.least[classes[i]];
        unsigned width = code.width[classes[i]];
        if (width > WORD_WIDTH) {
            lp_bits_put(&writer, offset & UINT32_MAX, 32);
            offset >>= 32;
            width -= 32;
        }
        lp_bits_put(&writer, offset, width);
    }
    return writer;
}

uint8_t *lp_pairs_put(const struct lp_kernels *kernels, struct lp_pairs *pairs, uint8_t *at,
                      const uint8_t *limit)
{
    size_t count = pairs->count;
    if (count == 0)
        return at < limit ? lp_varint_put(at, 0) : NULL;
    struct column first = classify(pairs->numbers[0], count, pairs->classes);
    struct column second = classify(pairs->numbers[1], count, pairs->classes + count);
    size_t ks = first.k + FIRST_KS * second.k;
    size_t bytes = lp_varint_bytes(count) + lp_varint_bytes(ks) +
                   lp_divide_up(2 * count + first.class_sum + second.class_sum, 8) +
                   lp_divide_up(first.offset_bits + second.offset_bits, 8);
    if ((ptrdiff_t)bytes > limit - at)
        return NULL;

    at = lp_varint_put(lp_varint_put(at, count), ks);
    struct lp_bit_writer writer = {.at =
                                       kernels->put_unary(pairs->classes, 2 * count, 0, at, NULL)};
    writer = put_offsets(writer, first, pairs->numbers[0], pairs->classes, count);
    writer = put_offsets(writer, second, pairs->numbers[1], pairs->classes + count, count);
    return lp_bits_end(&writer);
}

/* ---- Reading ---- */

/* The offsets. Whole words are read, so those that start in the last bytes come from a copy. */
struct stream {
    const uint8_t *bytes;
    size_t tail_start;
    uint8_t tail[3 * sizeof(uint64_t)];
};

static struct stream stream_of(const uint8_t *bytes, size_t length)
{
    struct stream stream = {.bytes = bytes,
                            .tail_start = length - LP_MIN(length, sizeof(uint64_t))};
    memcpy(stream.tail, bytes + stream.tail_start, length - stream.tail_start);
    return stream;
}

/* At least WORD_WIDTH bits from position `bit` on. */
static inline uint64_t bits_at(const struct stream *stream, size_t bit)
{
    uint64_t word;
    size_t at = bit / 8;
    if (__builtin_expect(at < stream->tail_start, true))
        memcpy(&word, stream->bytes + at, sizeof word);
    else
        memcpy(&word, stream->tail + (at - stream->tail_start), sizeof word);
    return word >> bit % 8;
}

LP_INLINE void get_numbers(const struct stream *stream, size_t bit, struct column column,
                           const uint8_t *classes, size_t count, struct lp_gap_hint hint,
                           uint64_t *restrict numbers)
{
    struct code code;
    make_code(column, &code);
    if (width_of(column.largest_class, column.k) > WORD_WIDTH) {
        for (size_t i = 0; i < count; bit += code.width[classes[i++]]) {
            uint64_t word = bits_at(stream, bit) | bits_at(stream, bit + 32) << 32;
            numbers[i] = code.least[classes[i]] + (word & code.mask[classes[i]]);
        }
        return;
    }
    for (size_t i = 0, position = 0; i < count; i++) {
        size_t class_id = classes[i];
        uint64_t number = code.least[class_id] + (bits_at(stream, bit) & code.mask[class_id]);
        bit += code.width[class_id];
        numbers[i] = number;
        if (hint.values) {
            position += number;
            __builtin_prefetch(lp_address_after(hint.values, (position + i) * hint.size), 1, 2);
        }
    }
}

const uint8_t *lp_pairs_get(const struct lp_kernels *kernels, const uint8_t *at, const uint8_t *end,
                            int columns, struct lp_gap_hint hint, struct lp_pairs *pairs)
{
    size_t ks;
    at = lp_varint_get(at, end, &pairs->count);
    size_t count = pairs->count;
    if (!at || count == 0)
        return at;
    at = lp_varint_get(at, end, &ks);
    const uint8_t *offsets =
        at && count <= LP_TILE_VALUES ? kernels->find_unary_end(at, end, 2 * count) : NULL;
    if (!offsets)
        return NULL;
    kernels->get_unary(at, offsets, 2 * count, 0, pairs->classes, NULL);

    struct column first = survey(pairs->classes, count, (unsigned)ks % FIRST_KS);
    struct column second = survey(pairs->classes + count, count, (unsigned)ks / FIRST_KS);
    size_t bytes = lp_divide_up(first.offset_bits + second.offset_bits, 8);
    if (width_of(first.largest_class, first.k) > MAX_WIDTH ||
        width_of(second.largest_class, second.k) > MAX_WIDTH || bytes > (size_t)(end - offsets))
        return NULL;
    struct stream stream = stream_of(offsets, bytes);
    get_numbers(&stream, 0, first, pairs->classes, count, hint, pairs->numbers[0]);
    if (columns > 1)
        get_numbers(&stream, first.offset_bits, second, pairs->classes + count, count,
                    (struct lp_gap_hint){0}, pairs->numbers[1]);
    return offsets + bytes;
}
