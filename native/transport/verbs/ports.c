#include "transport/verbs/ports.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "transport/verbs/library.h"

enum { LOCAL_DISTANCE = 10, LINE_BYTES = 512 };

/* The first line of a sysfs file; empty if it cannot be read. */
LP_PRINTF(2, 3) static void read_line(char line[LINE_BYTES], const char *path_format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);

    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, LINE_BYTES, file))
        line[0] = '\0';
    if (file)
        fclose(file);
}

static int distance_to(const struct lp_ibv_device *device)
{
    char line[LINE_BYTES];
    read_line(line, "%s/device/numa_node", device->ibdev_path);
    long device_node = line[0] ? strtol(line, NULL, 10) : -1;
    unsigned own_node = 0;
    if (device_node < 0 || syscall(SYS_getcpu, NULL, &own_node, NULL) != 0 ||
        device_node == (long)own_node)
        return LOCAL_DISTANCE;

    read_line(line, "/sys/devices/system/node/node%u/distance", own_node);
    char *cursor = line;
    long distance = 0;
    for (long node = 0; node <= device_node; node++)
        distance = strtol(cursor, &cursor, 10);
    return distance > LOCAL_DISTANCE ? (int)distance : 2 * LOCAL_DISTANCE;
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
    if (!port->ethernet) {
        gid->type = LP_GID_INFINIBAND;
        return;
    }
    char type[LINE_BYTES];
    read_line(type, "%s/ports/%d/gid_attrs/types/%d", context->device->ibdev_path, port->number,
              index);
    gid->type = strstr(type, "v2") ? LP_GID_ROCE_V2 : LP_GID_ROCE_V1;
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

    char rate[LINE_BYTES];
    read_line(rate, "%s/ports/%d/rate", device->ibdev_path, number);
    struct lp_verbs_port *port = &items[ports->count++];
    *port = (struct lp_verbs_port){
        .number = number,
        .state = state.state,
        .ethernet = state.link_layer == LP_IBV_LINK_LAYER_ETHERNET,
        .needs_global_route = state.flags & LP_IBV_QPF_GRH_REQUIRED,
        .lid = state.lid,
        .mtu = state.active_mtu,
        .max_message_bytes = state.max_msg_sz,
        .gigabits = strtod(rate, NULL),
        .distance = distance_to(device),
    };
    snprintf(port->device, sizeof port->device, "%s", device->name);
    for (int index = 0; index < LP_MIN(state.gid_tbl_len, LP_VERBS_MAX_GIDS); index++)
        read_gid(context, port, index);
    return LPCOLL_SUCCESS;
}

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

lpcoll_result lp_verbs_ports_list(struct lp_verbs_ports *ports)
{
    *ports = (struct lp_verbs_ports){0};
    LP_TRY(lp_ibv_load());
    int count = 0;
    struct lp_ibv_device **devices = lp_ibv.get_device_list(&count);
    /* One device that fails must not hide the others. */
    bool explained = false;
    for (int i = 0; devices && i < count; i++)
        explained |= add_device(devices[i], ports) != LPCOLL_SUCCESS;
    if (devices)
        lp_ibv.free_device_list(devices);
    if (ports->count > 0)
        return LPCOLL_SUCCESS;
    if (explained)
        return LPCOLL_ERROR_SYSTEM;
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                   "libibverbs finds no RDMA device; if the host has a card, load its driver and "
                   "ib_uverbs, install ibverbs-providers, and give a container /dev/infiniband");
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
