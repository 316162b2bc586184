#include "schedule/cost.h"

#include <math.h>

#include "base/error.h"
#include "base/util.h"

/* What a core spends at one end of a message, in seconds. */
struct overhead {
    double message, byte;
};

static const struct overhead shared_memory = {0.25e-6, 1 / 30e9};
static const struct overhead tcp = {5e-6, 1 / 5e9};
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

static bool is_candidate(const struct lp_model *model, const struct lp_algorithm *algorithm)
{
    return !algorithm->suits_auto || algorithm->suits_auto(model->size, model->host_count);
}

static lpcoll_result count_profiles(struct lp_model *model, const struct lp_topology *topology,
                                    bool of_candidates)
{
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++) {
        if (is_candidate(model, lp_algorithms[i]) == of_candidates)
            LP_TRY(lp_profile_count(&model->profiles[i], lp_algorithms[i], topology));
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_model_init(struct lp_model *model, const struct lp_topology *topology,
                            const char *link)
{
    static _Atomic uint64_t models;
    model->serial = ++models;
    model->size = topology->size;
    model->host_count = topology->host_count;
    LP_TRY(lp_network_parse(link, &model->network));
    return count_profiles(model, topology, true);
}

lpcoll_result lp_model_complete(struct lp_model *model, const struct lp_topology *topology)
{
    LP_TRY(count_profiles(model, topology, false));
    return lp_profile_count(&model->sparse, lp_sparse_allreduce_choose(topology), topology);
}

/* What a load costs a core, for `fraction` of the workload in each message. */
static double core_seconds(const struct lp_load *load, const struct lp_workload *workload,
                           double fraction)
{
    const double *ops = load->op_counts;
    double messages = (ops[LP_LOCAL_EXACT] + ops[LP_LOCAL_ROUNDED]) * shared_memory.message +
                      ops[LP_REMOTE] * tcp.message;
    double per_exact_byte = ops[LP_LOCAL_EXACT] * shared_memory.byte;
    double per_rounded_byte =
        ops[LP_LOCAL_ROUNDED] * shared_memory.byte + ops[LP_REMOTE] * tcp.byte;
    double moving = per_exact_byte * workload->bytes + per_rounded_byte * workload->rounded_bytes;
    double adding = added_byte * (ops[LP_ADDED] * (workload->bytes - workload->uncoded_bytes) +
                                  ops[LP_COPIED] * workload->uncoded_bytes);
    double coding =
        ops[LP_ENCODED] * workload->encode_seconds + ops[LP_DECODED] * workload->decode_seconds;
    return messages + fraction * (moving + adding + coding);
}

struct lp_pieces lp_model_pieces(const struct lp_profile *profile, double rounded_bytes)
{
    double shard = 1.0 / profile->shards;
    double count = LP_MAX(shard * rounded_bytes / frame_bytes, 1);
    return (struct lp_pieces){count, shard / count};
}

double lp_model_seconds_per_byte(const struct lp_model *model, double bits_per_second)
{
    double by_rate = 8 / (lp_payload_share * bits_per_second);
    double by_window =
        model->network.round_trip * model->host_count / model->size / LP_WIDEST_WINDOW;
    return LP_MAX(by_rate, by_window);
}

/* A core and a port work at once, but for `exposed` of the shorter one's time. */
static double overlapped(double core, double port, double exposed)
{
    return LP_MAX(core, port) + exposed * LP_MIN(core, port);
}

double lp_model_latency(const struct lp_model *model, const struct lp_profile *profile)
{
    return profile->local_hops * local_hop + profile->remote_hops * model->network.round_trip / 2;
}

double lp_model_seconds(const struct lp_model *model, const struct lp_profile *profile,
                        struct lp_pieces pieces, const struct lp_parts *parts)
{
    /* The first piece of each shard goes through all stages, one after another. The fewer messages
     * a stage has, the less producing them overlaps their transfer. */
    double path_port = profile->path.port * parts->on_wire;
    double exposed = profile->remote_hops / LP_MAX(profile->path.port, 1);
    double first_piece = overlapped(parts->path, path_port, LP_MAX(exposed, never_hidden));

    /* The other pieces follow at the pace of the busiest rank or port. */
    double busiest_port = profile->busiest.port * parts->on_wire;
    double later_piece = overlapped(parts->busiest, busiest_port, never_hidden);
    double pipeline = first_piece + (pieces.count - 1) * later_piece;
    return lp_model_latency(model, profile) + LP_MAX(pipeline, parts->host);
}

/* With one thread a rank, over TCP. */
static double profile_seconds(const struct lp_model *model, const struct lp_profile *profile,
                              const struct lp_workload *workload, double bits_per_second)
{
    struct lp_pieces pieces = lp_model_pieces(profile, workload->rounded_bytes);
    double mean_rank = pieces.count * core_seconds(&profile->mean, workload, pieces.fraction);
    struct lp_parts parts = {
        .path = core_seconds(&profile->path, workload, pieces.fraction),
        .busiest = core_seconds(&profile->busiest, workload, pieces.fraction),
        .on_wire = pieces.fraction * workload->rounded_bytes *
                   lp_model_seconds_per_byte(model, bits_per_second),
        .host = mean_rank * model->size / model->host_count / cores_of_a_host,
    };
    return lp_model_seconds(model, profile, pieces, &parts);
}

static double cost_of(const struct lp_model *model, const struct lp_profile *profile,
                      const struct lp_workload *workload)
{
    double cost = profile_seconds(model, profile, workload, model->network.bits_per_second);
    /* A link that was not declared may well be slow, so a choice must do well on both. */
    if (!model->network.declared && model->host_count > 1)
        cost = sqrt(cost * profile_seconds(model, profile, workload, slow_link));
    return workload->lossy ? cost * (1 + price_of_a_rounding * profile->roundings) : cost;
}

const struct lp_algorithm *lp_model_choose(const struct lp_model *model,
                                           const struct lp_workload *workload)
{
    const struct lp_algorithm *best = NULL;
    double least = 0;
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++) {
        const struct lp_algorithm *algorithm = lp_algorithms[i];
        if (!is_candidate(model, algorithm))
            continue;
        double cost = cost_of(model, &model->profiles[i], workload);
        if (!best || cost < least * clear_win) {
            best = algorithm;
            least = cost;
        }
    }
    return best;
}
