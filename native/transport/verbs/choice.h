/* Which ports a host uses, with which GID and partition, and whether two of them fit together.
 * Needs no device. */
#ifndef LP_TRANSPORT_VERBS_CHOICE_H
#define LP_TRANSPORT_VERBS_CHOICE_H

#include "transport/transport.h"
#include "transport/verbs/overrides.h"
#include "transport/verbs/ports.h"

/* Where a rank is on the fabric; all that a peer needs to reach its card. */
struct lp_verbs_address {
    struct lp_gid gid;
    uint16_t lid;
    uint16_t pkey;
    uint8_t mtu;
    uint8_t needs_global_route;
};

/* One port, and how to use it. */
struct lp_verbs_choice {
    char device[LP_VERBS_NAME_BYTES];
    uint8_t port;
    uint8_t gid_index;
    uint16_t pkey_index;
    uint8_t service_level;
    uint8_t traffic_class;
    struct lp_verbs_address address;
    double gigabits;
    struct lp_path path; /* what a pair of hosts match their ports by */
};

/* A host's usable ports. First come the rails: the equally fastest, by PCI address, or those that
 * the user lists. The spare ones follow, best first. Where a rank runs makes no difference. */
struct lp_verbs_choices {
    int count;
    struct lp_verbs_choice items[LP_MOST_RAILS];
};

/* Ranks InfiniBand and routable RoCE v2 ports by speed, and puts all others after them.
 * Fails with LPCOLL_ERROR_ARGUMENT if the overrides name what cannot be used. */
lpcoll_result lp_verbs_choose(const struct lp_verbs_ports *ports,
                              const struct lp_verbs_overrides *overrides,
                              struct lp_verbs_choices *choices);

/* The same for this host's ports, under the environment's overrides. */
lpcoll_result lp_verbs_list_paths(struct lp_paths *paths);

/* Item `rail` of that list, counted round and round. */
lpcoll_result lp_verbs_choose_here(int rail, struct lp_verbs_choice *choice);

/* Why a port cannot be used, to follow its name in a sentence; or NULL. */
const char *lp_verbs_find_obstacle(const struct lp_verbs_port *port,
                                   const struct lp_verbs_overrides *overrides);

/* Fails if the addresses alone show that the two cards cannot reach each other. */
lpcoll_result lp_verbs_check_route(const struct lp_verbs_address *mine,
                                   const struct lp_verbs_address *theirs);

#endif
