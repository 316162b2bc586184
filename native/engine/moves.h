/* Exact values that their receiver only stores. They travel from one rank's array straight to the
 * other's, as far as the link can do that.
 *
 * On one host a receiver may also take later pieces of the shard along with a frame, since reading
 * the sender's memory costs much for each start. Both ranks then pass over those pieces. That only
 * removes frames from the global order. */
#ifndef LP_ENGINE_MOVES_H
#define LP_ENGINE_MOVES_H

#include "engine/wire.h"

/* As in wire.h, after LPCOLL_PENDING each is to be called again for the same piece. */

/* Sends values that need no arithmetic, whatever the peer does with them. */
lpcoll_result lp_move_send(struct lp_wire *wire, const struct lp_reducer *reducer,
                           struct lp_piece piece, int peer);

/* For a step that only stores, and has no source. */
void lp_move_own(const struct lp_layout *layout, const struct lp_piece *piece);

/* Whether the piece has come with an earlier one. It counts as received then. */
bool lp_move_has_come(struct lp_wire *wire, const struct lp_reducer *reducer,
                      const struct lp_piece *piece, int peer);

/* For a step that only stores. Sets piece->received and piece->is_scattered. */
lpcoll_result lp_move_receive(struct lp_wire *wire, const struct lp_reducer *reducer,
                              struct lp_piece *piece, int peer);

#endif
