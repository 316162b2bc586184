/* topk: the largest values of each block, rounded, with a Rice code of the gaps between their
 * positions. docs/payload-format.md specifies the stream. */
#include "codec/topk.h"

#include <assert.h>
#include <float.h>
#include <math.h>

#include "base/error.h"
#include "codec/arith.h"
#include "codec/bit_writer.h"
#include "codec/kernels/float_bits.h"
#include "codec/passes.h"

static_assert(sizeof(struct lp_selection) <= LP_PASS_SCRATCH_BYTES, "the scratch is too small");

enum {
    /* SparseLoCo's. */
    DEFAULT_BLOCK = 4096,
    DEFAULT_KEPT = 64,
    DEFAULT_BITS = 2,

    MOST_ROUNDED_BITS = 16,
    UNROUNDED_BITS = 32,

    /* A block starts with its Rice parameter, or with one of two marks. */
    MODE_BITS = 4,
    LARGEST_RICE = 13,
    ALL_ZERO = 14,
    ALL_NAN = 15,
    LEVEL_BITS = 16,
    LONGEST_FIELD = 56,
};

#define DENSITY parameters[0].real
#define VALUE_BITS parameters[1].integer

/* ---- Sizes ---- */

static size_t most_kept(const struct lp_codec *codec, size_t count)
{
    return LP_MAX((size_t)(codec->DENSITY * (double)count + 0.5), (size_t)1);
}

/* Of the field that holds a block's number of kept values, less one. */
static unsigned count_bits(const struct lp_codec *codec)
{
    size_t most = most_kept(codec, codec->block);
    return most > 1 ? 64 - (unsigned)__builtin_clzll(most - 1) : 0;
}

static bool has_levels(const struct lp_codec *codec)
{
    return codec->VALUE_BITS != UNROUNDED_BITS;
}

/* The encoder takes the best Rice parameter, which is no worse than the one assumed here. */
static size_t block_bound_bits(const struct lp_codec *codec, size_t count)
{
    size_t spacing = codec->block / most_kept(codec, codec->block);
    size_t rice = LP_MIN(63 - (size_t)__builtin_clzll(spacing), (size_t)LARGEST_RICE);
    return MODE_BITS + count_bits(codec) + (has_levels(codec) ? 2 * LEVEL_BITS : 0) +
           most_kept(codec, count) * (1 + rice + codec->VALUE_BITS) + (count >> rice);
}

static size_t bound(const struct lp_codec *codec, size_t count)
{
    size_t tail = count % codec->block;
    size_t bits = count / codec->block * block_bound_bits(codec, codec->block) +
                  (tail ? block_bound_bits(codec, tail) : 0);
    return bits / 8 + sizeof(uint64_t); /* for lp_bits_put */
}

/* ---- Encoding ---- */

static uint32_t gap_before(const struct lp_selection *selection, size_t i)
{
    return selection->positions[i] - (i > 0 ? selection->positions[i - 1] + 1U : 0);
}

static size_t rice_bits(const struct lp_selection *selection, unsigned rice)
{
    uint32_t quotients = selection->positions[0] >> rice;
    for (size_t i = 1; i < selection->count; i++)
        quotients += (uint16_t)(selection->positions[i] - selection->positions[i - 1] - 1) >> rice;
    return quotients + selection->count * (1 + rice);
}

/* The size is convex in the parameter. */
static unsigned best_rice(const struct lp_selection *selection)
{
    unsigned rice = 0;
    for (size_t bits = rice_bits(selection, 0); rice < LARGEST_RICE; rice++) {
        size_t next = rice_bits(selection, rice + 1);
        if (next >= bits)
            break;
        bits = next;
    }
    return rice;
}

static void put_gap(struct lp_bit_writer *writer, uint32_t gap, unsigned rice)
{
    enum { MOST_ZEROS = LONGEST_FIELD - 1 - LARGEST_RICE };
    uint32_t zeros = gap >> rice;
    for (; zeros > MOST_ZEROS; zeros -= MOST_ZEROS)
        lp_bits_put(writer, 0, MOST_ZEROS);
    uint64_t remainder = gap & ((1U << rice) - 1);
    lp_bits_put(writer, (remainder << 1 | 1) << zeros, zeros + 1 + rice);
}

