#include "transport/verbs/choice.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

enum { NO_INDEX = -1 };

/* ---- One port ---- */

static int choose_gid(const struct lp_verbs_port *port, const struct lp_verbs_overrides *overrides)
{
    if (overrides->gid_index != LP_VERBS_ANY)
        return overrides->gid_index;
    int best = 0;
    for (int index = 1; index < LP_VERBS_MAX_GIDS; index++)
        if (lp_gid_scope(&port->gids[index]) > lp_gid_scope(&port->gids[best]))
            best = index;
    return best;
}

/* Two limited members cannot talk, so a limited one is the last resort. */
static int choose_pkey(const struct lp_verbs_port *port, const struct lp_verbs_overrides *overrides)
{
    int limited = NO_INDEX;
    for (int index = 0; index < LP_VERBS_MAX_PKEYS; index++) {
        int partition = port->pkeys[index] & LP_PKEY_PARTITION;
        if (!partition ||
            (overrides->partition != LP_VERBS_ANY && overrides->partition != partition))
            continue;
        if (port->pkeys[index] & LP_PKEY_FULL_MEMBER)
            return index;
        if (limited == NO_INDEX)
            limited = index;
    }
    return limited;
}

static bool is_selected(const struct lp_verbs_port *port,
                        const struct lp_verbs_overrides *overrides)
{
    if (overrides->listed_count > 0)
        return lp_verbs_overrides_find(overrides, port) != LP_VERBS_ANY;
    return overrides->port == LP_VERBS_ANY || overrides->port == port->number;
}

const char *lp_verbs_find_obstacle(const struct lp_verbs_port *port,
                                   const struct lp_verbs_overrides *overrides)
{
    if (!is_selected(port, overrides))
        return "is not among those named";
    if (port->state == LP_IBV_PORT_INIT)
        return "waits for a subnet manager (start one, such as opensm)";
    if (port->state != LP_IBV_PORT_ACTIVE)
        return "is down (check the cable and the interface)";
    if (port->max_message_bytes < LP_FRAME_MAX_BYTES)
        return "cannot carry messages as long as a frame";
    if (choose_pkey(port, overrides) == NO_INDEX)
        return overrides->partition != LP_VERBS_ANY
                   ? "is not in that partition (python -m lpcoll.info lists its keys)"
                   : "is in no partition (check the subnet manager)";
    if (port->gids[choose_gid(port, overrides)].type == LP_GID_UNSET)
        return overrides->gid_index != LP_VERBS_ANY
                   ? "has no GID at that index (python -m lpcoll.info lists them)"
                   : "has no GID (give its interface an address in this network namespace)";
    return NULL;
}

/* Covers what lp_verbs_check_route() compares, but for membership. */
static uint64_t hash_fabric(const struct lp_verbs_address *address)
{
    const struct lp_gid *gid = &address->gid;
    uint64_t hash = lp_hash(gid->type, address->pkey & LP_PKEY_PARTITION);
    if (gid->type == LP_GID_INFINIBAND)
        return lp_gid_hash_prefix(hash, gid);
    return lp_hash(hash, gid->type == LP_GID_ROCE_V2 && lp_gid_is_ipv4(gid));
}

static struct lp_path make_path(const struct lp_verbs_port *port,
                                const struct lp_verbs_address *address)
{
    uint64_t fabric = hash_fabric(address);
    /* Most InfiniBand subnets keep the default prefix, but their managers' LIDs may differ. */
    uint64_t subnet =
        lp_gid_hash_prefix(lp_hash(fabric, (uint64_t)port->manager_lid), &address->gid);
    const char *place = port->pci_address[0] ? port->pci_address : port->device;
    struct lp_path path = {
        .fabric = (uint32_t)fabric,
        .subnet = (uint32_t)subnet,
        .slot = (uint32_t)lp_hash_text((uint64_t)port->number, place),
        .megabits = (uint32_t)(port->gigabits * 1000),
        .numa_node = (int16_t)port->numa_node,
    };
    snprintf(path.name, sizeof path.name, "%.*s:%u", (int)(sizeof path.name - sizeof ":255"),
             port->device, (uint8_t)port->number);
    return path;
}

