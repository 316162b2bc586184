#include "transport/verbs/choice.h"

#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "transport/transport.h"

/* ---- Overrides ---- */

static lpcoll_result read_number(const char *name, int least, int most, int *value)
{
    const char *text = lp_option_or_environment(NULL, name);
    if (!text)
        return LPCOLL_SUCCESS;
    long number = lp_parse_number(text, most);
    if (number < least)
        return lp_fail_argument("%s must be a whole number from %d to %d, not \"%s\"", name, least,
                                most, text);
    *value = (int)number;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_verbs_overrides_read(struct lp_verbs_overrides *overrides)
{
    *overrides = (struct lp_verbs_overrides){
        .device = lp_option_or_environment(NULL, "LPCOLL_VERBS_DEVICE"),
        .port = LP_VERBS_ANY,
        .gid_index = LP_VERBS_ANY,
    };
    LP_TRY(read_number("LPCOLL_VERBS_PORT", 1, 255, &overrides->port));
    LP_TRY(read_number("LPCOLL_VERBS_GID_INDEX", 0, LP_VERBS_MAX_GIDS - 1, &overrides->gid_index));
    LP_TRY(read_number("LPCOLL_VERBS_SERVICE_LEVEL", 0, 15, &overrides->service_level));
    return read_number("LPCOLL_VERBS_TRAFFIC_CLASS", 0, 255, &overrides->traffic_class);
}

/* A user who names a port wants no other path, so then the latest error is an argument error. */
static lpcoll_result blame_overrides(const struct lp_verbs_overrides *overrides)
{
    char port[32] = "";
    char gid[40] = "";
    if (overrides->port != LP_VERBS_ANY)
        snprintf(port, sizeof port, " LPCOLL_VERBS_PORT=%d", overrides->port);
    if (overrides->gid_index != LP_VERBS_ANY)
        snprintf(gid, sizeof gid, " LPCOLL_VERBS_GID_INDEX=%d", overrides->gid_index);
    if (!overrides->device && !port[0] && !gid[0])
        return LPCOLL_ERROR_SYSTEM;
    return lp_fail_argument(
        "cannot use%s%s%s%s: %s", overrides->device ? " LPCOLL_VERBS_DEVICE=" : "",
        overrides->device ? overrides->device : "", port, gid, lpcoll_last_error());
}

/* ---- GIDs ---- */

const char *lp_gid_type_name(enum lp_gid_type type)
{
    switch (type) {
    case LP_GID_INFINIBAND:
        return "InfiniBand";
    case LP_GID_ROCE_V1:
        return "RoCE v1";
    case LP_GID_ROCE_V2:
        return "RoCE v2";
    default:
        return "no GID";
    }
}

static bool is_ipv4(const struct lp_gid *gid)
{
    static const uint8_t mapped[12] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->address.raw, mapped, sizeof mapped) == 0;
}

static bool is_link_local(const struct lp_gid *gid)
{
    const uint8_t *raw = gid->address.raw;
    return is_ipv4(gid) ? raw[12] == 169 && raw[13] == 254
                        : raw[0] == 0xfe && (raw[1] & 0xc0) == 0x80;
}

/* From worst to best. Every port has a link-local IPv6 address, so that says least. */
enum merit { UNSET, ROCE_V1, LOCAL_IPV6, LOCAL_IPV4, ROUTABLE_IPV6, ROUTABLE_IPV4, INFINIBAND };

static enum merit merit_of(const struct lp_gid *gid)
{
    switch (gid->type) {
    case LP_GID_INFINIBAND:
        return INFINIBAND;
    case LP_GID_ROCE_V1:
        return ROCE_V1;
    case LP_GID_ROCE_V2:
        if (is_link_local(gid))
            return is_ipv4(gid) ? LOCAL_IPV4 : LOCAL_IPV6;
        return is_ipv4(gid) ? ROUTABLE_IPV4 : ROUTABLE_IPV6;
    default:
        return UNSET;
    }
}

static int choose_gid(const struct lp_verbs_port *port, const struct lp_verbs_overrides *overrides)
{
    if (overrides->gid_index != LP_VERBS_ANY)
        return overrides->gid_index;
    int best = 0;
    for (int index = 1; index < LP_VERBS_MAX_GIDS; index++)
        if (merit_of(&port->gids[index]) > merit_of(&port->gids[best]))
            best = index;
    return best;
}

/* ---- Ports ---- */

struct candidate {
    const struct lp_verbs_port *port;
    int gid_index;
};

/* Why a port cannot be used, or NULL. */
static const char *find_obstacle(struct candidate candidate,
                                 const struct lp_verbs_overrides *overrides)
{
    const struct lp_verbs_port *port = candidate.port;
    if (overrides->device && !lp_text_is(overrides->device, port->device))
        return "is on another device";
    if (overrides->port != LP_VERBS_ANY && overrides->port != port->number)
        return "is another port";
    if (port->state == LP_IBV_PORT_INIT)
        return "waits for a subnet manager (start one, such as opensm)";
    if (port->state != LP_IBV_PORT_ACTIVE)
        return "is down (check the cable and the interface)";
    if (port->max_message_bytes < LP_FRAME_MAX_BYTES)
        return "cannot carry messages as long as a frame";
    if (port->gids[candidate.gid_index].type != LP_GID_UNSET)
        return NULL;
    if (overrides->gid_index != LP_VERBS_ANY)
        return "has no GID at that index (python -m lpcoll.info lists them)";
    return "has no GID (give its interface an address in this network namespace)";
}

