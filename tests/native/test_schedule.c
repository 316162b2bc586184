/* Plays every schedule on links with no buffering at all, for many sizes, roots and host layouts.
 * It must finish, and leave each result made of the right inputs, each counted once.
 *
 * Given "largest", or a number of ranks, it plays only the hierarchical slices of such jobs. */
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "check.h"
#include "schedule/schedule.h"

enum { SMALL_JOB_RANKS = 64 };

struct value {
    uint64_t inputs; /* the sum of their marks, which shows one that is missing or counted twice */
    int roundings;
};

struct player {
    struct lp_schedule schedule;
    struct value *values;      /* by step */
    int send_step, send_index; /* the next message to send in this stage */
    int take_step, take_index; /* and to receive */
};

static struct player players[LPCOLL_MAX_RANKS];

static const struct lp_step *step_of(const struct player *player, int index)
{
    return &player->schedule.steps[index];
}

static uint64_t mark(int rank)
{
    return lp_hash(1, (uint64_t)rank);
}

static void add(struct value *sum, struct value term)
{
    sum->inputs += term.inputs;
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
    int producer = source == rank ? taker->take_step - 1 : sender->send_step;
    const struct lp_step *from = step_of(sender, producer);
    const struct lp_step *to = step_of(taker, taker->take_step);
    bool same_shard = algorithm == &lp_alltoall ? from->shard == rank && to->shard == size + source
                                                : from->shard == to->shard;
    CHECK(same_shard && from->stage + 1 == to->stage && (source != rank || from->kept),
          "%s on %d ranks: rank %d gets the wrong message from rank %d", algorithm->name, size,
          rank, source);
    if (stage >= 0)
        add(&taker->values[taker->take_step], output_of(sender, producer));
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
    static uint64_t sums[LPCOLL_MAX_RANKS + 1];
    if (size > 0 && sums[size] == 0)
        sums[size] = everyone(size - 1) + mark(size - 1);
    return sums[size];
}

#define EXPECTATION(name, inputs)                                                                  \
    static uint64_t name(int rank, int shard, int root, int size)                                  \
    {                                                                                              \
        (void)rank, (void)shard, (void)root, (void)size;                                           \
        return (inputs);                                                                           \
    }

EXPECTATION(allreduced, everyone(size))
EXPECTATION(reduced, rank == root ? everyone(size) : 0)
EXPECTATION(broadcast, mark(root))
EXPECTATION(reduce_scattered, rank == shard ? everyone(size) : 0)
EXPECTATION(with_rider, rank == shard || shard == size ? everyone(size) : 0)
EXPECTATION(allgathered, mark(shard))
EXPECTATION(gathered, rank == root ? mark(shard) : 0)
EXPECTATION(scattered, rank == shard ? mark(root) : 0)
EXPECTATION(exchanged, (shard < size) == (shard % size == rank) ? mark(shard % size) : 0)

/* Returns the most roundings in any of them. */
static int check_results(int rank, int size, expectation *expected)
{
    const struct lp_schedule *schedule = &players[rank].schedule;
    struct value *stored = calloc((size_t)schedule->shard_count, sizeof *stored);
    for (int i = 0; i < schedule->step_count; i++) {
        if (schedule->steps[i].role != LP_PARTIAL)
            add(&stored[schedule->steps[i].shard], output_of(&players[rank], i));
    }
    int roundings = 0;
    for (int shard = 0; shard < schedule->shard_count - schedule->has_token; shard++) {
        CHECK(stored[shard].inputs == expected(rank, shard, schedule->root, size),
              "%s on %d ranks: rank %d has the wrong inputs in shard %d", schedule->algorithm->name,
              size, rank, shard);
        roundings = LP_MAX(roundings, stored[shard].roundings);
    }
    CHECK(roundings <= schedule->roundings, "%s on %d ranks rounds %d times",
          schedule->algorithm->name, size, roundings);
    free(stored);
    return roundings;
}

