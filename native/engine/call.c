#include "engine/call.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/arith.h"

/* Smaller arrays are norms, losses and counters: a default codec leaves them exact. */
enum { SMALLEST_LOSSY_BY_DEFAULT = 4096 };

static const char *const op_names[] = {"sum", "avg", "min", "max", "prod"};

static const struct lp_codec exact_codec = {.name = "exact", .exact = true};

/* ---- Codecs ---- */

/* A program names the same codec over and over, and parsing takes longer than a small call. */
static lpcoll_result parse_codec(const char *text, struct lp_codec *codec)
{
    static _Thread_local char last_text[LP_CODEC_NAME_BYTES];
    static _Thread_local struct lp_codec last_codec;
    if (last_text[0] && strcmp(text, last_text) == 0) {
        *codec = last_codec;
        return LPCOLL_SUCCESS;
    }
    LP_TRY(lp_codec_parse(text, codec));
    size_t length = strlen(text);
    if (length < sizeof last_text) {
        memcpy(last_text, text, length + 1);
        last_codec = *codec;
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result resolve_codec(struct lp_segment *segment, const lpcoll_array *array,
                                   lpcoll_op op, const struct lp_codec *fallback)
{
    const struct lp_dtype_info *dtype = lp_dtype_info(array->dtype);
    bool sums = op == LPCOLL_SUM || op == LPCOLL_AVG;
    struct lp_codec *codec = &segment->codec;
    if (array->codec)
        LP_TRY(parse_codec(array->codec, codec));
    else
        *codec = *fallback;

    if (array->residual && !(dtype->is_float && sums))
        return lp_fail_argument("error feedback needs floats and op sum or avg, not %s and %s",
                                dtype->name, op_names[op]);
    if (array->residual && codec->tolerance > 0)
        return lp_fail_argument("codec %s bounds the error of each call, which error feedback "
                                "would break; use one or the other",
                                codec->name);
    if (array->codec && !codec->exact && !dtype->is_float)
        return lp_fail_argument("codec %s is lossy and needs floats, not %s; use exact",
                                codec->name, dtype->name);
    if (array->codec && !codec->exact && !sums)
        return lp_fail_argument("codec %s is lossy and needs op sum or avg, not %s; use exact",
                                codec->name, op_names[op]);
    if (codec->exact || !dtype->is_float || !sums ||
        (!array->codec && segment->count < SMALLEST_LOSSY_BY_DEFAULT))
        *codec = exact_codec;
    return LPCOLL_SUCCESS;
}

/* ---- Arrays ---- */

static lpcoll_result check_array(const lpcoll_array *array, lpcoll_op op)
{
    const struct lp_dtype_info *dtype = lp_dtype_info(array->dtype);
    if (!dtype)
        return lp_fail_argument("%d is not an lpcoll_dtype", (int)array->dtype);
    if (op == LPCOLL_AVG && !dtype->is_float)
        return lp_fail_argument("op avg needs floats, not %s; use sum and divide", dtype->name);
    if ((op == LPCOLL_MIN || op == LPCOLL_MAX) && dtype->value != array->dtype)
        return lp_fail_argument("%s has no order, so no %s; use sum, avg or prod", dtype->name,
                                op_names[op]);
    if (array->count > (uint64_t)PTRDIFF_MAX / 16)
        return lp_fail_argument("a count of %llu is more than memory holds",
                                (unsigned long long)array->count);
    if (array->count > 0 && (!array->input || !array->output))
        return lp_fail_argument("input and output may be NULL only if the count is 0");
    size_t alignment = lp_dtype_info(dtype->value)->size;
    if (array->count > 0 && ((uintptr_t)array->input | (uintptr_t)array->output) % alignment)
        return lp_fail_argument("arrays of %s must be aligned to %zu bytes", dtype->name,
                                alignment);
    return LPCOLL_SUCCESS;
}

static lpcoll_result add_segment(struct lp_call *call, const lpcoll_array *array,
                                 const struct lp_codec *fallback)
{
    LP_TRY(check_array(array, call->op));
    const struct lp_dtype_info *dtype = lp_dtype_info(array->dtype);
    struct lp_segment *segment = &call->segments[call->segment_count];
    segment->input = array->input;
    segment->output = array->output;
    segment->residual = array->residual;
    segment->dtype = array->dtype;
    segment->value = dtype->value;
    segment->wide = dtype->wide;
    segment->value_bytes = lp_dtype_info(dtype->value)->size;
    segment->wide_bytes = lp_dtype_info(dtype->wide)->size;
    segment->count = dtype->value == array->dtype ? array->count : 2 * array->count;
    segment->shift = 0;
    LP_TRY(resolve_codec(segment, array, call->op, fallback));

    /* float16 has headroom enough in its float32 sums, and none to spare at the small end. */
    bool needs_headroom = call->op == LPCOLL_AVG && array->dtype != LPCOLL_FLOAT16;
    segment->headroom = needs_headroom ? 1 << lp_floor_log2(2 * call->size - 1) : 1;

    segment->first_value = call->values;
    segment->first_tile = 0;
    if (call->segment_count++ > 0)
        segment->first_tile =
            segment[-1].first_tile + lp_divide_up(segment[-1].count, LP_TILE_VALUES);
    call->values += segment->count;
    call->lossy |= !segment->codec.exact;
    call->aps |= segment->codec.aps;
    return LPCOLL_SUCCESS;
}

/* ---- Overlap ---- */

struct extent {
    uintptr_t begin, end;
    bool written;
};

enum { EXTENTS_PER_SEGMENT = 3 };

static int by_address(const void *a, const void *b)
{
    uintptr_t left = ((const struct extent *)a)->begin;
    uintptr_t right = ((const struct extent *)b)->begin;
    return (left > right) - (left < right);
}

static void add_extent(struct extent *extents, size_t *count, const void *memory, uint64_t bytes,
                       bool written)
{
    if (memory && bytes > 0)
        extents[(*count)++] =
            (struct extent){(uintptr_t)memory, (uintptr_t)memory + bytes, written};
}

static bool writes_overlap(const struct lp_call *call, struct extent *extents)
{
    size_t count = 0;
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        uint64_t bytes = segment->count * segment->value_bytes;
        add_extent(extents, &count, segment->output, bytes, true);
        if (segment->input != segment->output)
            add_extent(extents, &count, segment->input, bytes, false);
        add_extent(extents, &count, segment->residual, segment->count * sizeof(float), true);
    }
    if (count > 1)
        qsort(extents, count, sizeof *extents, by_address);

    uintptr_t used_until = 0;
    uintptr_t written_until = 0;
    for (const struct extent *extent = extents; extent < extents + count; extent++) {
        if (extent->begin < (extent->written ? used_until : written_until))
            return true;
        used_until = LP_MAX(used_until, extent->end);
        if (extent->written)
            written_until = extent->end;
    }
    return false;
}

static lpcoll_result check_overlap(const struct lp_call *call)
{
    struct extent few[EXTENTS_PER_SEGMENT];
    struct extent *extents = few;
    if (call->segment_count > 1)
        extents = lp_allocate(call->segment_count, sizeof few);
    if (!extents)
        return LPCOLL_ERROR_SYSTEM;
    bool overlap = writes_overlap(call, extents);
    if (extents != few)
        free(extents);
    if (overlap)
        return lp_fail_argument("the arrays overlap: an output must be either its own input or "
                                "apart from every other array of the call");
    return LPCOLL_SUCCESS;
}

/* ---- The call ---- */

static void copy_name(char *field, size_t bytes, const char *name)
{
    memcpy(field, name, strnlen(name, bytes - 1));
}

#define COPY_NAME(field, name) copy_name(field, sizeof(field), name)

static void sign(struct lp_call *call, const struct lp_arguments *arguments)
{
    struct lp_signature *signature = &call->signature;
    *signature = (struct lp_signature){.arrays = call->segment_count};
    COPY_NAME(signature->collective, arguments->collective);
    COPY_NAME(signature->op, op_names[call->op]);
    COPY_NAME(signature->algorithm, call->algorithm->name);
    if (call->segment_count > 0) {
        COPY_NAME(signature->dtype, lp_dtype_info(call->segments[0].dtype)->name);
        COPY_NAME(signature->codec, call->segments[0].codec.name);
    }

    uint64_t hash =
        lp_hash_text(lp_hash_text(call->op, signature->collective), signature->algorithm);
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        hash =
            lp_hash(lp_hash(lp_hash(hash, segment->count), segment->dtype), segment->codec.digest);
        signature->count += arguments->arrays[i].count;
    }
    signature->hash = hash;
}

