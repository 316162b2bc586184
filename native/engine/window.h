/* The window: about how far a rank sends ahead of what it has received. Less leaves the link idle
 * while answers travel. More builds queues in the network, behind which the messages that others
 * wait for are delayed.
 *
 * It fixes the order of the frames on a link, so all ranks need the same. It never changes a
 * result, so it may follow from measurements. */
#ifndef LP_ENGINE_WINDOW_H
#define LP_ENGINE_WINDOW_H

#include "base/network.h"
#include "control/monitor.h"
#include "reduce/executor.h"

/* The longest round trip, in seconds, of the connections that this rank has to its peers. */
double lp_longest_round_trip(struct lp_monitor *monitor, int size);

/* `found_rate` is that of the fastest link in bit/s, or 0. */
size_t lp_window_bytes(const struct lp_network *network, double measured_round_trip,
                       double found_rate);

/* Where any rank's executor gathers, the window holds two launches, so that one can run while the
 * other's messages travel. */
enum { LP_GATHERING_WINDOW_TILES = 2 * LP_LAUNCH_TILES };

/* Whether the call is long enough to gain from that, and for the ranks' agreement on it to cost
 * next to nothing if none gathers. All ranks get the same answer. */
static inline bool lp_window_may_widen(const struct lp_call *call, size_t window_bytes)
{
    enum { WINDOWS = 8 };
    size_t window_values = window_bytes; /* under a codec of 8 bits */
    return call->lossy && !call->uneven && call->values >= WINDOWS * window_values &&
           window_values < (size_t)LP_GATHERING_WINDOW_TILES * LP_TILE_VALUES;
}

#endif
