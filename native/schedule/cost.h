/* The cost model: how long an all-reduce takes, and so which algorithm `auto` is.
 *
 * The algorithm decides the bits of the result. So the choice knows sizes, the codec, the host
 * layout and the declared link, and nothing that could differ between ranks or between runs, and
 * its prices are those of the first release. sim/predictor.c puts today's into the same formula. */
#ifndef LP_SCHEDULE_COST_H
#define LP_SCHEDULE_COST_H

#include "base/network.h"
#include "schedule/profile.h"

/* Of a link's rate, what the headers of Ethernet, IP and TCP leave. */
extern const double lp_payload_share;

struct lp_model {
    uint64_t serial; /* no two in a process have the same, and none has 0 */
    struct lp_network network;
    int size, host_count;
    struct lp_profile profiles[LP_ALGORITHM_COUNT]; /* as in lp_algorithms */
    struct lp_profile sparse; /* of lp_sparse_allreduce_choose(), once the model is complete */
};

/* All the arrays of a call. */
struct lp_workload {
    bool lossy;
    double bytes;                          /* where they travel exact */
    double rounded_bytes;                  /* where their codecs apply */
    double uncoded_bytes;                  /* of the arrays that have no codec */
    double encode_seconds, decode_seconds; /* once, on one core */
};

/* Leaves out the profiles of algorithms that `auto` cannot choose, which are slow to count. */
lpcoll_result lp_model_init(struct lp_model *model, const struct lp_topology *topology,
                            const char *link);

/* Adds those. */
lpcoll_result lp_model_complete(struct lp_model *model, const struct lp_topology *topology);

/* Each shard travels in pieces of a frame's size. */
struct lp_pieces {
    double count;    /* in a shard */
    double fraction; /* of the workload, in each */
};

struct lp_pieces lp_model_pieces(const struct lp_profile *profile, double rounded_bytes);

/* Through a host's port. On a long link, the windows of the host's ranks may not fill it. */
double lp_model_seconds_per_byte(const struct lp_model *model, double bits_per_second);

/* What the parts of a call take, in seconds. */
struct lp_parts {
    double path, busiest; /* a rank's work on those loads of the profile, for one piece a shard */
    double on_wire;       /* one piece through a port */
    double host;          /* the least that the whole call takes, for what a host's ranks share */
};

double lp_model_latency(const struct lp_model *model, const struct lp_profile *profile);
double lp_model_seconds(const struct lp_model *model, const struct lp_profile *profile,
                        struct lp_pieces pieces, const struct lp_parts *parts);

/* As if over TCP, since a result may not depend on the transport. */
const struct lp_algorithm *lp_model_choose(const struct lp_model *model,
                                           const struct lp_workload *workload);

#endif
