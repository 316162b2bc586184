/* The transports, best first. A transport's kind is its place in the table. */
#ifndef LP_TRANSPORT_TABLE_H
#define LP_TRANSPORT_TABLE_H

#include "transport/transport.h"

enum { LP_TRANSPORT_COUNT = 4 };

struct lp_transport_row {
    const struct lp_transport_ops *ops;
    bool needs_probe; /* both ends can connect and still not reach each other */
};

extern const struct lp_transport_row lp_transports[LP_TRANSPORT_COUNT];

/* Whether `name` is "auto" or a transport's. */
lpcoll_result lp_transport_check_name(const char *name);

/* Such as "shm+tcp", for a set with one bit for each kind. The string is static. */
const char *lp_transport_names(unsigned kinds);

/* Lines for a person: what each transport finds on this host. */
void lp_transports_describe(FILE *report);

#endif
