/* The loops over bytes of lossless.c, planes.c and pairs.c, which kernels.h specifies. */
#ifndef LP_CODEC_KERNELS_LOSSLESS_H
#define LP_CODEC_KERNELS_LOSSLESS_H

#include "codec/bit_writer.h"
#include "codec/kernels/lanes.h"

/* Without vectors, the compiler takes these apart. */
enum { VECTOR_BYTES = LANES < 4 ? 16 : 4 * LANES };
enum { PREFETCH_BYTES = 4096 };
typedef uint8_t vbytes __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t vsigned_bytes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vwords __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vlongs __attribute__((vector_size(VECTOR_BYTES)));

#define EACH_BYTE(byte) (0x01010101U * (uint8_t)(byte))

LP_INLINE vwords load_words(const void *at)
{
    vwords v;
    memcpy(&v, at, sizeof v);
    return v;
}

LP_INLINE void store_words(void *at, vwords v)
{
    memcpy(at, &v, sizeof v);
}

/* The sum of each two bytes, in 16 bits. */
LP_INLINE vwords pair_sums(vwords v)
{
    return (v & 0x00ff00ffU) + (v >> 8 & 0x00ff00ffU);
}

/* Of pair_sums, of no more than a block. */
LP_INLINE uint32_t block_total(vwords sums)
{
    uint32_t total = 0;
    for (size_t i = 0; i < VECTOR_BYTES / 4; i++)
        total += sums[i];
    return (total & 0xffff) + (total >> 16);
}

/* ---- Values ---- */

