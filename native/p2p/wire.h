/* Puts frames on the links and takes them off, and keeps the credit that they carry. */
#ifndef LP_P2P_WIRE_H
#define LP_P2P_WIRE_H

#include "p2p/links.h"
#include "p2p/protocol.h"

/* In bytes, with one peer. */
struct lp_p2p_credit {
    uint64_t own;   /* that this rank may spend */
    uint64_t peers; /* that the peer may */
    uint64_t owed;  /* to the peer, with the next frame */
};

struct lp_p2p_wire {
    struct lp_p2p_links links;
    struct lp_p2p_credit *credit; /* by peer */
};

/* From LPCOLL_EARLY_MIB. */
lpcoll_result lp_p2p_read_early_bytes(uint64_t *bytes);

/* Close it even after a failure. */
lpcoll_result lp_p2p_wire_init(struct lp_p2p_wire *wire, const struct lp_engine *engine);
void lp_p2p_wire_close(struct lp_p2p_wire *wire);

/* On a link that is ready: writes the header, and lends room for the body, to be filled and
 * committed at once. `iovec` may be NULL. */
lpcoll_result lp_p2p_wire_acquire(struct lp_p2p_wire *wire, int peer, struct lp_p2p_header header,
                                  size_t body_bytes, void **body);
lpcoll_result lp_p2p_wire_commit(struct lp_p2p_wire *wire, int peer, size_t body_bytes,
                                 const struct lp_iovec *iovec);

/* Both of those, for a frame with no body. */
lpcoll_result lp_p2p_wire_write(struct lp_p2p_wire *wire, int peer, struct lp_p2p_header header);

/* As lp_p2p_links_receive(). The body lasts until lp_link_release(). */
lpcoll_result lp_p2p_wire_receive(struct lp_p2p_wire *wire, int peer, struct lp_p2p_header *header,
                                  struct lp_bytes *body, bool *progressed);

/* As lp_p2p_links_peek(). Either the function above follows, or the one below. */
lpcoll_result lp_p2p_wire_peek(struct lp_p2p_wire *wire, int peer, struct lp_p2p_header *header,
                               size_t *body_bytes, bool *progressed);

/* Puts the body of the frame with that header at `target`. *bytes are the body's, and
 * grow by what the link has read ahead, within `room`. The frame needs no release. */
lpcoll_result lp_p2p_wire_receive_into(struct lp_p2p_wire *wire, int peer,
                                       const struct lp_p2p_header *header, char *target,
                                       uint64_t room, size_t *bytes, bool *progressed);

/* Fails, for a frame that the protocol does not allow. */
lpcoll_result lp_p2p_malformed(int peer);

#endif
