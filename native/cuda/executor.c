#include "cuda/executor.h"

#include <stdlib.h>

#include "base/log.h"
#include "cuda/approval.h"
#include "cuda/device_op.h"
#include "cuda/offload.h"
#include "cuda/staging.h"

/* The call uses the kernels, and `offload` is valid, while base.gathers is set. */
struct cuda_executor {
    struct lp_executor base;
    struct lp_device_op *device_op;
    bool serves_all; /* the kernels could run every segment of the call */
    bool has_warned;
    struct lp_staging staging;
    struct lp_offload offload;
};

static struct cuda_executor *own(const struct lp_executor *self)
{
    return (struct cuda_executor *)self;
}

static struct lp_stream_context *stream_of(const struct lp_executor *self)
{
    return own(self)->device_op->stream;
}

/* ---- Before the pieces ---- */

/* Without a codec, staging moves fewer bytes: each crosses the bus only once each way. */
static bool gains_from_kernels(const struct lp_call *call)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        if (call->segments[i].codec.coded && lp_jobs_serve(call, &call->segments[i]))
            return true;
    }
    return false;
}

static lpcoll_result begin(struct lp_executor *self, const struct lp_call *call,
                           struct lp_waiter *waiter)
{
    struct cuda_executor *executor = own(self);
    executor->device_op = call->device_op;
    LP_TRY(lp_device_op_begin(call->device_op, waiter));
    self->gathers = executor->serves_all = gains_from_kernels(call);
    for (size_t i = 0; i < call->segment_count && self->gathers; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (lp_jobs_serve(call, segment))
            LP_TRY(lp_cuda_approve_codec(stream_of(self), &segment->codec, segment->value,
                                         &self->gathers));
        else
            executor->serves_all = false;
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result scan(struct lp_executor *self, const void *values, size_t bytes,
                          lp_chunk_fn *consume, void *context)
{
    return lp_stream_scan(stream_of(self), values, bytes, consume, context);
}

/* A training program may well have taken all of the GPU's memory, and staging needs none. */
static lpcoll_result start(struct lp_executor *self, const struct lp_reducer *reducer,
                           uint64_t batch)
{
    struct cuda_executor *executor = own(self);
    struct lp_stream_context *stream = stream_of(self);
    lp_staging_start(&executor->staging, stream);
    if (!self->gathers ||
        lp_offload_start(&executor->offload, stream, reducer, batch) == LPCOLL_SUCCESS)
        return LPCOLL_SUCCESS;
    self->gathers = false;
    if (!executor->has_warned)
        lp_log(stream->waiter->options, LPCOLL_LOG_WARNING,
               "a call on GPU %d takes a slower way, staged through the host, with the same "
               "results: %s",
               stream->device->ordinal, lpcoll_last_error());
    executor->has_warned = true;
    return LPCOLL_SUCCESS;
}

/* ---- Pieces ---- */

static size_t tiles_of(const struct lp_layout *layout, const struct lp_piece *piece)
{
    return lp_layout_tile_count(layout, piece->step->shard, piece->index);
}

/* The answer is the same at every step, so staged pieces and the others share no memory. */
static bool is_offloaded(const struct cuda_executor *executor, const struct lp_layout *layout,
                         const struct lp_piece *piece)
{
    size_t tiles = executor->base.gathers ? tiles_of(layout, piece) : 0;
    for (size_t i = 0; i < tiles && !executor->serves_all; i++) {
        struct lp_span span = lp_layout_tile(layout, piece->step->shard, piece->index, i);
        if (!lp_jobs_serve(layout->call, span.segment))
            return false;
    }
    return tiles > 0;
}

static lpcoll_result prefetch(struct lp_executor *self, struct lp_reducer *reducer,
                              const struct lp_piece *piece)
{
    if (is_offloaded(own(self), reducer->layout, piece))
        return LPCOLL_SUCCESS;
    return lp_staging_prefetch(&own(self)->staging, reducer, piece);
}

static void begin_tick(struct lp_executor *self, uint64_t tiles)
{
    lp_offload_begin_tick(&own(self)->offload, tiles);
}

static bool has_room(const struct lp_executor *self)
{
    return lp_staging_in_flight(&own(self)->staging) < LP_STAGING_DEPTH &&
           (!self->gathers || lp_offload_has_room(&own(self)->offload));
}

static void count_in_flight(struct cuda_executor *executor)
{
    const struct lp_outbox *outbox = &executor->offload.outbox;
    executor->base.in_flight =
        lp_staging_in_flight(&executor->staging) + (outbox->added - outbox->completed);
}

static lpcoll_result submit(struct lp_executor *self, struct lp_reducer *reducer,
                            const struct lp_piece *piece)
{
    struct cuda_executor *executor = own(self);
    if (is_offloaded(executor, reducer->layout, piece))
        LP_TRY(lp_offload_submit(&executor->offload, reducer, piece));
    else
        LP_TRY(lp_staging_submit(&executor->staging, reducer, piece));
    count_in_flight(executor);
    if (!self->gathers || piece->source + 1 < piece->step->source_count)
        return LPCOLL_SUCCESS;
    return lp_offload_advance(&executor->offload, tiles_of(reducer->layout, piece));
}

static bool is_busy(const struct lp_executor *self)
{
    return lp_staging_in_flight(&own(self)->staging) > 0 ||
           (self->gathers && lp_offload_is_busy(&own(self)->offload));
}

static lpcoll_result poll_both(struct lp_executor *self)
{
    struct cuda_executor *executor = own(self);
    lpcoll_result result = self->gathers ? lp_offload_poll(&executor->offload) : LPCOLL_PENDING;
    if (result == LPCOLL_PENDING)
        result = lp_staging_poll(&executor->staging);
    count_in_flight(executor);
    return result;
}

static lpcoll_result release(struct lp_executor *self, const void *message)
{
    return lp_outbox_release(&own(self)->offload.outbox, message);
}

/* ---- After the pieces ---- */

static lpcoll_result finish(struct lp_executor *self)
{
    return lp_device_op_finish(own(self)->device_op);
}

static void end(struct lp_executor *self)
{
    lp_device_op_end(own(self)->device_op);
    lp_outbox_clear(&own(self)->offload.outbox);
    self->in_flight = 0;
}

/* Residuals are lpcoll's own memory, so this need not wait for the caller's streams. */
static void clear_residuals(const struct lp_call *call)
{
    const struct lp_cuda_device *device = call->device_op->device;
    if (!device || !lp_cuda_enter_quietly(device))
        return;
    bool any = false;
    for (size_t i = 0; i < call->segment_count; i++) {
        const struct lp_segment *segment = &call->segments[i];
        if (segment->residual && segment->count > 0)
            any |= lp_cu.fill(lp_cu_address_of(segment->residual), 0,
                              segment->count * sizeof(float), device->chores) == LP_CUDA_SUCCESS;
    }
    if (any)
        lp_cuda_drain_stream(device->chores);
    lp_cuda_leave();
}

static void destroy(struct lp_executor *self)
{
    lp_staging_free(&own(self)->staging);
    lp_offload_free(&own(self)->offload);
    free(self);
}

static const struct lp_executor_ops ops = {
    .work = LP_CUDA_OWN_WORK,
    .begin = begin,
    .scan = scan,
    .start = start,
    .prefetch = prefetch,
    .begin_tick = begin_tick,
    .has_room = has_room,
    .submit = submit,
    .is_busy = is_busy,
    .poll = poll_both,
    .release = release,
    .finish = finish,
    .end = end,
    .clear_residuals = clear_residuals,
    .destroy = destroy,
};

lpcoll_result lp_cuda_executor_create(const struct lp_cpu *cpu, struct lp_executor **executor)
{
    struct cuda_executor *made = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->base = (struct lp_executor){&ops, .depth = LP_STAGING_DEPTH};
    made->staging.cpu = cpu;
    *executor = &made->base;
    return LPCOLL_SUCCESS;
}