/* Speed comes before distance, or half of a host's ranks would pick a slow service card. */
static bool is_better(struct candidate one, struct candidate other)
{
    enum merit merit = merit_of(&one.port->gids[one.gid_index]);
    enum merit other_merit = merit_of(&other.port->gids[other.gid_index]);
    if (merit != other_merit)
        return merit > other_merit;
    if (one.port->gigabits != other.port->gigabits)
        return one.port->gigabits > other.port->gigabits;
    if (one.port->distance != other.port->distance)
        return one.port->distance < other.port->distance;
    return one.port < other.port;
}

/* Replaces *best with the best usable port that is worse, or with the best of all if it is zero. */
static bool find_next_best(const struct lp_verbs_ports *ports,
                           const struct lp_verbs_overrides *overrides, struct candidate *best)
{
    struct candidate previous = *best;
    bool found = false;
    for (int i = 0; i < ports->count; i++) {
        struct candidate candidate = {&ports->items[i], choose_gid(&ports->items[i], overrides)};
        if (find_obstacle(candidate, overrides) ||
            (previous.port && !is_better(previous, candidate)))
            continue;
        if (!found || is_better(candidate, *best))
            *best = candidate;
        found = true;
    }
    return found;
}

static lpcoll_result fail_without_port(const struct lp_verbs_ports *ports,
                                       const struct lp_verbs_overrides *overrides)
{
    lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "no RDMA port is usable");
    for (int i = 0; i < ports->count; i++) {
        const struct lp_verbs_port *port = &ports->items[i];
        struct candidate candidate = {port, choose_gid(port, overrides)};
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s; %s port %d %s", lpcoll_last_error(),
                port->device, port->number, find_obstacle(candidate, overrides));
    }
    return blame_overrides(overrides);
}

lpcoll_result lp_verbs_choose(const struct lp_verbs_ports *ports,
                              const struct lp_verbs_overrides *overrides, int rail,
                              struct lp_verbs_choice *choice)
{
    struct candidate first = {0};
    if (!find_next_best(ports, overrides, &first))
        return fail_without_port(ports, overrides);
    struct candidate best = first;
    for (int i = 0; i < rail; i++) {
        if (!find_next_best(ports, overrides, &best))
            best = first;
    }

    *choice = (struct lp_verbs_choice){
        .port = (uint8_t)best.port->number,
        .gid_index = (uint8_t)best.gid_index,
        .service_level = (uint8_t)overrides->service_level,
        .traffic_class = (uint8_t)overrides->traffic_class,
        .address.gid = best.port->gids[best.gid_index],
        .address.lid = (uint16_t)best.port->lid,
        .address.mtu = (uint8_t)best.port->mtu,
        .address.needs_global_route = best.port->ethernet || best.port->needs_global_route,
    };
    memcpy(choice->device, best.port->device, sizeof choice->device);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_verbs_choose_here(int rail, struct lp_verbs_choice *choice)
{
    struct lp_verbs_overrides overrides;
    LP_TRY(lp_verbs_overrides_read(&overrides));
    struct lp_verbs_ports ports;
    lpcoll_result result = lp_verbs_ports_list(&ports) == LPCOLL_SUCCESS
                               ? lp_verbs_choose(&ports, &overrides, rail, choice)
                               : blame_overrides(&overrides);
    free(ports.items);
    return result;
}

/* ---- Pairs ---- */

lpcoll_result lp_verbs_check_route(const struct lp_verbs_address *mine,
                                   const struct lp_verbs_address *theirs)
{
    enum { SUBNET_PREFIX_BYTES = 8 };
    if (mine->gid.type != theirs->gid.type)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "one rank uses %s and the other %s; set LPCOLL_VERBS_DEVICE or "
                       "LPCOLL_VERBS_GID_INDEX to ports of one kind",
                       lp_gid_type_name(mine->gid.type), lp_gid_type_name(theirs->gid.type));
    if (mine->gid.type == LP_GID_ROCE_V2 && is_ipv4(&mine->gid) != is_ipv4(&theirs->gid))
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "one rank's GID is an IPv4 address and the other's IPv6; set "
                       "LPCOLL_VERBS_GID_INDEX to addresses of one family");
    if (mine->gid.type == LP_GID_INFINIBAND &&
        memcmp(mine->gid.address.raw, theirs->gid.address.raw, SUBNET_PREFIX_BYTES) != 0)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "the ports are on different InfiniBand subnets; set LPCOLL_VERBS_DEVICE to "
                       "cards on the same one");
    return LPCOLL_SUCCESS;
}
