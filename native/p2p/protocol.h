/* The frames of sends and receives. Each can be taken off its link on arrival, so no message holds
 * up another.
 *
 * A sender has credit for its share of the receiver's memory for early messages, those that come
 * before their receive. With credit, a small message is eager, and a large one a rendezvous:
 *
 *     EAGER ->                   ENVELOPE ->
 *                                            <- MATCHED
 *                                DATA ... ->
 *
 * MATCHED tells whether the receive was there first. If so, the next is likely to be too, and the
 * sender uses the round trip: SPECULATIVE follows that envelope with the first bytes. They count if
 * its MATCHED tells the same. Otherwise the receiver drops them, and DATA brings them again.
 *
 * With a DATA or SPECULATIVE frame, a link may read ahead in the sender's array. Both ends then
 * skip those bytes.
 *
 * Out of credit, it sends CREDIT_REQUEST, and starts nothing until CREDIT has brought all that is
 * free. If that is too little, it sends a probe, an envelope of which the receiver keeps nothing.
 * So however many messages wait, a receive can still get any of them:
 *
 *     PROBE ->                   PROBE ->
 *              <- ACCEPTED                <- REFUSED
 *              <- MATCHED                 <- QUERY for its tag, once a receive is posted; or CREDIT
 *     DATA ... ->                the message again, in any of the three ways
 *
 * Until a probe is accepted, later messages with its tag stay behind it.
 *
 * A socket that gets a frame after it was closed drops what it has yet to send, and with that,
 * sends that had completed. So a receiver writes only to a sender that cannot have finished: credit
 * goes back on frames that travel anyway, QUERY and CREDIT go unasked only to a sender with a
 * refused message, and such a message completes only once it is ACCEPTED, even if it is eager. */
#ifndef LP_P2P_PROTOCOL_H
#define LP_P2P_PROTOCOL_H

#include <stdbool.h>
#include <stdint.h>

enum {
    LP_P2P_EAGER_BYTES = 64 * 1024, /* at most */
    LP_P2P_DATA_BYTES = 128 * 1024, /* in one frame */
    /* Less than any large message, whose receive thus outlasts its MATCHED; and one TCP packet
     * where the card cuts those up. */
    LP_P2P_SPECULATIVE_BYTES = 63 * 1024,
    LP_P2P_ENVELOPE_COST = 256, /* what an early message takes besides its data */
    /* The least share. The rest of it comes as credit, so ranks may set different bounds. */
    LP_P2P_FIRST_CREDIT = 256 * 1024,
};

enum lp_p2p_kind {
    /* From the sender */
    LP_P2P_EAGER = 1,
    LP_P2P_ENVELOPE,
    LP_P2P_PROBE,
    LP_P2P_SPECULATIVE,
    LP_P2P_DATA,
    LP_P2P_CREDIT_REQUEST,
    /* From the receiver. The first two answer the oldest frame that awaits an answer. */
    LP_P2P_ACCEPTED,
    LP_P2P_REFUSED,
    LP_P2P_MATCHED,
    LP_P2P_QUERY,
    LP_P2P_QUERY_ALL, /* in place of one for each tag */
    LP_P2P_CREDIT,
};

struct lp_p2p_header {
    uint8_t kind;
    uint8_t was_refused;
    uint16_t dtype;
    uint32_t credit; /* in bytes, on a frame of any kind */
    uint64_t count;  /* in MATCHED: 1 if the receive was there first */
    int64_t tag;
    int64_t number; /* of the message, among its sender's */
};

static inline bool lp_p2p_awaits_answer(const struct lp_p2p_header *header)
{
    return header->kind == LP_P2P_PROBE || header->was_refused;
}

/* The credit that a message of so many bytes needs. */
static inline uint64_t lp_p2p_cost(uint64_t bytes)
{
    return LP_P2P_ENVELOPE_COST + (bytes <= LP_P2P_EAGER_BYTES ? bytes : 0);
}

#endif
