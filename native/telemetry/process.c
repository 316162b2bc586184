#include "telemetry/process.h"

#include "base/clock.h"
#include "base/util.h"

enum { MOST_CLAIMS = 64 };

struct lp_process_waits lp_process_waits;

/* No lock, which a fork could leave held. */
static _Atomic uint64_t largest_place;
static struct {
    const void *_Atomic owner;
    _Atomic uint64_t culprit;
} claims[MOST_CLAIMS];

/* A clock that stands still while lpcoll waits. */
int64_t lp_process_begin_wait(void)
{
    return (int64_t)(1e9 * lp_now()) - (int64_t)lp_process_waits.within_lpcoll;
}

void lp_process_end_wait(int64_t begun)
{
    int64_t waited = lp_process_begin_wait() - begun;
    lp_process_waits.outside += (uint64_t)LP_MAX(waited, 0);
}

void lp_process_note_place(struct lp_job_place place)
{
    if (place.size > lp_process_place().size)
        largest_place = (uint64_t)place.size << 32 | (uint32_t)place.rank;
}

struct lp_job_place lp_process_place(void)
{
    uint64_t place = largest_place;
    return (struct lp_job_place){(int32_t)(place & UINT32_MAX), (int32_t)(place >> 32)};
}

bool lp_process_claim_warning(const void *owner, uint64_t culprit)
{
    for (int i = 0; i < MOST_CLAIMS; i++) {
        if (claims[i].culprit == culprit)
            return false;
    }
    for (int i = 0; i < MOST_CLAIMS; i++) {
        if (atomic_compare_exchange_strong(&claims[i].owner, &(const void *){NULL}, owner)) {
            claims[i].culprit = culprit;
            break;
        }
    }
    return true;
}

void lp_process_release_warnings(const void *owner)
{
    for (int i = 0; i < MOST_CLAIMS; i++) {
        if (claims[i].owner == owner) {
            claims[i].culprit = 0;
            claims[i].owner = NULL;
        }
    }
}
