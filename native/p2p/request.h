/* One send or receive. */
#ifndef LP_P2P_REQUEST_H
#define LP_P2P_REQUEST_H

#include <stdbool.h>

#include "cuda/p2p_staging.h"

struct lp_letter {
    bool sends;
    char *data;
    uint64_t count;
    lpcoll_dtype dtype;
    int peer; /* of a receive, LPCOLL_ANY_RANK until it is matched */
    int64_t tag;
    int *sender;             /* or NULL */
    struct lp_parcel parcel; /* it has a visit if the data is on a GPU */

    /* Zero at first. */
    enum { LP_LETTER_NEW, LP_LETTER_MATCHING, LP_LETTER_MOVING } phase;
    uint64_t number; /* among its sender's */
    uint64_t moved;  /* bytes */
};

/* Its array is on a GPU, and the caller's stream has not come far enough. */
static inline bool lp_letter_awaits_stream(const struct lp_letter *letter)
{
    return letter->parcel.visit && !letter->parcel.station;
}

#endif
