/* lossless: exact's bits in fewer bytes. A tile is whichever is smaller: its values' byte planes,
 * without the runs of zeros, or a list of the values that differ from a base.
 *
 * That list does not depend on the base's values, though their exponents say which are likely to
 * change. So it can be checked without the base, and applied without reading all of that. */
#include <assert.h>
#include <string.h>

#include "base/dtype.h"
#include "base/util.h"
#include "codec/family.h"
#include "codec/kernels/float_bits.h"
#include "codec/pairs.h"
#include "codec/planes.h"

/* A tile's first byte. */
enum kind { PLAIN, PLANES, RUNS, CHANGES };

enum { MARK_WORDS = LP_TILE_VALUES / 64, SAMPLES = 64 };

/* Values that are kept, between zeros. */
struct run {
    uint16_t start, length;
};

struct workspace {
    union {
        struct lp_pairs pairs;
        struct {
            struct lp_planes planes;
            uint64_t kept[LP_TILE_VALUES]; /* the values of all runs, in the tile's type */
        };
    };
    uint64_t spare[LP_TILE_VALUES + 8]; /* a second payload, or decoded values that await adding */
    uint64_t marks[MARK_WORDS];         /* a bit for each value */
    struct run runs[LP_TILE_VALUES / 2];
    size_t run_count, kept_count;
};
static_assert(sizeof(struct workspace) <= LP_CODEC_SCRATCH_BYTES, "the scratch is too small");

/* What the functions below need of the codec and the tile. */
struct coder {
    const struct lp_kernels *kernels;
    struct workspace *work;
    const void *base;
    size_t size, count; /* of one value, and of the values */
    enum lp_transform transform;
};

static enum lp_transform transform_for(const struct lp_tile *tile)
{
    /* Values that are only moved travel as plain bits. */
    const struct lp_dtype_info *wide = lp_dtype_info(tile->wide);
    lpcoll_dtype type = lp_dtype_info(tile->dtype)->value;
    if (tile->wide != lp_plain_bits(wide->size) || lp_dtype_info(type)->size != wide->size)
        type = tile->wide;
    if (type >= LPCOLL_INT8 && type <= LPCOLL_INT64)
        return LP_TRANSFORM_SIGNED;
    return type >= LPCOLL_UINT8 && type <= LPCOLL_BOOL ? LP_TRANSFORM_NONE : LP_TRANSFORM_FLOAT;
}

static struct coder coder_for(const struct lp_codec *codec, const struct lp_tile *tile)
{
    return (struct coder){.kernels = codec->kernels,
                          .work = tile->scratch,
                          .base = tile->base,
                          .size = lp_dtype_info(tile->wide)->size,
                          .count = tile->count,
                          .transform = transform_for(tile)};
}

static struct lp_plane_coder plane_coder(const struct coder *coder, size_t count)
{
    return (struct lp_plane_coder){coder->kernels, &coder->work->planes, coder->size, count};
}

static size_t bound(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    (void)codec;
    return 1 + count * lp_dtype_info(wide)->size;
}

/* With a constant `size`, this is one load. */
LP_INLINE uint64_t value_at(const void *values, size_t size, size_t index)
{
    uint64_t value = 0;
    memcpy(&value, (const char *)values + index * size, size);
    return value;
}

/* Calls an inline function whose first argument is the size of a value, as a constant. */
#define WITH_SIZE(size, function, ...)                                                             \
    ((size) == 1   ? function(1, __VA_ARGS__)                                                      \
     : (size) == 2 ? function(2, __VA_ARGS__)                                                      \
     : (size) == 4 ? function(4, __VA_ARGS__)                                                      \
                   : function(8, __VA_ARGS__))

/* ---- Values by themselves ---- */

