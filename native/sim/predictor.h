/* The cost model for a job that does not exist, behind `python -m lpcoll.bench predict`. */
#ifndef LP_SIM_PREDICTOR_H
#define LP_SIM_PREDICTOR_H

#include "schedule/cost.h"

/* lp_network_parse, for callers that cannot see into lp_network. */
lpcoll_result lp_read_link(const char *text, double *bits_per_second, double *round_trip);

/* For `size` ranks on the hosts of lp_topology_init. Release it with free(). */
lpcoll_result lp_predictor_create(int size, const uint64_t *host_ids, struct lp_model **model);

/* An all-reduce, and the hardware under it. */
struct lp_job_description {
    uint64_t count;
    lpcoll_dtype dtype;
    double bits_per_second, round_trip; /* of one rail, as the job declares them */
    int rails;                          /* of a host */
    int threads;                        /* of a rank, each with a core of its own */
    double memory_bandwidth;            /* bytes a second that a host reads and writes together */
    bool over_rdma;
    bool offloaded; /* a GPU encodes, adds and decodes, and the time leaves that out */
};

enum lp_limit {
    LP_LIMIT_LINK,
    LP_LIMIT_LATENCY,
    LP_LIMIT_CORES,
    LP_LIMIT_NETWORK_THREAD,
    LP_LIMIT_MEMORY,
    LP_LIMITS
};

struct lp_prediction {
    const char *algorithm;
    double seconds;
    double limits[LP_LIMITS]; /* the seconds that each would need, were it the only one */
};

/* The algorithm "auto" becomes what a job that declares that link would run, whatever its threads,
 * rails and transport. */
lpcoll_result lp_predict(struct lp_model *model, const struct lp_job_description *job,
                         const char *codec, const char *algorithm,
                         struct lp_prediction *prediction);

/* What a prediction for GPUs needs to know of a codec. */
struct lp_codec_cost {
    double expected_bytes, most_bytes; /* for each value */
    bool has_kernel;
    bool plans_widths; /* for each tile, which makes its kernel slower */
};

lpcoll_result lp_predictor_codec_cost(const char *codec, lpcoll_dtype dtype,
                                      struct lp_codec_cost *cost);

#endif
