/* Reductions under a codec that keeps only some values. A sum of such selections is denser than
 * they are, and encoding it would drop most of it. So each rank encodes its input once, and whoever
 * needs the sum adds all ranks' messages, its own too, in the order of the ranks.
 *
 * The global order of the messages is by shard, then by stage, then by sender. */
#include "base/util.h"
#include "schedule/schedule.h"

static void set_shape(struct lp_schedule *schedule, int shards, int size)
{
    schedule->shard_count = shards;
    schedule->stage_count = 2;
    schedule->roundings = 1;
    schedule->rounded_partials = size;
    schedule->rounds_result = false;
    schedule->width = size;
}

static void add_selection(struct lp_schedule *schedule, int shard, bool is_summed_here)
{
    lp_schedule_step(schedule, (struct lp_step){.shard = shard,
                                                .role = LP_PARTIAL,
                                                .adds_input = true,
                                                .kept = is_summed_here});
}

static void add_sum(struct lp_schedule *schedule, int shard, int size)
{
    lp_schedule_step(
        schedule, (struct lp_step){.shard = shard, .stage = 1, .role = LP_RESULT, .exact = true});
    for (int source = 0; source < size; source++)
        lp_schedule_from(schedule, source);
}

static void add_sum_at(struct lp_schedule *schedule, int shard, int owner, int size)
{
    add_selection(schedule, shard, owner == schedule->rank);
    if (owner == schedule->rank)
        add_sum(schedule, shard, size);
    else
        lp_schedule_to(schedule, owner);
}

static void build_allreduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    set_shape(schedule, 1, topology->size);
    add_selection(schedule, 0, true);
    lp_schedule_to_others(schedule, topology->size);
    add_sum(schedule, 0, topology->size);
    lp_schedule_share(schedule, 0);
}

/* Each host has a delegate for the shard, which sums it and hands the result to the host's other
 * ranks. So a selection enters each host once. */
static void add_shard_by_host(struct lp_schedule *schedule, const struct lp_topology *topology,
                              int shard)
{
    int host = topology->host_of[schedule->rank];
    int delegate = lp_host_member(topology, host, shard);
    bool is_delegate = delegate == schedule->rank;
    add_selection(schedule, shard, is_delegate);
    for (int distance = is_delegate; distance < topology->host_count; distance++)
        lp_schedule_to(schedule,
                       lp_host_member(topology, (host + distance) % topology->host_count, shard));
    if (!is_delegate) {
        lp_schedule_step(schedule, (struct lp_step){.shard = shard, .stage = 2, .role = LP_RELAY});
        lp_schedule_from(schedule, delegate);
        return;
    }
    add_sum(schedule, shard, topology->size);
    lp_schedule_share(schedule, lp_host_member(topology, 0, shard));
    for (int local = 1; local < lp_host_size(topology, host); local++)
        lp_schedule_to(schedule, lp_host_member(topology, host, shard + local));
}

static void build_by_host(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int shards = (int)lp_divide_up((uint64_t)topology->size, (uint64_t)topology->host_count);
    set_shape(schedule, shards, topology->size);
    schedule->stage_count = 3;
    schedule->mixes_exact = true;
    for (int shard = 0; shard < shards; shard++)
        add_shard_by_host(schedule, topology, shard);
}

static void build_reduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int size = topology->size, place = lp_wrap(schedule->rank - schedule->root, size);
    set_shape(schedule, 1, size);
    lp_schedule_token(schedule, size, place == 0, place == size - 1);
    add_sum_at(schedule, 0, schedule->root, size);
}

static void build_reduce_scatter(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    set_shape(schedule, topology->size, topology->size);
    for (int owner = 0; owner < topology->size; owner++)
        add_sum_at(schedule, owner, owner, topology->size);
}

const struct lp_algorithm lp_sparse_reduce = {.name = "sparse", .build = build_reduce};
const struct lp_algorithm lp_sparse_reduce_scatter = {.name = "sparse",
                                                      .build = build_reduce_scatter};

const struct lp_algorithm *lp_sparse_allreduce_choose(const struct lp_topology *topology)
{
    static const struct lp_algorithm flat = {.name = "sparse", .build = build_allreduce};
    static const struct lp_algorithm by_host = {.name = "sparse", .build = build_by_host};
    return topology->host_count > 1 && topology->host_count < topology->size ? &by_host : &flat;
}
