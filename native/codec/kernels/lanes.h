/* What kernels build on. C's operators act on each lane; the file of an instruction set adds:
 *
 *   LANES                                   1, 4, 8 or 16
 *   MAX_CODE_WIDTH                          16 leaves out the code for wider formats; else 32
 *   vfloat, vint, vuint                     that many float, int32_t and uint32_t
 *   all_floats(value)                       the same bits in each lane
 *   mask_of(comparison), select_int         a mask is all ones where the comparison holds
 *   lane_bits(mask)                         a bit for each lane; a GPU needs none
 *   byte_bits(masks)                        a bit for each of 64 bytes, each 0 or 255; likewise
 *   to_float, to_nearest, to_truncated      conversions, of values that fit
 *   load_float16, store_float16             conversions from and to memory
 *   min_int, max_int, min_float, max_float  never given a NaN, nor +0 against -0
 *   multiply_add(a, b, c)                   fused if LANES > 1: for exact products, and estimates
 *   swap_lanes(v, stride)                   lane i takes lane i ^ stride
 *   transpose_pair(a, b, stride)            see fold_each()
 *   pack_groups, unpack_group               codes of up to 16 bits, laid out as in bit_stream.h
 *   pack_whole, unpack_whole                a group of 8- or 16-bit codes, without LP_CODE_SLACK */
#ifndef LP_CODEC_KERNELS_LANES_H
#define LP_CODEC_KERNELS_LANES_H

#include "base/util.h"
#include "codec/kernels/bit_stream.h"
#include "codec/kernels/float_bits.h"
#include "codec/kernels/kernels.h"

enum { GROUP_VECTORS = LP_GROUP / LANES, PREFETCH_VALUES = 2048 };

LP_INLINE vfloat load(const float *values)
{
    vfloat v;
    memcpy(&v, values, sizeof v);
    return v;
}

LP_INLINE void store(float *values, vfloat v)
{
    memcpy(values, &v, sizeof v);
}

LP_INLINE vint load_ints(const int32_t *values)
{
    vint v;
    memcpy(&v, values, sizeof v);
    return v;
}

LP_INLINE void store_ints(int32_t *values, vint v)
{
    memcpy(values, &v, sizeof v);
}

LP_INLINE vint bits_of(vfloat v)
{
    vint bits;
    memcpy(&bits, &v, sizeof bits);
    return bits;
}

LP_INLINE vfloat from_bits(vint bits)
{
    vfloat v;
    memcpy(&v, &bits, sizeof v);
    return v;
}

LP_INLINE vint all_ints(int32_t value)
{
    return value + (vint){0};
}

LP_INLINE vint lane_numbers(void)
{
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_ints(numbers);
}

LP_INLINE int32_t largest_lane(vint v)
{
    int32_t lanes[LANES], largest = 0;
    store_ints(lanes, v);
    for (size_t i = 0; i < LANES; i++)
        largest = LP_MAX(largest, lanes[i]);
    return largest;
}

LP_INLINE int32_t sum_of_lanes(vint v)
{
    int32_t lanes[LANES], sum = 0;
    store_ints(lanes, v);
    for (size_t i = 0; i < LANES; i++)
        sum += lanes[i];
    return sum;
}

/* With the same bits everywhere. */
LP_INLINE vfloat fused_multiply_add(vfloat a, vfloat b, vfloat c)
{
#ifdef __CUDACC__
    /* Marked, since tests/kernels/check_compiled.py refuses those that the compiler makes. */
    asm("fma.rn.f32 %0, %1, %2, %0; // on purpose" : "+f"(c) : "f"(a), "f"(b));
    return c;
#else
    if (LANES > 1)
        return multiply_add(a, b, c);
    float x[LANES], y[LANES], z[LANES];
    store(x, a);
    store(y, b);
    store(z, c);
    return all_floats(__builtin_fmaf(x[0], y[0], z[0]));
#endif
}

LP_INLINE vint shift_left(vint v, int count)
{
    return (vint)((vuint)v << count);
}

LP_INLINE vfloat select_float(vint mask, vfloat chosen, vfloat otherwise)
{
    return from_bits(select_int(mask, bits_of(chosen), bits_of(otherwise)));
}

