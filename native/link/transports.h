/* The transports behind a set of links. Each is open while a pair uses it, or any pair negotiates.
 */
#ifndef LP_LINK_TRANSPORTS_H
#define LP_LINK_TRANSPORTS_H

#include "transport/table.h"

/* Zero at first, but for the config. */
struct lp_transport_set {
    int count;
    struct lp_transport *open[LP_TRANSPORT_COUNT];
    struct lp_transport_config config;
    char *unavailable[LP_TRANSPORT_COUNT]; /* by kind: why it did not open; or NULL */
};

/* Opens it if need be. Leaves *transport NULL, with the reason as the latest error, if it is not to
 * be had. That is a failure only if a setting is wrong, or if the rank is alone. */
lpcoll_result lp_transport_set_get(struct lp_transport_set *set, int kind,
                                   struct lp_transport **transport);

/* Closes all but `kinds`, which has a bit for each, and forgets which were unavailable. */
void lp_transport_set_keep(struct lp_transport_set *set, unsigned kinds);

#endif
