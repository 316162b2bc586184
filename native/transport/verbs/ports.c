#include "transport/verbs/ports.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/util.h"
#include "transport/transport.h"
#include "transport/verbs/library.h"
#include "transport/verbs/sysfs.h"
#include "transport/verbs/unlisted.h"

enum { LOCAL_DISTANCE = 10, GID_BITS = 128, DEFAULT_PKEY = 0xffff };

/* ---- One port ---- */

static int distance_to(int node)
{
    unsigned own_node = 0;
    if (node < 0 || syscall(SYS_getcpu, NULL, &own_node, NULL) != 0 || node == (int)own_node)
        return LOCAL_DISTANCE;

    struct lp_sysfs_text distances =
        lp_sysfs_read("%s/devices/system/node/node%u/distance", lp_sysfs_root(), own_node);
    char *cursor = distances.text;
    long distance = 0;
    for (int i = 0; i <= node; i++)
        distance = strtol(cursor, &cursor, 10);
    return distance > LOCAL_DISTANCE ? (int)distance : 2 * LOCAL_DISTANCE;
}

static void read_location(const struct lp_ibv_device *device, struct lp_verbs_port *port)
{
    struct lp_sysfs_text parent = lp_sysfs_link("%s/device", device->ibdev_path);
    if (strchr(parent.text, ':'))
        snprintf(port->pci_address, sizeof port->pci_address, "%.*s",
                 (int)sizeof port->pci_address - 1, parent.text);
    struct lp_sysfs_text node = lp_sysfs_read("%s/device/numa_node", device->ibdev_path);
    port->numa_node = node.text[0] ? (int)strtol(node.text, NULL, 10) : LP_NO_NUMA_NODE;
    port->distance = distance_to(port->numa_node);
}

/* RoCE has only the default partition. */
static void read_pkeys(const struct lp_ibv_device *device, struct lp_verbs_port *port)
{
    port->pkeys[0] = DEFAULT_PKEY;
    for (int index = 0; !port->ethernet && index < LP_VERBS_MAX_PKEYS; index++) {
        struct lp_sysfs_text key =
            lp_sysfs_read("%s/ports/%d/pkeys/%d", device->ibdev_path, port->number, index);
        if (!key.text[0])
            break;
        port->pkeys[index] = (uint16_t)strtol(key.text, NULL, 16);
    }
}

/* A table has holes where an address was removed or belongs to another network namespace. */
static void read_gid(struct lp_ibv_context *context, struct lp_verbs_port *port, int index)
{
    static const uint8_t zeros[sizeof(struct lp_ibv_gid)];
    struct lp_gid *gid = &port->gids[index];
    if (lp_ibv.query_gid(context, (uint8_t)port->number, index, &gid->address) != 0)
        return;
    const uint8_t *raw = gid->address.raw;
    bool only_a_prefix = memcmp(raw + 8, zeros, 8) == 0 && (!port->ethernet || raw[0] == 0xfe);
    if (only_a_prefix || memcmp(raw, zeros, sizeof zeros) == 0)
        return;
    gid->prefix_bits = lp_gid_is_ipv4(gid) ? GID_BITS : LP_GID_PREFIX_BITS;
    if (!port->ethernet) {
        gid->type = LP_GID_INFINIBAND;
        return;
    }
    struct lp_sysfs_text type = lp_sysfs_read("%s/ports/%d/gid_attrs/types/%d",
                                              context->device->ibdev_path, port->number, index);
    gid->type = strstr(type.text, "v2") ? LP_GID_ROCE_V2 : LP_GID_ROCE_V1;
}

static lpcoll_result add_port(struct lp_ibv_context *context, int number,
                              struct lp_verbs_ports *ports)
{
    const struct lp_ibv_device *device = context->device;
    struct lp_ibv_port_attr state = {0};
    errno = lp_ibv.query_port(context, (uint8_t)number, &state);
    if (errno != 0)
        return lp_fail_errno("cannot query port %d of %s", number, device->name);
    struct lp_verbs_port *items = realloc(ports->items, (size_t)(ports->count + 1) * sizeof *items);
    if (!items)
        return lp_fail_errno("cannot list the RDMA ports");
    ports->items = items;

    /* The kernel knows each generation's speed, while the field in `state` ends before XDR. */
    struct lp_sysfs_text rate = lp_sysfs_read("%s/ports/%d/rate", device->ibdev_path, number);
    struct lp_sysfs_text manager = lp_sysfs_read("%s/ports/%d/sm_lid", device->ibdev_path, number);
    struct lp_verbs_port *port = &items[ports->count++];
    *port = (struct lp_verbs_port){
        .number = number,
        .state = state.state,
        .ethernet = state.link_layer == LP_IBV_LINK_LAYER_ETHERNET,
        .needs_global_route = state.flags & LP_IBV_QPF_GRH_REQUIRED,
        .lid = state.lid,
        .manager_lid = (int)strtol(manager.text, NULL, 16),
        .mtu = state.active_mtu,
        .max_message_bytes = state.max_msg_sz,
        .gigabits = strtod(rate.text, NULL),
    };
    snprintf(port->device, sizeof port->device, "%s", device->name);
    read_location(device, port);
    read_pkeys(device, port);
    for (int index = 0; index < LP_MIN(state.gid_tbl_len, LP_VERBS_MAX_GIDS); index++)
        read_gid(context, port, index);
    return LPCOLL_SUCCESS;
}

/* ---- RoCE's subnets, which only the interfaces know ---- */