static void deal_inputs(int rank)
{
    struct player *player = &players[rank];
    player->values = calloc((size_t)player->schedule.step_count, sizeof *player->values);
    for (int i = 0; i < player->schedule.step_count; i++) {
        CHECK(step_of(player, i)->stage < player->schedule.stage_count, "%s",
              player->schedule.algorithm->name);
        player->values[i].inputs = step_of(player, i)->adds_input ? mark(rank) : 0;
    }
}

static void build_all(const struct lp_algorithm *algorithm, const struct lp_topology *topology,
                      int root)
{
    for (int rank = 0; rank < topology->size; rank++) {
        CHECK_OK(lp_schedule_build(&players[rank].schedule, algorithm, topology, rank, root));
        deal_inputs(rank);
    }
}

/* Returns the most roundings in any result. */
static int play_built(int size, expectation *expected)
{
    for (int stage = 0; stage < players[0].schedule.stage_count; stage++)
        play_tick(size, stage);
    if (!players[0].schedule.sequential)
        play_tick(size, -1);
    int roundings = 0;
    for (int rank = 0; rank < size; rank++) {
        int most = check_results(rank, size, expected);
        roundings = LP_MAX(roundings, most);
        lp_schedule_free(&players[rank].schedule);
        free(players[rank].values);
    }
    return roundings;
}

static int play(const struct lp_algorithm *algorithm, const struct lp_topology *topology, int root,
                expectation *expected)
{
    build_all(algorithm, topology, root);
    return play_built(topology->size, expected);
}

static int count_peers(const struct lp_schedule *schedule)
{
    bool is_peer[LPCOLL_MAX_RANKS] = {false};
    int peers = 0;
    for (int i = 0; i < schedule->peer_count; i++) {
        peers += !is_peer[schedule->peers[i]];
        is_peer[schedule->peers[i]] = true;
    }
    return peers;
}

/* ---- The hierarchical reduce-scatter and all-gather ---- */

/* In slices, by host. An all-gather's directions are those of a reduce-scatter, reversed. */
struct link {
    int up, down; /* towards the slice's owner, and away from it */
};

/* Of the schedules that have just been played. Returns the most peers of any rank. */
static int count_links(const struct lp_topology *topology, struct link *links)
{
    const int *host_of = topology->host_of;
    int most_peers = 0;
    for (int rank = 0; rank < topology->size; rank++) {
        const struct lp_schedule *schedule = &players[rank].schedule;
        most_peers = LP_MAX(most_peers, count_peers(schedule));
        for (int i = 0; i < schedule->step_count; i++) {
            const struct lp_step *step = &schedule->steps[i];
            for (int index = 0; index < step->target_count; index++) {
                int host = host_of[lp_step_target(schedule, step, index)];
                bool leaves = host != host_of[rank];
                bool sums = step->role == LP_PARTIAL;
                CHECK(step->exact == (sums && !leaves) && (!step->exact || schedule->mixes_exact),
                      "an exact step is amiss");
                links[sums ? host_of[rank] : host].up += leaves;
                links[sums ? host : host_of[rank]].down += leaves;
            }
        }
    }
    return most_peers;
}

/* Returns the most peers of any rank. */
static int play_slices_by(const struct lp_algorithm *algorithm, const struct lp_topology *topology,
                          expectation *expected)
{
    int size = topology->size;
    struct link *links = calloc((size_t)topology->host_count, sizeof *links);
    build_all(algorithm, topology, 0);
    int peers = count_links(topology, links);
    play_built(size, expected);

    /* Slices are whole, so a link may carry one more for each host of its group. */
    double fan_out = sqrt(8.0 * LP_MAX(size, 128));
    for (int host = 0; host < topology->host_count; host++)
        CHECK(links[host].up == size - lp_host_size(topology, host) &&
                  links[host].down <= 1.125 * size + LP_MIN(topology->host_count, fan_out),
              "of %d ranks on %d hosts, host %d carries %d and %d slices", size,
              topology->host_count, host, links[host].up, links[host].down);
    CHECK(peers <= 2 * fan_out, "of %d ranks on %d hosts, one has %d peers", size,
          topology->host_count, peers);
    free(links);
    return peers;
}

