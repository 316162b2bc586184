/* The transports behind a set of links, one for each kind and path. Each is open while a rail uses
 * it, or any pair negotiates. */
#ifndef LP_LINK_TRANSPORTS_H
#define LP_LINK_TRANSPORTS_H

#include "transport/table.h"

enum { LP_MOST_OPEN_TRANSPORTS = LP_TRANSPORT_COUNT * LP_MOST_RAILS };

struct lp_transport_slot {
    struct lp_transport *transport; /* or NULL */
    bool in_use;
    int trials;        /* that have got it, and have not put it back */
    char *unavailable; /* why it did not open; or NULL */
};

/* Zero at first, but for the config. */
struct lp_transport_set {
    int count;
    struct lp_transport *open[LP_MOST_OPEN_TRANSPORTS];
    struct lp_transport_config config;
    struct lp_transport_slot slots[LP_TRANSPORT_COUNT][LP_MOST_RAILS];
    struct lp_paths paths[LP_TRANSPORT_COUNT]; /* empty until they are listed */
    char *unlisted[LP_TRANSPORT_COUNT];        /* why there are none; or NULL */
};

/* These two leave their result NULL, with the reason as the latest error, if it is not to be had.
 * That is a failure only if a setting is wrong, or if the rank is alone. */

/* For a kind that lists its paths. */
lpcoll_result lp_transport_set_paths(struct lp_transport_set *set, int kind,
                                     const struct lp_paths **paths);

/* Opens it if need be, as one of `rails`. */
lpcoll_result lp_transport_set_get(struct lp_transport_set *set, int kind, int path, int rails,
                                   struct lp_transport **transport);

/* After a trial that has failed. A transport that counts against a limit is closed if nobody else
 * has it, so that another path can be tried. It may be NULL. */
void lp_transport_set_put(struct lp_transport_set *set, const struct lp_transport *transport);

void lp_transport_set_use(struct lp_transport_set *set, const struct lp_transport *transport);

/* Closes those that are not in use, and forgets what it has found out about the host. */
void lp_transport_set_trim(struct lp_transport_set *set);

/* `abandoned` is as in lp_transport. */
void lp_transport_set_close(struct lp_transport_set *set, bool abandoned);

#endif
