/* What all communicators of a process know together. Safe from any thread. */
#ifndef LP_TELEMETRY_PROCESS_H
#define LP_TELEMETRY_PROCESS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* A rank that is late for one communicator may only be waiting in another. And one that is in time
 * may have waited already, in another library. So all such waits are added up, in nanoseconds. */
struct lp_process_waits {
    _Atomic uint64_t within_lpcoll, outside;
};

extern struct lp_process_waits lp_process_waits;

/* Short ones are not worth the locked instruction. */
static inline void lp_process_note_wait(double seconds)
{
    if (seconds >= 100e-6)
        lp_process_waits.within_lpcoll += (uint64_t)(1e9 * seconds);
}

/* For adapters, around a collective of another library, which may in turn call lpcoll. The first
 * returns what the second takes. */
int64_t lp_process_begin_wait(void);
void lp_process_end_wait(int64_t begun);

/* Its place in the largest communicator that it has had, which is how people know it. */
struct lp_job_place {
    int32_t rank, size;
};

void lp_process_note_place(struct lp_job_place place);
struct lp_job_place lp_process_place(void);

/* Whether `owner` is the first of the open communicators to warn of a culprit. */
bool lp_process_claim_warning(const void *owner, uint64_t culprit);
void lp_process_release_warnings(const void *owner);

#endif
