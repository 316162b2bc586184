#include "exchange/plan.h"

#include <stdio.h>

#include "call/overlap.h"
#include "exchange/admission.h"
#include "reduce/step_codec.h"

_Static_assert(sizeof(struct lp_job_report) % LP_SLOT_ALIGNMENT == 0 &&
                   sizeof(struct lp_tile_prefix) % LP_SLOT_ALIGNMENT == 0,
               "slots, records and payloads are aligned alike");

static size_t size_of(const struct lp_plan *plan)
{
    return (size_t)plan->exchanger->topology.size;
}

/* ---- Calls ---- */

static lpcoll_result add_call(struct lp_plan *plan, const struct lp_arguments *arguments,
                              struct lp_segment *segments)
{
    const struct lp_exchanger *exchanger = plan->exchanger;
    struct lp_planned_call *planned = &plan->calls[plan->call_count];
    planned->schedule = lp_exchanger_schedule(exchanger, arguments->collective);
    if (!planned->schedule || arguments->algorithm)
        return lp_fail_argument("an exchange makes all-reduces, reduce-scatters and all-gathers, "
                                "and has no choice of algorithm");
    struct lp_context context = {exchanger->rank, &exchanger->topology, .algorithm = &lp_direct};
    LP_TRY(lp_call_init(&planned->call, segments, arguments, &context));
    planned->call.measuring = true;
    for (size_t i = 0; i < planned->call.segment_count; i++)
        LP_TRY(lp_exchange_check(&planned->call, &segments[i], plan->device));

    planned->scatters = size_of(plan) > 1 && arguments->collective != LP_ALLGATHER;
    planned->gathers = size_of(plan) > 1 && arguments->collective != LP_REDUCE_SCATTER;
    planned->first_tile = plan->first_tiles + plan->call_count++ * (size_of(plan) + 1);
    return LPCOLL_SUCCESS;
}

static lpcoll_result add_calls(struct lp_plan *plan, const struct lp_arguments *calls, size_t count)
{
    size_t segments = 0;
    for (size_t i = 0; i < count; i++)
        segments += lp_call_segment_count(&calls[i], (int)size_of(plan));
    plan->segments = lp_allocate(segments + 1, sizeof *plan->segments);
    plan->calls = lp_allocate(count, sizeof *plan->calls);
    plan->first_tiles = lp_allocate(count * (size_of(plan) + 1), sizeof *plan->first_tiles);
    if (!plan->segments || !plan->calls || !plan->first_tiles)
        return LPCOLL_ERROR_SYSTEM;

    struct lp_segment *next = plan->segments;
    for (size_t i = 0; i < count; i++) {
        LP_TRY(add_call(plan, &calls[i], next));
        next += plan->calls[i].call.segment_count;
    }
    /* The calls run side by side, so none may write what another uses. */
    return count > 1 ? lp_check_overlap(plan->segments, segments) : LPCOLL_SUCCESS;
}

/* ---- Tiles ---- */

static void cut_call(struct lp_plan *plan, struct lp_planned_call *planned, struct lp_shard *shards)
{
    struct lp_layout layout;
    lp_layout_init(&layout, shards, &planned->call, planned->schedule);
    planned->first_tile[0] = plan->tile_count;
    for (size_t shard = 0; shard < size_of(plan); shard++) {
        for (size_t i = 0; i < shards[shard].tiles; i++)
            plan->tiles[plan->tile_count++].span = lp_layout_tile(&layout, (int)shard, 0, i);
        planned->first_tile[shard + 1] = plan->tile_count;
    }
}

static lpcoll_result cut_tiles(struct lp_plan *plan)
{
    size_t most = plan->call_count * size_of(plan); /* a shard's edge may cut a tile in two */
    for (size_t i = 0; i < plan->call_count; i++) {
        const struct lp_call *call = &plan->calls[i].call;
        for (size_t j = 0; j < call->segment_count; j++)
            most += lp_divide_up(call->segments[j].count, LP_TILE_VALUES);
    }
    plan->tiles = lp_allocate(most, sizeof *plan->tiles);
    struct lp_shard *shards = plan->tiles ? lp_allocate(size_of(plan), sizeof *shards) : NULL;
    if (!shards)
        return LPCOLL_ERROR_SYSTEM;
    for (size_t i = 0; i < plan->call_count; i++)
        cut_call(plan, &plan->calls[i], shards);
    free(shards);
    return LPCOLL_SUCCESS;
}

