/* The "host:port" at which rank 0 awaits the others. */
#ifndef LP_BOOTSTRAP_RENDEZVOUS_ENDPOINT_H
#define LP_BOOTSTRAP_RENDEZVOUS_ENDPOINT_H

#include "bootstrap/listeners.h"

enum { LP_HOST_BYTES = 256 };

struct lp_endpoint {
    char text[LP_HOST_BYTES + 8]; /* for messages */
    char host[LP_HOST_BYTES];
    uint16_t port;
    struct lp_addresses addresses; /* none for a name that has to be resolved */
};

/* "name:port", "IPv4:port" or "[IPv6]:port". It resolves nothing. */
lpcoll_result lp_endpoint_parse(const char *text, struct lp_endpoint *endpoint);

/* The same for another address than rank 0's. An error asks for `whose` host. */
lpcoll_result lp_endpoint_parse_for(const char *text, const char *whose,
                                    struct lp_endpoint *endpoint);

/* For rank 0: on the interfaces that the host implies, or on all. LPCOLL_PENDING if the port is
 * taken. */
lpcoll_result lp_endpoint_listen(const struct lp_endpoint *endpoint, bool everywhere,
                                 struct lp_listeners *listeners);

#endif
