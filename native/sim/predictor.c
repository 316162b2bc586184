#include "sim/predictor.h"

#include "base/error.h"
#include "call/workload.h"
#include "cuda/kernels/catalog.h"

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
    lp_topology_free(&topology);
    return result;
}

lpcoll_result lp_predict(struct lp_model *model, double bits_per_second, double round_trip,
                         bool over_rdma, bool offloaded, uint64_t count, const char *codec,
                         const char **algorithm, double *seconds)
{
    struct lp_codec parsed;
    const struct lp_algorithm *chosen = NULL;
    LP_TRY(lp_codec_parse(codec, &parsed));
    LP_TRY(lp_algorithm_find(*algorithm, &chosen));
    struct lp_workload workload = {0};
    lp_workload_add(&workload, &parsed, count, sizeof(float));
    model->network = (struct lp_network){bits_per_second, round_trip, .declared = true};
    if (!chosen)
        chosen = lp_model_choose(model, &workload);
    *algorithm = chosen->name;
    if (offloaded)
        workload = (struct lp_workload){.rounded_bytes = workload.rounded_bytes};
    *seconds = lp_model_seconds(model, chosen, &workload, over_rdma);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_predictor_codec_cost(const char *codec, struct lp_codec_cost *cost)
{
    struct lp_codec parsed;
    LP_TRY(lp_codec_parse(codec, &parsed));
    struct lp_workload tile = {0};
    lp_workload_add(&tile, &parsed, LP_TILE_VALUES, sizeof(float));
    *cost = (struct lp_codec_cost){
        .expected_bytes = tile.rounded_bytes / LP_TILE_VALUES,
        .most_bytes =
            (double)lp_codec_bound(&parsed, LPCOLL_FLOAT32, LP_TILE_VALUES) / LP_TILE_VALUES,
        .has_kernel = lp_cuda_serves(&parsed, LPCOLL_FLOAT32),
        .plans_widths = parsed.coded && parsed.width == 0,
    };
    return LPCOLL_SUCCESS;
}
