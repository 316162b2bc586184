/* adaptive:atol: values are rounded to the multiples of one step, and each block takes the bits
 * that its range needs. The passes of adaptive:tol would take more, since their rotation lowers the
 * squared error but raises the largest. A block that no grid suits is sent exact. */
#include <assert.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "codec/arith.h"
#include "codec/bit_writer.h"
#include "codec/kernels/kernels.h"
#include "codec/tolerance.h"

enum { BLOCKS = LP_TILE_VALUES / LP_GRID_BLOCK, GRID_TILE = 1 };

/* A block on the grid has the symbol SYMBOL_GRID + its width. */
enum { SYMBOL_ZERO, SYMBOL_EXACT, SYMBOL_GRID };

struct workspace {
    double padded[LP_TILE_VALUES]; /* values of the tile's type, up to a whole block */
    double errors[LP_TILE_VALUES]; /* likewise */
    double peaks[BLOCKS];
    int64_t symbols[BLOCKS], bases[BLOCKS]; /* only blocks on the grid have a base */
    /* Kernels and columns run past their last byte, so they work here. */
    uint8_t head[LP_TILE_MAX_BYTES / 8];
    uint8_t body[LP_TILE_MAX_BYTES];
};
static_assert(sizeof(struct workspace) <= LP_CODEC_SCRATCH_BYTES, "the scratch is too small");

/* ---- Columns: a number for each block ---- */

enum { COLUMN_HEADER_BYTES = sizeof(int64_t) + 1 };

/* Writes the least number, a width, and a stream of what each exceeds the least by. */
static uint8_t *put_column(uint8_t *at, const int64_t *numbers, size_t count)
{
    int64_t least = count ? numbers[0] : 0, most = least;
    for (size_t i = 0; i < count; i++) {
        least = LP_MIN(least, numbers[i]);
        most = LP_MAX(most, numbers[i]);
    }
    int width = lp_bit_width((uint64_t)(most - least));
    memcpy(at, &least, sizeof least);
    at[sizeof least] = (uint8_t)width;

    struct lp_bit_writer writer = {.at = at + COLUMN_HEADER_BYTES};
    for (size_t i = 0; i < count; i++)
        lp_bits_put(&writer, (uint64_t)(numbers[i] - least), (unsigned)width);
    return lp_bits_end(&writer);
}

/* Returns NULL if the column is malformed or goes beyond `end`. It may read 8 bytes more. */
static const uint8_t *get_column(const uint8_t *at, const uint8_t *end, int64_t *numbers,
                                 size_t count)
{
    const int64_t limit = INT64_C(1) << LP_GRID_MAX_WIDTH;
    if (end - at < COLUMN_HEADER_BYTES)
        return NULL;
    int64_t least;
    memcpy(&least, at, sizeof least);
    size_t width = at[sizeof least], bytes = lp_divide_up(count * width, 8);
    at += COLUMN_HEADER_BYTES;
    if (least < -limit || least > limit || width > LP_GRID_MAX_WIDTH || bytes > (size_t)(end - at))
        return NULL;
    for (size_t i = 0; i < count; i++) {
        uint64_t word;
        memcpy(&word, at + i * width / 8, sizeof word);
        numbers[i] = least + (int64_t)(word >> i * width % 8 & ((UINT64_C(1) << width) - 1));
    }
    return at + bytes;
}

/* ---- The step ---- */

/* Of the type that decoded values end up in. */
struct precision {
    double largest;
    double roundoff,
        least_error; /* a rounding to it errs by the larger of these: a share, or this */
};

static struct precision precision_of(const struct lp_tile *tile)
{
    if (tile->wide == LPCOLL_FLOAT64) /* it is not rounded again */
        return (struct precision){DBL_MAX, 0, 0};
    if (tile->dtype == LPCOLL_FLOAT16)
        return (struct precision){65504, 0x1p-11 + 0x1p-23, 0x1p-24};
    if (tile->dtype == LPCOLL_BFLOAT16)
        return (struct precision){0x1.fep127, 0x1p-8 + 0x1p-23, 0x1p-133};
    return (struct precision){FLT_MAX, 0x1p-24, 0x1p-150};
}

/* For each real value. The errors of a complex element's two add up at a right angle. */
static double tolerance_of(const struct lp_tile *tile)
{
    bool is_complex = lp_dtype_info(tile->dtype)->value != tile->dtype;
    return is_complex ? 0.707 * tile->tolerance : tile->tolerance;
}

struct plan {
    struct lp_grid grid;
    double reach; /* the largest magnitude that may go on the grid */
};

