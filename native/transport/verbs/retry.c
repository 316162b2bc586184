#include "transport/verbs/retry.h"

#include <math.h>

#include "base/environment.h"
#include "base/error.h"

enum {
    USUAL_SECONDS = 34, /* as NCCL allows, to outlast a link that goes down and trains again */
    MOST_SECONDS = 3600,
    MOST_ATTEMPTS = 8,
    SOFT_ROCE_VENDOR = 0xffffff,
};

static lpcoll_result read_seconds(long *seconds)
{
    const char *text = lp_option_or_environment(NULL, "LPCOLL_VERBS_RETRY_SECONDS");
    *seconds = text ? lp_parse_number(text, MOST_SECONDS) : USUAL_SECONDS;
    if (*seconds < 1)
        return lp_fail_argument(
            "LPCOLL_VERBS_RETRY_SECONDS must be a whole number from 1 to %d, not \"%s\"",
            MOST_SECONDS, text);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_verbs_retry_choose(const struct lp_ibv_device_attr *device,
                                    struct lp_verbs_retry *retry)
{
    long seconds = 0;
    LP_TRY(read_seconds(&seconds));
    /* Soft-RoCE takes the highest count to mean for ever. */
    int most_attempts = MOST_ATTEMPTS - (device->vendor_id == SOFT_ROCE_VENDOR);
    *retry = (struct lp_verbs_retry){.timeout = 1};
    while (most_attempts * lp_verbs_attempt_seconds(*retry) < (double)seconds)
        retry->timeout++;
    retry->count = (uint8_t)(ceil((double)seconds / lp_verbs_attempt_seconds(*retry)) - 1);
    return LPCOLL_SUCCESS;
}
