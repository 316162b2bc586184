/* The pieces that the kernels run, from their submission until their messages have been sent.
 *
 * A piece's jobs write their records, and behind those their reports, to device memory. These come
 * back through the ring in the pieces' order, as its slots become free. A message is completed in
 * its slot, and sent from there. So a wider window takes no more pinned memory. */
#ifndef LP_CUDA_OUTBOX_H
#define LP_CUDA_OUTBOX_H

#include <sys/queue.h>

#include "cuda/jobs.h"
#include "cuda/workspace.h"
#include "reduce/task_group.h"

struct lp_outbox {
    struct lp_workspace *workspace;
    STAILQ_HEAD(, lp_outbox_entry) entries;
    struct lp_outbox_entry *unfetched; /* the first whose copy is not queued, or NULL */
    uint64_t added, completed;         /* entries */
    uint64_t launched, followed;       /* launches, and those for which the ring waits */

    uint64_t freed; /* slots of the ring */
    struct {
        size_t entries, unsent;
    } slots[LP_DOWNLOAD_SLOTS];
};

void lp_outbox_start(struct lp_outbox *outbox, struct lp_workspace *workspace);

/* The most device memory that a piece of the step takes. */
size_t lp_outbox_bytes(const struct lp_layout *layout, const struct lp_step *step);

/* Takes over a piece for the next launch, at its last source, and moves *address past the memory
 * that it takes. Sets the record and the report in each task's `places`. */
lpcoll_result lp_outbox_add(struct lp_outbox *outbox, const struct lp_task_group *group,
                            lp_cu_address *address, struct lp_job_places *places);

/* That launch is the latest work on `stream`. */
lpcoll_result lp_outbox_launched(struct lp_outbox *outbox, lp_cu_stream stream);

/* An event behind the latest launch; there has been one. */
lp_cu_event lp_outbox_latest_launch(const struct lp_outbox *outbox);

/* Completes the pieces of one slot, or returns LPCOLL_PENDING. */
lpcoll_result lp_outbox_poll(struct lp_outbox *outbox);

/* For any message that has been sent, whether or not it lies in the ring. */
lpcoll_result lp_outbox_release(struct lp_outbox *outbox, const void *message);

/* Abandons the pieces. */
void lp_outbox_clear(struct lp_outbox *outbox);

#endif
