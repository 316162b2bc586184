/* The links for point-to-point messages. They have transports of their own, so that neither kind of
 * traffic can block the other. Unlike a collective, mail listens on all its links at once, and goes
 * on when a peer has left. */
#ifndef LP_P2P_LINKS_H
#define LP_P2P_LINKS_H

#include "engine/engine.h"

struct lp_lines {
    struct lp_links links;
    double *hung_up_at; /* by peer; 0 while its socket is open */
    struct pollfd *events;
    int *event_peers; /* of the events that wait for a hang-up */
    size_t event_count;
};

lpcoll_result lp_lines_init(struct lp_lines *lines, const struct lp_engine *engine);
void lp_lines_close(struct lp_lines *lines);

/* As in transport.h; LPCOLL_PENDING too if the link is not ready, which takes it a step on, or has
 * just turned out to be gone. Sets *progressed if anything happened. */
lpcoll_result lp_lines_receive(struct lp_lines *lines, int peer, struct lp_bytes *frame,
                               bool *progressed);

/* Arm, look for work once more, then sleep: for 0 milliseconds if there was any. */
lpcoll_result lp_lines_arm(struct lp_lines *lines);
void lp_lines_sleep(struct lp_lines *lines, int milliseconds);

#endif
