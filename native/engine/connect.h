/* Which pairs connect for collectives, and when. Both functions wait for the peers concerned. */
#ifndef LP_ENGINE_CONNECT_H
#define LP_ENGINE_CONNECT_H

#include "control/wait.h"
#include "engine/log.h"
#include "schedule/schedule.h"

/* Up to so many ranks, all pairs connect in set-up, so that any trouble shows there. */
enum { LP_MOST_RANKS_FULLY_CONNECTED = 16 };

/* In a larger job: enough pairs to show whether the transport can work. */
lpcoll_result lp_connect_first_pairs(struct lp_links *links, const struct lp_topology *topology,
                                     struct lp_waiter *waiter, struct lp_engine_log *log);

/* This rank and the schedule's peers, who ask for it in the same call. */
lpcoll_result lp_connect_peers(struct lp_links *links, const struct lp_schedule *schedule,
                               struct lp_waiter *waiter, struct lp_engine_log *log);

#endif
