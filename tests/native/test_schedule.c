/* Plays every schedule on links with no buffering at all, for many sizes, roots and host layouts.
 * It must finish, and leave each result made of the right inputs, each counted once. */
#include <string.h>

#include "base/util.h"
#include "check.h"
#include "schedule/schedule.h"

enum { MOST_RANKS = 64 };

struct value {
    uint64_t inputs; /* one bit for each rank */
    int roundings;
};

struct player {
    struct lp_schedule schedule;
    struct value *values;      /* by step */
    int send_step, send_index; /* the next message to send in this stage */
    int take_step, take_index; /* and to receive */
};

static struct player players[MOST_RANKS];

static const struct lp_step *step_of(const struct player *player, int index)
{
    return &player->schedule.steps[index];
}

static void add(struct value *sum, struct value term, const char *name)
{
    CHECK((sum->inputs & term.inputs) == 0, "%s counts an input twice", name);
    sum->inputs |= term.inputs;
    sum->roundings = LP_MAX(sum->roundings, term.roundings);
}

static struct value output_of(const struct player *player, int index)
{
    struct value value = player->values[index];
    value.roundings += step_of(player, index)->role != LP_RELAY && !step_of(player, index)->exact;
    return value;
}

/* With `stage` -1, all stages are at work at once, as in the middle of a long call. */
static int next_target(struct player *player, int stage)
{
    for (; player->send_step < player->schedule.step_count; player->send_step++) {
        const struct lp_step *step = step_of(player, player->send_step);
        if ((stage < 0 || step->stage == stage) && player->send_index < step->target_count)
            return lp_step_target(&player->schedule, step, player->send_index);
        player->send_index = 0;
    }
    return -1;
}

static int next_source(struct player *player, int stage)
{
    for (; player->take_step < player->schedule.step_count; player->take_step++) {
        const struct lp_step *step = step_of(player, player->take_step);
        if ((stage < 0 || step->stage == stage + 1) && player->take_index < step->source_count)
            return lp_step_source(&player->schedule, step, player->take_index);
        player->take_index = 0;
    }
    return -1;
}

/* Moves the rank's next awaited message, if its sender is ready to send just that. */
static bool take_one(int rank, int size, int stage)
{
    struct player *taker = &players[rank];
    const struct lp_algorithm *algorithm = taker->schedule.algorithm;
    int source = next_source(taker, stage);
    if (source < 0 || (source != rank && next_target(&players[source], stage) != rank))
        return false;
    struct player *sender = &players[source];
    int made = source == rank ? taker->take_step - 1 : sender->send_step;
    const struct lp_step *from = step_of(sender, made);
    const struct lp_step *to = step_of(taker, taker->take_step);
    bool same_shard = algorithm == &lp_alltoall ? from->shard == rank && to->shard == size + source
                                                : from->shard == to->shard;
    CHECK(same_shard && from->stage + 1 == to->stage && (source != rank || from->kept),
          "%s on %d ranks: rank %d gets the wrong message from rank %d", algorithm->name, size,
          rank, source);
    if (stage >= 0)
        add(&taker->values[taker->take_step], output_of(sender, made), algorithm->name);
    taker->take_index++;
    sender->send_index += source != rank;
    return true;
}

static void play_tick(int size, int stage)
{
    for (int rank = 0; rank < size; rank++)
        players[rank].send_step = players[rank].take_step = 0;
    for (bool moved = true; moved;) {
        moved = false;
        for (int rank = 0; rank < size; rank++) {
            while (take_one(rank, size, stage))
                moved = true;
        }
    }
    for (int rank = 0; rank < size; rank++)
        CHECK(next_source(&players[rank], stage) < 0 && next_target(&players[rank], stage) < 0,
              "%s on %d ranks deadlocks at rank %d", players[0].schedule.algorithm->name, size,
              rank);
}

/* The inputs that a rank's result for a shard must hold; none if it gets no such result. */
typedef uint64_t expectation(int rank, int shard, int root, int size);

static uint64_t everyone(int size)
{
    return UINT64_MAX >> (MOST_RANKS - size);
}