/* Lists the runs of marks, and their pairs. */
static void list_runs(struct workspace *work, size_t count)
{
    size_t edges = 0, last_edge = 0, words = lp_divide_up(count, 64);
    uint64_t carry = 0;
    for (size_t i = 0; i <= words; i++) {
        uint64_t word = i < words ? work->marks[i] : 0;
        for (uint64_t flips = word ^ (word << 1 | carry); flips; flips &= flips - 1, edges++) {
            size_t edge = 64 * i + (size_t)__builtin_ctzll(flips);
            work->pairs.numbers[edges % 2][edges / 2] = edge - last_edge - (edges > 0);
            last_edge = edge;
        }
        carry = word >> 63;
    }
    work->pairs.count = edges / 2;
}

/* Turns the pairs into runs. Returns false if they do not fit into the tile. */
static bool place_runs(struct workspace *work, size_t count)
{
    size_t next = 0; /* where a run may start */
    work->run_count = work->pairs.count;
    work->kept_count = 0;
    for (size_t i = 0; i < work->run_count; i++) {
        uint64_t gap = work->pairs.numbers[0][i], more = work->pairs.numbers[1][i];
        if (gap >= count || more >= count || next + gap + more >= count)
            return false;
        work->runs[i] = (struct run){(uint16_t)(next + gap), (uint16_t)(more + 1)};
        work->kept_count += more + 1;
        next += gap + more + 2;
    }
    return true;
}

static uint8_t *put_runs(const struct coder *coder, const char *values, uint8_t *at,
                         const uint8_t *limit)
{
    struct workspace *work = coder->work;
    list_runs(work, coder->count);
    place_runs(work, coder->count);
    at = lp_pairs_put(coder->kernels, &work->pairs, at, limit);
    if (!at || work->run_count == 0)
        return at;
    char *kept = (char *)work->kept;
    for (const struct run *run = work->runs; run < work->runs + work->run_count; run++)
        kept = mempcpy(kept, values + run->start * coder->size, run->length * coder->size);
    struct lp_plane_coder planes = plane_coder(coder, work->kept_count);
    return lp_planes_put(&planes, coder->transform, work->kept, at, limit);
}

static bool get_runs(const struct coder *coder, const uint8_t *at, const uint8_t *end, char *out)
{
    struct workspace *work = coder->work;
    at = lp_pairs_get(coder->kernels, at, end, 2, (struct lp_gap_hint){0}, &work->pairs);
    if (!at || !place_runs(work, coder->count))
        return false;
    struct lp_plane_coder planes = plane_coder(coder, work->kept_count);
    if (work->run_count ? !lp_planes_get(&planes, at, end, out ? work->kept : NULL) : at != end)
        return false;
    if (!out)
        return true;
    memset(out, 0, coder->count * coder->size);
    const char *kept = (const char *)work->kept;
    for (const struct run *run = work->runs; run < work->runs + work->run_count; run++) {
        memcpy(out + run->start * coder->size, kept, run->length * coder->size);
        kept += run->length * coder->size;
    }
    return true;
}

/* Marks the values to keep. Returns false if taking out the zeros is not worth while. */
static bool mark_runs(const struct coder *coder, const void *values)
{
    uint64_t *marks = coder->work->marks;
    size_t count = coder->count;
    size_t others = coder->kernels->mark_differences(values, NULL, coder->size, count, marks);
    /* A zero's exponent is far from the others, but among integers it is a number like any. */
    if (coder->transform == LP_TRANSFORM_FLOAT || others <= count / 8)
        return count - others > count / 2048;
    bool any = false;
    for (size_t i = 0; i < lp_divide_up(count, 64); i++) {
        any |= !marks[i];
        if (marks[i])
            marks[i] = UINT64_MAX >> (64 - LP_MIN(count - 64 * i, (size_t)64));
    }
    return any;
}

/* Each put_ function returns the end of what it writes, or NULL if that would be beyond `limit`. */
static uint8_t *put_values(const struct coder *coder, const void *values, uint8_t *at,
                           const uint8_t *limit)
{
    if (mark_runs(coder, values)) {
        *at = RUNS;
        return put_runs(coder, values, at + 1, limit);
    }
    *at = PLANES;
    struct lp_plane_coder planes = plane_coder(coder, coder->count);
    return lp_planes_put(&planes, coder->transform, values, at + 1, limit);
}

/* Whether the first few values prove that put_values needs more than `bytes`. A bit that varies
 * between values other than zero takes a bit for each of them, and so does a plane's Rice code. */
