#include "bootstrap/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/util.h"
#include "bootstrap/interface.h"

enum { NOT_SELECTED = -1 };

static const char *const virtual_prefixes[] = {
    "docker", "br-", "virbr", "veth", "cni", "flannel", "cali", "kube-", "lxc", "lxd", "podman",
};

/* ---- One address ---- */

static size_t address_bytes(const struct lp_address *address)
{
    return address->family == AF_INET ? 4 : 16;
}

bool lp_address_from_socket(const struct sockaddr *socket, struct lp_address *address)
{
    if (!socket || (socket->sa_family != AF_INET && socket->sa_family != AF_INET6))
        return false;
    *address = (struct lp_address){.family = socket->sa_family};
    const void *bytes = &((const struct sockaddr_in6 *)socket)->sin6_addr;
    if (address->family == AF_INET)
        bytes = &((const struct sockaddr_in *)socket)->sin_addr;
    memcpy(address->bytes, bytes, address_bytes(address));
    address->prefix_bits = (uint8_t)(8 * address_bytes(address));
    if (address->family == AF_INET6)
        address->interface_index = ((const struct sockaddr_in6 *)socket)->sin6_scope_id;
    /* By address and not by interface: routed hosts keep their public address on lo. */
    if (address->family == AF_INET ? address->bytes[0] == IN_LOOPBACKNET
                                   : memcmp(address->bytes, &in6addr_loopback, 16) == 0)
        address->flags |= LP_LOOPBACK;
    if (address->family == AF_INET6 && address->bytes[0] == 0xfe && address->bytes[1] >> 6 == 2)
        address->flags |= LP_LINK_LOCAL;
    return true;
}

socklen_t lp_address_to_socket(const struct lp_address *address, struct sockaddr_storage *socket)
{
    if (address->family == AF_INET) {
        struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(address->port)};
        memcpy(&v4.sin_addr, address->bytes, sizeof v4.sin_addr);
        memcpy(socket, &v4, sizeof v4);
        return sizeof v4;
    }
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = htons(address->port)};
    memcpy(&v6.sin6_addr, address->bytes, sizeof v6.sin6_addr);
    if (address->flags & LP_LINK_LOCAL)
        v6.sin6_scope_id = address->interface_index;
    memcpy(socket, &v6, sizeof v6);
    return sizeof v6;
}

void lp_address_format(const struct lp_address *address, char text[LP_ADDRESS_TEXT_BYTES])
{
    char host[INET6_ADDRSTRLEN] = "?";
    inet_ntop(address->family, address->bytes, host, sizeof host);
    if (address->port == 0)
        snprintf(text, LP_ADDRESS_TEXT_BYTES, "%s/%d", host, address->prefix_bits);
    else if (address->family == AF_INET)
        snprintf(text, LP_ADDRESS_TEXT_BYTES, "%s:%d", host, address->port);
    else
        snprintf(text, LP_ADDRESS_TEXT_BYTES, "[%s]:%d", host, address->port);
}

static bool share_prefix(const struct lp_address *a, const struct lp_address *b, size_t bits)
{
    if (a->family != b->family || bits > 8 * address_bytes(a))
        return false;
    size_t whole = bits / 8;
    return memcmp(a->bytes, b->bytes, whole) == 0 &&
           (bits % 8 == 0 || (a->bytes[whole] ^ b->bytes[whole]) >> (8 - bits % 8) == 0);
}

static bool same_host_address(const struct lp_address *a, const struct lp_address *b)
{
    return share_prefix(a, b, 8 * address_bytes(a));
}

uint64_t lp_address_hash_subnet(const struct lp_address *address)
{
    uint64_t hash = address->prefix_bits;
    for (int bit = 0; bit < address->prefix_bits; bit += 8)
        hash = lp_hash(hash, address->bytes[bit / 8] >> LP_MAX(bit + 8 - address->prefix_bits, 0));
    return hash;
}

static bool parse_range(char *text, struct lp_address *range)
{
    char *slash = strchr(text, '/');
    if (slash)
        *slash = '\0';
    *range = (struct lp_address){.family = strchr(text, ':') ? AF_INET6 : AF_INET};
    long most = 8 * (long)address_bytes(range);
    long bits = slash ? lp_parse_number(slash + 1, most) : most;
    range->prefix_bits = (uint8_t)bits;
    return bits >= 0 && inet_pton(range->family, text, range->bytes) == 1;
}