static struct lp_verbs_choice choose_within(const struct lp_verbs_port *port,
                                            const struct lp_verbs_overrides *overrides)
{
    int gid_index = choose_gid(port, overrides);
    int pkey_index = choose_pkey(port, overrides);
    struct lp_verbs_choice choice = {
        .port = (uint8_t)port->number,
        .gid_index = (uint8_t)gid_index,
        .pkey_index = (uint16_t)pkey_index,
        .service_level = (uint8_t)overrides->service_level,
        .traffic_class = (uint8_t)overrides->traffic_class,
        .address.gid = port->gids[gid_index],
        .address.lid = (uint16_t)port->lid,
        .address.pkey = port->pkeys[pkey_index],
        .address.mtu = (uint8_t)port->mtu,
        .address.needs_global_route = port->ethernet || port->needs_global_route,
        .gigabits = port->gigabits,
    };
    memcpy(choice.device, port->device, sizeof choice.device);
    choice.path = make_path(port, &choice.address);
    return choice;
}

/* ---- The order of ports ---- */

struct candidate {
    const struct lp_verbs_port *port;
    enum lp_gid_scope scope;
    int item;      /* its place in the user's list, or LP_VERBS_ANY */
    bool demanded; /* no port of that item is better */
};

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Negative if `one` is the better. Speed comes before the kind of GID, or a host's management port
 * would beat its cards. But a RoCE port with no routable address was probably never set up. */
static int compare_merit(const struct candidate *one, const struct candidate *other)
{
    int order = COMPARE(LP_MIN(other->scope, LP_SCOPE_ROUTABLE_IPV6),
                        LP_MIN(one->scope, LP_SCOPE_ROUTABLE_IPV6));
    if (order == 0)
        order = COMPARE(other->port->gigabits, one->port->gigabits);
    return order ? order : COMPARE(one->port->ethernet, other->port->ethernet);
}

/* Each device that the user lists is a rail, whatever its speed. */
static int compare_tier(const struct candidate *one, const struct candidate *other)
{
    return one->demanded || other->demanded ? COMPARE(other->demanded, one->demanded)
                                            : compare_merit(one, other);
}

static int compare_candidates(const void *first, const void *second)
{
    const struct candidate *one = first;
    const struct candidate *other = second;
    int order = compare_tier(one, other);
    if (order == 0)
        order = COMPARE(one->item, other->item);
    return order ? order : lp_verbs_port_compare(one->port, other->port);
}

static int gather_candidates(const struct lp_verbs_ports *ports,
                             const struct lp_verbs_overrides *overrides,
                             struct candidate *candidates)
{
    int count = 0;
    for (const struct lp_verbs_port *port = ports->items; port < ports->items + ports->count;
         port++) {
        if (!lp_verbs_find_obstacle(port, overrides))
            candidates[count++] = (struct candidate){
                .port = port,
                .scope = lp_gid_scope(&port->gids[choose_gid(port, overrides)]),
                .item = lp_verbs_overrides_find(overrides, port),
            };
    }
    for (struct candidate *one = candidates; one < candidates + count; one++) {
        one->demanded = one->item != LP_VERBS_ANY;
        for (const struct candidate *other = candidates; other < candidates + count; other++)
            one->demanded &= other->item != one->item || compare_merit(one, other) <= 0;
    }
    return count;
}

/* Fails unless one of the ports that `listed` names is usable; of all ports, if it is NULL. */
static lpcoll_result check_usable(const struct lp_verbs_ports *ports,
                                  const struct lp_verbs_overrides *overrides,
                                  const struct lp_verbs_listed *listed)
{
    int named = 0;
    for (int i = 0; i < ports->count; i++) {
        const struct lp_verbs_port *port = &ports->items[i];
        if (listed && !lp_verbs_listed_names(listed, port))
            continue;
        if (!lp_verbs_find_obstacle(port, overrides))
            return LPCOLL_SUCCESS;
        named++;
    }
    if (listed)
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s has no usable port", listed->device);
    else
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "no RDMA port is usable");
    for (int i = 0; i < ports->count; i++) {
        const struct lp_verbs_port *port = &ports->items[i];
        if (named == 0)
            lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s%s %s:%d", lpcoll_last_error(),
                    i == 0 ? "; this host has" : ",", port->device, port->number);
        else if (!listed || lp_verbs_listed_names(listed, port))
            lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s; %s port %d %s", lpcoll_last_error(),
                    port->device, port->number, lp_verbs_find_obstacle(port, overrides));
    }
    if (ports->unlisted[0])
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s; %s", lpcoll_last_error(), ports->unlisted);
    return lp_verbs_overrides_blame();
}