static bool values_exceed(const struct coder *coder, const void *values, size_t bytes)
{
    size_t size = coder->size, count = LP_MIN(coder->count, 16 * bytes + 64);
    if (coder->kernels->mark_differences(values, NULL, size, count, coder->work->marks) < 8 * bytes)
        return false;
    uint64_t first = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t value = value_at(values, size, i);
        if (first && value && value != first)
            return true;
        first = first ? first : value;
    }
    return false;
}

/* ---- Changes from a base ---- */

/* Numbers the differences -1, 1, -2, 2 and so on from 0. They wrap around, as integers do. */
LP_INLINE uint64_t difference_at(size_t size, const void *values, const void *base, size_t index)
{
    size_t unused = 64 - 8 * size;
    uint64_t raised = (value_at(values, size, index) - value_at(base, size, index)) << unused;
    return ((raised << 1 ^ -(raised >> 63)) >> unused) - 1;
}

LP_INLINE void list_changes(size_t size, const struct coder *coder, const void *values)
{
    struct workspace *work = coder->work;
    const void *base = coder->base;
    size_t count = 0, next = 0, words = lp_divide_up(coder->count, 64);
    for (size_t i = 0; i < words; i++) {
        for (uint64_t word = work->marks[i]; word; word &= word - 1, count++) {
            size_t index = 64 * i + (size_t)__builtin_ctzll(word);
            work->pairs.numbers[0][count] = index - next;
            work->pairs.numbers[1][count] = difference_at(size, values, base, index);
            next = index + 1;
        }
    }
    work->pairs.count = count;
}

LP_INLINE void apply_changes(size_t size, const struct lp_pairs *pairs, char *values)
{
    size_t count = pairs->count;
    for (size_t i = 0, next = 0; i < count; i++) {
        size_t index = next + pairs->numbers[0][i];
        uint64_t folded = pairs->numbers[1][i] + 1;
        uint64_t value = value_at(values, size, index) + (folded >> 1 ^ -(folded & 1));
        memcpy(values + index * size, &value, size);
        next = index + 1;
    }
}

/* Takes the changed values from the marks. */
static uint8_t *put_changes(const struct coder *coder, const void *values, uint8_t *at,
                            const uint8_t *limit)
{
    *at = CHANGES;
    WITH_SIZE(coder->size, list_changes, coder, values);
    return lp_pairs_put(coder->kernels, &coder->work->pairs, at + 1, limit);
}

static bool get_changes(const struct coder *coder, const uint8_t *at, const uint8_t *end, void *out)
{
    struct lp_pairs *pairs = &coder->work->pairs;
    struct lp_gap_hint hint = {out == coder->base ? out : NULL, coder->size};
    if (lp_pairs_get(coder->kernels, at, end, out ? 2 : 1, hint, pairs) != end)
        return false;
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it supposes a tile with no scratch
    uint64_t span = pairs->count, any = 0;
    for (size_t i = 0; i < pairs->count; i++) {
        span += pairs->numbers[0][i];
        any |= pairs->numbers[0][i];
    }
    if (any >= LP_TILE_VALUES || span > coder->count) /* the first rules out an overflow */
        return false;
    if (out && out != coder->base)
        memcpy(out, coder->base, coder->count * coder->size);
    if (out)
        WITH_SIZE(coder->size, apply_changes, pairs, out);
    return true;
}

/* An estimate from a sample, on the low side. */
static size_t least_bytes_of_changes(const struct coder *coder, const void *values)
{
    size_t step = lp_divide_up(coder->count, SAMPLES) | 1, bits = 0;
    for (size_t i = 0; i < coder->count; i += step) {
        uint64_t folded = difference_at(coder->size, values, coder->base, i) + 1;
        bits += folded ? 65 - (size_t)__builtin_clzll(folded) : 0;
    }
    return bits * step / 8;
}

/* ---- Tiles ---- */

typedef uint8_t *put_function(const struct coder *, const void *, uint8_t *, const uint8_t *);