LP_INLINE vint magnitude_bits(vfloat v)
{
    return bits_of(v) & LP_FLOAT_MAGNITUDE;
}

LP_INLINE vfloat magnitude(vfloat v)
{
    return from_bits(magnitude_bits(v));
}

/* Negates the lanes where the top bit of `signs` is set. */
LP_INLINE vfloat flip_signs(vfloat v, vint signs)
{
    return from_bits(bits_of(v) ^ (signs & INT32_MIN));
}

LP_INLINE vfloat clamp(vfloat v, float limit)
{
    return max_float(min_float(v, all_floats(limit)), all_floats(-limit));
}

/* To 0 and `limit`, even for a NaN. */
LP_INLINE vfloat clamp_positive(vfloat v, float limit)
{
    return from_bits(min_int(max_int(bits_of(v), all_ints(0)), bits_of(all_floats(limit))));
}

/* Kernels take blocks in batches of LANES, so that what is computed per block fills a vector too.
 * This reduces each of LANES vectors to the lane of its own number.
 *
 * After transpose_pair(), lane i of the two holds, in either order, lanes i and i ^ stride of the
 * first if i & stride is 0, and else those of the second. */
enum fold { FOLD_SUM, FOLD_PEAK };
LP_INLINE vfloat fold_each(const vfloat *vectors, enum fold fold)
{
    vfloat folded[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
    {
        folded[i] = vectors[i];
    }
    UNROLLED for (int stride = LANES / 2; stride > 0; stride /= 2)
    {
        UNROLLED for (int i = 0; i < stride; i++)
        {
            vfloat a = folded[i], b = folded[i + stride];
            transpose_pair(&a, &b, stride);
            folded[i] = fold == FOLD_SUM ? a + b : from_bits(max_int(bits_of(a), bits_of(b)));
        }
    }
    return folded[0];
}

/* The bits of the largest magnitude in each block of the batch at `start`: LP_FLOAT_INF or more
 * for a block that is not finite, and 0 for one beyond `count`. */
LP_INLINE vint batch_peaks(const float *values, size_t start, size_t block, size_t count)
{
    vint peaks[LANES] = {0};
    if (start + LANES * block <= count) {
        for (size_t at = start; at < start + block; at += LANES) {
            UNROLLED for (size_t lane = 0; lane < LANES; lane++)
            {
                peaks[lane] =
                    max_int(peaks[lane], magnitude_bits(load(values + at + lane * block)));
            }
        }
    } else {
        UNROLLED for (size_t lane = 0; lane < LANES; lane++, start += block)
        {
            for (size_t at = start; at < LP_MIN(start + block, count); at += LANES)
                peaks[lane] = max_int(peaks[lane], magnitude_bits(load(values + at)));
        }
    }
    vfloat vectors[LANES];
    UNROLLED for (size_t lane = 0; lane < LANES; lane++)
    {
        vectors[lane] = from_bits(peaks[lane]);
    }
    return bits_of(fold_each(vectors, FOLD_PEAK));
}

/* A sum of squared errors, by the lane of the blocks in their batches. */
struct errors {
    double lanes[LANES];
};

/* Each block's squares are in a unit of its own, in which they neither overflow nor vanish. A block
 * whose sum is not finite is left out. */
LP_INLINE void add_batch_errors(struct errors *errors, vfloat *squares, vfloat unit)
{
    vint sum = magnitude_bits(fold_each(squares, FOLD_SUM));
    float sums[LANES], units[LANES];
    store(sums, from_bits(sum & mask_of(sum < LP_FLOAT_INF)));
    store(units, unit);
    NOT_UNROLLED for (size_t lane = 0; lane < LANES; lane++)
    {
        errors->lanes[lane] += (double)units[lane] * units[lane] * sums[lane];
    }
}

LP_INLINE double total_error(const struct errors *errors)
{
    double total = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        total += errors->lanes[lane];
    return total;
}

/* Kernels go through memory in bursts, and compute in between. Meanwhile this fetches values for
 * the next burst, which need not exist. */
LP_INLINE void prefetch_bytes(const void *start, size_t offset)
{
#ifndef __CUDACC__
    __builtin_prefetch(lp_address_after(start, offset), 0, 2);
#endif
}

LP_INLINE void prefetch(const float *values, size_t at)
{
    prefetch_bytes(values, at * sizeof *values);
}

/* Processors disagree on which NaN an operation gives, so results get the same one. */
LP_INLINE vfloat canonical(vfloat v)
{
    vint is_nan = mask_of(v != v); // NOLINT(misc-redundant-expression)
    return select_float(is_nan, from_bits(all_ints(LP_FLOAT_NAN)), v);
}

/* out[at] = addend[at] + v, where `addend` may be NULL. */
LP_INLINE void deliver(vfloat v, const float *addend, float *out, size_t at)
{
    store(out + at, addend ? canonical(v + load(addend + at)) : v);
}

LP_INLINE void deliver_constant(float value, const float *addend, float *out, size_t start,
                                size_t end)
{
    for (size_t at = start; at < end; at += LANES)
        deliver(all_floats(value), addend, out, at);
}

/* Numbers in [0, 1) for the positions from `at` on. Each depends on the key, its position and its
 * lane of `salt` alone. */
LP_INLINE vfloat salted_uniform(uint64_t key, size_t at, vint salt)
{
    vuint hash = ((vuint)lane_numbers() + (uint32_t)(key + at)) * 0x9e3779b1U;
    hash = (hash ^ (hash >> 16) ^ (uint32_t)(key >> 32) ^ (vuint)salt) * 0x85ebca6bU;
    hash = (hash ^ (hash >> 13)) * 0xc2b2ae35U;
    return to_float((vint)(hash >> 8)) * 0x1p-24F;
}

LP_INLINE vfloat uniform(uint64_t key, size_t at)
{
    return salted_uniform(key, at, all_ints(0));
}

/* The numbers with which an encoder rounds `values`. */
LP_INLINE vfloat uniform_for(enum lp_rounding rounding, uint64_t key, size_t at, vfloat values)
{
    return salted_uniform(key, at,
                          bits_of(values) & -(int32_t)(rounding == LP_STOCHASTIC_BY_VALUE));
}

/* The key under which position 0 gets the number of position `start`, and so on. */
LP_INLINE uint64_t key_from(uint64_t key, size_t start)
{
    return key >> 32 << 32 | (uint32_t)(key + start);
}

/* Rounds up where the fraction exceeds `random`, else down. That is unbiased. */
LP_INLINE vint to_stochastic(vfloat v, vfloat random)
{
    vint below = to_truncated(v);
    below += mask_of(v < to_float(below));
    return below - mask_of(random < v - to_float(below));
}

/* Added to a value that was rounded with `random`, this leaves an error of half a step at most. */
LP_INLINE vfloat dither_offset(vfloat random)
{
    return random - 0.5F;
}

/* Stores the group of codes that starts at position `at` of a stream of any width. */
LP_INLINE void put_group(const vint *group, int width, uint8_t *codes, size_t at)
{
    uint8_t *bytes = codes + at / 8 * (size_t)width;
    if (width == 8 || width == 16) {
        pack_whole(group, width, bytes);
    } else if (width < 16 || MAX_CODE_WIDTH == 16) {
        pack_groups(group, 1, width, bytes);
    } else {
        uint32_t plain[LP_GROUP];
        memcpy(plain, group, sizeof plain);
        lp_pack_codes(plain, LP_GROUP, width, bytes);
    }
}

LP_INLINE void get_group(const uint8_t *codes, size_t at, int width, vint *group)
{
    const uint8_t *bytes = codes + at / 8 * (size_t)width;
    if (width == 8 || width == 16) {
        unpack_whole(bytes, width, group);
    } else if (width < 16 || MAX_CODE_WIDTH == 16) {
        unpack_group(bytes, width, group);
    } else {
        uint32_t plain[LP_GROUP];
        lp_unpack_codes(bytes, LP_GROUP, width, plain);
        memcpy(group, plain, sizeof plain);
    }
}

LP_INLINE void clear_codes(int width, uint8_t *codes, size_t start, size_t end)
{
    memset(codes + start / 8 * (size_t)width, 0, (end - start) / 8 * (size_t)width);
}

#endif