/* The bytes of an IP address, which are the last of its GID; none for any other kind. */
static size_t find_ip_bytes(const struct sockaddr *address, const uint8_t **bytes)
{
    if (address && address->sa_family == AF_INET) {
        *bytes = (const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr;
        return sizeof(struct in_addr);
    }
    if (address && address->sa_family == AF_INET6) {
        *bytes = ((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr;
        return sizeof(struct in6_addr);
    }
    return 0;
}

static void find_prefix(const struct ifaddrs *interfaces, struct lp_gid *gid)
{
    size_t length = lp_gid_is_ipv4(gid) ? sizeof(struct in_addr) : sizeof(struct in6_addr);
    const uint8_t *own = gid->address.raw + sizeof gid->address.raw - length;
    for (const struct ifaddrs *item = interfaces; item; item = item->ifa_next) {
        const uint8_t *address = NULL;
        const uint8_t *mask = NULL;
        if (find_ip_bytes(item->ifa_addr, &address) != length ||
            find_ip_bytes(item->ifa_netmask, &mask) != length || memcmp(address, own, length) != 0)
            continue;
        gid->prefix_bits = GID_BITS;
        for (size_t i = 0; i < length; i++)
            gid->prefix_bits -= 8 - __builtin_popcount(mask[i]);
        return;
    }
}

static void find_prefixes(struct lp_verbs_ports *ports)
{
    struct ifaddrs *interfaces = NULL;
    if (getifaddrs(&interfaces) != 0)
        return;
    for (struct lp_verbs_port *port = ports->items; port < ports->items + ports->count; port++)
        for (int index = 0; index < LP_VERBS_MAX_GIDS; index++)
            if (port->ethernet && port->gids[index].type != LP_GID_UNSET)
                find_prefix(interfaces, &port->gids[index]);
    freeifaddrs(interfaces);
}

/* ---- Devices ---- */

static lpcoll_result open_device(struct lp_ibv_device *device, struct lp_ibv_context **context)
{
    *context = lp_ibv.open_device(device);
    if (!*context)
        return lp_fail_errno("cannot open the RDMA device %s (check access to /dev/infiniband, and "
                             "ulimit -l)",
                             device->name);
    return LPCOLL_SUCCESS;
}

static lpcoll_result add_device(struct lp_ibv_device *device, struct lp_verbs_ports *ports)
{
    if (device->transport_type != LP_IBV_TRANSPORT_IB)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "%s is neither InfiniBand nor RoCE; use transport=\"tcp\"", device->name);
    struct lp_ibv_context *context = NULL;
    LP_TRY(open_device(device, &context));
    struct lp_ibv_device_attr limits = {0};
    errno = lp_ibv.query_device(context, &limits);
    lpcoll_result result = errno ? lp_fail_errno("cannot query %s", device->name) : LPCOLL_SUCCESS;
    for (int number = 1; number <= limits.phys_port_cnt && result == LPCOLL_SUCCESS; number++)
        result = add_port(context, number, ports);
    lp_ibv.close_device(context);
    return result;
}

/* One device that fails must not hide the others. */
static void add_devices(struct lp_ibv_device *const *devices, struct lp_verbs_ports *ports)
{
    int failures = 0;
    for (; devices && *devices; devices++)
        if (add_device(*devices, ports) != LPCOLL_SUCCESS && failures++ == 0)
            snprintf(ports->unlisted, sizeof ports->unlisted, "%s", lpcoll_last_error());
    size_t length = strlen(ports->unlisted);
    if (failures > 1)
        snprintf(ports->unlisted + length, sizeof ports->unlisted - length,
                 "; devices that cannot be used: %d", failures);
}

int lp_verbs_port_compare(const void *first, const void *second)
{
    const struct lp_verbs_port *one = first;
    const struct lp_verbs_port *other = second;
    int order = strcmp(one->pci_address, other->pci_address);
    if (order == 0)
        order = strverscmp(one->device, other->device);
    return order ? order : one->number - other->number;
}

lpcoll_result lp_verbs_ports_list(struct lp_verbs_ports *ports)
{
    *ports = (struct lp_verbs_ports){0};
    LP_TRY(lp_ibv_load());
    struct lp_ibv_device **devices = lp_ibv.get_device_list(NULL);
    add_devices(devices, ports);
    lp_verbs_explain_unlisted(devices, ports->unlisted, sizeof ports->unlisted);
    if (devices)
        lp_ibv.free_device_list(devices);
    if (ports->count == 0 && ports->unlisted[0])
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s", ports->unlisted);
    if (ports->count == 0)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "libibverbs finds no RDMA device, and the kernel shows none; if the host "
                       "has a card, load its driver");
    qsort(ports->items, (size_t)ports->count, sizeof *ports->items, lp_verbs_port_compare);
    find_prefixes(ports);
    return LPCOLL_SUCCESS;
}

bool lp_verbs_has_hardware(void)
{
    glob_t states = lp_sysfs_find("class/infiniband/*/ports/*/state");
    bool active = false;
    for (size_t i = 0; i < states.gl_pathc && !active; i++)
        active =
            strtol(lp_sysfs_read("%s", states.gl_pathv[i]).text, NULL, 10) == LP_IBV_PORT_ACTIVE;
    globfree(&states);
    return active;
}

lpcoll_result lp_verbs_device_open(const char *name, struct lp_ibv_context **context)
{
    struct lp_ibv_device **devices = lp_ibv.get_device_list(NULL);
    if (!devices)
        return lp_fail_errno("cannot list the RDMA devices");
    struct lp_ibv_device **device = devices;
    while (*device && strcmp((*device)->name, name) != 0)
        device++;
    lpcoll_result result =
        *device ? open_device(*device, context)
                : lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "the RDMA device %s has gone", name);
    lp_ibv.free_device_list(devices);
    return result;
}