static struct lp_grid grid_of(const struct lp_codec *codec, const struct lp_tile *tile, double step)
{
    return (struct lp_grid){step, 1 / step, lp_pass_noise(codec->seed, tile->key, 0), tile->wide,
                            codec->rounding};
}

/* Three errors must fit into the tolerance: the grid's, that of the arithmetic in float64, and the
 * rounding to the array's type. The last is at most the sum of the others, since the value itself
 * is one to which it could round. */
static struct plan make_plan(const struct lp_codec *codec, const struct lp_tile *tile,
                             const double *peaks, size_t blocks)
{
    const double margin = 1 - 0x1p-10; /* for this function's roundings, and for double rounding */
    struct precision type = precision_of(tile);
    double allowed = margin * LP_MIN(tolerance_of(tile), type.largest / 16);
    /* Beyond this, float64 cannot tell the steps apart, or a rounded value could overflow. */
    double reach = LP_MIN(0x1p47 * allowed, margin * type.largest - allowed), peak = 0;
    for (size_t i = 0; i < blocks; i++)
        if (peaks[i] <= reach)
            peak = LP_MAX(peak, peaks[i]);

    double of_type = LP_MAX(type.roundoff * (peak + allowed), type.least_error);
    double of_grid = allowed - LP_MIN(of_type, allowed / 2) - 0x1p-50 * peak;
    double step = codec->rounding == LP_STOCHASTIC ? of_grid : 2 * of_grid;
    return (struct plan){grid_of(codec, tile, step), reach};
}

/* ---- Tiles ---- */

static size_t block_bytes(const struct lp_tile *tile)
{
    return LP_GRID_BLOCK * lp_dtype_info(tile->wide)->size;
}

/* Repeats the last value, which leaves its block's range as it is. */
static const char *padded_values(const struct lp_tile *tile, const void *values)
{
    if (tile->count % LP_GRID_BLOCK == 0)
        return values;
    size_t size = lp_dtype_info(tile->wide)->size;
    char *padded = memcpy(((struct workspace *)tile->scratch)->padded, values, tile->count * size);
    for (size_t i = tile->count; i % LP_GRID_BLOCK != 0; i++)
        memcpy(padded + i * size, padded + (i - 1) * size, size);
    return padded;
}

struct sizes {
    size_t head, body;
};

/* Fills the workspace's head, body and errors. */
static struct sizes encode_blocks(const struct lp_codec *codec, const struct lp_tile *tile,
                                  const char *values)
{
    struct workspace *work = tile->scratch;
    size_t blocks = lp_divide_up(tile->count, LP_GRID_BLOCK), bytes = block_bytes(tile), bases = 0;
    codec->kernels->grid_peaks(tile->wide, values, blocks, work->peaks);
    struct plan plan = make_plan(codec, tile, work->peaks, blocks);
    /* Dropping small values would bias random rounding. */
    double negligible = codec->rounding == LP_NEAREST ? tolerance_of(tile) : 0;

    uint8_t *body = work->body;
    for (size_t i = 0; i < blocks; i++) {
        char *errors = (char *)work->errors + i * bytes;
        if (work->peaks[i] <= negligible) {
            work->symbols[i] = SYMBOL_ZERO;
            memcpy(errors, values + i * bytes, bytes);
            continue;
        }
        if (work->peaks[i] <= plan.reach) {
            struct lp_grid_block block = codec->kernels->grid_encode(
                &plan.grid, values, i * LP_GRID_BLOCK, body, work->errors);
            if (lp_grid_code_bytes(block.width) < bytes) {
                work->symbols[i] = SYMBOL_GRID + block.width;
                work->bases[bases++] = block.base;
                body += lp_grid_code_bytes(block.width);
                continue;
            }
        }
        work->symbols[i] = SYMBOL_EXACT;
        memset(errors, 0, bytes);
        memcpy(body, values + i * bytes, bytes);
        body += bytes;
    }

    work->head[0] = GRID_TILE;
    memcpy(work->head + 1, &plan.grid.step, sizeof(double));
    uint8_t *head = put_column(work->head + 1 + sizeof(double), work->symbols, blocks);
    head = put_column(head, work->bases, bases);
    return (struct sizes){(size_t)(head - work->head), (size_t)(body - work->body)};
}

static size_t encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                     uint8_t *payload, double *squared_error)
{
    struct workspace *work = tile->scratch;
    if (tile->tolerance < 0x1p-1000) /* a step would have no reciprocal */
        return lp_exact_tile_encode(tile, values, payload);
    struct sizes sizes = encode_blocks(codec, tile, padded_values(tile, values));
    if (sizes.head + sizes.body >= lp_codec_bound(codec, tile->wide, tile->count))
        return lp_exact_tile_encode(tile, values, payload);
    memcpy(payload, work->head, sizes.head);
    memcpy(payload + sizes.head, work->body, sizes.body);
    *squared_error += lp_sum_squares(tile->wide, work->errors, tile->count);
    return sizes.head + sizes.body;
}

