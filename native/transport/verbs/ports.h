/* The RDMA ports of this host, as plain data. */
#ifndef LP_TRANSPORT_VERBS_PORTS_H
#define LP_TRANSPORT_VERBS_PORTS_H

#include "lpcoll.h"
#include "transport/verbs/gid.h"

enum {
    LP_VERBS_NAME_BYTES = 64,
    LP_VERBS_MAX_GIDS = 256,  /* a queue pair names its GID in one byte */
    LP_VERBS_MAX_PKEYS = 128, /* the size of ConnectX's table */
};

/* The bits of a partition key. */
enum { LP_PKEY_FULL_MEMBER = 0x8000, LP_PKEY_PARTITION = 0x7fff };

struct lp_verbs_port {
    char device[LP_VERBS_NAME_BYTES];
    char pci_address[24]; /* such as 0000:1a:00.0; empty for a device in software */
    int number;
    int state;
    bool ethernet;
    bool needs_global_route; /* even within an InfiniBand subnet, as virtual functions may */
    int lid;
    int manager_lid; /* the subnet manager's */
    int mtu;         /* LP_IBV_MTU_256 and up */
    uint32_t max_message_bytes;
    double gigabits;
    int numa_node;                      /* or LP_NO_NUMA_NODE */
    int distance;                       /* NUMA distance from the calling thread; 10 is local */
    uint16_t pkeys[LP_VERBS_MAX_PKEYS]; /* 0 where there is none */
    struct lp_gid gids[LP_VERBS_MAX_GIDS];
};

struct lp_verbs_ports {
    struct lp_verbs_port *items; /* for free(), even after a failure */
    int count;
    char unlisted[512]; /* why the kernel's other devices are not among them; or empty */
};

/* Loads libibverbs and lists the InfiniBand and RoCE ports, in order. Fails if there is none. */
lpcoll_result lp_verbs_ports_list(struct lp_verbs_ports *ports);

/* That order, for qsort(): by PCI address first, since names follow the order in which drivers
 * probe, which differs between hosts that are built alike. */
int lp_verbs_port_compare(const void *first, const void *second);

/* Whether the kernel has an active RDMA port, usable or not. Needs no libibverbs. */
bool lp_verbs_has_hardware(void);

/* Opens a listed port's device. */
lpcoll_result lp_verbs_device_open(const char *name, struct lp_ibv_context **context);

#endif