/* Returns the squared error. */
static double encode_block(const struct lp_codec *codec, const float *values, size_t count,
                           struct lp_selection *selection, struct lp_bit_writer *writer)
{
    bool is_finite = lp_select_largest(values, count, most_kept(codec, count), selection);
    if (!is_finite || selection->count == 0) {
        lp_bits_put(writer, is_finite ? ALL_ZERO : ALL_NAN, MODE_BITS);
        return 0;
    }
    unsigned rice = best_rice(selection), width = (unsigned)codec->VALUE_BITS - 1;
    lp_bits_put(writer, rice, MODE_BITS);
    lp_bits_put(writer, selection->count - 1, count_bits(codec));
    struct lp_levels levels = {0};
    if (has_levels(codec)) {
        levels = lp_fit_levels(selection, width);
        lp_bits_put(writer, lp_to_bfloat16(levels.base), LEVEL_BITS);
        lp_bits_put(writer, lp_to_bfloat16(levels.step), LEVEL_BITS);
    }
    double kept = 0, rounding_error = 0;
    for (size_t i = 0; i < selection->count; i++) {
        float value = values[selection->positions[i]];
        uint32_t code = (uint32_t)selection->magnitudes[i];
        if (has_levels(codec)) {
            code = selection->codes[i];
            double error = (double)fabsf(value) - lp_level(levels, code);
            rounding_error += error * error;
        }
        kept += (double)value * value;
        put_gap(writer, gap_before(selection, i), rice);
        lp_bits_put(writer, code | (uint32_t)(value < 0) << width, width + 1);
    }
    if (selection->count == count || selection->count < most_kept(codec, count))
        return rounding_error; /* only zeros were left out */
    return rounding_error + LP_MAX(lp_sum_squares(LPCOLL_FLOAT32, values, count) - kept, 0.0);
}

static size_t encode(const struct lp_codec *codec, const struct lp_pass *pass, const float *values,
                     uint8_t *payload, double *squared_error)
{
    struct lp_bit_writer writer = {.at = payload};
    for (size_t first = 0; first < pass->count; first += codec->block) {
        size_t count = LP_MIN(pass->count - first, (size_t)codec->block);
        *squared_error += encode_block(codec, values + first, count, pass->scratch, &writer);
    }
    return (size_t)(lp_bits_end(&writer) - payload);
}

/* ---- Decoding ---- */

/* Beyond its bytes it reads zeros. */
struct reader {
    const uint8_t *start;
    size_t bytes, bits_read;
};

/* At least LONGEST_FIELD bits. */
static uint64_t peek(const struct reader *reader)
{
    uint64_t word = 0;
    size_t at = reader->bits_read / 8;
    if (at + sizeof word <= reader->bytes)
        memcpy(&word, reader->start + at, sizeof word);
    else if (at < reader->bytes)
        memcpy(&word, reader->start + at, reader->bytes - at);
    return word >> reader->bits_read % 8;
}

static uint32_t take(struct reader *reader, unsigned width)
{
    uint64_t field = peek(reader) & ((UINT64_C(1) << width) - 1);
    reader->bits_read += width;
    return (uint32_t)field;
}

/* One of a tile's length or more, if the stream has no valid one. */
static size_t take_gap(struct reader *reader, unsigned rice)
{
    size_t zeros = 0;
    for (; !peek(reader) && zeros < LP_TILE_VALUES; zeros += LONGEST_FIELD)
        reader->bits_read += LONGEST_FIELD;
    size_t last_zeros = (size_t)__builtin_ctzll(peek(reader) | UINT64_C(1) << 63);
    reader->bits_read += last_zeros + 1;
    return (zeros + last_zeros) << rice | take(reader, rice);
}

static bool is_magnitude(float number)
{
    return isfinite(number) && !signbit(number);
}

