#include "link/interfaces.h"

#include <string.h>

#include "base/util.h"

enum { PAIRS_OWN_SOCKET, FURTHER_SOCKET };

static struct lp_path path_of(const struct lp_addresses *addresses,
                              const struct lp_address *address)
{
    struct lp_path path = {
        .megabits = lp_address_megabits(address),
        .numa_node = LP_NO_NUMA_NODE,
        .address = (uint8_t)(address - addresses->at),
    };
    memcpy(path.name, address->interface_name, sizeof address->interface_name);
    return path;
}

static bool can_be_rail(const struct lp_address *address, const struct lp_address *used)
{
    bool is_unlisted_bridge = (address->flags & (LP_VIRTUAL | LP_LISTED)) == LP_VIRTUAL;
    return address->family == used->family && !is_unlisted_bridge &&
           !(address->flags & (LP_LOOPBACK | LP_LINK_LOCAL | LP_ADVERTISED)) &&
           !((address->flags ^ used->flags) & LP_INFINIBAND);
}

static bool has_interface(const struct lp_paths *paths, const struct lp_address *address)
{
    for (int i = 0; i < paths->count; i++) {
        if (strcmp(paths->at[i].name, address->interface_name) == 0)
            return true;
    }
    return false;
}

void lp_interface_paths(const struct lp_addresses *addresses, const struct lp_address *used,
                        bool all, struct lp_paths *paths)
{
    *paths = (struct lp_paths){.count = 1, .at[0].numa_node = LP_NO_NUMA_NODE};
    if (!used)
        return;
    paths->at[0] = path_of(addresses, used);
    paths->at[0].fabric = PAIRS_OWN_SOCKET;
    if (!all || !can_be_rail(used, used))
        return;
    for (int spare = 0; spare < 2; spare++) {
        for (const struct lp_address *address = addresses->at;
             address < addresses->at + addresses->count; address++) {
            if (!can_be_rail(address, used) || has_interface(paths, address) ||
                (address->speed != used->speed) != spare)
                continue;
            struct lp_path *path = &paths->at[paths->count++];
            *path = path_of(addresses, address);
            path->fabric = FURTHER_SOCKET;
            path->subnet = (uint32_t)lp_address_hash_subnet(address);
            path->slot = (uint32_t)lp_hash_text(0, address->interface_name);
            path->spare = spare;
        }
    }
}