lpcoll_result lp_address_parse_advertised(const char *text, struct lp_address *address)
{
    char copy[LP_ADDRESS_TEXT_BYTES];
    bool fits = lp_text_normalize(text, copy, sizeof copy);
    char *host = copy;
    char *colon = strrchr(copy, ':');
    char *bracket = strchr(copy, ']');
    if (copy[0] == '[' && bracket && (bracket[1] == '\0' || bracket + 1 == colon)) {
        host++;
        *bracket = '\0';
        colon = bracket + 1 == colon ? colon : NULL;
    } else if (colon != strchr(copy, ':')) {
        colon = NULL; /* a bare IPv6 address */
    }
    long port = colon ? lp_parse_number(colon + 1, UINT16_MAX) : 0;
    if (colon)
        *colon = '\0';

    if (!fits || port < 0 || strchr(host, '/') || !parse_range(host, address))
        return lp_fail_argument("cannot advertise \"%s\"; give an IP address and perhaps a port, "
                                "as in 203.0.113.7, 203.0.113.7:5000 or [2001:db8::7]:5000",
                                text);
    address->port = (uint16_t)port;
    address->flags = LP_ADVERTISED;
    return LPCOLL_SUCCESS;
}

/* ---- Lists in order of preference ---- */

void lp_addresses_insert(struct lp_addresses *addresses, uint32_t position,
                         const struct lp_address *address)
{
    if (position >= LP_MAX_ADDRESSES)
        return;
    addresses->count = LP_MIN(addresses->count + 1, LP_MAX_ADDRESSES);
    for (uint32_t i = addresses->count - 1; i > position; i--)
        addresses->at[i] = addresses->at[i - 1];
    addresses->at[position] = *address;
}

struct ranking {
    struct lp_addresses *addresses;
    int costs[LP_MAX_ADDRESSES + 1];
};

/* Keeps the list sorted by cost, and equal costs in the order of arrival. */
static void ranking_add(struct ranking *ranking, const struct lp_address *address, int cost)
{
    uint32_t position = ranking->addresses->count;
    for (; position > 0 && ranking->costs[position - 1] > cost; position--)
        ranking->costs[position] = ranking->costs[position - 1];
    ranking->costs[position] = cost;
    lp_addresses_insert(ranking->addresses, position, address);
}

/* A number that orders by the first drawback, then by the second, and so on. */
static int cost_of(const bool *drawbacks, size_t count)
{
    int cost = 0;
    for (size_t i = 0; i < count; i++)
        cost = 2 * cost + drawbacks[i];
    return cost;
}

const struct lp_address *lp_addresses_find_socket(const struct lp_addresses *addresses, int fd)
{
    struct sockaddr_storage socket = {0};
    socklen_t length = sizeof socket;
    struct lp_address local;
    if (getsockname(fd, (struct sockaddr *)&socket, &length) != 0 ||
        !lp_address_from_socket((struct sockaddr *)&socket, &local))
        return NULL;
    for (uint32_t i = 0; i < addresses->count; i++) {
        const struct lp_address *address = &addresses->at[i];
        if (!(address->flags & LP_ADVERTISED) && same_host_address(address, &local))
            return address;
    }
    return NULL;
}

/* ---- This host's addresses ---- */

static bool from_interface(const struct ifaddrs *interface, struct lp_address *address)
{
    unsigned usable = IFF_UP | IFF_RUNNING;
    if ((interface->ifa_flags & usable) != usable ||
        !lp_address_from_socket(interface->ifa_addr, address))
        return false;
    const char *name = interface->ifa_name;
    snprintf(address->interface_name, sizeof address->interface_name, "%s", name);
    address->interface_index = if_nametoindex(name);

    struct lp_address mask;
    if (lp_address_from_socket(interface->ifa_netmask, &mask)) {
        address->prefix_bits = 0;
        for (size_t i = 0; i < sizeof mask.bytes; i++)
            address->prefix_bits += (uint8_t)__builtin_popcount(mask.bytes[i]);
    }
    struct lp_interface hardware = lp_interface_describe(name);
    address->speed = (uint16_t)LP_MIN(hardware.megabits / LP_SPEED_MEGABITS, UINT16_MAX);
    if (hardware.infiniband)
        address->flags |= LP_INFINIBAND;
    for (size_t i = 0; i < LP_LENGTH(virtual_prefixes); i++) {
        if (strncmp(name, virtual_prefixes[i], strlen(virtual_prefixes[i])) == 0)
            address->flags |= LP_VIRTUAL;
    }
    return true;
}

