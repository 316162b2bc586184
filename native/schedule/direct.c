/* Shard j goes straight to rank j, which sums it and sends the result to everyone. It moves as
 * many bytes as a ring, but rounds a value twice at most. Its two halves are collectives too. */
#include "schedule/schedule.h"

static void send_shards_to_owners(struct lp_schedule *schedule, int size)
{
    for (int distance = 1; distance < size; distance++) {
        int owner = lp_wrap(schedule->rank + distance, size);
        lp_schedule_send_input(schedule, owner, owner);
    }
}

static void add_own_shard(struct lp_schedule *schedule, int stage, bool exact)
{
    lp_schedule_step(schedule, (struct lp_step){.shard = schedule->rank,
                                                .stage = stage,
                                                .role = LP_RESULT,
                                                .adds_input = true,
                                                .exact = exact});
}

static void take_shards_from_owners(struct lp_schedule *schedule, int size, int stage)
{
    for (int distance = 1; distance < size; distance++) {
        int owner = lp_wrap(schedule->rank - distance, size);
        lp_schedule_step(schedule,
                         (struct lp_step){.shard = owner, .stage = stage, .role = LP_RELAY});
        lp_schedule_from(schedule, owner);
    }
}

static void set_shape(struct lp_schedule *schedule, int size, int hops)
{
    schedule->shard_count = size;
    schedule->stage_count = hops + 1;
    schedule->roundings = hops;
    schedule->width = size;
}

static void build_allreduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int size = topology->size;
    set_shape(schedule, size, 2);
    send_shards_to_owners(schedule, size);
    add_own_shard(schedule, 1, false);
    lp_schedule_from_others(schedule, size);
    lp_schedule_to_others(schedule, size);
    take_shards_from_owners(schedule, size, 2);
}

/* The sum stays where it is produced, so it need not be rounded. */
static void build_reduce_scatter(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    set_shape(schedule, topology->size, 1);
    schedule->rounds_result = false;
    send_shards_to_owners(schedule, topology->size);
    add_own_shard(schedule, 1, true);
    lp_schedule_from_others(schedule, topology->size);
}

static void build_allgather(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    set_shape(schedule, topology->size, 1);
    add_own_shard(schedule, 0, false);
    lp_schedule_to_others(schedule, topology->size);
    take_shards_from_owners(schedule, topology->size, 1);
}

/* With more ranks, a connection between every two costs more than the model shows. */
static bool suits_auto(int size, int host_count)
{
    (void)host_count;
    return size <= 128;
}

const struct lp_algorithm lp_direct = {
    .name = "direct",
    .build = build_allreduce,
    .suits_auto = suits_auto,
    .reduce_scatter = &lp_reduce_scatter,
    .allgather = &lp_allgather,
};
const struct lp_algorithm lp_reduce_scatter = {.name = "direct", .build = build_reduce_scatter};
const struct lp_algorithm lp_allgather = {.name = "direct", .build = build_allgather};
