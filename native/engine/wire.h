/* Messages over the links, for one call: cutting them into frames, and stamping, checking and
 * counting those.
 *
 * A message is one frame, unless its values compressed less than expected. Then it takes as many
 * full frames as its bytes need, and the receiver puts it together again. */
#ifndef LP_ENGINE_WIRE_H
#define LP_ENGINE_WIRE_H

#include "base/bytes.h"
#include "control/wait.h"
#include "engine/traffic.h"
#include "link/links.h"

struct lp_wire {
    struct lp_links *links;
    const int *host_of;
    struct lp_waiter *waiter;
    struct lp_buffer *assembly; /* for a message of several frames */

    /* Zero at first. */
    size_t sent, assembled; /* bytes of the two messages that are under way */
    struct lp_traffic traffic;
    unsigned kinds; /* of the links used */
};

/* As in transport.h, nothing here blocks. After LPCOLL_PENDING, a function is to be called again
 * for the same message. */

/* Sends a message of any size. */
lpcoll_result lp_wire_send(struct lp_wire *wire, int peer, const void *message);

/* For one that is made in its frame, of at most LP_FRAME_BODY_BYTES. `iovec` may be NULL. */
lpcoll_result lp_wire_acquire(struct lp_wire *wire, int peer, size_t capacity, void **message);
lpcoll_result lp_wire_commit(struct lp_wire *wire, int peer, const void *message,
                             const struct lp_iovec *iovec);

/* Lends the peer's next message until the release. One of several frames may have `most_bytes`. A
 * frame from a different call is LPCOLL_ERROR_MISMATCH. */
lpcoll_result lp_wire_receive(struct lp_wire *wire, int peer, size_t most_bytes,
                              struct lp_bytes *message);
lpcoll_result lp_wire_release(struct lp_wire *wire, int peer);

#endif
