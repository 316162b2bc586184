/* The caller's arrays that a card may read during one call. Peers have no access to them.
 *
 * No registration is kept for a later call: by then the address may belong to other pages. */
#ifndef LP_TRANSPORT_VERBS_ARRAYS_H
#define LP_TRANSPORT_VERBS_ARRAYS_H

#include "transport/verbs/card.h"

enum { LP_VERBS_MOST_ARRAYS = 256 };

/* All zero when there is none. */
struct lp_verbs_arrays {
    int count;
    int latest; /* to hold a source; the next is likely to lie there too */
    struct lp_ibv_mr *keys[LP_VERBS_MOST_ARRAYS];
};

/* Does nothing if a copy of `traffic` bytes is cheaper, or if the memory cannot be pinned. */
void lp_verbs_arrays_add(struct lp_verbs_arrays *arrays, const struct lp_verbs_card *card,
                         const void *memory, size_t bytes, size_t traffic);

/* The card must have stopped reading them. */
void lp_verbs_arrays_clear(struct lp_verbs_arrays *arrays);

/* Lists the parts of a frame that lie in the arrays, and the pool's bytes between them. Its other
 * parts are left in `iovec`. */
void lp_verbs_arrays_list(struct lp_verbs_arrays *arrays, const struct lp_verbs_card *card,
                          struct lp_iovec *iovec, struct lp_verbs_frame *frame);

#endif