/* ---- Slots ---- */

/* Appends a slot to a chunk or a row that ends at *end. */
static struct lp_exchange_slot append_slot(uint64_t *end, const struct lp_call *call,
                                           enum lp_role role, struct lp_span span)
{
    const struct lp_segment *segment = span.segment;
    struct lp_work work = {.step = &(struct lp_step){.role = role}};
    bool wide = lp_plain_format(&work, segment) == LP_TILE_WIDE;
    struct lp_codec codec = lp_role_codec(call, role, segment);
    size_t payload = codec.coded ? lp_codec_bound(&codec, segment->wide, span.count)
                                 : span.count * (wide ? segment->wide_bytes : segment->value_bytes);
    struct lp_exchange_slot slot = {*end,
                                    sizeof(struct lp_job_report) + lp_tile_record_bytes(payload)};
    *end += slot.bytes;
    return slot;
}

/* Returns the length of the owner's row. */
static uint64_t place_shard(struct lp_plan *plan, size_t owner)
{
    struct lp_plan_sizes *sizes = &plan->sizes;
    bool is_own = owner == (size_t)plan->exchanger->rank;
    uint64_t *chunk = &sizes->chunk_bytes[owner];
    uint64_t row = 0;
    for (size_t i = 0; i < plan->call_count; i++) {
        const struct lp_planned_call *planned = &plan->calls[i];
        bool rounds_result = planned->call.algorithm != &lp_reduce_scatter;
        for (size_t t = planned->first_tile[owner]; t < planned->first_tile[owner + 1]; t++) {
            struct lp_planned_tile *tile = &plan->tiles[t];
            if (planned->scatters)
                tile->partial = append_slot(chunk, &planned->call, LP_PARTIAL, tile->span);
            if (planned->gathers || (rounds_result && tile->span.segment->codec.coded))
                tile->result = append_slot(&row, &planned->call, LP_RESULT, tile->span);
            sizes->bytes_sent[i] +=
                is_own ? (size_of(plan) - 1) * tile->result.bytes : tile->partial.bytes;
        }
    }
    return row;
}

/* The last call that gathers pays for making the rows equally long. */
static void count_row_padding(struct lp_plan *plan)
{
    size_t last = plan->call_count - 1;
    while (last > 0 && !plan->calls[last].gathers)
        last--;
    plan->sizes.bytes_sent[last] += (size_of(plan) - 1) * plan->row_padding;
}

static lpcoll_result place_tiles(struct lp_plan *plan)
{
    struct lp_plan_sizes *sizes = &plan->sizes;
    sizes->chunk_bytes = lp_allocate(size_of(plan), sizeof(uint64_t));
    sizes->bytes_sent = lp_allocate(plan->call_count, sizeof(uint64_t));
    plan->chunk_offsets = lp_allocate(size_of(plan), sizeof(uint64_t));
    if (!sizes->chunk_bytes || !sizes->bytes_sent || !plan->chunk_offsets)
        return LPCOLL_ERROR_SYSTEM;

    uint64_t own_row = 0;
    for (size_t owner = 0; owner < size_of(plan); owner++) {
        uint64_t row = place_shard(plan, owner);
        sizes->row_bytes = LP_MAX(sizes->row_bytes, row);
        sizes->scatters |= sizes->chunk_bytes[owner] > 0;
        plan->chunk_offsets[owner] = sizes->send_bytes;
        if (owner == (size_t)plan->exchanger->rank)
            own_row = row;
        else
            sizes->send_bytes += sizes->chunk_bytes[owner];
    }
    sizes->gathers = size_of(plan) > 1 && sizes->row_bytes > 0;
    plan->row_padding = sizes->row_bytes - own_row;
    count_row_padding(plan);
    return LPCOLL_SUCCESS;
}

