/* The cost model: how long an all-reduce takes, and so which algorithm `auto` is.
 *
 * It knows sizes, the codec, the host layout and the declared link, and nothing that could differ
 * between ranks or between runs: the algorithm decides the bits of the result. */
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
};

/* All the arrays of a call. */
struct lp_workload {
    bool lossy;
    double bytes;                          /* where they travel exact */
    double rounded_bytes;                  /* where their codecs apply */
    double uncoded_bytes;                  /* of the arrays that have no codec */
    double encode_seconds, decode_seconds; /* once, on one core */
};

lpcoll_result lp_model_init(struct lp_model *model, const struct lp_topology *topology,
                            const char *link);

/* Over RDMA, a message between hosts is taken to cost a core what one in shared memory does. */
double lp_model_seconds(const struct lp_model *model, const struct lp_algorithm *algorithm,
                        const struct lp_workload *workload, bool over_rdma);

/* As if over TCP, since a result may not depend on the transport. */
const struct lp_algorithm *lp_model_choose(const struct lp_model *model,
                                           const struct lp_workload *workload);

#endif