/* Adds the kept values to `out`. False if the block is malformed. */
static bool add_block(const struct lp_codec *codec, struct reader *reader, float *out, size_t count)
{
    unsigned mode = take(reader, MODE_BITS), width = (unsigned)codec->VALUE_BITS - 1;
    for (size_t i = 0; mode == ALL_NAN && i < count; i++)
        out[i] = NAN;
    if (mode > LARGEST_RICE)
        return true;
    size_t kept = take(reader, count_bits(codec)) + 1;
    struct lp_levels levels = {0};
    if (has_levels(codec)) {
        levels.base = lp_from_bfloat16(take(reader, LEVEL_BITS));
        levels.step = lp_from_bfloat16(take(reader, LEVEL_BITS));
    }
    if (kept > most_kept(codec, count) || !is_magnitude(levels.base) || !is_magnitude(levels.step))
        return false;
    for (size_t position = 0; kept > 0; kept--, position++) {
        position += take_gap(reader, mode);
        uint32_t field = take(reader, width + 1), code = field & ((1U << width) - 1);
        float magnitude = has_levels(codec) ? lp_level(levels, code) : lp_float_from(code);
        if (position >= count || !isfinite(magnitude))
            return false;
        out[position] += lp_float_from(lp_float_bits(magnitude) | field >> width << 31);
    }
    return true;
}

/* It touches only the kept positions of `addend`, so a -0 there stays. No sum has one. */
static size_t decode(const struct lp_codec *codec, const struct lp_pass *pass,
                     const uint8_t *payload, size_t bytes, const float *addend, float *out)
{
    if (!addend)
        memset(out, 0, pass->count * sizeof *out);
    else if (addend != out)
        memcpy(out, addend, pass->count * sizeof *out);
    struct reader reader = {payload, .bytes = bytes};
    for (size_t first = 0; first < pass->count; first += codec->block) {
        size_t count = LP_MIN(pass->count - first, (size_t)codec->block);
        if (!add_block(codec, &reader, out + first, count))
            return 0;
    }
    size_t size = lp_divide_up(reader.bits_read, 8);
    return size <= bytes ? size : 0;
}

/* ---- The row ---- */

static const struct lp_option density_option = {
    .key = "density",
    .values = "a number above 0 and at most 1, such as 0.0156 for 1 value in 64",
    .field = LP_FIELD(DENSITY),
    .kind = LP_REAL,
    .least = DBL_MIN,
    .most = 1,
};

static const struct lp_option bits_option = {
    .key = "bits",
    .values = "an integer from 1 to 16, or 32",
    .field = LP_FIELD(VALUE_BITS),
    .kind = LP_INTEGER,
    .least = 1,
    .most = UNROUNDED_BITS,
};

static const struct lp_option decay_option = {
    .key = "decay",
    .form = "decay=F",
    .values = "a number above 0 and at most 1, such as 0.95",
    .field = LP_FIELD(decay),
    .kind = LP_REAL,
    .least = DBL_MIN,
    .most = 1,
};

static bool match(const char *name, struct lp_codec *codec)
{
    codec->block = DEFAULT_BLOCK;
    codec->decay = 1;
    return strcmp(name, "topk") == 0;
}

/* These two defaults are set only now, so that the canonical name always has both. */
static lpcoll_result complete(struct lp_codec *codec)
{
    if (codec->DENSITY == 0)
        codec->DENSITY = (double)DEFAULT_KEPT / DEFAULT_BLOCK;
    if (codec->VALUE_BITS == 0)
        codec->VALUE_BITS = DEFAULT_BITS;
    if (has_levels(codec) && codec->VALUE_BITS > MOST_ROUNDED_BITS)
        return lp_fail_argument("bits must be %s", bits_option.values);
    return LPCOLL_SUCCESS;
}

const struct lp_family lp_topk_family = {
    .forms = "topk:density=D:bits=B",
    .match = match,
    .hints =
        (const struct lp_hint[]){
            {"top*", "write it as topk:density=0.0156:bits=2"},
            {"sparse*", "SparseLoCo's codec is topk:density=0.0156:bits=2:decay=0.95"},
            {0},
        },
    .options = {&density_option, &bits_option, &lp_block_option, &decay_option},
    .complete = complete,
    .sparsifies = true,
    .payload_version = 5,
    .tile = &lp_refined_passes,
    .pass = &(const struct lp_pass_coder){bound, encode, decode},
    .speed = {3e9, 20e9},
};
