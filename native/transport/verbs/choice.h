/* Which port and GID a rank uses, and whether two ranks' choices fit together. Needs no device. */
#ifndef LP_TRANSPORT_VERBS_CHOICE_H
#define LP_TRANSPORT_VERBS_CHOICE_H

#include "transport/verbs/ports.h"

enum { LP_VERBS_ANY = -1 };

/* The LPCOLL_VERBS_* environment variables. */
struct lp_verbs_overrides {
    const char *device; /* or NULL */
    int port;           /* or LP_VERBS_ANY */
    int gid_index;      /* or LP_VERBS_ANY */
    int service_level;
    int traffic_class;
};

/* Where a rank is on the fabric; all that a peer needs to reach its card. */
struct lp_verbs_address {
    struct lp_gid gid;
    uint16_t lid;
    uint8_t mtu;
    uint8_t needs_global_route;
};

struct lp_verbs_choice {
    char device[64];
    uint8_t port;
    uint8_t gid_index;
    uint8_t service_level;
    uint8_t traffic_class;
    struct lp_verbs_address address;
};

lpcoll_result lp_verbs_overrides_read(struct lp_verbs_overrides *overrides);

/* Prefers InfiniBand, then the best kind of GID, then the fastest link, then the nearest card.
 * Rail 0 gets the best usable port, rail 1 the next, and so on, round and round.
 * Fails with LPCOLL_ERROR_ARGUMENT if no port can be used as the overrides demand. */
lpcoll_result lp_verbs_choose(const struct lp_verbs_ports *ports,
                              const struct lp_verbs_overrides *overrides, int rail,
                              struct lp_verbs_choice *choice);

/* Chooses among this host's ports, under the environment's overrides. */
lpcoll_result lp_verbs_choose_here(int rail, struct lp_verbs_choice *choice);

/* Fails if the addresses alone show that the two cards cannot reach each other. */
lpcoll_result lp_verbs_check_route(const struct lp_verbs_address *mine,
                                   const struct lp_verbs_address *theirs);

const char *lp_gid_type_name(enum lp_gid_type type);

#endif
