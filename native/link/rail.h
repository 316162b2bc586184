#ifndef LP_LINK_RAIL_H
#define LP_LINK_RAIL_H

#include "base/util.h"
#include "transport/transport.h"

/* A path at each end of a pair. */
struct lp_rail {
    struct lp_transport *transport;
    struct lp_path mine, theirs;
};

/* The same at both ends; 0 if unknown. */
static inline uint32_t lp_rail_megabits(const struct lp_rail *rail)
{
    return LP_MIN(rail->mine.megabits, rail->theirs.megabits);
}

#endif
