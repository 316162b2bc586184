/* Items, such as hosts, in groups of neighbours whose sizes differ by one at most. */
#ifndef LP_SCHEDULE_GROUPS_H
#define LP_SCHEDULE_GROUPS_H

#include "base/util.h"

/* More groups mean fewer messages and peers, but a less even load. Joining the groups may cost a
 * host's link about the array / this. */
enum { LP_EVENNESS = 8 };

struct lp_groups {
    int count;
    int columns; /* the items of a group, of which each has a column */
    int spare;   /* so many of the first groups have one more, with no column */
};

static inline struct lp_groups lp_groups_of(int items, int count)
{
    return (struct lp_groups){count, items / count, items % count};
}

static inline int lp_group_first(const struct lp_groups *groups, int group)
{
    return group * groups->columns + LP_MIN(group, groups->spare);
}

static inline int lp_group_size(const struct lp_groups *groups, int group)
{
    return groups->columns + (group < groups->spare);
}

static inline int lp_group_of(const struct lp_groups *groups, int item)
{
    int if_larger = item / (groups->columns + 1);
    return if_larger < groups->spare ? if_larger : (item - groups->spare) / groups->columns;
}

/* `columns` for an item that has none. */
static inline int lp_column_of(const struct lp_groups *groups, int item)
{
    return item - lp_group_first(groups, lp_group_of(groups, item));
}

#endif
