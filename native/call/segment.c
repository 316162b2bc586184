#include "call/segment.h"

#include <string.h>

#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "codec/family.h"

/* Smaller arrays are norms, losses and counters: a default codec leaves them exact. */
enum { SMALLEST_CODED_BY_DEFAULT = 4096 };

const char *lp_op_name(lpcoll_op op)
{
    static const char *const names[] = {"sum", "avg", "min", "max", "prod"};
    return (unsigned)op < LP_LENGTH(names) ? names[op] : NULL;
}

lpcoll_result lp_check_buffer(const void *buffer, uint64_t count, lpcoll_dtype dtype,
                              const char *what)
{
    const struct lp_dtype_info *info = lp_dtype_info(dtype);
    if (!info)
        return lp_fail_argument("%d is not an lpcoll_dtype", (int)dtype);
    if (count > (uint64_t)PTRDIFF_MAX / 16 / LPCOLL_MAX_RANKS)
        return lp_fail_argument("a count of %llu is more than memory holds",
                                (unsigned long long)count);
    if (count > 0 && !buffer)
        return lp_fail_argument("the %s may be NULL only if the count is 0", what);
    size_t alignment = lp_dtype_info(info->value)->size;
    if (count > 0 && (uintptr_t)buffer % alignment)
        return lp_fail_argument("an %s of %s must be aligned to %zu bytes", what, info->name,
                                alignment);
    return LPCOLL_SUCCESS;
}

static lpcoll_result check_op(const lpcoll_array *array, const struct lp_reduce_spec *spec)
{
    const struct lp_dtype_info *dtype = lp_dtype_info(array->dtype);
    lpcoll_op op = spec->op;
    if (spec->reduces && dtype->only_moved)
        return lp_fail_argument("%s can be moved, but not reduced; convert it to bfloat16 or "
                                "float32, and name a codec such as e4m3 to send 8 bits",
                                dtype->name);
    if (op == LPCOLL_AVG && !dtype->is_float)
        return lp_fail_argument("op avg needs floats, not %s; use sum and divide", dtype->name);
    if ((op == LPCOLL_MIN || op == LPCOLL_MAX) && dtype->value != array->dtype)
        return lp_fail_argument("%s has no order, so no %s; use sum, avg or prod", dtype->name,
                                lp_op_name(op));
    return LPCOLL_SUCCESS;
}

/* A program names the same codec over and over, and parsing takes longer than a small call. *codec
 * lasts until this thread parses another. */
static lpcoll_result parse_codec(const char *text, const struct lp_codec **codec)
{
    static _Thread_local char last_text[LP_CODEC_NAME_BYTES];
    static _Thread_local struct lp_codec last_codec;
    *codec = &last_codec;
    if (last_text[0] && strcmp(text, last_text) == 0)
        return LPCOLL_SUCCESS;
    last_text[0] = '\0';
    LP_TRY(lp_codec_parse(text, &last_codec));
    size_t length = strlen(text);
    if (length < sizeof last_text)
        memcpy(last_text, text, length + 1);
    return LPCOLL_SUCCESS;
}

static bool sums(lpcoll_op op)
{
    return op == LPCOLL_SUM || op == LPCOLL_AVG;
}

static lpcoll_result check_feedback(const struct lp_codec *codec, const struct lp_dtype_info *dtype,
                                    const struct lp_reduce_spec *spec)
{
    if (!spec->reduces)
        return lp_fail_argument("error feedback is for reductions; leave the residual NULL");
    if (!dtype->is_float || !sums(spec->op))
        return lp_fail_argument("error feedback needs floats and op sum or avg, not %s and %s",
                                dtype->name, lp_op_name(spec->op));
    if (codec->tolerance > 0)
        return lp_fail_argument("codec %s bounds the error of each call, which error feedback "
                                "would break; use one or the other",
                                codec->name);
    return LPCOLL_SUCCESS;
}

/* A codec that the array names must suit it. A default one applies only where it does. */
static lpcoll_result resolve_codec(struct lp_codec *codec, const lpcoll_array *array,
                                   uint64_t values, const struct lp_reduce_spec *spec)
{
    const struct lp_dtype_info *dtype = lp_dtype_info(array->dtype);
    const struct lp_codec *wanted = spec->default_codec ? spec->default_codec : &lp_exact_codec;
    if (array->codec)
        LP_TRY(parse_codec(array->codec, &wanted));
    if (array->residual)
        LP_TRY(check_feedback(wanted, dtype, spec));

    bool takes_dtype = wanted->family->any_dtype || dtype->is_float;
    bool takes_op = wanted->family->any_op || sums(spec->op);
    const char *needs = wanted->lossless ? "needs" : "is lossy and needs";
    if (array->codec && !takes_dtype && dtype->only_moved)
        return lp_fail_argument("codec %s does not take %s, which is moved as it is; use exact",
                                wanted->name, dtype->name);
    if (array->codec && !takes_dtype)
        return lp_fail_argument("codec %s %s floats, not %s; use exact", wanted->name, needs,
                                dtype->name);
    if (array->codec && !takes_op)
        return lp_fail_argument("codec %s %s op sum or avg, not %s; use exact", wanted->name, needs,
                                lp_op_name(spec->op));
    bool applies = array->codec || (takes_dtype && takes_op && values >= SMALLEST_CODED_BY_DEFAULT);
    *codec = applies && wanted->coded ? *wanted : lp_exact_codec;
    return LPCOLL_SUCCESS;
}

static double headroom_for(const lpcoll_array *array, const struct lp_reduce_spec *spec)
{
    /* float16 has headroom enough in its float32 sums, and none to spare at the small end. */
    int headroom = 1;
    while (spec->op == LPCOLL_AVG && array->dtype != LPCOLL_FLOAT16 && headroom < spec->size)
        headroom *= 2;
    return headroom;
}

lpcoll_result lp_segment_init(struct lp_segment *segment, const lpcoll_array *array,
                              uint64_t slices, const struct lp_reduce_spec *spec)
{
    const struct lp_dtype_info *dtype = lp_dtype_info(array->dtype);
    uint64_t count = dtype->value == array->dtype ? array->count : 2 * array->count;
    LP_TRY(check_op(array, spec));
    LP_TRY(resolve_codec(&segment->codec, array, slices * count, spec));

    bool only_moved = !spec->reduces && segment->codec.lossless;
    segment->input = array->input;
    segment->output = array->output;
    segment->residual = array->residual;
    segment->base = NULL;
    segment->count = count;
    segment->dtype = array->dtype;
    segment->value_bytes = lp_dtype_info(dtype->value)->size;
    segment->value = only_moved ? lp_plain_bits(segment->value_bytes) : dtype->value;
    segment->wide = only_moved ? segment->value : dtype->wide;
    segment->wide_bytes = lp_dtype_info(segment->wide)->size;
    segment->headroom = headroom_for(array, spec);
    segment->shift = 0;
    segment->array = 0;
    return LPCOLL_SUCCESS;
}
