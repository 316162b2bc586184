#include "schedule/cost.h"

#include <math.h>

#include "base/error.h"
#include "base/util.h"

/* What one core of a recent server spends at one end of a message, in seconds. */
struct toll {
    double message, byte;
};

static const struct toll shared_memory = {0.25e-6, 1 / 30e9};
static const struct toll tcp = {5e-6, 1 / 5e9};
static const double added_byte = 1 / 25e9;
static const double local_hop = 0.2e-6;
/* More ranks than this share a host's memory bandwidth, if not its cores. */
static const double cores_of_a_host = 16;
static const double frame_bytes = 128 * 1024;
/* Of the shorter of a core's and a port's time, what the longer does not hide. */
static const double never_hidden = 0.05;

const double lp_payload_share = 1448.0 / 1514;

/* An algorithm must win by this much for each further rounding of a lossy call. */
static const double price_of_a_rounding = 0.03;
/* So that a tie goes to the earlier algorithm, whatever the caller's rounding mode. */
static const double clear_win = 0.999;
static const double slow_link = 1e9;
/* Beyond this, a connection between every two ranks costs more than the model shows. */
enum { MOST_RANKS_FOR_DIRECT = 128 };

lpcoll_result lp_model_init(struct lp_model *model, const struct lp_topology *topology,
                            const char *link)
{
    static _Atomic uint64_t models;
    model->serial = ++models;
    model->size = topology->size;
    model->host_count = topology->host_count;
    LP_TRY(lp_network_parse(link, &model->network));
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++)
        LP_TRY(lp_profile_count(&model->profiles[i], lp_algorithms[i], topology));
    return LPCOLL_SUCCESS;
}

/* For one piece of each shard, which is `piece` of the workload. */
static double core_seconds(const struct lp_load *load, const struct lp_workload *workload,
                           double piece, struct toll remote)
{
    const double *labour = load->labour;
    double messages = (labour[LP_LOCAL_EXACT] + labour[LP_LOCAL_ROUNDED]) * shared_memory.message +
                      labour[LP_REMOTE] * remote.message;
    double exact = labour[LP_LOCAL_EXACT] * shared_memory.byte;
    double added = added_byte * (labour[LP_ADDED] * (workload->bytes - workload->uncoded_bytes) +
                                 labour[LP_COPIED] * workload->uncoded_bytes);
    double rounded =
        labour[LP_LOCAL_ROUNDED] * shared_memory.byte + labour[LP_REMOTE] * remote.byte;
    double codec = labour[LP_ENCODED] * workload->encode_seconds +
                   labour[LP_DECODED] * workload->decode_seconds;
    return messages +
           piece * (exact * workload->bytes + rounded * workload->rounded_bytes + added + codec);
}

static double overlapped(double core, double port, double serial)
{
    return LP_MAX(core, port) + serial * LP_MIN(core, port);
}

/* The first piece of each shard goes through all stages, one after another. The other pieces follow
 * at the pace of the busiest core or port. Nor can a host do its ranks' work faster than its cores.
 */
static double profile_seconds(const struct lp_model *model, const struct lp_profile *profile,
                              const struct lp_workload *workload, double bits_per_second,
                              struct toll remote)
{
    double shard = 1.0 / profile->shards;
    double pieces = LP_MAX(shard * workload->rounded_bytes / frame_bytes, 1);
    double piece = shard / pieces;
    /* On a long link, the windows of a host's ranks may not fill it. */
    double per_byte =
        LP_MAX(8 / (lp_payload_share * bits_per_second),
               model->network.round_trip * model->host_count / model->size / LP_WIDEST_WINDOW);
    double on_wire = piece * workload->rounded_bytes * per_byte;

    double latency =
        profile->local_hops * local_hop + profile->remote_hops * model->network.round_trip / 2;
    /* The fewer messages a stage has, the less their making overlaps their transfer. */
    double serial = profile->remote_hops / LP_MAX(profile->path.port, 1);
    double first = overlapped(core_seconds(&profile->path, workload, piece, remote),
                              profile->path.port * on_wire, LP_MAX(serial, never_hidden));
    double later = overlapped(core_seconds(&profile->busiest, workload, piece, remote),
                              profile->busiest.port * on_wire, never_hidden);
    double shared = pieces * core_seconds(&profile->mean, workload, piece, remote) * model->size /
                    model->host_count / cores_of_a_host;
    return latency + LP_MAX(first + (pieces - 1) * later, shared);
}

double lp_model_seconds(const struct lp_model *model, const struct lp_algorithm *algorithm,
                        const struct lp_workload *workload, bool over_rdma)
{
    int index = 0;
    while (lp_algorithms[index] != algorithm)
        index++;
    return profile_seconds(model, &model->profiles[index], workload, model->network.bits_per_second,
                           over_rdma ? shared_memory : tcp);
}

static bool is_candidate(const struct lp_model *model, const struct lp_algorithm *algorithm)
{
    if (algorithm == &lp_direct)
        return model->size <= MOST_RANKS_FOR_DIRECT;
    /* On one host it would not apply the codec. */
    return algorithm != &lp_hierarchical || model->host_count > 1;
}

static double cost_of(const struct lp_model *model, const struct lp_profile *profile,
                      const struct lp_workload *workload)
{
    double cost = profile_seconds(model, profile, workload, model->network.bits_per_second, tcp);
    /* A link that was not declared may well be slow, so a choice must do well on both. */
    if (!model->network.declared && model->host_count > 1)
        cost = sqrt(cost * profile_seconds(model, profile, workload, slow_link, tcp));
    return workload->lossy ? cost * (1 + price_of_a_rounding * profile->roundings) : cost;
}

const struct lp_algorithm *lp_model_choose(const struct lp_model *model,
                                           const struct lp_workload *workload)
{
    const struct lp_algorithm *best = NULL;
    double least = 0;
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++) {
        if (!is_candidate(model, lp_algorithms[i]))
            continue;
        double cost = cost_of(model, &model->profiles[i], workload);
        if (!best || cost < least * clear_win) {
            best = lp_algorithms[i];
            least = cost;
        }
    }
    return best;
}