/* Replaces the `bytes` of a payload by another form of it, if that has fewer. */
static size_t try_instead(put_function *put, const struct coder *coder, const void *values,
                          uint8_t *payload, size_t bytes)
{
    uint8_t *spare = (uint8_t *)coder->work->spare;
    uint8_t *end = put(coder, values, spare, spare + bytes - 1);
    if (!end)
        return bytes;
    memcpy(payload, spare, (size_t)(end - spare));
    return (size_t)(end - spare);
}

static size_t put_or_copy(put_function *put, const struct coder *coder, const void *values,
                          uint8_t *payload)
{
    size_t plain = coder->count * coder->size;
    uint8_t *end = plain > LP_UNARY_SLACK
                       ? put(coder, values, payload, payload + plain - LP_UNARY_SLACK)
                       : NULL;
    if (end)
        return (size_t)(end - payload);
    payload[0] = PLAIN;
    memcpy(payload + 1, values, plain);
    return 1 + plain;
}

static size_t mark_changes(const struct coder *coder, const void *values)
{
    return coder->kernels->mark_differences(values, coder->base, coder->size, coder->count,
                                            coder->work->marks);
}

/* The likelier form comes first, and the other only if it has a chance. */
static size_t encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                     uint8_t *payload, double *squared_error)
{
    (void)squared_error;
    struct coder coder = coder_for(codec, tile);
    if (coder.base && mark_changes(&coder, values) <= coder.count / 2) {
        size_t bytes = put_or_copy(put_changes, &coder, values, payload);
        return values_exceed(&coder, values, bytes)
                   ? bytes
                   : try_instead(put_values, &coder, values, payload, bytes);
    }
    size_t bytes = put_or_copy(put_values, &coder, values, payload);
    if (!coder.base || least_bytes_of_changes(&coder, values) >= bytes)
        return bytes;
    mark_changes(&coder, values);
    return try_instead(put_changes, &coder, values, payload, bytes);
}

/* With no `out`, it only checks. */
static bool get_tile(const struct coder *coder, bool has_base, const uint8_t *payload, size_t bytes,
                     void *out)
{
    if (bytes == 0)
        return false;
    const uint8_t *at = payload + 1, *end = payload + bytes;
    struct lp_plane_coder planes = plane_coder(coder, coder->count);
    switch (payload[0]) {
    case PLAIN:
        if (bytes - 1 != coder->count * coder->size)
            return false;
        if (out)
            memcpy(out, at, bytes - 1);
        return true;
    case PLANES:
        return lp_planes_get(&planes, at, end, out);
    case RUNS:
        return get_runs(coder, at, end, out);
    case CHANGES:
        return has_base && get_changes(coder, at, end, out);
    default:
        return false;
    }
}

static bool check(const struct lp_codec *codec, const struct lp_tile *tile, bool has_base,
                  const uint8_t *payload, size_t bytes)
{
    struct coder coder = coder_for(codec, tile);
    return get_tile(&coder, has_base, payload, bytes, NULL);
}

static bool decode(const struct lp_codec *codec, const struct lp_tile *tile, const uint8_t *payload,
                   size_t bytes, const void *addend, void *out)
{
    struct coder coder = coder_for(codec, tile);
    if (!get_tile(&coder, tile->base != NULL, payload, bytes, addend ? coder.work->spare : out))
        return false;
    if (addend)
        lp_deliver(tile->wide, coder.work->spare, addend, out, tile->count);
    return true;
}

/* Of typical floats, whose exponents take 5 bits less. */
static size_t expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    return bound(codec, wide, count) - (lp_dtype_info(wide)->size > 1 ? 5 * count / 8 : 0);
}

static const struct lp_tile_coder tile_coder = {
    .bound = bound,
    .expected_bytes = expected_bytes,
    .encode = encode,
    .decode = decode,
    .check = check,
};

const struct lp_family lp_lossless_family = {
    .forms = "lossless",
    .name = "lossless",
    .lossless = true,
    .any_dtype = true,
    .any_op = true,
    .takes_base = true,
    .payload_version = 4,
    .tile = &tile_coder,
    .speed = {8e9, 9e9},
};
