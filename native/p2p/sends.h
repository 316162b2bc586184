/* The sender's side of protocol.h. */
#ifndef LP_P2P_SENDS_H
#define LP_P2P_SENDS_H

#include "p2p/pending.h"
#include "p2p/wire.h"

struct lp_destination;

struct lp_sends {
    struct lp_p2p_wire *wire;
    struct lp_p2p_pending *pending;
    struct lp_destination *to; /* by peer */
    struct lp_table by_tag;    /* each that cannot go on yet, and the later ones with its tag */
    struct lp_table by_number; /* those that await MATCHED */
    int64_t last_number;
    size_t unsent; /* of which no frame has left */
};

/* The pointers must outlive them. Close them even after a failure. */
lpcoll_result lp_sends_init(struct lp_sends *sends, struct lp_p2p_wire *wire,
                            struct lp_p2p_pending *pending);
void lp_sends_close(struct lp_sends *sends);

/* The request is among the pending. */
void lp_sends_post(struct lp_sends *sends, struct lp_p2p_request *request);
void lp_sends_on_stream_ready(struct lp_sends *sends, struct lp_p2p_request *request);

/* For a frame from a receiver. */
lpcoll_result lp_sends_on_frame(struct lp_sends *sends, int peer,
                                const struct lp_p2p_header *header);

/* A peer may leave once it has a message, before it has said so. */
void lp_sends_on_peer_gone(struct lp_sends *sends, int peer);

/* LPCOLL_PENDING while the peer may yet read ahead, beyond the latest DATA. Nothing at all may be
 * written to it meanwhile. Sets *progressed as that ends. */
lpcoll_result lp_sends_await_reader(struct lp_sends *sends, int peer, bool *progressed);

/* Each writes one frame to a link that is ready, or returns LPCOLL_PENDING. */
lpcoll_result lp_sends_start_next(struct lp_sends *sends, int peer);
lpcoll_result lp_sends_write_data(struct lp_sends *sends, int peer);

/* Finishes those whose frames will arrive even if this rank exits, and then sets *progressed.
 * LPCOLL_PENDING if some await that still. */
lpcoll_result lp_sends_finish(struct lp_sends *sends, int peer, bool *progressed);

/* A send that awaits only the link or the peer's thread, and no call by the peer; or NULL. */
const struct lp_p2p_request *lp_sends_awaiting_link(const struct lp_sends *sends, int peer);

#endif
