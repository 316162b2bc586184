/* Parts of a frame that stay in the sender's own memory, where the receiver reads them by
 * cross-memory attach. That is one copy in place of two.
 *
 * The kernel may forbid it, at any time and for any page. The receiver then refuses the reference,
 * and the sender copies the parts into the frame after all. A sender that gives up revokes it. What
 * the receiver has read counts only if it then finds the reference still open, so it never takes
 * memory that had gone back to the sender's program. */
#ifndef LP_TRANSPORT_SHM_REFERENCE_H
#define LP_TRANSPORT_SHM_REFERENCE_H

#include <stdatomic.h>
#include <sys/types.h>

#include "lpcoll.h"
#include "transport/iovec.h"

enum lp_reference_state {
    LP_REFERENCE_RESOLVED, /* the frame needs nothing from its sender */
    LP_REFERENCE_OPEN,
    LP_REFERENCE_REFUSED,
    LP_REFERENCE_REVOKED,
};

/* In shared memory. Its pointers are the sender's. */
struct lp_reference {
    _Atomic uint32_t state;
    _Atomic uint32_t taken_ahead; /* by the receiver, once it is resolved */
    struct lp_reference_parts {
        uint32_t count;
        uint32_t ahead;
        /* Tells the sender from a process that has got its id since. */
        uint64_t cookie;
        const uint64_t *cookie_address;
        struct lp_reference_part {
            uint32_t offset, bytes; /* in the frame */
            const char *source;
        } at[LP_IOVEC_MOST_PARTS];
    } parts;
};

static inline bool lp_reference_is_resolved(struct lp_reference *reference)
{
    return atomic_load(&reference->state) == LP_REFERENCE_RESOLVED;
}

static inline bool lp_reference_is_refused(struct lp_reference *reference)
{
    return atomic_load(&reference->state) == LP_REFERENCE_REFUSED;
}

/* ---- The sender. The first two come before it publishes the frame. ---- */

static inline void lp_reference_clear(struct lp_reference *reference)
{
    atomic_store_explicit(&reference->state, LP_REFERENCE_RESOLVED, memory_order_relaxed);
}

/* `cookie` is a random number in private memory. */
void lp_reference_make(struct lp_reference *reference, const char *frame,
                       const struct lp_iovec *iovec, const uint64_t *cookie);

/* For one that was refused. */
void lp_reference_fill(struct lp_reference *reference, char *frame);

void lp_reference_revoke(struct lp_reference *reference);

/* ---- The receiver ---- */

/* Completes the frame, but for the parts of `scatter`, which go to their targets, and sets
 * scatter->ahead to what it took. LPCOLL_PENDING if the reference is not open, or is now refused,
 * as it is if `sender` is 0. */
lpcoll_result lp_reference_read(struct lp_reference *reference, pid_t sender, char *frame,
                                size_t bytes, struct lp_scatter *scatter);

#endif
