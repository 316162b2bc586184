#include "call/call.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "call/overlap.h"
#include "call/workload.h"
#include "codec/arith.h"
#include "codec/family.h"

/* What a collective's input or output is. */
enum extent {
    WHOLE,         /* the array, on every rank */
    WHOLE_AT_ROOT, /* and nothing elsewhere */
    OWN_SLICE,
    ALL_SLICES,
    ALL_SLICES_AT_ROOT,
};

static const struct collective {
    char name[sizeof((struct lp_signature){0}.collective)];
    enum extent input, output;
    const struct lp_algorithm *sliced_algorithm;
    bool reduces, has_root, ignores_lossy_default;
} collectives[] = {
    [LP_ALLREDUCE] = {"allreduce", WHOLE, WHOLE, .reduces = true},
    [LP_BARRIER] = {"barrier", WHOLE, WHOLE, .reduces = true},
    [LP_REDUCE] = {"reduce", WHOLE, WHOLE_AT_ROOT, .reduces = true, .has_root = true},
    [LP_BROADCAST] = {"broadcast", WHOLE_AT_ROOT, WHOLE, .has_root = true},
    [LP_REDUCE_SCATTER] = {"reduce_scatter", ALL_SLICES, OWN_SLICE, &lp_reduce_scatter,
                           .reduces = true},
    [LP_ALLGATHER] = {"allgather", OWN_SLICE, ALL_SLICES, &lp_allgather, .reduces = false},
    [LP_ALLTOALL] = {"alltoall", ALL_SLICES, ALL_SLICES, &lp_alltoall, .reduces = false},
    [LP_GATHER] = {"gather", OWN_SLICE, ALL_SLICES_AT_ROOT, &lp_gather, .has_root = true,
                   .ignores_lossy_default = true},
    [LP_SCATTER] = {"scatter", ALL_SLICES_AT_ROOT, OWN_SLICE, &lp_scatter, .has_root = true,
                    .ignores_lossy_default = true},
};

static size_t sliced_arrays(const struct lp_arguments *arguments)
{
    return arguments->array_count - arguments->has_rider;
}

size_t lp_call_segment_count(const struct lp_arguments *arguments, int size)
{
    if (!collectives[arguments->collective].sliced_algorithm)
        return arguments->array_count;
    size_t per_rank = arguments->collective == LP_ALLTOALL ? 2 : sliced_arrays(arguments);
    return (size_t)size * per_rank + arguments->has_rider;
}

/* ---- Segments ---- */

static unsigned prepass_bit(const struct lp_codec *codec)
{
    return codec->prepass ? 1U << codec->prepass->op : 0;
}

/* Counts the segment that follows the call's last. */
static void append(struct lp_call *call, uint64_t identity)
{
    struct lp_segment *segment = &call->segments[call->segment_count];
    segment->salt = identity;
    segment->first_value = call->values;
    segment->first_tile = 0;
    if (call->segment_count++ > 0)
        segment->first_tile =
            segment[-1].first_tile + lp_divide_up(segment[-1].count, LP_TILE_VALUES);
    call->values += segment->count;
}

static lpcoll_result init_segment(struct lp_call *call, struct lp_segment *segment,
                                  const lpcoll_array *array, uint64_t slices)
{
    LP_TRY(lp_segment_init(segment, array, slices, &call->spec));
    call->coded |= segment->codec.coded;
    call->lossy |= !segment->codec.lossless;
    call->prepass_ops |= prepass_bit(&segment->codec);
    return LPCOLL_SUCCESS;
}

static lpcoll_result add_segment(struct lp_call *call, const lpcoll_array *array, uint64_t identity)
{
    LP_TRY(init_segment(call, &call->segments[call->segment_count], array, 1));
    append(call, identity);
    return LPCOLL_SUCCESS;
}

/* The same for a slice that differs from the last one only in where it lies. */
static void repeat_segment(struct lp_call *call, const lpcoll_array *slice, uint64_t identity)
{
    struct lp_segment *segment = &call->segments[call->segment_count];
    *segment = segment[-1];
    segment->input = slice->input;
    segment->output = slice->output;
    segment->residual = slice->residual;
    append(call, identity);
}

/* The array, without the buffers that this rank does not use. */
static lpcoll_result trim_array(const struct collective *collective, bool is_root,
                                lpcoll_array *array)
{
    if (!is_root && (collective->input == WHOLE_AT_ROOT || collective->input == ALL_SLICES_AT_ROOT))
        array->input = NULL;
    else
        LP_TRY(lp_check_buffer(array->input, array->count, array->dtype, "input"));
    if (!is_root &&
        (collective->output == WHOLE_AT_ROOT || collective->output == ALL_SLICES_AT_ROOT))
        array->output = NULL;
    else
        LP_TRY(lp_check_buffer(array->output, array->count, array->dtype, "output"));
    return LPCOLL_SUCCESS;
}