#define VALUE_LOOPS(bits)                                                                          \
    LP_INLINE uint64_t mark_##bits(const uint##bits##_t *values, const uint##bits##_t *base)       \
    {                                                                                              \
        uint8_t differs[64];                                                                       \
        for (size_t i = 0; i < 64; i++)                                                            \
            differs[i] = values[i] != (base ? base[i] : 0) ? UINT8_MAX : 0;                        \
        return byte_bits(differs);                                                                 \
    }                                                                                              \
                                                                                                   \
    LP_INLINE void split_##bits(const uint##bits##_t *restrict values, size_t count,               \
                                enum lp_transform transform, uint8_t *restrict planes)             \
    {                                                                                              \
        for (size_t i = 0; i < count; i++) {                                                       \
            uint##bits##_t value = values[i];                                                      \
            if (transform == LP_TRANSFORM_FLOAT)                                                   \
                value = (uint##bits##_t)(value << 1 | value >> ((bits)-1));                        \
            if (transform == LP_TRANSFORM_SIGNED)                                                  \
                value += (uint##bits##_t)0x8080808080808080U;                                      \
            UNROLLED for (size_t byte = 0; byte < sizeof value; byte++)                            \
            {                                                                                      \
                planes[byte * LP_PLANE_STRIDE + i] = (uint8_t)(value >> 8 * byte);                 \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    LP_INLINE void join_##bits(const uint8_t *const *planes, size_t count,                         \
                               enum lp_transform transform, uint##bits##_t *restrict values)       \
    {                                                                                              \
        for (size_t i = 0; i < count; i++) {                                                       \
            uint##bits##_t value = 0;                                                              \
            UNROLLED for (size_t byte = 0; byte < sizeof value; byte++)                            \
            {                                                                                      \
                value |= (uint##bits##_t)((uint##bits##_t)planes[byte][i] << 8 * byte);            \
            }                                                                                      \
            if (transform == LP_TRANSFORM_FLOAT)                                                   \
                value = (uint##bits##_t)(value >> 1 | value << ((bits)-1));                        \
            if (transform == LP_TRANSFORM_SIGNED)                                                  \
                value -= (uint##bits##_t)0x8080808080808080U;                                      \
            values[i] = value;                                                                     \
        }                                                                                          \
    }
VALUE_LOOPS(8)
VALUE_LOOPS(16)
VALUE_LOOPS(32)
VALUE_LOOPS(64)

#define BY_SIZE(size, loop, ...)                                                                   \
    ((size) == 1   ? loop##_8(__VA_ARGS__)                                                         \
     : (size) == 2 ? loop##_16(__VA_ARGS__)                                                        \
     : (size) == 4 ? loop##_32(__VA_ARGS__)                                                        \
                   : loop##_64(__VA_ARGS__))

LP_INLINE size_t mark_all(const char *values, const char *base, size_t size, size_t count,
                          uint64_t *marks)
{
    size_t marked = 0, at = 0;
    for (; at + 64 <= count; at += 64) {
        const void *these = values + at * size, *those = base ? base + at * size : NULL;
        for (size_t line = 0; base && line < size; line++)
            prefetch_bytes(these, PREFETCH_BYTES + 64 * line);
        uint64_t word = BY_SIZE(size, mark, these, those);
        marked += (size_t)__builtin_popcountll(word);
        *marks++ = word;
    }
    if (at < count) {
        uint64_t last[2][64] = {{0}};
        const void *these = memcpy(last[0], values + at * size, (count - at) * size);
        const void *those = base ? memcpy(last[1], base + at * size, (count - at) * size) : NULL;
        *marks = BY_SIZE(size, mark, these, those);
        marked += (size_t)__builtin_popcountll(*marks);
    }
    return marked;
}

static size_t mark_differences(const void *values, const void *base, size_t size, size_t count,
                               uint64_t *marks)
{
    return base ? mark_all(values, base, size, count, marks)
                : mark_all(values, NULL, size, count, marks);
}

static void split_planes(const void *values, size_t size, size_t count, enum lp_transform transform,
                         uint8_t *planes)
{
    if (transform == LP_TRANSFORM_FLOAT)
        BY_SIZE(size, split, values, count, LP_TRANSFORM_FLOAT, planes);
    else if (transform == LP_TRANSFORM_SIGNED)
        BY_SIZE(size, split, values, count, LP_TRANSFORM_SIGNED, planes);
    else
        BY_SIZE(size, split, values, count, LP_TRANSFORM_NONE, planes);
}

static void join_planes(const uint8_t *const *planes, size_t size, size_t count,
                        enum lp_transform transform, void *values)
{
    const uint8_t *own[sizeof(uint64_t)]; /* which the compiler knows that no store changes */
    for (size_t i = 0; i < LP_LENGTH(own); i++)
        own[i] = planes[i < size ? i : 0];
    if (transform == LP_TRANSFORM_FLOAT)
        BY_SIZE(size, join, own, count, LP_TRANSFORM_FLOAT, values);
    else if (transform == LP_TRANSFORM_SIGNED)
        BY_SIZE(size, join, own, count, LP_TRANSFORM_SIGNED, values);
    else
        BY_SIZE(size, join, own, count, LP_TRANSFORM_NONE, values);
}

/* ---- Planes ---- */

static uint8_t varying_bits(const uint8_t *plane, size_t count)
{
    uint8_t varying = 0;
    for (size_t at = 0; at < count && varying != UINT8_MAX; at += 4 * LP_PLANE_BLOCK)
        for (size_t i = at; i < LP_MIN(at + 4 * LP_PLANE_BLOCK, count); i++)
            varying |= plane[i] ^ plane[0];
    return varying;
}

/* A plane is taken as eight rows, and byte j of a stream has a bit from column j of each. So no bit
 * leaves its lane. */
static uint8_t *put_bits(uint8_t *plane, size_t count, uint8_t chosen, uint8_t *out)
{
    size_t columns = lp_divide_up(count, 8);
    memset(plane + count, 0, 8 * columns - count);
    for (; chosen; chosen &= chosen - 1, out += columns) {
        int bit = __builtin_ctz(chosen);
        for (size_t at = 0; at < columns; at += VECTOR_BYTES) {
            vwords v = {0};
            UNROLLED for (int row = 0; row < 8; row++)
            {
                v |= (load_words(plane + (size_t)row * columns + at) >> bit & EACH_BYTE(1)) << row;
            }
            if (at + VECTOR_BYTES <= columns)
                store_words(out + at, v);
            else
                memcpy(out + at, &(vwords[]){v}, columns - at);
        }
    }
    return out;
}

static void get_bits(const uint8_t *in, size_t count, uint8_t chosen, uint8_t *plane)
{
    size_t columns = lp_divide_up(count, 8);
    for (; chosen; chosen &= chosen - 1, in += columns) {
        int bit = __builtin_ctz(chosen);
        for (size_t at = 0; at < columns; at += VECTOR_BYTES) {
            vwords v;
            if (at + VECTOR_BYTES <= columns)
                v = load_words(in + at);
            else
                v = load_words(memcpy((uint8_t[VECTOR_BYTES]){0}, in + at, columns - at));
            UNROLLED for (int row = 0; row < 8; row++)
            {
                uint8_t *place = plane + (size_t)row * columns + at;
                store_words(place, load_words(place) | (v >> row & EACH_BYTE(1)) << bit);
            }
        }
    }
}

LP_INLINE uint32_t centre_block(const uint8_t *block, uint8_t centre, uint8_t *symbols)
{
    vwords sums = {0};
    UNROLLED for (size_t at = 0; at < LP_PLANE_BLOCK; at += VECTOR_BYTES)
    {
        vbytes distance = (vbytes)load_words(block + at) - centre;
        vwords folded = (vwords)((distance + distance) ^ (vbytes)((vsigned_bytes)distance < 0));
        store_words(symbols + at, folded);
        sums += pair_sums(folded);
    }
    return block_total(sums);
}

/* Rather above the mean than below, since symbols 0 and 1 stand for the centre and one less. */
LP_INLINE uint8_t centre_of(size_t sum, size_t count)
{
    return (uint8_t)((sum + count * 7 / 8) / count);
}

static size_t centre(const uint8_t *plane, size_t count, uint8_t *centres, uint8_t *symbols)
{
    size_t blocks = count / LP_PLANE_BLOCK, rest = count % LP_PLANE_BLOCK, total = 0;
    for (size_t i = 0; i < blocks; i++) {
        vwords sums = {0};
        UNROLLED for (size_t at = 0; at < LP_PLANE_BLOCK; at += VECTOR_BYTES)
        {
            sums += pair_sums(load_words(plane + i * LP_PLANE_BLOCK + at));
        }
        centres[i] = centre_of(block_total(sums), LP_PLANE_BLOCK);
    }
    for (size_t i = 0; i < blocks; i++)
        total += centre_block(plane + i * LP_PLANE_BLOCK, centres[i], symbols + i * LP_PLANE_BLOCK);
    if (rest == 0)
        return total;

    size_t sum = 0;
    for (size_t i = count - rest; i < count; i++)
        sum += plane[i];
    centres[blocks] = centre_of(sum, rest);
    uint8_t last[LP_PLANE_BLOCK];
    memcpy(memset(last, centres[blocks], sizeof last), plane + count - rest, rest);
    return total + centre_block(last, centres[blocks], symbols + count - rest);
}

static void uncentre(uint8_t *plane, size_t count, const uint8_t *centres)
{
    for (size_t start = 0; start < count; start += LP_PLANE_BLOCK) {
        uint8_t middle = *centres++;
        UNROLLED for (size_t at = 0; at < LP_PLANE_BLOCK; at += VECTOR_BYTES)
        {
            vwords folded = load_words(plane + start + at);
            vbytes half = (vbytes)(folded >> 1 & EACH_BYTE(0x7f));
            store_words(plane + start + at, (vwords)((half ^ -((vbytes)folded & 1)) + middle));
        }
    }
}

static size_t sum_high_bits(const uint8_t *symbols, size_t count, int k)
{
    size_t total = 0;
    for (size_t start = 0; start < count; start += LP_PLANE_BLOCK) {
        vwords sums = {0};
        UNROLLED for (size_t at = 0; at < LP_PLANE_BLOCK; at += VECTOR_BYTES)
        {
            sums += pair_sums(load_words(symbols + start + at) >> k & EACH_BYTE(0xff >> k));
        }
        total += block_total(sums);
    }
    return total;
}

/* ---- Unary codes: n is n zeros and a one ---- */

enum { UNARY_BATCH = 256, TOO_LONG = 0xff };

/* The codes of each eight numbers, and their lengths, which are TOO_LONG or at most 36. */
LP_INLINE void join_codes(vwords numbers, uint64_t *codes, uint64_t *lengths)
{
    vwords code = ((vwords){0} + 1) << (numbers >> 24 & 31);
    UNROLLED for (int byte = 2; byte >= 0; byte--)
    {
        code = (code + code + 1) << (numbers >> 8 * byte & 31);
    }
    vwords sums = pair_sums(numbers);
    vlongs fours = (vlongs)code, four_lengths = (vlongs)((sums & 0xffff) + (sums >> 16) + 4);
    vlongs joined = (fours & UINT32_MAX) | fours >> 32 << (four_lengths & 63);
    vlongs length = (four_lengths & UINT32_MAX) + (four_lengths >> 32);
    store_words(codes, (vwords)joined);
    store_words(lengths, (vwords)(length | ((36 - length) >> 56))); /* TOO_LONG if negative */
}

LP_INLINE void put_one_by_one(struct lp_bit_writer *writer, const uint8_t *symbols, size_t count,
                              int k)
{
    for (size_t i = 0; i < count; i++) {
        unsigned zeros = symbols[i] >> k;
        for (; zeros >= 32; zeros -= 32)
            lp_bits_put(writer, 0, 32);
        lp_bits_put(writer, UINT64_C(1) << zeros, zeros + 1);
    }
}

static uint8_t *put_unary(const uint8_t *symbols, size_t count, int k, uint8_t *out,
                          const void *upcoming)
{
    struct lp_bit_writer writer = {.at = out};
    size_t whole = count - count % 16;
    for (size_t start = 0; start < whole; start += UNARY_BATCH) {
        uint64_t codes[UNARY_BATCH / 8], lengths[UNARY_BATCH / 8];
        size_t batch = LP_MIN(whole - start, (size_t)UNARY_BATCH);
        for (size_t at = 0; at < batch; at += VECTOR_BYTES) {
            for (size_t line = 0; upcoming && line < 2 * VECTOR_BYTES; line += 64) {
                prefetch_bytes(upcoming, 2 * (start + at) + line);
                prefetch_bytes(out, 3 * (start + at) / 2 + line);
            }
            join_codes(load_words(symbols + start + at) >> k & EACH_BYTE(0xff >> k), codes + at / 8,
                       lengths + at / 8);
        }
        for (size_t i = 0; i < batch / 8; i += 2) {
            if (__builtin_expect(lengths[i] + lengths[i + 1] <= 56, true))
                lp_bits_put(&writer, codes[i] | codes[i + 1] << lengths[i],
                            (unsigned)(lengths[i] + lengths[i + 1]));
            else
                put_one_by_one(&writer, symbols + start + 8 * i, 16, k);
        }
    }
    put_one_by_one(&writer, symbols + whole, count - whole, k);
    return lp_bits_end(&writer);
}

static const uint8_t *find_unary_end(const uint8_t *at, const uint8_t *end, size_t count)
{
    for (size_t ahead = 0; ahead < count / 4; ahead += 64)
        prefetch_bytes(at, ahead);
    for (; end - at >= 8; at += 8) {
        uint64_t word;
        memcpy(&word, at, sizeof word);
        size_t ones = (size_t)__builtin_popcountll(word);
        if (ones >= count)
            break;
        count -= ones;
    }
    for (; at < end; at++) {
        size_t ones = (size_t)__builtin_popcount(*at);
        if (ones >= count)
            return ones == count ? at + 1 : NULL;
        count -= ones;
    }
    return NULL;
}

/* Entry b lists the positions of the ones in byte b, one in each of its own bytes. */
#define NIBBLE_ONES(b) (((b)&1) + ((b) >> 1 & 1) + ((b) >> 2 & 1) + ((b) >> 3 & 1))
#define COUNT_ONES(b) (NIBBLE_ONES(b) + NIBBLE_ONES((b) >> 4))
#define POSITION(b, bit)                                                                           \
    ((uint64_t)((b) >> (bit)&1) * (bit) << 8 * COUNT_ONES((b) & ((1 << (bit)) - 1)))
#define POSITIONS(b)                                                                               \
    (POSITION(b, 1) | POSITION(b, 2) | POSITION(b, 3) | POSITION(b, 4) | POSITION(b, 5) |          \
     POSITION(b, 6) | POSITION(b, 7))
#define FOUR(f, b) f(b), f((b) + 1), f((b) + 2), f((b) + 3)
#define SIXTEEN(f, b) FOUR(f, b), FOUR(f, (b) + 4), FOUR(f, (b) + 8), FOUR(f, (b) + 12)
#define SIXTY_FOUR(f, b)                                                                           \
    SIXTEEN(f, b), SIXTEEN(f, (b) + 16), SIXTEEN(f, (b) + 32), SIXTEEN(f, (b) + 48)
static const uint64_t positions_of_ones[] = {SIXTY_FOUR(POSITIONS, 0), SIXTY_FOUR(POSITIONS, 64),
                                             SIXTY_FOUR(POSITIONS, 128),
                                             SIXTY_FOUR(POSITIONS, 192)};

LP_INLINE uint8_t *put_positions(uint8_t *out, unsigned byte, size_t index)
{
    uint64_t positions = positions_of_ones[byte] + index % 32 * 0x0808080808080808U;
    memcpy(out, &positions, sizeof positions);
    return out + __builtin_popcount(byte);
}

/* Lists where the ones are, modulo 256, and then takes the distances between them. */
static void get_unary(const uint8_t *in, const uint8_t *end, size_t count, int k, uint8_t *symbols,
                      const void *upcoming)
{
    uint8_t *out = symbols;
    *out++ = UINT8_MAX;
    for (; end - in >= 32; in += 32) {
        _Pragma("GCC unroll 32") for (size_t i = 0; i < 32; i++)
        {
            if (upcoming && i % 4 == 0)
                prefetch_bytes(upcoming, 2 * (size_t)(out - symbols));
            if (upcoming && i % 8 == 0)
                prefetch_bytes(end, 3 * (size_t)(out - symbols) / 2);
            out = put_positions(out, in[i], i);
        }
    }
    for (size_t i = 0; in + i < end; i++)
        out = put_positions(out, in[i], i);
    for (size_t at = 0; at < count; at += VECTOR_BYTES) {
        vbytes zeros = (vbytes)load_words(symbols + at + 1) - (vbytes)load_words(symbols + at) - 1;
        store_words(symbols + at, ((vwords)zeros & EACH_BYTE(0xff >> k)) << k);
    }
}

#endif
