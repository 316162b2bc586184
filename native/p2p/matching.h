/* Matches sends with receives, and moves their bytes.
 *
 * A message's first frame goes at once, and waits at the receiver if it has to. The rest follows
 * when the receiver has matched it. So every frame can be taken off its line on arrival, and no
 * message holds up another. */
#ifndef LP_P2P_MATCHING_H
#define LP_P2P_MATCHING_H

#include "api/queue.h"
#include "p2p/links.h"

struct lp_early_frame;

struct lp_exchange {
    struct lp_queue *queue;
    struct lp_lines lines;
    struct lp_requests letters; /* oldest first */
    TAILQ_HEAD(, lp_early_frame) early;
    struct lp_courier courier;
    uint64_t letters_sent;
    bool *blocked; /* by peer, within a pass: an older message has yet to start */
};

lpcoll_result lp_exchange_init(struct lp_exchange *exchange, struct lp_queue *queue);
void lp_exchange_close(struct lp_exchange *exchange);

/* One pass over all lines and letters, which finishes the requests that are done. */
lpcoll_result lp_exchange_advance(struct lp_exchange *exchange, bool *progressed);

#endif
