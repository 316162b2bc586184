/* Which path of one rank to try with which of another's, for the rails of their link.
 *
 * Both ends feed it the same lists and outcomes, so both get the same answers. It does no I/O. */
#ifndef LP_LINK_PAIRING_H
#define LP_LINK_PAIRING_H

#include "transport/transport.h"

enum lp_end { LP_LOWER_RANK, LP_HIGHER_RANK, LP_ENDS };

/* What one end brings to the pairing. Plain data that ranks exchange. */
struct lp_path_list {
    struct lp_paths paths;
    int32_t asked;     /* rails; 0 for "auto" */
    int32_t most;      /* rails that its limits allow */
    uint32_t excluded; /* a bit for each path that it leaves to the host's other ranks */
    int32_t sharers;   /* ranks among which its host's paths are to be spread */
    int32_t place;     /* its own among those */
};

/* Places in the two lists. */
struct lp_path_pair {
    uint8_t at[LP_ENDS];
};

struct lp_pairing {
    struct lp_path_list ends[LP_ENDS];

    /* The rest is set by lp_pairing_plan(). */
    int wanted, rails; /* the latter have worked */
    int tried;
    /* In order: matches that may become rails together; then further matches, and last the other
     * pairs, which are tried only while none has worked. */
    struct lp_path_pair candidates[LP_MOST_RAILS * LP_MOST_RAILS];
    int parallel, count;
};

/* For a rank that shares its host, and cannot open every path that its peers may choose: keeps it
 * to `most` of them. Those are the ones in `open`, and then its own share of the best. */
void lp_path_list_limit(struct lp_path_list *list, uint32_t open);

/* Leaves at least one candidate. */
void lp_pairing_plan(struct lp_pairing *pairing);

/* The pair to try now, or NULL if the pairing has ended. */
const struct lp_path_pair *lp_pairing_next(const struct lp_pairing *pairing);
void lp_pairing_record(struct lp_pairing *pairing, bool worked);

/* Whether the ranks will have no rail if that pair fails. */
bool lp_pairing_is_last_chance(const struct lp_pairing *pairing);

#endif
