#include "schedule/topology.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

lpcoll_result lp_topology_init(struct lp_topology *topology, int size, const uint64_t *host_ids)
{
    int *tables = lp_allocate(3 * (size_t)size + 1, sizeof(int));
    if (!tables)
        return LPCOLL_ERROR_SYSTEM;
    *topology = (struct lp_topology){.size = size, .host_of = tables, .members = tables + size};
    topology->first_member = topology->members + size;

    for (int rank = 0; rank < size; rank++)
        topology->host_of[rank] = -1;
    int placed = 0;
    for (int lowest = 0; lowest < size; lowest++) {
        if (topology->host_of[lowest] >= 0)
            continue;
        for (int rank = lowest; rank < size; rank++) {
            if (!host_ids || host_ids[rank] == host_ids[lowest]) {
                topology->host_of[rank] = topology->host_count;
                topology->members[placed++] = rank;
            }
        }
        topology->first_member[++topology->host_count] = placed;
    }

    topology->smallest_host = size;
    for (int host = 0; host < topology->host_count; host++) {
        topology->smallest_host = LP_MIN(topology->smallest_host, lp_host_size(topology, host));
        topology->largest_host = LP_MAX(topology->largest_host, lp_host_size(topology, host));
    }
    return LPCOLL_SUCCESS;
}

void lp_topology_free(struct lp_topology *topology)
{
    free(topology->host_of);
    *topology = (struct lp_topology){0};
}
