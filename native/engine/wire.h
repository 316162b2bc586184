/* Messages over the links, for one call: cutting them into frames, and stamping, checking and
 * counting those.
 *
 * A message is one frame, unless its values compressed less than expected. Then it takes as many
 * full frames as its bytes need, and the receiver puts it together again. */
#ifndef LP_ENGINE_WIRE_H
#define LP_ENGINE_WIRE_H

#include "base/bytes.h"
#include "control/wait.h"
#include "engine/copies.h"
#include "engine/traffic.h"
#include "reduce/executor.h"
#include "telemetry/telemetry.h"

/* Later pieces of a step that a receiver has taken ahead (moves.h). None is left after a call. */
struct lp_run {
    const struct lp_step *step;
    size_t bytes;    /* that are yet to be passed over */
    bool is_offered; /* and the sender has yet to learn them */
};

/* It outlives a call, as part of lp_pipeline_memory. */
struct lp_wire_memory {
    struct lp_runs {
        struct lp_run out, in;
    } * runs;                  /* by peer */
    struct lp_buffer assembly; /* for a message of several frames */
    struct lp_copies copies;
    /* The frames that the executor reads, in the order of their pieces. */
    uint64_t held_count, released_count;
    struct lp_held_frame {
        int peer;
        uint64_t pieces; /* once so many are complete, it may go */
    } held[LP_MOST_PIECES_LENT];
};

struct lp_wire {
    struct lp_links *links;
    const int *host_of;
    struct lp_waiter *waiter;
    struct lp_wire_memory *memory;
    struct lp_peer_counters *peers; /* NULL for traffic that is lpcoll's own */

    /* Zero at first. */
    struct lp_thread_pool *pool; /* if set, it copies messages into frames where it can */
    bool has_pinned;
    size_t sent, assembled; /* bytes of the two messages that are under way */
    struct lp_traffic traffic;
    unsigned kinds; /* of the links used */
};

/* As in transport.h, nothing here blocks. After LPCOLL_PENDING, a function is to be called again
 * for the same message. */

/* Sends a message of any size. It may be read for a while yet, as may the sources of an iovec. */
lpcoll_result lp_wire_send(struct lp_wire *wire, int peer, const void *message);

/* Taken after a send, for lp_wire_is_reading(). */
static inline uint64_t lp_wire_mark(const struct lp_wire *wire)
{
    return wire->memory->copies.added;
}

static inline bool lp_wire_is_reading(struct lp_wire *wire, int peer, uint64_t mark,
                                      const void *message)
{
    return wire->memory->copies.committed < mark ||
           (wire->has_pinned &&
            lp_link_is_reading(wire->links, peer, message, lp_message_bytes(message)));
}

/* Whether frames wait for the pool. */
static inline bool lp_wire_is_copying(const struct lp_wire *wire)
{
    return lp_copies_are_pending(&wire->memory->copies);
}

/* Lets those go that no longer do. LPCOLL_PENDING if there was none. */
static inline lpcoll_result lp_wire_flush(struct lp_wire *wire)
{
    return lp_wire_is_copying(wire) && lp_copies_commit(&wire->memory->copies, wire->links)
               ? LPCOLL_SUCCESS
               : LPCOLL_PENDING;
}

/* Pending while the peer has not said whether it takes the run that it was offered. */
static inline lpcoll_result lp_wire_await_answer(struct lp_wire *wire, int peer)
{
    struct lp_run *run = &wire->memory->runs[peer].out;
    if (run->is_offered)
        LP_TRY(lp_link_taken_ahead(wire->links, peer, &run->bytes));
    run->is_offered = false;
    return LPCOLL_SUCCESS;
}

/* For a message that needs no frame. */
void lp_wire_count_sent(struct lp_wire *wire, int peer, const void *message);

/* For one that is made in its frame, of at most LP_FRAME_BODY_BYTES. `iovec` may be NULL. */
lpcoll_result lp_wire_acquire(struct lp_wire *wire, int peer, size_t capacity, void **message);
lpcoll_result lp_wire_commit(struct lp_wire *wire, int peer, const void *message,
                             const struct lp_iovec *iovec);

/* Lends the peer's next message until the release. One of several frames may have `most_bytes`. A
 * frame from a different call is LPCOLL_ERROR_MISMATCH. */
lpcoll_result lp_wire_receive(struct lp_wire *wire, int peer, size_t most_bytes,
                              struct lp_bytes *message);
/* The same for a message that should be one frame of `bytes`, with parts that belong elsewhere.
 * If it is, they go there and *is_scattered is set. No frame of the peer's may be held. */
lpcoll_result lp_wire_receive_into(struct lp_wire *wire, int peer, size_t bytes,
                                   struct lp_scatter *scatter, struct lp_bytes *message,
                                   bool *is_scattered);
lpcoll_result lp_wire_release(struct lp_wire *wire, int peer);

static inline bool lp_wire_can_hold(const struct lp_wire *wire, struct lp_bytes message)
{
    return message.data != wire->memory->assembly.start;
}

/* In place of the release: the message stays until `pieces` are complete, and the peer's next can
 * be received meanwhile. */
void lp_wire_hold(struct lp_wire *wire, int peer, uint64_t pieces);
lpcoll_result lp_wire_release_held(struct lp_wire *wire, uint64_t completed_pieces);

/* After any call, and after the executor's end(). Then nothing reads the call's memory. */
void lp_wire_end(struct lp_wire *wire, bool has_failed, struct lp_scratch *scratch);

#endif