lpcoll_result lp_verbs_choose(const struct lp_verbs_ports *ports,
                              const struct lp_verbs_overrides *overrides,
                              struct lp_verbs_choices *choices)
{
    for (int i = 0; i < overrides->listed_count; i++)
        LP_TRY(check_usable(ports, overrides, &overrides->listed[i]));
    LP_TRY(check_usable(ports, overrides, NULL));
    struct candidate *candidates = lp_allocate((size_t)ports->count, sizeof *candidates);
    if (!candidates)
        return LPCOLL_ERROR_SYSTEM;
    int count = gather_candidates(ports, overrides, candidates);
    qsort(candidates, (size_t)count, sizeof *candidates, compare_candidates);

    *choices = (struct lp_verbs_choices){.count = LP_MIN(count, LP_MOST_RAILS)};
    for (int i = 0; i < choices->count; i++) {
        choices->items[i] = choose_within(candidates[i].port, overrides);
        choices->items[i].path.spare = compare_tier(&candidates[0], &candidates[i]) != 0;
    }
    free(candidates);
    return LPCOLL_SUCCESS;
}

static lpcoll_result list_choices(struct lp_verbs_choices *choices)
{
    struct lp_verbs_overrides overrides;
    LP_TRY(lp_verbs_overrides_read(&overrides));
    struct lp_verbs_ports ports;
    lpcoll_result result = lp_verbs_ports_list(&ports) == LPCOLL_SUCCESS
                               ? lp_verbs_choose(&ports, &overrides, choices)
                               : lp_verbs_overrides_blame();
    free(ports.items);
    return result;
}

lpcoll_result lp_verbs_list_paths(struct lp_paths *paths)
{
    struct lp_verbs_choices choices = {0};
    LP_TRY(list_choices(&choices));
    *paths = (struct lp_paths){.count = choices.count};
    for (int i = 0; i < choices.count; i++)
        paths->at[i] = choices.items[i].path;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_verbs_choose_here(int rail, struct lp_verbs_choice *choice)
{
    struct lp_verbs_choices choices = {0};
    LP_TRY(list_choices(&choices));
    *choice = choices.items[rail % LP_MAX(choices.count, 1)];
    return LPCOLL_SUCCESS;
}

/* ---- Pairs ---- */

lpcoll_result lp_verbs_check_route(const struct lp_verbs_address *mine,
                                   const struct lp_verbs_address *theirs)
{
    if (mine->gid.type != theirs->gid.type)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "one rank uses %s and the other %s; set LPCOLL_VERBS_DEVICE or "
                       "LPCOLL_VERBS_GID_INDEX to ports of one kind",
                       lp_gid_type_name(mine->gid.type), lp_gid_type_name(theirs->gid.type));
    if (mine->gid.type == LP_GID_ROCE_V2 &&
        lp_gid_is_ipv4(&mine->gid) != lp_gid_is_ipv4(&theirs->gid))
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "one rank's GID is an IPv4 address and the other's IPv6; set "
                       "LPCOLL_VERBS_GID_INDEX to addresses of one family");
    if (mine->gid.type == LP_GID_INFINIBAND &&
        memcmp(mine->gid.address.raw, theirs->gid.address.raw, LP_GID_PREFIX_BITS / 8) != 0)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "the ports are on different InfiniBand subnets; set LPCOLL_VERBS_DEVICE to "
                       "cards on the same one");
    if ((mine->pkey ^ theirs->pkey) & LP_PKEY_PARTITION)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "the ports are in different partitions, 0x%04x and 0x%04x; set "
                       "LPCOLL_VERBS_PKEY to one that both are in",
                       mine->pkey, theirs->pkey);
    if (!((mine->pkey | theirs->pkey) & LP_PKEY_FULL_MEMBER))
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "both ports are limited members of partition 0x%04x, and so cannot talk; "
                       "the subnet manager must make one of them a full member",
                       mine->pkey);
    return LPCOLL_SUCCESS;
}
