/* With no links to wait for, a piece is taken through all the steps on its shard, stage by stage.
 */
#include "sim/simulator.h"

#include <stdlib.h>
#include <string.h>

#include "codec/arith.h"
#include "engine/traffic.h"
#include "reduce/cpu_executor.h"
#include "reduce/prepass.h"
#include "sim/narrow_adder.h"

/* A rank's message from one stage is read in the next, while the rank may make another. */
enum { BANKS = 2 };

struct rank {
    struct lp_call call;
    struct lp_schedule schedule;
    struct lp_layout layout;
    struct lp_reducer reducer;
    void *buffers[BANKS];
    struct lp_bytes sent[BANKS];
};

struct turn {
    struct rank *rank;
    const struct lp_step *step;
};

struct simulation {
    struct lp_topology topology;
    struct lp_model model;
    struct rank *ranks;
    struct lp_segment *segments;
    struct lp_shard *shards; /* shared by all ranks' layouts */
    struct lp_cpu cpu;
    struct lp_adder *adder;
    struct turn *turns; /* all steps, by shard and then by stage */
    size_t turn_count;
    struct lp_traffic traffic;
    uint64_t *sent; /* as in lp_simulate */
};

static lpcoll_result make_calls(struct simulation *simulation, struct lp_arguments arguments,
                                uint64_t number)
{
    const struct lp_signature *first = &simulation->ranks[0].call.signature;
    size_t segments = lp_call_segment_count(&arguments, simulation->topology.size);
    for (int i = 0; i < simulation->topology.size; i++) {
        struct lp_call *call = &simulation->ranks[i].call;
        LP_TRY(lp_call_init(
            call, simulation->segments + (size_t)i * segments, &arguments,
            &(struct lp_context){i, &simulation->topology, .model = &simulation->model}));
        call->signature.call = number + 1;
        arguments.arrays += arguments.array_count;
        if (call->signature.hash != first->hash) {
            char contrast[LP_MESSAGE_BYTES];
            lp_signature_contrast(i, &call->signature, 0, first, contrast, sizeof contrast);
            return lp_fail_argument("%s", contrast);
        }
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result run_prepass(struct simulation *simulation, lpcoll_op op)
{
    double *measures = lp_allocate(simulation->ranks[0].call.signature.arrays, sizeof *measures);
    if (!measures)
        return LPCOLL_ERROR_SYSTEM;
    const struct lp_cpu *cpu = &simulation->cpu;
    for (int i = 0; i < simulation->topology.size; i++)
        lp_prepass_measure(&simulation->ranks[i].call, op, cpu->executor, &cpu->memory->scratch,
                           measures);
    for (int i = 0; i < simulation->topology.size; i++)
        lp_prepass_apply(&simulation->ranks[i].call, op, measures);
    free(measures);
    return LPCOLL_SUCCESS;
}

static lpcoll_result prepare_rank(struct simulation *simulation, int index)
{
    struct rank *rank = &simulation->ranks[index];
    LP_TRY(
        lp_schedule_build(&rank->schedule, rank->call.algorithm, &simulation->topology, index, 0));
    if (!simulation->shards)
        simulation->shards =
            lp_allocate((size_t)rank->schedule.shard_count, sizeof(struct lp_shard));
    if (!simulation->shards)
        return LPCOLL_ERROR_SYSTEM;
    lp_layout_init(&rank->layout, simulation->shards, &rank->call, &rank->schedule);
    rank->reducer = (struct lp_reducer){
        .layout = &rank->layout, .schedule = &rank->schedule, .adder = simulation->adder};
    for (int bank = 0; bank < BANKS; bank++) {
        rank->buffers[bank] = malloc(rank->layout.message_bytes);
        if (!rank->buffers[bank])
            return lp_fail_errno("cannot simulate so many ranks");
    }
    simulation->turn_count += (size_t)rank->schedule.step_count;
    size_t measures = lp_reducer_measure_count(&rank->reducer);
    if (measures > 0)
        rank->reducer.measures = lp_allocate(measures, sizeof(struct lp_measures));
    return measures == 0 || rank->reducer.measures ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

static int by_shard_and_stage(const void *a, const void *b)
{
    const struct lp_step *left = ((const struct turn *)a)->step;
    const struct lp_step *right = ((const struct turn *)b)->step;
    return left->shard != right->shard ? left->shard - right->shard : left->stage - right->stage;
}

static lpcoll_result order_turns(struct simulation *simulation)
{
    struct turn *turn = simulation->turns = lp_allocate(simulation->turn_count, sizeof *turn);
    if (!turn)
        return LPCOLL_ERROR_SYSTEM;
    for (int i = 0; i < simulation->topology.size; i++) {
        struct rank *rank = &simulation->ranks[i];
        for (int step = 0; step < rank->schedule.step_count; step++)
            *turn++ = (struct turn){rank, &rank->schedule.steps[step]};
    }
    qsort(simulation->turns, simulation->turn_count, sizeof *turn, by_shard_and_stage);
    return LPCOLL_SUCCESS;
}

static struct lp_bytes message_for(const struct simulation *simulation, struct turn turn,
                                   int source)
{
    int sender = lp_step_source(&turn.rank->schedule, turn.step, source);
    return simulation->ranks[sender].sent[(turn.step->stage - 1) % BANKS];
}

static void count_sent(struct simulation *simulation, int source, int target, const void *message)
{
    const struct lp_topology *topology = &simulation->topology;
    uint64_t before = simulation->traffic.bytes;
    lp_traffic_count_sent(&simulation->traffic, message,
                          topology->host_of[target] != topology->host_of[source]);
    if (simulation->sent)
        simulation->sent[source * topology->size + target] += simulation->traffic.bytes - before;
}

static lpcoll_result take_turn(struct simulation *simulation, struct turn turn, uint64_t piece)
{
    const struct lp_step *step = turn.step;
    const struct lp_schedule *schedule = &turn.rank->schedule;
    struct lp_bytes *sent = &turn.rank->sent[step->stage % BANKS];
    if (step->role == LP_RELAY) { /* the result is in the one output already */
        *sent = message_for(simulation, turn, 0);
    } else {
        void *produced =
            lp_step_makes_message(step) ? turn.rank->buffers[step->stage % BANKS] : NULL;
        struct lp_executor *executor = simulation->cpu.executor;
        for (int source = 0; source < LP_MAX(step->source_count, 1); source++) {
            struct lp_piece work = {step, piece, source, .produced = produced};
            if (step->source_count > 0)
                work.received = message_for(simulation, turn, source);
            LP_TRY(executor->ops->submit(executor, &turn.rank->reducer, &work));
        }
        if (!produced)
            return LPCOLL_SUCCESS;
        *sent = (struct lp_bytes){produced, lp_message_bytes(produced)};
    }
    for (int target = 0; target < step->target_count; target++)
        count_sent(simulation, schedule->rank, lp_step_target(schedule, step, target), sent->data);
    return LPCOLL_SUCCESS;
}

static lpcoll_result take_turns(struct simulation *simulation)
{
    const struct turn *turns = simulation->turns;
    for (size_t first = 0, end = 0; first < simulation->turn_count; first = end) {
        int shard = turns[first].step->shard;
        while (end < simulation->turn_count && turns[end].step->shard == shard)
            end++;
        for (uint64_t piece = 0; piece < simulation->shards[shard].pieces; piece++) {
            for (size_t i = first; i < end; i++)
                LP_TRY(take_turn(simulation, turns[i], piece));
        }
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_stats summarize(const struct simulation *simulation, uint64_t call)
{
    uint64_t bytes = simulation->traffic.bytes / (uint64_t)simulation->topology.size;
    return (lpcoll_stats){
        .size = sizeof(lpcoll_stats),
        .algorithm = simulation->ranks[0].call.algorithm->name,
        .transport = "none",
        .bytes_sent = bytes,
        .bits_per_value = lp_traffic_bits_per_value(&simulation->traffic),
        .relative_error = lp_reducer_relative_error(&simulation->ranks[0].reducer),
        .calls = call + 1,
        .total_bytes_sent = bytes,
    };
}

static lpcoll_result run(struct simulation *simulation, struct lp_arguments arguments,
                         uint64_t call)
{
    size_t size = (size_t)simulation->topology.size;
    simulation->ranks = lp_allocate(size, sizeof *simulation->ranks);
    simulation->segments =
        lp_allocate(size * lp_call_segment_count(&arguments, (int)size), sizeof(struct lp_segment));
    if (!simulation->ranks || !simulation->segments)
        return LPCOLL_ERROR_SYSTEM;
    LP_TRY(lp_cpu_open(&simulation->cpu));
    LP_TRY(make_calls(simulation, arguments, call));
    unsigned prepass_ops = simulation->ranks[0].call.prepass_ops;
    for (lpcoll_op op = LPCOLL_SUM; prepass_ops >> op; op++) {
        if (prepass_ops >> op & 1)
            LP_TRY(run_prepass(simulation, op));
    }
    for (int i = 0; i < simulation->topology.size; i++)
        LP_TRY(prepare_rank(simulation, i));
    LP_TRY(order_turns(simulation));
    LP_TRY(take_turns(simulation));
    for (int i = 0; i < simulation->topology.size; i++)
        lp_reducer_report_measures(&simulation->ranks[i].reducer);
    return LPCOLL_SUCCESS;
}

static void clean_up(struct simulation *simulation)
{
    for (int i = 0; simulation->ranks && i < simulation->topology.size; i++) {
        free(simulation->ranks[i].reducer.measures);
        lp_schedule_free(&simulation->ranks[i].schedule);
        for (int bank = 0; bank < BANKS; bank++)
            free(simulation->ranks[i].buffers[bank]);
    }
    free(simulation->ranks);
    free(simulation->segments);
    free(simulation->shards);
    lp_cpu_close(&simulation->cpu);
    free(simulation->adder);
    free(simulation->turns);
    lp_topology_free(&simulation->topology);
}

lpcoll_result lp_simulate(const struct lp_arguments *arguments, int size, const uint64_t *host_ids,
                          const char *link, uint64_t call, const char *accumulate, uint64_t *sent,
                          lpcoll_stats *stats)
{
    if (size < 1 || size > LP_MAX_SIMULATED_RANKS)
        return lp_fail_argument("cannot simulate %d ranks; give inputs for 1 to %d", size,
                                LP_MAX_SIMULATED_RANKS);
    struct simulation simulation = {0};
    simulation.sent = sent;
    uint64_t callers_mode = lp_float_mode_enter();
    lpcoll_result result = lp_narrow_adder_create(accumulate, &simulation.adder);
    if (result == LPCOLL_SUCCESS)
        result = lp_topology_init(&simulation.topology, size, host_ids);
    if (result == LPCOLL_SUCCESS)
        result = lp_model_init(&simulation.model, &simulation.topology, link);
    if (result == LPCOLL_SUCCESS)
        result = run(&simulation, *arguments, call);
    if (result == LPCOLL_SUCCESS)
        *stats = summarize(&simulation, call);
    lp_float_mode_leave(callers_mode);
    clean_up(&simulation);
    return result;
}
