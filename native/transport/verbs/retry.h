/* For how long a card sends again what is not acknowledged. Needs no device. */
#ifndef LP_TRANSPORT_VERBS_RETRY_H
#define LP_TRANSPORT_VERBS_RETRY_H

#include "lpcoll.h"
#include "transport/verbs/abi.h"

/* As a queue pair takes them. */
struct lp_verbs_retry {
    uint8_t timeout; /* an attempt lasts 4.096 us times 2 to this power */
    uint8_t count;   /* of attempts after the first */
};

/* The shortest attempts that together last LPCOLL_VERBS_RETRY_SECONDS. */
lpcoll_result lp_verbs_retry_choose(const struct lp_ibv_device_attr *device,
                                    struct lp_verbs_retry *retry);

static inline double lp_verbs_attempt_seconds(struct lp_verbs_retry retry)
{
    return 4.096e-6 * (double)(1ULL << retry.timeout);
}

#endif