static int play_slices(const struct lp_topology *topology)
{
    int peers = play_slices_by(&lp_hierarchical_reduce_scatter, topology, reduce_scattered);
    CHECK(play_slices_by(&lp_hierarchical_allgather, topology, allgathered) == peers,
          "the two do not share their connections");
    return peers;
}

static void play_with_rider(const struct lp_algorithm *algorithm,
                            const struct lp_topology *topology)
{
    build_all(algorithm, topology, 0);
    for (int rank = 0; rank < topology->size; rank++) {
        CHECK_OK(lp_schedule_add_rider(&players[rank].schedule, topology->size));
        players[rank].schedule.roundings = INT32_MAX; /* a rider is exact */
        free(players[rank].values);
        deal_inputs(rank);
    }
    play_built(topology->size, with_rider);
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
    play_slices(topology);
    play_with_rider(&lp_reduce_scatter, topology);
    play_with_rider(&lp_hierarchical_reduce_scatter, topology);
    CHECK(play(lp_sparse_allreduce_choose(topology), topology, 0, allreduced) == 1 &&
              play(&lp_sparse_reduce, topology, root, reduced) == 1 &&
              play(&lp_sparse_reduce_scatter, topology, 0, reduce_scattered) == 1,
          "a sum of selections is encoded again");
    play_with_rider(&lp_sparse_reduce_scatter, topology);
    play(&lp_alltoall, topology, 0, exchanged);
    play(&lp_gather, topology, root, gathered);
    play(&lp_scatter, topology, root, scattered);
}

/* ---- Host layouts ---- */

static struct lp_topology lay_out(int size, int hosts, bool evenly)
{
    static uint64_t host_ids[LPCOLL_MAX_RANKS];
    for (int rank = 0; rank < size; rank++) /* or else uneven, and not in rank order */
        host_ids[rank] = evenly ? (uint64_t)(rank * hosts / size)
                                : lp_hash((uint64_t)size, (uint64_t)rank) % (uint64_t)hosts;
    struct lp_topology topology;
    CHECK_OK(lp_topology_init(&topology, size, host_ids));
    return topology;
}

static void play_small_jobs(void)
{
    for (int size = 1; size <= SMALL_JOB_RANKS; size++) {
        for (int hosts = 1; hosts <= size; hosts += 1 + hosts / 2) {
            struct lp_topology topology = lay_out(size, hosts, false);
            play_all(&topology, hosts - 1);
            lp_topology_free(&topology);
        }
    }
}

/* ---- Groups of hosts ---- */

static void play_hierarchical(int size, int hosts, bool evenly)
{
    struct lp_topology topology = lay_out(size, hosts, evenly);
    int roundings = play(&lp_hierarchical, &topology, 0, allreduced);
    CHECK(roundings == (topology.host_count > 64 ? 3 : 2), "%d ranks on %d hosts round %d times",
          size, topology.host_count, roundings);
    lp_topology_free(&topology);
}

/* The most that any rank, or for `arrays` any host, has of each. */
struct load {
    int peers;
    int messages;  /* sent, for one piece of each shard */
    double arrays; /* sent to other hosts */
};

static struct load measure_hierarchical(const struct lp_topology *topology)
{
    struct load most = {0};
    double sent[LPCOLL_MAX_RANKS] = {0};
    for (int rank = 0; rank < topology->size; rank++) {
        struct lp_schedule schedule;
        CHECK_OK(lp_schedule_build(&schedule, &lp_hierarchical, topology, rank, 0));
        int peers = count_peers(&schedule);
        int host = topology->host_of[rank];
        int messages = 0;
        for (int i = 0; i < schedule.step_count; i++) {
            const struct lp_step *step = &schedule.steps[i];
            for (int target = 0; target < step->target_count; target++, messages++) {
                bool leaves = topology->host_of[lp_step_target(&schedule, step, target)] != host;
                CHECK(!step->exact || (!leaves && schedule.mixes_exact), "an exact step is amiss");
                sent[host] += (double)leaves / schedule.shard_count;
            }
        }
        most = (struct load){LP_MAX(most.peers, peers), LP_MAX(most.messages, messages),
                             LP_MAX(most.arrays, sent[host])};
        lp_schedule_free(&schedule);
    }
    return most;
}

