#include "schedule/profile.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

/* Counting stops at the first host after so many messages. That leaves hosts out only where every
 * rank has hundreds of messages, and there all hosts do much the same. */
enum { ENOUGH_MESSAGES = 1 << 17 };

struct stage {
    struct lp_load most;            /* of the ranks and hosts counted so far */
    double labour[LP_LABOUR_KINDS]; /* of the rank being counted */
    double out, in;                 /* of the host being counted; both by the sender's stage */
};

struct census {
    struct lp_profile *profile;
    const struct lp_topology *topology;
    struct stage *stages;
    int stage_count;
    int ranks, messages; /* counted so far */
};

static void count_message(struct stage *stage, bool remote, bool rounded)
{
    stage->labour[remote ? LP_REMOTE : rounded ? LP_LOCAL_ROUNDED : LP_LOCAL_EXACT]++;
}

static void count_step(struct census *census, const struct lp_schedule *schedule,
                       const struct lp_step *step)
{
    const int *host_of = census->topology->host_of;
    struct stage *stage = &census->stages[step->stage];
    for (int i = 0; i < step->source_count; i++) {
        int source = lp_step_source(schedule, step, i);
        bool remote = host_of[source] != host_of[schedule->rank];
        bool rounded = remote || !schedule->mixes_exact || step->role == LP_RELAY;
        if (source != schedule->rank)
            count_message(stage, remote, rounded);
        stage->labour[rounded ? LP_DECODED : LP_ADDED]++;
        stage[-1].in += remote;
    }
    for (int i = 0; i < step->target_count; i++) {
        bool remote = host_of[lp_step_target(schedule, step, i)] != host_of[schedule->rank];
        count_message(stage, remote, !step->exact);
        stage->out += remote;
    }
    bool is_held = step->role == LP_PARTIAL && (step->source_count > 0 || step->kept);
    stage->labour[LP_COPIED] += step->source_count + is_held;
    if (step->role != LP_RELAY && !step->exact) {
        stage->labour[LP_ENCODED]++;
        stage->labour[LP_DECODED] += step->role == LP_RESULT;
    }
}

static lpcoll_result count_rank(struct census *census, const struct lp_schedule *schedule)
{
    struct lp_profile *profile = census->profile;
    if (!census->stages) {
        census->stage_count = schedule->stage_count;
        census->stages = lp_allocate((size_t)schedule->stage_count, sizeof *census->stages);
        profile->shards = schedule->shard_count;
        profile->roundings = schedule->roundings;
    }
    if (!census->stages)
        return LPCOLL_ERROR_SYSTEM;
    for (int i = 0; i < schedule->step_count; i++)
        count_step(census, schedule, &schedule->steps[i]);

    for (int kind = 0; kind < LP_LABOUR_KINDS; kind++) {
        double total = 0;
        for (int i = 0; i < census->stage_count; i++) {
            struct stage *stage = &census->stages[i];
            stage->most.labour[kind] = LP_MAX(stage->most.labour[kind], stage->labour[kind]);
            total += stage->labour[kind];
            stage->labour[kind] = 0;
        }
        profile->busiest.labour[kind] = LP_MAX(profile->busiest.labour[kind], total);
        profile->mean.labour[kind] += total;
    }
    census->ranks++;
    census->messages += schedule->peer_count;
    return LPCOLL_SUCCESS;
}

static lpcoll_result count_host(struct census *census, const struct lp_algorithm *algorithm,
                                int host)
{
    const struct lp_topology *topology = census->topology;
    int members = lp_host_size(topology, host);
    int counted = 0;
    for (int first = census->messages;
         counted < members && census->messages - first < ENOUGH_MESSAGES; counted++) {
        struct lp_schedule schedule;
        LP_TRY(lp_schedule_build(&schedule, algorithm, topology,
                                 lp_host_member(topology, host, counted), 0));
        lpcoll_result result = count_rank(census, &schedule);
        lp_schedule_free(&schedule);
        LP_TRY(result);
    }

    double scale = (double)members / LP_MAX(counted, 1);
    double out = 0;
    double in = 0;
    for (int i = 0; i < census->stage_count; i++) {
        struct stage *stage = &census->stages[i];
        stage->most.port = LP_MAX(stage->most.port, scale * LP_MAX(stage->out, stage->in));
        out += stage->out;
        in += stage->in;
        stage->out = stage->in = 0;
    }
    census->profile->busiest.port = LP_MAX(census->profile->busiest.port, scale * LP_MAX(out, in));
    return LPCOLL_SUCCESS;
}

static void sum_stages(const struct census *census)
{
    struct lp_profile *profile = census->profile;
    for (int i = 0; i < census->stage_count; i++) {
        const struct lp_load *most = &census->stages[i].most;
        for (int kind = 0; kind < LP_LABOUR_KINDS; kind++)
            profile->path.labour[kind] += most->labour[kind];
        profile->path.port += most->port;
        if (most->port > 0)
            profile->remote_hops++;
        else if (i + 1 < census->stage_count &&
                 most->labour[LP_LOCAL_EXACT] + most->labour[LP_LOCAL_ROUNDED] > 0)
            profile->local_hops++;
    }
    for (int kind = 0; kind < LP_LABOUR_KINDS; kind++)
        profile->mean.labour[kind] /= LP_MAX(census->ranks, 1);
}

lpcoll_result lp_profile_count(struct lp_profile *profile, const struct lp_algorithm *algorithm,
                               const struct lp_topology *topology)
{
    *profile = (struct lp_profile){0};
    struct census census = {.profile = profile, .topology = topology};
    lpcoll_result result = LPCOLL_SUCCESS;
    for (int host = 0; host < topology->host_count && census.messages < ENOUGH_MESSAGES &&
                       result == LPCOLL_SUCCESS;
         host++)
        result = count_host(&census, algorithm, host);
    if (result == LPCOLL_SUCCESS)
        sum_stages(&census);
    free(census.stages);
    return result;
}
