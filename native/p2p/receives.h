/* The receiver's side of protocol.h. A message goes to the oldest receive that matches it, and a
 * receive takes the oldest early message. */
#ifndef LP_P2P_RECEIVES_H
#define LP_P2P_RECEIVES_H

#include "p2p/early.h"
#include "p2p/pending.h"
#include "p2p/wire.h"

struct lp_source;

struct lp_receives {
    struct lp_p2p_wire *wire;
    struct lp_p2p_pending *pending;
    int rank;
    struct lp_source *from;         /* by peer */
    LIST_HEAD(, lp_source) refused; /* the peers that have a refused message */
    struct lp_table by_tag;         /* those that await a message, under their source */
    struct lp_table by_number;      /* those that await DATA */
    struct lp_early_messages early;
    uint64_t last_sequence;
};

/* The pointers must outlive them. Close them even after a failure. */
lpcoll_result lp_receives_init(struct lp_receives *receives, struct lp_p2p_wire *wire,
                               struct lp_p2p_pending *pending, int rank);
void lp_receives_close(struct lp_receives *receives);

/* The request is among the pending. Like the frames below, these two may finish it. */
lpcoll_result lp_receives_post(struct lp_receives *receives, struct lp_p2p_request *request,
                               bool *matched);
lpcoll_result lp_receives_on_stream_ready(struct lp_receives *receives,
                                          struct lp_p2p_request *request);

/* For the frames from a sender. The first is for EAGER, ENVELOPE and PROBE. */
lpcoll_result lp_receives_on_message(struct lp_receives *receives,
                                     const struct lp_p2p_message *message);
lpcoll_result lp_receives_on_speculative(struct lp_receives *receives,
                                         const struct lp_p2p_message *data);
lpcoll_result lp_receives_on_data(struct lp_receives *receives, const struct lp_p2p_message *data);
lpcoll_result lp_receives_on_credit_request(struct lp_receives *receives, int peer);

/* A DATA or SPECULATIVE frame that is still on its link. */
struct lp_p2p_data {
    struct lp_p2p_request *request; /* NULL if there is none that can be read in place */
    struct lp_p2p_header header;
    size_t bytes;
};

/* Looks whether the next frame has bytes for an array on the host. LPCOLL_PENDING if it finds that
 * there is no frame at all. */
lpcoll_result lp_receives_peek(struct lp_receives *receives, int peer, struct lp_p2p_data *data,
                               bool *progressed);
/* Not while that could end a receive whose MATCHED has yet to be written. */
bool lp_receives_may_read(const struct lp_receives *receives, const struct lp_p2p_data *data);
lpcoll_result lp_receives_read_in_place(struct lp_receives *receives, struct lp_p2p_data *data,
                                        bool *progressed);

/* Writes one frame to a link that is ready, or returns LPCOLL_PENDING. */
lpcoll_result lp_receives_write_reply(struct lp_receives *receives, int peer);

/* A receive that awaits only the link or the peer's thread, and no call by the peer; or NULL. */
const struct lp_p2p_request *lp_receives_awaiting_link(const struct lp_receives *receives,
                                                       int peer);

#endif
