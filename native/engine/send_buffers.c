#include "engine/send_buffers.h"

#include "engine/traffic.h"

static bool needs_no_arithmetic_to_send(const struct lp_call *call)
{
    for (size_t i = 0; i < call->segment_count; i++) {
        if (call->segments[i].residual || call->segments[i].headroom != 1)
            return false;
    }
    return !call->coded;
}

static lpcoll_result lay_out_buffers(struct lp_send_buffers *buffers, size_t capacity,
                                     struct lp_buffer *memory)
{
    size_t count = buffers->banked + buffers->leaf_ring;
    size_t list_bytes = lp_round_up(count * sizeof(struct lp_send_buffer), 64);
    size_t room_bytes = lp_round_up(capacity, 64);
    LP_TRY(lp_buffer_reserve(memory, list_bytes + count * room_bytes));
    buffers->at = (struct lp_send_buffer *)memory->start;
    if (count > 0)
        buffers->places.buffers = (struct lp_bytes){memory->start + list_bytes, count * room_bytes};
    for (size_t i = 0; i < count; i++) {
        char *room = memory->start + list_bytes + i * room_bytes;
        buffers->at[i] = (struct lp_send_buffer){.message = room, .room = room};
    }
    return LPCOLL_SUCCESS;
}

/* An executor that completes a piece at once can write a leaf straight into its frame. Any on the
 * host can leave exact values in the arrays. */
static void choose_places(struct lp_send_buffers *buffers)
{
    const struct lp_executor *executor = buffers->executor;
    const struct lp_layout *layout = buffers->order->layout;
    size_t depth = executor->depth;
    bool on_host = depth == 0 || executor->pool;
    struct lp_message_places *places = &buffers->places;
    places->leaves_in_input = on_host && needs_no_arithmetic_to_send(layout->call);
    places->results_in_output = on_host && !layout->call->coded;
    buffers->buffers_results = layout->call->coded || depth > 0;
    buffers->leaf_ring = depth > 0 ? (depth + 1) / 2 : layout->message_bytes > LP_FRAME_BODY_BYTES;
    if (executor->gathers || places->leaves_in_input)
        buffers->leaf_ring = 0;
    places->leaves_in_buffers = buffers->leaf_ring > 0;
}

lpcoll_result lp_send_buffers_plan(struct lp_send_buffers *buffers, struct lp_buffer *memory)
{
    const struct lp_schedule *schedule = buffers->order->schedule;
    const struct lp_layout *layout = buffers->order->layout;
    choose_places(buffers);
    int places = 0;
    size_t capacity = 0;
    for (int i = 0; i < schedule->step_count; i++) {
        const struct lp_step *step = &schedule->steps[i];
        bool banked = lp_step_is_banked(buffers, step);
        buffers->place_in_slot[i] = schedule->sequential ? 0 : places;
        places += banked;
        if ((banked && !lp_step_lies_in_output(buffers, step)) ||
            (buffers->leaf_ring > 0 && lp_step_is_leaf(step)))
            capacity = LP_MAX(capacity, lp_layout_capacity(layout, step));
    }
    buffers->per_slot = schedule->sequential ? 1 : (size_t)places;
    buffers->banked = LP_BANKS * buffers->order->batch * buffers->per_slot;
    return lay_out_buffers(buffers, capacity, memory);
}