#define EXPECTATION(name, inputs)                                                                  \
    static uint64_t name(int rank, int shard, int root, int size)                                  \
    {                                                                                              \
        (void)rank, (void)shard, (void)root, (void)size;                                           \
        return (inputs);                                                                           \
    }

EXPECTATION(allreduced, everyone(size))
EXPECTATION(reduced, rank == root ? everyone(size) : 0)
EXPECTATION(broadcast, 1ULL << root)
EXPECTATION(reduce_scattered, rank == shard ? everyone(size) : 0)
EXPECTATION(allgathered, 1ULL << shard)
EXPECTATION(gathered, rank == root ? 1ULL << shard : 0)
EXPECTATION(scattered, rank == shard ? 1ULL << root : 0)
EXPECTATION(exchanged, (shard < size) == (shard % size == rank) ? 1ULL << shard % size : 0)

static void check_results(int rank, int size, expectation *expected)
{
    const struct lp_schedule *schedule = &players[rank].schedule;
    for (int shard = 0; shard < schedule->shard_count - schedule->has_token; shard++) {
        struct value stored = {0};
        for (int i = 0; i < schedule->step_count; i++) {
            if (schedule->steps[i].shard == shard && schedule->steps[i].role != LP_PARTIAL)
                add(&stored, output_of(&players[rank], i), schedule->algorithm->name);
        }
        CHECK(stored.inputs == expected(rank, shard, schedule->root, size) &&
                  stored.roundings <= schedule->roundings,
              "%s on %d ranks: rank %d, shard %d has inputs %llx after %d roundings",
              schedule->algorithm->name, size, rank, shard, (unsigned long long)stored.inputs,
              stored.roundings);
    }
}

static void play(const struct lp_algorithm *algorithm, const struct lp_topology *topology, int root,
                 expectation *expected)
{
    int size = topology->size;
    for (int rank = 0; rank < size; rank++) {
        struct player *player = &players[rank];
        CHECK_OK(lp_schedule_build(&player->schedule, algorithm, topology, rank, root));
        player->values = calloc((size_t)player->schedule.step_count, sizeof *player->values);
        for (int i = 0; i < player->schedule.step_count; i++) {
            CHECK(step_of(player, i)->stage < player->schedule.stage_count, "%s", algorithm->name);
            player->values[i].inputs = (uint64_t)step_of(player, i)->adds_input << rank;
        }
    }
    for (int stage = 0; stage < players[0].schedule.stage_count; stage++)
        play_tick(size, stage);
    if (!players[0].schedule.sequential)
        play_tick(size, -1);
    for (int rank = 0; rank < size; rank++) {
        check_results(rank, size, expected);
        lp_schedule_free(&players[rank].schedule);
        free(players[rank].values);
    }
}

static void play_all(const struct lp_topology *topology, int root)
{
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++)
        play(lp_algorithms[i], topology, 0, allreduced);
    for (uint64_t bytes = 1; bytes <= 1ULL << 30; bytes <<= 30) {
        play(lp_reduce_choose(topology, bytes), topology, root, reduced);
        play(lp_broadcast_choose(topology, bytes), topology, root, broadcast);
    }
    play(&lp_reduce_scatter, topology, 0, reduce_scattered);
    play(&lp_allgather, topology, 0, allgathered);
    play(&lp_alltoall, topology, 0, exchanged);
    play(&lp_gather, topology, root, gathered);
    play(&lp_scatter, topology, root, scattered);
}

int main(void)
{
    for (int size = 1; size <= MOST_RANKS; size++) {
        for (int hosts = 1; hosts <= size; hosts += 1 + hosts / 2) {
            uint64_t host_ids[MOST_RANKS];
            for (int rank = 0; rank < size; rank++) /* uneven, and not in rank order */
                host_ids[rank] = lp_hash((uint64_t)size, (uint64_t)rank) % (uint64_t)hosts;
            struct lp_topology topology;
            CHECK_OK(lp_topology_init(&topology, size, host_ids));
            play_all(&topology, hosts - 1);
            lp_topology_free(&topology);
        }
    }
    return 0;
}
