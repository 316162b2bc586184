#include "transport/verbs/describe.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "transport/verbs/choice.h"

static void describe_port(FILE *report, const struct lp_verbs_port *port)
{
    fprintf(report, "%s port %d: %s, %s, %g Gbit/s, MTU %d, LID %d, NUMA distance %d\n",
            port->device, port->number, port->state == LP_IBV_PORT_ACTIVE ? "active" : "not active",
            port->ethernet ? "Ethernet" : "InfiniBand", port->gigabits, 128 << port->mtu, port->lid,
            port->distance);
    for (int index = 0; index < LP_VERBS_MAX_GIDS; index++) {
        const struct lp_gid *gid = &port->gids[index];
        char text[INET6_ADDRSTRLEN];
        if (gid->type != LP_GID_UNSET && inet_ntop(AF_INET6, gid->address.raw, text, sizeof text))
            fprintf(report, "  GID %d: %s, %s\n", index, text, lp_gid_type_name(gid->type));
    }
}

static void describe_memory_limit(FILE *report)
{
    enum { TWO_COMMUNICATORS = 6 << 20 };
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        return;
    if (limit.rlim_cur == RLIM_INFINITY) {
        fprintf(report, "locked memory: unlimited\n");
        return;
    }
    fprintf(report, "locked memory: %llu KiB%s\n", (unsigned long long)limit.rlim_cur / 1024,
            limit.rlim_cur < TWO_COMMUNICATORS
                ? "; each communicator needs about 3 MiB, so raise it with ulimit -l unlimited"
                : "");
}

void lp_verbs_describe(FILE *report)
{
    struct lp_verbs_choice choice;
    if (lp_verbs_choose_here(0, &choice) == LPCOLL_SUCCESS)
        fprintf(report, "available: %s port %d, GID index %d, service level %d, traffic class %d\n",
                choice.device, choice.port, choice.gid_index, choice.service_level,
                choice.traffic_class);
    else
        fprintf(report, "unavailable: %s\n", lpcoll_last_error());

    struct lp_verbs_ports ports;
    if (lp_verbs_ports_list(&ports) == LPCOLL_SUCCESS) {
        for (int i = 0; i < ports.count; i++)
            describe_port(report, &ports.items[i]);
        describe_memory_limit(report);
    }
    free(ports.items);
}
