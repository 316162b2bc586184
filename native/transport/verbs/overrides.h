/* The environment variables that override the choice of ports. */
#ifndef LP_TRANSPORT_VERBS_OVERRIDES_H
#define LP_TRANSPORT_VERBS_OVERRIDES_H

#include "transport/transport.h"
#include "transport/verbs/ports.h"

enum { LP_VERBS_ANY = -1 };

/* An item of LPCOLL_VERBS_DEVICE: "mlx5_0", or "mlx5_0:1". */
struct lp_verbs_listed {
    char device[LP_VERBS_NAME_BYTES];
    int port; /* or LP_VERBS_ANY */
};

struct lp_verbs_overrides {
    int listed_count; /* 0 for any device */
    struct lp_verbs_listed listed[LP_MOST_RAILS];
    int port;      /* or LP_VERBS_ANY; for devices that are not listed with their own */
    int gid_index; /* or LP_VERBS_ANY */
    int partition; /* a key without its membership bit; or LP_VERBS_ANY */
    int service_level;
    int traffic_class;
};

lpcoll_result lp_verbs_overrides_read(struct lp_verbs_overrides *overrides);

bool lp_verbs_listed_names(const struct lp_verbs_listed *listed, const struct lp_verbs_port *port);

/* The place of the first item that names this port; LP_VERBS_ANY if none does. */
int lp_verbs_overrides_find(const struct lp_verbs_overrides *overrides,
                            const struct lp_verbs_port *port);

/* Follows a failure to find a port. A user who names one wants no other path, so then the latest
 * error becomes an argument error that quotes the variables. */
lpcoll_result lp_verbs_overrides_blame(void);

#endif
