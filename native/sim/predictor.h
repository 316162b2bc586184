/* The cost model for a job that does not exist, behind `python -m lpcoll.bench predict`. */
#ifndef LP_SIM_PREDICTOR_H
#define LP_SIM_PREDICTOR_H

#include "schedule/cost.h"

/* lp_network_parse, for callers that cannot see into lp_network. */
lpcoll_result lp_read_link(const char *text, double *bits_per_second, double *round_trip);

/* For `size` ranks on the hosts of lp_topology_init. Release it with free(). */
lpcoll_result lp_predictor_create(int size, const uint64_t *host_ids, struct lp_model **model);

/* An all-reduce of `count` float32 values over such a link. *algorithm is the name of one, and
 * "auto" becomes what a job that declares that link would run. If `offloaded`, a GPU encodes, adds
 * and decodes, and the time leaves that out. */
lpcoll_result lp_predict(struct lp_model *model, double bits_per_second, double round_trip,
                         bool over_rdma, bool offloaded, uint64_t count, const char *codec,
                         const char **algorithm, double *seconds);

/* What a prediction for GPUs needs to know of a codec, on float32. */
struct lp_codec_cost {
    double expected_bytes, most_bytes; /* for each value */
    bool has_kernel;
    bool plans_widths; /* for each tile, which makes its kernel slower */
};

lpcoll_result lp_predictor_codec_cost(const char *codec, struct lp_codec_cost *cost);

#endif
