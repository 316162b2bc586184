/* A schedule is one rank's part in a collective: who sends which shard to whom, and when.
 *
 * It is a list of steps. A step takes one shard's values from its sources, in the order listed,
 * and hands what it produces from them to its targets, whose steps are in the next stage. A rank
 * has at most one step for each shard and stage.
 *
 * A rank receives in the order of its steps and their sources, and sends in the order of its steps
 * and their targets. All those orders must fit into one global order of messages; then the
 * schedule cannot deadlock, however little the links buffer. tests/native/test_schedule.c checks
 * that for every algorithm. */
#ifndef LP_SCHEDULE_SCHEDULE_H
#define LP_SCHEDULE_SCHEDULE_H

#include <stdbool.h>

#include "schedule/topology.h"

enum lp_role {
    LP_PARTIAL, /* reduces, and passes the partial result on */
    LP_RESULT,  /* reduces, stores the final result, and passes it on */
    LP_RELAY,   /* stores the final result of its one source, and passes the same bytes on */
};

struct lp_step {
    int shard;
    int stage;
    enum lp_role role;
    bool adds_input; /* this rank's input comes before the sources */
    bool exact;      /* the codec is not applied to what this step produces */
    bool kept;       /* this rank's next step names the rank itself as a source, to get the same */
    int author; /* the lowest of the ranks that produce these very values, if there are several */
    int first_source, source_count; /* in lp_schedule.peers */
    int first_target, target_count;
};

struct lp_schedule {
    const struct lp_algorithm *algorithm;
    int rank;
    int root; /* 0 if the collective has none */

    /* The same on every rank. */
    int shard_count;
    int stage_count;
    int roundings; /* the most that any value goes through */
    /* The roundings whose errors add up in one result of a reduction. A schedule starts with the
     * usual ones: a partial sum on each rank but one, and then the result. */
    int rounded_partials;
    bool rounds_result;
    int width; /* about how many messages a rank has in flight for one piece of each shard */
    /* If set, step i is in stage i, and a batch of pieces goes through all stages before the next
     * starts. If not, all stages work at once, each on a later batch than the next. */
    bool sequential;
    bool mixes_exact; /* some messages travel exact under a lossy codec */
    bool has_token;   /* the last shard is empty: see lp_schedule_token */
    bool has_rider;   /* see lp_schedule_add_rider */

    struct lp_step *steps;
    int step_count, step_capacity;
    int *peers;
    int peer_count, peer_capacity;
    bool out_of_memory;
};

struct lp_algorithm {
    const char *name;
    void (*build)(struct lp_schedule *schedule, const struct lp_topology *topology);
    /* Whether `auto` may choose this all-reduce; NULL for always. The cost model needs no more: it
     * counts the work in the schedules. */
    bool (*suits_auto)(int size, int host_count);
    /* What this all-reduce's name means for those two collectives: both, or NULL for nothing. */
    const struct lp_algorithm *reduce_scatter, *allgather;
};

/* The all-reduces among which the user can choose, each defined in its own file. Of two that cost
 * the same, `auto` takes the earlier. */
#define LP_ALGORITHMS(ROW)                                                                         \
    ROW(lp_direct)                                                                                 \
    ROW(lp_hierarchical)                                                                           \
    ROW(lp_doubling)                                                                               \
    ROW(lp_tree)                                                                                   \
    ROW(lp_ring)

#define LP_DECLARE_ALGORITHM(row) extern const struct lp_algorithm row;
LP_ALGORITHMS(LP_DECLARE_ALGORITHM)

#define LP_NUMBER_ALGORITHM(row) row##_index,
enum { LP_ALGORITHMS(LP_NUMBER_ALGORITHM) LP_ALGORITHM_COUNT };
extern const struct lp_algorithm *const lp_algorithms[LP_ALGORITHM_COUNT];

/* In these, shard j is the slice for or from rank j. An alltoall has a second run of shards, for
 * the slices that it receives. */
extern const struct lp_algorithm lp_reduce_scatter, lp_allgather, lp_alltoall, lp_gather,
    lp_scatter, lp_hierarchical_reduce_scatter, lp_hierarchical_allgather;

/* Finds the all-reduce whose `reduce_scatter` or `allgather` a call takes. `name` is the call's, or
 * NULL; `preferred` is the communicator's all-reduce, or NULL, and counts only if it has those. */
lpcoll_result lp_slices_choose(const struct lp_topology *topology, const char *name,
                               const struct lp_algorithm *preferred,
                               const struct lp_algorithm **algorithm);

const struct lp_algorithm *lp_broadcast_choose(const struct lp_topology *topology, uint64_t bytes);
const struct lp_algorithm *lp_reduce_choose(const struct lp_topology *topology, uint64_t bytes);

/* Under a codec that sparsifies, these take the place of all other reductions. */
const struct lp_algorithm *lp_sparse_allreduce_choose(const struct lp_topology *topology);
extern const struct lp_algorithm lp_sparse_reduce, lp_sparse_reduce_scatter;

/* Sets *algorithm to NULL for "auto". */
lpcoll_result lp_algorithm_find(const char *name, const struct lp_algorithm **algorithm);

lpcoll_result lp_schedule_build(struct lp_schedule *schedule, const struct lp_algorithm *algorithm,
                                const struct lp_topology *topology, int rank, int root);
void lp_schedule_free(struct lp_schedule *schedule);

/* Gives a reduce-scatter's schedule one more shard, which is all-reduced along a tree beside the
 * slices. A copy in each slice would grow with the ranks, and be added in another order by each. */
lpcoll_result lp_schedule_add_rider(struct lp_schedule *schedule, int size);

/* After the last step has been added: fails, and frees the schedule, if memory ran out. */
lpcoll_result lp_schedule_finish(struct lp_schedule *schedule);

static inline int lp_step_source(const struct lp_schedule *schedule, const struct lp_step *step,
                                 int index)
{
    return schedule->peers[step->first_source + index];
}

static inline int lp_step_target(const struct lp_schedule *schedule, const struct lp_step *step,
                                 int index)
{
    return schedule->peers[step->first_target + index];
}

/* For the algorithms: add a step, then its sources, then its targets. The step is this rank's own
 * work unless lp_schedule_share names another author. */
void lp_schedule_step(struct lp_schedule *schedule, struct lp_step step);
void lp_schedule_share(struct lp_schedule *schedule, int author);
void lp_schedule_from(struct lp_schedule *schedule, int source);
void lp_schedule_to(struct lp_schedule *schedule, int target);

/* All other ranks, by distance, so that no rank is everyone's first target. */
void lp_schedule_from_others(struct lp_schedule *schedule, int size);
void lp_schedule_to_others(struct lp_schedule *schedule, int size);

/* A whole step in stage 0. */
void lp_schedule_send_input(struct lp_schedule *schedule, int shard, int target);

/* Sees to it that a frame goes from each rank to the next. In a collective with a root, that is
 * what makes some rank notice if two ranks both think they are the root, and only send. Where the
 * other steps have no such frame, an empty one travels on one more shard. If all ranks think they
 * are relays, none sends, and the monitor's questions find the mismatch. Call it once shard_count
 * is set, before any other step. */
void lp_schedule_token(struct lp_schedule *schedule, int size, bool hears_from_previous,
                       bool sends_to_next);

/* `index` modulo `count`, for an index that may be negative. */
static inline int lp_wrap(int index, int count)
{
    return (index % count + count) % count;
}

static inline int lp_floor_log2(int value)
{
    return 31 - __builtin_clz((unsigned)value);
}

#endif
