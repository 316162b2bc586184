/* Buffers for one frame each, for independent peers that find the pool or the slots taken.
 *
 * What a stopped peer holds cannot be taken back: the card may yet read a frame that is posted, and
 * the peer may yet write to a slot that is granted. So these are registered when they are needed,
 * and only for as long. */
#ifndef LP_TRANSPORT_VERBS_OVERFLOW_H
#define LP_TRANSPORT_VERBS_OVERFLOW_H

#include "transport/verbs/card.h"

struct lp_verbs_address_and_key {
    uint64_t address;
    uint64_t key;
};

struct lp_verbs_overflow {
    struct lp_verbs_region region; /* the frame, and then its address and key, for a grant */
    struct lp_verbs_overflows *owner;
    struct lp_verbs_overflow *next_free;
};

/* Those of one direction. Zero at first, but for the first two. */
struct lp_verbs_overflows {
    struct lp_verbs_card *card;
    int access;
    struct lp_verbs_overflow *free;
    int in_use;
};

/* NULL if no more memory can be pinned. The peer then has to wait for a shared buffer. */
struct lp_verbs_overflow *lp_verbs_overflow_take(struct lp_verbs_overflows *overflows);

/* Does nothing with NULL, and leaves NULL. */
void lp_verbs_overflow_return(struct lp_verbs_overflow **overflow);

/* Unpins the free ones, but for `kept`. */
void lp_verbs_overflows_trim(struct lp_verbs_overflows *overflows, int kept);

#endif
