#include "schedule/profile.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

/* Counting stops at the first host after so many messages. That leaves hosts out only where every
 * rank has hundreds of messages, and there all hosts do much the same. */
enum { ENOUGH_MESSAGES = 1 << 17 };

struct stage {
    struct lp_load most;           /* of the ranks and hosts counted so far */
    double op_counts[LP_OP_KINDS]; /* of the rank being counted */
    double out, in;                /* of the host being counted; both by the sender's stage */
};

struct counter {
    struct lp_profile *profile;
    const struct lp_topology *topology;
    struct stage *stages;
    int stage_count;
    int ranks, messages; /* counted so far */
    double sent[LP_MESSAGE_KINDS], sums_sent[LP_MESSAGE_KINDS];
};

static enum lp_op_kind message_kind(bool remote, bool rounded)
{
    return remote ? LP_REMOTE : rounded ? LP_LOCAL_ROUNDED : LP_LOCAL_EXACT;
}

static void count_step(struct counter *counter, const struct lp_schedule *schedule,
                       const struct lp_step *step)
{
    const int *host_of = counter->topology->host_of;
    struct stage *stage = &counter->stages[step->stage];
    for (int i = 0; i < step->source_count; i++) {
        int source = lp_step_source(schedule, step, i);
        bool remote = host_of[source] != host_of[schedule->rank];
        bool rounded = remote || !schedule->mixes_exact || step->role == LP_RELAY;
        if (source != schedule->rank)
            stage->op_counts[message_kind(remote, rounded)]++;
        stage->op_counts[rounded ? LP_DECODED : LP_ADDED]++;
        stage[-1].in += remote;
    }
    for (int i = 0; i < step->target_count; i++) {
        bool remote = host_of[lp_step_target(schedule, step, i)] != host_of[schedule->rank];
        enum lp_op_kind kind = message_kind(remote, !step->exact);
        stage->op_counts[kind]++;
        stage->out += remote;
        counter->sent[kind]++;
        counter->sums_sent[kind] += step->role == LP_PARTIAL && step->source_count > 0;
    }
    stage->op_counts[LP_LOADED] += step->adds_input;
    stage->op_counts[LP_STORED] += step->role != LP_PARTIAL;
    bool is_held = step->role == LP_PARTIAL && (step->source_count > 0 || step->kept);
    stage->op_counts[LP_COPIED] += step->source_count + is_held;
    if (step->role != LP_RELAY && !step->exact) {
        stage->op_counts[LP_ENCODED]++;
        stage->op_counts[LP_DECODED] += step->role == LP_RESULT;
    }
}

static lpcoll_result count_rank(struct counter *counter, const struct lp_schedule *schedule)
{
    struct lp_profile *profile = counter->profile;
    if (!counter->stages) {
        counter->stage_count = schedule->stage_count;
        counter->stages = lp_allocate((size_t)schedule->stage_count, sizeof *counter->stages);
        profile->shards = schedule->shard_count;
        profile->roundings = schedule->roundings;
    }
    if (!counter->stages)
        return LPCOLL_ERROR_SYSTEM;
    for (int i = 0; i < schedule->step_count; i++)
        count_step(counter, schedule, &schedule->steps[i]);

    for (int kind = 0; kind < LP_OP_KINDS; kind++) {
        double total = 0;
        for (int i = 0; i < counter->stage_count; i++) {
            struct stage *stage = &counter->stages[i];
            stage->most.op_counts[kind] =
                LP_MAX(stage->most.op_counts[kind], stage->op_counts[kind]);
            total += stage->op_counts[kind];
            stage->op_counts[kind] = 0;
        }
        profile->busiest.op_counts[kind] = LP_MAX(profile->busiest.op_counts[kind], total);
        profile->mean.op_counts[kind] += total;
    }
    counter->ranks++;
    counter->messages += schedule->peer_count;
    return LPCOLL_SUCCESS;
}

static lpcoll_result count_host(struct counter *counter, const struct lp_algorithm *algorithm,
                                int host)
{
    const struct lp_topology *topology = counter->topology;
    int members = lp_host_size(topology, host);
    int counted = 0;
    for (int first = counter->messages;
         counted < members && counter->messages - first < ENOUGH_MESSAGES; counted++) {
        struct lp_schedule schedule;
        LP_TRY(lp_schedule_build(&schedule, algorithm, topology,
                                 lp_host_member(topology, host, counted), 0));
        lpcoll_result result = count_rank(counter, &schedule);
        lp_schedule_free(&schedule);
        LP_TRY(result);
    }

    double scale = (double)members / LP_MAX(counted, 1);
    double out = 0;
    double in = 0;
    for (int i = 0; i < counter->stage_count; i++) {
        struct stage *stage = &counter->stages[i];
        stage->most.port = LP_MAX(stage->most.port, scale * LP_MAX(stage->out, stage->in));
        out += stage->out;
        in += stage->in;
        stage->out = stage->in = 0;
    }
    counter->profile->busiest.port =
        LP_MAX(counter->profile->busiest.port, scale * LP_MAX(out, in));
    return LPCOLL_SUCCESS;
}

static void sum_stages(const struct counter *counter)
{
    struct lp_profile *profile = counter->profile;
    for (int i = 0; i < counter->stage_count; i++) {
        const struct lp_load *most = &counter->stages[i].most;
        for (int kind = 0; kind < LP_OP_KINDS; kind++)
            profile->path.op_counts[kind] += most->op_counts[kind];
        profile->path.port += most->port;
        if (most->port > 0)
            profile->remote_hops++;
        else if (i + 1 < counter->stage_count &&
                 most->op_counts[LP_LOCAL_EXACT] + most->op_counts[LP_LOCAL_ROUNDED] > 0)
            profile->local_hops++;
    }
    for (int kind = 0; kind < LP_OP_KINDS; kind++)
        profile->mean.op_counts[kind] /= LP_MAX(counter->ranks, 1);
    for (int kind = 0; kind < LP_MESSAGE_KINDS; kind++)
        profile->sum_share[kind] = counter->sums_sent[kind] / LP_MAX(counter->sent[kind], 1);
}

lpcoll_result lp_profile_count(struct lp_profile *profile, const struct lp_algorithm *algorithm,
                               const struct lp_topology *topology)
{
    *profile = (struct lp_profile){0};
    struct counter counter = {.profile = profile, .topology = topology};
    lpcoll_result result = LPCOLL_SUCCESS;
    for (int host = 0; host < topology->host_count && counter.messages < ENOUGH_MESSAGES &&
                       result == LPCOLL_SUCCESS;
         host++)
        result = count_host(&counter, algorithm, host);
    if (result == LPCOLL_SUCCESS)
        sum_stages(&counter);
    free(counter.stages);
    return result;
}
