#include "transport/verbs/describe.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "transport/verbs/choice.h"

/* ---- Rails ---- */

static void describe_choice(FILE *report, const struct lp_verbs_choice *choice)
{
    fprintf(report, "%s port %d, GID index %d, %g Gbit/s", choice->device, choice->port,
            choice->gid_index, choice->gigabits);
    if (choice->address.gid.type == LP_GID_INFINIBAND)
        fprintf(report, ", partition 0x%04x at index %d", choice->address.pkey, choice->pkey_index);
    if (choice->path.numa_node != LP_NO_NUMA_NODE)
        fprintf(report, ", NUMA node %d", choice->path.numa_node);
    fputc('\n', report);
}

static void describe_rails(FILE *report, const struct lp_verbs_choices *choices)
{
    fprintf(report, "available: service level %d, traffic class %d\n",
            choices->items[0].service_level, choices->items[0].traffic_class);
    for (int rail = 0; rail < choices->count && !choices->items[rail].path.spare; rail++) {
        fprintf(report, "rail %d: ", rail);
        describe_choice(report, &choices->items[rail]);
    }
}

static const struct lp_verbs_choice *find_choice(const struct lp_verbs_choices *choices,
                                                 const struct lp_verbs_port *port)
{
    for (int i = 0; i < choices->count; i++)
        if (strcmp(choices->items[i].device, port->device) == 0 &&
            choices->items[i].port == port->number)
            return &choices->items[i];
    return NULL;
}

static const char *explain_spare(const struct lp_verbs_choice *spare,
                                 const struct lp_verbs_choice *best)
{
    enum lp_gid_scope scope = lp_gid_scope(&spare->address.gid);
    if (scope < LP_SCOPE_ROUTABLE_IPV6 && scope < lp_gid_scope(&best->address.gid))
        return "has no routable RoCE v2 address";
    return spare->gigabits == best->gigabits ? "is RoCE, and InfiniBand is as fast" : "is slower";
}

static void describe_unused(FILE *report, const struct lp_verbs_port *port,
                            const struct lp_verbs_overrides *overrides,
                            const struct lp_verbs_choices *choices)
{
    const struct lp_verbs_choice *choice = find_choice(choices, port);
    const char *obstacle = lp_verbs_find_obstacle(port, overrides);
    if (!choice)
        fprintf(report, "unused: %s port %d %s\n", port->device, port->number,
                obstacle ? obstacle : "comes after the most ports that a rank can use");
    else if (choice->path.spare)
        fprintf(report, "spare: %s port %d %s\n", port->device, port->number,
                explain_spare(choice, &choices->items[0]));
}

/* ---- Ports ---- */

static void describe_pkeys(FILE *report, const struct lp_verbs_port *port)
{
    for (int index = 0; index < LP_VERBS_MAX_PKEYS; index++)
        if (port->pkeys[index] & LP_PKEY_PARTITION)
            fprintf(report, "  partition %d: 0x%04x, %s member\n", index, port->pkeys[index],
                    port->pkeys[index] & LP_PKEY_FULL_MEMBER ? "full" : "limited");
}

static void describe_port(FILE *report, const struct lp_verbs_port *port)
{
    fprintf(report, "%s port %d: %s, %s, %g Gbit/s, MTU %d, LID %d, NUMA distance %d%s%s\n",
            port->device, port->number, port->state == LP_IBV_PORT_ACTIVE ? "active" : "not active",
            port->ethernet ? "Ethernet" : "InfiniBand", port->gigabits, 128 << port->mtu, port->lid,
            port->distance, port->pci_address[0] ? ", PCI " : "", port->pci_address);
    for (int index = 0; index < LP_VERBS_MAX_GIDS; index++) {
        const struct lp_gid *gid = &port->gids[index];
        char text[INET6_ADDRSTRLEN];
        if (gid->type != LP_GID_UNSET && inet_ntop(AF_INET6, gid->address.raw, text, sizeof text))
            fprintf(report, "  GID %d: %s, %s\n", index, text, lp_gid_type_name(gid->type));
    }
    if (!port->ethernet)
        describe_pkeys(report, port);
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

static void describe_choices(FILE *report, const struct lp_verbs_ports *ports)
{
    struct lp_verbs_overrides overrides;
    struct lp_verbs_choices choices;
    if (lp_verbs_overrides_read(&overrides) != LPCOLL_SUCCESS ||
        lp_verbs_choose(ports, &overrides, &choices) != LPCOLL_SUCCESS) {
        fprintf(report, "unavailable: %s\n", lpcoll_last_error());
        return;
    }
    describe_rails(report, &choices);
    for (int i = 0; i < ports->count; i++)
        describe_unused(report, &ports->items[i], &overrides, &choices);
    if (ports->unlisted[0])
        fprintf(report, "unused: %s\n", ports->unlisted);
}

void lp_verbs_describe(FILE *report)
{
    struct lp_verbs_ports ports;
    if (lp_verbs_ports_list(&ports) == LPCOLL_SUCCESS) {
        describe_choices(report, &ports);
        for (int i = 0; i < ports.count; i++)
            describe_port(report, &ports.items[i]);
        describe_memory_limit(report);
    } else {
        lp_verbs_overrides_blame();
        fprintf(report, "unavailable: %s\n", lpcoll_last_error());
    }
    free(ports.items);
}