/* Reads both columns. Returns where the blocks start, or NULL unless they end at `end`. */
static const uint8_t *read_columns(const struct lp_tile *tile, const uint8_t *at,
                                   const uint8_t *end)
{
    struct workspace *work = tile->scratch;
    size_t blocks = lp_divide_up(tile->count, LP_GRID_BLOCK), bases = 0, bytes = 0;
    at = get_column(at, end, work->symbols, blocks);
    if (!at)
        return NULL;
    for (size_t i = 0; i < blocks; i++) {
        int64_t symbol = work->symbols[i];
        if (symbol < 0 || symbol > SYMBOL_GRID + LP_GRID_MAX_WIDTH)
            return NULL;
        if (symbol == SYMBOL_EXACT)
            bytes += block_bytes(tile);
        if (symbol >= SYMBOL_GRID) {
            bytes += lp_grid_code_bytes((int)symbol - SYMBOL_GRID);
            bases++;
        }
    }
    at = get_column(at, end, work->bases, bases);
    return at && (size_t)(end - at) == bytes ? at : NULL;
}

static void decode_blocks(const struct lp_codec *codec, const struct lp_tile *tile,
                          const struct lp_grid *grid, const uint8_t *at, char *out)
{
    struct workspace *work = tile->scratch;
    const int64_t *base = work->bases;
    size_t bytes = block_bytes(tile);
    for (size_t i = 0; i * LP_GRID_BLOCK < tile->count; i++) {
        if (work->symbols[i] == SYMBOL_ZERO) {
            memset(out + i * bytes, 0, bytes);
        } else if (work->symbols[i] == SYMBOL_EXACT) {
            memcpy(out + i * bytes, at, bytes);
            at += bytes;
        } else {
            struct lp_grid_block block = {*base++, (int)work->symbols[i] - SYMBOL_GRID};
            codec->kernels->grid_decode(grid, block, at, i * LP_GRID_BLOCK, out);
            at += lp_grid_code_bytes(block.width);
        }
    }
}

static bool decode(const struct lp_codec *codec, const struct lp_tile *tile, const uint8_t *payload,
                   size_t bytes, const void *addend, void *out)
{
    double step;
    if (bytes > 0 && payload[0] != GRID_TILE)
        return lp_exact_tile_decode(tile, payload, bytes, addend, out);
    if (bytes < 1 + sizeof step || bytes > lp_codec_bound(codec, tile->wide, tile->count))
        return false;
    memcpy(&step, payload + 1, sizeof step);
    struct workspace *work = tile->scratch;
    memcpy(work->body, payload, bytes);
    const uint8_t *at = read_columns(tile, work->body + 1 + sizeof step, work->body + bytes);
    if (!at || !(step > 0 && step <= DBL_MAX))
        return false;

    struct lp_grid grid = grid_of(codec, tile, step);
    bool is_direct = !addend && tile->count % LP_GRID_BLOCK == 0;
    decode_blocks(codec, tile, &grid, at, is_direct ? out : work->padded);
    if (!is_direct)
        lp_deliver(tile->wide, work->padded, addend, out, tile->count);
    return true;
}

/* A guess, for want of the values' range: 12 bits. */
static size_t expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    (void)codec;
    (void)wide;
    return lp_divide_up(12 * count, 8);
}

static const struct lp_option atol_option = {
    .key = "atol",
    .values = "a finite number above 0; for no error at all, use exact",
    .field = LP_FIELD(tolerance),
    .kind = LP_OPEN_REAL,
    .most = INFINITY,
};

static lpcoll_result complete(struct lp_codec *codec)
{
    if (codec->bits > 0 || codec->refine)
        return lp_fail_argument("atol= chooses the bits itself, so it excludes bits= and refine=");
    return LPCOLL_SUCCESS;
}

const struct lp_family lp_absolute_family = {
    .forms = "adaptive:atol=A",
    .name = "adaptive",
    .options = {&lp_bits_option, &atol_option, &lp_rounding_option, &lp_seed_option,
                &lp_refine_option},
    .required = &atol_option,
    .complete = complete,
    .bounds_each_value = true,
    .tile = &(const struct lp_tile_coder){.bound = lp_exact_tile_bytes,
                                          .expected_bytes = expected_bytes,
                                          .encode = encode,
                                          .decode = decode},
    .speed = {2.6e9, 4.7e9},
    .measured = {5.7e9, 9e9},
};
