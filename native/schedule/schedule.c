#include "schedule/schedule.h"

#include <stdlib.h>

#include "base/error.h"

/* Makes room for one more item. After a failure, the rest of the build does nothing. */
static bool reserve(struct lp_schedule *schedule, void **items, int count, int *capacity,
                    size_t item_bytes)
{
    if (count == *capacity && !schedule->out_of_memory) {
        int larger = 2 * count + 8;
        void *grown = realloc(*items, (size_t)larger * item_bytes);
        if (grown) {
            *items = grown;
            *capacity = larger;
        }
        schedule->out_of_memory = !grown;
    }
    return !schedule->out_of_memory;
}

static struct lp_step *last_step(struct lp_schedule *schedule)
{
    return &schedule->steps[schedule->step_count - 1];
}

static bool add_peer(struct lp_schedule *schedule, int peer)
{
    if (!reserve(schedule, (void **)&schedule->peers, schedule->peer_count,
                 &schedule->peer_capacity, sizeof peer))
        return false;
    schedule->peers[schedule->peer_count++] = peer;
    return true;
}

void lp_schedule_step(struct lp_schedule *schedule, struct lp_step step)
{
    if (!reserve(schedule, (void **)&schedule->steps, schedule->step_count,
                 &schedule->step_capacity, sizeof step))
        return;
    step.author = schedule->rank;
    step.first_source = step.first_target = schedule->peer_count;
    schedule->steps[schedule->step_count++] = step;
}

void lp_schedule_share(struct lp_schedule *schedule, int author)
{
    if (!schedule->out_of_memory)
        last_step(schedule)->author = author;
}

void lp_schedule_from(struct lp_schedule *schedule, int source)
{
    if (add_peer(schedule, source)) {
        last_step(schedule)->source_count++;
        last_step(schedule)->first_target++;
    }
}

void lp_schedule_to(struct lp_schedule *schedule, int target)
{
    if (add_peer(schedule, target))
        last_step(schedule)->target_count++;
}

void lp_schedule_token(struct lp_schedule *schedule, int size, bool hears_from_previous,
                       bool sends_to_next)
{
    if (size == 1)
        return;
    int shard = schedule->shard_count++;
    schedule->has_token = true;
    if (!sends_to_next) {
        lp_schedule_step(schedule, (struct lp_step){.shard = shard, .role = LP_PARTIAL});
        lp_schedule_to(schedule, lp_wrap(schedule->rank + 1, size));
    }
    if (!hears_from_previous) {
        lp_schedule_step(schedule, (struct lp_step){.shard = shard, .stage = 1, .role = LP_RELAY});
        lp_schedule_from(schedule, lp_wrap(schedule->rank - 1, size));
    }
}

void lp_schedule_from_others(struct lp_schedule *schedule, int size)
{
    for (int distance = 1; distance < size; distance++)
        lp_schedule_from(schedule, lp_wrap(schedule->rank - distance, size));
}

void lp_schedule_to_others(struct lp_schedule *schedule, int size)
{
    for (int distance = 1; distance < size; distance++)
        lp_schedule_to(schedule, lp_wrap(schedule->rank + distance, size));
}

void lp_schedule_send_input(struct lp_schedule *schedule, int shard, int target)
{
    lp_schedule_step(schedule,
                     (struct lp_step){.shard = shard, .role = LP_PARTIAL, .adds_input = true});
    lp_schedule_to(schedule, target);
}

lpcoll_result lp_schedule_build(struct lp_schedule *schedule, const struct lp_algorithm *algorithm,
                                const struct lp_topology *topology, int rank, int root)
{
    *schedule = (struct lp_schedule){.algorithm = algorithm,
                                     .rank = rank,
                                     .root = root,
                                     .rounded_partials = topology->size - 1,
                                     .rounds_result = true};
    algorithm->build(schedule, topology);
    return lp_schedule_finish(schedule);
}

lpcoll_result lp_schedule_finish(struct lp_schedule *schedule)
{
    if (!schedule->out_of_memory)
        return LPCOLL_SUCCESS;
    const char *name = schedule->algorithm->name;
    lp_schedule_free(schedule);
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "out of memory for the %s schedule", name);
}

void lp_schedule_free(struct lp_schedule *schedule)
{
    free(schedule->steps);
    free(schedule->peers);
    *schedule = (struct lp_schedule){0};
}
