/* `direct` between hosts, on sums that each host first forms exactly.
 *
 * Every host owns as many shards as any other, whatever its number of ranks, because the hosts'
 * links are what limits the speed. A host's shards are numbered by lane, and on every host one
 * rank, the delegate, does that host's work for a lane. */
#include "base/util.h"
#include "schedule/schedule.h"

enum { HAND_IN, CROSS, SUM, CROSS_BACK, HAND_OUT, STAGES };

struct lane {
    struct lp_schedule *schedule;
    const struct lp_topology *topology;
    int index;
    int host; /* this rank's */
};

static int host_at(const struct lane *lane, int distance)
{
    return lp_wrap(lane->host + distance, lane->topology->host_count);
}

static int delegate_at(const struct lane *lane, int distance)
{
    return lp_host_member(lane->topology, host_at(lane, distance), lane->index);
}

/* Adds a step on the lane's shard that the host `distance` away owns. */
static void add_step(const struct lane *lane, int distance, struct lp_step step)
{
    step.shard = lane->index * lane->topology->host_count + host_at(lane, distance);
    step.adds_input = step.role != LP_RELAY;
    lp_schedule_step(lane->schedule, step);
}

static void add_host_mates(const struct lane *lane, void (*add)(struct lp_schedule *, int))
{
    for (int mate = 1; mate < lp_host_size(lane->topology, lane->host); mate++)
        add(lane->schedule, lp_host_member(lane->topology, lane->host, lane->index + mate));
}

static void add_delegate_stage(const struct lane *lane, int stage)
{
    int hosts = lane->topology->host_count;
    if (stage == SUM) {
        add_step(lane, 0, (struct lp_step){.stage = stage, .role = LP_RESULT, .exact = hosts == 1});
        add_host_mates(lane, lp_schedule_from);
        for (int distance = 1; distance < hosts; distance++)
            lp_schedule_from(lane->schedule, delegate_at(lane, -distance));
        for (int distance = 1; distance < hosts; distance++)
            lp_schedule_to(lane->schedule, delegate_at(lane, distance));
        add_host_mates(lane, lp_schedule_to);
        return;
    }
    for (int distance = 1; distance < hosts; distance++) {
        if (stage == CROSS) {
            add_step(lane, distance, (struct lp_step){.stage = stage, .role = LP_PARTIAL});
            add_host_mates(lane, lp_schedule_from);
            lp_schedule_to(lane->schedule, delegate_at(lane, distance));
        } else if (stage == CROSS_BACK) {
            add_step(lane, -distance, (struct lp_step){.stage = stage, .role = LP_RELAY});
            lp_schedule_from(lane->schedule, delegate_at(lane, -distance));
            add_host_mates(lane, lp_schedule_to);
        }
    }
}

/* The host's own shard has no crossing to wait for: it is handed in later, and out earlier. */
static void add_mate_stage(const struct lane *lane, int stage)
{
    bool own_shard = stage == CROSS || stage == CROSS_BACK;
    int first = own_shard ? 0 : 1;
    int end = own_shard ? 1 : lane->topology->host_count;
    for (int distance = first; distance < end; distance++) {
        if (stage < SUM) {
            add_step(lane, distance,
                     (struct lp_step){.stage = stage, .role = LP_PARTIAL, .exact = true});
            lp_schedule_to(lane->schedule, delegate_at(lane, 0));
        } else if (stage > SUM) {
            add_step(lane, -distance, (struct lp_step){.stage = stage, .role = LP_RELAY});
            lp_schedule_from(lane->schedule, delegate_at(lane, 0));
        }
    }
}

static void hierarchical_allreduce(struct lp_schedule *schedule, const struct lp_topology *topology)
{
    int lanes = (int)lp_divide_up((uint64_t)topology->size, (uint64_t)topology->host_count);
    schedule->shard_count = lanes * topology->host_count;
    schedule->stage_count = STAGES;
    schedule->roundings = 2;
    schedule->width = schedule->shard_count;
    schedule->mixes_exact = topology->host_count < topology->size || topology->host_count == 1;

    struct lane lane = {schedule, topology, .host = topology->host_of[schedule->rank]};
    for (int stage = 0; stage < STAGES; stage++) {
        for (lane.index = 0; lane.index < lanes; lane.index++) {
            if (delegate_at(&lane, 0) == schedule->rank)
                add_delegate_stage(&lane, stage);
            else
                add_mate_stage(&lane, stage);
        }
    }
}

const struct lp_algorithm lp_hierarchical = {"hierarchical", hierarchical_allreduce};
