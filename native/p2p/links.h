/* The links for point-to-point messages. They have transports of their own, so that neither kind of
 * traffic can block the other. Unlike a collective, p2p listens on all its links at once, and goes
 * on when a peer has left. */
#ifndef LP_P2P_LINKS_H
#define LP_P2P_LINKS_H

#include "engine/engine.h"

/* How a link ends. Times are running time, and 0 before their event. */
struct lp_p2p_link_end {
    bool has_hung_up;   /* its socket, beside which the frames travel */
    double quiet_since; /* no frame has come since then, and the peer has left */
    double gone_since;
    char *why; /* for free(); NULL unless the transport has failed */
};

struct lp_p2p_links {
    struct lp_links set;
    struct lp_p2p_link_end *ends; /* by peer */
};

lpcoll_result lp_p2p_links_init(struct lp_p2p_links *links, const struct lp_engine *engine);
void lp_p2p_links_close(struct lp_p2p_links *links);

/* As in transport.h; LPCOLL_PENDING too if the link is not ready, which takes it a step on, or has
 * just turned out to be gone. Sets *progressed if anything happened. */
lpcoll_result lp_p2p_links_receive(struct lp_p2p_links *links, int peer, struct lp_bytes *frame,
                                   bool *progressed);

/* The same in two steps, on a link that has been ready. Only the head of `frame` may be read. */
lpcoll_result lp_p2p_links_peek(struct lp_p2p_links *links, int peer, struct lp_bytes *frame,
                                bool *progressed);
lpcoll_result lp_p2p_links_receive_into(struct lp_p2p_links *links, int peer,
                                        struct lp_scatter *scatter, bool *progressed);

/* Records why the link is gone, as LPCOLL_ERROR_PEER. */
lpcoll_result lp_p2p_links_explain(const struct lp_p2p_links *links, int peer);

/* A peer whose link is gone though it has not left, so messages may be lost; or LP_NO_RANK. */
int lp_p2p_links_find_broken(const struct lp_p2p_links *links);

/* Whether any link may still bring a frame. */
bool lp_p2p_links_are_open(const struct lp_p2p_links *links);

/* Room for lp_wait's events and one more, for free(); NULL, with the error recorded, if there is
 * none. */
struct pollfd *lp_p2p_links_allocate_events(const struct lp_p2p_links *links);

/* As in lp_wait_ops. Disarming notes which peers have hung up. */
lpcoll_result lp_p2p_links_arm(struct lp_p2p_links *links, struct lp_events *events);
void lp_p2p_links_disarm(struct lp_p2p_links *links, const struct lp_events *events);

#endif
