/* One pair's rails as one transport, which deals the frames out among them.
 *
 * A frame's rail follows from the sizes of the frames before it and from the rails' speeds. The
 * receiver knows those too, so frames need no numbers and never wait out of order. On its own rail,
 * the earliest frame of the global order is the earliest too, so it can still always move. */
#ifndef LP_LINK_STRIPE_H
#define LP_LINK_STRIPE_H

#include "link/rail.h"

/* Has the functions that name a peer and concern frames, and close(), which leaves the rails open.
 * For all others, call the rails' own. NULL, with the error recorded, if memory is short. */
struct lp_transport *lp_stripe_create(const struct lp_rail *rails, int count);

#endif