/* The position in `selection` of the first item that the address matches. */
static int selected_position(const char *selection, const struct lp_address *address)
{
    static const char separators[] = ", \t\r\n";
    for (int position = 0; *selection; position++) {
        selection += strspn(selection, separators);
        int length = (int)strcspn(selection, separators);
        char item[LP_ADDRESS_TEXT_BYTES];
        snprintf(item, sizeof item, "%.*s", length, selection);
        selection += length;

        struct lp_address range;
        if (lp_text_is(item, address->interface_name) ||
            (parse_range(item, &range) && share_prefix(&range, address, range.prefix_bits)))
            return position;
    }
    return NOT_SELECTED;
}

static lpcoll_result list_interfaces(const char *selection, enum lp_fabric fabric,
                                     struct lp_addresses *addresses)
{
    *addresses = (struct lp_addresses){0};
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0)
        return lp_fail_errno("cannot list the network interfaces");
    struct ranking ranking = {.addresses = addresses};
    for (const struct ifaddrs *interface = all; interface; interface = interface->ifa_next) {
        struct lp_address address;
        if (!from_interface(interface, &address))
            continue;
        int position = selection ? selected_position(selection, &address) : 0;
        if (position == NOT_SELECTED ||
            (fabric == LP_ONLY_INFINIBAND && !(address.flags & LP_INFINIBAND)))
            continue;
        address.flags |= selection ? LP_LISTED : 0;
        /* Ethernet comes before InfiniBand here, so that many cards cannot crowd it out. */
        bool drawbacks[] = {address.flags & LP_LINK_LOCAL, address.flags & LP_VIRTUAL,
                            address.family == AF_INET6, address.flags & LP_INFINIBAND};
        size_t count = LP_LENGTH(drawbacks);
        ranking_add(&ranking, &address, (position << count) + cost_of(drawbacks, count));
    }
    freeifaddrs(all);
    return LPCOLL_SUCCESS;
}

/* Link-local addresses serve only where nothing else leads off the host. */
static void drop_spare_link_local(struct lp_addresses *addresses)
{
    bool routable = false;
    for (uint32_t i = 0; i < addresses->count; i++)
        routable |= !(addresses->at[i].flags & (LP_LOOPBACK | LP_LINK_LOCAL | LP_VIRTUAL));
    uint32_t kept = 0;
    for (uint32_t i = 0; i < addresses->count; i++) {
        if (!routable || !(addresses->at[i].flags & LP_LINK_LOCAL))
            addresses->at[kept++] = addresses->at[i];
    }
    addresses->count = kept;
}

static lpcoll_result fail_without_address(const char *selection, enum lp_fabric fabric)
{
    struct lp_addresses all;
    LP_TRY(list_interfaces(NULL, LP_PREFER_INFINIBAND, &all));
    if (fabric == LP_ONLY_INFINIBAND)
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                "transport ipoib needs an InfiniBand interface%s%s that is up and has an address "
                "(load ib_ipoib, or use transport tcp); this host has",
                selection ? " among " : "", selection ? selection : "");
    else if (selection)
        lp_fail_argument("no interface that is up matches \"%s\"; give a name or a CIDR range, "
                         "such as eth0 or 10.0.0.0/8; this host has",
                         selection);
    else
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "ranks need a network interface; this host has");

    struct lp_error error = *lp_error_last();
    for (uint32_t i = 0; i < all.count; i++) {
        char text[LP_ADDRESS_TEXT_BYTES];
        lp_address_format(&all.at[i], text);
        lp_fail(error.code, error.rank, "%s%s %s %s", lpcoll_last_error(), i ? "," : "",
                all.at[i].interface_name, text);
    }
    if (all.count == 0)
        lp_fail(error.code, error.rank, "%s none up, not even lo", error.message);
    return error.code;
}