struct lp_exchange_slot lp_plan_slot_from(const struct lp_plan *plan, enum lp_role role,
                                          const struct lp_planned_tile *tile, int sender)
{
    int rank = plan->exchanger->rank;
    struct lp_exchange_slot slot = role == LP_RELAY ? tile->result : tile->partial;
    if (role == LP_RELAY)
        slot.offset += (size_t)sender * plan->sizes.row_bytes;
    else
        slot.offset += (size_t)(sender - (sender > rank)) * plan->sizes.chunk_bytes[rank];
    return slot;
}

struct lp_exchange_slot lp_plan_slot_for(const struct lp_plan *plan, const struct lp_step *step,
                                         const struct lp_planned_tile *tile)
{
    if (step->role == LP_PARTIAL)
        return (struct lp_exchange_slot){plan->chunk_offsets[step->shard] + tile->partial.offset,
                                         tile->partial.bytes};
    if (step->role != LP_RESULT || tile->result.bytes == 0)
        return (struct lp_exchange_slot){0};
    /* Whoever writes a slot clears its rest, so the last one takes in the row's padding. */
    struct lp_exchange_slot slot = tile->result;
    if (slot.offset + slot.bytes + plan->row_padding == plan->sizes.row_bytes)
        slot.bytes += plan->row_padding;
    return slot;
}

/* ---- The signature ---- */

/* Small arrays stay exact under any codec, so the first that is coded says more in a message. */
static void name_codec(struct lp_plan *plan)
{
    for (size_t i = 0; i < plan->tile_count; i++) {
        const struct lp_codec *codec = &plan->tiles[i].span.segment->codec;
        if (codec->coded) {
            snprintf(plan->signature.codec, sizeof plan->signature.codec, "%s", codec->name);
            return;
        }
    }
}

static bool is_widened(const struct lp_segment *segment)
{
    return segment->residual && segment->count > 0 && !segment->codec.coded &&
           segment->value != segment->wide;
}

static void sign(struct lp_plan *plan)
{
    struct lp_signature *signature = &plan->signature;
    *signature = plan->calls[0].call.signature;
    for (size_t i = 1; i < plan->call_count; i++) {
        const struct lp_signature *next = &plan->calls[i].call.signature;
        signature->hash = lp_hash(signature->hash, next->hash);
        signature->arrays += next->arrays;
        signature->count += next->count;
    }
    /* A residual makes exact 16-bit values travel wide, and no call's signature knows of it. */
    for (size_t i = 0; i < plan->call_count; i++) {
        const struct lp_call *call = &plan->calls[i].call;
        for (size_t j = 0; j < call->segment_count; j++)
            signature->hash = lp_hash(signature->hash, is_widened(&call->segments[j]));
    }
    signature->hash = lp_hash(signature->hash, size_of(plan));
    snprintf(signature->algorithm, sizeof signature->algorithm, "process_group");
    name_codec(plan);
}

/* ---- The plan ---- */

lpcoll_result lp_plan_create(struct lp_exchanger *exchanger, const struct lp_arguments *calls,
                             size_t count, int device, struct lp_plan **plan)
{
    *plan = NULL;
    if (count == 0)
        return lp_fail_argument("an exchange needs at least one call");
    struct lp_plan *made = *plan = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->exchanger = exchanger;
    made->device = device;
    LP_TRY(add_calls(made, calls, count));
    LP_TRY(cut_tiles(made));
    LP_TRY(place_tiles(made));
    sign(made);
    return LPCOLL_SUCCESS;
}

void lp_plan_free(struct lp_plan *plan)
{
    if (!plan)
        return;
    free(plan->sizes.chunk_bytes);
    free(plan->sizes.bytes_sent);
    free(plan->chunk_offsets);
    free(plan->calls);
    free(plan->tiles);
    free(plan->segments);
    free(plan->first_tiles);
    free(plan);
}

const struct lp_plan_sizes *lp_plan_sizes(const struct lp_plan *plan)
{
    return &plan->sizes;
}

const struct lp_signature *lp_plan_signature(const struct lp_plan *plan)
{
    return &plan->signature;
}

uint64_t lp_plan_hash(const struct lp_plan *plan)
{
    return plan->signature.hash;
}