lpcoll_result lp_call_init(struct lp_call *call, struct lp_segment *segments,
                           const struct lp_arguments *arguments, const struct lp_defaults *defaults)
{
    if ((unsigned)arguments->op >= LP_LENGTH(op_names))
        return lp_fail_argument("%d is not an lpcoll_op", (int)arguments->op);
    if (arguments->array_count > 0 && !arguments->arrays)
        return lp_fail_argument("arrays may be NULL only if there are none");
    *call = (struct lp_call){.algorithm = defaults->algorithm,
                             .op = arguments->op,
                             .size = defaults->topology->size,
                             .segments = segments};
    if (arguments->algorithm)
        LP_TRY(lp_algorithm_find(arguments->algorithm, &call->algorithm));

    uint64_t bytes = 0;
    for (size_t i = 0; i < arguments->array_count; i++) {
        LP_TRY(add_segment(call, &arguments->arrays[i], &defaults->codec));
        bytes += segments[i].count * segments[i].value_bytes;
    }
    LP_TRY(check_overlap(call));
    if (!call->algorithm)
        call->algorithm = lp_algorithm_choose(defaults->topology, bytes, call->lossy);
    sign(call, arguments);
    return LPCOLL_SUCCESS;
}

void lp_call_clear_residuals(const struct lp_call *call)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (segment->residual)
            memset(segment->residual, 0, segment->count * sizeof(float));
    }
}
