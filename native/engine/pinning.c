#include "engine/pinning.h"

/* Pinning takes a system call, and a card's driver tens of microseconds. */
enum { LEAST_CALL_BYTES = 4 * 1024 * 1024, LEAST_ARRAY_BYTES = 256 * 1024 };

/* Of the call's values. All zero if it is empty. */
struct range {
    uint64_t begin, end;
    uint64_t sent; /* each value counts once for each peer that gets it */
};

static struct range joined(struct range a, struct range b)
{
    if (a.sent == 0 || b.sent == 0)
        return a.sent == 0 ? b : a;
    return (struct range){LP_MIN(a.begin, b.begin), LP_MAX(a.end, b.end), a.sent + b.sent};
}

static void pin_part(const struct lp_pinners *pinners, const struct lp_segment *segment,
                     const char *array, struct range range)
{
    uint64_t begin = LP_MAX(range.begin, segment->first_value);
    uint64_t end = LP_MIN(range.end, segment->first_value + segment->count);
    size_t bytes = begin < end ? (end - begin) * segment->value_bytes : 0;
    if (array && bytes >= LEAST_ARRAY_BYTES) {
        double times_sent = (double)range.sent / (double)(range.end - range.begin);
        lp_pinners_pin(pinners, array + (begin - segment->first_value) * segment->value_bytes,
                       bytes, (size_t)(times_sent * (double)bytes));
    }
}

static uint64_t call_bytes(const struct lp_call *call)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < call->segment_count; i++)
        bytes += call->segments[i].count * call->segments[i].value_bytes;
    return bytes;
}

bool lp_pin_messages(struct lp_links *links, const struct lp_reducer *reducer,
                     const struct lp_message_places *places)
{
    const struct lp_layout *layout = reducer->layout;
    const struct lp_schedule *schedule = reducer->schedule;
    if (call_bytes(layout->call) < LEAST_CALL_BYTES)
        return false;

    struct lp_pinners pinners = {0};
    struct range input = {0};
    struct range output = {0};
    size_t buffered_bytes = 0;
    for (const struct lp_step *step = schedule->steps;
         step < schedule->steps + schedule->step_count; step++) {
        uint64_t targets = 0;
        for (int i = 0; i < step->target_count; i++)
            targets += lp_link_add_pinners(links, lp_step_target(schedule, step, i), &pinners);
        const struct lp_shard *shard = &layout->shards[step->shard];
        struct range sent = {shard->begin, shard->end, targets * (shard->end - shard->begin)};
        if (lp_step_sends_input(layout->call, step) && places->leaves_in_input)
            input = joined(input, sent);
        else if (step->role != LP_PARTIAL && places->results_in_output)
            output = joined(output, sent);
        else if (!lp_step_is_leaf(step) || places->leaves_in_buffers)
            buffered_bytes += targets * shard->pieces * layout->expected_bytes;
    }
    if (input.sent + output.sent + buffered_bytes == 0)
        return false;

    if (buffered_bytes > 0)
        lp_pinners_pin(&pinners, places->buffers.data, places->buffers.size, buffered_bytes);
    for (size_t i = 0; i < layout->call->segment_count; i++) {
        const struct lp_segment *segment = &layout->call->segments[i];
        bool in_place = segment->input == segment->output;
        if (!in_place && input.sent > 0)
            pin_part(&pinners, segment, segment->input, input);
        struct range range = in_place ? joined(input, output) : output;
        if (range.sent > 0)
            pin_part(&pinners, segment, segment->output, range);
    }
    return true;
}
