/* Resolves a host name on a thread of its own, since getaddrinfo() may block for longer than the
 * timeout, and no signal ends it. */
#ifndef LP_BOOTSTRAP_RENDEZVOUS_LOOKUP_H
#define LP_BOOTSTRAP_RENDEZVOUS_LOOKUP_H

#include "bootstrap/rendezvous/endpoint.h"

struct lp_lookup;

struct lp_lookup_answer {
    struct lp_addresses addresses; /* with the endpoint's port */
    const char *problem;           /* static; why there are none */
};

lpcoll_result lp_lookup_start(const struct lp_endpoint *endpoint, struct lp_lookup **lookup);

/* NULL until there is one. It lasts as long as the lookup. */
const struct lp_lookup_answer *lp_lookup_answer(const struct lp_lookup *lookup);

/* Does not wait for the thread. Sets *lookup to NULL, which it may be. */
void lp_lookup_end(struct lp_lookup **lookup);

#endif