/* `direct` has size - 1 peers, twice as many messages, and sends two arrays. */
static void check_load(int size, int hosts)
{
    struct lp_topology topology = lay_out(size, hosts, true);
    struct load load = measure_hierarchical(&topology);
    printf("%d ranks on %d hosts: %d peers, %d messages, %.2f arrays\n", size, hosts, load.peers,
           load.messages, load.arrays);
    double shards = sqrt(8.0 * size);
    CHECK(load.peers <= 1.25 * shards && load.messages <= 2.25 * shards && load.arrays <= 2.25,
          "that is too much");
    lp_topology_free(&topology);
}

static void play_large_jobs(void)
{
    for (int hosts = 64; hosts <= 100; hosts++) {
        play_hierarchical(hosts, hosts, true);
        play_hierarchical(3 * hosts, hosts, hosts % 2);
    }
    static const int jobs[][2] = {{256, 256},  {256, 128},   {999, 333}, {1024, 1024},
                                  {1024, 128}, {4093, 4093}, {4096, 512}};
    for (size_t i = 0; i < LP_LENGTH(jobs); i++) {
        play_hierarchical(jobs[i][0], jobs[i][1], true);
        check_load(jobs[i][0], jobs[i][1]);
    }
    play_hierarchical(2000, 300, false);
}

/* ---- Slices in large jobs ---- */

/* The first `large` hosts have `ranks` each, and the other ranks are dealt to `small` hosts. */
struct placement {
    int size, large, ranks, small;
};

static struct lp_topology place(struct placement placement)
{
    static uint64_t host_ids[LPCOLL_MAX_RANKS];
    for (int rank = 0; rank < placement.size; rank++)
        host_ids[rank] = (uint64_t)(rank < placement.large * placement.ranks
                                        ? rank / placement.ranks
                                        : placement.large + rank % placement.small);
    struct lp_topology topology;
    CHECK_OK(lp_topology_init(&topology, placement.size, host_ids));
    return topology;
}

static void play_placements(int size)
{
    const struct placement placements[] = {
        {size, .small = 1},           {size, .small = 2},
        {size, .small = size},        {size, .small = size * 2 / 3},
        {size, size / 8, 8, 1},       {size, 1, size / 2, size},
        {size, 1, size - 2, size},    {size, 1, size - size / 5, size},
        {size, 7, (size - 1) / 7, 1}, {size, size / 24, 12, size},
    };
    for (size_t i = 0; i < LP_LENGTH(placements); i++) {
        struct lp_topology topology = place(placements[i]);
        printf("slices of %d ranks on %d hosts of %d to %d: %d peers\n", topology.size,
               topology.host_count, topology.smallest_host, topology.largest_host,
               play_slices(&topology));
        lp_topology_free(&topology);
    }
}

/* Each takes seconds, and a gigabyte. */
static void play_largest_placements(void)
{
    struct lp_topology even = place((struct placement){4096, 512, 8, 0});
    struct lp_topology uneven = place((struct placement){4093, 1, 2000, 1500});
    printf("%d peers\n", play_slices_by(&lp_hierarchical_allgather, &even, allgathered));
    printf("%d peers\n",
           play_slices_by(&lp_hierarchical_reduce_scatter, &uneven, reduce_scattered));
    lp_topology_free(&even);
    lp_topology_free(&uneven);
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "largest") == 0) {
        play_largest_placements();
        return 0;
    }
    if (argc > 1) { /* a number of ranks */
        play_placements((int)strtol(argv[1], NULL, 10));
        return 0;
    }
    play_small_jobs();
    play_large_jobs();
    play_placements(128);
    play_placements(331);
    return 0;
}
