#include "schedule/cost.h"

#include "base/error.h"
#include "base/util.h"

/* What one core of a recent server spends, in seconds, at one end of a message. */
static const double local_message = 0.25e-6, local_byte = 1 / 20e9;
static const double remote_message = 5e-6, remote_byte = 1 / 4e9;
static const double added_byte = 1 / 15e9;
static const double local_hop = 0.2e-6;

static const double frame_bytes = 128 * 1024;
/* Of a link's rate, what Ethernet's, IP's and TCP's headers leave. */
static const double payload_share = 1448.0 / 1514;

/* An algorithm must win by this much for each further rounding of a lossy call. */
static const double price_of_a_rounding = 0.03;
/* Beyond this, a connection between every two hosts costs more than the model shows. */
enum { MOST_HOSTS_FOR_DIRECT = 128 };

lpcoll_result lp_model_init(struct lp_model *model, const struct lp_topology *topology,
                            const char *link)
{
    model->size = topology->size;
    model->host_count = topology->host_count;
    LP_TRY(lp_network_parse(link, &model->network));
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++)
        LP_TRY(lp_profile_count(&model->profiles[i], lp_algorithms[i], topology));
    return LPCOLL_SUCCESS;
}

/* For a load in which each shard is `share` of the cargo, in so many frames. */
static double core_seconds(const struct lp_load *load, const struct lp_cargo *cargo, double share,
                           double frames)
{
    const double *labour = load->labour;
    double messages =
        labour[LP_LOCAL_MESSAGES] * local_message + labour[LP_REMOTE_MESSAGES] * remote_message;
    double exact = labour[LP_LOCAL_EXACT] * local_byte + labour[LP_ADDED] * added_byte;
    double rounded = labour[LP_LOCAL_ROUNDED] * local_byte + labour[LP_REMOTE] * remote_byte;
    double codec =
        labour[LP_ENCODED] * cargo->encode_seconds + labour[LP_DECODED] * cargo->decode_seconds;
    return frames * messages +
           share * (exact * cargo->bytes + rounded * cargo->rounded_bytes + codec);
}

/* The first piece of each shard goes through all stages, one after another. The other pieces follow
 * at the pace of the busiest core or port. */
static double profile_seconds(const struct lp_profile *profile, const struct lp_network *network,
                              const struct lp_cargo *cargo)
{
    double shard = 1.0 / profile->shards;
    double pieces = LP_MAX(shard * cargo->rounded_bytes / frame_bytes, 1);
    double piece = shard / pieces;
    double on_wire = piece * cargo->rounded_bytes * 8 / (payload_share * network->bits_per_second);

    double latency =
        profile->local_hops * local_hop + profile->remote_hops * network->round_trip / 2;
    double first = core_seconds(&profile->path, cargo, piece, 1) + profile->path.port * on_wire;
    double core = core_seconds(&profile->busiest, cargo, piece, 1);
    double port = profile->busiest.port * on_wire;
    return latency + first + (pieces - 1) * LP_MAX(core, port);
}

double lp_model_seconds(const struct lp_model *model, const struct lp_algorithm *algorithm,
                        const struct lp_cargo *cargo)
{
    int index = 0;
    while (lp_algorithms[index] != algorithm)
        index++;
    return profile_seconds(&model->profiles[index], &model->network, cargo);
}

static bool is_candidate(const struct lp_model *model, const struct lp_algorithm *algorithm)
{
    if (algorithm == &lp_direct)
        return model->host_count <= MOST_HOSTS_FOR_DIRECT;
    /* On one host it would not apply the codec. */
    return algorithm != &lp_hierarchical || model->host_count > 1;
}

const struct lp_algorithm *lp_model_choose(const struct lp_model *model,
                                           const struct lp_cargo *cargo)
{
    const struct lp_algorithm *best = NULL;
    double least = 0;
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++) {
        if (!is_candidate(model, lp_algorithms[i]))
            continue;
        double cost = profile_seconds(&model->profiles[i], &model->network, cargo);
        if (cargo->lossy)
            cost *= 1 + price_of_a_rounding * model->profiles[i].roundings;
        if (!best || cost < least) {
            best = lp_algorithms[i];
            least = cost;
        }
    }
    return best;
}