/* The part of a buffer that lies `elements` in, if there is a buffer. */
static void *skip(const void *buffer, uint64_t elements, size_t element_bytes)
{
    return buffer ? (char *)buffer + elements * element_bytes : NULL;
}

static void *slice_of(const lpcoll_array *array, const void *buffer, enum extent extent, int slice,
                      int rank)
{
    if (extent == OWN_SLICE)
        return slice == rank ? (void *)buffer : NULL;
    return skip(buffer, (uint64_t)slice * array->count, lp_dtype_info(array->dtype)->size);
}

/* Fills in one array's segment of every shard. */
static lpcoll_result slice_array(struct lp_call *call, const struct lp_arguments *arguments,
                                 size_t index, int rank)
{
    const struct collective *collective = &collectives[arguments->collective];
    int size = call->spec.size;
    size_t first = index * (size_t)size; /* in the tables of slices */
    lpcoll_array array = arguments->arrays[index];
    if (arguments->slice_counts)
        array.count = arguments->slice_counts[first + (size_t)rank];
    LP_TRY(trim_array(collective, rank == call->root, &array));

    struct lp_segment next;
    LP_TRY(init_segment(call, &next, &array, collective->input == OWN_SLICE ? 1 : (uint64_t)size));
    next.array = index;
    for (int i = 0; i < size; i++) {
        size_t place = first + (size_t)i;
        uint64_t count = arguments->slice_counts ? arguments->slice_counts[place] : array.count;
        next.count = next.dtype == lp_dtype_info(next.dtype)->value ? count : 2 * count;
        next.input = slice_of(&array, array.input, collective->input, i, rank);
        next.output = slice_of(&array, array.output, collective->output, i, rank);
        if (arguments->input_slices) {
            next.input = arguments->input_slices[place];
            LP_TRY(lp_check_buffer(next.input, count, array.dtype, "input"));
        }
        if (arguments->output_slices) {
            next.output = arguments->output_slices[place];
            LP_TRY(lp_check_buffer(next.output, count, array.dtype, "output"));
        }
        call->segments[(size_t)i * call->segments_per_shard + index] = next;
        next.residual = skip(next.residual, next.count, sizeof(float));
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result add_slices(struct lp_call *call, const struct lp_arguments *arguments,
                                int rank)
{
    size_t size = (size_t)call->spec.size;
    call->segments_per_shard = sliced_arrays(arguments);
    for (size_t index = 0; index < call->segments_per_shard; index++)
        LP_TRY(slice_array(call, arguments, index, rank));
    for (size_t slice = 0; slice < size; slice++) {
        for (size_t index = 0; index < call->segments_per_shard; index++)
            append(call, index * size + slice);
    }
    return LPCOLL_SUCCESS;
}

/* First the slices to send, of which this rank's own has its output too; then those to receive. */
static lpcoll_result add_exchange(struct lp_call *call, const struct lp_arguments *arguments,
                                  int rank)
{
    const lpcoll_array *array = arguments->arrays;
    LP_TRY(lp_check_buffer(NULL, 0, array->dtype, "input"));
    size_t element_bytes = lp_dtype_info(array->dtype)->size;
    int size = call->spec.size;
    call->segments_per_shard = 1;
    lpcoll_array slice = *array;
    for (int receives = 0; receives < 2; receives++) {
        const uint64_t *counts = receives ? arguments->recv_counts : arguments->send_counts;
        void *next = receives ? array->output : (void *)array->input;
        void *const *places = receives ? arguments->output_slices : arguments->input_slices;
        for (int peer = 0; peer < size; peer++) {
            next = places ? places[peer] : next;
            uint64_t count = counts ? counts[peer] : array->count;
            bool is_like_last = call->segment_count > 0 && count == slice.count;
            if (peer == 0 || !is_like_last || places)
                LP_TRY(lp_check_buffer(next, count, array->dtype, receives ? "output" : "input"));
            slice.count = count;
            slice.input = receives ? NULL : next;
            slice.output = receives ? next : NULL;
            uint64_t identity = (uint64_t)(receives ? rank : peer);
            if (is_like_last)
                repeat_segment(call, &slice, identity);
            else
                LP_TRY(add_segment(call, &slice, identity));
            next = skip(next, slice.count, element_bytes);
        }
    }
    struct lp_segment *own = &call->segments[rank];
    if (own->count != own[size].count)
        return lp_fail_argument("send_counts and recv_counts must agree on this rank's own slice");
    own->output = own[size].output;
    own[size].output = NULL;
    return LPCOLL_SUCCESS;
}

static lpcoll_result add_segment_with_base(struct lp_call *call, lpcoll_array array,
                                           const void *base, uint64_t identity)
{
    struct lp_segment *segment = &call->segments[call->segment_count];
    array.codec = array.codec ? array.codec : "lossless";
    LP_TRY(lp_check_buffer(base, array.count, array.dtype, "array's base"));
    LP_TRY(add_segment(call, &array, identity));
    if (!segment->codec.family->takes_base)
        return lp_fail_argument("a base needs the codec lossless, not %s", segment->codec.name);
    segment->base = base;
    call->has_bases = true;
    return LPCOLL_SUCCESS;
}

static lpcoll_result add_arrays(struct lp_call *call, const struct lp_arguments *arguments,
                                int rank)
{
    const struct collective *collective = &collectives[arguments->collective];
    if (call->uneven)
        return add_exchange(call, arguments, rank);
    if (call->sliced)
        LP_TRY(add_slices(call, arguments, rank));
    for (size_t i = call->segments_per_shard; i < arguments->array_count; i++) {
        lpcoll_array array = arguments->arrays[i];
        LP_TRY(trim_array(collective, rank == call->root, &array));
        /* An empty array's base may be NULL on only some ranks. */
        if (arguments->bases && arguments->bases[i] && array.count > 0)
            LP_TRY(add_segment_with_base(call, array, arguments->bases[i], i));
        else
            LP_TRY(add_segment(call, &array, i));
        call->segments[call->segment_count - 1].array = i;
    }
    if (arguments->has_rider)
        call->rider = &call->segments[call->segment_count - 1];
    return LPCOLL_SUCCESS;
}

/* ---- The call ---- */

static lpcoll_result choose_algorithm(struct lp_call *call, const struct lp_arguments *arguments,
                                      const struct lp_context *context)
{
    if (arguments->collective == LP_REDUCE_SCATTER || arguments->collective == LP_ALLGATHER) {
        const struct lp_algorithm *row = NULL;
        LP_TRY(lp_slices_choose(context->topology, arguments->algorithm, context->algorithm, &row));
        call->algorithm = call->spec.reduces ? row->reduce_scatter : row->allgather;
        return LPCOLL_SUCCESS;
    }
    if (call->sliced) {
        call->algorithm = collectives[arguments->collective].sliced_algorithm;
        return LPCOLL_SUCCESS;
    }
    struct lp_workload workload = {0};
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (segment != call->rider)
            lp_workload_add(&workload, &segment->codec, segment->count, segment->value_bytes);
    }
    uint64_t bytes = (uint64_t)workload.bytes;
    call->algorithm = context->algorithm;
    if (arguments->collective == LP_BROADCAST)
        call->algorithm = lp_broadcast_choose(context->topology, bytes);
    else if (arguments->collective == LP_REDUCE)
        call->algorithm = lp_reduce_choose(context->topology, bytes);
    else if (arguments->algorithm)
        LP_TRY(lp_algorithm_find(arguments->algorithm, &call->algorithm));
    if (!call->algorithm)
        call->algorithm = lp_workload_algorithm(&workload, context->model);
    return LPCOLL_SUCCESS;
}

/* Names are so short that calling the C library would take longer. */
static void copy_name(char *field, size_t bytes, const char *name)
{
    for (size_t i = 0; i < bytes - 1 && name[i]; i++)
        field[i] = name[i];
}

#define COPY_NAME(field, name) copy_name(field, sizeof(field), name)

/* `segments` stand for the arrays, one each. */
static void sign(struct lp_call *call, const struct lp_arguments *arguments,
                 const struct lp_segment *segments, size_t arrays)
{
    const struct collective *collective = &collectives[arguments->collective];
    struct lp_signature *signature = &call->signature;
    *signature = (struct lp_signature){
        .arrays = arrays, .keys = arguments->keys, .root = collective->has_root ? call->root : -1};
    memcpy(signature->collective, collective->name, sizeof collective->name);
    COPY_NAME(signature->op, collective->reduces ? lp_op_name(arguments->op) : "no op");
    COPY_NAME(signature->algorithm, call->algorithm->name);
    if (arrays > 0) {
        COPY_NAME(signature->dtype, lp_dtype_info(segments->dtype)->name);
        /* A model's list often starts with a small array, which stays exact. */
        size_t named = 0;
        while (named + 1 < arrays - (call->rider ? 1 : 0) && !segments[named].codec.coded)
            named++;
        COPY_NAME(signature->codec, segments[named].codec.name);
    }

    uint64_t hash = lp_hash(lp_hash(arguments->collective, arguments->op), (uint64_t)call->root);
    uint64_t letters[sizeof signature->algorithm / sizeof(uint64_t)];
    memcpy(letters, signature->algorithm, sizeof letters);
    for (size_t i = 0; i < LP_LENGTH(letters); i++)
        hash = lp_hash(hash, letters[i]);
    for (size_t i = 0; i < arrays; i++) {
        uint64_t count = call->uneven || arguments->slice_counts ? 0 : arguments->arrays[i].count;
        const struct lp_segment *segment =
            call->rider && i + 1 == arrays ? call->rider : &segments[i];
        hash = lp_hash(lp_hash(lp_hash(hash, count), segment->dtype), segment->codec.digest);
        signature->count += count;
    }
    /* Groups that exchange different rows of one buffer compare their calls too. */
    if (arguments->slice_counts) {
        signature->count = call->values;
        hash = lp_hash(hash, call->values);
    }
    signature->hash = arguments->keys ? lp_hash(hash, arguments->keys) : hash;
}

static void qualify_codec(struct lp_signature *signature, const char *words)
{
    size_t length = strlen(signature->codec);
    snprintf(signature->codec + length, sizeof signature->codec - length, "%s", words);
}

static void sign_bases(struct lp_call *call)
{
    struct lp_signature *signature = &call->signature;
    for (size_t i = 0; i < call->segment_count; i++)
        signature->hash = lp_hash(signature->hash, call->segments[i].base != NULL);
    qualify_codec(signature, " with a base");
}

/* All ranks must agree on the codec that a large slice would get, though some may have none. */
static lpcoll_result sign_exchange(struct lp_call *call, const struct lp_arguments *arguments)
{
    lpcoll_array large = arguments->arrays[0];
    large.count = LP_TILE_VALUES;
    struct lp_segment segment;
    LP_TRY(lp_segment_init(&segment, &large, 1, &call->spec));
    call->prepass_ops = prepass_bit(&segment.codec);
    sign(call, arguments, &segment, 1);
    /* A codec that is named applies to small slices too, and the same one as a default does not. */
    if (large.codec && segment.codec.coded)
        call->signature.hash = lp_hash(call->signature.hash, 1);
    else if (segment.codec.coded)
        qualify_codec(&call->signature, " by default");
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_call_init(struct lp_call *call, struct lp_segment *segments,
                           const struct lp_arguments *arguments, const struct lp_context *context)
{
    const struct collective *collective = &collectives[arguments->collective];
    int size = context->topology->size;
    if (!lp_op_name(arguments->op))
        return lp_fail_argument("%d is not an lpcoll_op", (int)arguments->op);
    if (arguments->array_count > 0 && !arguments->arrays)
        return lp_fail_argument("the array of a %s may not be NULL", collective->name);
    if (arguments->root < 0 || arguments->root >= size)
        return lp_fail_argument("root is %d; it must be a rank, 0 to %d", arguments->root,
                                size - 1);
    const struct lp_codec *codec = context->codec;
    if (codec && !codec->lossless && collective->ignores_lossy_default)
        codec = NULL;
    *call = (struct lp_call){
        .spec = {collective->reduces, arguments->op, size, codec},
        .root = arguments->root,
        .segments = segments,
        .nonce = context->nonce,
        .sliced = collective->sliced_algorithm != NULL,
        .uneven = arguments->collective == LP_ALLTOALL,
        .measuring = arguments->measures != NULL,
        .measures = arguments->measures,
        .device_op = arguments->device_op,
    };
    LP_TRY(add_arrays(call, arguments, context->rank));
    LP_TRY(lp_check_overlap(segments, call->segment_count));
    LP_TRY(choose_algorithm(call, arguments, context));
    if (call->uneven)
        return sign_exchange(call, arguments);
    sign(call, arguments, segments, arguments->array_count);
    if (call->has_bases)
        sign_bases(call);
    return LPCOLL_SUCCESS;
}

double lp_final_divisor(const struct lp_call *call, const struct lp_segment *segment)
{
    return call->spec.op == LPCOLL_AVG ? call->spec.size / segment->headroom : 1;
}
