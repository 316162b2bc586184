/* The RDMA ports of this host, as plain data. */
#ifndef LP_TRANSPORT_VERBS_PORTS_H
#define LP_TRANSPORT_VERBS_PORTS_H

#include <stdbool.h>

#include "lpcoll.h"
#include "transport/verbs/abi.h"

enum { LP_VERBS_MAX_GIDS = 256 }; /* a queue pair names its GID in one byte */

enum lp_gid_type { LP_GID_UNSET, LP_GID_INFINIBAND, LP_GID_ROCE_V1, LP_GID_ROCE_V2 };

struct lp_gid {
    enum lp_gid_type type;
    struct lp_ibv_gid address;
};

struct lp_verbs_port {
    char device[64];
    int number;
    int state;
    bool ethernet;
    bool needs_global_route; /* even within an InfiniBand subnet, as virtual functions may */
    int lid;
    int mtu; /* LP_IBV_MTU_256 and up */
    uint32_t max_message_bytes;
    double gigabits;
    int distance; /* NUMA distance from the calling thread; 10 is local */
    struct lp_gid gids[LP_VERBS_MAX_GIDS];
};

struct lp_verbs_ports {
    struct lp_verbs_port *items; /* for free(), even after a failure */
    int count;
};

/* Loads libibverbs and lists the InfiniBand and RoCE ports. Fails if there is none. */
lpcoll_result lp_verbs_ports_list(struct lp_verbs_ports *ports);

/* Opens a listed port's device. */
lpcoll_result lp_verbs_device_open(const char *name, struct lp_ibv_context **context);

#endif
