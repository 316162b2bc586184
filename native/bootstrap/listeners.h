/* The sockets on which a rank accepts its peers: one for each chosen address, all on one port. */
#ifndef LP_BOOTSTRAP_LISTENERS_H
#define LP_BOOTSTRAP_LISTENERS_H

#include "bootstrap/address.h"

struct lp_listeners {
    uint32_t count;
    int fds[LP_MAX_ADDRESSES];
    bool loopback[LP_MAX_ADDRESSES];
};

/* Sets `announced` to what peers should dial. The options' environment defaults are applied. */
lpcoll_result lp_listeners_open(struct lp_listeners *listeners, const lpcoll_options *options,
                                enum lp_fabric fabric, struct lp_addresses *announced);

/* On one port, at those of `chosen` that this host has. LPCOLL_PENDING if the port is taken. */
lpcoll_result lp_listeners_open_at(struct lp_listeners *listeners,
                                   const struct lp_addresses *chosen, uint16_t port,
                                   struct lp_addresses *announced);

/* For a job within one network namespace, which no other host needs to reach. */
void lp_listeners_keep_loopback(struct lp_listeners *listeners);

/* Undoes that. `announced` is what they were opened with. */
lpcoll_result lp_listeners_reopen(struct lp_listeners *listeners,
                                  const struct lp_addresses *announced);

void lp_listeners_close(struct lp_listeners *listeners);

#endif
