/* A made-up host's RDMA ports, and what lpcoll chooses among them. */
#ifndef LP_TESTS_PORT_TABLES_H
#define LP_TESTS_PORT_TABLES_H

#include <arpa/inet.h>

#include "transport/verbs/choice.h"
#include "transport_job.h"

static struct lp_verbs_port host[LP_MOST_RAILS + 4];
static struct lp_verbs_ports ports = {.items = host};
static struct lp_verbs_choices choices;
static struct lp_verbs_choice choice; /* the first */

static inline struct lp_gid gid(enum lp_gid_type type, const char *address)
{
    struct lp_gid result = {.type = type, .prefix_bits = LP_GID_PREFIX_BITS};
    CHECK(inet_pton(AF_INET6, address, result.address.raw) == 1, "bad address %s", address);
    return result;
}

static inline void start_host(void)
{
    ports.count = 0;
    clearenv();
}

static inline struct lp_verbs_port *add_roce(const char *device, int number)
{
    struct lp_verbs_port *port = &host[ports.count++];
    *port = (struct lp_verbs_port){
        .number = number,
        .state = LP_IBV_PORT_ACTIVE,
        .ethernet = true,
        .mtu = LP_IBV_MTU_4096,
        .max_message_bytes = 1 << 30,
        .gigabits = 100,
        .pkeys = {0xffff},
        .gids = {gid(LP_GID_ROCE_V1, "fe80::1"), gid(LP_GID_ROCE_V2, "fe80::1")},
    };
    snprintf(port->device, sizeof port->device, "%s", device);
    return port;
}

static inline struct lp_verbs_port *add_infiniband(const char *device, int number)
{
    struct lp_verbs_port *port = add_roce(device, number);
    port->ethernet = false;
    port->lid = 40 + ports.count;
    port->gids[0] = gid(LP_GID_INFINIBAND, "fe80::2:c903:1:1");
    port->gids[1] = (struct lp_gid){0};
    return port;
}

static inline lpcoll_result choose(void)
{
    struct lp_verbs_overrides overrides;
    LP_TRY(lp_verbs_overrides_read(&overrides));
    LP_TRY(lp_verbs_choose(&ports, &overrides, &choices));
    choice = choices.items[0];
    return LPCOLL_SUCCESS;
}

#endif
