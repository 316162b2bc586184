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

/* The longest round trip, in seconds, of the connections that this rank has to its peers. */
double lp_longest_round_trip(struct lp_monitor *monitor, int size);

size_t lp_window_bytes(const struct lp_network *network, double measured_round_trip);

#endif
