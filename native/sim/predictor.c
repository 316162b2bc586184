#include "sim/predictor.h"

#include "base/dtype.h"
#include "base/error.h"
#include "call/workload.h"
#include "cuda/kernels/catalog.h"
#include "sim/prices.h"

lpcoll_result lp_read_link(const char *text, double *bits_per_second, double *round_trip)
{
    struct lp_network network;
    LP_TRY(lp_network_parse(text, &network));
    *bits_per_second = network.bits_per_second;
    *round_trip = network.round_trip;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_predictor_create(int size, const uint64_t *host_ids, struct lp_model **model)
{
    *model = lp_allocate(1, sizeof **model);
    if (!*model)
        return LPCOLL_ERROR_SYSTEM;
    struct lp_topology topology;
    LP_TRY(lp_topology_init(&topology, size, host_ids));
    lpcoll_result result = lp_model_init(*model, &topology, NULL);
    if (result == LPCOLL_SUCCESS)
        result = lp_model_complete(*model, &topology);
    lp_topology_free(&topology);
    return result;
}

static const struct lp_profile *profile_of(const struct lp_model *model,
                                           const struct lp_algorithm *algorithm)
{
    int index = 0;
    while (lp_algorithms[index] != algorithm)
        index++;
    return &model->profiles[index];
}

static void time_call(const struct lp_model *model, const struct lp_job_description *job,
                      const struct lp_priced_call *call, struct lp_prediction *prediction)
{
    const struct lp_profile *profile = call->profile;
    struct lp_pieces pieces = lp_model_pieces(profile, call->rounded_bytes);
    struct lp_rank_work path = lp_price_load(call, &profile->path, pieces.fraction);
    struct lp_rank_work busiest = lp_price_load(call, &profile->busiest, pieces.fraction);
    struct lp_rank_work mean = lp_price_load(call, &profile->mean, pieces.fraction);
    double host_bytes = pieces.count * mean.memory_bytes * model->size / model->host_count;
    struct lp_parts parts = {
        .path = lp_rank_seconds(path, job->threads),
        .busiest = lp_rank_seconds(busiest, job->threads),
        .on_wire = pieces.fraction * lp_message_bytes_of(call, LP_REMOTE) *
                   lp_model_seconds_per_byte(model, job->rails * job->bits_per_second),
        .host = host_bytes / job->memory_bandwidth,
    };
    prediction->seconds = lp_model_seconds(model, profile, pieces, &parts);

    double *limits = prediction->limits;
    limits[LP_LIMIT_LINK] = pieces.count * profile->busiest.port * parts.on_wire;
    limits[LP_LIMIT_LATENCY] = lp_model_latency(model, profile);
    limits[LP_LIMIT_NETWORK_THREAD] = pieces.count * busiest.serial;
    limits[LP_LIMIT_CORES] = pieces.count * lp_shared_seconds(busiest, job->threads);
    limits[LP_LIMIT_MEMORY] = parts.host;
}

lpcoll_result lp_predict(struct lp_model *model, const struct lp_job_description *job,
                         const char *codec, const char *algorithm, struct lp_prediction *prediction)
{
    struct lp_codec parsed;
    const struct lp_algorithm *chosen = NULL;
    LP_TRY(lp_codec_parse(codec, &parsed));
    LP_TRY(lp_algorithm_find(algorithm, &chosen));
    struct lp_workload workload = {0};
    lp_workload_add(&workload, &parsed, job->count, lp_dtype_info(job->dtype)->size);
    model->network = (struct lp_network){job->bits_per_second, job->round_trip, .declared = true};
    if (!chosen)
        chosen = lp_model_choose(model, &workload);
    prediction->algorithm = chosen->name;

    struct lp_priced_call call = {
        .profile = profile_of(model, chosen),
        .codec = &parsed,
        .dtype = job->dtype,
        .values = (double)job->count,
        .rounded_bytes = workload.rounded_bytes,
        .threads = job->threads,
        .rails = (double)job->rails * model->host_count / model->size,
        .over_rdma = job->over_rdma,
        .offloaded = job->offloaded,
    };
    time_call(model, job, &call, prediction);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_predictor_codec_cost(const char *codec, lpcoll_dtype dtype,
                                      struct lp_codec_cost *cost)
{
    struct lp_codec parsed;
    LP_TRY(lp_codec_parse(codec, &parsed));
    const struct lp_dtype_info *type = lp_dtype_info(dtype);
    struct lp_workload tile = {0};
    lp_workload_add(&tile, &parsed, LP_TILE_VALUES, type->size);
    double most =
        parsed.lossless ? tile.bytes : (double)lp_codec_bound(&parsed, type->wide, LP_TILE_VALUES);
    *cost = (struct lp_codec_cost){
        .expected_bytes = parsed.lossless ? lp_lossless_bytes(&parsed, dtype, 1)
                                          : tile.rounded_bytes / LP_TILE_VALUES,
        .most_bytes = most / LP_TILE_VALUES,
        .has_kernel = lp_cuda_serves(&parsed, dtype),
        .plans_widths = !parsed.lossless && parsed.width == 0,
    };
    return LPCOLL_SUCCESS;
}
