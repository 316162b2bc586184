/* The links for point-to-point messages. They have transports of their own, so that neither kind of
 * traffic can block the other. Unlike a collective, mail listens on all its links at once, and goes
 * on when a peer has left. */
#ifndef LP_P2P_LINKS_H
#define LP_P2P_LINKS_H

#include "engine/engine.h"

struct lp_p2p_links {
    struct lp_links set;
    double *hung_up_at; /* by peer; 0 while its socket is open */
    struct pollfd *events;
    int *event_peers; /* of the events that wait for a hang-up */
    size_t event_count;
};

lpcoll_result lp_p2p_links_init(struct lp_p2p_links *links, const struct lp_engine *engine);
void lp_p2p_links_close(struct lp_p2p_links *links);

/* As in transport.h; LPCOLL_PENDING too if the link is not ready, which takes it a step on, or has
 * just turned out to be gone. Sets *progressed if anything happened. */
lpcoll_result lp_p2p_links_receive(struct lp_p2p_links *links, int peer, struct lp_bytes *frame,
                                   bool *progressed);

/* Arm, look for work once more, then sleep: for 0 milliseconds if there was any. */
lpcoll_result lp_p2p_links_arm(struct lp_p2p_links *links);
void lp_p2p_links_sleep(struct lp_p2p_links *links, int milliseconds);

#endif
