/* A rank whose neighbours have all gone dials the other ranks in turn. It either finds a new
 * neighbour, or learns that it is alone. */
#ifndef LP_CONTROL_SEARCH_H
#define LP_CONTROL_SEARCH_H

#include "control/sockets.h"

/* Zero at first. Times are running time. */
struct lp_search {
    int passed; /* how many ranks, from the next one on */
    struct lp_dial *dial;
    bool is_unsure; /* of a rank in this pass */
    double began, last_refusal;
    bool is_alone;
};

/* Call it every LP_DIAL_TICK_SECONDS, until it is alone. */
lpcoll_result lp_search_advance(struct lp_search *search, struct lp_sockets *sockets);

/* Leaves it as at first. */
void lp_search_end(struct lp_search *search);

#endif
