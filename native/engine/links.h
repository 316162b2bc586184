/* Which transport carries the frames of each pair of ranks, and how the pair comes to agree. */
#ifndef LP_ENGINE_LINKS_H
#define LP_ENGINE_LINKS_H

#include "control/watch.h"
#include "transport/transport.h"

enum { LP_TRANSPORT_COUNT = 4 };

struct lp_link {
    struct lp_transport *transport; /* NULL for this rank itself */
    unsigned kind;                  /* one bit, for lp_transport_names */
    char *passed_over;              /* why not the better transports, a line for each; or NULL */
};

struct lp_links {
    int size;
    struct lp_link *to; /* by peer */
    struct lp_transport *transports[LP_TRANSPORT_COUNT];
    int transport_count;
};

/* Whether `name` is "auto" or a transport's. */
lpcoll_result lp_transport_check_name(const char *name);

/* Such as "shm+tcp", for a union of lp_link.kind. The string is static. */
const char *lp_transport_names(unsigned kinds);

/* Lines for a person: what each transport finds on this host. */
void lp_transports_describe(FILE *report);

/* Collective. The transport is the one that the watch's options name. */
lpcoll_result lp_links_connect(struct lp_links *links, const struct lp_roster *roster,
                               const int *host_of, struct lp_watch *watch);
void lp_links_close(struct lp_links *links);

#endif
