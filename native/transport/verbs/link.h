/* The protocol on one queue pair.
 *
 * Every message is a write with immediate. It may carry a frame, and its immediate word carries
 * the frame's length and the flow control for both directions.
 *
 * A frame that fits goes into the next of the cells that the receiver keeps for this link alone.
 * Each takes a credit, which comes back when the frame is released. For a larger frame the sender
 * requests one of the slots that all of the receiver's links share, and writes once it is granted.
 * Until the card has sent it, a frame stays in the sender's pool, where it was filled, and its
 * parts in the caller's arrays stay there.
 *
 * An overflow buffer may stand in for the pool or for a slot. The message that grants one carries
 * its address in place of a frame, to the place that follows the link's cells. */
#ifndef LP_TRANSPORT_VERBS_LINK_H
#define LP_TRANSPORT_VERBS_LINK_H

#include "transport/verbs/overflow.h"

enum {
    LP_VERBS_NO_SLOT = -1,
    LP_VERBS_OVERFLOW_SLOT = LP_VERBS_MOST_SLOTS,
    LP_VERBS_GRANT_RING = 128,
};

/* Where a rank takes one peer's frames: addresses in its own process, and the key to them. */
struct lp_verbs_remote_memory {
    uint64_t slots;
    uint64_t cells;
    uint32_t cell_bytes;
    uint32_t key;
    int32_t slot_count;
    int32_t depth; /* as in its sizes; a pair keeps to the lesser */
};

struct lp_verbs_offer {
    struct lp_verbs_endpoint endpoint;
    struct lp_verbs_remote_memory memory;
};

_Static_assert(sizeof(struct lp_verbs_offer) <= LP_OFFER_BYTES, "an offer fits");

/* Counters only grow, and index the arrays modulo their length. */
struct lp_verbs_send_state {
    struct lp_verbs_frame *frames; /* as many as the link's depth */
    uint64_t deferred, committed, posted, completed;
    uint64_t completed_bytes;
    int reading;        /* how many of them have parts in the caller's arrays */
    uint64_t requested; /* frames from `posted` up to here are large, and their slots requested */
    uint8_t grants[LP_VERBS_GRANT_RING];
    uint64_t grants_received, grants_used;
    uint64_t cells_written, cells_returned;
};

struct lp_verbs_arrival {
    const unsigned char *frame;
    uint32_t bytes;
    int slot; /* or LP_VERBS_NO_SLOT */
};

struct lp_verbs_receive_state {
    struct lp_verbs_arrival *frames; /* one for each cell and slot */
    uint64_t arrived, released;
    uint64_t requests_received;
    uint8_t grants[LP_VERBS_GRANT_RING];
    uint64_t grants_made, grants_sent, grants_filled;
    uint64_t cells_filled, cells_released, cells_returned;
    struct lp_verbs_overflow *overflow; /* from its grant to its frame's release; or NULL */
};

/* All zero until it is opened, and again once it is closed. */
struct lp_verbs_link {
    int peer;
    struct lp_verbs_card *card;
    struct lp_pages *pool; /* the use of card->outgoing */
    struct lp_verbs_queue_pair pair;
    unsigned char *cells; /* and behind them, the address of the peer's overflow buffer */
    uint32_t cell_bytes;
    struct lp_verbs_remote_memory theirs;
    uint64_t depth; /* the most frames that either end has under way */
    struct lp_verbs_send_state out;
    struct lp_verbs_receive_state in;
    int sends_in_flight;
    const char *failure; /* the first, in words; frames that arrived before it are still good */
    int failure_status;
    uint32_t failure_vendor_code;
};

/* `peer`, `card`, `pool` and the cells must be set. Close the link even if this fails. */
lpcoll_result lp_verbs_link_open(struct lp_verbs_link *link);

/* LPCOLL_PENDING, with the error recorded, if another attempt may succeed. */
lpcoll_result lp_verbs_link_connect(struct lp_verbs_link *link, const struct lp_verbs_offer *offer);

/* Makes sure that the card reads nothing more for this link, which then has failed. */
void lp_verbs_link_stop_reading(struct lp_verbs_link *link);

bool lp_verbs_link_is_reading(const struct lp_verbs_link *link, const void *memory, size_t bytes);

/* Drops whatever is under way. */
void lp_verbs_link_close(struct lp_verbs_link *link);

/* The peer whose link a completion belongs to. */
int lp_verbs_completion_peer(const struct lp_ibv_wc *completion);

static inline bool lp_verbs_link_is_full(const struct lp_verbs_link *link)
{
    return link->out.deferred - link->out.completed == link->depth;
}

/* Queues a frame, which is not sent before it is committed. Its entries may be set until then. It
 * takes over `overflow`, which may be NULL. */
struct lp_verbs_frame *lp_verbs_link_defer(struct lp_verbs_link *link, struct lp_extent extent,
                                           struct lp_verbs_overflow *overflow);

/* These five only change the link's state; lp_verbs_link_transmit() acts on it. */
void lp_verbs_link_complete(struct lp_verbs_link *link, const struct lp_ibv_wc *completion);
void lp_verbs_link_commit(struct lp_verbs_link *link);
void lp_verbs_link_grant(struct lp_verbs_link *link, int slot);
/* Only for a link that holds no slot. It takes over `overflow`. */
void lp_verbs_link_grant_overflow(struct lp_verbs_link *link, struct lp_verbs_overflow *overflow);
/* Returns the shared slot that the oldest frame held, or LP_VERBS_NO_SLOT. */
int lp_verbs_link_release(struct lp_verbs_link *link);

/* Posts all that can be posted. True if nothing is left for later calls, no frame was lost, and the
 * caller's arrays are no longer read. */
bool lp_verbs_link_transmit(struct lp_verbs_link *link);

/* Of the frames that have arrived and are not released, the one after the oldest `held`; or NULL.
 */
const struct lp_verbs_arrival *lp_verbs_link_peek(const struct lp_verbs_link *link, size_t held);

/* Records the link's failure as this thread's error. */
lpcoll_result lp_verbs_link_raise(const struct lp_verbs_link *link);

#endif