lpcoll_result lp_addresses_local(const char *selection, enum lp_fabric fabric,
                                 struct lp_addresses *addresses)
{
    LP_TRY(list_interfaces(selection, fabric, addresses));
    drop_spare_link_local(addresses);
    return addresses->count ? LPCOLL_SUCCESS : fail_without_address(selection, fabric);
}

void lp_addresses_describe(FILE *report)
{
    struct lp_addresses all;
    if (lp_addresses_local(NULL, LP_PREFER_INFINIBAND, &all) != LPCOLL_SUCCESS) {
        fprintf(report, "%s\n", lpcoll_last_error());
        return;
    }
    for (uint32_t i = 0; i < all.count; i++) {
        char text[LP_ADDRESS_TEXT_BYTES];
        lp_address_format(&all.at[i], text);
        fprintf(report, "%s %s", all.at[i].interface_name, text);
        if (all.at[i].speed > 0)
            fprintf(report, ", %g Gbit/s", lp_address_megabits(&all.at[i]) / 1e3);
        fprintf(report, "%s%s\n", all.at[i].flags & LP_INFINIBAND ? " (InfiniBand)" : "",
                all.at[i].flags & LP_VIRTUAL ? " (virtual, tried last)" : "");
    }
}

/* ---- A peer's addresses ---- */

struct relation {
    bool also_mine;
    bool on_my_subnet;
    bool i_have_infiniband;
};

static struct relation relate(const struct lp_addresses *mine, const struct lp_address *theirs)
{
    struct relation relation = {0};
    for (uint32_t i = 0; i < mine->count; i++) {
        const struct lp_address *own = &mine->at[i];
        if (own->flags & LP_ADVERTISED)
            continue;
        relation.also_mine |= same_host_address(own, theirs);
        relation.on_my_subnet |= share_prefix(own, theirs, own->prefix_bits);
        relation.i_have_infiniband |= (own->flags & LP_INFINIBAND) != 0;
    }
    return relation;
}

/* An interface of unknown speed is neither slower nor faster than another. */
static int count_faster(const struct lp_addresses *theirs, const struct lp_address *address)
{
    if (address->speed == 0 || (address->flags & LP_LISTED))
        return 0;
    int faster = 0;
    for (const struct lp_address *other = theirs->at; other < theirs->at + theirs->count; other++)
        faster += other->speed > address->speed && other->flags == address->flags;
    return faster;
}

/* A link-local address does not say which link it is on, so each of this host's is tried. */
static void add_on_each_link(struct ranking *ranking, const struct lp_addresses *mine,
                             struct lp_address address, int cost)
{
    for (uint32_t i = 0; i < mine->count; i++) {
        if (mine->at[i].flags & LP_LINK_LOCAL) {
            address.interface_index = mine->at[i].interface_index;
            ranking_add(ranking, &address, cost);
        }
    }
}

void lp_addresses_rank(const struct lp_addresses *mine, const struct lp_addresses *theirs,
                       bool same_stack, enum lp_fabric fabric, struct lp_addresses *ranked)
{
    *ranked = (struct lp_addresses){0};
    struct ranking ranking = {.addresses = ranked};
    for (uint32_t i = 0; i < theirs->count; i++) {
        struct lp_address address = theirs->at[i];
        struct relation relation = relate(mine, &address);
        bool advertised = address.flags & LP_ADVERTISED;
        /* Such an address leads back to this host, as docker0's does when both have one. */
        if (!same_stack && !advertised && (relation.also_mine || (address.flags & LP_LOOPBACK)))
            continue;

        bool wants_infiniband = fabric != LP_AVOID_INFINIBAND && relation.i_have_infiniband;
        bool drawbacks[] = {
            !advertised,
            !(address.flags & LP_LOOPBACK),
            address.flags & LP_VIRTUAL,
            ((address.flags & LP_INFINIBAND) != 0) != wants_infiniband,
        };
        int cost = cost_of(drawbacks, LP_LENGTH(drawbacks));
        cost = cost * LP_MAX_ADDRESSES + count_faster(theirs, &address);
        cost = cost * 2 + !relation.on_my_subnet;
        if (!same_stack && (address.flags & LP_LINK_LOCAL))
            add_on_each_link(&ranking, mine, address, cost);
        else
            ranking_add(&ranking, &address, cost);
    }
}
